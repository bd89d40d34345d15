"""``python -m benchmarks [NAME...]``"""

import compileall
import importlib
import os
import platform
import sys
from pathlib import Path

import lightning_gpuprof
from benchmarks.measure import show
from tests.simgpu import library

NAMES = (
    "watching",
    "overhead",
    "interfaces",
    "compiled",
    "step_time",
    "cupti",
    "teardown",
    "reading",
    "scaling",
    "growth",
    "accuracy",
    "savings",
    "prediction",
    "communication",
    "predicted_runs",
    "planning",
    "tuning",
)


def main(names: list[str]) -> None:
    if unknown := set(names) - set(NAMES):
        sys.exit(f"no such benchmark: {', '.join(unknown)}. Choose from {', '.join(NAMES)}.")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the peers log each start and stop
    compileall.compile_dir(Path(lightning_gpuprof.__file__).parent, quiet=1)  # as installing it would
    import torch

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{os.cpu_count()} CPU cores"
    if library.is_loaded():
        device = f"A simulated {device}"
    print(f"{device}, torch {torch.__version__}, Python {platform.python_version()}. Medians, with quartiles.")
    for name in names or NAMES:
        print(f"\n== {name}", flush=True)
        show(importlib.import_module(f"benchmarks.{name}").run())


main(sys.argv[1:])
