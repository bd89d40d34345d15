"""Notes on shares of the device's peak: why one is missing, may be too high, or is above 100%."""

from collections.abc import Iterator

from lightning_gpuprof.analysis.totals.rank_run import Run
from lightning_gpuprof.schema.layer_sizes import LAYER_COSTS
from lightning_gpuprof.schema.records import PHASES
from lightning_gpuprof.schema.summary import Cost, LayerRow, RangeRow, Summary
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.units import percent


def on_peak(summary: Summary, run: Run) -> Iterator[tuple[str, str]]:
    unrated = [dtype for dtype in summary.device.dtype_flops if dtype not in summary.device.peak_flops_per_s]
    if summary.device.gpu and unrated and run.timed.steps:
        what = "the trace has no dtypes" if "unknown" in unrated else f"no {unrated[0]} peak is known for this device"
        option = "report --peak-tflops" if measures_of(summary.timer).predicts else "peak_tflops (or --peak-tflops)"
        yield "no-peak", f"No share of peak: {what}. Set {option} to get one."
    if _has_upper_bounds(run):
        yield (
            "upper-bound",
            "Grouped matmuls are counted with all their rows, and flex_attention with all its blocks. If offsets or a "
            "block mask leave some out, executed FLOPs and shares of peak are too high.",
        )
    share, what = max(_shares(summary), default=(0.0, ""))
    if share > 1:
        reasons = "; or ".join(_reasons_for_more_than_peak(summary, run))
        yield "above-peak", f"{what} is at {percent(share)} of the peak. Likely reason: {reasons}."


def _has_upper_bounds(run: Run) -> bool:
    return any(run.phase(phase).upper_bounds for phase in PHASES)


def _shares(summary: Summary) -> Iterator[tuple[float, str]]:
    """Every share of the peak in a summary, with what it is of."""
    named: list[tuple[str, Cost]] = [(f"The phase {phase}", cost) for phase, cost in summary.phases.items()]
    named += [(f"{row.name} in {row.phase}", row.cost) for row in summary.operators]
    rows: list[LayerRow | RangeRow] = [*summary.layers, *summary.ranges]
    named += [(f"{row.name or '(root)'} in {phase}", getattr(row, phase)) for row in rows for phase in LAYER_COSTS]
    yield from ((cost.peak_share, what) for what, cost in named if cost.peak_share)
    if whole := summary.hfu or summary.mfu:
        yield whole, "The whole step"


def _reasons_for_more_than_peak(summary: Summary, run: Run) -> Iterator[str]:
    operators = " ".join(row.name for row in summary.operators if row.cost.flops)
    if run.tally.sum.lost_kernels or run.tally.sum.losses:
        yield "some kernels have no record, so their time is missing"
    if summary.fused:
        yield "a fused kernel's time is in the row above the layers that have its FLOPs"
    if _has_upper_bounds(run):
        yield "offsets or a block mask leave out work that is counted"
    if "attention" in operators or "flash" in operators:
        yield "attention skips more than its recorded arguments tell"
    if "conv" in operators:
        yield "Winograd and FFT convolutions need fewer multiplications than are counted"
    if run.header.peak_tflops:
        yield "peak_tflops is too low for some dtype"
    elif "float32" in summary.device.dtype_flops:
        yield "float32 matmuls ran on tensor cores, as with NVIDIA_TF32_OVERRIDE"
    else:
        yield "this device is faster than our table says, which peak_tflops corrects"
