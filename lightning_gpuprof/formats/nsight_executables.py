"""Finding nsys and ncu, both to run a program under them and to export their reports."""

import glob
import os
import shutil
from pathlib import Path

_USUAL_FOLDERS = (
    "/usr/local/cuda*/bin",
    "/usr/local/cuda*/nsight-*",
    "/usr/local/cuda*/nsight-systems*/bin",
    "/opt/nvidia/nsight-systems*/*/bin",
    "/opt/nvidia/nsight-compute/*",
    "/opt/nvidia/nsight-compute/*/host/target-linux-*",
    "/usr/local/NVIDIA-Nsight-Compute*",
    "$CUDA_HOME/bin",
    "$CONDA_PREFIX/nsight-compute*",
    "$CONDA_PREFIX/nsight-compute*/host/target-linux-*",
)


def find_tool(name: str) -> Path | None:
    """``nsys`` or ``ncu``: on PATH, or else the newest in the usual install folders."""
    folders = [
        found for usual in _USUAL_FOLDERS for found in sorted(glob.glob(os.path.expandvars(usual)), reverse=True)
    ]
    path = shutil.which(name) or shutil.which(name, path=os.pathsep.join(folders))
    return Path(path) if path else None
