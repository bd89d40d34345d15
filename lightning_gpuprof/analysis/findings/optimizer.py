"""The rule for an optimizer that would be faster fused. Its kernels' names tell which form it has."""

import re
from collections.abc import Iterator

from lightning_gpuprof.analysis.findings.evidence import NOISE_S
from lightning_gpuprof.analysis.findings.idle_time import IdleTime, caused_by
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import percent, seconds

_LOOP_SHARE, _FOREACH_SHARE = 0.01, 0.1  # of a step, that an optimizer of each kind must take
_LOOP_KERNELS = 20  # in one update
_PER_TENSOR = re.compile(r"elementwise_kernel")
_FOREACH = re.compile(r"multi_tensor_apply")
_FUSED = re.compile(r"multi_tensor_apply.*(fused|adam|lamb(?!da)|sgd)", re.IGNORECASE)
# What is left of the kernels' time in one pass: its reads and writes, over those of the separate operators.
_LEFT_IF_FUSED = {"Adam": 1 / 3, "AdamW": 1 / 3, "SGD": 2 / 3}
_WITH_FOREACH = {"Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", *_LEFT_IF_FUSED}
_CLIPPING = "(gradient clipping)"


def unfused_optimizer(summary: Summary, run: RankRun, idle: IdleTime) -> Iterator[Finding]:
    """``unfused-optimizer``: the optimizer loops over tensors, or makes a pass over all of them for each operator.

    It is only for optimizers that have a faster form, as another optimizer would change what the model learns. Fusing
    saves the gaps before the optimizer's kernels, and a part of their time.
    """
    time_s, step_s = summary.phases["optimizer"].time_per_step_s, idle.step_s
    if not step_s or not time_s:
        return
    left, waiting_s = _left_if_fused(run), _waiting_s(idle)
    if _loops_over_tensors(run) and time_s + waiting_s >= _LOOP_SHARE * step_s:
        kernels = _count_kernels(run, _PER_TENSOR) / max(run.summed.updates, 1)
        waiting = f", and the GPU idles for {seconds(waiting_s)} between them" if waiting_s >= time_s / 10 else ""
        message = (
            f"The optimizer updates one tensor at a time, in {kernels:,.0f} kernels. They take {seconds(time_s)} of a "
            f"step{waiting}."
        )
    elif left < 1 and _count_kernels(run, _FOREACH) and time_s >= max(NOISE_S, _FOREACH_SHARE * step_s):
        waiting_s = 0.0
        message = (
            f"The optimizer passes over all parameters once for each of its operators, which takes {seconds(time_s)} "
            "of a step."
        )
    else:
        return
    if left == 1:
        advice = "Use the one in torch.optim with foreach=True."
    else:
        has_setting = run.header.trainer == "transformers" and run.summed.optimizers == ["AdamW"]
        setting = 'optim="adamw_torch_fused"' if has_setting else "the one in torch.optim with fused=True"
        advice = f"Use {setting}, which makes one pass in about {percent(left)} of the kernels' time."
    saves_s = time_s * (1 - left) + waiting_s
    if saves_s:
        yield Finding("unfused-optimizer", f"{message} {advice}", source=run.summed.update_source, saves_s=saves_s)


def can_be_fused(run: RankRun) -> bool:
    """Whether the optimizer has a fused form that this run can use.

    Under mixed precision, Lightning refuses to clip the gradients of a fused optimizer.
    """
    summed, header = run.summed, run.header
    clipping = summed.layers.get("other", {}).get(_CLIPPING)
    is_refused = header.trainer == "lightning" and "mixed" in (header.precision or "") and clipping and clipping.kernels
    return not is_refused and _has_a_faster_form(run) and _LEFT_IF_FUSED.keys() >= set(summed.optimizers)


def waiting_for_a_loop_s(run: RankRun, idle: IdleTime) -> float:
    """The GPU's idle time that ``unfused-optimizer`` counts in its saving, so that no other rule does."""
    return _waiting_s(idle) if _loops_over_tensors(run) else 0.0


def _waiting_s(idle: IdleTime) -> float:
    """How long the GPU waits for the optimizer's launches.

    Profiling stretches all launches alike, so the optimizer gets its share of the job's real idle time.
    """
    own_s = idle.recurring(lambda site: site.phase == "optimizer" and site.cause == "launch")
    all_s = idle.recurring(caused_by("launch"))
    return own_s * min(1.0, idle.total_s / all_s) if own_s else 0.0


def _loops_over_tensors(run: RankRun) -> bool:
    least = max(_LOOP_KERNELS * max(run.summed.updates, 1), _count_kernels(run, _FOREACH))
    return _count_kernels(run, _PER_TENSOR) >= least and _has_a_faster_form(run)


def _has_a_faster_form(run: RankRun) -> bool:
    """Goes by the class. Where a trace names none, one that multiplies matrices, as Muon does, has no faster form."""
    is_plain = not _count_kernels(run, _FUSED) and not run.phase("optimizer").flops
    return is_plain and _WITH_FOREACH.issuperset(run.summed.optimizers)


def _left_if_fused(run: RankRun) -> float:
    """The share of its kernels' time that fusing leaves. It is 1 if it cannot be fused, or makes one pass already."""
    summed = run.summed
    operators = [name for name, work in summed.operators.get("optimizer", {}).items() if work.kernels]
    if not can_be_fused(run) or (summed.optimizers == ["SGD"] and len(operators) == 1):
        return 1.0
    return max(_LEFT_IF_FUSED[name] for name in summed.optimizers or ["Adam"])


def _count_kernels(run: RankRun, names: re.Pattern[str]) -> int:
    return sum(work.kernels for name, work in run.summed.kernels.get("optimizer", {}).items() if names.search(name))
