"""What DeepSpeed's ZeRO keeps out of torch's sight: a parameter's size, its gradient, and most of the update."""

import contextlib
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from lightning_gpuprof.garbage_collector import instances_of
from lightning_gpuprof.torch_internals import patches

_UPDATE = "_take_model_step"  # of every kind of engine; ``step`` is also called for a batch that only accumulates
_optimizers: "weakref.WeakSet[Any]" = weakref.WeakSet()


def update_wrapped(wrap: patches.Wrap) -> contextlib.AbstractContextManager[object]:
    """Wrap DeepSpeed's whole update. torch's optimizer sees none of its norms, clipping and copies of weights."""
    engine = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)
    if not hasattr(engine, _UPDATE):
        return contextlib.nullcontext()
    return patches.wrapped(engine, _UPDATE, wrap)


def has_master_copy(parameter: Any) -> bool:
    """Whether the optimizer works on a flat copy of this parameter, whose state does not tell whose it is."""
    return hasattr(parameter, "_hp_mapping") or hasattr(parameter, "ds_tensor")


def partitioned_gradient_bytes(parameters: Sequence[Any]) -> dict[int, int]:
    """This rank's part of each gradient that ZeRO-2 or ZeRO-3 moves out of ``grad``, by the id of its parameter."""
    if "deepspeed" not in sys.modules:
        return {}
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    flattened = next((parameter for parameter in trained if hasattr(parameter, "_hp_mapping")), None)
    optimizer = None if flattened is None else _optimizer_of(flattened)
    zero2 = optimizer if getattr(optimizer, "partition_gradients", False) else None
    sizes = {}
    for parameter in trained:
        if (zero3 := getattr(parameter, "_z3_optimizer", None)) is not None:
            sizes[id(parameter)] = parameter.ds_tensor.ds_numel * zero3.gradient_accumulation_dtype.itemsize
        elif zero2 is not None and hasattr(parameter, "_hp_mapping"):
            mapping = parameter._hp_mapping
            count = 0 if mapping is None else mapping.lp_fragment_address.numel
            sizes[id(parameter)] = count * zero2.gradient_accumulation_dtype.itemsize
    return sizes


def _optimizer_of(parameter: Any) -> Any:
    """Search for a parameter's ZeRO optimizer, which below ZeRO-3 it does not refer to. The result is remembered."""
    if not any(_has(optimizer, parameter) for optimizer in _optimizers):
        kind = getattr(sys.modules.get("deepspeed.runtime.base_optimizer"), "ZeROOptimizer", None)
        _optimizers.update(instances_of(kind) if kind else ())
    return next((optimizer for optimizer in _optimizers if _has(optimizer, parameter)), None)


def _has(optimizer: Any, parameter: Any) -> bool:
    groups = getattr(optimizer, "bit16_groups", None) or getattr(optimizer, "bf16_groups", ())
    return any(member is parameter for group in groups for member in group)
