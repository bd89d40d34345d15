"""Seeing what DataLoaders and their workers do."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterableDataset

from lightning_gpuprof.torch_internals import dynamo, patches
from lightning_gpuprof.torch_internals.features import Feature, find

_LOADER = "torch.utils.data.dataloader"
_WORKER = "torch.utils.data._utils.worker"
_MOST_AHEAD = 4096

FETCHES = Feature(
    f"{_LOADER}:_BaseDataLoaderIter.__next__",
    without="The waits for batches are inferred, and the step time may hold steps that lived off prefetched ones",
)
FEEDS = Feature(
    f"{_LOADER}:_BaseDataLoaderIter._next_index",
    reads=["_auto_collation", "_dataset", "_num_workers", "_prefetch_factor", "_sampler_iter"],
    without="Samples are counted from shapes, and the step time may hold steps that lived off prefetched batches",
)
WORKERS = Feature(
    f"{_WORKER}:_worker_loop(_, _, _, data_queue)",
    f"{_LOADER}:_MultiProcessingDataLoaderIter._get_data",
    f"{_LOADER}:_DatasetKind.create_fetcher",
    without="DataLoader workers are not timed",
)
worker_loop: Callable[..., Any] = find(WORKERS.needs[0])
_ITERATOR = find(f"{_LOADER}:_BaseDataLoaderIter")


@dataclass(slots=True)
class Feed:
    """An iterator that gives batches."""

    source: int = 0  # the id of its dataset
    workers: int = 0
    prefetched: int = 0  # the most batches that its workers keep ready
    is_stream: bool = False  # a batch may be shorter than was asked for
    collates: bool = False
    samples: int | None = None  # of the last batch, as its sampler made it
    asked: deque[int] = field(default_factory=lambda: deque(maxlen=_MOST_AHEAD))  # the same of those still to come
    sampler: int = 0  # the id of the iterator that those came from

    def next_samples(self) -> int | None:
        """Call it once for each batch that arrives."""
        if self.asked:
            self.samples = self.asked.popleft()
        return self.samples


class Feeds:
    """Follows the iterators of DataLoaders."""

    def __init__(self) -> None:
        self._feeds: weakref.WeakKeyDictionary[Any, Feed] = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def fetches_wrapped(self, wrap: patches.Wrap) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if FETCHES.available():
                stack.enter_context(patches.wrapped(_ITERATOR, "__next__", wrap))
                if FEEDS.available():
                    stack.enter_context(patches.wrapped(_ITERATOR, "_next_index", self._noting_sizes))
            yield

    def of(self, iterator: Any) -> Feed:
        try:
            feed = self._feeds.get(iterator)
            if feed is None:
                feed = self._feeds[iterator] = _describe(iterator)
        except TypeError:  # it cannot be hashed
            return _describe(iterator)
        return feed

    def _noting_sizes(self, next_index: Callable[..., Any]) -> Callable[..., Any]:
        def call(iterator: Any, *args: Any, **kwargs: Any) -> Any:
            index = next_index(iterator, *args, **kwargs)
            feed, sampler = self.of(iterator), id(getattr(iterator, "_sampler_iter", None))
            if sampler != feed.sampler:  # persistent workers begin another epoch
                feed.sampler = sampler
                feed.asked.clear()
            if type(index) is list or (feed.collates and isinstance(index, Sized)):
                feed.asked.append(len(index))
            return index

        dynamo.never_compile([call])
        return call


def _describe(iterator: Any) -> Feed:
    try:
        workers, dataset = int(iterator._num_workers), iterator._dataset
        return Feed(
            source=id(dataset),
            workers=workers,
            prefetched=workers * int(iterator._prefetch_factor) if workers else 0,
            is_stream=isinstance(dataset, IterableDataset),
            collates=bool(iterator._auto_collation),
        )
    except (AttributeError, TypeError, ValueError):
        if type(iterator).__module__ == _LOADER:  # another library's iterator may keep less
            FEEDS.fail()
        return Feed(source=id(iterator))


def iterator_wrapped(kind: type, wrap: patches.Wrap) -> contextlib.AbstractContextManager[None]:
    """For a class of iterators that are no DataLoader's."""
    return patches.wrapped(kind, "__next__", wrap)


@contextlib.contextmanager
def workers_replaced(main: Callable[..., Any], received: Callable[[object], None]) -> Iterator[None]:
    """Start DataLoader workers in `main`, and show `received` the index of each batch that they send."""

    def showing_indices(get_data: Any) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            item = get_data(*args, **kwargs)
            with WORKERS.attempted():
                received(item[0])
            return item

        return call

    with contextlib.ExitStack() as stack:
        if WORKERS.available():
            main.__wrapped__ = worker_loop  # type: ignore[attr-defined]
            # Not `wrapped`: a spawned worker must unpickle `main`, not the original.
            stack.enter_context(patches.replaced(find(_WORKER), "_worker_loop", main))
            iterator = find(f"{_LOADER}:_MultiProcessingDataLoaderIter")
            stack.enter_context(patches.wrapped(iterator, "_get_data", showing_indices))
        yield


def fetchers_wrapped(wrap: patches.Wrap) -> contextlib.AbstractContextManager[None]:
    """In a worker: wrap each fetcher's ``fetch``. A persistent worker makes a new one for each epoch."""

    def wrapping_fetch(create_fetcher: Any) -> Callable[..., Any]:
        def create(*args: Any, **kwargs: Any) -> Any:
            fetcher = create_fetcher(*args, **kwargs)
            with WORKERS.attempted():
                fetcher.fetch = wrap(fetcher.fetch)
            return fetcher

        return create

    return patches.wrapped(find(f"{_LOADER}:_DatasetKind"), "create_fetcher", wrapping_fetch)
