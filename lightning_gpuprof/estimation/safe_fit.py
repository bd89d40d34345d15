"""Whether a step runs in any usual script.

Near the limit fragmentation decides, and it depends on unknown details: how the weights came to the GPU,
when the gradients are freed, how long a batch is kept. So the step is replayed as such scripts would run it,
with some of the memory held back for the differences that remain.
"""

from itertools import accumulate, product
from typing import TypeVar

from lightning_gpuprof.estimation import allocator
from lightning_gpuprof.estimation.allocator import LARGEST_SMALL
from lightning_gpuprof.estimation.events import Allocation, BackwardStart, Free, LogEvent, MemoryLog

_HELD_BACK = 0.05  # of the memory that the weights and the optimizer's state leave

_T = TypeVar("_T")


def runs(log: MemoryLog, capacity: int) -> bool:
    """The safe test of one batch size. A step that passes it also fits by `estimate`."""
    log = memory_only(log)
    peak, usable = max(live_bytes(log)), usable_bytes(log, capacity)
    if peak > usable:
        return False
    kept = _with_batches_kept(_large_only(log))  # small blocks are many, and they leave no large gaps
    early, late = (_with_zero_grad(kept, late=late) for late in (False, True))
    small_bytes = peak - allocator.exact_sizes(*late).peak_bytes
    reduced = usable - small_bytes
    weights = _distinct(kept.residents, _shrunk_on_the_gpu(kept.residents, reduced))
    scripts = product(weights, _distinct(late.events, early.events))
    return all(allocator.fits(*script, reduced) for script in scripts) and allocator.fits(*log, capacity)


def live_bytes(log: MemoryLog) -> list[int]:
    """The bytes of the tensors after each change, in the script that keeps them longest."""
    memory = allocator.exact_sizes(*_with_zero_grad(_with_batches_kept(log), late=True))
    return list(accumulate(memory.changes.values(), initial=sum(memory.at_start.values())))


def lasting_bytes(log: MemoryLog) -> int:
    """What is alive throughout, at any batch size."""
    state = {event.identity: event.size for event in log.events if type(event) is Allocation and event.once}
    return sum(state.values()) + sum(each.size for each in log.residents if not each.is_input)


def usable_bytes(log: MemoryLog, capacity: int) -> int:
    """No step runs whose tensors need more than this."""
    return capacity - int(_HELD_BACK * max(0, capacity - lasting_bytes(log)))


def memory_only(log: MemoryLog) -> MemoryLog:
    kinds = {Allocation, Free, BackwardStart}
    return MemoryLog(log.residents, [event for event in log.events if type(event) in kinds])


def _distinct(one: _T, other: _T) -> list[_T]:
    return [one] if one == other else [one, other]


def _large_only(log: MemoryLog) -> MemoryLog:
    large = {event.identity for event in log.events if type(event) is Allocation and event.size > LARGEST_SMALL}
    events = [event for event in log.events if not isinstance(event, (Allocation, Free)) or event.identity in large]
    return MemoryLog([each for each in log.residents if max(each.size, each.first_size) > LARGEST_SMALL], events)


def _with_batches_kept(log: MemoryLog) -> MemoryLog:
    """Each step brings new inputs, which stay until the next ones have arrived."""
    moved: list[LogEvent] = [each for each in log.residents if each.is_input]
    made = {event.identity for event in log.events if type(event) is Allocation and event.is_input}
    events = [event for event in log.events if not (type(event) is Free and event.identity in made)]
    return MemoryLog([each for each in log.residents if not each.is_input], moved + events)


def _with_zero_grad(log: MemoryLog, *, late: bool) -> MemoryLog:
    """Right after the update or, as under a Lightning Trainer, only after the next forward."""
    zero_grad: list[LogEvent] = [event for event in log.events if type(event) is Free and event.is_zero_grad]
    events = [event for event in log.events if not (type(event) is Free and event.is_zero_grad)]
    starts = (index for index, event in enumerate(events) if type(event) is BackwardStart)
    position = next(starts, len(events)) if late else len(events)
    return MemoryLog(log.residents, events[:position] + zero_grad + events[position:])


def _shrunk_on_the_gpu(residents: list[Allocation], capacity: int) -> list[Allocation]:
    """The weights arrive in float32 or whole, if they fit so, and leave those segments in the cache."""
    shrunk = [each for each in residents if each.first_size]
    arriving = [Allocation(each.identity, each.first_size) for each in shrunk]
    allocations = [*arriving, *shrunk, *(each for each in residents if not each.first_size)]
    return allocations if allocator.fits(allocations, [], capacity) else residents
