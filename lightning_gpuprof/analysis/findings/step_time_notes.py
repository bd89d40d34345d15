"""What to know of the steady steps, and of the figures that are taken over them."""

from collections.abc import Iterator

from lightning_gpuprof.analysis.totals.costs import CostCalculator
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.steady_steps import ENOUGH_STEPS, steady_cycles, steps_in
from lightning_gpuprof.analysis.totals.throughput import Throughput
from lightning_gpuprof.schema.records import CUPTI_REMEDY
from lightning_gpuprof.schema.summary import Summary
from lightning_gpuprof.units import percent, plural, seconds

_NOTABLE_WAIT_SHARE = 0.05


def on_steady_steps(summary: Summary, run: RankRun) -> Iterator[tuple[str, str]]:
    if not run.periods:  # no live run of this format
        return
    if run.progress.is_running:
        last = run.periods[-1].first_step + run.periods[-1].steps - 1
        yield "unfinished", f"The run is still going, or was killed. Its history is saved up to step {last:,}."
    yield from _on_length(run)
    yield from _on_cupti(run)
    yield from _on_data(summary, run)
    throughput = Throughput(run, CostCalculator(run))
    if throughput.work_differs:
        yield (
            "work-differs",
            "The recorded steps do other work than the rest of the run, as when layers are unfrozen or the model "
            "changes, so MFU and the idle share are unknown. Record steps all through the run, with 'every'.",
        )
    elif throughput.work_is_open:
        yield (
            "work-differs",
            "The model's inputs vary in size, each by itself, and the recorded steps do not tell what each costs. "
            "So MFU and the idle share are unknown. Record more steps.",
        )


def _on_length(run: RankRun) -> Iterator[tuple[str, str]]:
    steps, prefetched = steps_in(steady_cycles(run)), run.progress.prefetched
    enough = max(ENOUGH_STEPS, 2 * prefetched)
    if steps >= enough or not (steps or prefetched):
        return
    if steps:
        what = f"The step time is of only {plural(steps, 'unprofiled step')}"
    else:
        what = f"The unprofiled steps may all have lived off the {prefetched} batches that were prefetched"
    advice = f"Let it run {2 * enough} steps past the selected ones."
    yield "short-run", f"The run is too short for a steady step time. {what}. {advice}"


def _on_cupti(run: RankRun) -> Iterator[tuple[str, str]]:
    if (slowdown := run.progress.slowdown) is None or not (cycles := steady_cycles(run)):
        return
    cost_ns = slowdown.after_ns - slowdown.before_ns
    if cycles[0].with_cupti:
        counted = "are of later steps with that share taken off, as those before it are too few to stand for the run"
    else:
        counted = f"are of {plural(steps_in(cycles), 'step')} before it"
    yield (
        "cupti-attached",
        f"torch leaves CUPTI attached, and steps after the window were {percent(cost_ns / slowdown.before_ns)} "
        f"({seconds(cost_ns / 1e9)}) slower. The step time and the rates {counted}. {CUPTI_REMEDY}",
    )


def _on_data(summary: Summary, run: RankRun) -> Iterator[tuple[str, str]]:
    step_s, wait_s, fetched = summary.step_time_s, summary.data_wait_s, run.tally.sum.fetched_batches
    if step_s and wait_s is None:
        yield (
            "data-wait-inferred",
            "The batches come from no DataLoader, and an evaluation or a checkpoint follows each update. "
            "The wait for them is unknown, and the step time may lack it.",
        )
    elif step_s and wait_s and not run.progress.has_loader and wait_s > _NOTABLE_WAIT_SHARE * step_s:
        message = "The batches come from no DataLoader, so the data wait is all the time between two steps."
        yield "data-wait-inferred", message
    if fetched is not None and fetched != len(summary.steps):
        held = f"{fetched}, and a step is given the time of one" if fetched else "none, so their time is unknown"
        yield (
            "fetched-ahead",
            "The Trainer fetches and copies the batches of a whole update in its first step. "
            f"The recorded steps hold {held}.",
        )
