"""What a trial learns of its script: which lines make its loaders, optimizers and Trainer, and call its models."""

import contextlib
import functools
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_gpuprof.capture.laps import Lap, first_tensors
from lightning_gpuprof.capture.recording import RunInfo
from lightning_gpuprof.capture.step.model_map import class_name
from lightning_gpuprof.capture.user_code import OURS, frames_from, library_of, users_line
from lightning_gpuprof.formats import trial_status
from lightning_gpuprof.integrations.unedited.models import Models
from lightning_gpuprof.torch_internals import dynamo, loaders, module_calls, module_parts, patches, trainers

LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")
FABRICS = ("lightning.fabric", "lightning_fabric")
# By kind of loop: the modules, and the function in them that gets the loop's settings.
_SETTINGS = {
    "lightning": (LIGHTNINGS, "Trainer.__init__"),
    "transformers": (["transformers.training_args"], "TrainingArguments.__post_init__"),
    "fabric": (FABRICS, "Fabric.__init__"),
    "accelerate": (["accelerate.accelerator"], "Accelerator.__init__"),
}
_REBUILD_LOADERS = ("lightning", "pytorch_lightning", "lightning_fabric", "accelerate")
_ASK_FOR_OTHER_REASONS = (OURS, "torch", "transformers")  # which worker they are in, as to seed it
_PLACE = "_lightning_gpuprof_place"  # an attribute, so that it goes with a loader to a spawned rank
_VALUES_OF_A_SAMPLE, _MOST_SAMPLES = 64, 4096  # that tell samples apart, and whose keys are kept


class Place(NamedTuple):
    source: str | None  # the user's line
    library: str  # the one that acts for that line, if any


class Loader(NamedTuple):
    place: Place
    workers: int
    pins_memory: bool
    is_stream: bool


class Settings(NamedTuple):
    """A Lightning Trainer, a TrainingArguments, a Fabric or an Accelerator."""

    owner: Any
    source: str | None
    checkpointing: list[str]  # the arguments that turn it on, by the names that the script uses


class Model(NamedTuple):
    """A Trainer's model, or a module that another loop calls itself."""

    module: nn.Module
    name: str  # as the script would write it
    whole_name: str  # of the model that it is a part of


def _place() -> Place:
    """A dataclass's generated ``__init__`` has no file, and is no line of the user's."""
    frames = (frame for frame in frames_from(sys._getframe()) if not _is_generated(frame))
    return Place(*users_line((frame.f_code.co_filename, frame.f_lineno) for frame in frames))


def _is_generated(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__init__" and frame.f_code.co_filename == "<string>"


class Script:
    """It watches from when it is made until the process ends. A change acts through its lists of callbacks.

    Attributes:
        loop: As in `Proposal`.
        settings: The latest of each kind of loop.
        start: The line that starts a Trainer, or else the first that calls a model.
        models: Those of the first step.
        checkpoints: Who calls ``checkpoint``: a library, or with none the user's line.
        has_batches_on_a_gpu: Whether any loader has made such a batch.
        before_epoch: Each gets a DataLoader that is about to start, and the line that has made it.
        before_first_call: Each gets a new one of `models`.
        before_training: Each is called up to the first step, whenever the script may have made its own settings.
    """

    def __init__(self, notes_checkpoints: bool) -> None:
        self.loop = "plain"
        self.device = torch.device("cpu")
        self.settings: dict[str, Settings] = {}
        self.start: str | None = None
        self.models: list[Model] = []
        self.optimizers: weakref.WeakKeyDictionary[Any, Place] = weakref.WeakKeyDictionary()
        self.checkpoints: dict[Place, None] = {}
        self.has_batches_on_a_gpu = False
        self.before_epoch: list[Callable[[Any, str | None], None]] = []
        self.before_first_call: list[Callable[[nn.Module], object]] = []
        self.before_training: list[Callable[[], None]] = []
        self._names, self._known_modules = Models(), weakref.WeakSet[nn.Module]()
        self._by_iterator: weakref.WeakKeyDictionary[Any, tuple[int, Loader]] = weakref.WeakKeyDictionary()
        self._latest: dict[int, Loader] = {}  # by the id of its dataset
        self._steps_fed: Counter[Loader] = Counter()
        self._keys: dict[Loader, list[int]] = defaultdict(list)
        self._for_good, self._for_the_first_step = contextlib.ExitStack(), contextlib.ExitStack()

        self._watch_loaders()
        self._for_the_first_step.enter_context(module_calls.outermost_calls_seen(self._calling))
        patches.route(torch.optim, "Optimizer.__init__", self._making_optimizer)
        for loop, (modules, function) in _SETTINGS.items():
            patches.route_once_imported(modules, function, functools.partial(self._making_settings, loop))
        if notes_checkpoints:
            patches.route_once_imported(["torch.utils.checkpoint"], "checkpoint", self._checkpointing)

    def training_began(self, run: RunInfo) -> None:
        self.loop = run.trainer or next((loop for loop in ("fabric", "accelerate") if loop in self.settings), "plain")
        self.device = run.device()
        if run.trainer is not None:
            self._for_the_first_step.close()  # a Trainer calls its model through wrappers, or only the model's parts
            self.start, self.models, self._known_modules = _place().source, [], weakref.WeakSet()
            self._calling(next(run.model.children()) if isinstance(run.model, Models) else run.model, sys._getframe())
        for action in self.before_training:
            action()

    def step_ended(self, lap: Lap) -> None:
        if lap.has_backward:
            self._for_the_first_step.close()
        for feed, _ in lap.batches:
            if (loader := self._latest.get((feed.inner or feed).source)) is not None:
                self._steps_fed[loader] += 1

    def _making_settings(self, loop: str, make: Callable[..., None], made: Any, *args: Any, **kwargs: Any) -> None:
        self.settings[loop] = Settings(made, _place().source, trainers.checkpointing_arguments(made))
        make(made, *args, **kwargs)

    def _making_optimizer(self, make: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        make(optimizer, *args, **kwargs)
        self.optimizers[optimizer] = _place()

    def _checkpointing(self, checkpoint: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.checkpoints[checkpoint_caller()] = None
        return checkpoint(*args, **kwargs)

    # Models

    def _calling(self, module: nn.Module, frame: FrameType) -> None:
        if module in self._known_modules or (sighting := self._names.sighting_of(module, frame)) is None:
            return
        if not module_parts.has_parameters(module) or (whole := sighting.model()) is None:
            return
        self._known_modules.update(module_parts.all_modules(module))
        path = next((name for name, part in whole.named_modules() if part is module), "")
        name = "model" if sighting.name == class_name(whole) else sighting.name  # if no variable holds it
        self.models.append(Model(module, name + _as_python(path), name))
        self.start = self.start or _place().source
        for action in self.before_training:
            action()
        for change in self.before_first_call:
            change(module)

    # Loaders

    def training_loaders(self) -> list[Loader]:
        """One that feeds few of the steps is an evaluation's."""
        most = max(self._steps_fed.values(), default=0)
        return [loader for loader, steps in self._steps_fed.items() if 2 * steps >= most]

    def sample_keys(self, loader: Loader) -> list[int]:
        return self._keys[loader]

    def _watch_loaders(self) -> None:
        patches.route(torch.utils.data, "DataLoader.__init__", _making_loader)
        patches.route(torch.utils.data, "DataLoader.__iter__", self._starting_loader)
        patches.route(torch.utils.data, "get_worker_info", _asking_for_worker)
        self._for_good.enter_context(loaders.fetches_wrapped(self._noting_batches))

    def _starting_loader(self, start: Callable[[Any], Any], loader: Any) -> Any:
        place = vars(loader).get(_PLACE) or Place(None, "")
        for change in self.before_epoch:
            change(loader, place.source)
        iterator = start(loader)
        described = Loader(place, loader.num_workers, loader.pin_memory, isinstance(loader.dataset, IterableDataset))
        self._by_iterator[iterator] = id(loader.dataset), described
        return iterator

    def _noting_batches(self, fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def call(iterator: Any) -> Any:
            batch = fetch(iterator)
            if not torch.compiler.is_compiling() and (found := self._by_iterator.get(iterator)) is not None:
                dataset, loader = found
                self._latest[dataset] = loader
                if len(self._keys[loader]) < _MOST_SAMPLES:
                    tensors = first_tensors([batch])
                    self.has_batches_on_a_gpu |= any(not tensor.is_cpu for tensor in tensors)
                    self._keys[loader] += _keys_of_samples(tensors)
            return batch

        dynamo.never_compile([call])
        return call


def checkpoint_caller() -> Place:
    """For a route around ``checkpoint``. torch's own wrapper of modules counts as a library."""
    for frame in frames_from(sys._getframe()):
        library = library_of(frame.f_code.co_filename)
        if library is None:
            return Place(_place().source, "")
        if library != OURS and frame.f_globals.get("__name__") != "torch.utils.checkpoint":
            return Place(None, library)
    return Place(None, "")


def _as_python(path: str) -> str:
    return "".join(f"[{part}]" if part.isdecimal() else f".{part}" for part in path.split(".") if part)


def _making_loader(make: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
    make(loader, *args, **kwargs)
    vars(loader)[_PLACE] = _place_of_the_original() or _place()


def _place_of_the_original() -> Place | None:
    """Lightning and Accelerate make a loader anew from the script's, to give each rank its share."""
    for frame in frames_from(sys._getframe()):
        library = library_of(frame.f_code.co_filename)
        if library is None:
            break
        if library in _REBUILD_LOADERS and isinstance(original := frame.f_locals.get("dataloader"), DataLoader):
            return vars(original).get(_PLACE)
    return None


def _asking_for_worker(get_worker_info: Callable[[], Any]) -> Any:
    """A stream that never asks which worker it is in cannot give each its own share."""
    worker = get_worker_info()
    if worker is not None and library_of(sys._getframe(2).f_code.co_filename) not in _ASK_FOR_OTHER_REASONS:
        _note_sharding()
    return worker


@functools.cache
def _note_sharding() -> None:
    trial_status.raise_flag(trial_status.SHARDS_ITS_STREAM)


def _keys_of_samples(tensors: list[torch.Tensor]) -> list[int]:
    """From a few values of each sample, spread over all its tensors. Reading a GPU's would make the loop wait."""
    plain = [each for each in tensors if each.is_cpu and each.dim() and each.numel() and each.layout is torch.strided]
    parts = []
    for tensor in plain:
        if len(tensor) == len(plain[0]):
            rows = tensor.detach().reshape(len(tensor), -1)
            parts.append(rows[:, :: -(-rows.shape[1] // _VALUES_OF_A_SAMPLE)].tolist())
    return [hash(tuple(map(tuple, sample))) for sample in zip(*parts, strict=True)]
