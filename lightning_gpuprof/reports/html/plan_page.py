"""The page of a plan: what ``templates/plan.html`` is filled with."""

from typing import NamedTuple

from lightning_gpuprof.reports.html.bars import BarSegment
from lightning_gpuprof.reports.html.environment import render
from lightning_gpuprof.reports.plan import figures, verdict
from lightning_gpuprof.reports.plan.figures import FAST_LINKS, SLOW_LINKS, first_of_each, machine, rate
from lightning_gpuprof.reports.plan.sections import facts, numbered, ranked_table, shown_plans
from lightning_gpuprof.reports.plan.trainer_code import trainer_code
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.plan import Answer, Plan, Question
from lightning_gpuprof.units import scaled

_MEMORY_REACH = 1.5  # times the largest GPU: a longer bar is cut, or those that fit would be too short to compare


class PlanBar(NamedTuple):
    """One plan's bar in a chart."""

    name: str
    setting: str
    fits: bool
    text: str
    segments: list[BarSegment]
    limit: float | None = None  # where the GPU's memory ends, as a percentage


class PlanChart(NamedTuple):
    """A chart of one figure, with a group of bars for each method."""

    title: str
    aside: str
    methods: list[list[PlanBar]]
    legend: dict[str, str]


def plan_page(answer: Answer, question: Question, view: View) -> str:
    """The whole page as HTML."""
    plans = answer.plans
    shown = shown_plans(plans, question, view)
    bests = first_of_each(plans, lambda plan: plan.method)
    by_method = [group for best in bests if (group := [plan for plan in shown if plan.method == best.method])]
    charts = [_rates(by_method, plans)] if plans[0].fits else []
    to_run = first_of_each([verdict.recommended(plans), *plans], lambda plan: plan.method)
    return render(
        "plan.html",
        model=answer.model,
        facts=[facts(answer), *dict.fromkeys(plan.device for plan in plans), "predicted"],
        sentence=verdict.sentence(answer),
        remarks=verdict.remarks(answer, question),
        charts=[*charts, _peaks(by_method, plans)],
        shown=ranked_table(answer, shown, "The best ways"),
        codes=[trainer_code(answer, plan) for plan in to_run if plan.fits],
        all_plans=ranked_table(answer, plans, f"All {len(plans)} plans") if len(shown) < len(plans) else None,
        notes=answer.notes,
    )


def _bar(plan: Plan, plans: list[Plan], text: str, segments: list[BarSegment], limit: float | None = None) -> PlanBar:
    sharding = f", {figures.SHARDING_NAMES[plan.sharding]}" if plan.gpus > 1 else ""
    return PlanBar(numbered(plan, plans), machine(plan) + sharding, plan.fits, text, segments, limit)


def _rates(by_method: list[list[Plan]], plans: list[Plan]) -> PlanChart:
    shown = [plan for group in by_method for plan in group]
    longest = max(rate(plan, FAST_LINKS) for plan in shown)
    unit = figures.rate_unit(plans)
    legend = {"step": "on slow links", "step idle": "on fast links"}

    def bar(plan: Plan) -> PlanBar:
        sure, text = rate(plan, SLOW_LINKS), figures.rate_text(plan)
        parts = {"step": sure, "step idle": rate(plan, FAST_LINKS) - sure}
        tip = f"{numbered(plan, plans)}\n{text} {unit}"
        segments = [BarSegment(kind, legend[kind], 100 * part / longest, tip) for kind, part in parts.items() if part]
        return _bar(plan, plans, text, segments)

    has_ranges = any(plan.step_time_range_s for plan in shown)
    bars = [list(map(bar, group)) for group in by_method]
    return PlanChart(
        unit.capitalize(), "of the whole job, by method; more is better", bars, legend if has_ranges else {}
    )


def _peaks(by_method: list[list[Plan]], plans: list[Plan]) -> PlanChart:
    shown = [plan for group in by_method for plan in group]
    largest_gpu = max(plan.capacity_bytes for plan in shown)
    longest = min(max(largest_gpu, *(plan.peak_bytes for plan in shown)), _MEMORY_REACH * largest_gpu)

    def bar(plan: Plan) -> PlanBar:
        peak, reserved, usable = (
            scaled(size, "B") for size in (plan.peak_bytes, plan.reserved_bytes, plan.capacity_bytes)
        )
        tip = f"{numbered(plan, plans)}\npeak {peak}, reserved {reserved} of {usable}"
        segment = BarSegment("saved", "peak", min(100, 100 * plan.peak_bytes / longest), tip)
        return _bar(plan, plans, peak, [segment], limit=round(100 * plan.capacity_bytes / longest, 2))

    bars = [list(map(bar, group)) for group in by_method]
    return PlanChart("Peak memory", "of one GPU; the line is at what it has usable", bars, {})
