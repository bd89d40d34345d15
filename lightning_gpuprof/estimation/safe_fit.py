"""Whether a step runs in any usual script, and not only in the one that an estimate follows.

Near the limit fragmentation decides, and it depends on details that we are not told: how the weights came to the GPU,
when the gradients are freed, how long a batch is kept. So the step is replayed as two other scripts would run it, each
with some of the memory held back for the differences that remain.
"""

from typing import NamedTuple

from lightning_gpuprof.estimation import allocator
from lightning_gpuprof.estimation.allocator import LARGEST_SMALL, Allocation, Event, Free
from lightning_gpuprof.estimation.events import BackwardStart

# The shares that are held back. A step that needs much of the spare memory for gaps is sensitive to small changes.
_OF_WORKING_MEMORY = 0.02  # all that the weights and the optimizer's state leave
_OF_SPARE_MEMORY = 0.2  # what the tensors leave at their peak


class MemoryLog(NamedTuple):
    residents: list[Allocation]
    events: list[Event]


def runs(log: MemoryLog, capacity: int) -> bool:
    """The safe test of one batch size. A step that passes it also fits by `estimate`."""
    log = memory_only(log)
    most_alive = with_most_alive(log)
    peak = allocator.exact_sizes(*most_alive).peak_bytes
    if peak > usable_bytes(log, capacity):
        return False
    large_only = _large_only(most_alive)  # small blocks are many, and their segments leave no large gaps
    small_bytes = peak - allocator.exact_sizes(*large_only).peak_bytes
    reduced = usable_bytes(log, capacity) - small_bytes - int(_OF_SPARE_MEMORY * (capacity - peak))
    plain = _large_only(_with_batches_kept(log))
    cast = _cast_on_the_gpu(plain.residents)
    can_cast = allocator.fits(cast, [], capacity)
    return (
        allocator.fits(*large_only, reduced)
        and allocator.fits(cast if can_cast else plain.residents, plain.events, reduced)
        and allocator.fits(*log, capacity)
    )


def usable_bytes(log: MemoryLog, capacity: int) -> int:
    """No step runs whose tensors need more than this."""
    return capacity - int(_OF_WORKING_MEMORY * max(0, capacity - lasting_bytes(log)))


def lasting_bytes(log: MemoryLog) -> int:
    """What is alive throughout, at any batch size."""
    state = {event.identity: event.size for event in log.events if type(event) is Allocation and event.once}
    return sum(state.values()) + sum(each.size for each in log.residents if each.role != "input")


def memory_only(log: MemoryLog) -> MemoryLog:
    return MemoryLog(log.residents, [event for event in log.events if type(event) in {Allocation, Free, BackwardStart}])


def with_most_alive(log: MemoryLog) -> MemoryLog:
    """As under a Lightning Trainer, which frees the last update's gradients only after the next forward."""
    residents, events = _with_batches_kept(log)
    zero_grad: list[Event] = [event for event in events if type(event) is Free and event.is_zero_grad]
    events = [event for event in events if not (type(event) is Free and event.is_zero_grad)]
    start = next((index for index, event in enumerate(events) if type(event) is BackwardStart), len(events))
    return MemoryLog(residents, events[:start] + zero_grad + events[start:])


def _with_batches_kept(log: MemoryLog) -> MemoryLog:
    """Each step brings new inputs, which stay until the next ones have arrived."""
    moved: list[Event] = [each for each in log.residents if each.role == "input"]
    made = {event.identity for event in log.events if type(event) is Allocation and event.role == "input"}
    events = [event for event in log.events if not (type(event) is Free and event.identity in made)]
    return MemoryLog([each for each in log.residents if each.role != "input"], moved + events)


def _cast_on_the_gpu(residents: list[Allocation]) -> list[Allocation]:
    """The half-precision weights arrive in float32, and leave their segments in the cache as they are cast."""
    halves = [each for each in residents if each.role == "half weight"]
    wide = [Allocation(each.identity, 2 * each.size) for each in halves]
    return [*wide, *halves, *(each for each in residents if each.role != "half weight")]


def _large_only(log: MemoryLog) -> MemoryLog:
    sized = [*log.residents, *log.events]
    large = {each.identity for each in sized if type(each) is Allocation and each.size > LARGEST_SMALL}
    events = [event for event in log.events if isinstance(event, Allocation | Free) and event.identity in large]
    return MemoryLog([each for each in log.residents if each.identity in large], list(events))
