"""The addresses and totals of a profiler session's allocations, which its flat list of events leaves out."""

from typing import Any, NamedTuple

from lightning_gpuprof.schema.memory import Block
from lightning_gpuprof.torch_internals.features import Feature, find

EVENT_TREE = Feature(
    "torch._C:_profiler._EventType.Allocation",
    "torch._C:_autograd._ProfilerResult.experimental_event_tree",
    without="Saved tensors and gradients at the peak are inferred from their lifetimes",
)


class Allocations(NamedTuple):
    blocks: dict[tuple[int, int], Block]  # by the event's time and its bytes
    reserved_bytes: int  # the most


def allocations_of(result: Any, device: Any) -> Allocations:
    """Of a stopped session. The tree lacks the few events that lie in no range of their thread."""
    blocks: dict[tuple[int, int], Block] = {}
    reserved = 0
    if EVENT_TREE.available():
        allocation = find(EVENT_TREE.needs[0]).value
        events = result.experimental_event_tree()
        for event in events:
            if children := event.children:
                events += children
            elif event.tag.value == allocation and (fields := event.extra_fields).device == device:
                blocks[event.start_time_ns, fields.alloc_size] = Block(fields.ptr, fields.total_allocated)
                reserved = max(reserved, fields.total_reserved)
    return Allocations(blocks, reserved)
