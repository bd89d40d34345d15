"""A plan's names and figures, as every part of its report writes them."""

import re
from collections.abc import Callable, Hashable, Iterable

from lightning_gpuprof.schema.plan import AS_WRITTEN, Plan
from lightning_gpuprof.units import UNKNOWN, scaled

FAST_LINKS, SLOW_LINKS = 0, 1  # the ends of `step_time_range_s`
SHARDING_NAMES = {"none": "none", "ddp": "DDP", "zero1": "ZeRO-1", "zero2": "ZeRO-2", "fsdp": "FSDP"}


def method_name(plan: Plan) -> str:
    """The plan's method as ``--methods`` takes it, with any ``+checkpointing``."""
    return f"{plan.method}+checkpointing" if plan.checkpointing else plan.method


def kind(plan: Plan) -> str:
    """The method without its number."""
    return plan.method.partition(":")[0]


def device_name(plan: Plan) -> str:
    """The GPU's name without its maker."""
    return re.sub(r"^(NVIDIA |AMD |Tesla )(GeForce |Instinct )?", "", plan.device)


def machine(plan: Plan) -> str:
    """The plan's GPUs, as in ``8 x L40S``."""
    return f"{plan.gpus} x {device_name(plan)}"


def way(plan: Plan) -> str:
    """Name a plan in a sentence, as in ``lora+checkpointing with FSDP``."""
    name, extras = method_name(plan), [SHARDING_NAMES[plan.sharding]] if plan.sharding != "none" else []
    if plan.method == AS_WRITTEN:
        name, extras = "your method", ["checkpointing", *extras] if plan.checkpointing else extras
    return f"{name} with {' and '.join(extras)}" if extras else name


def batch_text(plan: Plan) -> str:
    """One GPU's batch, as in ``4 x 8`` where it is accumulated eight times."""
    return f"{plan.batch} x {plan.accumulate}" if plan.accumulate > 1 else str(plan.batch)


def first_of_each(plans: Iterable[Plan], group: Callable[[Plan], Hashable]) -> list[Plan]:
    """The first plan of each group. If the plans are ranked, that is the group's best."""
    firsts: dict[Hashable, Plan] = {}
    for plan in plans:
        firsts.setdefault(group(plan), plan)
    return list(firsts.values())


def excess_bytes(plan: Plan) -> int:
    """The memory that the GPU lacks. It is the allocator's reserve that has to fit, which is more than the peak."""
    return max(plan.reserved_bytes, plan.peak_bytes) - plan.capacity_bytes


def misfit(plan: Plan) -> str:
    """Say why a plan does not fit, as the end of a sentence about it."""
    if excess_bytes(plan) <= 0:
        reserved, usable = scaled(plan.reserved_bytes, "B"), scaled(plan.capacity_bytes, "B")
        return f"leaves no safe margin, as it reserves {reserved} of {usable}"
    return f"does not fit, by {scaled(excess_bytes(plan), 'B')}"


def rate_unit(plans: Iterable[Plan]) -> str:
    """Rates are in tokens if the model takes any, and otherwise in samples."""
    return "tokens/s" if any(plan.tokens_per_s for plan in plans) else "samples/s"


def slowdown(plan: Plan, links: int) -> float:
    """The step time on fast or on slow links, over that on the usual ones."""
    if plan.step_time_range_s is None or not plan.step_time_s:
        return 1.0
    return plan.step_time_range_s[links] / plan.step_time_s


def rate(plan: Plan, links: int | None = None) -> float:
    """The whole job's rate in `rate_unit`, on the usual links or at one end of their range. It is 0 without a fit."""
    usual = plan.tokens_per_s or plan.samples_per_s or 0.0
    return usual if links is None else usual / slowdown(plan, links)


def rate_text(plan: Plan, between: str = "-") -> str:
    """Write the plan's rate, as a range where the links are a guess."""
    return _span(rate(plan, SLOW_LINKS), rate(plan, FAST_LINKS), between) if rate(plan) else UNKNOWN


def total_text(plan: Plan, total: float | None, between: str = "-") -> str:
    """Write the plan's hours or its cost, as a range where the links are a guess."""
    if total is None:
        return UNKNOWN
    return _span(total * slowdown(plan, FAST_LINKS), total * slowdown(plan, SLOW_LINKS), between)


def _span(low: float, high: float, between: str) -> str:
    """Write a range, or one number if both ends round to the same."""
    return between.join(dict.fromkeys(map(rounded, (low, high))))


def rounded(value: float) -> str:
    """Three significant digits, as a prediction has no more: ``21,300`` or ``0.25``."""
    if value >= 99.95:
        return f"{float(f'{value:.3g}'):,.0f}"
    if value < 0.0095:
        return "<0.01"
    return f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"
