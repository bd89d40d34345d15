"""Refusing to record a step that would put the job's host memory at risk.

torch's profiler keeps several kilobytes for each operator, and needs most of that only as it stops.
"""

import contextlib
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

from lightning_gpuprof.capture.faults import CannotProfile
from lightning_gpuprof.torch_internals import autograd
from lightning_gpuprof.units import scaled

_BYTES_FOR_EACH_NODE = 64_000  # of autograd, with its operators, kernels and allocations in both passes
_SHARE_OF_FREE_MEMORY = 0.25
_MOST_RANKS_ON_A_HOST = 8
_LOOK_INTERVAL_S = 1  # reading the free memory takes a millisecond
# For cgroups version 2 and 1: the root, the file with the limit, and the line of memory.stat with what is in use.
_CGROUPS = (("/sys/fs/cgroup", "memory.max", "anon"), ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"))


class MemoryLimit:
    """Raises `CannotProfile` for a step that is too large, going by its autograd nodes or its module calls."""

    def __init__(self, world_size: int) -> None:
        self._ranks_here = min(world_size, _MOST_RANKS_ON_A_HOST)
        self._first_node = 0
        self._most_nodes, self._next_look_s = math.inf, -math.inf

    def begin(self, last_nodes: int) -> None:
        """Check a step that is about to be recorded, by the nodes of the step before it."""
        if time.monotonic() >= self._next_look_s:
            self._most_nodes = _SHARE_OF_FREE_MEMORY * free_bytes() / self._ranks_here / _BYTES_FOR_EACH_NODE
            self._next_look_s = time.monotonic() + _LOOK_INTERVAL_S
        self._first_node = autograd.next_sequence_number()
        self._check(last_nodes)

    def check_so_far(self, module_calls: int) -> None:
        """Check the running step. The recorder does so every few module calls, and before backward."""
        self._check(max(module_calls, autograd.next_sequence_number() - self._first_node))

    def _check(self, nodes: int) -> None:
        if nodes > self._most_nodes:
            raise CannotProfile(
                f"a step has {nodes:,} or more autograd nodes or module calls, and recording it would take over "
                f"{scaled(self._most_nodes * _BYTES_FOR_EACH_NODE, 'B')}, a quarter of this rank's free host memory. "
                "Profile a smaller step, such as one with shorter sequences."
            )


def free_bytes() -> float:
    """The host memory that the process can still take, within the limits of its container; infinite if unknown."""
    headroom = list(_cgroup_headroom())
    with contextlib.suppress(OSError, KeyError):
        headroom.append(_figures(Path("/proc/meminfo"))["MemAvailable:"] * 1024)
    return max(0, min(headroom, default=math.inf))


def _cgroup_headroom() -> Iterator[int]:
    """The room under each memory limit, which may be on the process's own cgroup or on any above it."""
    if not os.path.exists("/proc/self/cgroup"):
        return
    groups = {Path(line.split(":", 2)[2]) for line in Path("/proc/self/cgroup").read_text().splitlines()}
    for group in {above for own in groups for above in (own, *own.parents)}:
        for root, limit, in_use in _CGROUPS:
            folder = Path(f"{root}{group}")
            with contextlib.suppress(OSError, ValueError, KeyError):  # no such group, or no limit
                yield int((folder / limit).read_text()) - _figures(folder / "memory.stat")[in_use]


def _figures(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, file.read_text().splitlines())}
