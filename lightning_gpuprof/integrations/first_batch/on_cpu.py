"""Patches torch for a planned script: it sees the planned GPU, computes on the CPU, and is stopped if it trains."""

import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_gpuprof.analysis.flops.known_gpus import find_gpu
from lightning_gpuprof.capture.user_code import library_of
from lightning_gpuprof.integrations.first_batch import ending
from lightning_gpuprof.launcher import run_status
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.torch_internals import dry_run, launchers, patches

_EAGER = Note(
    "not-compiled",
    "The script compiles its model, and the plan is for eager steps. Compiled ones are usually faster and smaller.",
)
redirection = dry_run.OnCpu()
notes: dict[Note, None] = {}  # an ordered set, on what the script has asked for and the plan leaves out


def prepare_torch(torch: Any) -> None:
    """Patch torch, right after the script has imported it."""
    gpu = find_gpu(run_status.question().devices[0])
    dry_run.show_gpus(gpu, launchers.ranks() or 1, _is_the_scripts)
    redirection.begin()
    warnings.filterwarnings("ignore", "'pin_memory' argument is set")  # of a DataLoader, which sees no GPU
    patches.route(torch, "compile", _noting_compilation)
    patches.route(torch.autograd, "backward", _only_in_estimates)
    register_optimizer_step_pre_hook(lambda *_: None if ending.is_answering() else _refuse_loop())
    patches.route(torch.nn.parallel, "DistributedDataParallel.__init__", _refuse_loop)  # no Trainer makes one here


def refuse_fabric(package: Any) -> None:
    """Refuse a script as it makes its Fabric, which would else fail for want of a GPU before any backward."""
    patches.route(package, "Fabric.__init__", _refuse_loop)


def _is_the_scripts(frame: FrameType) -> bool:
    """Only the user's own code is shown the GPU. A library that saw one would go on to use its driver."""
    return library_of(frame.f_code.co_filename) is None


def _noting_compilation(compile_it: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Note that the script compiles a module or its method. Plain functions are ignored, as libraries compile some."""
    if any(isinstance(getattr(each, "__self__", each), nn.Module) for each in (*args, *kwargs.values())):
        notes[_EAGER] = None
    return compile_it(*args, **kwargs)


def _only_in_estimates(backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if not ending.is_answering():
        _refuse_loop()
    backward(*args, **kwargs)


def _refuse_loop(*_args: Any, **_kwargs: Any) -> NoReturn:
    ending.refuse(
        "the script trains in a loop of its own, and plan follows only a Lightning or Hugging Face Trainer. "
        f"It was stopped before any update. {ending.IN_PYTHON}"
    )
