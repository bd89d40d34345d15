"""What a trial learns of its script: which lines make its optimizers and its Trainer, and call its models."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_gpuprof.capture.laps import Lap
from lightning_gpuprof.capture.recording import RunInfo
from lightning_gpuprof.integrations.script.models import ScriptModels
from lightning_gpuprof.integrations.trial.loaders import LoaderWatch
from lightning_gpuprof.integrations.trial.places import SourceLine, checkpoint_caller, current_line, name_of
from lightning_gpuprof.torch_internals import module_calls, module_parts, patches, trainers

LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")
FABRICS = ("lightning.fabric", "lightning_fabric")
# By kind of loop: the modules, and the function in them that gets the loop's settings.
_SETTINGS = {
    "lightning": (LIGHTNINGS, "Trainer.__init__"),
    "transformers": (["transformers.training_args"], "TrainingArguments.__post_init__"),
    "fabric": (FABRICS, "Fabric.__init__"),
    "accelerate": (["accelerate.accelerator"], "Accelerator.__init__"),
}


class LoopSettings(NamedTuple):
    """Those of a Lightning Trainer, a TrainingArguments, a Fabric or an Accelerator."""

    owner: str  # the name of its class
    current_line: SourceLine
    checkpointing: list[str]  # the arguments that turn it on, by the names that the script uses


class CalledModel(NamedTuple):
    """A Trainer's model, or a module that another loop calls itself."""

    module: nn.Module
    name: str  # on the line that calls it, or that starts the Trainer
    current_line: SourceLine
    has_gradients: bool


class ScriptWatch:
    """It watches from when it is made until the process ends. A change acts through its lists of callbacks.

    Attributes:
        loop: As in `Proposal`.
        settings: The latest of each kind of loop.
        trainer: Lightning's.
        checkpoints: Who calls ``checkpoint``: a library, or with none the user's line.
        before_first_call: Each gets a new one of `models`.
        before_training: Each is called up to the first step, whenever the script may have made its own settings.
    """

    def __init__(self, notes_checkpoints: bool) -> None:
        self.loop = "plain"
        self.device = torch.device("cpu")
        self.settings: dict[str, LoopSettings] = {}
        self.trainer: Any = None
        self.loaders = LoaderWatch()
        self.optimizers: weakref.WeakKeyDictionary[Any, SourceLine] = weakref.WeakKeyDictionary()
        self.checkpoints: dict[SourceLine, None] = {}
        self.before_first_call: list[Callable[[nn.Module], object]] = []
        self.before_training: list[Callable[[], None]] = []
        self._models: dict[int, CalledModel] = {}  # by the module's id
        self._known_parts = weakref.WeakSet[nn.Module]()
        self._for_the_first_step = contextlib.ExitStack()

        self._for_the_first_step.enter_context(module_calls.outermost_calls_seen(self._calling))
        patches.route(torch.optim, "Optimizer.__init__", self._making_optimizer)
        for loop, (modules, function) in _SETTINGS.items():
            patches.route_once_imported(modules, function, functools.partial(self._making_settings, loop))
        if notes_checkpoints:
            patches.route_once_imported(["torch.utils.checkpoint"], "checkpoint", self._checkpointing)

    @property
    def models(self) -> list[CalledModel]:
        """Those up to the end of the first step."""
        return list(self._models.values())

    @property
    def start(self) -> SourceLine:
        """The line that starts a Trainer, or else the first that calls a model in order to train it."""
        first = max(self.models, key=lambda model: model.has_gradients, default=None)
        return SourceLine() if first is None else SourceLine(first.place.source)

    def training_began(self, run: RunInfo) -> None:
        self.loop = run.trainer or next((loop for loop in ("fabric", "accelerate") if loop in self.settings), "plain")
        self.device, self.trainer = run.device(), run.model.trainer if run.trainer == "lightning" else None
        if run.trainer is not None:
            self._for_the_first_step.close()  # a Trainer calls its model through wrappers, or only the model's parts
            self._models.clear()
            self._known_parts.clear()
            self._calling(next(run.model.children()) if isinstance(run.model, ScriptModels) else run.model)
        for action in self.before_training:
            action()

    def step_ended(self, lap: Lap) -> None:
        if lap.has_backward:
            self._for_the_first_step.close()
        self.loaders.step_ended(lap)

    def _making_settings(self, loop: str, make: Callable[..., None], made: Any, *args: Any, **kwargs: Any) -> None:
        self.settings[loop] = LoopSettings(type(made).__name__, current_line(), trainers.checkpointing_arguments(made))
        make(made, *args, **kwargs)

    def _making_optimizer(self, make: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        make(optimizer, *args, **kwargs)
        self.optimizers[optimizer] = current_line()

    def _checkpointing(self, checkpoint: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.checkpoints[checkpoint_caller()] = None
        return checkpoint(*args, **kwargs)

    def _calling(self, module: nn.Module) -> None:
        known, has_gradients = self._models.get(id(module)), torch.is_grad_enabled()
        is_new = module not in self._known_parts and module_parts.has_parameters(module)
        was_only_evaluated = known is not None and not known.has_gradients
        if is_new or (was_only_evaluated and has_gradients):
            self._models[id(module)] = CalledModel(module, name_of(module), current_line(), has_gradients)
        if is_new:
            self._known_parts.update(module_parts.all_modules(module))
            for action in self.before_training:
                action()
            for change in self.before_first_call:
                change(module)
