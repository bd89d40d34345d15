"""Reading a torch.profiler trace: its events become a `Trace`, which is then reduced to records.

A trace is taken for a CPU's unless its events, its allocations or operators such as cuDNN's show an accelerator.
"""

import functools
import re
import sys
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec

from lightning_gpuprof.analysis.attribution import intervals
from lightning_gpuprof.analysis.attribution.intervals import Labelled
from lightning_gpuprof.analysis.attribution.steps import reduce_trace, stage_of, with_unknown_flops
from lightning_gpuprof.analysis.attribution.syncs import is_sync, source_name
from lightning_gpuprof.analysis.flops.registry import has_formula
from lightning_gpuprof.analysis.memory.several_gpus import GpuFacts, add_up
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats.files import kept_trace
from lightning_gpuprof.formats.kineto import event_names, messages
from lightning_gpuprof.formats.kineto.chrome_json import ChromeEvent, EventArguments, read_events
from lightning_gpuprof.garbage_collector import garbage_collection_paused
from lightning_gpuprof.schema.collectives import Message
from lightning_gpuprof.schema.diagnosis import Caller
from lightning_gpuprof.schema.memory import Block
from lightning_gpuprof.schema.records import FORMAT_VERSION, Header, Layer, Model, Note, Record
from lightning_gpuprof.schema.trace import MAX_NESTING, TOO_DEEP, Activity, Call, Kind, Span, Trace, in_order

_GPU = "GPU"  # of NVIDIA or AMD
_UNNAMED = "accelerator"  # of a kind that the trace does not tell
# Kineto's categories for other devices than those, and the one of torch_npu's arrows.
_ACCELERATOR_CATEGORIES = {
    "xpu_runtime": "XPU",
    "xpu_driver": "XPU",
    "mtia_runtime": "MTIA",
    "mtia_ccp_events": "MTIA",
    "hpu_op": "HPU",
    "async_npu": "NPU",
    "privateuse1_runtime": _UNNAMED,
    "privateuse1_driver": _UNNAMED,
    "glow_runtime": _UNNAMED,
}
_ACCELERATOR_OPERATORS = {
    _GPU: r"nccl:|aten::_?(cudnn|miopen)_(?!is_)",
    "XPU": r"xccl:",
    "MPS": r"aten::\w*(?<![a-z])mps(?![a-z])",
    "HPU": r"hpu::",
    "NPU": r"npu::|aclnn",
    "XLA": r"xla::",
    _UNNAMED: r"hccl:|aten::(record_stream|\w+_overrideable|_scaled_dot_product_(flash|efficient|cudnn)_attention)$",
}
_DEVICE_TYPES = {1: _GPU, 6: _GPU, 12: "XPU", 13: "MPS", 15: "HPU", 19: "MTIA"}  # c10::DeviceType
_FRAME = re.compile(r"([^<].*?|<ipython-input.*?>)\((\d+)\): ")
_INSTALLED = re.compile(r"(site|dist)-packages/|lib/python\d|torchinductor_")
# Kineto cuts the folders of sys.path off, so only its name tells an installed package from one of the user's.
_LIBRARY_PACKAGES = sys.stdlib_module_names | {
    *("torch", "torchvision", "torchaudio", "torchmetrics", "torchao", "triton", "numpy", "einops", "tqdm"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "lightning_gpuprof"),
    *("transformers", "accelerate", "peft", "trl", "diffusers", "timm", "deepspeed", "apex", "bitsandbytes"),
    "typing_extensions",
}
# The categories of the host's spans, and whether each comes from record_function.
_IS_ANNOTATION = {"cpu_op": False, "Operator": False, "operator": False, "user_annotation": True}
_RUNTIME_CATEGORIES = frozenset({"cuda_runtime", "cuda_driver", "Runtime", "runtime"})
_COPY_BY_CATEGORY = {"kernel": None, "Kernel": None, "gpu_memcpy": "on_device", "Memcpy": "on_device"}
_COPY_BY_CATEGORY |= {"gpu_memset": "memset", "Memset": "memset"}
_MTIA_DIRECTIONS = {"HOST_TO_DEVICE": "to_device", "DEVICE_TO_HOST": "to_host"}
_MODULE = "nn.Module: "
_WRAPPERS = re.compile(r"(DistributedDataParallel|FullyShardedDataParallel|OptimizedModule|CheckpointWrapper)_\d+$")
_MAY_SYNCHRONISE = frozenset({"aten::_local_scalar_dense", "aten::copy_", "aten::nonzero"})
_WORK = (Kind.OPERATOR, Kind.NODE)
_NO_ARGUMENTS = EventArguments()
_MAX_NS = 2**62


@garbage_collection_paused()
def read_kineto(path: Path) -> list[Record]:
    """The records of the one rank that a trace holds."""
    keys: dict[str, Any] = {}
    builder = _TraceBuilder()
    for events in read_events(path, keys):
        builder.add(events)
    distributed = keys.get("distributedInfo")
    distributed = distributed if isinstance(distributed, dict) else {}
    trace = builder.finish()
    builder.fill_in_groups(messages.only_group_size(distributed.get("pg_config")))
    builder.allocations.put_into(trace, keys.get("deviceProperties"))
    has_operators = any(span.kind is Kind.OPERATOR for spans in trace.threads.values() for span in spans)
    if not trace.activities and not has_operators:
        raise InputError(f"{path} holds no operators or kernels. Give a torch.profiler trace of at least one step.")
    timed = any(activity.copy is None for activity in trace.activities)
    accelerator = _most_specific_accelerator(builder.accelerators)
    steps, notes = reduce_trace(trace, host_time=not timed)
    if not steps:
        raise InputError(f"{path} holds no whole step. Record it again.")
    if not has_operators:
        steps = [with_unknown_flops(step) for step in steps]
    device = _device_name(keys.get("deviceProperties"), builder.devices) if accelerator else "CPU"
    if accelerator not in (None, _GPU):
        notes.append(_note_on_accelerator(accelerator, has_kernel_times=timed))
        device = (device if builder.devices else None) or accelerator  # an idle GPU beside it may be listed
    if steps[0].updates > 1 and len(steps) == 1:
        message = (
            f"The trace's one step holds {steps[0].updates} optimizer updates, so per-step figures cover them all."
        )
        notes.append(Note("several-updates", message))
    kept = kept_trace(path)
    rank, world_size = distributed.get("rank", kept and kept[0]), distributed.get("world_size")
    header = Header(
        FORMAT_VERSION,
        name=re.sub(r"(\.pt)?(\.trace)?(\.json)?(\.gz|\.xz|\.bz2)?$", "", path.name) or path.name,
        stage=stage_of(steps) if has_operators else "fit",
        timer="kernels" if timed else "cpu",
        rank=rank if isinstance(rank, int) else 0,
        world_size=world_size if isinstance(world_size, int) else 1,
        device=device,
        gpu=accelerator is not None,
    )
    model = Model({name: Layer(kind) for name, kind in trace.layer_types.items()}, measured=False)
    return [header, model, *steps, *notes]


def _device_name(properties: Any, used: Counter[Any]) -> str | None:
    """The name of the device that ran the most activities, from the file's ``deviceProperties``."""
    listed = [entry for entry in properties if isinstance(entry, dict)] if isinstance(properties, list) else []
    busiest = used.most_common(1)[0][0] if used else None
    name = next((entry for entry in listed if entry.get("id") == busiest), listed[0] if listed else {}).get("name")
    return name if isinstance(name, str) else None


class _TraceBuilder:
    """Builds a `Trace` from batches of a file's events."""

    def __init__(self) -> None:
        self.devices: Counter[Any] = Counter()
        self.accelerators: set[str] = set()  # the kinds that the trace has signs of
        self._trace = Trace()
        self._origin: int | None = None
        self._names: dict[str, str] = {}  # one copy of each name
        self._classes: dict[tuple[str, bool], tuple[Kind, str, bool, bool]] = {}
        self._calls: dict[tuple[str, bytes, bytes, bytes], Call | None] = {}
        self._modules: dict[Any, list[Span]] = {}
        self._frames = _UserFrames()
        self._foreign: list[Span] = []  # marks that lose their meaning if ours turn up
        self._collectives: list[Span] = []
        self._hip_calls = _HipCalls()
        self._other_calls: list[tuple[Any, Span]] = []  # to the runtime of another accelerator, with their thread
        self.allocations = _Allocations()

    def add(self, events: list[ChromeEvent]) -> None:
        """Add a batch of events. This loop meets every event of the file, so it avoids calls where it can."""
        trace, names, launch = self._trace, self._names, Kind.LAUNCH
        for event in events:
            if event.cat in _ACCELERATOR_CATEGORIES:
                self.accelerators.add(_ACCELERATOR_CATEGORIES[event.cat])
            if (event.ph != "X" and event.name != "[memory]") or event.name in event_names.RUNTIME_QUERIES:
                continue
            category, name, ts, args = event.cat, event.name or "", event.ts, event.args or _NO_ARGUMENTS
            if ts is None or (
                category == "python_function" and not name.startswith(_MODULE) and not _users_source(name)
            ):
                continue
            duration = event.dur or 0
            if not (-_MAX_NS < ts < _MAX_NS and 0 <= duration < _MAX_NS):
                continue
            if self._origin is None:
                self._origin = int(ts)  # microseconds since 1970 leave a float no room for nanoseconds
            start = round((ts - self._origin) * 1000)
            end = start + round(duration * 1000)
            if start <= -_MAX_NS or end >= _MAX_NS:
                continue
            thread = (event.pid, event.tid)
            if category in _IS_ANNOTATION:
                span, apart = self._host_span(name, _IS_ANNOTATION[category], start, end, args)
                thread = (event.pid, f"{event.tid} apart") if apart else thread
                self._hip_calls.callers[args.external_id] = span
                if args.stack and name in _MAY_SYNCHRONISE:
                    self._frames.add_stack(thread, start, end, str(args.stack))
            elif category in _RUNTIME_CATEGORIES:
                span = Span(launch, names.setdefault(name, name), start, end, args.correlation)
                if "Launch" in name:
                    self.accelerators.add(_GPU)
                if name.startswith("hip"):
                    self._hip_calls.calls.append((args.external_id, span))
            elif category in _COPY_BY_CATEGORY:
                self._add_activity(event, names.setdefault(name, name), start, end)
                continue
            elif category == "mtia_ccp_events":
                self._add_mtia_activity(args, names.setdefault(name, name), start, end)
                continue
            elif category in _ACCELERATOR_CATEGORIES:
                self._other_calls.append((thread, Span(launch, name, start, end, args.correlation)))
                continue
            elif category == "python_function":
                self._add_python_call(thread, name, start, end)
                continue
            elif name == "[memory]" and args.device_type != 0:
                self.allocations.add(thread, start, args)
                self.accelerators.add(_accelerator_of_type(args.device_type))
                continue
            else:
                continue
            spans = trace.threads.get(thread)
            if spans is None:
                spans = trace.threads[thread] = []
            spans.append(span)

    def _add_python_call(self, thread: Any, name: str, start: int, end: int) -> None:
        if name.startswith(_MODULE):
            self._modules.setdefault(thread, []).append(Span(Kind.LAYER, name.removeprefix(_MODULE), start, end))
        elif source := _users_source(name):
            self._frames.add(thread, start, end, source)

    def _add_activity(self, event: ChromeEvent, name: str, start: int, end: int) -> None:
        args, copy = event.args or _NO_ARGUMENTS, _COPY_BY_CATEGORY[event.cat or ""]
        activity = event_names.device_activity(name, start, end, args.correlation, args.copied or 0)
        if copy is None or activity.copy is None:  # the category knows a kernel, and the name a copy's direction
            activity.copy = copy
        if args.collective is not None:
            activity.message = _described(args)
        self._trace.activities.append(activity)
        self.devices[event.pid if args.device is None else args.device] += 1

    def _add_mtia_activity(self, args: EventArguments, name: str, start: int, end: int) -> None:
        if name == "dma_request":
            direction = _MTIA_DIRECTIONS.get(str(args.direction), "on_device")
            size = args.size if isinstance(args.size, int) else 0
            self._trace.activities.append(Activity(name, start, end, args.correlation, direction, size, pageable=None))
        elif not name.startswith("event_"):  # those are one stream's waits for another
            self._trace.activities.append(Activity(name, start, end, args.correlation))

    def _host_span(self, name: str, annotation: bool, start: int, end: int, args: EventArguments) -> tuple[Span, bool]:
        """The span of an operator or a range, and whether it needs a thread of its own as it nests with nothing."""
        known = self._classes.get((name, annotation))
        if known is None:
            kind, label = event_names.classify(name, annotation)
            known = self._classes[name, annotation] = (kind, label, has_formula(label), event_names.runs_apart(name))
            if optimizer := event_names.optimizer_class(name):
                self._trace.optimizers.add(optimizer)
            if kind is Kind.LAYER:
                self._trace.layer_types[label] = event_names.layer_type(name)
            if accelerator := _accelerator_of_operator(name):
                self.accelerators.add(accelerator)
        kind, label, counted, apart = known
        span = Span(kind, label, start, end, args.sequence, args.forward_thread)
        if counted:
            span.call = self._call(label, args)
        elif kind is Kind.COMMUNICATION:
            span.message = _described(args) or messages.of_range(label, self._call(label, args))
            self._collectives.append(span)
        elif kind not in _WORK:
            if kind is Kind.STEP:
                span.number = int(label) if label.isdecimal() else 0
                self._trace.marked |= event_names.is_ours(name)
            if event_names.classify_beside_ours(name, annotation)[0] is Kind.NOTE:
                self._foreign.append(span)
        return span, apart

    def _call(self, name: str, args: EventArguments) -> Call | None:
        key = (name, bytes(args.shapes), bytes(args.dtypes), bytes(args.scalars))
        if key not in self._calls:
            self._calls[key] = _decoded_call(*key)
        return self._calls[key]

    def fill_in_groups(self, ranks: int | None) -> None:
        """Give gloo's collectives the size of their group, which their ranges do not tell."""
        for span in self._collectives:
            if span.message is not None and span.message.ranks is None and event_names.runs_apart(span.name):
                span.message = msgspec.structs.replace(span.message, ranks=ranks)

    def finish(self) -> Trace:
        """Add what can be known only once all events are in, and return the trace."""
        trace = self._trace
        if self._other_calls:
            self._add_other_launches()
        elif trace.activities:
            self.accelerators.add(_GPU)
        if self._hip_calls.calls:
            self._hip_calls.move_into_callers()
            trace.tf32 = frozenset()  # torch does not let MIOpen use TF32, and a matmul's kernel shows it by its name
        if trace.marked:
            for span in self._foreign:
                span.kind = Kind.NOTE
            return trace
        if not trace.layer_types:
            self._add_modules()
        self._frames.add_to(trace)
        return trace

    def _add_other_launches(self) -> None:
        """Add the calls of another accelerator's runtime that queued work. If none did, only the host can be timed."""
        trace = self._trace
        queued = {activity.correlation for activity in trace.activities if activity.correlation >= 0}
        for thread, call in self._other_calls:
            if call.number in queued:
                trace.threads.setdefault(thread, []).append(call)
        spans = [span for spans in trace.threads.values() for span in spans]
        has_operators = any(span.kind is Kind.OPERATOR for span in spans)
        if has_operators and not any(span.kind is Kind.LAUNCH and span.number in queued for span in spans):
            trace.activities = []

    def _add_modules(self) -> None:
        """Name each module by the path of its first call, since recomputation calls it without its parents."""
        paths: dict[str, str] = {}
        for thread, spans in sorted(self._modules.items(), key=lambda item: min(span.start for span in item[1])):
            stack: list[Span] = []
            for span in in_order(spans):
                while stack and stack[-1].end < span.end:
                    stack.pop()
                if len(stack) >= MAX_NESTING:
                    raise InputError(TOO_DEEP)
                if _WRAPPERS.match(span.name):
                    continue
                path = paths.setdefault(span.name, f"{stack[-1].name}.{span.name}" if stack else span.name)
                self._trace.layer_types[path] = span.name.rpartition("_")[0] or span.name
                span.name = path
                stack.append(span)
                self._trace.threads.setdefault(thread, []).append(span)


def _described(args: EventArguments) -> Message | None:
    return messages.of_parameters(args.collective, args.sent, args.received, args.dtype, args.group_size)


def _decoded_call(name: str, *arguments: bytes) -> Call | None:
    """Decode an operator's inputs from the JSON of its shapes, dtypes and scalars; None if there are no shapes."""
    try:
        shapes, dtypes, scalars = (msgspec.json.decode(text) or () for text in arguments)
        call = Call(
            name,
            shapes=tuple(tuple(size for size in shape if isinstance(size, int)) for shape in shapes),
            dtypes=tuple(map(event_names.dtype_name, dtypes)),
            scalars=tuple(map(_scalar, scalars)),
        )
    except (TypeError, ValueError, AttributeError):
        return None
    return call if call.shapes else None


def _scalar(text: str) -> Any:
    """Read a value as Kineto prints it: ``""``, ``"False"``, ``"0."`` or ``"[1, 1]"``."""
    if text.startswith("["):
        return [_scalar(item.strip()) for item in text[1:-1].split(",") if item.strip()]
    if text in ("True", "False"):
        return text == "True"
    try:
        return int(text) if text.lstrip("-").isdecimal() else float(text)
    except ValueError:
        return None


class _Allocations:
    """Collects the allocations and frees of every GPU."""

    def __init__(self) -> None:
        self._events: list[tuple[Hashable, Span]] = []

    def add(self, thread: Hashable, time: int, args: EventArguments) -> None:
        block = Block(args.address, args.total_allocated, args.total_reserved, args.device_id or 0)
        self._events.append((thread, Span(Kind.ALLOCATION, "", time, time, args.allocated, block=block)))

    def put_into(self, trace: Trace, properties: Any) -> None:
        """Add them to the trace, with each GPU's level and capacity.

        `properties` is the file's ``deviceProperties``.
        """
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


@dataclass
class _HipCalls:
    """Puts ROCm's runtime calls back inside the operators that made them.

    Roctracer times the calls by another clock than torch's operators, and the two can be some microseconds apart. But a
    call shares its ``External id`` with the innermost operator or range around it.
    """

    callers: dict[Hashable, Span] = field(default_factory=dict)
    calls: list[tuple[Hashable, Span]] = field(default_factory=list)

    def move_into_callers(self) -> None:
        """Each call moves no further than it has to."""
        for external_id, call in self.calls:
            if external_id and (caller := self.callers.get(external_id)) is not None:
                duration = min(call.end - call.start, caller.end - caller.start)
                call.start = min(max(call.start, caller.start), caller.end - duration)
                call.end = call.start + duration


class _UserFrames:
    """Collects when the user's functions ran, to name the source of synchronisations and long gaps."""

    def __init__(self) -> None:
        self._threads: dict[Hashable, list[Labelled[str]]] = {}

    def add(self, thread: Hashable, start: int, end: int, source: str) -> None:
        self._threads.setdefault(thread, []).append((start, end, source))

    def add_stack(self, thread: Hashable, start: int, end: int, stack: str) -> None:
        """An older trace gives each operator its stack, the innermost frame first."""
        if source := next(filter(None, map(_users_source, re.split(r";|\r?\n", stack))), None):
            self.add(thread, start, end, source)

    def add_to(self, trace: Trace) -> None:
        for thread, frames in self._threads.items():
            spans, running = trace.threads.get(thread, []), intervals.innermost(frames)
            syncs = [span for span in spans if span.kind is Kind.LAUNCH and is_sync(span.name)]
            for sync in syncs:
                if (source := intervals.label_at(running, sync.start)) is not None:
                    spans.append(Span(Kind.SOURCE, source_name(Caller(source)), sync.end, sync.end))
        of_the_loop = max(self._threads, key=lambda thread: len(trace.threads.get(thread, ())), default=None)
        running = intervals.innermost(self._threads.get(of_the_loop, ()))
        trace.callers = [(start, end, Caller(source, library=None)) for start, end, source in running]


@functools.lru_cache(maxsize=16384)
def _users_source(frame: str) -> str | None:
    """``train.py:12`` for ``train.py(12): main``; None for a library's frame, or a built-in function."""
    match = _FRAME.match(frame)
    if (
        match is None
        or _INSTALLED.search(match[1])
        or match[1].partition("/")[0].removesuffix(".py") in _LIBRARY_PACKAGES
    ):
        return None
    return f"{match[1]}:{match[2]}"


def _accelerator_of_type(number: int) -> str:
    return _DEVICE_TYPES.get(number, _UNNAMED)


def _accelerator_of_operator(name: str) -> str | None:
    """The kind of accelerator that an operator or a range needs; None if a CPU can run it."""
    return next((kind for kind, pattern in _ACCELERATOR_OPERATORS.items() if re.match(pattern, name)), None)


def _most_specific_accelerator(kinds: set[str]) -> str | None:
    return min(kinds, key=lambda kind: (kind == _UNNAMED, kind == _GPU, kind), default=None)


def _note_on_accelerator(kind: str, *, has_kernel_times: bool) -> Note:
    """The note for a trace of a device that is not known to be one of NVIDIA's or AMD's."""
    if has_kernel_times:
        return Note(
            "other-accelerator",
            f"The work ran on an {kind}, which this report calls the GPU. Its host synchronisations are not "
            "recognised, so the idle time that they cause is listed under other causes.",
        )
    return Note(
        "host-time-only",
        f"The work ran on an {kind}, but the trace ties no kernels to the operators: times are the host's, and rates "
        "are unknown. If torch.profiler has an activity for the device, record with it.",
    )
