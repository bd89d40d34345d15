"""The records that CUPTI loses at a session's start, and at its end.

CUPTI from CUDA 12.6 to 13.0 gives a session's first kernels wrong timestamps, so that Kineto drops them. It can lose
one more with each session of a process: https://github.com/pytorch/pytorch/issues/192021
"""

from collections.abc import Iterable
from math import inf

from lightning_gpuprof.capture.device import DeviceInterface
from lightning_gpuprof.schema.trace import Kind, Trace

_SPARE, _MOST = 32, 8192
_count = _SPARE
_KINETOS_WARNING = "Exceeded max GPU buffer count"


def launch_padding(device: DeviceInterface) -> None:
    """Empty kernels at the start of a session, for CUPTI to lose in place of the step's."""
    device.launch_empty_kernels(_count)


def adapt_padding(trace: Trace) -> bool:
    """Keep ahead of what this session lost before its step began. Returns whether the padding grew."""
    global _count
    launch, step = Kind.LAUNCH, Kind.STEP
    spans = [span for spans in trace.threads.values() for span in spans if span.kind is launch or span.kind is step]
    start = min((span.start for span in spans if span.kind is step), default=inf)
    launched = {span.number for span in spans if span.start < start and "LaunchKernel" in span.name}
    lost = len(launched - {activity.correlation for activity in trace.activities})
    before, _count = _count, min(max(_count, _SPARE + 2 * lost), _MOST)
    return _count > before


def lost_its_end(trace: Trace, log: Iterable[str]) -> bool:
    """A session synchronises after its step, so one that is whole has a call of the runtime that outlasts the step."""
    launch, step = Kind.LAUNCH, Kind.STEP
    last_call = step_end = 0
    for spans in trace.threads.values():
        for span in spans:
            if span.kind is launch:
                last_call = max(last_call, span.end)
            elif span.kind is step:
                step_end = span.end
    return last_call < step_end or any(_KINETOS_WARNING in line for line in log)
