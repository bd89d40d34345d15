"""The device allocations of a torch.profiler trace."""

from collections.abc import Hashable
from operator import attrgetter
from typing import Any

from lightning_gpuprof.analysis.memory.several_gpus import GpuFacts, add_up
from lightning_gpuprof.formats.kineto.chrome_json import EventArguments
from lightning_gpuprof.schema.memory import Block
from lightning_gpuprof.schema.trace import Kind, Span, Trace


class Allocations:
    """Collects those of every GPU."""

    def __init__(self) -> None:
        self._events: list[tuple[Hashable, Span]] = []

    def add(self, thread: Hashable, time: int, args: EventArguments) -> None:
        block = Block(args.address, args.total_allocated, args.total_reserved, args.device_id or 0)
        self._events.append((thread, Span(Kind.ALLOCATION, "", time, time, args.allocated, block=block)))

    def put_into(self, trace: Trace, properties: Any) -> None:
        """`properties` is whatever the file has under ``deviceProperties``."""
        for thread, span in self._events:
            trace.threads.setdefault(thread, []).append(span)
        spans = sorted((span for _, span in self._events), key=attrgetter("start"))
        at_start: dict[int, int] = {}
        reserved: dict[int, int] = {}
        for span in spans:
            block = span.block
            assert block is not None
            if block.gpu not in at_start:
                if block.allocated_bytes is None:  # an old trace, whose levels are unknown
                    return
                at_start[block.gpu] = block.allocated_bytes - span.number
            reserved[block.gpu] = max(reserved.get(block.gpu, 0), block.reserved_bytes or 0)
        gpus = {gpu: GpuFacts(at_start[gpu], reserved[gpu] or None, _capacity(properties, gpu)) for gpu in at_start}
        if gpus:
            add_up(trace, spans, gpus)


def _capacity(properties: Any, gpu: int) -> int | None:
    for entry in properties if isinstance(properties, list) else ():
        if isinstance(entry, dict) and entry.get("id") == gpu and isinstance(entry.get("totalGlobalMem"), int):
            return entry["totalGlobalMem"] or None
    return None
