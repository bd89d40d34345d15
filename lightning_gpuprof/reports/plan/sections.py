"""The sections of a plan's report: the verdict, the ranked table, the Trainer's arguments and the notes."""

from lightning_gpuprof.reports.document import Block, Columns, Table, Text, cells_of, known_columns
from lightning_gpuprof.reports.plan import figures, verdict
from lightning_gpuprof.reports.plan.figures import first_of_each, machine
from lightning_gpuprof.reports.plan.trainer_code import trainer_code
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.plan import Answer, Plan, Question
from lightning_gpuprof.units import UNKNOWN, scaled

_FEW_ROWS, _MANY_ROWS = 5, 12


def plan_document(answer: Answer, question: Question, view: View) -> list[Block]:
    """The whole report, as blocks that any text format can lay out."""
    best = verdict.recommended(answer.plans)
    blocks: list[Block] = [Text([line]) for line in (verdict.sentence(answer), *verdict.remarks(answer, question))]
    blocks.append(ranked_table(answer, shown_plans(answer.plans, question, view), f"{answer.model}: {facts(answer)}"))
    if best.fits:
        blocks.append(trainer_code(answer, best))
    if answer.notes:
        blocks.append(Text([note.message for note in answer.notes], "Notes", bullets=True))
    return blocks


def facts(answer: Answer) -> str:
    """The model's size and its samples, for a title."""
    return f"{scaled(answer.params)} parameters, samples of {answer.sample}"


def shown_plans(plans: list[Plan], question: Question, view: View) -> list[Plan]:
    """The rows of the table: the plans that the text names, and the best of each method and of each machine.

    The best of each pair of method and machine is added if those are few, and a short table is filled up from the top.
    """
    if view.top is not None:
        return view.first(plans, default=0)
    plain = verdict.simpler(plans)
    shown = [*verdict.rivals(plans), *verdict.winners_by_links(plans).values()]
    shown += first_of_each(plans, lambda plan: plan.method) + first_of_each(plans, machine)
    shown += [plan for plan in plans if plan.as_written or plan is plain]
    if question.price:
        shown.append(verdict.cheapest(plans))
    if not plans[0].fits:
        shown.append(min(plans, key=figures.excess_bytes))
    pairs = first_of_each(plans, lambda plan: (plan.method, machine(plan)))
    if len(pairs) <= _MANY_ROWS:
        shown += pairs
    others = [plan for plan in plans if plan not in shown]
    shown += others[: max(0, _FEW_ROWS - len(plans) + len(others))]
    return [plan for plan in plans if plan in shown]


def numbered(plan: Plan, plans: list[Plan]) -> str:
    """A plan's label in tables and charts: its rank and its method."""
    return f"{plans.index(plan) + 1}. {plan.method}{'+ckpt' if plan.checkpointing else ''}"


def ranked_table(answer: Answer, shown: list[Plan], title: str) -> Table:
    """The table of the shown plans, without the columns that are unknown for all of them."""
    plans = answer.plans
    columns = known_columns(_columns(plans), shown)
    hidden = len(plans) - len(shown)
    return Table(title, list(columns), cells_of(columns, shown), footer=_footer(shown, plans), hidden=hidden)


def _columns(plans: list[Plan]) -> Columns[Plan]:
    has_one_device = len({plan.device for plan in plans}) == 1
    marked = _marked(plans)
    capacities = {_gigabytes(plan.capacity_bytes) for plan in plans}

    columns: Columns[Plan] = {
        "plan": lambda plan: numbered(plan, plans) + (" *" if plan in marked else ""),
        "GPUs": lambda plan: str(plan.gpus) if has_one_device else machine(plan),
        "sharding": lambda plan: figures.SHARDING_NAMES[plan.sharding] if plan.gpus > 1 else UNKNOWN,
        "fits": lambda plan: "yes" if plan.fits else "no",
        "batch": figures.batch_text,
    }
    if len(capacities) == 1:
        columns[f"peak GB\nof {capacities.pop()}"] = lambda plan: _gigabytes(plan.peak_bytes)
    else:
        columns["peak GB"] = lambda plan: f"{_gigabytes(plan.peak_bytes)} of {_gigabytes(plan.capacity_bytes)}"
    return columns | {
        f"job's\n{figures.rate_unit(plans)}": figures.rate_text,
        "hours": lambda plan: figures.total_text(plan, plan.hours),
        "cost": lambda plan: figures.total_text(plan, plan.cost),
    }


def _marked(plans: list[Plan]) -> list[Plan]:
    """The plans that get a star: the best of each method, where there are several methods."""
    bests = first_of_each(plans, lambda plan: plan.method)
    return [plan for plan in bests if plan.fits] if len(bests) > 1 else []


def _gigabytes(size: int) -> str:
    return figures.rounded(size / 1e9)


def _footer(shown: list[Plan], plans: list[Plan]) -> str:
    """Explain the marks and terms that this table uses."""
    has_ranges = any(plan.step_time_range_s for plan in shown)
    applies = {
        "* marks each method's best way, as the fastest method need not learn best.": bool(_marked(plans)),
        "ckpt is checkpointing.": any(plan.checkpointing for plan in shown),
        _precisions(shown): True,
        "Batch and peak are one GPU's.": any(plan.gpus > 1 for plan in shown),
        "A batch of A x B is accumulated B times.": any(plan.accumulate > 1 for plan in shown),
        "Ranges span slow and fast links, and the order is that on usual ones.": has_ranges,
        "All GPUs have the same price.": len({plan.device for plan in shown if plan.cost}) > 1,
        "To fit, the allocator needs some room above the peak.": any(not plan.fits for plan in shown),
    }
    return " ".join(line for line, is_true in applies.items() if is_true)


def _precisions(shown: list[Plan]) -> str:
    """Name each precision with the methods that have it, and with the GPUs where those decide."""
    precisions = list(dict.fromkeys(plan.precision for plan in shown))
    if len(precisions) == 1:
        return f"Precision: {precisions[0]}."
    devices = {plan.device for plan in shown}
    uses = []
    for precision in precisions:
        plans = [plan for plan in shown if plan.precision == precision]
        use = f"{precision} for {', '.join(dict.fromkeys(plan.method for plan in plans))}"
        if {plan.device for plan in plans} != devices:
            use += f" on the {', '.join(dict.fromkeys(map(figures.device_name, plans)))}"
        uses.append(use)
    return f"Precision: {'; '.join(uses)}."
