"""Explaining an out-of-memory error: where it struck, what filled the device, and what to try.

The error's traceback keeps the step's tensors alive, so they can still be counted.
"""

import contextlib
import heapq
import re
import traceback
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from lightning_gpuprof.analysis.attribution.autograd import Creators
from lightning_gpuprof.capture.device import DeviceInterface, device_for
from lightning_gpuprof.capture.step.autograd_graph import SavedTensors, Walk, nodes_behind, storages_of
from lightning_gpuprof.capture.step.model_map import ModelBlocks, ModelMap
from lightning_gpuprof.capture.step.recorder import StepRecorder
from lightning_gpuprof.garbage_collector import instances_of
from lightning_gpuprof.schema.memory import KIND_LABELS, KnownTensor, LiveTensor, describe_kinds
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.torch_internals import autograd, module_calls, tensors
from lightning_gpuprof.units import scaled

_IN_UPDATE = "in the optimizer's update"
_LARGEST = 3
_NOTABLE_SHARE = 0.1  # of the device's memory
_OUTSIZED_SHARE = 0.25  # of all tensors, for a single new one
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_SIZE = rf"([\d.]+) ({'|'.join(_UNITS)})"
_WAYS_DOWN = {
    "parameters": "Store frozen weights in bfloat16 or quantized, or shard the model.",
    "gradients": "Train fewer parameters, as with LoRA, or shard the model.",
    "optimizer": "Use an 8-bit optimizer, train fewer parameters, or shard the model.",
    "saved": "Checkpoint the model's blocks, or use a smaller batch with gradient accumulation.",
    "other": "Look for tensors that the script keeps on the GPU, or use a smaller batch.",
}


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error says that memory ran out, on whichever device."""
    return "out of memory" in str(error).lower()


def note_on_recorded(error: BaseException, recorder: StepRecorder, device: DeviceInterface) -> Note:
    """Explain the error that has ended a recorded step."""
    layer, phase = _called_layer(error, recorder.model), "forward"
    if recorder.backward.failed:
        layer, phase = (recorder.last_backward_layer(), "backward") if layer is None else (layer, "recompute")
    where = _place(error, layer, phase)
    filled = _filled(error, device, recorder.model, recorder.creators(), where)
    return Note("out-of-memory", f"Step {recorder.step} ran out of memory {where}. {filled}".strip())


def note_on_unrecorded(error: BaseException, model: torch.nn.Module, device: DeviceInterface) -> Note:
    """Explain an error in any other step. With no hooks, nothing tells which layer saved a tensor or ran backward."""
    layers = ModelMap(model)
    layer, phase = _called_layer(error, layers), "forward"
    if _passed_through(error, "torch.autograd.graph"):
        phase = "backward" if layer is None else "recompute"
    where = "in backward" if phase == "backward" else _place(error, layer, phase)
    filled = _filled(error, device, layers, None, where)
    return Note("out-of-memory", f"Outside the selected steps, the run ran out of memory {where}. {filled}".strip())


def _called_layer(error: BaseException, model: ModelMap) -> str | None:
    """The innermost layer whose call is in the traceback."""
    called = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if mark := model.marks.get(id(module_calls.called_in(frame))):
            called = mark.name
    return called


def _passed_through(error: BaseException, module: str) -> bool:
    return any(frame.f_globals.get("__name__") == module for frame, _ in traceback.walk_tb(error.__traceback__))


def _place(error: BaseException, layer: str | None, phase: str) -> str:
    if layer is not None:
        return f"in the {phase} of layer {layer or '(root)'}"
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    in_update = bool(modules) and "optim" in modules[-1].split(".")  # a closure's forward passes through it too
    return _IN_UPDATE if in_update else "outside every layer"


def _filled(
    error: BaseException, device: DeviceInterface, model: ModelMap, creators: Creators[str | None] | None, where: str
) -> str:
    with contextlib.suppress(RuntimeError):  # the device may have failed for good
        return _what_filled(error, device, model, creators, in_update=where == _IN_UPDATE)
    return ""


class _ErrorFigures(NamedTuple):
    """The figures in torch's message. They are of the very moment, before any temporary was freed."""

    requested: int | None
    allocated: int | None
    cached: int | None
    free: int | None
    total: int | None
    allowed: int | None  # by set_per_process_memory_fraction

    @classmethod
    def of(cls, error: BaseException) -> "_ErrorFigures":
        def size(pattern: str) -> int | None:
            match = re.search(pattern.format(_SIZE), str(error))
            return round(float(match[1]) * _UNITS[match[2]]) if match else None

        return cls(
            requested=size("Tried to allocate {}"),
            allocated=size("{} is allocated by PyTorch"),
            cached=size("{} is reserved by PyTorch but unallocated"),
            free=size("of which {} is free"),
            total=size("total capacity of {}"),
            allowed=size("{} allowed"),
        )


def _what_filled(
    error: BaseException,
    device: DeviceInterface,
    model: ModelMap,
    creators: Creators[str | None] | None,
    in_update: bool,
) -> str:
    """Say what filled the device; nothing if we do not see its memory. `creators` tell which layer saved a tensor."""
    if device.gpus and (full := re.search(r"GPU (\d+) has a total", str(error))):  # it may be another of the model's
        device = device_for(torch.device(device.torch_device.type, int(full[1])))
    allocated_now = device.allocated_bytes()
    if allocated_now is None:
        return ""
    failure, alive = _ErrorFigures.of(error), list(_live_tensors(device, model, creators))
    sizes = dict.fromkeys(KIND_LABELS, 0)
    for tensor in alive:
        if tensor.kind != "other":
            sizes[tensor.kind] += tensor.bytes
    allocated = max(failure.allocated or allocated_now, sum(sizes.values()))
    sizes["other"] = allocated - sum(sizes.values())
    asked = "" if failure.requested is None else f" when {scaled(failure.requested, 'B')} more were asked for"
    of_total = "" if failure.total is None else f" of the GPU's {scaled(failure.total, 'B')}"
    if failure.allowed is not None:
        of_total = f" of the {scaled(failure.allowed, 'B')} allowed"
    sentences = [f"Tensors took {scaled(allocated, 'B')}{of_total}{asked}: {describe_kinds(sizes) or 'none'}."]
    if largest := heapq.nlargest(_LARGEST, alive, key=attrgetter("bytes")):
        sentences.append(f"The largest: {', '.join(map(_described, largest))}.")
    sentences += _beside_tensors(failure, allocated)
    return " ".join([*sentences, _next_step(sizes, failure.requested or 0, in_update)])


def _next_step(sizes: dict[str, int], requested: int, in_update: bool) -> str:
    """The advice that fits best."""
    allocated = sum(sizes.values())
    if in_update and sizes["other"] >= _NOTABLE_SHARE * allocated:
        return "Give the optimizer fused=True or foreach=False, which need no buffers for all parameters."
    if not in_update and requested >= _OUTSIZED_SHARE * allocated:
        return "Compute a tensor this large in chunks, as a chunked loss does with logits, or use a smaller batch."
    return _WAYS_DOWN[max(sizes, key=sizes.__getitem__)]


def _live_tensors(
    device: DeviceInterface, model: ModelMap, creators: Creators[str | None] | None
) -> Iterator[LiveTensor]:
    """Each block that Python or an autograd graph holds, once."""
    objects: list[Any] = [*instances_of(torch.Tensor), *instances_of(torch.optim.Optimizer)]
    optimizers = [value for value in objects if isinstance(value, torch.optim.Optimizer)]
    plain = [value for value in objects if isinstance(value, torch.Tensor) and tensors.is_plain(value)]
    blocks = ModelBlocks(model, device.locate)
    kinds = {
        "parameters": blocks.parameters(),
        "optimizer": blocks.optimizer_state(optimizers),
        "gradients": blocks.gradients(model.owned_parameters()),
        "saved": _saved_behind(plain, device, model, creators or Creators()),
        "other": [KnownTensor(*block) for block in map(device.locate, plain) if block is not None],
    }
    seen = set()
    for kind, found in kinds.items():
        for known in found:
            if known.address not in seen:
                seen.add(known.address)
                yield LiveTensor(known.bytes, kind, known.layer, operator=None)


def _saved_behind(
    roots: list[torch.Tensor], device: DeviceInterface, model: ModelMap, creators: Creators[str | None]
) -> list[KnownTensor]:
    if not autograd.can_read_saved():
        return []
    saved = SavedTensors(device.locate)
    saved.read(Walk(nodes_behind(roots), set()), storages_of(model.current_tensors()))
    return [known for call in saved.blocks(creators) for known in call]


def _described(tensor: LiveTensor) -> str:
    layer = "" if tensor.layer is None else f", {tensor.layer or '(root)'}"
    return f"{scaled(tensor.bytes, 'B')} ({KIND_LABELS[tensor.kind]}{layer})"


def _beside_tensors(failure: _ErrorFigures, allocated: int) -> Iterator[str]:
    """Sentences on the memory that no tensor held, where that was much."""
    if failure.total is None or failure.cached is None or failure.free is None:
        return
    if failure.cached >= _NOTABLE_SHARE * failure.total:
        yield (
            f"Another {scaled(failure.cached, 'B')} were cached in pieces too small to use: "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True avoids that."
        )
    outside = failure.total - failure.free - failure.cached - allocated
    if outside >= _NOTABLE_SHARE * failure.total:
        yield f"Other processes, the CUDA context and libraries took {scaled(outside, 'B')}."
