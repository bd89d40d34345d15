"""The addresses and totals of a profiler session's allocations, which its flat list of events leaves out."""

from collections.abc import Collection
from typing import Any

from lightning_gpuprof.schema.memory import Block
from lightning_gpuprof.torch_internals.features import Feature, find

EVENT_TREE = Feature(
    "torch._C:_profiler._ExtraFields_Allocation",
    "torch._C:_autograd._ProfilerResult.experimental_event_tree",
    without="Saved tensors and gradients at the peak are inferred from their lifetimes",
)


def allocated_blocks(result: Any, times: Collection[int]) -> dict[tuple[int, int, int], Block]:
    """A stopped session's, by the event's time, bytes and GPU. The tree lacks the few that lie in no range.

    `times` are those of the allocations. Asking each event for its kind would take several times as long.
    """
    blocks: dict[tuple[int, int, int], Block] = {}
    if EVENT_TREE.available():
        allocation = find(EVENT_TREE.needs[0])
        events = result.experimental_event_tree()
        for event in events:
            if (time := event.start_time_ns) not in times or not isinstance(fields := event.extra_fields, allocation):
                events += event.children
            elif (gpu := fields.device.index) is not None:
                blocks[time, fields.alloc_size, gpu] = Block(
                    fields.ptr, fields.total_allocated, fields.total_reserved, gpu
                )
    return blocks
