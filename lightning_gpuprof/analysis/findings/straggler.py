"""The advice for a job that waits for one of its ranks."""

from collections.abc import Iterator

from lightning_gpuprof.analysis.totals.straggler import Holdup
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import seconds, times


def straggler(summary: Summary, holdup: Holdup | None) -> Iterator[Finding]:
    if holdup is None:
        return
    evidence, advice = _explained(summary, holdup)
    beside = f"{seconds(holdup.usual_s + holdup.lag_s)} a step, against {seconds(holdup.usual_s)} on the usual rank"
    details = "" if holdup.rank == summary.rank else f" 'report --rank {holdup.rank}' shows that rank."
    message = f"Rank {holdup.rank} holds the others up: {evidence} {beside}. {advice}{details}"
    yield Finding("straggler", message, saves_s=holdup.lag_s)


def _explained(summary: Summary, holdup: Holdup) -> tuple[str, str]:
    if holdup.cause == "data":
        return "it waits for data for", "Check its share of the data, its storage and its loader's workers."
    if holdup.cause == "host":
        evidence = "its GPU waits for its host for" if summary.device.gpu else "its Python between operators takes"
        return evidence, "Look for logging or other work that only it does, and for other processes on its CPUs."
    evidence = "its kernels take" if summary.device.gpu else "its operators take"
    if holdup.flops_ratio is not None:
        return evidence, f"It has {times(holdup.flops_ratio)} the FLOPs: balance the batches, or the model's parts."
    device = "its GPU's clock and temperature" if summary.device.gpu else "what else runs on its CPUs"
    return evidence, f"Look for work that only it does, and check {device}."
