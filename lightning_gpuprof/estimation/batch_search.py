"""Finding the largest batch in a few fake steps.

A step's allocations are nearly always the same at every batch size, and each one's size is linear in it. So two logs
give the log of any other size, and replaying that is far cheaper than a step. A real fake step checks the answer.
"""

from collections.abc import Callable
from math import ceil
from typing import NamedTuple

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.estimation import allocator
from lightning_gpuprof.estimation.allocator import Allocation, Event, Free

_FIRST_SIZES = (2, 3)  # not 1, where BatchNorm raises and reshapes need no copy
_LIMIT = 2**31
_MARGIN = 0.03  # at the very limit, a few bytes that we miss can fragment the allocator's cache differently
_CLOSE_ENOUGH = 0.01  # where logs do not line up, each further size takes a step of its own


class MemoryLog(NamedTuple):
    residents: list[Allocation]
    events: list[Event]


def largest_fitting(log_at: Callable[[int], MemoryLog], capacity: int) -> int:
    """The limit less a margin. Fragmentation can fail a size below one that fits, so the answer is checked too."""
    size = _limit(log_at, capacity)
    while (smaller := ceil(size * (1 - _MARGIN))) < size:
        size = smaller
        if allocator.fits(*log_at(size), capacity):
            break
    return size


def _limit(log_at: Callable[[int], MemoryLog], capacity: int) -> int:
    logs: dict[int, MemoryLog] = {}
    fitting, too_large = 0, _LIMIT
    size, expected = _FIRST_SIZES[0], None
    while True:
        log = logs[size] = _memory_only(log_at(size))
        if allocator.fits(*log, capacity):
            if log == expected:  # the search over scaled logs has shown that the next size does not fit
                return size
            fitting = size
        else:
            too_large = size
        if too_large - fitting <= max(1, fitting * _CLOSE_ENOUGH):
            return fitting
        size, expected = _next_size(logs, fitting, too_large, capacity)


def _next_size(logs: dict[int, MemoryLog], fitting: int, too_large: int, capacity: int) -> tuple[int, MemoryLog | None]:
    """A size between the two known ones, and the log that it should have if it is the answer."""
    if len(logs) == 1:
        return _FIRST_SIZES[1] if fitting else 1, None
    first, second = list(logs)[-2:]
    if _outline(logs[first]) == _outline(logs[second]):

        def scaled(size: int) -> MemoryLog:
            return _scaled(logs[first], logs[second], (size - first) / (second - first))

        best = _bisect(lambda size: allocator.fits(*scaled(size), capacity), fitting, too_large)
        return (best, scaled(best)) if best > fitting else (fitting + 1, None)
    needs = [allocator.replay(*logs[size], capacity).peak_bytes for size in (first, second)]
    slope = (needs[1] - needs[0]) / (second - first)
    guess = int(second + (capacity - needs[1]) / slope) if slope > 0 else 2 * fitting
    if too_large == _LIMIT:
        return max(fitting + 1, min(guess, 64 * fitting, _LIMIT - 1)), None
    margin = max(1, (too_large - fitting) // 8)  # so that the interval shrinks however poor the guess is
    return max(fitting + margin, min(guess, too_large - margin)), None


def _bisect(fits: Callable[[int], bool], fitting: int, too_large: int) -> int:
    while too_large - fitting > 1:
        size = min((fitting + too_large) // 2, 4 * fitting)
        if fits(size):
            fitting = size
        else:
            too_large = size
    if fitting == _LIMIT - 1:
        raise InputError("largest_batch: the step's memory does not grow with its argument. Make the batch that large.")
    return fitting


def _memory_only(log: MemoryLog) -> MemoryLog:
    return MemoryLog(log.residents, [event for event in log.events if isinstance(event, Allocation | Free)])


def _outline(log: MemoryLog) -> tuple[int, list[int]]:
    frees = [event.identity if isinstance(event, Free) else -1 for event in log.events]
    return len(log.residents), frees


def _scaled(first: MemoryLog, second: MemoryLog, distance: float) -> MemoryLog:
    """`distance` is 0 at the first log's batch size, and 1 at the second's."""

    def between(one: Allocation, other: Event) -> Allocation:
        assert isinstance(other, Allocation)
        size = max(0, one.size + round((other.size - one.size) * distance))
        return Allocation(one.identity, size, one.stream, one.once)

    pairs = zip(first.events, second.events, strict=True)
    return MemoryLog(
        [between(one, other) for one, other in zip(first.residents, second.residents, strict=True)],
        [between(one, other) if isinstance(one, Allocation) else one for one, other in pairs],
    )
