"""Putting ROCm's runtime calls back inside the operators that made them.

Roctracer times the calls by another clock than torch's operators, and the two can be some microseconds apart.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from lightning_gpuprof.schema.trace import Span


@dataclass
class HipCalls:
    """A call shares its ``External id`` with the innermost operator or range around it."""

    callers: dict[Hashable, Span] = field(default_factory=dict)
    calls: list[tuple[Hashable, Span]] = field(default_factory=list)

    def move_into_callers(self) -> None:
        """Each call moves no further than it has to."""
        for external_id, call in self.calls:
            if external_id and (caller := self.callers.get(external_id)) is not None:
                duration = min(call.end - call.start, caller.end - caller.start)
                call.start = min(max(call.start, caller.start), caller.end - duration)
                call.end = call.start + duration
