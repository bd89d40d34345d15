"""From an Nsight Systems report to one `Trace` for each process, by way of the report's SQLite export.

`open_capture` opens or makes the export, and `read_processes` reads its tables. A range that was left open counts to
the end of the capture, but one of our own steps that was is left out.
"""

import contextlib
import functools
import re
import sqlite3
import subprocess
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from lightning_gpuprof.analysis.attribution.syncs import is_sync
from lightning_gpuprof.analysis.flops.registry import has_formula
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats import nvtx_names
from lightning_gpuprof.formats.files import read_blocks, read_start
from lightning_gpuprof.formats.kineto import event_names
from lightning_gpuprof.formats.nsight_executables import find_tool
from lightning_gpuprof.schema.trace import Activity, Call, Kind, Span, Trace

WHOLE_GRAPH = "(CUDA graph, traced as a whole)"

_SQLITE, _REPORT = b"SQLite format 3\0", b"NVIDIA Tegra Profiler Report"
_OWN_TABLES = ("StringIds", "NVTX_EVENTS", "ANALYSIS_DETAILS", "META_DATA_EXPORT", "CUPTI_ACTIVITY_KIND_KERNEL")
_MARK, _PUSH_POP, _START_END, _DOMAIN = 34, 59, 60, 75
_LIBRARY_DOMAINS = re.compile(r"NCCL|CCCL|cuBLAS\w*|cuDNN|cuFFT|cuSPARSE|cuSOLVER|NVSHMEM|lightning_gpuprof\..*", re.I)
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
# The variables for a rank and the number of ranks: torch's own, then those of the launchers that it may run under.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_NUMERIC_VARIABLE = re.compile(r"(?:^|;)(\w+)=(\d{1,9})(?=;|$)")


class ExportTables:
    """Reads an export's tables. nsys leaves out those that have no rows, and older releases lack some columns."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self.tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def rows(self, table: str, columns: str) -> Iterable[Any]:
        """The columns named in `columns`. A missing table has no rows, and a missing column is None."""
        if table not in self.tables:
            return ()
        present = {row[1] for row in self._connection.execute(f"PRAGMA table_info({table})")}
        chosen = ", ".join(f'"{name}"' if name in present else "NULL" for name in columns.split())
        return self._connection.execute(f"SELECT {chosen} FROM {table}")


@dataclass
class CapturedProcess:
    """All that a report has of one process."""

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


class LaunchedRank(NamedTuple):
    rank: int
    world_size: int


def is_capture(start: bytes) -> bool:
    """Whether a file that starts so is a report of nsys, or an SQLite database that may be its export."""
    return start.startswith((_SQLITE, _REPORT))


@contextlib.contextmanager
def open_capture(path: Path) -> Iterator[ExportTables]:
    """Open a report or its export, packed or not, without writing beside it. Copies go to a temporary folder."""
    with contextlib.ExitStack() as stack:
        file, is_report = path, read_start(path).startswith(_REPORT)
        try:
            with path.open("rb") as raw:
                packed = not is_capture(raw.read(len(_REPORT)))
            if packed or is_report:
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if packed:
                file = scratch / ("unpacked.nsys-rep" if is_report else "unpacked.sqlite")
                with file.open("wb") as unpacked:
                    unpacked.writelines(read_blocks(path))
            if is_report:
                file = _export(file, scratch / "exported.sqlite", path)
        except OSError as error:
            raise InputError(f"cannot unpack {path}: {error.strerror}. Set TMPDIR to a folder with room.") from None
        try:
            connection = sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro&immutable=1", uri=True)
            stack.callback(connection.close)
            connection.text_factory = lambda text: text.decode(errors="replace")
            database = ExportTables(connection)
            if database.tables.isdisjoint(_OWN_TABLES):
                raise InputError(f"{path} is an SQLite database, but no export of Nsight Systems.")
            yield database
        except InputError:
            raise
        except (sqlite3.Error, TypeError, ValueError, AttributeError) as error:  # any column can hold any type
            raise InputError(f"{path} is cut off or damaged ({error}). Export or copy it again.") from None


def _export(report: Path, target: Path, shown: Path) -> Path:
    nsys = find_tool("nsys")
    if nsys is None:
        raise InputError(
            f"only nsys can read {shown}, and it is not on PATH. Install Nsight Systems, or run "
            "'nsys export --type sqlite' on the file where it was recorded and give the .sqlite file."
        )
    if report.suffix not in (".nsys-rep", ".qdrep"):  # nsys goes by the suffix
        link = target.with_name("linked.nsys-rep")
        link.symlink_to(report.absolute())
        report = link
    command = [str(nsys), "export", "--type=sqlite", f"--output={target}", str(report.absolute())]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, text=True, errors="replace")
    if done.returncode or not target.exists():
        said = " ".join((done.stderr or done.stdout).split())[-300:]
        raise InputError(
            f"nsys could not export {shown}: {said} It may be cut off, or from a newer nsys than {nsys}, "
            "in which case export it with that one."
        )
    return target


def read_processes(database: ExportTables) -> list[CapturedProcess]:
    """Read the kernels, launches and ranges of each process. They come in the order of their process ids."""
    strings: dict[int, str] = dict(database.rows("StringIds", "id value"))
    processes: defaultdict[int, CapturedProcess] = defaultdict(CapturedProcess)
    _read_activities(database, strings, processes)
    _read_launches(database, strings, processes)
    _read_ranges(database, strings, processes)
    names = dict(database.rows("TARGET_INFO_GPU", "id name"))
    physical = {(pid, own): gpu for pid, own, gpu in database.rows("TARGET_INFO_CUDA_DEVICE", "pid cudaId gpuId")}
    mpi_ranks = {thread >> _THREAD_BITS: int(rank) for thread, rank in database.rows("MPI_RANKS", "globalTid rank")}
    for key, process in processes.items():
        _choose_ranges(process)
        own = max(process.devices, key=process.devices.__getitem__, default=0)
        gpu = physical.get((key & 0xFFFFFF, own), own)
        process.device_name, process.device_order = names.get(gpu), (own, gpu)
        process.rank = process.profiles[-1][2] if process.profiles else mpi_ranks.get(key)
    return [processes[key] for key in sorted(processes)]


def rank_of_nsys(database: ExportTables) -> LaunchedRank | None:
    """The rank in the environment that nsys was started in. It is a process's own only if each has its own nsys."""
    rows = database.rows("TARGET_INFO_SYSTEM_ENV", "name value")
    environment = next((str(value) for name, value in rows if name == "DeviceEnvironment"), "")
    numbers = {name: int(value) for name, value in _NUMERIC_VARIABLE.findall(environment)}
    return next(
        (LaunchedRank(numbers[rank], numbers.get(size, 1)) for rank, size in _RANK_VARIABLES if rank in numbers), None
    )


def _read_activities(database: ExportTables, strings: dict[int, str], processes: dict[int, CapturedProcess]) -> None:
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


def _read_launches(database: ExportTables, strings: dict[int, str], processes: dict[int, CapturedProcess]) -> None:
    """Read the calls that queue work or wait for it. A correlation id is unique only within its process."""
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


def _read_ranges(database: ExportTables, strings: dict[int, str], processes: dict[int, CapturedProcess]) -> None:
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
        if _LIBRARY_DOMAINS.fullmatch(domain) or (not is_ours and _NCCL_CALL.match(name)):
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


def _domain_names(database: ExportTables, strings: dict[int, str]) -> dict[tuple[int, int], str]:
    """By process and domain id."""
    rows = database.rows("NVTX_EVENTS", "eventType globalTid domainId text textId")
    return {
        (thread >> _THREAD_BITS, domain_id): text or strings.get(text_id, "")
        for event_type, thread, domain_id, text, text_id in rows
        if event_type == _DOMAIN and thread is not None
    }


def _add_foreign(process: CapturedProcess, thread: int, span: Span) -> None:
    if span.kind in (Kind.OPERATOR, Kind.NODE, Kind.COMMUNICATION):
        process.has_operators |= span.kind is Kind.OPERATOR
        process.add(thread, span)
    else:
        process.authors.append((thread, span))


def _foreign_span(text: str, start: int, end: int) -> Span:
    """The span of a range that is not ours.

    ``emit_nvtx`` writes ``aten::mm, seq = 1, op_id = 6, sizes = [[2, 4], [4, 3]], ...``, with no dtypes or scalars.
    """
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


def _choose_ranges(process: CapturedProcess) -> None:
    """Add the ranges that count to the process's trace. If it has our steps, the author's own ranges do not."""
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
