"""Calls that make the host wait for the GPU, and copies that hold up the step."""

from collections.abc import Iterator
from typing import NamedTuple

from lightning_gpuprof.analysis.findings.evidence import NOISE_S, also_at, busy_s, each_step
from lightning_gpuprof.analysis.findings.idle_time import IdleTime, anywhere, caused_by, host_s, waited_s
from lightning_gpuprof.analysis.findings.sync_remedies import TRAINER_COPIES, remedy_for
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.tables import sees_gaps
from lightning_gpuprof.schema.diagnosis import Idle, StallSite
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import percent, seconds

_SYNC_SHARE = 0.05  # of the step, that the fix may save
_COPY_SHARE = 0.1
_BLOCKING_SHARE = 0.1  # of the copies' time, for one line to be named
_IN_WORDS = {1.0: "once", 2.0: "twice"}
_SYNCS = caused_by("sync")


def host_syncs(summary: Summary, run: RankRun, idle: IdleTime) -> Iterator[Finding]:
    """With one of them left the host still waits, so those that a user can remove get their share of the saving."""
    lines = _by_line(summary, run, idle)
    if not lines:
        return
    waiting_s = waits_s(summary, run, idle)
    lost_s = min(waiting_s, idle.total_s if idle.is_of_the_job else idle.recurring(_SYNCS))
    least_s = max(NOISE_S, _SYNC_SHARE * idle.step_s)
    whole_s = sum(line.weight_s for line in lines)
    mendable = [line for line in lines if line.advice]
    share = sum(line.weight_s for line in mendable) / whole_s
    if lost_s * (1 - share) >= least_s:
        yield _in_a_library([line for line in lines if not line.advice], lost_s * (1 - share))
    if lost_s * share < least_s:
        mendable = [line for line in mendable if _is_inside_the_model(line.site, run)]
        share = sum(line.weight_s for line in mendable) / whole_s
    if not mendable:
        return
    worst, saves_s = mendable[0], lost_s * share
    if saves_s >= least_s:
        cost = f"for about {seconds(waiting_s * share)}, and the GPU then runs out of work for {seconds(saves_s)}"
    else:
        cost = "which costs little now, but keeps it from running ahead"
    cause = f"The cause is {worst.call}" if len(mendable) == 1 else f"The worst is {worst.call}, {_how_often([worst])}"
    settings = (line.advice for line in mendable if line is worst or line.site.library)
    message = (
        f"The host waits for the GPU {_how_often(mendable)} a step, {cost}. {cause}. "
        f"{' '.join(dict.fromkeys(filter(None, settings)))}"
        f"{also_at([line.site.source for line in mendable if line is worst or not line.site.library])}"
    )
    yield Finding("host-sync", message, layer=worst.site.layer, source=worst.site.source, saves_s=saves_s)


def waits_s(summary: Summary, run: RankRun, idle: IdleTime) -> float:
    """How long the host waits for the GPU in a usual step.

    A recorded step starts on an idle GPU. In the job, the first synchronisation also waits for what the last step left
    queued. And the GPU works on while we read a recorded step's graph, which shortens the later waits.
    """
    recorded_s = idle.recurring(_SYNCS, waited_s)
    if not idle.is_of_the_job or not (recorded_s or idle.between_steps(_SYNCS, _count)):
        return recorded_s
    elsewhere_s = (summary.data_wait_s or 0) + idle.between_steps(anywhere, host_s)
    # A step's last work is still queued while the host fetches, unless it has to wait for that work first.
    covered_s = 0 if idle.between_steps(_SYNCS, _count) else elsewhere_s
    left_queued_s = max(0.0, _queued_at_the_end_s(summary, run) - covered_s)
    ours_s = (each_step(summary, run.tally.sum.phase_wall_ns.get("overhead", 0)) or 0) / 1e9
    extra_s = min(left_queued_s + ours_s, max(0.0, (busy_s(summary) or 0) - recorded_s))
    return max(0.0, min(recorded_s + extra_s, idle.step_s - elsewhere_s))


def _queued_at_the_end_s(summary: Summary, run: RankRun) -> float:
    host_step_s = (each_step(summary, run.tally.sum.wall_ns or 0) or 0) / 1e9
    return max(0.0, (summary.profiled_step_time_s or 0) - host_step_s)


class _SyncLine(NamedTuple):
    """The synchronisations that one line makes in a step."""

    site: StallSite  # the costliest
    times: float
    weight_s: float
    call: str
    advice: str | None


def _by_line(summary: Summary, run: RankRun, idle: IdleTime) -> list[_SyncLine]:
    """Those that recur, the costliest first."""
    groups: dict[tuple[object, ...], list[Idle]] = {}
    for sync in (*idle.stalls, *idle.between):
        if _SYNCS(sync.site):
            groups.setdefault((sync.site.line, sync.site.operator, sync.site.copy), []).append(sync)
    lines = []
    for syncs in groups.values():
        site, is_of_the_line = max(syncs, key=_weight).site, {sync.site for sync in syncs}.__contains__
        after_the_step = idle.between_steps(is_of_the_line, _count)
        count = idle.recurring(is_of_the_line, _count) + after_the_step
        weight_s = idle.recurring(is_of_the_line, _weight) + min(1, after_the_step) * _queued_at_the_end_s(summary, run)
        if count and weight_s:
            lines.append(_SyncLine(site, count, weight_s, *remedy_for(site, run)))
    return sorted(lines, key=lambda line: -line.weight_s)


def _count(sync: Idle) -> float:
    return sync.count


def _weight(sync: Idle) -> float:
    return (sync.idle_ns + sync.waited_ns) / 1e9


def _is_inside_the_model(site: StallSite, run: RankRun) -> bool:
    """The user's own call in the middle of a pass is worth mending even where it costs little."""
    is_in_a_pass = site.phase in PASSES and ("backward" in run.tally.sum.layers or site.layer is not None)
    moves_the_batch = site.layer is None and site.operator == "aten::to"
    return run.model.measured and is_in_a_pass and bool(site.source) and not site.library and not moves_the_batch


def _how_often(lines: list[_SyncLine]) -> str:
    count = round(sum(line.times for line in lines), 1)
    return _IN_WORDS.get(count, f"{count:,g} times")


def _in_a_library(lines: list[_SyncLine], lost_s: float) -> Finding:
    message = (
        f"A library makes the host wait for the GPU {_how_often(lines)} a step, which costs about {seconds(lost_s)}. "
        f"The worst is {lines[0].call}. We know of no setting that avoids it."
    )
    return Finding("library-stall", message, level="note")


def copy_bound(summary: Summary, run: RankRun, idle: IdleTime) -> Iterator[Finding]:
    copies = [row for row in summary.copies if row.direction in ("to_device", "to_host")]
    if not copies or not idle.step_s or not sees_gaps(run):
        return
    exposed_s = each_step(summary, sum(row.time_s - row.overlapped_s for row in copies)) or 0
    lost_s = exposed_s + min(idle.total_s, idle.recurring(caused_by("copy")))
    if lost_s < max(NOISE_S, _COPY_SHARE * idle.step_s):
        return
    largest = max(copies, key=lambda row: row.time_s - row.overlapped_s)
    blocking = [sync for sync in idle.stalls if sync.copied_ns / 1e9 >= _BLOCKING_SHARE * largest.time_s]
    site = max(blocking, key=lambda sync: sync.copied_ns).site if blocking else None
    fewer_bytes = "Send compact dtypes such as uint8, keep constants on the GPU, or prefetch on a second stream."
    if largest.direction == "to_host":
        direction, advice = "to the host", "Keep results on the GPU, or copy them less often."
    elif largest.pageable == 0:
        direction, advice = "to the GPU", fewer_bytes
    else:
        direction = "to the GPU, from pageable memory" if largest.pageable else "to the GPU"
        by_the_trainer = run.header.trainer == "transformers" and site is not None and site.library
        pinning = TRAINER_COPIES if by_the_trainer else "Use pin_memory=True and non_blocking=True."
        advice = f"{pinning} {fewer_bytes}"
    message = (
        f"Copy-bound: copies that no kernel hides hold up {seconds(lost_s)}, "
        f"{percent(min(1.0, lost_s / idle.step_s))} of {idle.the_step()}. Most go {direction}. {advice}"
    )
    if site is None:
        yield Finding("copy-bound", message, saves_s=lost_s)
        return
    saves_s = exposed_s + min(idle.total_s, lost_s - exposed_s + waits_s(summary, run, idle))
    if seconds(saves_s) != seconds(lost_s):
        message += f" The GPU idles for {seconds(saves_s - lost_s)} more, as the host waits for each copy."
    yield Finding("copy-bound", message, layer=site.layer, source=site.source, saves_s=saves_s)
