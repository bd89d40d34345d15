"""The figures of a comparison as a reader sees them, in a terminal and on a page."""

from typing import NamedTuple

from lightning_gpuprof.analysis.side_by_side.ratios import ComparedRun
from lightning_gpuprof.units import UNKNOWN, scaled, seconds


class Figure(NamedTuple):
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
    Figure("step_time_s", "Step time", "Time"),
    Figure("forward_flops_per_s", "Forward FLOP/s", "Throughput"),
    Figure("backward_flops_per_s", "Backward FLOP/s", "Throughput"),
    Figure("samples_per_s", "Samples/s", "Throughput"),
    Figure("saved_bytes", "Saved for backward", "Memory", always=True),
    Figure("param_bytes", "Parameters", "Memory"),
    Figure("grad_bytes", "Gradients", "Memory"),
    Figure("optimizer_bytes", "Optimizer state", "Memory"),
    Figure("peak_bytes", "Peak memory", "Memory"),
)


def shown_figures(runs: list[ComparedRun]) -> list[Figure]:
    def matters(figure: Figure) -> bool:
        values = [run.per_step[figure.key] for run in runs]
        return any(values) or (figure.always and 0 in values)

    return list(filter(matters, _FIGURES))


def amount(key: str, value: float | None) -> str:
    """A value in the unit that its key names."""
    if value == 0:
        return "0"
    return seconds(value) if key.endswith("time_s") else scaled(value, "B" if key.endswith("bytes") else "")


def change(key: str, value: float | None) -> str:
    return amount(key, value) if not value else "+-"[value < 0] + amount(key, abs(value))


def value_of(run: ComparedRun, key: str) -> str:
    return amount(key, run.per_step[key]) + "+" * (key in run.lower_bounds)


def ratio_of(run: ComparedRun, key: str) -> str:
    """Empty where there is nothing to add to the value."""
    ratio = run.ratio[key]
    if not ratio:
        return ""
    digits = 0 if ratio >= 99.95 else 1 if ratio >= 9.995 else 2 if ratio >= 0.0995 else 3
    return "~" * (key in run.within_spread) + ("<0.001x" if ratio < 0.0005 else f"{ratio:.{digits}f}x")


def verdict_of(run: ComparedRun, baseline: ComparedRun, key: str) -> str:
    """Whether a ratio is worth a colour: "better", "worse" or neither."""
    ratio = run.ratio[key]
    if not ratio or abs(ratio - 1) < 0.02 or key in run.within_spread:
        return ""
    if key.endswith("_s") and run.timer != baseline.timer:
        return ""
    return "better" if (ratio > 1) == key.endswith("_per_s") else "worse"


def legend(runs: list[ComparedRun]) -> str:
    """Explains only the marks that appear."""
    keys = [figure.key for figure in shown_figures(runs)]
    marks = {
        "~ within the spread of the two runs' steps, so it may be noise.": any(run.within_spread for run in runs),
        "+ a lower bound: some work has no FLOP formula.": any(run.lower_bounds for run in runs),
        f"{UNKNOWN} unknown.": any(run.per_step[key] is None for run in runs for key in keys),
        "A run of one step has no spread, so its times may be noise.": any(
            len(run.steps) == 1 and run.per_step["forward_time_s"] for run in runs
        ),
    }
    return "  ".join(mark for mark, used in marks.items() if used)
