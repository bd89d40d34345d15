"""Profile, plan and tune PyTorch training: time, FLOPs and memory for each layer, and what to do about them.

Every Lightning Trainer imports this file through an entry point. So it imports nothing of ours, and each public name is
loaded from its module in `_HOMES` when it is first used.

A kernel's time reaches a layer's row through these packages in turn. Each one's docstring tells its part:

1. `integrations` tells a session where the steps of a training loop begin and end.
2. `capture` opens a range around each layer of a selected step, and records the step as a trace.
3. `analysis.attribution` gives each kernel of that trace to a phase and a layer.
4. `formats` writes the result to the rank's file, and reads it back when the run is over.
5. `analysis.totals` adds the recorded steps up into a summary, which `result.Profile` holds.
6. `reports` writes the summary as tables.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_gpuprof.analysis.flops.registry import register_flops
    from lightning_gpuprof.capture.annotation import annotate
    from lightning_gpuprof.comparison import compare
    from lightning_gpuprof.estimation.api import estimate, largest_batch
    from lightning_gpuprof.integrations.huggingface import TransformersProfiler as TransformersProfiler
    from lightning_gpuprof.integrations.lightning import GPUProfiler
    from lightning_gpuprof.integrations.metric import JobThroughput
    from lightning_gpuprof.integrations.plain_loop import profile
    from lightning_gpuprof.result import Profile, load

__all__ = [
    "GPUProfiler",
    "JobThroughput",
    "Profile",
    "annotate",
    "compare",
    "estimate",
    "largest_batch",
    "load",
    "profile",
    "register_flops",
]

_HOMES = {
    "GPUProfiler": "integrations.lightning",
    "JobThroughput": "integrations.metric",
    "Profile": "result",
    "TransformersProfiler": "integrations.huggingface",  # not in __all__, as transformers is optional
    "annotate": "capture.annotation",
    "compare": "comparison",
    "estimate": "estimation.api",
    "largest_batch": "estimation.api",
    "load": "result",
    "profile": "integrations.plain_loop",
    "register_flops": "analysis.flops.registry",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)


def _callbacks_from_environment() -> list[Any]:
    """Lightning's entry point: the callbacks to add to each new Trainer."""
    if os.environ.get("LIGHTNING_GPUPROF", "").strip() in ("", "0"):
        return []
    from lightning_gpuprof.integrations.lightning import from_environment

    return from_environment()
