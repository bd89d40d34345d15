"""The addresses and totals of a profiler session's allocations, which its flat list of events leaves out."""

from typing import Any

from lightning_gpuprof.schema.memory import Block
from lightning_gpuprof.torch_internals.features import Feature, find

EVENT_TREE = Feature(
    "torch._C:_profiler._EventType.Allocation",
    "torch._C:_autograd._ProfilerResult.experimental_event_tree",
    without="Saved tensors and gradients at the peak are inferred from their lifetimes",
)


def blocks_of(result: Any) -> dict[tuple[int, int, int], Block]:
    """A stopped session's, by the event's time, bytes and GPU. The tree lacks the few that lie in no range."""
    blocks: dict[tuple[int, int, int], Block] = {}
    if EVENT_TREE.available():
        allocation = find(EVENT_TREE.needs[0]).value
        events = result.experimental_event_tree()
        for event in events:
            if children := event.children:
                events += children
            elif event.tag.value == allocation and (gpu := (fields := event.extra_fields).device.index) is not None:
                block = Block(fields.ptr, fields.total_allocated, fields.total_reserved, gpu)
                blocks[event.start_time_ns, fields.alloc_size, gpu] = block
    return blocks
