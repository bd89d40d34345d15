"""Telling whether a session's buffers filled up. From then on launches vanish with their kernels, and leave no sign."""

from collections.abc import Iterable

from lightning_gpuprof.schema.trace import Kind, Trace

_KINETOS_WARNING = "Exceeded max GPU buffer count"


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
