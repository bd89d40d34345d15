"""Word between ranks, through the job's key-value store.

A collective would hang the job if one rank lacked the callback or had failed. Nothing here waits without a limit.
"""

import time
from collections.abc import Callable
from typing import Any

import msgspec

from lightning_gpuprof.analysis.totals.rank_run import RankTotal
from lightning_gpuprof.torch_internals import private

_PATIENCE_S = 30.0


class Peers:
    """Build it at the same point of the program on every rank. In a single process, it agrees with itself."""

    def __init__(self, rank: int, world_size: int, stage: str) -> None:
        self.rank, self.world_size = rank, world_size
        self._store: Any
        self._store, collectives = private.rank_store() or (None, 0)
        if self._store is not None:
            # Runs with no collective between them differ by how often this rank has been here.
            visit = self._store.add(f"lightning_gpuprof/{collectives}/{stage}/visits/{rank}", 1)
            self._prefix = f"lightning_gpuprof/{collectives}/{stage}/{visit}/"
        self._joined = False

    def agree(self, key: str, proposal: str) -> str:
        """The first proposal that any rank made."""
        if self._store is None:
            return proposal
        return bytes(self._store.compare_set(self._prefix + key, "", proposal)).decode()

    def join(self) -> None:
        """Promise to call `publish`."""
        if self._store is not None:
            self._store.add(self._prefix + "joined", 1)
            self._joined = True

    def publish(self, total: RankTotal | None) -> None:
        if self._store is not None and self._joined:
            self._joined = False
            if total is not None:
                self._store.set(f"{self._prefix}total/{self.rank}", msgspec.json.encode(total))
            self._store.add(self._prefix + "published", 1)

    def meet(self, key: str) -> None:
        """Wait for the other recording ranks to get here too, if they do so in time."""
        if self._store is not None:
            self._store.add(self._prefix + key, 1)
            self._wait_until(lambda: self._count(key) >= self._still_recording())

    def _count(self, key: str) -> int:
        return int(self._store.add(self._prefix + key, 0))

    def _still_recording(self) -> int:
        return self._count("joined") - self._count("published")

    def _wait_until(self, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while not done() and time.monotonic() < deadline:
            time.sleep(0.005)

    def gather(self) -> list[RankTotal]:
        """The totals of the ranks that publish in time."""
        store = self._store
        if store is None:
            return []
        self._wait_until(lambda: self._still_recording() <= 0)
        keys = (f"{self._prefix}total/{rank}" for rank in range(self.world_size))
        return [msgspec.json.decode(store.get(key), type=RankTotal) for key in keys if store.check([key])]
