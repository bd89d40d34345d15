"""What a trial learns of its script's DataLoaders: their lines, their samples, and what each epoch's workers cost."""

import contextlib
import functools
import sys
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_gpuprof.capture.laps import Lap, first_tensors
from lightning_gpuprof.capture.user_code import frames_from, library_of
from lightning_gpuprof.formats import trial_status
from lightning_gpuprof.integrations.trial.places import SourceLine, current_line
from lightning_gpuprof.torch_internals import dynamo, loaders, patches

_REBUILD_LOADERS = ("lightning", "pytorch_lightning", "lightning_fabric", "accelerate")
_PLACE = "_lightning_gpuprof_place"  # an attribute, so that it goes with a loader to a spawned rank
_VALUES_OF_A_SAMPLE, _MOST_SAMPLES = 64, 4096  # that tell samples apart, and whose keys are kept


class LoaderConfig(NamedTuple):
    current_line: SourceLine
    workers: int
    pins_memory: bool
    is_stream: bool
    restarts_after: int | None  # the batches of an epoch, if it starts new workers for each and that is known


@dataclass
class LoaderUsage:
    """Of one `LoaderConfig`, in all its epochs."""

    samples: int = 0  # in `excerpts`
    excerpts: list[list[torch.Tensor]] = field(default_factory=list)  # of each batch
    starts_s: dict[int, float] = field(default_factory=dict)  # up to an epoch's first batch, by the step that got it
    ends_s: list[float] = field(default_factory=list)  # of the fetch that finds an epoch over

    def sample_keys(self) -> list[int]:
        """Equal for equal samples. They are worked out after the steps, whose time they would add to."""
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
    """It watches from when it is made until the process ends.

    Attributes:
        before_epoch: Each gets a DataLoader that is about to start, and the line that has made it.
        has_batches_on_a_gpu: Whether any loader has made such a batch.
    """

    def __init__(self) -> None:
        self.before_epoch: list[Callable[[Any, str | None], None]] = []
        self.has_batches_on_a_gpu = False
        self.uses: dict[LoaderConfig, LoaderUsage] = defaultdict(LoaderUsage)
        self._epochs: weakref.WeakKeyDictionary[Any, _LoaderEpoch] = weakref.WeakKeyDictionary()  # by their iterators
        self._latest: dict[int, LoaderConfig] = {}  # by the id of its dataset
        self._steps_fed: Counter[LoaderConfig] = Counter()
        self._step = 0
        self._for_good = contextlib.ExitStack()
        patches.route(torch.utils.data, "DataLoader.__init__", _making_loader)
        patches.route(torch.utils.data, "DataLoader.__iter__", self._starting_epoch)
        patches.route(torch.utils.data, "get_worker_info", _asking_for_worker)
        self._for_good.enter_context(loaders.fetches_wrapped(self._noting_batches))

    def step_ended(self, lap: Lap) -> None:
        self._step = lap.step + 1
        for feed, _ in lap.batches:
            if (loader := self._latest.get((feed.inner or feed).source)) is not None:
                self._steps_fed[loader] += 1

    def of_training(self) -> list[LoaderConfig]:
        """One that feeds few of the steps is an evaluation's."""
        most = max(self._steps_fed.values(), default=0)
        return [loader for loader, steps in self._steps_fed.items() if 2 * steps >= most]

    def _starting_epoch(self, start: Callable[[Any], Any], loader: Any) -> Any:
        made_at = vars(loader).get(_PLACE) or SourceLine()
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
            use, began = self.uses[epoch.loader], time.perf_counter()
            try:
                batch = fetch(iterator)
            except StopIteration:
                use.ends_s.append(time.perf_counter() - began)
                raise
            if epoch.start_s is not None:
                use.starts_s[self._step], epoch.start_s = epoch.start_s + time.perf_counter() - began, None
            self._latest[epoch.dataset] = epoch.loader
            if use.samples < _MOST_SAMPLES:
                tensors = first_tensors([batch])
                self.has_batches_on_a_gpu |= any(not tensor.is_cpu for tensor in tensors)
                if excerpt := _excerpt_of(tensors):
                    use.excerpts.append(excerpt)
                    use.samples += len(excerpt[0])
            return batch

        dynamo.never_compile([call])
        return call


def _restarts_after(loader: Any) -> int | None:
    """A stream's length is not asked for: it may have none, and torch would then check it."""
    if loader.num_workers and not loader.persistent_workers and not isinstance(loader.dataset, IterableDataset):
        with contextlib.suppress(TypeError, NotImplementedError):  # a sampler may have no length
            return len(loader)
    return None


def _making_loader(make: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
    make(loader, *args, **kwargs)
    vars(loader)[_PLACE] = _place_of_the_original() or current_line()


def _place_of_the_original() -> SourceLine | None:
    """Lightning and Accelerate make a loader anew from the script's, to give each rank its share."""
    for frame in frames_from(sys._getframe()):
        library = library_of(frame.f_code.co_filename)
        if library is None:
            break
        if library in _REBUILD_LOADERS and isinstance(original := frame.f_locals.get("dataloader"), DataLoader):
            return vars(original).get(_PLACE)
    return None


def _asking_for_worker(get_worker_info: Callable[[], Any]) -> Any:
    worker = get_worker_info()
    return None if worker is None else _WatchedWorkerInfo(worker)


class _WatchedWorkerInfo(patches.StandIn):
    """A stream that never asks how many workers there are cannot give each its share. The id alone may be a seed."""

    @property
    def num_workers(self) -> Any:
        _note_sharding()
        return self.__wrapped__.num_workers


@functools.cache
def _note_sharding() -> None:
    trial_status.raise_flag(trial_status.SHARDS_ITS_STREAM)


def _excerpt_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A copy of a few values of each sample, spread over all its tensors. Reading a GPU's would make the loop wait."""
    plain = [each for each in tensors if each.is_cpu and each.dim() and each.numel() and each.layout is torch.strided]
    parts = []
    for tensor in plain:
        if len(tensor) == len(plain[0]):
            rows = tensor.detach().reshape(len(tensor), -1)
            parts.append(rows[:, :: -(-rows.shape[1] // _VALUES_OF_A_SAMPLE)].clone())
    return parts
