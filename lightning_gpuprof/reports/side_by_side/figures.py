"""The figures of a comparison as a reader sees them, in a terminal and on a page."""

from typing import NamedTuple

from lightning_gpuprof.analysis.side_by_side.ratios import ComparedRun
from lightning_gpuprof.reports.run import prediction
from lightning_gpuprof.schema.layer_sizes import LAYER_SIZES
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.units import UNKNOWN, percent, scaled, seconds, times

_NOTABLE_CHANGE = 0.02
_FITS = "fits"  # no figure, and so it has no ratio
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
    Figure("forward_flops_per_s", "Forward FLOP/s", "Throughput"),
    Figure("backward_flops_per_s", "Backward FLOP/s", "Throughput"),
    Figure("samples_per_s", "Samples/s", "Throughput"),
    Figure("tokens_per_s", "Tokens/s", "Throughput"),
    Figure("mfu", "MFU", "Throughput"),
    *(Figure(size.key, size.label, "Memory", always=not size.of_module) for size in LAYER_SIZES if size.unit == "B"),
    Figure("peak_bytes", "Peak memory", "Memory"),
    Figure("reserved_bytes", "Reserved memory", "Memory"),
)


def shown_figures(runs: list[ComparedRun]) -> list[Figure]:
    def matters(figure: Figure) -> bool:
        values = [run.per_step.get(figure.key) for run in runs]
        return any(values) or (figure.always and 0 in values)

    shown = list(filter(matters, _FIGURES))
    if any(measures_of(run.timer).ran for run in runs):
        return shown
    by_key = {figure.key: figure for figure in shown}
    leading = [by_key[key]._replace(group="Answer") for key in _LEADING if key in by_key]
    if any(run.fits is not None for run in runs):
        leading.insert(0, Figure(_FITS, "Fits", "Answer"))
    return leading + [figure for figure in shown if figure.key not in (*_LEADING, "profiled_step_time_s")]


def amount(key: str, value: float | None) -> str:
    """A value in the unit that its key names."""
    if value == 0:
        return "0"
    if key == "mfu":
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
    if is_partial:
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
        f"{UNKNOWN} unknown.": any(value_of(run, key) == UNKNOWN for run in runs for key in keys),
        "A run of one step has no spread, so its times may be noise.": any(
            len(run.steps) == 1 and run.per_step["forward_time_s"] and measures_of(run.timer).ran for run in runs
        ),
    }
    return "  ".join(mark for mark, used in marks.items() if used)
