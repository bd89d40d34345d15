"""Notes what a script builds, and on which lines: its Trainer, models, optimizers and DataLoaders.

`changes` words its edits from these notes, and applies them through the callbacks that are kept here.
"""

import contextlib
import functools
import sys
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_gpuprof.capture.recording import RunInfo
from lightning_gpuprof.capture.step_stats import StepStats
from lightning_gpuprof.capture.user_code import OURS, frames_from, library_of, users_line
from lightning_gpuprof.integrations.unedited.models import ScriptModels
from lightning_gpuprof.launcher import run_status
from lightning_gpuprof.torch_internals import dynamo, loaders, module_calls, module_parts, patches, trainers
from lightning_gpuprof.torch_internals.tensors import first_tensors

_BUILD_FROM_CONFIGS = ("jsonargparse", "hydra._internal.instantiate", "lightning.pytorch.cli", "pytorch_lightning.cli")
_BUILDS_FROM_FLAGS = "transformers.hf_argparser"

_REBUILD_LOADERS = ("lightning", "pytorch_lightning", "lightning_fabric", "accelerate")
_LINE_ATTRIBUTE = "_lightning_gpuprof_place"  # an attribute, so that it goes with a loader to a spawned rank
_VALUES_OF_A_SAMPLE = 64  # are kept from each tensor, to tell samples apart
_MOST_SAMPLES = 4096  # are checked for repeats

LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")
FABRICS = ("lightning.fabric", "lightning_fabric")
# By kind of loop: the modules, and the function in them that gets the loop's settings.
_SETTINGS = {
    "lightning": (LIGHTNINGS, "Trainer.__init__"),
    "transformers": (["transformers.training_args"], "TrainingArguments.__post_init__"),
    "fabric": (FABRICS, "Fabric.__init__"),
    "accelerate": (["accelerate.accelerator"], "Accelerator.__init__"),
}


class SourceLine(NamedTuple):
    """The line of the user's code that has made or called something."""

    source: str | None = None  # as ``file:line``
    library: str = ""  # the library that does the work for that line, if any
    is_configured: bool = False  # the arguments come from a config file or from flags, and are not on that line


class LoopSettings(NamedTuple):
    """Where the script makes its Lightning Trainer, TrainingArguments, Fabric or Accelerator."""

    owner: str  # the name of its class
    line: SourceLine
    checkpointing: list[str]  # the arguments that turn it on, by the names that the script uses


class CalledModel(NamedTuple):
    """A Trainer's model, or a module that another loop calls itself."""

    module: nn.Module
    name: str  # on the line that calls it, or that starts the Trainer
    line: SourceLine
    has_gradients: bool


class ScriptWatch:
    """Watches the script from now until the process ends.

    Attributes:
        loop: The kind of training loop, as in `Proposal.loop`.
        settings: The latest settings for each kind of loop.
        trainer: The Lightning Trainer, or None in any other loop.
        optimizers: The line that has made each optimizer.
        checkpoints: The callers of ``checkpoint``: each is a library, or else a line of the user's.
        before_first_call: Functions to call with each new model, before it first runs.
        before_training: Functions to call before the first step. They may be called several times, so as to come
            after the script's own settings.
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
        """The models that were called up to the end of the first step."""
        return list(self._models.values())

    @property
    def start(self) -> SourceLine:
        """The line that starts a Trainer, or else the first that calls a model in order to train it."""
        first = max(self.models, key=lambda model: model.has_gradients, default=None)
        return SourceLine() if first is None else SourceLine(first.line.source)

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

    def step_ended(self, stats: StepStats) -> None:
        if stats.has_backward:
            self._for_the_first_step.close()
        self.loaders.step_ended(stats)

    def _making_settings(self, loop: str, make: Callable[..., None], made: Any, *args: Any, **kwargs: Any) -> None:
        self.settings[loop] = LoopSettings(type(made).__name__, _current_line(), trainers.checkpointing_arguments(made))
        make(made, *args, **kwargs)

    def _making_optimizer(self, make: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        make(optimizer, *args, **kwargs)
        self.optimizers[optimizer] = _current_line()

    def _checkpointing(self, checkpoint: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.checkpoints[checkpoint_caller()] = None
        return checkpoint(*args, **kwargs)

    def _calling(self, module: nn.Module) -> None:
        known, has_gradients = self._models.get(id(module)), torch.is_grad_enabled()
        is_new = module not in self._known_parts and module_parts.has_parameters(module)
        was_only_evaluated = known is not None and not known.has_gradients
        if is_new or (was_only_evaluated and has_gradients):
            self._models[id(module)] = CalledModel(module, _expression_for(module), _current_line(), has_gradients)
        if is_new:
            self._known_parts.update(module_parts.all_modules(module))
            for action in self.before_training:
                action()
            for change in self.before_first_call:
                change(module)


# DataLoaders


class LoaderConfig(NamedTuple):
    """What tells one of the script's DataLoaders from another. It stays the same if a library rebuilds the loader."""

    line: SourceLine
    workers: int
    pins_memory: bool
    is_stream: bool
    restarts_after: int | None  # the batches of an epoch, if it starts new workers for each and that is known


@dataclass
class LoaderUsage:
    """What one loader has delivered in all its epochs, and how long those took to start and to end."""

    samples: int = 0  # in `excerpts`
    excerpts: list[list[torch.Tensor]] = field(default_factory=list)  # a few values of each batch
    starts_s: dict[int, float] = field(default_factory=dict)  # the wait for an epoch's first batch, by step
    ends_s: list[float] = field(default_factory=list)  # the time of each fetch that found its epoch over

    def sample_keys(self) -> list[int]:
        """A hash of each sample. They are worked out after the steps, so that they do not add to their time."""
        keys = []
        for excerpt in self.excerpts:
            rows_by_tensor = [map(tuple, part.tolist()) for part in excerpt]
            keys += [hash(sample) for sample in zip(*rows_by_tensor, strict=True)]
        return keys


@dataclass
class _LoaderEpoch:
    loader: LoaderConfig
    dataset: int  # its id
    start_s: float | None  # None once it has given a batch


class LoaderWatch:
    """Watches all DataLoaders from now until the process ends.

    Attributes:
        before_epoch: Functions to call with a DataLoader that is about to start, and with the line that has made it.
        has_batches_on_a_gpu: Whether any loader has delivered a batch that was on a GPU already.
    """

    def __init__(self) -> None:
        self.before_epoch: list[Callable[[Any, str | None], None]] = []
        self.has_batches_on_a_gpu = False
        self.usage: dict[LoaderConfig, LoaderUsage] = defaultdict(LoaderUsage)
        self._epochs: weakref.WeakKeyDictionary[Any, _LoaderEpoch] = weakref.WeakKeyDictionary()  # by their iterators
        self._latest: dict[int, LoaderConfig] = {}  # by the id of its dataset
        self._steps_fed: Counter[LoaderConfig] = Counter()
        self._step = 0
        self._patches = contextlib.ExitStack()
        patches.route(torch.utils.data, "DataLoader.__init__", _making_loader)
        patches.route(torch.utils.data, "DataLoader.__iter__", self._starting_epoch)
        patches.route(torch.utils.data, "get_worker_info", _asking_for_worker)
        self._patches.enter_context(loaders.fetches_wrapped(self._noting_batches))

    def step_ended(self, stats: StepStats) -> None:
        self._step = stats.step + 1
        for feed, _ in stats.batches:
            if (loader := self._latest.get((feed.inner or feed).source)) is not None:
                self._steps_fed[loader] += 1

    def of_training(self) -> list[LoaderConfig]:
        """The loaders that feed the training steps. One that feeds few of them belongs to an evaluation."""
        most = max(self._steps_fed.values(), default=0)
        return [loader for loader, steps in self._steps_fed.items() if 2 * steps >= most]

    def _starting_epoch(self, start: Callable[[Any], Any], loader: Any) -> Any:
        made_at = vars(loader).get(_LINE_ATTRIBUTE) or SourceLine()
        for change in self.before_epoch:
            change(loader, made_at.source)
        began = time.perf_counter()
        iterator = start(loader)
        start_s, is_stream = time.perf_counter() - began, isinstance(loader.dataset, IterableDataset)
        described = LoaderConfig(made_at, loader.num_workers, loader.pin_memory, is_stream, _restarts_after(loader))
        self._epochs[iterator] = _LoaderEpoch(described, id(loader.dataset), start_s)
        return iterator

    def _noting_batches(self, fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def call(iterator: Any) -> Any:
            if torch.compiler.is_compiling() or (epoch := self._epochs.get(iterator)) is None:
                return fetch(iterator)
            usage, began = self.usage[epoch.loader], time.perf_counter()
            try:
                batch = fetch(iterator)
            except StopIteration:
                usage.ends_s.append(time.perf_counter() - began)
                raise
            if epoch.start_s is not None:
                usage.starts_s[self._step], epoch.start_s = epoch.start_s + time.perf_counter() - began, None
            self._latest[epoch.dataset] = epoch.loader
            if usage.samples < _MOST_SAMPLES:
                tensors = first_tensors([batch])
                self.has_batches_on_a_gpu |= any(not tensor.is_cpu for tensor in tensors)
                if excerpt := _excerpt_of(tensors):
                    usage.excerpts.append(excerpt)
                    usage.samples += len(excerpt[0])
            return batch

        dynamo.never_compile([call])
        return call


def _restarts_after(loader: Any) -> int | None:
    """The batches in an epoch, if each epoch starts new workers. A stream is not asked: torch would then check it."""
    if loader.num_workers and not loader.persistent_workers and not isinstance(loader.dataset, IterableDataset):
        with contextlib.suppress(TypeError, NotImplementedError):  # a sampler may have no length
            return len(loader)
    return None


def _making_loader(make: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
    make(loader, *args, **kwargs)
    vars(loader)[_LINE_ATTRIBUTE] = _line_of_the_original() or _current_line()


def _line_of_the_original() -> SourceLine | None:
    """The line of the script's own loader, where Lightning or Accelerate rebuilds it to give each rank its share."""
    for frame in frames_from(sys._getframe()):
        library = library_of(frame.f_code.co_filename)
        if library is None:
            break
        if library in _REBUILD_LOADERS and isinstance(original := frame.f_locals.get("dataloader"), DataLoader):
            return vars(original).get(_LINE_ATTRIBUTE)
    return None


def _asking_for_worker(get_worker_info: Callable[[], Any]) -> Any:
    worker = get_worker_info()
    return None if worker is None else _WatchedWorkerInfo(worker)


class _WatchedWorkerInfo(patches.StandIn):
    """Notes whether a dataset reads ``num_workers``, as sharding needs. The worker's id may only be a seed."""

    @property
    def num_workers(self) -> Any:
        _note_sharding()
        return self.__wrapped__.num_workers


@functools.cache
def _note_sharding() -> None:
    run_status.raise_flag(run_status.SHARDS_ITS_STREAM)


def _excerpt_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copy a few values of each sample, from all its CPU tensors. Reading a GPU's would make the loop wait."""
    plain = [each for each in tensors if each.is_cpu and each.dim() and each.numel() and each.layout is torch.strided]
    parts = []
    for tensor in plain:
        if len(tensor) == len(plain[0]):
            rows = tensor.detach().reshape(len(tensor), -1)
            parts.append(rows[:, :: -(-rows.shape[1] // _VALUES_OF_A_SAMPLE)].clone())
    return parts


# The user's lines


def _frames_up_to_the_user() -> Iterator[FrameType]:
    """The stack as far as the user's innermost frame. A dataclass's generated ``__init__`` is not the user's."""
    for frame in frames_from(sys._getframe(1)):
        code = frame.f_code
        if (code.co_name, code.co_filename) != ("__init__", "<string>"):
            yield frame
            if library_of(code.co_filename) is None:
                return


def _current_line() -> SourceLine:
    frames = list(_frames_up_to_the_user())
    modules = (str(frame.f_globals.get("__name__")) for frame in frames)
    is_configured = any(module.startswith((*_BUILD_FROM_CONFIGS, _BUILDS_FROM_FLAGS)) for module in modules)
    return SourceLine(*users_line((frame.f_code.co_filename, frame.f_lineno) for frame in frames), is_configured)


def checkpoint_caller() -> SourceLine:
    """Who is calling ``checkpoint`` now. torch's own ``checkpoint_wrapper`` counts as a library."""
    for frame in _frames_up_to_the_user():
        library = library_of(frame.f_code.co_filename)
        if library not in (None, OURS) and frame.f_globals.get("__name__") != "torch.utils.checkpoint":
            return SourceLine(library=library or "")
    return SourceLine(_current_line().source)


def _expression_for(module: nn.Module) -> str:
    """The shortest expression for a module on the user's running line, such as ``self.net.blocks[0]``."""
    *_, frame = _frames_up_to_the_user()
    names = []
    for variable, value in (frame.f_globals | dict(frame.f_locals)).items():
        holders = {variable: value}
        if variable in ("self", "trainer") and not isinstance(value, nn.Module):
            holders = {f"{variable}.{key}": part for key, part in getattr(value, "__dict__", {}).items()}
        for name, holder in holders.items():
            if issubclass(type(holder), nn.Module) and module_parts.is_built(holder):
                names += [name + _as_python(path) for path, part in holder.named_modules() if part is module]
    return min(names, key=lambda name: (name.count(".") + name.count("["), len(name)), default="model")


def _as_python(path: str) -> str:
    return "".join(f"[{part}]" if part.isdecimal() else f".{part}" for part in path.split(".") if part)
