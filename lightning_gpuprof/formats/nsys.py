"""Reading Nsight Systems reports as ranks.

Under nsys our callback counts FLOPs and saves a profile without times, while nsys records the kernels and our ranges.
So where a report has our ranges, each of its steps is joined with the same step of that profile.
"""

import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from msgspec import structs

from lightning_gpuprof.analysis.attribution.steps import joined, reduce_trace, stage_of, with_unknown_flops
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats import nvtx_names, saved_profile
from lightning_gpuprof.formats.nsys_export import (
    WHOLE_GRAPH,
    CapturedProcess,
    ExportTables,
    open_capture,
    rank_of_nsys,
    read_processes,
)
from lightning_gpuprof.schema.records import FORMAT_VERSION, Header, Layer, Model, Note, Progress, Record, Step
from lightning_gpuprof.schema.trace import Kind

_SUFFIX = re.compile(r"\.(sqlite|nsys-rep|qdrep)(\.gz|\.xz|\.bz2)?$")
_CLOCK_SKEW_S = 600
_EXPORT_HEAD_START_S = 60  # copying can leave an export a little older than its report
_WARNING = 2
_RANKS_BY_DEVICE = Note(
    "ranks-by-device", "Nsight did not record which process is which rank, so they are numbered in their GPUs' order."
)


@dataclass
class _CapturedRank:
    """What some reports hold of one process, and of one run if it is ours."""

    source: Path
    number: int | None  # None until it is numbered, if the report does not record it
    folder: Path | None = None  # of its saved profile
    device: str | None = None
    device_order: tuple[int, int] = (0, 0)
    world_size: int = 1  # as recorded
    gpu: bool = False
    cut: bool = False
    steps: list[Step] = field(default_factory=list)
    with_operators: set[int] = field(default_factory=set)  # the steps whose FLOPs the report itself tells
    notes: list[Note] = field(default_factory=list)


def captures_in(folder: Path) -> list[Path]:
    """One file for each report: its export if there is one that is not stale, since that needs no nsys."""
    found: dict[str, list[Path]] = {}
    for file in sorted(folder.iterdir()):
        if _SUFFIX.search(file.name) and file.is_file():
            found.setdefault(_SUFFIX.sub("", file.name), []).append(file)
    return [max(files, key=_freshness) for files in found.values()]


def _freshness(file: Path) -> float:
    return file.stat().st_mtime + (_EXPORT_HEAD_START_S if ".sqlite" in file.suffixes else 0)


def read_captures(paths: list[Path]) -> Iterator[Iterable[Record]]:
    """The ranks in these reports. Of several runs of our callback, the last."""
    ranks = [rank for path in paths for rank in _read(path)]
    if not ranks:
        raise InputError(
            f"{paths[0]} holds no kernels and no ranges, or stops inside its first step. Record with "
            "'lightning-gpuprof nsys -- python ...', or with 'nsys profile --trace=cuda,nvtx' while the GPU works."
        )
    if runs := [rank.folder.name for rank in ranks if rank.folder is not None]:
        ranks = list(_merged(ranks, runs[-1]).values())
    _number_ranks(ranks)
    for rank in ranks:
        file = _find_profile(rank)
        if file is None:
            yield _without_profile(rank, len(ranks))
        else:
            yield _joined_with_profile(saved_profile.read_records(file), rank, keep_others=False)


def read_with_captures(files: list[Path], root: Path) -> Iterator[Iterable[Record]]:
    """The ranks of a profile of the ``nsight`` timer, with the kernels of the reports in, above or at its `root`."""
    header = saved_profile.read_header(files[0])
    found: list[_CapturedRank] = []
    problems = []
    homes = [file.resolve().parent for file in files]
    for folder in dict.fromkeys([*homes, *(home.parent for home in homes), root.resolve()]):
        for path in captures_in(folder) if os.access(folder, os.R_OK) else ():
            if path.stat().st_mtime > header.created_ns / 1e9 - _CLOCK_SKEW_S:
                try:
                    found += _read(path, header.run)
                except InputError as error:
                    problems.append(Note("capture-unread", f"A report beside the profile is left out: {error}"))
    ranks = _merged(found, header.run)
    for file in files:
        rank = ranks.get(saved_profile.read_header(file).rank)
        records = saved_profile.read_records(file)
        yield [*(records if rank is None else _joined_with_profile(records, rank, keep_others=True)), *problems]


def _number_ranks(ranks: list[_CapturedRank]) -> None:
    """Number the ranks by their GPUs, unless all have a recorded number. A report with several is taken for a node."""
    if all(rank.number is not None for rank in ranks):
        return
    sources = list(dict.fromkeys(rank.source for rank in ranks))
    one_for_each = len(sources) == len(ranks)
    ranks.sort(key=lambda rank: (0 if one_for_each else sources.index(rank.source), rank.device_order))
    for number, rank in enumerate(ranks):
        rank.number = number
        if len(ranks) > 1:
            rank.notes.append(_RANKS_BY_DEVICE)


def _merged(ranks: list[_CapturedRank], run: str) -> dict[int | None, _CapturedRank]:
    """Join the parts of each rank of a run, as each window is in a report of its own."""
    merged: dict[int | None, _CapturedRank] = {}
    for rank in ranks:
        if rank.folder is not None and rank.folder.name == run:
            first = merged.setdefault(rank.number, rank)
            if first is not rank:
                first.steps = sorted(first.steps + rank.steps, key=lambda step: step.step)
                first.with_operators |= rank.with_operators
                first.notes += rank.notes
                first.gpu, first.cut = first.gpu or rank.gpu, first.cut or rank.cut
    return merged


def _read(path: Path, run: str | None = None) -> list[_CapturedRank]:
    """Read and reduce one report. With `run`, a report that does not mention that run is passed over."""
    with open_capture(path) as database:
        if run is not None and not any(run in str(text) for (text,) in database.rows("StringIds", "value")):
            return []
        processes, complaints, launched = read_processes(database), _complaints(database), rank_of_nsys(database)
    # Loader workers and launchers are processes too.
    working = (
        [process for process in processes if process.trace.marked]
        or [process for process in processes if process.trace.activities]
        or [process for process in processes if process.has_operators]
        or [process for process in processes if process.trace.threads]
    )
    ranks = [rank for process in working for rank in _reduce(process, path)]
    for rank in ranks:
        if launched is not None and len(working) == 1 and rank.number in (None, launched.rank):
            rank.number, rank.world_size = launched
        if not any(step.timed for step in rank.steps):
            rank.notes += complaints
    return ranks


def _complaints(database: ExportTables) -> list[Note]:
    """The first of nsys's own warnings about CUDA, which may say why a report has no kernels."""
    texts = (
        str(text) for level, text in database.rows("DIAGNOSTIC_EVENT", "severity text") if (level or 0) >= _WARNING
    )
    about_cuda = dict.fromkeys(" ".join(text.split())[:300] for text in texts if re.search("CUDA|CUPTI", text))
    return [Note("nsys-diagnostic", f"nsys says: {text}") for text in list(about_cuda)[:3]]


def _reduce(process: CapturedProcess, path: Path) -> list[_CapturedRank]:
    """Reduce a process's trace, and group its steps by the run and rank that they are of."""
    trace = process.trace
    steps, notes = reduce_trace(trace, host_time=False)
    notes += _notes_on_limits(process)
    if not process.has_operators:
        steps = [with_unknown_flops(step) for step in steps]
    starts = sorted(span.start for spans in trace.threads.values() for span in spans if span.kind is Kind.STEP)
    times = [time for time, _, _ in process.profiles]
    ranks: dict[tuple[Path | None, int | None], _CapturedRank] = {}
    for index, step in enumerate(steps):
        before = bisect_right(times, starts[index]) if trace.marked else 0
        folder, own = process.profiles[before - 1][1:] if before else (None, process.rank)
        if trace.marked and not (step.layer_calls or step.timed or "forward" in step.phase_wall_ns):
            continue  # a fetch that found the epoch at its end
        new = _CapturedRank(path, own, folder, process.device_name, process.device_order, notes=list(notes))
        rank = ranks.setdefault((folder, own), new)
        rank.gpu, rank.cut = bool(trace.activities or process.launches_kernels), process.cut_ranges
        rank.steps.append(step)
        if process.has_operators:
            rank.with_operators.add(step.step)
    return list(ranks.values())


def _notes_on_limits(process: CapturedProcess) -> Iterator[Note]:
    activities = process.trace.activities
    if process.cut_ranges:
        fate = "their step is left out" if process.trace.marked else "they count up to its end"
        yield Note("open-ranges", f"Some ranges were still open when the capture stopped; {fate}.")
    if any(activity.name == WHOLE_GRAPH for activity in activities):
        yield Note(
            "whole-graphs",
            "CUDA graphs were traced as a whole: each replay counts as one kernel, gaps included. "
            "Record with --cuda-graph-trace=node to see their kernels.",
        )


def _find_profile(rank: _CapturedRank) -> Path | None:
    """Find a rank's saved file: beside or below the report, if both were copied, or where the run saved it."""
    if rank.folder is None:
        return None
    run, beside = rank.folder.name, rank.source.resolve().parent
    places = [beside / run, beside, rank.folder]
    nearby = (found / run for depth in range(1, 5) for found in beside.glob("*/" * depth))
    for folder in chain(places, nearby):
        if not (os.path.isdir(folder) and os.access(folder, os.R_OK)):
            continue
        headers, _ = saved_profile.read_headers(saved_profile.rank_files(folder))
        for file, header in headers.items():
            if (header.run, header.rank) == (run, rank.number):
                return file
    return None


def _joined_with_profile(records: Iterable[Record], rank: _CapturedRank, keep_others: bool) -> Iterator[Record]:
    """A profile's records with the report's times. `keep_others` keeps the steps that the report lacks, untimed."""
    captured = {step.step: step for step in rank.steps}
    for record in records:
        if isinstance(record, Header) and rank.gpu and not record.gpu:
            yield structs.replace(record, gpu=True, device=rank.device)
        elif isinstance(record, Step) and (times := captured.get(record.step)) is not None:
            yield joined(record, counts=times if record.step in rank.with_operators else record, times=times)
        elif isinstance(record, Step):
            if keep_others:
                yield record
        elif not (isinstance(record, Note) and record.id == nvtx_names.AWAITS_REPORT):
            yield record
    yield from rank.notes


def _without_profile(rank: _CapturedRank, world_size: int) -> Iterator[Record]:
    """The records of a rank that has no saved profile."""
    name = _SUFFIX.sub("", rank.source.name) or rank.source.name
    yield Header(
        FORMAT_VERSION,
        name,
        "nsight",
        stage=stage_of(rank.steps) if rank.with_operators else "fit",
        rank=rank.number or 0,
        world_size=max(world_size, rank.world_size),
        device=rank.device,
        gpu=rank.gpu,
    )
    yield Model({name: Layer("Module") for step in rank.steps for name in step.layer_calls}, measured=False)
    yield from rank.steps
    yield from rank.notes
    if rank.folder is not None:
        yield Progress(partial=rank.cut)
        yield Note(
            "profile-missing",
            f"The FLOP counts of this run were saved in {rank.folder}, which is not here. "
            "Copy that folder beside the report to join them.",
        )
    if len(rank.steps) == 1 and (updates := rank.steps[0].updates) > 1:
        message = f"The report's one step holds {updates} optimizer updates, so per-step figures cover them all."
        yield Note("several-updates", message)
