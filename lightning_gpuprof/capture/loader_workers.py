"""Timing a DataLoader's workers and giving them NVTX ranges, with the user's Dataset and ``worker_init_fn`` untouched.

Under any start method, workers begin in `_worker_main`. Each sends the time of a fetch back as an attribute of the
batch's index, which torch passes on as it is.
"""

import contextlib
import multiprocessing.util
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import nvtx
import torch

from lightning_gpuprof.formats import nvtx_names
from lightning_gpuprof.torch_internals import loaders

_FLUSH_S = 0.1
_RESULT_QUEUE = 3  # its place among the arguments of a worker


class _TimedIndex(int):
    """A batch's index, with the time that its worker took."""

    time_ns: int
    workers: int


class WorkerTime(NamedTuple):
    """What the workers spent on some batches."""

    time_ns: int
    batches: int
    workers: int


class WorkerWatch:
    """Adds up the workers' time for the batches that reach this process. Only workers started later are seen."""

    def __init__(self) -> None:
        self._time_ns = self._batches = self._workers = 0

    def installed(self) -> contextlib.AbstractContextManager[None]:
        """While inside, new workers are timed."""
        return loaders.workers_replaced(_worker_main, self._received)

    def _received(self, index: object) -> None:
        if isinstance(index, _TimedIndex):
            self._time_ns += index.time_ns
            self._batches += 1
            self._workers = index.workers

    def take(self) -> WorkerTime | None:
        """Return the time of the batches that have arrived since the last call; None if there were none."""
        arrived = WorkerTime(self._time_ns, self._batches, self._workers) if self._batches else None
        self._time_ns = self._batches = 0
        return arrived


class _TimedWorker:
    """Times a worker's fetches, and stands in for its result queue."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._time_ns: int | None = None
        self._workers = 0
        # After a fork, the handles of a domain that the parent has used give wrong names.
        self._domain = nvtx.get_domain(nvtx_names.WORKER_DOMAIN)
        if type(self._domain).__name__ != "DummyDomain":
            multiprocessing.util.Finalize(None, self._flush, exitpriority=0)

    def timed(self, fetch: Callable[..., Any]) -> Callable[..., Any]:
        info: Any = torch.utils.data.get_worker_info()
        attributes = self._domain.get_event_attributes(f"worker {info.id}", color=0xF2B701)
        self._workers = info.num_workers

        def timed_fetch(*args: Any, **kwargs: Any) -> Any:
            self._domain.push_range(attributes)
            start = time.perf_counter_ns()
            try:
                batch = fetch(*args, **kwargs)
            finally:
                self._domain.pop_range()
            self._time_ns = time.perf_counter_ns() - start
            return batch

        return timed_fetch

    def put(self, item: Any, *args: Any, **kwargs: Any) -> None:
        time_ns, self._time_ns = self._time_ns, None
        if time_ns is not None and type(item) is tuple and item and type(item[0]) is int:
            index = _TimedIndex(item[0])
            index.time_ns, index.workers = time_ns, self._workers
            item = (index, *item[1:])
        self._queue.put(item, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def _flush(self) -> None:
        """A worker ends in ``os._exit``, and nsys loses its last ranges unless a later event flushes them."""
        time.sleep(_FLUSH_S)
        self._domain.mark(self._domain.get_event_attributes("exit"))
        time.sleep(_FLUSH_S)


def _worker_main(*args: Any, **kwargs: Any) -> Any:
    if len(args) <= _RESULT_QUEUE:
        return loaders.worker_loop(*args, **kwargs)
    worker = _TimedWorker(args[_RESULT_QUEUE])
    with loaders.fetchers_wrapped(worker.timed):
        return loaders.worker_loop(*args[:_RESULT_QUEUE], worker, *args[_RESULT_QUEUE + 1 :], **kwargs)
