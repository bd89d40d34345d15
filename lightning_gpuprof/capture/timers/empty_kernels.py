"""Empty kernels at the start of a Kineto session, for CUPTI to lose in place of the step's.

CUPTI from CUDA 12.6 to 13.0 gives a session's first kernels wrong timestamps, so that Kineto drops them. It can lose
one more with each session of a process: https://github.com/pytorch/pytorch/issues/192021
"""

from math import inf

from lightning_gpuprof.capture.device import Device
from lightning_gpuprof.schema.trace import Kind, Trace

_SPARE, _MOST = 32, 8192
_count = _SPARE


def launch(device: Device) -> None:
    device.launch_empty_kernels(_count)


def adapt(trace: Trace) -> bool:
    """Keep ahead of what this session lost before its step began. Returns whether the padding grew."""
    global _count
    launch, step = Kind.LAUNCH, Kind.STEP
    spans = [span for spans in trace.threads.values() for span in spans if span.kind is launch or span.kind is step]
    start = min((span.start for span in spans if span.kind is step), default=inf)
    launched = {span.number for span in spans if span.start < start and "LaunchKernel" in span.name}
    lost = len(launched - {activity.correlation for activity in trace.activities})
    before, _count = _count, min(max(_count, _SPARE + 2 * lost), _MOST)
    return _count > before
