"""The device allocations of a torch.profiler trace."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from lightning_gpuprof.formats.kineto.chrome_json import Arguments
from lightning_gpuprof.schema.memory import Block
from lightning_gpuprof.schema.trace import Kind, Span, Trace


@dataclass
class _Device:
    spans: list[tuple[Hashable, Span]] = field(default_factory=list)
    reserved_bytes: int = 0


class Allocations:
    """Collects them by device. A trace gets those of the device that has the most."""

    def __init__(self) -> None:
        self._devices: dict[int | None, _Device] = {}

    def add(self, thread: Hashable, time: int, args: Arguments) -> None:
        device = self._devices.get(args.device_id) or self._devices.setdefault(args.device_id, _Device())
        block = Block(args.address, args.total_allocated)
        device.spans.append((thread, Span(Kind.ALLOCATION, "", time, time, args.allocated, block=block)))
        device.reserved_bytes = max(device.reserved_bytes, args.total_reserved or 0)

    def put_into(self, trace: Trace, properties: Any) -> None:
        """`properties` is whatever the file has under ``deviceProperties``."""
        if not self._devices:
            return
        index, device = max(self._devices.items(), key=lambda item: len(item[1].spans))
        for thread, span in device.spans:
            trace.threads.setdefault(thread, []).append(span)
        _, first = min(device.spans, key=lambda item: item[1].start)
        if first.block is not None and first.block.allocated_bytes is not None:
            trace.allocated_at_start = first.block.allocated_bytes - first.number
        trace.reserved_bytes = device.reserved_bytes or None
        for entry in properties if isinstance(properties, list) else ():
            if isinstance(entry, dict) and entry.get("id") == index and isinstance(entry.get("totalGlobalMem"), int):
                trace.capacity_bytes = entry["totalGlobalMem"] or None
