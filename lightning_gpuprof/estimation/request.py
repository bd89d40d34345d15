"""The arguments of `estimate` and `largest_batch`, checked."""

import inspect
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from lightning_gpuprof.analysis.flops.known_gpus import Gpu
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.estimation.quantization import FORMATS
from lightning_gpuprof.estimation.target import gpu_of

# Lightning's names: (the dtype of weights and inputs, autocast's dtype)
_PRECISIONS: dict[str, tuple[torch.dtype | None, torch.dtype | None]] = {
    "32-true": (None, None),
    "bf16-mixed": (None, torch.bfloat16),
    "16-mixed": (None, torch.float16),
    "bf16-true": (torch.bfloat16, None),
    "16-true": (torch.float16, None),
    "64-true": (torch.float64, None),
}
_SHORT_PRECISIONS = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed", "64": "64-true"}


@dataclass(frozen=True, kw_only=True)
class Request:
    model: torch.nn.Module
    optimizer: Callable[..., Any] | None
    precision: str | None
    gpu: Gpu | None
    shards: int
    quantize: str | None

    @property
    def dtype(self) -> torch.dtype | None:
        return _PRECISIONS[self.precision or "32-true"][0]

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return _PRECISIONS[self.precision or "32-true"][1]


def checked_request(
    model: torch.nn.Module,
    optimizer: Callable[..., Any] | None,
    precision: str | int | None,
    *,
    device: str | Mapping[str, Any] | None,
    shards: int,
    quantize: str | None,
) -> Request:
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"estimate takes the model first, a torch.nn.Module, not {type(model).__name__}.")
    if optimizer is not None and not takes(optimizer, 1) and not takes(optimizer, 0):
        raise InputError(
            "estimate: optimizer must be a class such as torch.optim.AdamW, a function of the parameters such as "
            "lambda parameters: torch.optim.SGD(parameters, momentum=0.9), or a LightningModule's "
            f"configure_optimizers, not this {type(optimizer).__name__}."
        )
    precision_name = None if precision is None else _SHORT_PRECISIONS.get(str(precision), str(precision))
    if precision_name is not None and precision_name not in _PRECISIONS:
        raise InputError(f"precision={precision!r} is not valid. Choose from {', '.join(_PRECISIONS)}.")
    if not isinstance(shards, numbers.Integral) or isinstance(shards, bool) or shards < 1:
        raise InputError(f"shards={shards!r} is not valid. Give the number of ranks, a whole number from 1.")
    if quantize is not None and quantize not in FORMATS:
        raise InputError(f"quantize={quantize!r} is not valid. Choose from {', '.join(FORMATS)}.")
    return Request(
        model=model,
        optimizer=optimizer,
        precision=precision_name,
        gpu=None if device is None else gpu_of(device),
        shards=int(shards),
        quantize=quantize,
    )


def takes(function: Any, arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except TypeError:
        return False
    except ValueError:  # it has no signature to go by
        pass
    return True
