"""An optimizer that would be faster fused."""

import re
from collections.abc import Iterator

from lightning_gpuprof.analysis.findings.evidence import NOISE_S, idle_caused_s, step_s
from lightning_gpuprof.analysis.totals.rank_run import Run
from lightning_gpuprof.schema.diagnosis import StallSite
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import seconds

_LOOP_SHARE, _FOREACH_SHARE = 0.01, 0.1  # of the step
_LOOP_KERNELS = 20  # in one update
_PER_TENSOR = re.compile(r"elementwise_kernel")
_FOREACH = re.compile(r"multi_tensor_apply")
_FUSED = re.compile(r"multi_tensor_apply.*(fused|adam|lamb(?!da)|sgd)", re.IGNORECASE)


def unfused_optimizer(summary: Summary, run: Run) -> Iterator[Finding]:
    time_s, step = summary.phases["optimizer"].time_per_step_s, step_s(summary)
    if not step or not time_s:
        return
    idle = idle_caused_s(summary, run, in_optimizer)
    if loops_over_tensors(run) and time_s + idle >= _LOOP_SHARE * step:
        kernels = _kernels(run, _PER_TENSOR) / max(run.tally.sum.updates, 1)
        waiting = f", and the GPU idles for {seconds(idle)} between them" if idle >= time_s / 10 else ""
        message = (
            f"The optimizer updates one tensor at a time, in {kernels:,.0f} kernels. They take {seconds(time_s)} of a "
            f"step{waiting}. Use one from torch.optim with fused=True."
        )
    elif _kernels(run, _FOREACH) and _could_be_fused(run) and time_s >= max(NOISE_S, _FOREACH_SHARE * step):
        message = (
            f"The optimizer passes over all parameters once for each of its operators, which takes {seconds(time_s)} "
            "of a step. With fused=True it makes one pass."
        )
    else:
        return
    yield Finding("unfused-optimizer", message, source=run.tally.sum.update_source, saves_s=time_s + idle)


def loops_over_tensors(run: Run) -> bool:
    least = max(_LOOP_KERNELS * max(run.tally.sum.updates, 1), _kernels(run, _FOREACH))
    return _kernels(run, _PER_TENSOR) >= least and _could_be_fused(run)


def in_optimizer(site: StallSite) -> bool:
    """Whether the device idled because the host was slow to launch the optimizer's kernels."""
    return site.phase == "optimizer" and site.cause in ("launch", "other")


def _could_be_fused(run: Run) -> bool:
    """One that multiplies matrices, as Muon and Shampoo do, has no fused form."""
    return not _kernels(run, _FUSED) and not run.phase("optimizer").flops


def _kernels(run: Run, names: re.Pattern[str]) -> int:
    return sum(work.kernels for name, work in run.tally.sum.kernels.get("optimizer", {}).items() if names.search(name))
