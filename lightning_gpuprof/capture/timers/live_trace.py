"""From Kineto's events in memory to a `Trace`: several times faster than by way of JSON or ``prof.events()``."""

import re
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from torch.autograd import DeviceType  # type: ignore[attr-defined]

from lightning_gpuprof.analysis.flops.registry import has_formula
from lightning_gpuprof.capture.faults import CannotProfile
from lightning_gpuprof.formats.kineto import event_names
from lightning_gpuprof.schema.trace import Call, Kind, Span, Trace

_RUNTIME_CALL = re.compile(r"(cuda|cu|hip)[A-Z]\w*$")
_SYNCHRONISATION = re.compile(r"(Context|Stream|Event) Sync$|Stream Wait Event$")
_ALLOCATION, _OUT_OF_MEMORY = "[memory]", "[OutOfMemory]"


class _Meaning(NamedTuple):
    """What all host events of one name are."""

    kind: Kind
    label: str
    has_formula: bool


class TraceReader:
    """Reads the sessions of one timer.

    Args:
        device_index: The GPU whose allocations count. With None, only the host's events are read.
    """

    def __init__(self, device_index: int | None) -> None:
        self._device_index = device_index
        self._left_open: str | None = None

    def check_no_range_was_left_open(self) -> None:
        """A range that we could not end would write into its session's freed events if it ended during another."""
        if self._left_open is not None:
            raise CannotProfile(
                f"the profiler range {self._left_open!r} was still open when a step ended, and recording on could "
                "crash the process. End it inside the step, or use torch.profiler.record_function."
            )

    def read(self, events: Iterable[Any]) -> Trace:
        trace = Trace(marked=True)
        threads, host_only = trace.threads, self._device_index is None
        meanings: dict[str, _Meaning] = {}
        others: list[tuple[Any, Hashable, Span]] = []  # neither torch's operators nor our own ranges
        operator, node = Kind.OPERATOR, Kind.NODE
        for event in events:
            name = event.name()
            start = event.start_ns()
            end = start + event.duration_ns()
            is_aten = name.startswith("aten::")
            if not is_aten and (name in (_ALLOCATION, _OUT_OF_MEMORY) or event.device_type() != DeviceType.CPU):
                if not host_only:
                    self._add_device_event(trace, event, name, start, end)
                continue
            kind, label, counted = meanings.get(name) or meanings.setdefault(name, _meaning(name, event))
            if kind is operator or kind is node:
                number = event.sequence_nr()
                span = Span(kind, label, start, end, number, event.fwd_thread_id() if number >= 0 else 0)
                if counted:
                    span.call = _call(name, event)
            elif kind is Kind.LAUNCH:
                if host_only:
                    continue
                span = Span(kind, label, start, end, event.correlation_id())
            else:
                span = Span(kind, label, start, end, int(label) if kind is Kind.STEP else -1)
            thread = event.device_resource_id()
            if is_aten or kind is node or kind is Kind.LAUNCH or event_names.is_ours(name):
                if end >= start:
                    threads.setdefault(thread, []).append(span)
            else:
                others.append((event, thread, span))
        self._add_others(trace, others)
        return trace

    def _add_device_event(self, trace: Trace, event: Any, name: str, start: int, end: int) -> None:
        if name == _ALLOCATION:
            if event.device_type() != DeviceType.CPU and event.device_index() == self._device_index:
                span = Span(Kind.ALLOCATION, "", start, start, event.nbytes())
                trace.threads.setdefault(event.device_resource_id(), []).append(span)
        elif name != _OUT_OF_MEMORY and end >= start and not _is_no_work(name, event):
            trace.activities.append(event_names.device_activity(name, start, end, event.correlation_id()))

    def _add_others(self, trace: Trace, others: list[tuple[Any, Hashable, Span]]) -> None:
        """Any of them may have outlasted the step."""
        step_thread, step_end = _end_of_step(trace)
        for event, thread, span in others:
            never_ended = not event.end_thread_id()
            if event_names.runs_apart(span.name):
                thread = (thread, "apart")
                if step_end is not None and (never_ended or span.end > step_end):
                    span.end = step_end
            elif never_ended and thread == step_thread:
                self._left_open = span.name
                continue
            elif span.kind is Kind.NOTE and step_end is not None and span.end > step_end:
                continue  # it nests with nothing
            if span.end >= span.start:
                trace.threads.setdefault(thread, []).append(span)


def _end_of_step(trace: Trace) -> tuple[Hashable, int | None]:
    for thread, spans in trace.threads.items():
        for span in spans:
            if span.kind is Kind.STEP:
                return thread, span.end
    return None, None


def _is_no_work(name: str, event: Any) -> bool:
    """Kineto also draws ranges and waits on the device's timeline."""
    return event.is_user_annotation() or event_names.is_ours(name) or _SYNCHRONISATION.match(name) is not None


def _meaning(name: str, event: Any) -> _Meaning:
    annotation = event.is_user_annotation()
    if not annotation and _RUNTIME_CALL.match(name):
        return _Meaning(Kind.LAUNCH, name, has_formula=False)
    kind, label = event_names.classify_beside_ours(name, annotation)
    return _Meaning(kind, label, has_formula(name))


def _call(name: str, event: Any) -> Call:
    dtypes = tuple(map(event_names.dtype_name, event.dtypes()))
    return Call(name, tuple(map(tuple, event.shapes())), dtypes, tuple(event.concrete_inputs()))
