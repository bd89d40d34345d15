"""From Kineto's events in memory to a `Trace`: several times faster than by way of JSON or ``prof.events()``."""

import re
from collections.abc import Iterable
from typing import Any

from torch.autograd import DeviceType  # type: ignore[attr-defined]

from lightning_gpuprof.analysis.flops.registry import has_formula
from lightning_gpuprof.formats.kineto import event_names
from lightning_gpuprof.schema.trace import Call, Kind, Span, Trace

_RUNTIME_CALL = re.compile(r"(cuda|cu|hip)[A-Z]\w*$")
_SYNCHRONISATION = re.compile(r"(Context|Stream|Event) Sync$|Stream Wait Event$")


def to_trace(events: Iterable[Any], device_index: int | None) -> Trace:
    """`device_index` is the GPU whose allocations count; with None, there are only host events."""
    trace = Trace(marked=True)
    threads = trace.threads
    known: dict[str, tuple[Kind, str, bool]] = {}
    operator, node = Kind.OPERATOR, Kind.NODE
    for event in events:
        name = event.name()
        start = event.start_ns()
        end = start + event.duration_ns()
        if end < start:  # it was still open when the session stopped
            continue
        thread = event.device_resource_id()
        on_host = device_index is None or name.startswith("aten::") or event.device_type() == DeviceType.CPU
        if name in ("[memory]", "[OutOfMemory]"):
            if on_host or name != "[memory]" or event.device_index() != device_index:
                continue
            span = Span(Kind.ALLOCATION, "", start, start, event.nbytes())
        elif not on_host:
            if not (event.is_user_annotation() or event_names.is_ours(name) or _SYNCHRONISATION.match(name)):
                trace.activities.append(event_names.device_activity(name, start, end, event.correlation_id()))
            continue
        else:
            kind, label, counted = known.get(name) or known.setdefault(name, _classify(name, event, device_index))
            if kind is operator or kind is node:
                number = event.sequence_nr()
                span = Span(kind, label, start, end, number, event.fwd_thread_id() if number >= 0 else 0)
                if counted:
                    span.call = _call(name, event)
            elif kind is Kind.LAUNCH:
                span = Span(kind, label, start, end, event.correlation_id())
            else:
                span = Span(kind, label, start, end, int(label) if kind is Kind.STEP else -1)
                if event_names.runs_apart(name):
                    thread = (thread, "apart")
        spans = threads.get(thread)
        if spans is None:
            spans = threads[thread] = []
        spans.append(span)
    return trace


def _classify(name: str, event: Any, device_index: int | None) -> tuple[Kind, str, bool]:
    annotation = event.is_user_annotation()
    if device_index is not None and not annotation and _RUNTIME_CALL.match(name):
        return Kind.LAUNCH, name, False
    return *event_names.classify_beside_ours(name, annotation), has_formula(name)


def _call(name: str, event: Any) -> Call:
    dtypes = tuple(map(event_names.dtype_name, event.dtypes()))
    return Call(name, tuple(map(tuple, event.shapes())), dtypes, tuple(event.concrete_inputs()))
