"""Finding NVIDIA's tools, and knowing when we run under one."""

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
_SIGNS = {
    "nsys": ("NSYS_PROFILING_SESSION_ID",),
    "ncu": ("NV_COMPUTE_PROFILER_PERFWORKS_DIR", "NV_NSIGHT_INJECTION_PORT_BASE", "NV_TPS_LAUNCH_TOKEN"),
}


def find_tool(name: str) -> Path | None:
    """``nsys`` or ``ncu``: on PATH, or else the newest in the usual install folders."""
    folders = [
        found for usual in _USUAL_FOLDERS for found in sorted(glob.glob(os.path.expandvars(usual)), reverse=True)
    ]
    path = shutil.which(name) or shutil.which(name, path=os.pathsep.join(folders))
    return Path(path) if path else None


def attached_tool() -> str | None:
    """The tool that this process runs under, by the variables that it sets."""
    return next((tool for tool, signs in _SIGNS.items() if any(sign in os.environ for sign in signs)), None)
