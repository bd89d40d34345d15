"""Rules for calls that make the host wait for the GPU, and for copies that hold up the step, with their remedies."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from lightning_gpuprof.analysis.findings.evidence import NOISE_S, also_at, busy_s, per_recorded_step
from lightning_gpuprof.analysis.findings.idle_time import IdleTime, anywhere, caused_by, host_s, waited_s
from lightning_gpuprof.analysis.findings.optimizer import can_be_fused
from lightning_gpuprof.analysis.flops.known_gpus import peaks_of
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.diagnosis import BETWEEN_STEPS, Idle, StallSite
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import percent, seconds

_SYNC_SHARE = 0.05  # of the step, that the fix may save
_COPY_SHARE = 0.1  # of the step, that copies hold up
_BLOCKING_SHARE = 0.1  # of the copies' time, for one line to be named
_IN_WORDS = {1.0: "once", 2.0: "twice"}

_TRAINER_COPIES = 'Give TrainingArguments dataloader_pin_memory=True and accelerator_config={"non_blocking": True}.'
_READ = "Keep the value on the GPU (log or sum the detached tensor), and read it only now and then."
_SELECT = "The result's size depends on the data: keep the shape, with torch.where or by multiplying with the mask."
_COPIES = ("aten::to", "aten::copy_", "aten::_to_copy")
_OTHER_ADVICE = "Use an operator whose result does not have to reach the host."

_LIGHTNING = r"(pytorch_)?lightning"  # the start of a function's name, in either of its packages


def host_syncs(summary: Summary, run: RankRun, idle: IdleTime) -> Iterator[Finding]:
    """``host-sync``: calls such as ``.item()`` block the host, and the GPU then runs out of work.

    Removing them all saves the time that the host waits, as far as the GPU idles. While one is left, the host still
    waits, so that saving is shared out among the lines. The finding has the share of those that the user can remove,
    and the others get the note ``library-stall``.
    """
    lines = _by_line(summary, run, idle)
    if not lines:
        return
    waiting_s = waits_s(summary, run, idle)
    lost_s = min(waiting_s, idle.total_s if idle.has_steady_steps else idle.recurring(_is_sync))
    least_s = max(NOISE_S, _SYNC_SHARE * idle.step_s)
    whole_s = sum(line.weight_s for line in lines)
    fixable = [line for line in lines if line.advice]
    share = sum(line.weight_s for line in fixable) / whole_s
    if lost_s * (1 - share) >= least_s:
        yield _in_a_library([line for line in lines if not line.advice], lost_s * (1 - share))
    if lost_s * share < least_s:  # they cost little, so only those in the middle of a pass are worth naming
        fixable = [line for line in fixable if _is_inside_the_model(line.site, run)]
        share = sum(line.weight_s for line in fixable) / whole_s
    if not fixable:
        return
    worst, saves_s = fixable[0], lost_s * share
    if saves_s >= least_s:
        cost = f"for about {seconds(waiting_s * share)}, and the GPU then runs out of work for {seconds(saves_s)}"
    else:
        cost = "which costs little now, but keeps it from running ahead"
    cause = f"The cause is {worst.call}" if len(fixable) == 1 else f"The worst is {worst.call}, {_how_often([worst])}"
    settings = (line.advice for line in fixable if line is worst or line.site.library)
    message = (
        f"The host waits for the GPU {_how_often(fixable)} a step, {cost}. {cause}. "
        f"{' '.join(dict.fromkeys(filter(None, settings)))}"
        f"{also_at([line.site.source for line in fixable if line is worst or not line.site.library])}"
    )
    yield Finding("host-sync", message, layer=worst.site.layer, source=worst.site.source, saves_s=saves_s)


def waits_s(summary: Summary, run: RankRun, idle: IdleTime) -> float:
    """How long the host waits for the GPU in a usual step.

    A recorded step starts on an idle GPU. In the job, the first synchronisation also waits for what the last step left
    queued. And the GPU works on while we read a recorded step's graph, which shortens the later waits.
    """
    recorded_s = idle.recurring(_is_sync, waited_s)
    if not idle.has_steady_steps or not (recorded_s or idle.between_steps(_is_sync, _count)):
        return recorded_s
    elsewhere_s = (summary.data_wait_s or 0) + idle.between_steps(anywhere, host_s)
    # A step's last work is still queued while the host fetches, unless it has to wait for that work first.
    covered_s = 0 if idle.between_steps(_is_sync, _count) else elsewhere_s
    left_queued_s = max(0.0, _queued_at_the_end_s(summary, run) - covered_s)
    ours_s = (per_recorded_step(summary, run.summed.phase_wall_ns.get("overhead", 0)) or 0) / 1e9
    extra_s = min(left_queued_s + ours_s, max(0.0, (busy_s(summary) or 0) - recorded_s))
    return max(0.0, min(recorded_s + extra_s, idle.step_s - elsewhere_s))


def _queued_at_the_end_s(summary: Summary, run: RankRun) -> float:
    """How long the GPU still works after the host has finished a recorded step."""
    host_step_s = (per_recorded_step(summary, run.summed.wall_ns or 0) or 0) / 1e9
    return max(0.0, (summary.profiled_step_time_s or 0) - host_step_s)


class _SyncLine(NamedTuple):
    """The synchronisations that one line makes in a step."""

    site: StallSite  # the costliest
    times: float  # in a step
    weight_s: float  # the host's wait and the GPU's idle time, by which the lines share the saving
    call: str
    advice: str | None


def _by_line(summary: Summary, run: RankRun, idle: IdleTime) -> list[_SyncLine]:
    """The synchronisations that recur, grouped by source line, the costliest first."""
    groups: dict[tuple[object, ...], list[Idle]] = {}
    for sync in (*idle.stalls, *idle.between):
        if _is_sync(sync.site):
            groups.setdefault((sync.site.line, sync.site.operator, sync.site.copy), []).append(sync)
    lines = []
    for syncs in groups.values():
        site = max(syncs, key=_weight_s).site
        is_of_the_line = {sync.site for sync in syncs}.__contains__
        after_the_step = idle.between_steps(is_of_the_line, _count)
        count = idle.recurring(is_of_the_line, _count) + after_the_step
        weight_s = idle.recurring(is_of_the_line, _weight_s) + min(1, after_the_step) * _queued_at_the_end_s(
            summary, run
        )
        if count and weight_s:
            lines.append(_SyncLine(site, count, weight_s, *_remedy_for(site, run)))
    return sorted(lines, key=lambda line: -line.weight_s)


def _is_sync(site: StallSite) -> bool:
    return site.cause == "sync"


def _count(sync: Idle) -> float:
    return sync.count


def _weight_s(sync: Idle) -> float:
    return (sync.idle_ns + sync.waited_ns) / 1e9


def _is_inside_the_model(site: StallSite, run: RankRun) -> bool:
    """Whether it is the user's own call in the middle of a pass, which is worth fixing even if it costs little."""
    is_in_a_pass = site.phase in PASSES and ("backward" in run.summed.layers or site.layer is not None)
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
    """``copy-bound``: copies between the host and the GPU, which no kernel hides, take much of a step.

    The saving is their time, and for a blocking copy also what its synchronisation costs.
    """
    copies = [row for row in summary.copies if row.direction in ("to_device", "to_host")]
    if not copies or not idle.step_s or not run.sees_gaps:
        return
    exposed_s = per_recorded_step(summary, sum(row.time_s - row.overlapped_s for row in copies)) or 0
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
        f"{percent(min(1.0, lost_s / idle.step_s))} of {idle.describe_step()}. Most go {direction}. {advice}"
    )
    if site is None:
        yield Finding("copy-bound", message, saves_s=lost_s)
        return
    saves_s = exposed_s + min(idle.total_s, lost_s - exposed_s + waits_s(summary, run, idle))
    if seconds(saves_s) != seconds(lost_s):
        message += f" The GPU idles for {seconds(saves_s - lost_s)} more, as the host waits for each copy."
    yield Finding("copy-bound", message, layer=site.layer, source=site.source, saves_s=saves_s)


class _Remedy(NamedTuple):
    """What the user wrote to cause a synchronisation, and what avoids it."""

    call: str
    advice: str | None  # None for a library's call that nothing avoids


# The user's own calls, by their outermost operator or by the direction of a copy.
_OWN_CALLS = {
    "aten::item": _Remedy("reading a value (.item(), float(), printing)", _READ),
    "aten::is_nonzero": _Remedy(
        "a branch on a tensor", "Choose with torch.where, or make the check only now and then."
    ),
    "aten::nonzero": _Remedy("nonzero()", _SELECT),
    "aten::masked_select": _Remedy("masked_select()", _SELECT),
    "aten::index": _Remedy("indexing with a mask, or with an index on the host", _SELECT),
    "aten::index_put_": _Remedy("assigning through a mask or an index", "Use torch.where or masked_fill."),
    "to_host": _Remedy("a copy to the host (.cpu(), .tolist())", _READ),
    "to_device": _Remedy(
        "a blocking copy to the GPU (.to(), .cuda(), torch.tensor())",
        "Make constants once, on the GPU. Copy batches with pin_memory=True and non_blocking=True.",
    ),
    BETWEEN_STEPS: _Remedy("a call between steps (such as .item())", _READ),
    "": _Remedy("a synchronize() call", "Remove it; to time the GPU, use CUDA events."),
}


class _LibrarySetting(NamedTuple):
    """A setting that avoids a synchronisation in a library, whose line the user cannot edit."""

    function: str  # a pattern for the start of the library function's full name
    kinds: tuple[str, ...]  # the keys of `_OWN_CALLS` that it applies to; empty for all
    advice: str


_SETTINGS = (
    _LibrarySetting(
        r"transformers\.trainer\.(_inner_training_loop|_run_epoch)",
        ("aten::is_nonzero",),
        "It is the Trainer's check for NaN: give TrainingArguments logging_nan_inf_filter=False. That changes only "
        "the loss that it logs.",
    ),
    _LibrarySetting(
        r"transformers\.trainer\._maybe_log_save_evaluate", (), "Raise logging_steps in TrainingArguments."
    ),
    _LibrarySetting(r"transformers\.trainer\.\w*input_tokens", (), "Leave include_num_input_tokens_seen off."),
    _LibrarySetting(
        r"transformers\.(trainer\._prepare_input|tokenization)|accelerate\.", ("to_device",), _TRAINER_COPIES
    ),
    _LibrarySetting(r"torchmetrics\.\S*(validation|check)", (), "Give the metric validate_args=False."),
    _LibrarySetting(_LIGHTNING + r"\S*to_tensor", (), "Give self.log a tensor that is on the GPU, not a number."),
    _LibrarySetting(_LIGHTNING + r"\S*batch_to", ("to_device",), "Give the DataLoader pin_memory=True."),
    _LibrarySetting(
        _LIGHTNING + r"\S*to_item",
        (),
        "Lightning reads what is logged with prog_bar=True after every batch, even with no bar, and the rest every "
        "log_every_n_steps: give self.log prog_bar=False, and keep that number high.",
    ),
)


def _remedy_for(site: StallSite, run: RankRun) -> _Remedy:
    kind = site.operator
    if site.phase == BETWEEN_STEPS:
        kind = BETWEEN_STEPS
    elif site.operator in _COPIES:
        kind = "to_host" if site.copy == "to_host" else "to_device"
    own = _OWN_CALLS.get(kind, _Remedy(kind, _OTHER_ADVICE))
    setting = _setting_for(site.function, kind, run)
    if not site.library and setting is None:
        return own
    return _Remedy(f"{own.call.partition(' (')[0]} in {site.function or site.library}", setting)


def _setting_for(function: str, kind: str, run: RankRun) -> str | None:
    if function.startswith("torch.amp.grad_scaler."):
        if can_be_fused(run):
            return "The gradient scaler does not wait with an optimizer that has fused=True."
        has_bfloat16 = "bfloat16" in peaks_of(run.header.device).flops_per_s
        return "Mixed precision in bfloat16 needs no gradient scaler." if has_bfloat16 else None
    fitting = (one for one in _SETTINGS if re.match(one.function, function) and (not one.kinds or kind in one.kinds))
    return next((setting.advice for setting in fitting), None)
