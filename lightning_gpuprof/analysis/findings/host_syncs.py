"""Calls that make the host wait for the GPU, and copies that hold up the step."""

from collections.abc import Iterator

from lightning_gpuprof.analysis.findings.evidence import NOISE_S, also_at, each_step, idle_caused_s, idle_s, step_s
from lightning_gpuprof.analysis.totals.idle import sees_gaps
from lightning_gpuprof.analysis.totals.rank_run import Run
from lightning_gpuprof.schema.diagnosis import Idle
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import percent, seconds

_SYNC_SHARE = 0.05  # of the step, that the fix may save
_WAIT_SHARE = 0.1  # of the step, that the host waits in the middle of a pass
_COPY_SHARE = 0.1
_BLOCKING_SHARE = 0.1  # of the copies' time, for one line to be named
_IN_WORDS = {1.0: "once", 2.0: "twice"}
_MOVES_THE_BATCH = "aten::to"

_READ = "Keep the value on the GPU (log or sum the detached tensor), and read it only now and then."
_SELECT = "The result's size depends on the data: keep the shape, with torch.where or by multiplying with the mask."
_COPY = "Keep the tensor on the GPU, or copy it between pinned memory and the GPU with non_blocking=True."
# By the outermost operator: what the user wrote, and what to do.
_CALLS = {
    "aten::item": ("reading a value (.item(), float(), printing)", _READ),
    "aten::is_nonzero": ("a branch on a tensor", "Choose with torch.where, or make the check only now and then."),
    "aten::nonzero": ("nonzero()", _SELECT),
    "aten::masked_select": ("masked_select()", _SELECT),
    "aten::index": ("indexing with a mask", _SELECT),
    "aten::index_put_": ("assigning through a mask or an index", "Use torch.where or masked_fill."),
    "aten::to": ("a blocking copy (.cpu(), .to(), .tolist(), torch.tensor())", _COPY),
    "aten::copy_": ("a blocking copy_()", _COPY),
    "": ("a synchronize() call", "Remove it; to time the GPU, use CUDA events."),
}
_IN_LIGHTNING = {
    "aten::item": "The progress bar and the loggers read logged values: raise refresh_rate and log_every_n_steps.",
    "aten::to": "Give self.log tensors that are on the GPU, not numbers, and give the DataLoader pin_memory=True.",
}
_OTHER_ADVICE = "Use an operator whose result does not have to reach the host."


def host_syncs(summary: Summary, run: Run) -> Iterator[Finding]:
    syncs, step = _syncs(run), step_s(summary)
    if not step or not any(sync.count for sync in syncs):
        return
    saves = _saves_s(summary, run, syncs)
    if saves < max(NOISE_S, _SYNC_SHARE * step):
        syncs = _inside_the_model(summary, run, syncs, step)
        if not syncs:
            return
    lines = _by_line(syncs)
    site = max(lines[0], key=_weight).site
    what, advice = _CALLS.get(site.operator, (site.operator, _OTHER_ADVICE))
    if site.library:
        what += f" inside {site.library}"
    if site.library in ("lightning", "pytorch_lightning"):
        advice = _IN_LIGHTNING.get(site.operator, advice)
    cause = f"The cause is {what}" if len(lines) == 1 else f"The worst is {what}, {_how_often(summary, lines[0])}"
    waited = seconds(sum(sync.waited_ns for sync in syncs) / 1e9 / len(summary.steps))
    message = (
        f"The host waits for the GPU {_how_often(summary, syncs)} a step, for {waited}, so the GPU runs out of work. "
        f"{cause}. {advice}{also_at([line[0].site.source for line in lines])}"
    )
    yield Finding("host-sync", message, layer=site.layer, source=site.source, saves_s=saves)


def _syncs(run: Run) -> list[Idle]:
    return [stall for stall in run.tally.sum.stalls if stall.site.cause == "sync"] if sees_gaps(run) else []


def _saves_s(summary: Summary, run: Run, syncs: list[Idle]) -> float:
    """A recorded step of ours starts on an idle GPU, so it lacks the gap that follows the last step's synchronisation.

    The unprofiled steps have it. There, the host can make up for as much idle time as it spends waiting.
    """
    caused, waited = (each_step(summary, sum(ns) / 1e9) or 0 for ns in zip(*map(_times_ns, syncs), strict=True))
    if summary.step_time_s is None:
        return caused
    working = (each_step(summary, (run.tally.sum.wall_ns or 0) / 1e9) or 0) - waited  # the profiled host is slower
    return min(idle_s(summary) or 0, max(waited + caused, summary.step_time_s - working))


def _times_ns(sync: Idle) -> tuple[int, int]:
    return sync.idle_ns, sync.waited_ns


def _weight(sync: Idle) -> int:
    return sum(_times_ns(sync))


def _inside_the_model(summary: Summary, run: Run, syncs: list[Idle], step: float) -> list[Idle]:
    """Those that are worth mending even where they cost little: they keep the host from running ahead in a pass."""
    trains = "backward" in run.tally.sum.layers
    inside = [sync for sync in syncs if sync.site.phase in PASSES and (trains or sync.site.layer is not None)]
    if not run.model.measured:
        return []
    if sum(sync.waited_ns for sync in inside) / 1e9 / len(summary.steps) >= _WAIT_SHARE * step:
        return inside
    own = [sync for sync in inside if sync.site.source and not sync.site.library]
    return [sync for sync in own if sync.site.layer is not None or sync.site.operator != _MOVES_THE_BATCH]


def _by_line(syncs: list[Idle]) -> list[list[Idle]]:
    """One line may run in many layers. The costliest comes first."""
    lines: dict[tuple[str | None, str], list[Idle]] = {}
    for sync in syncs:
        lines.setdefault((sync.site.source, sync.site.operator), []).append(sync)
    return sorted(lines.values(), key=lambda line: -sum(map(_weight, line)))


def _how_often(summary: Summary, syncs: list[Idle]) -> str:
    count = sum(sync.count for sync in syncs) / len(summary.steps)
    return _IN_WORDS.get(count, f"{round(count, 1):,g} times")


def copy_bound(summary: Summary, run: Run) -> Iterator[Finding]:
    copies, step = [row for row in summary.copies if row.direction in ("to_device", "to_host")], step_s(summary)
    if not copies or not step or not sees_gaps(run):
        return
    exposed = each_step(summary, sum(row.time_s - row.overlapped_s for row in copies)) or 0
    lost = exposed + idle_caused_s(summary, run, lambda site: site.cause == "copy")
    if lost < max(NOISE_S, _COPY_SHARE * step):
        return
    largest = max(copies, key=lambda row: row.time_s - row.overlapped_s)
    if largest.direction == "to_host":
        direction, advice = "to the host", "Keep results on the GPU, or copy them less often."
    elif largest.pageable != 0:
        direction = "to the GPU, from pageable memory" if largest.pageable else "to the GPU"
        advice = "Use pin_memory=True and non_blocking=True, and send compact dtypes such as uint8."
    else:
        direction = "to the GPU"
        advice = "Send compact dtypes such as uint8, keep constants on the GPU, or prefetch on a second stream."
    message = (
        f"Copy-bound: copies that no kernel hides hold up {seconds(lost)}, {percent(min(1.0, lost / step))} of a step. "
        f"Most go {direction}. {advice}"
    )
    blocking = [sync for sync in _syncs(run) if sync.copied_ns / 1e9 >= _BLOCKING_SHARE * largest.time_s]
    if not blocking:
        yield Finding("copy-bound", message, saves_s=lost)
        return
    site = max(blocking, key=lambda sync: sync.copied_ns).site
    saves = lost + _saves_s(summary, run, blocking)  # its synchronisation goes with it
    yield Finding("copy-bound", message, layer=site.layer, source=site.source, saves_s=saves)
