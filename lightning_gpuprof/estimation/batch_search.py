"""Whether a batch fits with a safe margin, and the largest batch that does.

Near the limit fragmentation decides, and it depends on details that we are not told: how the weights came to the GPU,
when the gradients are freed, and how long a batch is kept. So `fits_safely` replays the step as several usual scripts
would run it, each time with some memory held back for the differences that remain.

`largest_fitting` needs few fake steps. A step nearly always makes the same allocations at every batch size, and each
one's size is linear in the batch. So two logs give the log of any other size, and replaying that is far cheaper than a
step. One more fake step checks the answer.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate, product
from math import isclose
from typing import TypeVar

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.estimation import allocator
from lightning_gpuprof.estimation.allocator import LARGEST_SMALL
from lightning_gpuprof.estimation.events import Allocation, BackwardStart, Free, LogEvent, MemoryLog

_T = TypeVar("_T")
_HELD_BACK = 0.05  # the safe margin, as a share of the memory that the weights and the optimizer's state leave
_FIRST_SIZE = 2  # not 1, where BatchNorm raises and reshapes need no copy
_LIMIT = 2**31  # a search that gets this far has a step whose memory does not grow with the batch
_STRIDE = 0.02  # sizes that differ by less than this share are not told apart
_MOST_LOST = 0.25  # fragmentation seldom costs more of the batch than this


def largest_fitting(log_at: Callable[[int], MemoryLog], capacity: int) -> int:
    """The largest batch size that `fits_safely`, or 0. `log_at` is nearly always called for three sizes or fewer."""
    logged = cache(lambda size: _memory_only(log_at(size)))
    first = logged(_FIRST_SIZE)
    lasting = _lasting_bytes(first)
    if lasting > capacity:
        return 0
    levels, usable, size = _live_bytes(first), _usable_bytes(first, capacity), 0
    if max(levels) <= usable:
        # Some kernels' buffers grow in jumps, so a line needs two sizes far apart. The tensors of this one still fit.
        second = _checked_size(max(_FIRST_SIZE + 1, _FIRST_SIZE * (usable - lasting) // max(1, max(levels) - lasting)))
        scaled = _search_by_scaling(logged, levels, second, capacity)
        size = _search_by_steps(logged, second, capacity) if scaled is None else scaled
    return size or int(fits_safely(logged(1), capacity))


def fits_safely(log: MemoryLog, capacity: int) -> bool:
    """Whether the step runs in any usual script. A step that passes this test also fits by `estimate`."""
    log = _memory_only(log)
    peak, usable = max(_live_bytes(log)), _usable_bytes(log, capacity)
    if peak > usable:
        return False
    kept = _with_batches_kept(_large_only(log))  # small blocks are many, and they leave no large gaps
    early, late = (_with_zero_grad(kept, late=late) for late in (False, True))
    small_bytes = peak - allocator.exact_sizes(*late).peak_bytes
    reduced = usable - small_bytes
    weights = _distinct(kept.residents, _shrunk_on_the_gpu(kept.residents, reduced))
    scripts = product(weights, _distinct(late.events, early.events))
    return all(allocator.fits(*script, reduced) for script in scripts) and allocator.fits(*log, capacity)


def _search_by_scaling(logged: Callable[[int], MemoryLog], levels: list[int], second: int, capacity: int) -> int | None:
    """Search among logs that are interpolated from two traced ones. `levels` are the first one's live bytes.

    Returns None if the logs are not linear in the size, and 0 if no size fits.
    """
    one, other = logged(_FIRST_SIZE), logged(second)
    if _outline(one) != _outline(other):
        return None
    usable, span = _usable_bytes(one, capacity), second - _FIRST_SIZE
    pairs = zip(levels, _live_bytes(other), strict=True)
    limit = min(
        (_FIRST_SIZE + span * (usable - low) // (high - low) for low, high in pairs if high > low), default=_LIMIT
    )
    for size in _descending(_checked_size(limit)):
        expected = _scaled(one, other, (size - _FIRST_SIZE) / span)
        if fits_safely(expected, capacity):
            log = logged(size)
            if log == expected:
                return size
            if not isclose(_peak(log), _peak(expected), rel_tol=_STRIDE):
                return None
            if fits_safely(log, capacity):  # only some kernels' buffers were different
                return size
    return 0


def _descending(limit: int) -> Iterator[int]:
    """Sizes from the limit down. A bisection could settle far too low, as fragmentation fails some smaller sizes."""
    size = limit
    while size >= _FIRST_SIZE:
        yield size
        size -= max(1, int(_STRIDE * size), (limit - size) // 8)


def _search_by_steps(logged: Callable[[int], MemoryLog], second: int, capacity: int) -> int:
    """Search with a fake step for each size. The line through the last two peaks suggests the next size."""
    usable = _usable_bytes(logged(_FIRST_SIZE), capacity)
    running, too_large = _FIRST_SIZE - 1, _LIMIT
    last, size = _FIRST_SIZE, second
    while True:
        if fits_safely(logged(size), capacity):
            running = size
        else:
            too_large = size
        stride = max(1, int(_STRIDE * running))
        if too_large - running <= stride:
            return running if running >= _FIRST_SIZE else 0
        peak = _peak(logged(size))
        slope = (peak - _peak(logged(last))) / (size - last)
        guess = min(size + int((usable - peak) / slope), 64 * size) if slope > 0 else 2 * size
        if too_large == _LIMIT:
            guess = _checked_size(max(guess, running + stride))
        elif not running + stride < guess < too_large - stride:
            guess = (max(running, int((1 - _MOST_LOST) * too_large)) + too_large) // 2
        last, size = size, guess


def _live_bytes(log: MemoryLog) -> list[int]:
    """The bytes of the tensors after each change, in the script that keeps them longest."""
    memory = allocator.exact_sizes(*_with_zero_grad(_with_batches_kept(log), late=True))
    return list(accumulate(memory.changes.values(), initial=sum(memory.at_start.values())))


def _lasting_bytes(log: MemoryLog) -> int:
    """The bytes that are alive throughout, at any batch size: weights, buffers and the optimizer's state."""
    state = {event.identity: event.size for event in log.events if type(event) is Allocation and event.once}
    return sum(state.values()) + sum(each.size for each in log.residents if not each.is_input)


def _usable_bytes(log: MemoryLog, capacity: int) -> int:
    """The most that a step's tensors may take, once the margin is held back."""
    return capacity - int(_HELD_BACK * max(0, capacity - _lasting_bytes(log)))


def _memory_only(log: MemoryLog) -> MemoryLog:
    kinds = {Allocation, Free, BackwardStart}
    return MemoryLog(log.residents, [event for event in log.events if type(event) in kinds])


def _distinct(one: _T, other: _T) -> list[_T]:
    return [one] if one == other else [one, other]


def _large_only(log: MemoryLog) -> MemoryLog:
    large = {event.identity for event in log.events if type(event) is Allocation and event.size > LARGEST_SMALL}
    events = [event for event in log.events if not isinstance(event, (Allocation, Free)) or event.identity in large]
    return MemoryLog([each for each in log.residents if max(each.size, each.first_size) > LARGEST_SMALL], events)


def _with_batches_kept(log: MemoryLog) -> MemoryLog:
    """The log of a script in which each step brings new inputs, which stay until the next ones have arrived."""
    moved: list[LogEvent] = [each for each in log.residents if each.is_input]
    made = {event.identity for event in log.events if type(event) is Allocation and event.is_input}
    events = [event for event in log.events if not (type(event) is Free and event.identity in made)]
    return MemoryLog([each for each in log.residents if not each.is_input], moved + events)


def _with_zero_grad(log: MemoryLog, *, late: bool) -> MemoryLog:
    """The log with the gradients freed right after the update or, if `late`, only after the next forward."""
    zero_grad: list[LogEvent] = [event for event in log.events if type(event) is Free and event.is_zero_grad]
    events = [event for event in log.events if not (type(event) is Free and event.is_zero_grad)]
    starts = (index for index, event in enumerate(events) if type(event) is BackwardStart)
    position = next(starts, len(events)) if late else len(events)
    return MemoryLog(log.residents, events[:position] + zero_grad + events[position:])


def _shrunk_on_the_gpu(residents: list[Allocation], capacity: int) -> list[Allocation]:
    """The residents of a script that moves its weights to the GPU in float32 or unsharded, and shrinks them there.

    That leaves the larger segments in the cache. If the weights do not fit so, the script cannot have done it.
    """
    shrunk = [each for each in residents if each.first_size]
    arriving = [Allocation(each.identity, each.first_size) for each in shrunk]
    allocations = [*arriving, *shrunk, *(each for each in residents if not each.first_size)]
    return allocations if allocator.fits(allocations, [], capacity) else residents


def _checked_size(size: int) -> int:
    if size >= _LIMIT:
        raise InputError("largest_batch: the step's memory does not grow with its argument. Make the batch that large.")
    return size


def _peak(log: MemoryLog) -> int:
    return max(_live_bytes(log))


def _outline(log: MemoryLog) -> tuple[int, list[int]]:
    """What two logs must have in common to be interpolated: the same frees in the same places."""
    frees = [event.identity if isinstance(event, Free) else -1 for event in log.events]
    return len(log.residents), frees


def _scaled(first: MemoryLog, second: MemoryLog, distance: float) -> MemoryLog:
    """Interpolate two logs. `distance` is 0 at the first one's batch size, and 1 at the second's."""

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
