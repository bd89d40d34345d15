"""NVTX ranges and times for DataLoader workers, with the user's Dataset and ``worker_init_fn`` left as they are.

Workers start in `_worker_main`, under any start method. Each sends its fetch time home on the batch's index.
"""

import contextlib
import multiprocessing.util
import time
from collections.abc import Iterator
from typing import Any

import nvtx
import torch

from lightning_gpuprof.formats import nvtx_names
from lightning_gpuprof.schema.records import Step
from lightning_gpuprof.torch_internals import private

_FLUSH_S = 0.1


class _TimedIndex(int):
    time_ns: int
    workers: int


class WorkerWatch:
    """Adds up the workers' time for the batches that reach this process. Only workers started later are seen."""

    def __init__(self) -> None:
        self._time_ns = self._batches = self._workers = 0

    def received(self, index: object) -> None:
        if isinstance(index, _TimedIndex):
            self._time_ns += index.time_ns
            self._batches += 1
            self._workers = index.workers

    def hand_over(self, step: Step | None) -> None:
        """Give what arrived since the last call to `step`, or drop it."""
        if step is not None and self._batches:
            step.worker_ns, step.worker_batches, step.workers = self._time_ns, self._batches, self._workers
        self._time_ns = self._batches = 0


@contextlib.contextmanager
def watch_workers(wanted: bool) -> Iterator[WorkerWatch]:
    watch = WorkerWatch()
    with private.workers_replaced(_worker_main, watch.received) if wanted else contextlib.nullcontext():
        yield watch


class _Worker:
    """Stands in for a worker's fetcher and for its result queue."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._time_ns: int | None = None
        self._workers = 0
        # After a fork, the handles of a domain that the parent has used give wrong names.
        self._domain = nvtx.get_domain(nvtx_names.WORKER_DOMAIN)
        if type(self._domain).__name__ != "DummyDomain":
            multiprocessing.util.Finalize(None, self._flush, exitpriority=0)

    def watch(self, fetcher: Any) -> Any:
        info: Any = torch.utils.data.get_worker_info()
        attributes = self._domain.get_event_attributes(f"worker {info.id}", color=0xF2B701)
        self._workers = info.num_workers
        fetch = fetcher.fetch

        def timed_fetch(indices: Any) -> Any:
            self._domain.push_range(attributes)
            start = time.perf_counter_ns()
            try:
                batch = fetch(indices)
            finally:
                self._domain.pop_range()
            self._time_ns = time.perf_counter_ns() - start
            return batch

        fetcher.fetch = timed_fetch
        return fetcher

    def put(self, item: Any) -> None:
        time_ns, self._time_ns = self._time_ns, None
        if time_ns is not None and isinstance(item, tuple) and type(item[0]) is int:
            index = _TimedIndex(item[0])
            index.time_ns, index.workers = time_ns, self._workers
            item = (index, *item[1:])
        self._queue.put(item)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def _flush(self) -> None:
        """A worker ends in ``os._exit``, and nsys loses its last ranges unless a later event flushes them."""
        time.sleep(_FLUSH_S)
        self._domain.mark(self._domain.get_event_attributes("exit"))
        time.sleep(_FLUSH_S)


def _worker_main(kind: Any, dataset: Any, indices: Any, results: Any, *args: Any, **kwargs: Any) -> None:
    worker = _Worker(results)
    private.watch_fetchers(worker.watch)
    private.worker_loop(kind, dataset, indices, worker, *args, **kwargs)
