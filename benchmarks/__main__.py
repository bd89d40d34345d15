"""``python -m benchmarks [NAME...]``"""

import importlib
import os
import platform
import sys

NAMES = (
    "watching",
    "overhead",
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
    import torch

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{os.cpu_count()} CPU cores"
    print(f"{device}, torch {torch.__version__}, Python {platform.python_version()}. Medians, with quartiles.")
    for name in names or NAMES:
        print(f"\n== {name}", flush=True)
        for result in importlib.import_module(f"benchmarks.{name}").run():
            print(result, flush=True)


main(sys.argv[1:])
