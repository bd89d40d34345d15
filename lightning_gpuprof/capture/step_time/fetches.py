"""How long the loop waits for its batches."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from lightning_gpuprof.capture.step import hooks
from lightning_gpuprof.torch_internals import dynamo, loaders


@dataclass
class Fetches:
    """The batches that were asked for during one step."""

    wait_ns: int | None = None  # None if the loop's thread fetched none
    starts_epoch: bool = False
    batches: Counter[int] = field(default_factory=Counter)  # by dataset
    states: dict[int, loaders.LoaderState] = field(default_factory=dict)  # by dataset


class FetchWatch:
    """Times the calling thread's waits for a batch, and makes them the ``data`` phase of a recorded step.

    Attributes:
        batch_size: That of the DataLoader that was asked last.
    """

    def __init__(self) -> None:
        self.batch_size: int | None = None
        self._thread = threading.get_ident()
        self._fetches = Fetches()
        self._is_waiting = self._has_own_loader = False

    def installed(self, other_iterators: Iterable[type]) -> contextlib.AbstractContextManager[None]:
        return loaders.fetches_wrapped(self._watched, other_iterators)

    @property
    def is_empty(self) -> bool:
        """Whether the loop has asked for no batch since the last `take`."""
        return self._fetches.wait_ns is None

    def take(self) -> Fetches:
        """Those since the last call."""
        fetches, self._fetches = self._fetches, Fetches()
        return fetches

    def _watched(self, fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def timed_fetch(iterator: Any) -> Any:
            self._note_loader(iterator)
            if self._is_waiting or threading.get_ident() != self._thread:  # inside another fetch, or a prefetcher
                return fetch(iterator)
            self._is_waiting = True
            start = time.perf_counter_ns()
            try:
                return hooks.call_in_phase("data", fetch, iterator)
            finally:
                self._is_waiting = False
                self._fetches.wait_ns = (self._fetches.wait_ns or 0) + time.perf_counter_ns() - start

        dynamo.never_compile([timed_fetch])
        return timed_fetch

    def _note_loader(self, iterator: Any) -> None:
        """Another thread's loader counts only while the loop has none, as that thread may be its prefetcher."""
        is_own = threading.get_ident() == self._thread
        if (is_own or not self._has_own_loader) and (loader := loaders.state_of(iterator)) is not None:
            self._has_own_loader |= is_own
            fetches = self._fetches
            fetches.starts_epoch |= loader.starts_epoch
            fetches.batches[loader.dataset] += 1
            fetches.states[loader.dataset] = loader
            self.batch_size = loader.batch_size if isinstance(loader.batch_size, int) else None
