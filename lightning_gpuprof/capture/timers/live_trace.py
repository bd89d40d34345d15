"""Reading a Kineto session's events in memory into a `Trace`.

That is several times faster than by way of JSON or ``prof.events()``.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from enum import Enum, auto
from typing import Any

from msgspec import Struct
from torch.autograd import DeviceType  # type: ignore[attr-defined]

from lightning_gpuprof.analysis.flops.registry import has_formula
from lightning_gpuprof.capture.faults import CannotProfile
from lightning_gpuprof.formats.kineto import event_names, messages
from lightning_gpuprof.schema.collectives import Message
from lightning_gpuprof.schema.memory import Block
from lightning_gpuprof.schema.trace import Call, Kind, Span, Trace

_RUNTIME_CALL = re.compile(r"(cuda|cu|hip)[A-Z]\w*$")
_SYNCHRONISATION = re.compile(r"(Context|Stream|Event) Sync$|Stream Wait Event$")
_ALLOCATION, _OUT_OF_MEMORY = "[memory]", "[OutOfMemory]"
_PARAMETERS = ("Collective name", "In msg nelems", "Out msg nelems", "dtype", "Group size")
_OPERATOR, _NODE = Kind.OPERATOR, Kind.NODE  # a member of an Enum is slow to look up
# Where torch calls these itself, they launch nothing, allocate nothing and get no autograd node. They are left out of
# the trace, so the cpu timer gives their time to the operator that calls them.
_VIEW_DETAILS = frozenset({"aten::as_strided", "aten::_reshape_alias"})


class _EventSource(Enum):
    """Where the events of one name come from."""

    TORCH = auto()  # an operator, an autograd node or a range of ours: on the host, and nested with the others
    RUNTIME = auto()  # a call of the device's runtime
    DEVICE = auto()  # a kernel, a copy or a memset
    ALLOCATOR = auto()
    NOWHERE = auto()  # they tell nothing
    ANYWHERE = auto()  # such as a user's range, which Kineto draws on the device's timeline too


class _EventType(Struct):
    """What all events of one name have in common. Asking an event takes a microsecond, and a step has many."""

    source: _EventSource
    kind: Kind = Kind.NOTE
    label: str = ""
    has_formula: bool = False


class TraceReader:
    """Reads the sessions of one timer.

    Args:
        on_device: Whether to read the GPUs' events and allocations too.
    """

    def __init__(self, on_device: bool) -> None:
        self._on_device = on_device
        self._left_open: str | None = None
        self._types: dict[str, _EventType] = {}  # by name, for the events of the last step

    def check_no_range_was_left_open(self) -> None:
        """Refuse another session if the last had a range that we could not end. Its end would write to freed memory."""
        if self._left_open is not None:
            raise CannotProfile(
                f"the profiler range {self._left_open!r} was still open when a step ended, and recording on could "
                "crash the process. End it inside the step, or use torch.profiler.record_function."
            )

    def read(self, events: Iterable[Any]) -> Trace:
        """Sort a session's events into a trace. This loop meets every event, so it avoids calls for the common ones."""
        trace = Trace(marked=True, records_operators=True)
        threads: dict[Hashable, list[Span]] = defaultdict(list)
        others: list[tuple[Any, Hashable, Span]] = []
        allocations = []
        known, self._types = self._types, {}
        types, has_device = self._types, self._on_device
        from_torch, allocator, runtime, launch = (
            _EventSource.TORCH,
            _EventSource.ALLOCATOR,
            _EventSource.RUNTIME,
            Kind.LAUNCH,
        )
        for event in events:
            name = event.name()
            event_type = types.get(name) or types.setdefault(name, known.get(name) or _type_of(name, event))
            source = event_type.source
            if source is allocator:
                allocations.append(event)
            elif source is from_torch:
                if name not in _VIEW_DETAILS or event.sequence_nr() >= 0:
                    span = _host_span(event, name, event_type)
                    if span.end >= span.start:
                        threads[event.device_resource_id()].append(span)
            elif source is _EventSource.ANYWHERE and event.device_type() == DeviceType.CPU:
                others.append((event, event.device_resource_id(), _host_span(event, name, event_type)))
            elif has_device and source is not _EventSource.NOWHERE and (duration := event.duration_ns()) >= 0:
                start, correlation = event.start_ns(), event.correlation_id()
                if source is runtime:
                    threads[event.device_resource_id()].append(Span(launch, name, start, start + duration, correlation))
                elif source is _EventSource.DEVICE or not _is_no_work(name, event):
                    trace.activities.append(event_names.device_activity(name, start, start + duration, correlation))
        if has_device:
            _add_allocations(allocations, threads)
        trace.threads.update(threads)
        self._add_others(trace, others)
        return trace

    def _add_others(self, trace: Trace, others: list[tuple[Any, Hashable, Span]]) -> None:
        """Add the ranges that are not torch's or ours, but for those that outlasted the step."""
        step_thread, step_end = _end_of_step(trace)
        for event, thread, span in others:
            never_ended = not event.end_thread_id()
            if never_ended and thread == step_thread:
                self._left_open = span.name
                continue
            if span.kind is Kind.NOTE and step_end is not None and span.end > step_end:
                continue  # it nests with nothing
            if span.end >= span.start:
                trace.threads.setdefault(thread, []).append(span)


def _add_allocations(events: list[Any], threads: dict[Hashable, list[Span]]) -> None:
    """Add the device's allocations. Those of one GPU share a `Block` until `DeviceMemory` reads their addresses."""
    allocation, blocks = Kind.ALLOCATION, {}
    for event in events:
        if (gpu := event.device_index()) >= 0:  # the host's index is -1
            if gpu not in blocks:
                blocks[gpu] = Block(gpu=gpu)
            time = event.start_ns()
            threads[event.device_resource_id()].append(
                Span(allocation, "", time, time, event.nbytes(), block=blocks[gpu])
            )


def _end_of_step(trace: Trace) -> tuple[Hashable, int | None]:
    for thread, spans in trace.threads.items():
        for span in spans:
            if span.kind is Kind.STEP:
                return thread, span.end
    return None, None


def _is_no_work(name: str, event: Any) -> bool:
    """Whether an event on the device's timeline is only a range or a wait, which Kineto draws there too."""
    return event.is_user_annotation() or event_names.is_ours(name) or _SYNCHRONISATION.match(name) is not None


def _type_of(name: str, event: Any) -> _EventType:
    """Judge a name by its first event. A Triton kernel shares its name with the range around its launch."""
    annotation = event.is_user_annotation()
    if name == _ALLOCATION:
        return _EventType(_EventSource.ALLOCATOR)
    if name == _OUT_OF_MEMORY or name in event_names.RUNTIME_QUERIES:
        return _EventType(_EventSource.NOWHERE)
    if not annotation and _RUNTIME_CALL.match(name) and event.device_type() == DeviceType.CPU:
        return _EventType(_EventSource.RUNTIME)
    if name.startswith(("void ", "Memcpy ", "Memset ")) and event.device_type() != DeviceType.CPU:
        return _EventType(_EventSource.DEVICE)
    kind, label = event_names.classify_beside_ours(name, annotation)
    is_nested = name.startswith("aten::") or kind is Kind.NODE or (event_names.is_ours(name) and not annotation)
    return _EventType(_EventSource.TORCH if is_nested else _EventSource.ANYWHERE, kind, label, has_formula(name))


def _host_span(event: Any, name: str, event_type: _EventType) -> Span:
    kind, label, start = event_type.kind, event_type.label, event.start_ns()
    span = Span(kind, label, start, start + event.duration_ns())
    if kind is _OPERATOR or kind is _NODE:
        if (number := event.sequence_nr()) >= 0:
            span.number, span.forward_thread = number, event.fwd_thread_id()
        if event_type.has_formula:
            span.call = _call(name, event)
    elif kind is Kind.STEP:
        span.number = int(label)
    elif kind is Kind.COMMUNICATION:
        span.message = _message(name, event)
    return span


def _message(name: str, event: Any) -> Message | None:
    """The size and the group of a collective. Older releases of torch keep its parameters for the saved trace alone."""
    parameters = event.extra_meta() if name == messages.PARAMETERS and hasattr(event, "extra_meta") else {}
    described = messages.of_parameters(*(str(parameters.get(key, "")).strip('"') for key in _PARAMETERS))
    return described or messages.of_range(name, _call(name, event))


def _call(name: str, event: Any) -> Call:
    dtypes = tuple(map(event_names.dtype_name, event.dtypes()))
    return Call(name, tuple(map(tuple, event.shapes())), dtypes, tuple(event.concrete_inputs()))
