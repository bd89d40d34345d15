"""Running a script only to plan it: on the CPU although it was written for a GPU, and with a step that writes no file.

A real step may log or save at its first batch, and the fake one that stands for it must not.
"""

import builtins
import contextlib
import functools
import io
import os
import pathlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lightning_gpuprof.analysis.flops.known_gpus import Gpu
from lightning_gpuprof.torch_internals import patches
from lightning_gpuprof.torch_internals.features import Feature, find

_BEFORE_TORCHS_OWN = 5  # among the readers of saved storages, where CUDA's is at 20
_WITHOUT_EFFECT = ("set_device", "synchronize", "reset_peak_memory_stats", "set_per_process_memory_fraction")
_CAPABILITY_OF_OTHER_MAKES = 90
_DEVICE = "torch.utils._device"

DEFAULT_DEVICE = Feature(
    f"{_DEVICE}:DeviceContext.__init__(self, device)",
    without="A script that makes a GPU its default device cannot be planned",
)

_CHANGE_FOLDERS = ("mkdir", "rmdir", "remove", "unlink", "rename", "replace")  # of `os`
_OF_PATHLIB = getattr(pathlib, "_normal_accessor", None)  # in Python 3.10, it has those and `open` for itself


def show_gpus(gpu: Gpu, count: int, is_shown_to: Callable[[FrameType], bool]) -> None:
    """Make ``torch.cuda`` describe these GPUs, for good. Callers that they are not shown to are told of none."""

    def is_shown() -> bool:
        return is_shown_to(sys._getframe(3))  # above this, the answer and `patches.route`'s wrapper

    is_nvidia = gpu.architecture.startswith("sm")
    major, minor = divmod(int(gpu.architecture[2:]) if is_nvidia else _CAPABILITY_OF_OTHER_MAKES, 10)
    properties = SimpleNamespace(
        name=gpu.name, total_memory=gpu.memory_bytes, major=major, minor=minor, multi_processor_count=gpu.sms
    )
    patches.route(torch.cuda, "is_available", lambda _: is_shown())
    patches.route(torch.cuda, "device_count", lambda _: count if is_shown() else 0)
    answers = {
        "current_device": 0,
        "get_device_name": gpu.name,
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
        "mem_get_info": (gpu.memory_bytes, gpu.memory_bytes),
        "memory_summary": "",
        "is_bf16_supported": major >= 8,
        **dict.fromkeys(_WITHOUT_EFFECT),
    }
    for name, answer in answers.items():
        patches.route(torch.cuda, name, functools.partial(_answer, answer))


def _answer(answer: Any, *_args: Any, **_kwargs: Any) -> Any:
    return answer


class OnCpu(TorchFunctionMode):
    """From `begin` on, a tensor that this thread makes on a GPU, moves to one or loads onto one is on the CPU."""

    def begin(self) -> None:
        torch.serialization.register_package(_BEFORE_TORCHS_OWN, lambda _: None, _loaded_on_cpu)
        if DEFAULT_DEVICE.available():  # it acts after every other mode
            patches.route(
                find(_DEVICE), "DeviceContext.__init__", lambda begin, it, device: begin(it, _cpu_for(device))
            )
        self._thread = threading.get_ident()
        self.__enter__()

    def end(self) -> None:
        """Leave the mode, if this is its thread. Estimates see to devices themselves, and are faster without it."""
        if threading.get_ident() == self._thread:
            self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.to and len(args) > 1:
            args = (args[0], _cpu_for(args[1]), *args[2:])
        if "device" in kwargs:
            kwargs["device"] = _cpu_for(kwargs["device"])
        kwargs.pop("pin_memory", None)
        return func(*args, **kwargs)


def _cpu_for(device: Any) -> Any:
    is_gpu = type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))
    return "cpu" if is_gpu else device


def _loaded_on_cpu(storage: Any, location: str) -> Any:
    return storage if location.startswith("cuda") else None


@contextlib.contextmanager
def unwritten(model: torch.nn.Module) -> Iterator[None]:
    """While inside, no file is written, moved or deleted."""
    pretrained = {type(module) for module in model.modules() if hasattr(type(module), "save_pretrained")}
    savers = [(torch, "save"), *((kind, "save_pretrained") for kind in pretrained)]  # which do without Python's `open`
    changers = [(owner, name) for owner in (os, _OF_PATHLIB) for name in _CHANGE_FOLDERS if hasattr(owner, name)]
    with contextlib.ExitStack() as stack:
        for opener in filter(None, (builtins, io, _OF_PATHLIB)):
            stack.enter_context(patches.wrapped(opener, "open", _writing_nowhere))
        for owner, name in [*savers, *changers]:
            stack.enter_context(patches.replaced(owner, name, do_nothing))
        yield


def _writing_nowhere(open_file: Callable[..., Any]) -> Callable[..., Any]:
    def call(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not isinstance(file, int) and not set(mode).isdisjoint("wax+"):
            file, mode = os.devnull, mode.replace("x", "w")
        return open_file(file, mode, *args, **kwargs)

    return call


def do_nothing(*_args: Any, **_kwargs: Any) -> None:
    pass
