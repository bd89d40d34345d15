"""Marking each host synchronisation with the user's line, for the timers that see the device's gaps."""

from lightning_gpuprof.analysis.attribution.syncs import source_name
from lightning_gpuprof.capture.step import ranges
from lightning_gpuprof.capture.user_code import calling_lines, users_line
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals import kineto


def mark_source() -> None:
    """An empty range right after the call, in Kineto's trace and in Nsight's."""
    mark, domain = ranges.mark_of(Kind.SOURCE, source_name(*users_line(calling_lines()))), ranges.domain()
    with kineto.record_function(mark.trace_name):
        domain.push_range(mark.attributes)
        domain.pop_range()
