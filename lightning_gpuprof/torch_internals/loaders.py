"""Seeing what DataLoaders and their workers do."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from lightning_gpuprof.torch_internals import patches
from lightning_gpuprof.torch_internals.features import Feature, find

_LOADER = "torch.utils.data.dataloader"
_WORKER = "torch.utils.data._utils.worker"

FETCHES = Feature(
    f"{_LOADER}:_BaseDataLoaderIter.__next__",
    without="The waits for batches are inferred, and the step time may hold steps that lived off prefetched ones",
)
STATES = Feature(
    reads=["_dataset", "_index_sampler", "_num_workers", "_num_yielded", "_prefetch_factor"],
    without="The step time may hold evaluation, or steps that lived off prefetched batches",
)
WORKERS = Feature(
    f"{_WORKER}:_worker_loop(_, _, _, data_queue)",
    f"{_LOADER}:_MultiProcessingDataLoaderIter._get_data",
    f"{_LOADER}:_DatasetKind.create_fetcher",
    without="DataLoader workers are not timed",
)
worker_loop: Callable[..., Any] = find(WORKERS.needs[0])
_ITERATOR = find(f"{_LOADER}:_BaseDataLoaderIter")


class LoaderState(NamedTuple):
    """A DataLoader that is about to give a batch."""

    dataset: int  # its id
    batch_size: int | None
    workers: int
    prefetched: int  # the most batches that its workers keep ready
    starts_epoch: bool


def state_of(iterator: Any) -> LoaderState | None:
    """None for an iterator that is no DataLoader's."""
    if _ITERATOR is None or not isinstance(iterator, _ITERATOR):
        return None
    try:
        workers = int(iterator._num_workers)
        return LoaderState(
            id(iterator._dataset),
            getattr(iterator._index_sampler, "batch_size", None),
            workers,
            workers * int(iterator._prefetch_factor) if workers else 0,
            int(iterator._num_yielded) == 0,
        )
    except (AttributeError, TypeError, ValueError):
        if type(iterator).__module__ == _LOADER:  # another library's subclass may keep less
            STATES.fail()
        return None


@contextlib.contextmanager
def fetches_wrapped(wrap: patches.Wrap, other_iterators: Iterable[type]) -> Iterator[None]:
    """Wrap ``__next__`` of every DataLoader's iterator, and of some other classes."""
    classes = list(other_iterators)
    if FETCHES.available():
        classes.append(_ITERATOR)
    with contextlib.ExitStack() as stack:
        for iterator in classes:
            stack.enter_context(patches.wrapped(iterator, "__next__", wrap))
        yield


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
