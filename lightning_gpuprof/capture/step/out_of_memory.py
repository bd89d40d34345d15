"""Where a run ran out of memory, and what filled the device."""

import contextlib
import traceback

import torch

from lightning_gpuprof.analysis.attribution.autograd import Creators
from lightning_gpuprof.capture.device import Device
from lightning_gpuprof.capture.memory_census import what_filled
from lightning_gpuprof.capture.step.model_map import ModelMap
from lightning_gpuprof.capture.step.recorder import Recorder
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.torch_internals import module_calls

_IN_UPDATE = "in the optimizer's update"


def is_out_of_memory(error: BaseException) -> bool:
    return "out of memory" in str(error).lower()


def note_on_recorded(error: BaseException, recorder: Recorder, device: Device) -> Note:
    """For the error that ended a stopped step."""
    layer, phase = _called_layer(error, recorder.model), "forward"
    if recorder.backward.failed:
        layer, phase = (recorder.last_backward_layer(), "backward") if layer is None else (layer, "recompute")
    where = _place(error, layer, phase)
    filled = _filled(error, device, recorder.model, recorder.creators(), where)
    return Note("out-of-memory", f"Step {recorder.step} ran out of memory {where}. {filled}".strip())


def note_on_unrecorded(error: BaseException, model: torch.nn.Module, device: Device) -> Note:
    """With no hooks in place, nothing tells which layer saved a tensor, or whose backward was running."""
    layers = ModelMap(model)
    layer, phase = _called_layer(error, layers), "forward"
    if _passed_through(error, "torch.autograd.graph"):
        phase = "backward" if layer is None else "recompute"
    where = "in backward" if phase == "backward" else _place(error, layer, phase)
    filled = _filled(error, device, layers, None, where)
    return Note("out-of-memory", f"Outside the selected steps, the run ran out of memory {where}. {filled}".strip())


def _called_layer(error: BaseException, model: ModelMap) -> str | None:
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
    error: BaseException, device: Device, model: ModelMap, creators: Creators[str | None] | None, where: str
) -> str:
    with contextlib.suppress(RuntimeError):  # the device may have failed for good
        return what_filled(error, device, model, creators, in_update=where == _IN_UPDATE)
    return ""
