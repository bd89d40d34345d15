"""The figures of a comparison as a reader sees them, in a terminal and on a page."""

from typing import NamedTuple

from lightning_gpuprof.analysis.side_by_side.mismatches import LIKE_PADDING_WITHIN
from lightning_gpuprof.analysis.side_by_side.ratios import OF_ALL_RANKS, ComparedRun
from lightning_gpuprof.reports.run import prediction
from lightning_gpuprof.reports.run.whole_run import loss_value
from lightning_gpuprof.schema.layer_sizes import LAYER_SIZES
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.units import UNKNOWN, percent, scaled, seconds, times

_NOTABLE_CHANGE = 0.02
_FITS = "fits"  # no figure, and so it has no ratio
_FIRST_LOSS, _LAST_LOSS = "first_loss", "last_loss"  # nor have these
_OF_ACCUMULATION = ("steps_per_update", "update_time_s")
_SHARES = ("mfu", "padding_share", "idle_share")
_WITH_PADDING = ("tokens_per_s", "job_tokens_per_s", "mfu", "forward_flops_per_s", "backward_flops_per_s")
_SPLIT_GRADIENTS = ("input_grad_flops", "weight_grad_flops")
_LEADING = ("peak_bytes", "step_time_s", "tokens_per_s")  # among estimates


class Figure(NamedTuple):
    """A row of the table of runs."""

    key: str
    label: str
    group: str
    always: bool = False  # shown even where it is 0 in every run


_FIGURES = (
    Figure("trainable_params", "Trainable params", "Parameters", always=True),
    Figure("forward_flops", "Forward FLOPs", "FLOPs", always=True),
    Figure("backward_flops", "Backward FLOPs", "FLOPs", always=True),
    Figure("input_grad_flops", "  input gradients", "FLOPs"),
    Figure("weight_grad_flops", "  weight gradients", "FLOPs"),
    Figure("unsplit_grad_flops", "  not told apart", "FLOPs"),
    Figure("recompute_flops", "Recompute FLOPs", "FLOPs"),
    Figure("total_flops", "Total FLOPs", "FLOPs"),
    Figure("forward_time_s", "Forward time", "Time"),
    Figure("backward_time_s", "Backward time", "Time"),
    Figure("recompute_time_s", "Recompute time", "Time"),
    Figure("optimizer_time_s", "Optimizer time", "Time"),
    Figure("communication_time_s", "Communication time", "Time"),
    Figure("idle_time_s", "GPU idle time", "Time"),
    Figure("profiled_step_time_s", "Profiled step time", "Time"),
    Figure("step_time_s", "Step time", "Time"),
    Figure("idle_share", "  GPU idle share", "Time"),
    Figure("steps_per_update", "Steps per update", "Time"),
    Figure("update_time_s", "Update time", "Time"),
    Figure("forward_flops_per_s", "Forward FLOP/s", "Throughput"),
    Figure("backward_flops_per_s", "Backward FLOP/s", "Throughput"),
    Figure("samples_per_s", "Samples/s", "Throughput"),
    Figure("tokens_per_s", "Tokens/s", "Throughput"),
    Figure("unpadded_tokens_per_s", "  without padding", "Throughput"),
    Figure("padding_share", "Padding", "Throughput"),
    Figure("job_samples_per_s", "Samples/s, all ranks", "Throughput"),
    Figure("job_tokens_per_s", "Tokens/s, all ranks", "Throughput"),
    Figure("mfu", "MFU", "Throughput"),
    *(Figure(size.key, size.label, "Memory", always=not size.of_module) for size in LAYER_SIZES if size.unit == "B"),
    Figure("peak_bytes", "Peak memory", "Memory"),
    Figure("reserved_bytes", "Reserved memory", "Memory"),
    Figure("run_peak_bytes", "Peak of the whole run", "Memory"),
)
_LOSSES = (Figure(_FIRST_LOSS, "Loss, first tenth", "Loss"), Figure(_LAST_LOSS, "Loss, last tenth", "Loss"))


def shown_figures(runs: list[ComparedRun]) -> list[Figure]:
    def matters(figure: Figure) -> bool:
        if figure.key in _OF_ACCUMULATION:
            return any((run.per_step["steps_per_update"] or 1) > 1 for run in runs)
        if figure.key in OF_ALL_RANKS:
            own_key = OF_ALL_RANKS[figure.key]
            return any(run.per_step[figure.key] not in (None, run.per_step[own_key]) for run in runs)
        values = [run.per_step.get(figure.key) for run in runs]
        return any(values) or (figure.always and 0 in values)

    shown = list(filter(matters, _FIGURES))
    if any(measures_of(run.timer).ran for run in runs):
        return [*_LOSSES, *shown] if any(run.loss for run in runs) else shown
    by_key = {figure.key: figure for figure in shown}
    leading = [by_key[key]._replace(group="Answer") for key in _LEADING if key in by_key]
    if any(run.fits is not None for run in runs):
        leading.insert(0, Figure(_FITS, "Fits", "Answer"))
    return leading + [figure for figure in shown if figure.key not in (*_LEADING, "profiled_step_time_s")]


def amount(key: str, value: float | None) -> str:
    """A value in the unit that its key names."""
    if value == 0:
        return "0"
    if key in _SHARES:
        return percent(value)
    if key.endswith("time_s"):
        return seconds(value)
    return scaled(value, "B" if key.endswith("bytes") else "")


def change(key: str, value: float | None) -> str:
    """A difference, with its sign."""
    return f"+{amount(key, value)}" if value is not None and value > 0 else amount(key, value)


def value_of(run: ComparedRun, key: str) -> str:
    if key == _FITS:
        return {True: "yes", False: "no", None: UNKNOWN}[run.fits]
    if key in (_FIRST_LOSS, _LAST_LOSS):
        return UNKNOWN if run.loss is None else loss_value(run.loss.first if key == _FIRST_LOSS else run.loss.last)
    value = amount(key, run.per_step[key])
    return f"{value}+" if key in run.lower_bounds else value


def ratio_of(run: ComparedRun, key: str) -> str:
    """Empty where there is nothing to add to the value."""
    ratio = run.ratio.get(key)
    if not ratio:
        return ""
    return f"~{times(ratio)}" if key in run.within_spread else times(ratio)


def verdict_of(run: ComparedRun, baseline: ComparedRun, key: str) -> str:
    """Whether a ratio is worth a colour: "better", "worse" or neither."""
    ratio = run.ratio.get(key)
    if not ratio or abs(ratio - 1) < _NOTABLE_CHANGE or key in run.within_spread:
        return ""
    is_partial = key in _SPLIT_GRADIENTS and any(one.per_step["unsplit_grad_flops"] for one in (run, baseline))
    paddings = [one.per_step["padding_share"] or 0 for one in (run, baseline)]
    is_padded_otherwise = key in _WITH_PADDING and max(paddings) - min(paddings) > LIKE_PADDING_WITHIN
    if is_partial or is_padded_otherwise or run.diverged or key == "steps_per_update":
        return ""
    more_is_better = key.endswith("_per_s") or key == "mfu"
    if (more_is_better or key.endswith("time_s")) and run.timer != baseline.timer:
        return ""
    improved = ratio > 1 if more_is_better else ratio < 1
    return "better" if improved else "worse"


def legend(runs: list[ComparedRun]) -> str:
    """Explains only the marks that appear."""
    keys = [figure.key for figure in shown_figures(runs)]
    predicted = [run.name for run in runs if measures_of(run.timer).predicts]
    whose = "" if len(predicted) == len(runs) else f" of {', '.join(predicted)}"
    marks = {
        f"Times, rates and peaks{whose} are predicted. {prediction.errors()}": bool(predicted),
        "~ within the spread of the two runs' steps, so it may be noise.": any(run.within_spread for run in runs),
        "+ a lower bound: some work has no FLOP formula.": any(run.lower_bounds for run in runs),
        "Idle time is that of the profiled step.": {"idle_time_s", "step_time_s", "profiled_step_time_s"} <= set(keys),
        "The whole run's peak leaves out CUDA graphs' pools.": any(
            0 < (run.per_step["run_peak_bytes"] or 0) < (1 - _NOTABLE_CHANGE) * (run.per_step["peak_bytes"] or 0)
            for run in runs
        ),
        f"{UNKNOWN} unknown.": any(value_of(run, key) == UNKNOWN for run in runs for key in keys),
        "A run of one step has no spread, so its times may be noise.": any(
            len(run.steps) == 1 and run.per_step["forward_time_s"] and measures_of(run.timer).ran for run in runs
        ),
    }
    return "  ".join(mark for mark, used in marks.items() if used)
