"""The arguments of `estimate` and `largest_batch`, checked: the precision, the GPU, its links and the parallelism."""

import inspect
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from lightning_gpuprof.analysis.flops.known_gpus import DTYPES, Gpu, Peaks, find_gpu
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.estimation.links import TOPOLOGIES, Links
from lightning_gpuprof.estimation.parallelism import Parallelism
from lightning_gpuprof.estimation.quantization import FORMATS
from lightning_gpuprof.schema.records import MOST_RANKS, MOST_REPEATS

_CONTEXT_BYTES = 512 * 2**20  # what CUDA and its libraries take outside torch's allocator
_NCCL_BYTES = 350 * 10**6  # NCCL's buffers, also outside the allocator
_REQUIRED_GPU_KEYS = ("memory_mib", "gb_per_s", "float32", "bfloat16")
_GPU_DEFAULTS = {"name": "Custom GPU", "architecture": "sm80", "sms": 108, "cache_mib": 40}
_GPU_TEXT_KEYS = ("name", "architecture")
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
_COUNTS = {
    "accumulate": ("the batches in one update", MOST_REPEATS),
    "shards": ("the number of ranks that split the training state", MOST_RANKS),
    "replicas": ("the number of copies of the model", MOST_RANKS),
    "zero": ("the stage of ZeRO", 3),
}
_LINK_KEYS = ("gpus_per_node", "node_gb_per_s", "network_gb_per_s")
_LEAST_GB_PER_S = 0.001


@dataclass(frozen=True, kw_only=True)
class EstimateRequest:
    """Everything that an estimate depends on, except the step itself."""

    model: torch.nn.Module
    optimizer: Callable[..., Any] | None
    precision: str | None
    gpu: Gpu | None
    parallelism: Parallelism
    links: Links | None  # None without a GPU
    quantize: str | None
    gathers_in_half: bool  # FSDP's mixed precision: the passes get half-precision copies of the shards, and no autocast
    held_bytes: int = 0  # what else stays on the GPU throughout, such as a callback's copy of the weights
    results: dict[Any, Any] = field(default_factory=dict)  # operators' result shapes, cached across its fake steps

    @property
    def capacity_bytes(self) -> int | None:
        return None if self.gpu is None else capacity_bytes(self.gpu, self.parallelism.ranks)

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype of the weights and inputs in forward and backward; None keeps the model's own."""
        true, mixed = _PRECISIONS[self.precision or "32-true"]
        return mixed if self.gathers_in_half else true

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return None if self.gathers_in_half else _PRECISIONS[self.precision or "32-true"][1]


def checked_request(
    model: torch.nn.Module,
    optimizer: Callable[..., Any] | None,
    precision: str | int | None,
    *,
    device: str | Mapping[str, Any] | None,
    quantize: str | None = None,
    links: Mapping[str, Any] | None = None,
    **counts: Any,
) -> EstimateRequest:
    """Raise InputError for any argument that is wrong. `counts` holds the counts of `Parallelism`."""
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"estimate takes the model first, a torch.nn.Module, not {type(model).__name__}.")
    if optimizer is not None and not takes(optimizer, 1) and not takes(optimizer, 0):
        raise InputError(
            "estimate: optimizer must be a class such as torch.optim.AdamW, a function of the parameters such as "
            "lambda parameters: torch.optim.SGD(parameters, momentum=0.9), or a LightningModule's "
            f"configure_optimizers, not this {type(optimizer).__name__}."
        )
    if quantize is not None and quantize not in FORMATS:
        raise InputError(f"quantize={quantize!r} is not valid. Choose from {', '.join(FORMATS)}.")
    if links is not None and device is None:
        raise InputError("links needs a device, as without one there are no times.")
    gpu = None if device is None else gpu_of(device)
    counts = {name: _checked_count(name, value) for name, value in counts.items()}
    parallelism = Parallelism(**counts)
    if parallelism.ranks > MOST_RANKS:
        raise InputError(f"shards times replicas is {parallelism.ranks:,} ranks, and the limit is {MOST_RANKS:,}.")
    precision = None if precision is None else checked_precision(precision)
    is_mixed = (precision or "").endswith("-mixed")
    return EstimateRequest(
        model=model,
        optimizer=optimizer,
        precision=precision,
        gpu=gpu,
        parallelism=parallelism,
        links=None if gpu is None else links_of(gpu, links),
        quantize=quantize,
        gathers_in_half=is_mixed and parallelism.splits_weights and not _is_mostly_half(model),
    )


def checked_precision(precision: str | int) -> str:
    """Lightning's full name for a precision, such as "bf16-mixed" for "bf16"."""
    name = _SHORT_PRECISIONS.get(str(precision), str(precision))
    if name not in _PRECISIONS:
        raise InputError(f"precision={precision!r} is not valid. Choose from {', '.join(_PRECISIONS)}.")
    return name


def gpu_of(device: str | Mapping[str, Any]) -> Gpu:
    """The GPU that the ``device`` argument names or describes."""
    if isinstance(device, Mapping):
        return _described_gpu(device)
    if not isinstance(device, str):
        raise InputError(f"device={device!r} is not valid. Give a GPU's name, such as 'L40S', or a mapping of figures.")
    return find_gpu(device, if_unknown="For any other GPU, give device= a mapping of its figures.")


def links_of(gpu: Gpu, given: Mapping[str, Any] | None) -> Links:
    """The usual links of machines with this GPU, with any figures that the user gave in their place."""
    given = {} if given is None else given
    if problems := _link_problems(given):
        raise InputError(
            f"links {', and '.join(problems)}. Give any of the keys in dict(gpus_per_node=8, node_gb_per_s=20, "
            "network_gb_per_s=10). A rate is the bus bandwidth of a large all-reduce, as nccl-tests prints it."
        )
    wiring = TOPOLOGIES[gpu.link]
    rates = [float(given[key]) if key in given else None for key in ("node_gb_per_s", "network_gb_per_s")]
    return Links(wiring, int(given.get("gpus_per_node", wiring.gpus_per_node)), rates[0], rates[1])


def capacity_bytes(gpu: Gpu, ranks: int = 1) -> int:
    """The memory that is left for torch's allocator on each GPU of a job with so many ranks."""
    return max(0, gpu.memory_bytes - _CONTEXT_BYTES - (_NCCL_BYTES if ranks > 1 else 0))


def takes(function: Any, arguments: int) -> bool:
    """Whether the function can be called with this many positional arguments."""
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except TypeError:
        return False
    except ValueError:  # it has no signature to go by
        pass
    return True


def _described_gpu(given: Mapping[str, Any]) -> Gpu:
    keys = dict.fromkeys([*_REQUIRED_GPU_KEYS, *DTYPES, *_GPU_DEFAULTS])
    problems = [f"lacks {key!r}" for key in _REQUIRED_GPU_KEYS if key not in given]
    for key, value in given.items():
        if key not in keys:
            problems.append(f"has the unknown key {key!r}")
        elif not (isinstance(value, str) if key in _GPU_TEXT_KEYS else _is_positive(value)):
            problems.append(
                f"needs {'text' if key in _GPU_TEXT_KEYS else 'a positive number'} for {key!r}, not {value!r}"
            )
        elif key == "memory_mib" and value * 2**20 <= _CONTEXT_BYTES:
            problems.append(f"has {value} MiB of memory, but the CUDA context alone takes {_CONTEXT_BYTES // 2**20}")
        elif key == "architecture" and not re.fullmatch(r"sm\d+|gfx\w+", value):
            problems.append(f"needs a name such as 'sm89' or 'gfx942' for 'architecture', not {value!r}")
    if problems:
        raise InputError(
            f"device {', and '.join(problems)}. Describe a GPU as in dict(memory_mib=24209, gb_per_s=1008, "
            f"float32=82.6, bfloat16=165.2), with dense TFLOP/s. Its keys: {', '.join(keys)}."
        )
    figures = {**_GPU_DEFAULTS, "float16": given["bfloat16"], **given}
    rates = {dtype: float(figures[dtype]) * 1e12 for dtype in DTYPES if dtype in figures}
    return Gpu(
        name=figures["name"],
        architecture=figures["architecture"],
        peaks=Peaks(rates, float(figures["gb_per_s"]) * 1e9),
        memory_bytes=int(figures["memory_mib"] * 2**20),
        sms=max(1, int(figures["sms"])),
        cache_bytes=max(1, int(figures["cache_mib"] * 2**20)),
    )


def _is_positive(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 < float(value) < inf


def _is_mostly_half(model: torch.nn.Module) -> bool:
    """Whether most weights are in 16 bits already. FSDP then has nothing to cast, so "-mixed" means autocast."""
    weights = [each for each in model.parameters() if not is_lazy(each)]
    return 2 * sum(each.numel() for each in weights if each.itemsize <= 2) > sum(each.numel() for each in weights)


def _checked_count(name: str, value: object) -> int:
    meaning, highest = _COUNTS[name]
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or not 1 <= int(value) <= highest:
        raise InputError(f"{name}={value!r} is not valid. Give {meaning}, a whole number from 1 to {highest:,}.")
    return int(value)


def _link_problems(given: object) -> list[str]:
    if not isinstance(given, Mapping):
        return [f"must be a mapping, not {given!r}"]
    problems = []
    for key, value in given.items():
        if key not in _LINK_KEYS:
            problems.append(f"has the unknown key {key!r}")
        elif not _is_positive(value):
            problems.append(f"needs a positive number for {key!r}, not {value!r}")
        elif key == "gpus_per_node" and value % 1:
            problems.append(f"needs a whole number for {key!r}, not {value!r}")
        elif value < _LEAST_GB_PER_S:
            problems.append(f"needs at least {_LEAST_GB_PER_S} GB/s for {key!r}, not {value!r}")
    return problems
