"""What holds up the whole step: its input, its communication, or the launching of its kernels."""

from collections.abc import Iterator
from math import inf

from lightning_gpuprof.analysis.findings.evidence import NOISE_S, busy_s, each_step, idle_caused_s, idle_s, step_s
from lightning_gpuprof.analysis.findings.optimizer import in_optimizer, loops_over_tensors
from lightning_gpuprof.analysis.totals.rank_run import Run
from lightning_gpuprof.analysis.totals.straggler import Holdup
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.units import percent, seconds

_INPUT_SHARE = 0.25
_COMMUNICATION_SHARE = 0.15
_IDLE_SHARE, _PROFILED_IDLE_SHARE = 0.4, 0.6  # profiling slows the host, and so adds idle time of its own
_LAUNCH_GAP_SHARE = 0.3  # of a profiled step, in gaps that are known to wait for a launch
_REST_SHARE = 0.1  # of the step, outside an unfused optimizer
_SHORT_KERNEL_S, _MANY_KERNELS = 100e-6, 20


def input_bound(summary: Summary, run: Run) -> Iterator[Finding]:
    step, busy = step_s(summary), busy_s(summary)
    if not step:
        return
    if summary.device.gpu and (busy is None or 1 - busy / step < _INPUT_SHARE):
        return  # a wait that queued kernels cover costs nothing
    if summary.data_wait_s is not None:
        found = _wait(summary.data_wait_s, step, "step")
    else:
        found = _profiled_wait(summary, step) or _slow_workers(summary, busy)
    if found is not None:
        share, evidence = found
        # Once batches come in time the host runs ahead, which closes the GPU's other gaps too.
        saves = idle_s(summary) if summary.device.gpu else share * step
        yield Finding("input-bound", f"Input-bound: {evidence}. {_input_advice(run)}", saves_s=saves)


def _input_advice(run: Run) -> str:
    if not run.progress.has_loader or run.has_note("data-wait-inferred"):
        return "Load the batches ahead in a DataLoader with num_workers above 0, or do less between two steps."
    return "Raise the DataLoader's num_workers, or move decoding and augmentation out of the loop."


def _wait(wait_s: float, step: float, which: str) -> tuple[float, str] | None:
    share = min(1.0, wait_s / step)
    if share < _INPUT_SHARE or wait_s < NOISE_S:
        return None
    return share, f"the loop waits {seconds(wait_s)} for data, {percent(share)} of a {seconds(step)} {which}"


def _profiled_wait(summary: Summary, step: float) -> tuple[float, str] | None:
    """For a trace, or a profile whose unprofiled steps have no wait."""
    wait = each_step(summary, summary.phases["data"].wall_s)
    if not wait or not summary.profiled_step_time_s or wait > 3 * step:  # a longer one is a loader starting up
        return None
    return _wait(wait, summary.profiled_step_time_s, "profiled step")


def _slow_workers(summary: Summary, busy: float | None) -> tuple[float, str] | None:
    """Workers catch up while we read a step, so the profiled steps may wait for nothing."""
    workers, step = summary.workers, summary.step_time_s
    if not workers or not workers.count or not step or busy is None:
        return None
    supply, idle_share = workers.time_s / workers.batches / workers.count, 1 - busy / step
    if supply < max(NOISE_S, 0.8 * step) or idle_share < _INPUT_SHARE:
        return None
    return idle_share, f"the workers deliver a batch every {seconds(supply)}, and a step takes {seconds(step)}"


def communication_bound(summary: Summary, holdup: Holdup | None) -> Iterator[Finding]:
    exposed, cost = each_step(summary, summary.exposed_communication_s), summary.phases["communication"]
    step = summary.profiled_step_time_s
    if not exposed or not step or not cost.time_s or not cost.time_per_step_s:
        return
    if holdup is None:
        waits, advice = "waits for slower ranks included", "Check that the ranks have equal work, then use"
    else:
        exposed = min(exposed, holdup.communication_s)
        if exposed <= holdup.lag_s:  # so little is left that it cannot be told from the wait
            return
        waits, advice = f"without the wait for rank {holdup.rank}", "Use"
    usual = exposed * cost.time_per_step_s * len(summary.steps) / cost.time_s  # accumulating steps skip it
    share, usual_share = min(1.0, exposed / step), usual / max(usual, step - exposed + usual)
    if usual_share < _COMMUNICATION_SHARE or usual < NOISE_S:
        return
    weighted = (
        "" if percent(usual_share) == percent(share) else f" Over a whole update cycle it is {percent(usual_share)}."
    )
    message = (
        f"Communication-bound: collectives that no compute hides take {seconds(exposed)}, {percent(share)} of a "
        f"{seconds(step)} profiled step, {waits}.{weighted} {advice} "
        "larger batches or accumulate gradients."
    )
    yield Finding("communication-bound", message, saves_s=min(usual, _beside_compute_s(summary, exposed)))


def _beside_compute_s(summary: Summary, exposed: float) -> float:
    """What an unprofiled step has beyond the GPU's own work. Profiling makes the ranks wait longer than that."""
    busy, optimizer = each_step(summary, summary.device.busy_s), summary.phases["optimizer"]
    if not summary.step_time_s or not busy:
        return inf
    # Under accumulation, the recorded steps may hold more than their share of updates.
    recorded_updates_s, usual_updates_s = each_step(summary, optimizer.time_s) or 0, optimizer.time_per_step_s or 0
    compute_s = busy - exposed - recorded_updates_s + usual_updates_s
    return max(0.0, summary.step_time_s - compute_s)


def launch_bound(summary: Summary, run: Run) -> Iterator[Finding]:
    step, busy = step_s(summary), busy_s(summary)
    if not measures_of(summary.timer).kernels or not summary.device.busy_s or not step or not busy:
        return
    computing = [cost for phase, cost in summary.phases.items() if phase != "communication"]
    kernels, time_s = sum(cost.kernels or 0 for cost in computing), sum(cost.time_s or 0 for cost in computing)
    if kernels < _MANY_KERNELS * len(summary.steps) or time_s / kernels > _SHORT_KERNEL_S:
        return
    lost = _idle_for_launches_s(summary, run, step, busy)
    if lost is None:
        return
    start, which = ("Launch-bound", "step") if summary.step_time_s else ("Probably launch-bound", "profiled step")
    caveat = "" if summary.step_time_s else " Profiling itself slows the host."
    message = (
        f"{start}: the GPU works for {seconds(busy)} of a {seconds(step)} {which}, in "
        f"{kernels / len(summary.steps):,.0f} kernels that average {seconds(time_s / kernels)}, and idles for "
        f'{percent(1 - busy / step)}.{caveat} Use larger batches or torch.compile(mode="reduce-overhead").'
    )
    yield Finding("launch-bound", message, saves_s=lost)


def _idle_for_launches_s(summary: Summary, run: Run, step: float, busy: float) -> float | None:
    """The idle time that has no cause with a finding of its own; None if it is too little for advice."""
    wait = each_step(summary, summary.phases["data"].wall_s) if summary.data_wait_s is None else summary.data_wait_s
    explained = idle_caused_s(summary, run, lambda site: site.cause not in ("launch", "other", "data"))
    lost = step - busy - (wait or 0) - explained
    if summary.step_time_s:
        is_much = lost >= _IDLE_SHARE * step
    else:
        launching = idle_caused_s(summary, run, lambda site: site.cause == "launch")
        is_much = lost >= _PROFILED_IDLE_SHARE * step or launching >= _LAUNCH_GAP_SHARE * step
    if not is_much:
        return None
    if loops_over_tensors(run):
        lost -= idle_caused_s(summary, run, in_optimizer)
    return lost if lost >= _REST_SHARE * step else None
