"""Building the library that stands in for CUDA, and the environment that preloads it."""

import contextlib
import hashlib
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
NAME = "libcuda.so.1"  # Triton links against the driver by this name
FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", f"-Wl,-soname,{NAME}"]
WARNINGS = ["-Wall", "-Wextra", "-Werror"]
# The folders of headers, each below a package. Triton has the ones that NVIDIA's wheels leave out.
TRITON_HEADERS = "triton/backends/nvidia/include"
HEADERS_BY_CUDA = {
    "12": ["nvidia/cuda_cupti/include", "nvidia/cuda_runtime/include", TRITON_HEADERS],
    "13": ["nvidia/cu13/include", TRITON_HEADERS],
}


def installed(path):
    """Where a folder below a package lies, or None."""
    package, below = path.split("/", 1)
    spec = importlib.util.find_spec(package)
    folders = [Path(folder, below) for folder in spec.submodule_search_locations] if spec else []
    return next((folder for folder in folders if folder.exists()), None)


def include_folders():
    """Those of torch's version of CUDA. The list is empty for any other build."""
    major = (torch_build()["cuda"] or "").partition(".")[0]
    return [installed(path) for path in HEADERS_BY_CUDA.get(major, [])]


def torch_build():
    """The names in ``torch.version``, without the seconds that importing torch takes."""
    return runpy.run_path(str(Path(importlib.util.find_spec("torch").origin).with_name("version.py")))


def missing():
    """What this machine lacks for the simulation, or None."""
    if sys.platform != "linux":
        return "Linux"
    if not include_folders():
        return f"a CUDA 12 or 13 build of torch (this is {torch_build()['__version__']})"
    if not all(include_folders()):
        return "the CUDA headers that torch's wheel installs"
    if not shutil.which("g++"):
        return "g++"
    return None


def build():
    """The library's path. It is compiled once for each state of its sources."""
    digest = hashlib.sha256(f"{FLAGS} {torch_build()['__version__']}".encode())
    sources = sorted(HERE.glob("*.cpp"))
    for path in [*sources, *sorted(HERE.glob("*.h"))]:
        digest.update(path.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    library = cache / "simgpu" / digest.hexdigest()[:16] / NAME
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        draft = library.with_name(f"draft-{os.getpid()}")  # parallel workers may build at once
        includes = [f"-isystem{folder}" for folder in include_folders()]
        subprocess.run(["g++", *FLAGS, *WARNINGS, *includes, "-o", draft, *sources], check=True)
        draft.replace(library)
    with contextlib.suppress(FileExistsError):
        library.with_name("libcuda.so").symlink_to(NAME)  # older releases of Triton link against this name
    return library


def environment():
    """This process's environment, for a child that is to see the simulated GPU."""
    library = build()
    return {**os.environ, "LD_PRELOAD": str(library), "TRITON_LIBCUDA_PATH": str(library.parent)}


def is_loaded():
    """Whether this process runs on the simulated GPU."""
    return Path(os.environ.get("LD_PRELOAD", "")).parent.parent.name == "simgpu"
