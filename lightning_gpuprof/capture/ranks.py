"""What the ranks of a job tell each other, through its key-value store.

A collective would hang the job if one rank lacked the callback or had failed. Nothing here waits without a limit.
"""

import contextlib
import re
import time
from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from lightning_gpuprof.analysis.totals.rank_run import RankTotal
from lightning_gpuprof.errors import warn
from lightning_gpuprof.torch_internals import distributed, native_log

_PATIENCE_S = 30.0
_PATIENCE_WITH_THE_JOB_S = 1.0  # for a rank that is late for reasons of its own, which the figures should show
_POLL_S_FOR_EACH_RANK, _LONGEST_POLL_S = 1e-4, 0.02
_STORE_LOG = re.compile(rb".*\[c10d\]|Exception raised from|frame #\d|<omitting python frames>|\n")


class Ranks:
    """This rank's way to agree with the others, wait for them, and gather their figures.

    Build it at the same point of the program on every rank. In a single process, or once the store is out of reach, it
    agrees with itself and waits for nobody.
    """

    def __init__(self, rank: int, world_size: int, stage: str) -> None:
        self.rank, self.world_size = rank, world_size
        self._store = distributed.job_store()
        self._prefix = ""
        self._joined = False
        self._meets = True  # until a meeting has run out of patience
        self._last_meeting: str | None = None
        if self._store is not None:
            # Runs with no collective between them differ by how often this rank has been here.
            self._prefix = f"lightning_gpuprof/{distributed.collectives_so_far()}/{stage}/"
            self._prefix += f"{self._add(f'visits/{rank}', 1)}/"

    @classmethod
    def of_this_process(cls, stage: str) -> "Ranks":
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return cls(torch.distributed.get_rank(), torch.distributed.get_world_size(), stage)
        return cls(0, 1, stage)

    def _ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of the store; None without one. It lives in rank 0 or in the launcher, and ends with them."""
        if self._store is None:
            return None
        log: list[str] = []
        try:
            with native_log.caught(_STORE_LOG, log):
                return getattr(self._store, method)(*arguments)
        except RuntimeError:
            self._store = None
            warn(f"rank {self.rank} cannot reach the other ranks, as rank 0 may have died. Its own steps are saved.")
            return None

    def _add(self, key: str, amount: int) -> int:
        return int(self._ask("add", self._prefix + key, amount) or 0)

    def _count(self, key: str) -> int:
        return self._add(key, 0)

    def agree(self, key: str, proposal: str) -> str:
        """Propose a value, and return the first one that any rank has proposed for this key."""
        first = self._ask("compare_set", self._prefix + key, "", proposal)
        return proposal if first is None else bytes(first).decode()

    def agreed(self, key: str) -> str | None:
        """The first value that any rank has proposed for this key; None while there is none."""
        return self.agree(key, "") if self._ask("check", [self._prefix + key]) else None

    def join(self) -> None:
        """Count as a recording rank, which the others wait for until it calls `publish`."""
        self._add("joined", 1)
        self._joined = True

    def publish(self, total: RankTotal | None) -> None:
        """Hand in this rank's figures. Nobody waits for it afterwards."""
        if self._joined:
            self._joined = False
            if total is not None:
                self._ask("set", f"{self._prefix}total/{self.rank}", msgspec.json.encode(total))
            self._add("published", 1)

    def gather(self) -> list[RankTotal]:
        """Wait for the recording ranks, and return the totals of those that publish in time."""
        for _ in self._polls():
            if self._still_recording() <= 0:
                break
        keys = (f"{self._prefix}total/{rank}" for rank in range(self.world_size))
        totals = (self._ask("get", key) for key in keys if self._ask("check", [key]))
        return [msgspec.json.decode(total, type=RankTotal) for total in totals if total is not None]

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        """Enclose our own work. The other ranks wait in `meet` for as long as it lasts."""
        self._add("pausing", 1)
        try:
            yield
        finally:
            self._add("pausing", -1)

    def meet(self, key: str, patient: bool = False) -> None:
        """Wait for the other recording ranks, or their first collective would show our pauses as communication.

        Unless `patient`, a rank that is late while none is in a pause of ours is not waited for long.
        """
        if self._store is None or not self._meets:
            return
        previous, self._last_meeting = self._last_meeting, key
        if self._add(key, 1) >= self._still_recording():
            if previous is not None:
                self._ask("delete_key", self._prefix + previous)
            return
        last_pause = time.monotonic()
        for now in self._polls():
            arrived = self._count(key)
            if not arrived or arrived >= self._still_recording():  # none: the others have deleted it, and gone on
                return
            if patient or self._count("pausing") > 0:
                last_pause = now
            elif now - last_pause > _PATIENCE_WITH_THE_JOB_S:
                return
        self._meets = False

    def _still_recording(self) -> int:
        return self._count("joined") - self._count("published")

    def _polls(self) -> Iterator[float]:
        """Yield the time at short intervals, until our patience ends."""
        deadline = time.monotonic() + _PATIENCE_S
        while (now := time.monotonic()) < deadline:
            yield now
            time.sleep(min(_LONGEST_POLL_S, _POLL_S_FOR_EACH_RANK * self.world_size))
