"""Advice about the model and the loop, each piece with its evidence and a next step.

A rule stays quiet unless this run's timer gives its evidence. ``docs/findings.md`` explains the thresholds.
"""

from collections.abc import Iterator
from typing import NamedTuple

from lightning_gpuprof.analysis.findings.frozen_layers import backward_depth, frozen_statistics
from lightning_gpuprof.analysis.flops.devices import peaks_of
from lightning_gpuprof.analysis.totals.rank_run import Run
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Finding, LayerRow, Summary

_NOISE_S = 1e-3  # of a step: less than this is not worth advice
_INPUT_SHARE = 0.25
_COMMUNICATION_SHARE = 0.15
_IDLE_SHARE, _PROFILED_IDLE_SHARE = 0.4, 0.6  # profiling slows the host, and so adds idle time of its own
_SHORT_KERNEL_S, _MANY_KERNELS = 100e-6, 20
_SLOW_RATIO, _SLOW_SHARE = 4, 0.15
_FP32_SHARE, _PRODUCTS_SHARE = 0.25, 0.1


class _Stall(NamedTuple):
    share: float  # of the step
    finding: Finding


def findings_for(summary: Summary, run: Run) -> list[Finding]:
    """What holds up the whole step comes first, the largest share at the top; then the method; then single layers."""
    if not summary.steps:
        return []
    stalls = [*_input_bound(summary), *_communication_bound(summary), *_launch_bound(summary)]
    return [
        *(stall.finding for stall in sorted(stalls, key=lambda stall: -stall.share)),
        *backward_depth(run),
        *frozen_statistics(run),
        *_fp32_products(summary),
        *_slow_layers(summary),
    ]


def _input_bound(summary: Summary) -> Iterator[_Stall]:
    wait, profiled = _each(summary, summary.phases["data"].wall_s), summary.profiled_step_time_s
    step, busy = summary.step_time_s or profiled, _busy_s(summary)
    if not step or not profiled or busy is None or 1 - busy / step < _INPUT_SHARE:
        return  # a wait that queued kernels cover costs nothing
    share = wait / max(profiled, wait) if wait else 0
    workers = summary.workers
    supply = workers.time_s / workers.batches / workers.count if workers and workers.count else 0
    if wait and share >= _INPUT_SHARE and _NOISE_S <= wait <= 3 * step:  # a longer one is a loader starting up
        evidence = f"the loop waits {_time(wait)} for each batch, {share:.0%} of a profiled step"
    elif summary.step_time_s and supply >= max(_NOISE_S, 0.8 * step):  # workers catch up while we read a step
        share = 1 - busy / step
        evidence = f"the workers deliver a batch every {_time(supply)}, and a step takes {_time(step)}"
    else:
        return
    advice = "Raise the DataLoader's num_workers, or move decoding and augmentation out of the loop."
    yield _Stall(share, Finding("input-bound", f"Input-bound: {evidence}. {advice}"))


def _communication_bound(summary: Summary) -> Iterator[_Stall]:
    exposed, cost = _each(summary, summary.exposed_communication_s), summary.phases["communication"]
    step = max(summary.profiled_step_time_s or 0, _each(summary, summary.device.busy_s) or 0)
    if not exposed or not step or not cost.time_s or not cost.time_per_step_s:
        return
    usual = exposed * cost.time_per_step_s * len(summary.steps) / cost.time_s  # accumulating steps skip it
    share = usual / max(usual, step - exposed + usual)
    if share >= _COMMUNICATION_SHARE and usual >= _NOISE_S:
        message = (
            f"Communication-bound: collectives that no compute hides take {_time(usual)}, {share:.0%} of a profiled "
            "step, waits for slower ranks included. Check that the ranks have equal work, then use larger batches or "
            "accumulate gradients."
        )
        yield _Stall(share, Finding("communication-bound", message))


def _launch_bound(summary: Summary) -> Iterator[_Stall]:
    step, busy = summary.step_time_s or summary.profiled_step_time_s, _each(summary, summary.device.busy_s)
    if summary.timer not in ("kernels", "nsight") or not step or not busy:
        return
    computing = [cost for phase, cost in summary.phases.items() if phase != "communication"]
    kernels, time_s = sum(cost.kernels or 0 for cost in computing), sum(cost.time_s or 0 for cost in computing)
    if kernels < _MANY_KERNELS * len(summary.steps) or time_s / kernels > _SHORT_KERNEL_S:
        return
    share = 1 - (busy + (_each(summary, summary.phases["data"].wall_s) or 0)) / step
    if share >= (_IDLE_SHARE if summary.step_time_s else _PROFILED_IDLE_SHARE):
        start, which = ("Launch-bound", "step") if summary.step_time_s else ("Probably launch-bound", "profiled step")
        caveat = "" if summary.step_time_s else " Profiling itself slows the host."
        message = (
            f"{start}: the GPU works for {_time(busy)} of a {_time(step)} {which}, in "
            f"{kernels / len(summary.steps):,.0f} kernels that average {_time(time_s / kernels)}.{caveat} Use larger "
            'batches or torch.compile(mode="reduce-overhead"), and avoid .item() in the step.'
        )
        yield _Stall(share, Finding("launch-bound", message))


def _fp32_products(summary: Summary) -> Iterator[Finding]:
    device = summary.device
    peaks = peaks_of(device.name).flops_per_s  # the table's own: an override says nothing of tensor cores
    half, precision = ("bfloat16", "bf16-mixed") if "bfloat16" in peaks else ("float16", "16-mixed")
    flops = device.dtype_flops.get("float32")
    if not device.gpu or not flops or half not in peaks:
        return
    share = flops / sum(device.dtype_flops.values())
    costs = summary.phases.values()
    counted_s = sum(cost.counted_time_s or 0 for cost in costs)
    negligible = summary.timer != "cpu" and 0 < counted_s < _PRODUCTS_SHARE * sum(cost.time_s or 0 for cost in costs)
    if share >= _FP32_SHARE and not negligible:
        has_tf32 = peaks.get("tf32", 0) > peaks["float32"]
        other = ', or allow TF32 with torch.set_float32_matmul_precision("high")' if has_tf32 else ""
        yield Finding(
            "fp32-products",
            f"{share:.0%} of the FLOPs run in float32, where this GPU peaks at {peaks['float32'] / 1e12:.0f} TFLOP/s; "
            f'its tensor cores reach {peaks[half] / 1e12:.0f} in {half}. Try precision="{precision}"{other}.',
        )


def _slow_layers(summary: Summary) -> Iterator[Finding]:
    passes = [summary.phases[phase] for phase in PASSES]
    time_s, flops = sum(cost.time_s or 0 for cost in passes), sum(cost.flops or 0 for cost in passes)
    if not passes[0].flops_per_s or any(it.flops is None for it in passes) or time_s < _NOISE_S * len(summary.steps):
        return
    kinds: dict[str, list[LayerRow]] = {}
    for row in summary.layers:
        counted = row.forward.complete and row.backward.complete and row.recompute.complete
        if row.type and counted and _row_time(row) / time_s > _SLOW_RATIO * _row_flops(row) / flops:
            kinds.setdefault(row.type, []).append(row)
    rows = max(kinds.values(), key=lambda rows: sum(map(_row_time, rows)), default=[])
    time_share, flops_share = sum(map(_row_time, rows)) / time_s, sum(map(_row_flops, rows)) / flops
    if time_share < _SLOW_SHARE:
        return
    worst = max(rows, key=_row_time)
    name = worst.name or "(root)"
    who = f"{len(rows)} {worst.type} layers, led by {name}, take" if rows[1:] else f"{name} ({worst.type}) takes"
    work = f"{flops_share:.1%}" if flops_share >= 0.0005 else "under 0.1%" if flops_share else "none"
    in_products = sum(cost.counted_time_s or 0 for row in rows for cost in (row.forward, row.backward, row.recompute))
    if flops_share and (worst.forward.counted_time_s is None or in_products > time_share * time_s / 2):
        advice = "Small, thin and grouped products use the hardware poorly: try larger batches"
        advice += " or channels_last." if "Conv2d" in str(worst.type) else " or torch.compile."
    else:
        advice = "Work outside products mostly moves memory: torch.compile can fuse it."
    yield Finding("slow-layers", f"{who} {time_share:.0%} of the model's time for {work} of its FLOPs. {advice}")


def _busy_s(summary: Summary) -> float | None:
    """The time in a step for which the device works on the model; for CUDA events, gaps included."""
    if summary.device.busy_s is not None:
        return _each(summary, summary.device.busy_s)
    if summary.device.gpu and summary.timer == "cpu":
        return None
    return _each(summary, sum(cost.time_s or 0 for phase, cost in summary.phases.items() if phase != "data"))


def _each(summary: Summary, total: float | None) -> float | None:
    return None if total is None else total / len(summary.steps)


def _row_time(row: LayerRow) -> float:
    return sum(cost.time_s or 0 for cost in (row.forward, row.backward, row.recompute))


def _row_flops(row: LayerRow) -> int:
    return sum(cost.flops or 0 for cost in (row.forward, row.backward, row.recompute))


def _time(seconds: float) -> str:
    value, unit = (
        (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "us")
    )
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"
