"""Finding the largest batch in a few fake steps.

A step's allocations are nearly always the same at every batch size, and each one's size is linear in it. So two logs
give the size at which the tensors alone fill the memory, and the log of each size below that. Replaying those is far
cheaper than a step. A real fake step checks the answer.
"""

from collections.abc import Callable, Iterator
from functools import cache
from math import isclose

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.estimation.events import Allocation, Free, LogEvent, MemoryLog
from lightning_gpuprof.estimation.safe_fit import lasting_bytes, live_bytes, memory_only, runs, usable_bytes

_FIRST = 2  # not 1, where BatchNorm raises and reshapes need no copy
_LIMIT = 2**31
_STRIDE = 0.02  # sizes closer than this are not told apart
_MOST_LOST = 0.25  # fragmentation seldom costs more of the batch than this


def largest_fitting(log_at: Callable[[int], MemoryLog], capacity: int) -> int:
    """The largest size that `runs`; 0 if none does."""
    logged = cache(lambda size: memory_only(log_at(size)))
    first = logged(_FIRST)
    lasting = lasting_bytes(first)
    if lasting > capacity:
        return 0
    levels, usable, size = live_bytes(first), usable_bytes(first, capacity), 0
    if max(levels) <= usable:
        # Some kernels' buffers grow in jumps, so a line needs two sizes far apart. The tensors of this one still fit.
        second = _checked(max(_FIRST + 1, _FIRST * (usable - lasting) // max(1, max(levels) - lasting)))
        scaled = _search_by_scaling(logged, levels, second, capacity)
        size = _search_by_steps(logged, second, capacity) if scaled is None else scaled
    return size or int(runs(logged(1), capacity))


def _search_by_scaling(logged: Callable[[int], MemoryLog], levels: list[int], second: int, capacity: int) -> int | None:
    """`levels` are the first log's live bytes. None if the logs are not linear in the size; 0 if no size runs."""
    one, other = logged(_FIRST), logged(second)
    if _outline(one) != _outline(other):
        return None
    usable, span = usable_bytes(one, capacity), second - _FIRST
    pairs = zip(levels, live_bytes(other), strict=True)
    limit = min((_FIRST + span * (usable - low) // (high - low) for low, high in pairs if high > low), default=_LIMIT)
    for size in _descending(_checked(limit)):
        expected = _scaled(one, other, (size - _FIRST) / span)
        if runs(expected, capacity):
            log = logged(size)
            if log == expected:
                return size
            if not isclose(_peak(log), _peak(expected), rel_tol=_STRIDE):
                return None
            if runs(log, capacity):  # only some kernels' buffers were different
                return size
    return 0


def _descending(limit: int) -> Iterator[int]:
    """Fragmentation can fail a size below one that runs, so a bisection could settle far too low."""
    size = limit
    while size >= _FIRST:
        yield size
        size -= max(1, int(_STRIDE * size), (limit - size) // 8)


def _search_by_steps(logged: Callable[[int], MemoryLog], second: int, capacity: int) -> int:
    """Each size takes a step of its own. The line through the last two peaks suggests the next."""
    usable = usable_bytes(logged(_FIRST), capacity)
    running, too_large = _FIRST - 1, _LIMIT
    last, size = _FIRST, second
    while True:
        if runs(logged(size), capacity):
            running = size
        else:
            too_large = size
        stride = max(1, int(_STRIDE * running))
        if too_large - running <= stride:
            return running if running >= _FIRST else 0
        peak = _peak(logged(size))
        slope = (peak - _peak(logged(last))) / (size - last)
        guess = min(size + int((usable - peak) / slope), 64 * size) if slope > 0 else 2 * size
        if too_large == _LIMIT:
            guess = _checked(max(guess, running + stride))
        elif not running + stride < guess < too_large - stride:
            guess = (max(running, int((1 - _MOST_LOST) * too_large)) + too_large) // 2
        last, size = size, guess


def _checked(size: int) -> int:
    if size >= _LIMIT:
        raise InputError("largest_batch: the step's memory does not grow with its argument. Make the batch that large.")
    return size


def _peak(log: MemoryLog) -> int:
    return max(live_bytes(log))


def _outline(log: MemoryLog) -> tuple[int, list[int]]:
    frees = [event.identity if isinstance(event, Free) else -1 for event in log.events]
    return len(log.residents), frees


def _scaled(first: MemoryLog, second: MemoryLog, distance: float) -> MemoryLog:
    """`distance` is 0 at the first log's batch size, and 1 at the second's."""

    def between(one: Allocation, other: LogEvent) -> Allocation:
        assert isinstance(other, Allocation)
        if one.size == other.size:
            return one
        size = max(0, one.size + round((other.size - one.size) * distance))
        return Allocation(one.identity, size, one.stream, one.once, one.is_input)

    pairs = zip(first.events, second.events, strict=True)
    return MemoryLog(
        [between(one, other) for one, other in zip(first.residents, second.residents, strict=True)],
        [between(one, other) if isinstance(one, Allocation) else one for one, other in pairs],
    )
