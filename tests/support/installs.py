"""``python -m tests.support.installs wheel sdist git``: install each form outside the checkout, and use it there.

The new environment borrows this one's dependencies, as torch takes gigabytes, but not its copy of the package.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests.support.reference import ROOT

ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "LIGHTNING_GPUPROF")}
PROBE = """
import importlib.metadata, lightning_gpuprof
from lightning_gpuprof.analysis.flops.known_gpus import peaks_of
assert peaks_of("NVIDIA L4").flops_per_s
assert importlib.metadata.entry_points(group="lightning.pytorch.callbacks_factory", name="lightning_gpuprof")
print(lightning_gpuprof.__file__)
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


def source_of(form, folder):
    if form == "git":
        return f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "build", f"--{form}", "--outdir", folder / "dist", cwd=ROOT)
    return next((folder / "dist").iterdir())


def check(form, folder):
    python, command = folder / "env/bin/python", folder / "env/bin/lightning-gpuprof"
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    run(python, "-m", "pip", "install", "--no-deps", source_of(form, folder), cwd=folder)
    packages = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=folder))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # its own .pth files are not read

    package = Path(run(python, "-c", PROBE, cwd=folder)).parent
    assert package.parent == packages
    assert (package / "py.typed").exists()
    assert "Costliest layers" in run(command, "demo", cwd=folder)
    (page,) = folder.glob("gpuprof/*/report.html")
    assert "<style>" in page.read_text()
    summary = json.loads(run(command, "report", "gpuprof", "--format", "json", cwd=folder))
    assert summary["phases"]["backward"]["flops"] > 0


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            check(name, Path(scratch).resolve())
        print(f"{name}: installs and runs the demo")
