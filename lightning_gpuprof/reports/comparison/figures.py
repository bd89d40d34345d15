"""The tables of a comparison's figures and losses. The terminal, Markdown, the page and its charts show these cells."""

from collections.abc import Iterable, Iterator
from math import isclose, isfinite
from typing import NamedTuple

from lightning_gpuprof.analysis.comparison.loss_curves import stretches
from lightning_gpuprof.analysis.comparison.mismatches import LIKE_PADDING_WITHIN, LIKE_TOKENS_WITHIN
from lightning_gpuprof.analysis.comparison.ratios import KEYS, OF_ALL_RANKS, ComparedRun, RunComparison
from lightning_gpuprof.reports.cell import NOT_FINITE, loss_value
from lightning_gpuprof.reports.document import Table
from lightning_gpuprof.reports.run import prediction
from lightning_gpuprof.schema.summary import LAYER_SIZES
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.units import UNKNOWN, percent, scaled, seconds, times

_LOSS_COLUMNS = 6

_NOTABLE_CHANGE = 0.02
_FITS, _FIRST_LOSS, _LAST_LOSS = "fits", "first_loss", "last_loss"  # the only keys that are not in `per_step`
_WITHOUT_RATIO = ("batch_size", "tokens_per_step", "capacity_bytes", "capacity_share", "steps_per_update")
_SHARES = ("mfu", "padding_share", "idle_share", "capacity_share")
_WITH_PADDING = ("tokens_per_s", "job_tokens_per_s", "mfu", "forward_flops_per_s", "backward_flops_per_s")
_GRADIENTS = ("input_grad_flops", "weight_grad_flops", "unsplit_grad_flops")
_PEAKS = ("highest_bytes", "peak_bytes", "reserved_bytes")
_OF_RECORDED_STEPS = ("forward_time_s", "profiled_step_time_s")
# These rows would only repeat the figure named, unless they differ from it in some run.
_REPEATS = OF_ALL_RANKS | {"update_time_s": "step_time_s", "peak_bytes": "highest_bytes"}


class ComparedFigure(NamedTuple):
    """A row of a table. Its key is one of `ratios.KEYS`, but for whether a run fits and for its loss."""

    key: str
    label: str
    group: str
    always: bool = False  # shown even where it is 0 in every run


class FigureCell(NamedTuple):
    """One run's value of a figure, with its ratio to the baseline's."""

    value: str
    ratio: str = ""  # empty where there is nothing to add to the value
    verdict: str = ""  # "better" or "worse", where the ratio is worth a colour


class RunHeading(NamedTuple):
    """A run's name above its column, with a mark for what rules the run out."""

    name: str
    mark: str


class FigureTable(NamedTuple):
    """A row for each figure, and a column for each run."""

    title: str
    headings: list[RunHeading]
    rows: dict[ComparedFigure, list[FigureCell]]
    footer: str


# The rows of the first table, and then those of the second. A row is left out where no run has its figure.
_DECIDING = (
    ComparedFigure(_FITS, "Fits", "Fits"),
    ComparedFigure("batch_size", "Batch", "Batch"),
    ComparedFigure("tokens_per_step", "Tokens per step", "Batch"),
    ComparedFigure("steps_per_update", "Steps per update", "Batch"),
    ComparedFigure("highest_bytes", "Peak memory", "Memory"),
    ComparedFigure("capacity_share", "  share of usable", "Memory"),
    ComparedFigure("reserved_bytes", "Reserved memory", "Memory"),
    ComparedFigure("capacity_bytes", "Usable GPU memory", "Memory"),
    ComparedFigure("tokens_per_s", "Tokens/s", "Rate"),
    ComparedFigure("unpadded_tokens_per_s", "  without padding", "Rate"),
    ComparedFigure("samples_per_s", "Samples/s", "Rate"),
    ComparedFigure("job_tokens_per_s", "Tokens/s, all ranks", "Rate"),
    ComparedFigure("job_samples_per_s", "Samples/s, all ranks", "Rate"),
    ComparedFigure("step_time_s", "Step time", "Rate"),
    ComparedFigure("update_time_s", "Update time", "Rate"),
    ComparedFigure("profiled_step_time_s", "Profiled step time", "Rate"),
    ComparedFigure(_FIRST_LOSS, "Loss, first tenth", "Loss"),
    ComparedFigure(_LAST_LOSS, "Loss, last tenth", "Loss"),
)
_DETAILS = (
    ComparedFigure("trainable_params", "Trainable params", "Parameters", always=True),
    ComparedFigure("forward_flops", "Forward FLOPs", "FLOPs", always=True),
    ComparedFigure("backward_flops", "Backward FLOPs", "FLOPs", always=True),
    ComparedFigure("input_grad_flops", "  input gradients", "FLOPs"),
    ComparedFigure("weight_grad_flops", "  weight gradients", "FLOPs"),
    ComparedFigure("unsplit_grad_flops", "  not told apart", "FLOPs"),
    ComparedFigure("recompute_flops", "Recompute FLOPs", "FLOPs"),
    ComparedFigure("total_flops", "Total FLOPs", "FLOPs"),
    ComparedFigure("forward_time_s", "Forward time", "Time"),
    ComparedFigure("backward_time_s", "Backward time", "Time"),
    ComparedFigure("recompute_time_s", "Recompute time", "Time"),
    ComparedFigure("optimizer_time_s", "Optimizer time", "Time"),
    ComparedFigure("communication_time_s", "Communication time", "Time"),
    ComparedFigure("idle_time_s", "GPU idle time", "Time"),
    ComparedFigure("profiled_step_time_s", "Profiled step time", "Time"),
    ComparedFigure("idle_share", "GPU idle share", "Time"),
    ComparedFigure("forward_flops_per_s", "Forward FLOP/s", "Throughput"),
    ComparedFigure("backward_flops_per_s", "Backward FLOP/s", "Throughput"),
    ComparedFigure("mfu", "MFU", "Throughput"),
    ComparedFigure("padding_share", "Padding", "Throughput"),
    *(
        ComparedFigure(size.key, size.label, "Memory", always=not size.of_module)
        for size in LAYER_SIZES
        if size.unit == "B"
    ),
    ComparedFigure("peak_bytes", "Recorded steps' peak", "Memory"),
)
DECIDING_KEYS = [figure.key for figure in _DECIDING if figure.key in KEYS]
LABELS = {figure.key: figure.label for figure in (*_DECIDING, *_DETAILS)}


def figure_tables(comparison: RunComparison) -> tuple[FigureTable, FigureTable]:
    """Two tables: the figures that decide between the runs, and then all others."""
    runs = comparison.runs
    deciding = [figure for figure in _DECIDING if _is_worth_a_row(figure, runs)]
    if all(run.per_step["step_time_s"] for run in runs if run.per_step["profiled_step_time_s"]):
        deciding = [figure for figure in deciding if figure.key != "profiled_step_time_s"]  # only a stand-in for it
    taken = {figure.key for figure in deciding}
    details = [figure for figure in _DETAILS if figure.key not in taken and _is_worth_a_row(figure, runs)]
    to_baseline = f", with ratios to {comparison.baseline.name}" if comparison.others else ""
    return (
        _table(f"At a glance{to_baseline}", deciding, comparison, _what_is_predicted(runs)),
        _table(f"Per step{to_baseline}", details, comparison),
    )


def _is_worth_a_row(figure: ComparedFigure, runs: list[ComparedRun]) -> bool:
    if figure.key not in KEYS:
        return any(_value(run, figure.key) != UNKNOWN for run in runs)
    values = [run.per_step[figure.key] for run in runs]
    if figure.key in _REPEATS:
        return any(run.per_step[figure.key] not in (None, run.per_step[_REPEATS[figure.key]]) for run in runs)
    if figure.key == "steps_per_update":
        return any((steps or 1) > 1 for steps in values)
    if figure.key == "profiled_step_time_s" and not any(measures_of(run.timer).ran for run in runs):
        return False
    return any(values) or (figure.always and 0 in values)


def _table(
    title: str, figures: list[ComparedFigure], comparison: RunComparison, notes: Iterable[str] = ()
) -> FigureTable:
    rows = {figure: figure_cells(comparison, figure.key) for figure in figures}
    headings = [RunHeading(run.name, run.drawback) for run in comparison.runs]
    return FigureTable(title, headings, rows, " ".join([*notes, *_legend(rows, comparison.runs)]))


def figure_cells(comparison: RunComparison, key: str) -> list[FigureCell]:
    """The cells of one figure, one for each run."""
    return [_cell(run, comparison.baseline, key) for run in comparison.runs]


def _cell(run: ComparedRun, baseline: ComparedRun, key: str) -> FigureCell:
    """A ratio is left out where it would mislead, marked where it may be noise, and judged only where that is fair."""
    value, ratio = _value(run, key), run.ratio.get(key)
    if not ratio or run is baseline or key in _WITHOUT_RATIO or key in run.unequal_batch:
        return FigureCell(value)
    if key in run.within_spread:
        return FigureCell(value, f"~{times(ratio)}")
    if abs(ratio - 1) < _NOTABLE_CHANGE or not _is_fair(run, baseline, key):
        return FigureCell(value, times(ratio))
    improved = ratio > 1 if _more_is_better(key) else ratio < 1
    return FigureCell(value, times(ratio), "better" if improved else "worse")


def _value(run: ComparedRun, key: str) -> str:
    if key == _FITS:
        return {True: "yes", False: "no", None: UNKNOWN}[run.fits]
    if key in (_FIRST_LOSS, _LAST_LOSS):
        return UNKNOWN if run.loss is None else loss_value(run.loss.first if key == _FIRST_LOSS else run.loss.last)
    value = amount(key, run.per_step[key])
    return f"{value}+" if key in run.lower_bounds else value


def _more_is_better(key: str) -> bool:
    return key.endswith("_per_s") or key == "mfu"


def _is_fair(run: ComparedRun, baseline: ComparedRun, key: str) -> bool:
    """Whether the ratio of this figure tells which of the two is better."""
    both = (run, baseline)
    if run.drawback or any(key in one.lower_bounds for one in both):
        return False
    if key in _PEAKS and run.unequal_batch:
        return False
    if key in _GRADIENTS and any(one.per_step["unsplit_grad_flops"] for one in both):
        return False
    paddings = [one.per_step["padding_share"] or 0 for one in both]
    if key in _WITH_PADDING and max(paddings) - min(paddings) > LIKE_PADDING_WITHIN:
        return False
    lengths = list(map(_tokens_per_sample, both))
    if key.endswith("samples_per_s") and all(lengths) and not isclose(*lengths, rel_tol=LIKE_TOKENS_WITHIN):
        return False
    if run.timer == baseline.timer:
        return True
    if key in _PEAKS:
        return all(measures_of(one.timer).ran for one in both)
    return not (_more_is_better(key) or key.endswith("time_s"))


def _tokens_per_sample(run: ComparedRun) -> float:
    """The tokens of a sample without padding, or 0 where that is unknown."""
    tokens, samples, padding = (run.per_step[key] for key in ("tokens_per_step", "batch_size", "padding_share"))
    return tokens * (1 - (padding or 0)) / samples if tokens and samples else 0


def _what_is_predicted(runs: list[ComparedRun]) -> Iterator[str]:
    predicted = [run for run in runs if measures_of(run.timer).predicts]
    without_device = [run for run in runs if not measures_of(run.timer).times and run.per_step["peak_bytes"]]

    def whose(some: list[ComparedRun]) -> str:
        return "" if len(some) == len(runs) else f" of {', '.join(run.name for run in some)}"

    if without_device:
        yield f"Peaks{whose(without_device)} are estimates of the tensors alone."
    if predicted:
        yield f"Times, rates and peaks{whose(predicted)} are predicted."
        yield from dict.fromkeys(prediction.errors(run.device, run.gpus, run.nodes or 1) for run in predicted)


def _legend(rows: dict[ComparedFigure, list[FigureCell]], runs: list[ComparedRun]) -> list[str]:
    """Explains only the marks and the gaps that these rows have."""
    keys = {figure.key for figure in rows}
    shown = [cell for row in rows.values() for cell in row]
    unequal = ", ".join(run.name for run in runs if keys.intersection(run.unequal_batch))
    only_updates = all(keys.intersection(run.unequal_batch) <= {"update_time_s"} for run in runs)
    peaks_later = any((run.per_step["run_peak_bytes"] or 0) > (run.per_step["peak_bytes"] or 0) for run in runs)
    of_one_step = [run for run in runs if measures_of(run.timer).ran and len(run.steps) == 1]
    lacks_spread = any(run.per_step[key] for run in of_one_step for key in keys.intersection(_OF_RECORDED_STEPS))
    lower_bounds = {key for run in runs for key in run.lower_bounds if key in keys}
    sentences = {
        f"The batch of {unequal} is not the baseline's, so a step's work and times have no ratio.": not only_updates,
        f"An update of {unequal} has other work than the baseline's, so its time has no ratio.": (
            bool(unequal) and only_updates
        ),
        "A measured peak is of the whole run, and reserved memory of the recorded steps.": (
            peaks_later and "highest_bytes" in keys
        ),
        "Idle time is that of the profiled step, and the idle share that of an unprofiled one.": "idle_share" in keys,
        "A run of one recorded step has no spread, so its times may be noise.": lacks_spread,
        "~ within the spread of the two runs' steps, so it may be noise.": any("~" in cell.ratio for cell in shown),
        "+ a lower bound: some work has no FLOP formula.": bool(lower_bounds - {"saved_bytes"}),
        "Saved bytes with + are a lower bound: some saved tensors were out of sight.": "saved_bytes" in lower_bounds,
        f"{UNKNOWN} unknown.": any(cell.value == UNKNOWN for cell in shown),
    }
    return [sentence for sentence, applies in sentences.items() if applies]


def loss_table(comparison: RunComparison) -> Table | None:
    """The table of each run's mean loss over a few stretches of steps. None where no run has a loss."""
    spans = stretches(comparison.loss_curves, _LOSS_COLUMNS)
    if not spans:
        return None
    rows = [
        [run.name, *(mean_text(curve.mean(steps)) for steps in spans)]
        for run, curve in zip(comparison.runs, comparison.loss_curves, strict=True)
    ]
    headings = [f"{steps[0]}-{steps[-1]}" if len(steps) > 1 else str(steps[0]) for steps in spans]
    footer = "The mean loss of each stretch of steps."
    if any(UNKNOWN in row[1:] for row in rows):
        footer += f" {UNKNOWN} no loss was seen."
    return Table("Loss", ["steps", *headings], rows, footer=footer)


def mean_text(mean: float | None) -> str:
    """A mean from `LossCurve.mean` as text."""
    if mean is None:
        return UNKNOWN
    return loss_value(mean) if isfinite(mean) else NOT_FINITE


def amount(key: str, value: float | None) -> str:
    """Writes a value in the unit that its key names."""
    if value == 0:
        return "0"
    if key in _SHARES:
        return percent(value)
    if key == "batch_size" and value:
        return f"{value:,}"
    if key.endswith("time_s"):
        return seconds(value)
    return scaled(value, "B" if key.endswith("bytes") else "")


def change(key: str, value: float | None) -> str:
    """Writes a difference with its sign."""
    return f"+{amount(key, value)}" if value is not None and value > 0 else amount(key, value)
