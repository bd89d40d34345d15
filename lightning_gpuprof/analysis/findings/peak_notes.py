"""Notes on shares of the device's peak: why one is missing, may be too high, or is above 100%."""

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.records import PHASES, Work, WorkTable, total
from lightning_gpuprof.schema.summary import LAYER_COSTS, Cost, Summary
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.units import percent


class _Rated(NamedTuple):
    share: float  # of the peak
    what: str
    work: Work
    kinds: str  # a layer's type, or the names of the operators that it may hold
    is_layer: bool = False


def on_peak(summary: Summary, run: RankRun) -> Iterator[tuple[str, str]]:
    unrated = [dtype for dtype in summary.device.dtype_flops if dtype not in summary.device.peak_flops_per_s]
    if summary.device.gpu and unrated and run.timed.steps:
        what = "the trace has no dtypes" if "unknown" in unrated else f"no {unrated[0]} peak is known for this device"
        option = "report --peak-tflops" if measures_of(summary.timer).predicts else "peak_tflops (or --peak-tflops)"
        yield "no-peak", f"No share of peak: {what}. Set {option} to get one."
    if any(run.phase(phase).upper_bounds for phase in PHASES):
        yield (
            "upper-bound",
            "Grouped matmuls are counted with all their rows, and flex_attention with all its blocks. If offsets or a "
            "block mask leave some out, executed FLOPs and shares of peak are too high.",
        )
    highest = max(_rated(summary, run), key=attrgetter("share"), default=None)
    if highest is not None and highest.share > 1:
        reasons = "; or ".join(_reasons_for_more_than_peak(highest, summary, run))
        yield "above-peak", f"{highest.what} is at {percent(highest.share)} of the peak. Likely reason: {reasons}."


def _rated(summary: Summary, run: RankRun) -> Iterator[_Rated]:
    """Everything in a summary that has a share of the peak."""
    recorded = run.tally.sum
    operators = " ".join(row.name for row in summary.operators if row.cost.flops)

    def of_row(table: WorkTable, name: str, phase: str, cost: Cost, kinds: str) -> _Rated:
        work = table.get(phase, {}).get(name, Work())
        return _Rated(cost.peak_share or 0, f"{name or '(root)'} in {phase}", work, kinds, table is recorded.layers)

    for phase, cost in summary.phases.items():
        yield _Rated(cost.peak_share or 0, f"The phase {phase}", run.phase(phase), operators)
    for operator in summary.operators:
        yield of_row(recorded.operators, operator.name, operator.phase, operator.cost, operator.name)
    for phase in LAYER_COSTS:
        for layer in summary.layers:
            if (cost := getattr(layer, phase)).peak_share:
                yield of_row(recorded.layers, layer.name, phase, cost, layer.type or operators)
        for marked in summary.ranges:
            yield of_row(recorded.ranges, marked.name, phase, getattr(marked, phase), operators)
    yield _Rated(summary.hfu or summary.mfu or 0, "The whole step", total(map(run.phase, PHASES)), operators)


def _reasons_for_more_than_peak(rated: _Rated, summary: Summary, run: RankRun) -> Iterator[str]:
    if measures_of(summary.timer).predicts and not run.header.peak_tflops:
        yield "its predicted time is too short"
        return
    if run.tally.sum.lost_kernels or run.tally.sum.losses:
        yield "some kernels have no record, so their time is missing"
    if summary.fused and rated.is_layer:
        yield "a fused kernel's time is in the row above the layers that have its FLOPs"
    if rated.work.upper_bounds:
        yield "offsets or a block mask leave out work that is counted"
    if rated.work.attention_flops:
        yield "attention skips more than its recorded arguments tell"
    if "conv" in rated.kinds.lower():
        yield "Winograd and FFT convolutions need fewer multiplications than are counted"
    if run.header.peak_tflops:
        yield "peak_tflops is too low for some dtype"
    elif "float32" in summary.device.dtype_flops:
        yield "float32 matmuls ran on tensor cores, as with NVIDIA_TF32_OVERRIDE"
    else:
        yield "this device is faster than our table says, which peak_tflops corrects"
