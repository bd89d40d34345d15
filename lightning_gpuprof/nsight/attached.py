"""Knowing when we run under one of NVIDIA's tools."""

import os

_SIGNS = {
    "nsys": ("NSYS_PROFILING_SESSION_ID",),
    "ncu": ("NV_COMPUTE_PROFILER_PERFWORKS_DIR", "NV_NSIGHT_INJECTION_PORT_BASE", "NV_TPS_LAUNCH_TOKEN"),
}


def attached_tool() -> str | None:
    """The tool that this process runs under, by the variables that it sets."""
    return next((tool for tool, signs in _SIGNS.items() if any(sign in os.environ for sign in signs)), None)
