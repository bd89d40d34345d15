"""From the tables of an Nsight Systems report to one `Trace` for each process."""

import functools
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from math import inf
from pathlib import Path

import msgspec

from lightning_gpuprof.analysis.attribution.syncs import is_sync
from lightning_gpuprof.analysis.flops.registry import has_formula
from lightning_gpuprof.formats import nvtx_names
from lightning_gpuprof.formats.kineto import event_names
from lightning_gpuprof.formats.nsys.database import Database
from lightning_gpuprof.schema.trace import Activity, Call, Kind, Span, Trace

WHOLE_GRAPH = "(CUDA graph, traced as a whole)"

_MARK, _PUSH_POP, _START_END, _DOMAIN = 34, 59, 60, 75
_LIBRARIES = re.compile(r"NCCL|CCCL|cuBLAS\w*|cuDNN|cuFFT|cuSPARSE|cuSOLVER|NVSHMEM|lightning_gpuprof\..*", re.I)
_NCCL_CALL = re.compile(r"nccl[A-Z]")  # for a report that has lost the names of its domains
_OPERATOR_DETAILS = re.compile(r", (?:seq|op_id|sizes) = ")
_SEQUENCE = re.compile(r", seq = (\d{1,18})")
_SIZES = re.compile(r", sizes = (\[[\[\]\d, ]*\])")
_OPERATOR = re.compile(r"(?!FSDP::)\w+(::\w+)+$|detach_?$|triton_|PythonDispatchMode|Torch-Compiled Region")
_AUTHORS_STEP = re.compile(r"((?:train(?:ing)?[ _])?(?:step|iter|iteration|batch))[ _#:=-]*(\d{1,9})", re.IGNORECASE)
_COPIES = {1: "to_device", 2: "to_host"}
_PAGEABLE = 0
_THREAD_BITS = 24  # the lowest of a global thread id; the others name its process
_NO_END = 2**62  # of a range that was still open when recording stopped
_shapes = msgspec.json.Decoder(tuple[tuple[int, ...], ...])


@dataclass
class Process:
    trace: Trace = field(default_factory=Trace)
    profiles: list[tuple[int, Path, int]] = field(default_factory=list)  # from this time on: the folder and the rank
    devices: Counter[int] = field(default_factory=Counter)
    device_name: str | None = None
    device_order: tuple[int, int] = (0, 0)  # its own number for its GPU, and then nsys's, which may be another order
    rank: int | None = None  # as recorded
    has_operators: bool = False
    cut_ranges: bool = False  # some were still open when recording stopped
    launches_kernels: bool = False
    # (thread, span) of what is added to the trace once it is known whose ranges count
    ours: list[tuple[int, Span]] = field(default_factory=list)
    in_backward: list[tuple[int, Span]] = field(default_factory=list)
    authors: list[tuple[int, Span]] = field(default_factory=list)

    def add(self, thread: int, span: Span) -> None:
        self.trace.threads.setdefault(thread, []).append(span)


def read_processes(database: Database) -> list[Process]:
    """In the order of their process ids."""
    strings: dict[int, str] = dict(database.rows("StringIds", "id value"))
    processes: defaultdict[int, Process] = defaultdict(Process)
    _read_activities(database, strings, processes)
    _read_launches(database, strings, processes)
    _read_ranges(database, strings, processes)
    names = dict(database.rows("TARGET_INFO_GPU", "id name"))
    physical = {(pid, own): gpu for pid, own, gpu in database.rows("TARGET_INFO_CUDA_DEVICE", "pid cudaId gpuId")}
    mpi_ranks = {thread >> _THREAD_BITS: int(rank) for thread, rank in database.rows("MPI_RANKS", "globalTid rank")}
    for key, process in processes.items():
        _settle(process)
        own = max(process.devices, key=process.devices.__getitem__, default=0)
        gpu = physical.get((key & 0xFFFFFF, own), own)
        process.device_name, process.device_order = names.get(gpu), (own, gpu)
        process.rank = process.profiles[-1][2] if process.profiles else mpi_ranks.get(key)
    return [processes[key] for key in sorted(processes)]


def _read_activities(database: Database, strings: dict[int, str], processes: dict[int, Process]) -> None:
    columns = "start end correlationId globalPid deviceId demangledName shortName bytes copyKind srcKind dstKind"
    for table in ("KERNEL", "GRAPH_TRACE", "MEMCPY", "MEMSET"):
        for row in database.rows(f"CUPTI_ACTIVITY_KIND_{table}", columns):
            start, end, correlation, owner, device, name, short_name, size, direction, source, target = row
            if end is None or end < start:  # it never finished
                continue
            activity = Activity(WHOLE_GRAPH, int(start), int(end), -1 if correlation is None else correlation)
            if table == "KERNEL":
                activity.name = str(strings.get(name) or strings.get(short_name) or "(unnamed kernel)")
            elif table != "GRAPH_TRACE":
                activity.copy = "memset" if table == "MEMSET" else _COPIES.get(direction, "on_device")
                activity.name, activity.bytes = activity.copy, int(size or 0)
                activity.pageable = direction in _COPIES and (source if direction == 1 else target) == _PAGEABLE
            process = processes[(owner or 0) >> _THREAD_BITS]
            process.trace.activities.append(activity)
            if activity.copy is None:  # a rank may copy through other ranks' GPUs
                process.devices[int(device or 0)] += 1


def _read_launches(database: Database, strings: dict[int, str], processes: dict[int, Process]) -> None:
    """Processes reuse each other's correlation ids."""
    queued = {key: {work.correlation for work in process.trace.activities} for key, process in processes.items()}
    for table in ("RUNTIME", "DRIVER"):
        for row in database.rows(f"CUPTI_ACTIVITY_KIND_{table}", "start end globalTid correlationId nameId"):
            start, end, thread, correlation, name = row
            if thread is None or correlation is None:
                continue
            name, found = str(strings.get(name, "")), correlation in queued.get(thread >> _THREAD_BITS, ())
            if "LaunchKernel" in name:
                processes[thread >> _THREAD_BITS].launches_kernels = True
            if found or "Launch" in name or is_sync(name):
                span = Span(Kind.LAUNCH, name, int(start), max(int(start), int(end or 0)), correlation)
                processes[thread >> _THREAD_BITS].add(thread, span)


def _read_ranges(database: Database, strings: dict[int, str], processes: dict[int, Process]) -> None:
    """The NVTX events: our own, and those of the user and of ``emit_nvtx``. Libraries' are left out."""
    domains = _domain_names(database, strings)
    duration, origin = next(iter(database.rows("ANALYSIS_DETAILS", "duration startTime")), (None, None))
    # Times count from the capture's start, `origin`. But a range that is left open has absolute ones, far higher.
    absolute_from = max(duration + 1, origin) if duration and origin else inf
    columns = "start end eventType globalTid domainId category text textId int64Value uint64Value"
    for start, end, event_type, thread, domain_id, category, text, text_id, signed, unsigned in database.rows(
        "NVTX_EVENTS", columns
    ):
        if event_type not in (_MARK, _PUSH_POP, _START_END) or thread is None:
            continue
        name = str(text or strings.get(text_id, ""))
        domain = domains.get((thread >> _THREAD_BITS, domain_id), "")
        is_ours = domain == nvtx_names.DOMAIN
        if _LIBRARIES.fullmatch(domain) or (not is_ours and _NCCL_CALL.match(name)):
            continue
        process = processes[thread >> _THREAD_BITS]
        start = int(start - origin if start >= absolute_from else start)
        if event_type == _MARK:
            if is_ours and (profile := nvtx_names.read_profile_mark(name)):
                process.profiles.append((start, *profile))
            continue
        is_cut = end is None or end >= absolute_from
        end = _NO_END if is_cut else max(start, int(end))
        if not is_ours:
            process.cut_ranges |= is_cut
            _add_foreign(process, thread, _foreign_span(name, start, end))
        elif our_range := nvtx_names.read_range(category, name):
            process.cut_ranges |= is_cut
            kind, label = our_range
            step_number = int(signed or unsigned or 0) if kind is Kind.STEP else -1
            is_backward = kind is Kind.LAYER_BACKWARD or category == nvtx_names.BACKWARD_RANGE
            spans = process.in_backward if is_backward else process.ours
            spans.append((thread, Span(kind, label, start, end, step_number)))


def _domain_names(database: Database, strings: dict[int, str]) -> dict[tuple[int, int], str]:
    """By process and domain id."""
    rows = database.rows("NVTX_EVENTS", "eventType globalTid domainId text textId")
    return {
        (thread >> _THREAD_BITS, domain_id): text or strings.get(text_id, "")
        for event_type, thread, domain_id, text, text_id in rows
        if event_type == _DOMAIN and thread is not None
    }


def _add_foreign(process: Process, thread: int, span: Span) -> None:
    if span.kind in (Kind.OPERATOR, Kind.NODE, Kind.COMMUNICATION):
        process.has_operators |= span.kind is Kind.OPERATOR
        process.add(thread, span)
    else:
        process.authors.append((thread, span))


def _foreign_span(text: str, start: int, end: int) -> Span:
    """``emit_nvtx`` writes ``aten::mm, seq = 1, op_id = 6, sizes = [[2, 4], [4, 3]], ...``: no dtypes, no scalars."""
    details = _OPERATOR_DETAILS.search(text)
    sequence = _SEQUENCE.search(text) if details else None
    kind, name = _classify(text[: details.start()] if details else text, sequence is not None)
    span = Span(kind, name, start, end, int(sequence[1]) if sequence else -1)
    if kind is Kind.STEP:
        span.number = int(name) if name.isdecimal() else 0
    elif kind is Kind.OPERATOR and has_formula(name) and (sizes := _SIZES.search(text)):
        span.call = _call(name, sizes[1])
    return span


@functools.lru_cache(maxsize=4096)
def _classify(name: str, has_sequence: bool) -> tuple[Kind, str]:
    return event_names.classify(name, annotation=not (has_sequence or _OPERATOR.match(name)))


@functools.lru_cache(maxsize=4096)
def _call(name: str, sizes: str) -> Call | None:
    try:
        shapes = _shapes.decode(sizes)
    except (msgspec.DecodeError, RecursionError):
        return None
    return Call(name, shapes) if shapes else None


def _settle(process: Process) -> None:
    """Our steps make the trace ours, and then the author's ranges mean nothing."""
    trace = process.trace
    steps = [(thread, span) for thread, span in process.ours if span.kind is Kind.STEP]
    trace.marked = bool(steps)
    if not steps:
        chosen = process.ours + process.authors
        _find_steps([span for _, span in chosen])
    elif process.has_operators:  # autograd's nodes say more than our backward ranges, which do not nest with them
        mains = {thread for thread, _ in steps}
        chosen = [(thread, span) for thread, span in process.ours if thread in mains or span.kind is not Kind.PHASE]
    else:
        chosen = process.ours + process.in_backward
    for thread, span in chosen:
        if not (trace.marked and span.kind is Kind.STEP and span.end == _NO_END):  # a part of a step is no step
            process.add(thread, span)
    if process.cut_ranges:
        spans = [span for spans in trace.threads.values() for span in spans]
        last = max((span.end if span.end < _NO_END else span.start for span in spans), default=0)
        for span in spans:
            span.end = min(span.end, last)
    process.ours, process.in_backward, process.authors = [], [], []
    process.profiles.sort()


def _find_steps(spans: list[Span]) -> None:
    """Ranges such as ``iteration 7`` are the steps, unless torch marks them. Of several kinds, the outermost."""
    if any(span.kind is Kind.STEP for span in spans):
        return
    numbered = [(span, match) for span in spans if (match := _AUTHORS_STEP.fullmatch(span.name))]
    if numbered:
        stem = max(numbered, key=lambda item: item[0].end - item[0].start)[1][1]
        for span, match in numbered:
            if match[1] == stem:
                span.kind, span.number = Kind.STEP, int(match[2])
