"""Calls that make the host wait for the GPU, and copies that hold up the step."""

import re
from collections.abc import Iterator

from lightning_gpuprof.analysis.findings.evidence import NOISE_S, also_at, busy_s, each_step
from lightning_gpuprof.analysis.findings.idle_time import IdleTime, caused_by, waited_s
from lightning_gpuprof.analysis.totals.idle import sees_gaps
from lightning_gpuprof.analysis.totals.rank_run import Run
from lightning_gpuprof.schema.diagnosis import Idle, StallSite
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import percent, seconds

_SYNC_SHARE = 0.05  # of the step, that the fix may save
_COPY_SHARE = 0.1
_BLOCKING_SHARE = 0.1  # of the copies' time, for one line to be named
_IN_WORDS = {1.0: "once", 2.0: "twice"}
_SYNCS = caused_by("sync")

_READ = "Keep the value on the GPU (log or sum the detached tensor), and read it only now and then."
_SELECT = "The result's size depends on the data: keep the shape, with torch.where or by multiplying with the mask."
_TO_THE_GPU = (
    "a blocking copy to the GPU (.to(), .cuda(), torch.tensor())",
    "Make constants once, on the GPU. Copy batches with pin_memory=True and non_blocking=True.",
)
_TO_THE_HOST = ("a copy to the host (.cpu(), .tolist())", _READ)
_COPIES = ("aten::to", "aten::copy_", "aten::_to_copy")
# By the outermost operator: what the user wrote, and what to do.
_CALLS = {
    "aten::item": ("reading a value (.item(), float(), printing)", _READ),
    "aten::is_nonzero": ("a branch on a tensor", "Choose with torch.where, or make the check only now and then."),
    "aten::nonzero": ("nonzero()", _SELECT),
    "aten::masked_select": ("masked_select()", _SELECT),
    "aten::index": ("indexing with a mask, or with an index on the host", _SELECT),
    "aten::index_put_": ("assigning through a mask or an index", "Use torch.where or masked_fill."),
    "": ("a synchronize() call", "Remove it; to time the GPU, use CUDA events."),
}
_OTHER_ADVICE = "Use an operator whose result does not have to reach the host."
_TRAINER_COPIES = 'Give TrainingArguments dataloader_pin_memory=True and accelerator_config={"non_blocking": True}.'
# A library's line cannot be edited. These settings avoid its call, which is given by its function and its kind.
_SETTINGS = {
    r"transformers\.trainer\.(_inner_training_loop|_run_epoch) aten::is_nonzero": (
        "It is the Trainer's check for NaN: give TrainingArguments logging_nan_inf_filter=False. That changes only "
        "the loss that it logs."
    ),
    r"transformers\.trainer\._maybe_log_save_evaluate ": "Raise logging_steps in TrainingArguments.",
    r"(transformers\.(trainer\._prepare_input|tokenization\S+)|accelerate\.\S+) to_device": _TRAINER_COPIES,
    r"torch\.amp\.grad_scaler\.": "The gradient scaler does not wait with an optimizer that has fused=True.",
    r"torchmetrics\.(functional|utilities)\.\S*(validation|check)": "Give the metric validate_args=False.",
    r"(lightning|pytorch_lightning)\S+ (aten::item|to_host)": (
        "The progress bar and the loggers read logged values: raise refresh_rate and log_every_n_steps."
    ),
    r"(lightning|pytorch_lightning)\S+ to_device": (
        "Give self.log tensors that are on the GPU, not numbers, and give the DataLoader pin_memory=True."
    ),
}


def host_syncs(summary: Summary, run: Run, idle: IdleTime) -> Iterator[Finding]:
    """With one of them left the host still waits, so those that a user can remove get their share of the saving."""
    lines = _by_line([stall for stall in idle.stalls if _SYNCS(stall.site)], idle)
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


def waits_s(summary: Summary, run: Run, idle: IdleTime) -> float:
    """How long the host waits for the GPU in a usual step.

    A recorded step starts on an idle GPU, and its host is slower, so it waits less than the job does. The job waits for
    all of a step that its host does not need, and never for longer than the GPU works.
    """
    recorded_s = idle.recurring(_SYNCS, waited_s)
    if not idle.is_of_the_job or not recorded_s:
        return recorded_s
    summed = run.tally.sum
    elsewhere_ns = sum(summed.phase_wall_ns.get(phase, 0) for phase in ("data", "overhead"))
    waited_ns = sum(stall.waited_ns + stall.copied_ns for stall in idle.stalls)
    working_s = each_step(summary, ((summed.wall_ns or 0) - elsewhere_ns - waited_ns) / 1e9) or 0
    room_s = idle.step_s - (summary.data_wait_s or 0) - idle.between_steps_s(lambda _: True)
    return max(0.0, min(room_s, max(recorded_s, min(room_s - working_s, busy_s(summary) or 0))))


class _Line:
    """The synchronisations of one line, which may run in many layers. `advice` is None if it cannot be changed."""

    def __init__(self, syncs: list[Idle], idle: IdleTime) -> None:
        sites = {sync.site for sync in syncs}
        self.site = site = max(syncs, key=_weight).site
        self.weight_s = idle.recurring(sites.__contains__, _weight)
        self.count = idle.recurring(sites.__contains__, lambda sync: sync.count)
        is_copy = site.operator in _COPIES
        if is_copy:
            self.call, advice = _TO_THE_HOST if site.copy == "to_host" else _TO_THE_GPU
        else:
            self.call, advice = _CALLS.get(site.operator, (site.operator, _OTHER_ADVICE))
        self.advice: str | None = advice
        if site.library:
            self.call = f"{self.call.partition(' (')[0]} in {site.function or site.library}"
            kind = f"{site.function} {site.copy if is_copy else site.operator}"
            self.advice = next((advice for call, advice in _SETTINGS.items() if re.match(call, kind)), None)


def _by_line(syncs: list[Idle], idle: IdleTime) -> list[_Line]:
    """Those that recur, the costliest first."""
    groups: dict[tuple[object, ...], list[Idle]] = {}
    for sync in syncs:
        site = sync.site
        groups.setdefault((site.source, site.library and site.function, site.operator, site.copy), []).append(sync)
    lines = (_Line(group, idle) for group in groups.values())
    return sorted((line for line in lines if line.weight_s and line.count), key=lambda line: -line.weight_s)


def _weight(sync: Idle) -> float:
    return (sync.idle_ns + sync.waited_ns) / 1e9


def _is_inside_the_model(site: StallSite, run: Run) -> bool:
    """The user's own call in the middle of a pass is worth mending even where it costs little."""
    is_in_a_pass = site.phase in PASSES and ("backward" in run.tally.sum.layers or site.layer is not None)
    moves_the_batch = site.layer is None and site.operator == "aten::to"
    return run.model.measured and is_in_a_pass and bool(site.source) and not site.library and not moves_the_batch


def _how_often(lines: list[_Line]) -> str:
    count = round(sum(line.count for line in lines), 1)
    return _IN_WORDS.get(count, f"{count:,g} times")


def _in_a_library(lines: list[_Line], lost_s: float) -> Finding:
    message = (
        f"A library makes the host wait for the GPU {_how_often(lines)} a step, which costs about {seconds(lost_s)}. "
        f"The worst is {lines[0].call}. We know of no setting that avoids it."
    )
    return Finding("library-stall", message, level="note")


def copy_bound(summary: Summary, run: Run, idle: IdleTime) -> Iterator[Finding]:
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
        pinning = _TRAINER_COPIES if by_the_trainer else "Use pin_memory=True and non_blocking=True."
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
