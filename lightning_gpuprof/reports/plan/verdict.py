"""The sentence that opens a plan's report, and the few that follow it."""

from lightning_gpuprof.analysis.flops.known_gpus import find_gpu
from lightning_gpuprof.reports.plan.figures import (
    FAST_LINKS,
    SLOW_LINKS,
    batch_text,
    excess_bytes,
    first_of_each,
    kind,
    machine,
    method_name,
    misfit,
    rate,
    rate_text,
    rate_unit,
    total_text,
    way,
)
from lightning_gpuprof.reports.run.prediction import FITS_MARK, step_time_mark
from lightning_gpuprof.schema.plan import SHARDINGS, Answer, Plan, Question, Recipe
from lightning_gpuprof.units import percent, scaled

_RIVALS = 2  # the opening sentence has room for no more losing plans
_TIE = 0.01  # a plan within this share of the winner's rate is as fast
_TELLING = 0.2  # a cause is named if it explains this much of the gap
_MANY_MORE = 1.2  # times as many weights, or samples in a batch
_NEARLY = 0.95  # a plan with this share of the winner's rate is nearly as fast
_LARGE_UPDATE = 1024  # few recipes take more samples in one update


def sentence(answer: Answer) -> str:
    """Name the fastest plan with its figures, and say why its nearest rivals lose."""
    best = answer.plans[0]
    if not best.fits:
        nearest = min(answer.plans, key=excess_bytes)
        return (
            f"No way that was tried fits ({FITS_MARK}): even the nearest, {way(nearest)} on {machine(nearest)} "
            f"at batch {batch_text(nearest)}, {misfit(nearest)}."
        )
    figures = f"{rate_text(best, ' to ')} {rate_unit([best])}"
    if best.hours is not None:
        figures += f", for {total_text(best, best.hours, ' to ')} hours"
    if best.cost is not None:
        figures += f" and a cost of {total_text(best, best.cost, ' to ')}"
    opening = (
        f"The fastest way is {way(best)} on {machine(best)} at batch {batch_text(best)}: "
        f"{figures} ({step_time_mark(best.device, best.gpus, best.nodes)})"
    )
    losers = rivals(answer.plans)
    reasons = [_why_it_loses(rival, best, answer.recipes) for rival in losers]
    if any(plan.fits for plan in losers) and any(plan.step_time_range_s for plan in (best, *losers)):
        reasons[0] = f"on usual links, {reasons[0]}"
    return "; ".join([opening, *reasons]) + "."


def rivals(plans: list[Plan]) -> list[Plan]:
    """The losing plans to name: the best of the other methods and, if those are few, others of the winner's method."""
    best, *others = plans
    own = [plan for plan in others if plan.method == best.method]
    methods = first_of_each(plans, lambda plan: plan.method)[1:]
    machines = first_of_each([best, *own], machine)[1:]
    settings = [plan for plan in own if machine(plan) == machine(best)]
    if len(methods) > _RIVALS:  # the runner-up, and the one that loses most
        return [methods[0], methods[-1]]
    return first_of_each([*methods, *machines[:1], *settings, *machines], id)[:_RIVALS]


def _why_it_loses(rival: Plan, best: Plan, recipes: dict[str, Recipe]) -> str:
    name = way(rival) if machine(rival) == machine(best) else f"{way(rival)} on {machine(rival)}"
    if name == way(best):
        name += f" at batch {batch_text(rival)}"
    if not rival.fits:
        return f"{name} {misfit(rival)}"
    loss = 1 - rate(rival) / rate(best)
    if loss < _TIE:
        return f"{name} is as fast"
    causes = " and ".join(_causes(rival, best, recipes)[:2])
    return f"{name} reaches {percent(1 - loss)} of that rate" + (f", as it {causes}" if causes else "")


def _causes(rival: Plan, best: Plan, recipes: dict[str, Recipe]) -> list[str]:
    """Why a rival takes longer for a sample, the largest cause first: fewer GPUs, communication, or more work."""
    rival_waits, rival_computes = _gpu_seconds_per_sample(rival)
    best_waits, best_computes = _gpu_seconds_per_sample(best)
    waiting = percent(rival_waits / (rival_waits + rival_computes))
    parts = [
        ((best_waits + best_computes) * (best.gpus / rival.gpus - 1), ["has fewer GPUs"]),
        (rival_waits - best_waits, [f"waits on communication for {waiting} of a step"]),
        (rival_computes - best_computes, _more_work(rival, best, recipes)),
    ]
    least = _TELLING * sum(gap for gap, _ in parts)
    return [cause for gap, causes in sorted(parts, reverse=True) if gap > max(least, 0) for cause in causes]


def _gpu_seconds_per_sample(plan: Plan) -> tuple[float, float]:
    """Split a GPU's time for one sample into exposed communication and the rest."""
    waits = plan.exposed_communication_s or 0.0
    return waits / plan.batch, ((plan.step_time_s or 0.0) - waits) / plan.batch


def _more_work(rival: Plan, best: Plan, recipes: dict[str, Recipe]) -> list[str]:
    """The reasons why the rival computes for longer than the winner. A new reason is one more entry here."""
    recipe, best_recipe = (recipes[method_name(plan)] for plan in (rival, best))
    adds_adapters = bool(recipe.adapted) and not best_recipe.adapted
    applies = {
        "has a slower GPU": rival.device != best.device,
        "runs backward through more blocks": recipe.blocks_in_backward > _MANY_MORE * best_recipe.blocks_in_backward,
        "recomputes activations": rival.checkpointing and not best.checkpointing,
        "dequantises its weights": kind(rival) == "qlora" and kind(best) != "qlora",
        "normalises its adapted weights": kind(rival) == "dora" and kind(best) != "dora",
        "also runs adapters": adds_adapters,
        f"trains {scaled(rival.trainable_params)} weights against {scaled(best.trainable_params)}": (
            rival.trainable_params > _MANY_MORE * best.trainable_params and not adds_adapters
        ),
        "keeps part of its work in float32": _uses_float32(rival) and not _uses_float32(best),
    }
    causes = [cause for cause, is_true in applies.items() if is_true]
    return causes or (["has a smaller batch"] if best.batch > _MANY_MORE * rival.batch else [])


def _uses_float32(plan: Plan) -> bool:
    """Autocast keeps some operators in float32. FSDP does without autocast, as it gathers in half precision."""
    return plan.precision == "32-true" or (plan.precision.endswith("-mixed") and plan.sharding != "fsdp")


def cheapest(plans: list[Plan]) -> Plan:
    """The plan with the highest rate for each GPU, since all GPUs have the same price."""
    return max(plans, key=_rate_per_gpu)


def _rate_per_gpu(plan: Plan) -> float:
    return rate(plan) / plan.gpus


def simpler(plans: list[Plan]) -> Plan | None:
    """A plan that is nearly as fast as the first on the same GPUs, without its sharding or its 4-bit weights."""
    best = plans[0]

    def is_plain(plan: Plan) -> bool:
        return plan.sharding in SHARDINGS[:2] and kind(plan) != "qlora"

    if is_plain(best) or not best.fits:
        return None
    alike = (plan for plan in plans if machine(plan) == machine(best) and plan.method == best.method.removeprefix("q"))
    return next((plan for plan in alike if is_plain(plan) and rate(plan) >= _NEARLY * rate(best)), None)


def recommended(plans: list[Plan]) -> Plan:
    """The plan to print code for: the fastest, unless sharding or 4-bit weights gain it next to nothing."""
    plain = simpler(plans)
    return plain if plain and rate(plain) >= (1 - _TIE) * rate(plans[0]) else plans[0]


def winners_by_links(plans: list[Plan]) -> dict[str, Plan]:
    """The plans that beat the first where the links are not as guessed."""
    winners = {}
    for name, links in (("slow", SLOW_LINKS), ("fast", FAST_LINKS)):
        winner = max(plans, key=lambda plan: rate(plan, links))
        if rate(winner, links) > (1 + _TIE) * rate(plans[0], links):
            winners[name] = winner
    return winners


def remarks(answer: Answer, question: Question) -> list[str]:
    """The sentences after the first, each of which appears only where it applies."""
    plans = answer.plans
    if not plans[0].fits:
        return [_what_would_help(answer)]

    def named(plan: Plan) -> str:
        return f"plan {plans.index(plan) + 1} ({way(plan)} on {machine(plan)})"

    lines = [_as_written(plan, plans) for plan in plans if plan.as_written]
    if plain := simpler(plans):
        outcome = f"reaches {percent(rate(plain) / rate(plans[0]))} of that rate"
        if plain is recommended(plans):
            outcome = "is as fast, so the arguments below are for it"
        lines.append(f"A simpler way, {named(plain)}, {outcome}.")
    if winners := winners_by_links(plans):
        wins = ", and ".join(f"on {links} ones {named(plan)} wins" for links, plan in winners.items())
        lines.append(f"The winner depends on the links between the GPUs, whose rate is a guess: {wins}.")
    if question.price and (thriftiest := cheapest(plans)) is not plans[0]:
        line = f"The cheapest is {named(thriftiest)}"
        if thriftiest.cost is None:
            lines.append(f"{line}, by {percent(1 - _rate_per_gpu(plans[0]) / _rate_per_gpu(thriftiest))} a sample.")
        else:
            cost, hours = (total_text(thriftiest, total, " to ") for total in (thriftiest.cost, thriftiest.hours))
            lines.append(f"{line}, at a cost of {cost} for {hours} hours.")
    update = plans[0].batch * plans[0].gpus
    if update > _LARGE_UPDATE and question.global_batch is None and answer.trainer is None:
        lines.append(
            f"Plan 1 has {update:,} samples in an update, as each GPU takes the largest batch that fits. "
            "If your recipe needs fewer, give --global-batch."
        )
    return lines


def _as_written(plan: Plan, plans: list[Plan]) -> str:
    line = f"Your script as it is, on {machine(plan)}, is plan {plans.index(plan) + 1}"
    if plan is plans[0]:
        return f"{line}."
    outcome = f"reaches {percent(rate(plan) / rate(plans[0]))} of the fastest rate" if plan.fits else misfit(plan)
    return f"{line}: it {outcome}."


def _what_would_help(answer: Answer) -> str:
    """Where nothing fits, list the remedies that were not tried."""
    plans = answer.plans
    nearest = min(plans, key=excess_bytes)
    tried_4_bits = any(kind(plan) == "qlora" for plan in plans)
    has_bfloat16 = bool(find_gpu(nearest.device).peaks.for_dtype("bfloat16"))
    gpus = 2 * max(plan.gpus for plan in plans)
    while gpus * nearest.capacity_bytes < nearest.gpus * nearest.peak_bytes:
        gpus *= 2
    helps = {
        "less fragmentation (PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True)": (
            nearest.peak_bytes < nearest.capacity_bytes
        ),
        "4-bit weights (--methods qlora)": not tried_4_bits,
        "checkpointing (a method with +checkpointing)": not any(plan.checkpointing for plan in plans),
        "half precision (--precision bf16-true)": has_bfloat16 and nearest.precision not in ("bf16-true", "16-true"),
        f"more GPUs to shard over (--gpus {gpus} or more)": True,
        "a GPU with more memory (--device)": True,
        f"samples smaller than {answer.sample}": True,
    }
    *others, last = (way_out for way_out, is_untried in helps.items() if is_untried)
    return f"What would help: {', '.join(others)} or {last}."
