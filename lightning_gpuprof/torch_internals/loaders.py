"""Seeing what DataLoaders and their workers do."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_gpuprof.torch_internals import dynamo, patches
from lightning_gpuprof.torch_internals.features import Feature, find

_LOADER = "torch.utils.data.dataloader"
_WORKER = "torch.utils.data._utils.worker"
MOST_AHEAD = 1024  # batches that are kept track of before their steps

FETCHES = Feature(
    f"{_LOADER}:_BaseDataLoaderIter.__next__",
    without="The waits for batches are inferred, and the step time may hold steps that lived off prefetched ones",
)
FEEDS = Feature(
    f"{_LOADER}:_BaseDataLoaderIter._next_index",
    reads=["_auto_collation", "_dataset", "_num_workers", "_prefetch_factor"],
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
    """What we know of one iterator that gives batches. A DataLoader makes a new one for each epoch."""

    source: int = 0  # the id of its dataset
    workers: int = 0
    prefetched: int = 0  # the most batches that its workers keep ready
    is_stream: bool = False  # of an IterableDataset, whose batch may be shorter than was asked for
    collates: bool = False  # it has a batch sampler
    inner: "Feed | None" = None  # the DataLoader that it fetches from in turn
    asked: deque[int | None] = field(default_factory=lambda: deque(maxlen=MOST_AHEAD))  # each coming batch's samples


class Feeds(dict[int, Feed]):
    """The `Feed` of each living iterator, by the iterator's id."""

    def add(self, iterator: Any) -> Feed:
        feed = _describe(iterator)
        with contextlib.suppress(TypeError):  # it cannot be referred to weakly
            weakref.finalize(iterator, self.pop, id(iterator), None).atexit = False
            self[id(iterator)] = feed
        return feed

    @contextlib.contextmanager
    def fetches_wrapped(self, wrap: patches.Wrap) -> Iterator[None]:
        """While inside, wrap each DataLoader's fetches, and note how many samples its sampler asks for."""
        with fetches_wrapped(wrap), self.indices_noted() if FETCHES.available() else contextlib.nullcontext():
            yield

    def indices_noted(self) -> contextlib.AbstractContextManager[None]:
        """Inside, each DataLoader's feed learns how many samples it is `asked` for."""
        if not FEEDS.available():
            return contextlib.nullcontext()
        return patches.wrapped(_ITERATOR, "_next_index", self._noting_indices)

    def _noting_indices(self, next_index: Callable[..., Any]) -> Callable[..., Any]:
        def call(iterator: Any, *args: Any, **kwargs: Any) -> Any:
            index = next_index(iterator, *args, **kwargs)
            feed = self.get(id(iterator)) or self.add(iterator)
            is_batch = type(index) is list or (feed.collates and isinstance(index, Sized))
            feed.asked.append(len(index) if is_batch else None)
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


def fetches_wrapped(wrap: patches.Wrap) -> contextlib.AbstractContextManager[None]:
    """While inside, wrap ``__next__`` of every DataLoader's iterator."""
    return patches.wrapped(_ITERATOR, "__next__", wrap) if FETCHES.available() else contextlib.nullcontext()


def starts_wrapped(wrap: patches.Wrap) -> contextlib.AbstractContextManager[None]:
    """While inside, wrap ``iter(loader)``, which starts its workers."""
    return patches.wrapped(DataLoader, "__iter__", wrap)


def iterator_wrapped(kind: type, wrap: patches.Wrap) -> contextlib.AbstractContextManager[None]:
    """While inside, wrap ``__next__`` of a class of iterators that are no DataLoader's."""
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
