"""The top of a run's report: what ran, and how fast. A terminal has a line for each figure, and a page a card."""

from collections.abc import Iterator
from typing import NamedTuple

from lightning_gpuprof.reports.cell import NOT_FINITE, SHARE, PerStep, cell, loss_value, peak_share_cell
from lightning_gpuprof.reports.document import Text
from lightning_gpuprof.reports.run import prediction
from lightning_gpuprof.reports.run.step_parts import idle_by_cause, parts_of_run
from lightning_gpuprof.reports.view import View, enclosing
from lightning_gpuprof.schema.compiled import common_ancestor
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Cost, History, Job, Summary
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.selection import format_numbers
from lightning_gpuprof.units import duration, percent, scaled, seconds, times

_CONTAINERS = frozenset({"Module", "ModuleDict", "ModuleList", "Sequential"})

_IDLE_CAUSES = 3
_THROUGHPUT, _MFU = "Throughput", "MFU"


class HeadlineFigure(NamedTuple):
    """One figure of the headline. A terminal writes its three parts in a line, and a page puts the value on a card."""

    title: str
    value: str  # a number, and after a space its unit; empty where no single one stands for the rest
    rest: str = ""  # the words that follow it, from the space or the punctuation on


def headline(summary: Summary, view: View) -> Text:
    """The headline as text, with a line for each figure. MFU joins the line of the other rates, if there is one."""
    lines: dict[str, str] = {}
    for title, value, rest in figures(summary):
        if title == _MFU and _THROUGHPUT in lines:
            lines[_THROUGHPUT] += f", {title} {value}{rest}"
        else:
            lines[title] = f"{title:<10} {value}{rest}"
    return Text(list(lines.values()), f"{summary.name}: {', '.join(facts(summary))}")


def figures(summary: Summary) -> list[HeadlineFigure]:
    """The figures that this run has, in order. To add one, write a function that returns it, and list it here."""
    known = (
        _fits(summary),
        _step_time(summary),
        _update_time(summary),
        _throughput(summary),
        _utilization(summary),
        _padding(summary),
        _idle(summary),
        *_passes(summary),
        _peak_memory(summary),
        _trainable(summary),
        _loss(summary),
        _wall_time(summary),
        _job_rates(summary),
        _timer(summary),
    )
    return [figure for figure in known if figure]


def facts(summary: Summary) -> list[str]:
    """What ran and where, as short phrases for the report's title."""
    rank = f"rank {summary.rank} of {summary.job.world_size}" if summary.job.world_size > 1 else None
    stage = None if measures_of(summary.timer).predicts else summary.stage  # "fit" would read as "it fits"
    known = (model_name(summary), stage, _steps(summary), rank, summary.device.name, summary.precision)
    return [fact for fact in known if fact]


def model_name(summary: Summary) -> str | None:
    """The class of the innermost module that holds all the work, and so not a wrapper's.

    It is None where the run's name already says it.
    """
    types = {row.name: row.type for row in summary.layers if row.type is not None}
    working = [row.name for row in summary.layers if row.name in types and (row.param_bytes or row.forward.flops)]
    holder = common_ancestor(working) if len(working) > 1 else ""
    classes = [types[name] for name in (holder, *enclosing(holder)) if name in types]
    name = next((name for name in classes if name not in _CONTAINERS), types.get(""))
    return None if name is None or name in summary.name else name


def _steps(summary: Summary) -> str:
    if not measures_of(summary.timer).ran:
        return "prediction" if measures_of(summary.timer).predicts else "estimate"
    noun = "step" if len(summary.steps) == 1 else "steps"
    steps = f"{noun} {format_numbers(summary.steps)}"
    return f"{steps} (partial)" if summary.partial else steps


def _sentence(title: str, words: str) -> HeadlineFigure:
    """A figure that is all words, and so has no card on a page."""
    return HeadlineFigure(title, "", words)


def _fits(summary: Summary) -> HeadlineFigure | None:
    verdict = prediction.verdict(summary)
    if verdict is None:
        return None
    return HeadlineFigure("Fits", verdict, f": {prediction.room(summary)} ({prediction.FITS_MARK})")


def _step_time(summary: Summary) -> HeadlineFigure | None:
    title, step_s, profiled = "Step time", summary.step_time_s, summary.profiled_step_time_s
    if not measures_of(summary.timer).ran:
        return HeadlineFigure(title, seconds(step_s), prediction.step_time_words(summary)) if step_s else None
    if not step_s:
        if not profiled:
            return _sentence(title, "unknown")
        return HeadlineFigure(title, seconds(profiled), " while profiled; unprofiled unknown")
    rest = " unprofiled"
    if summary.step_time_range_s:
        rest += " ({} to {})".format(*map(seconds, summary.step_time_range_s))
    if summary.data_wait_s is not None:
        rest += f", data wait {seconds(summary.data_wait_s)}"
    if profiled:
        rest += f", profiled {seconds(profiled)} ({times(profiled / step_s)})"
    return HeadlineFigure(title, seconds(step_s), rest)


def _update_time(summary: Summary) -> HeadlineFigure | None:
    if summary.steps_per_update == 1 or not summary.update_time_s:
        return None
    rest = f" for {summary.steps_per_update} steps; a step is one batch"
    return HeadlineFigure("Update", seconds(summary.update_time_s), rest)


def _throughput(summary: Summary) -> HeadlineFigure | None:
    rates = _rates(summary)
    if not rates:
        return None
    first, *others = rates
    mark = " (predicted)" if measures_of(summary.timer).predicts else ""
    return HeadlineFigure(_THROUGHPUT, first, "".join(f", {rate}" for rate in others) + mark)


def _rates(figures: Summary | Job) -> list[str]:
    by_unit = {"tokens/s": figures.tokens_per_s, "samples/s": figures.samples_per_s}
    return [f"{scaled(rate)} {unit}" for unit, rate in by_unit.items() if rate]


def _utilization(summary: Summary) -> HeadlineFigure | None:
    if not summary.mfu:
        return None
    misses_flops = not all(summary.phases[phase].complete for phase in PASSES)
    mfu, hfu = (cell(share, SHARE, is_lower_bound=misses_flops).text for share in (summary.mfu, summary.hfu))
    return HeadlineFigure(_MFU, mfu, f", HFU {hfu}" if summary.hfu else "")


def _padding(summary: Summary) -> HeadlineFigure | None:
    if not summary.padding_share:
        return None
    rest = " of the tokens"
    if summary.unpadded_tokens_per_s:
        rest += f"; {scaled(summary.unpadded_tokens_per_s)} tokens/s without it"
    return HeadlineFigure("Padding", percent(summary.padding_share), rest)


def _idle(summary: Summary) -> HeadlineFigure | None:
    """Leads with the unprofiled steps' share. Profiling slows the host, so the recorded steps idle for longer."""
    profiled = _profiled_idle(summary)
    if summary.idle_share is None or not summary.step_time_s or not measures_of(summary.timer).ran:
        return profiled
    rest = f" of a step ({seconds(summary.idle_share * summary.step_time_s)})"
    if profiled:
        rest += f"; {profiled.value}{profiled.rest}"
    return HeadlineFigure("GPU idle", percent(summary.idle_share), rest)


def _profiled_idle(summary: Summary) -> HeadlineFigure | None:
    by_cause = idle_by_cause(summary)
    if not by_cause or not summary.profiled_step_time_s:
        return None
    idle_s = sum(by_cause.values())
    causes = ", ".join(f"{cause} {seconds(time_s)}" for cause, time_s in list(by_cause.items())[:_IDLE_CAUSES])
    step = "profiled step" if measures_of(summary.timer).ran else "predicted step"
    share = percent(idle_s / summary.profiled_step_time_s)
    return HeadlineFigure("GPU idle", seconds(idle_s), f", {share} of a {step}: {causes}")


def _passes(summary: Summary) -> Iterator[HeadlineFigure]:
    for phase in PASSES:
        cost = summary.phases[phase]
        may_have_run = cost.flops or cost.time_s or (cost.flops is None and cost.time_s is None)
        if phase == "forward" or may_have_run:
            yield HeadlineFigure(phase.capitalize(), *_pass_throughput(cost, summary))


def _pass_throughput(cost: Cost, summary: Summary) -> tuple[str, str]:
    per_step = PerStep(summary)
    work, time = per_step.flops(cost, "FLOP"), per_step.time(cost)
    if cost.flops is None:
        return ("", "FLOPs unknown") if cost.time_s is None else (time, ", FLOPs unknown")
    if not cost.flops_per_s:
        return work, "" if cost.time_s is None else f", {time}"
    return per_step.rate(cost, "FLOP/s"), f": {work} in {time}{_of_peak(cost, summary)}"


def _of_peak(cost: Cost, summary: Summary) -> str:
    """The share of the peak. Where that is not simply the rate over one of the device's peaks, the words say so."""
    if cost.peak_share is None:
        return ""
    words = f", {peak_share_cell(cost).text} of peak"
    if len(set(summary.device.peak_flops_per_s.values())) > 1:
        words += " for its dtypes"
    return words if cost.executed_flops == cost.flops else f"{words}, by executed FLOPs"


def _peak_memory(summary: Summary) -> HeadlineFigure | None:
    memory = summary.memory
    if memory.highest_bytes is None:
        return None
    rest = " allocated in a step" if memory.run_peak_bytes is None else " in the whole run"
    if memory.peak_bytes and memory.peaks_outside_recording:
        rest += f"; the recorded steps reach only {scaled(memory.peak_bytes, 'B')}"
    return HeadlineFigure("Peak", scaled(memory.highest_bytes, "B"), rest)


def _trainable(summary: Summary) -> HeadlineFigure | None:
    """Only an estimate with no times shows the trainable parameters here, as its headline has room."""
    if measures_of(summary.timer).times or summary.trainable_params is None:
        return None
    return HeadlineFigure("Trainable", scaled(summary.trainable_params), " parameters")


def _loss(summary: Summary) -> HeadlineFigure | None:
    loss = summary.loss
    if loss is None:
        return None
    words = f"{loss_value(loss.first)} in the first tenth of the run, {loss_value(loss.last)} in the last"
    if not loss.finite and loss.first is not None and loss.last is not None:
        words += f"; {NOT_FINITE} in between"
    return _sentence("Loss", words)


def _wall_time(summary: Summary) -> HeadlineFigure | None:
    history = summary.history
    if history is None or not history.wall_s:
        return None
    shares = ", ".join(f"{part.name} {percent(part.time_s / history.wall_s)}" for part in parts_of_run(history))
    return _sentence("Wall time", f"{run_length(history)}: {shares}")


def run_length(history: History) -> str:
    """The run's length in words, such as ``12.3 s for 400 steps``."""
    return f"{duration(history.wall_s)} for {history.steps:,} {'step' if history.steps == 1 else 'steps'}"


def _job_rates(summary: Summary) -> HeadlineFigure | None:
    """The rates of all ranks together, where there are several and they were timed."""
    job = summary.job
    if len(job.ranks) < 2 or not measures_of(summary.timer).times:
        return None
    known = _rates(job)
    if job.flops_per_s:
        known.append(scaled(job.flops_per_s, "FLOP/s"))
    words = f"{', '.join(known)} over {len(job.ranks)} ranks" if known else f"Rate unknown, {len(job.ranks)} ranks"
    if job.straggler is not None:
        words += f"; rank {job.straggler.rank} holds the others up ({job.straggler.cause})"
    elif job.slowest_rank is not None:
        words += f"; the slowest is rank {job.slowest_rank}"
    return _sentence("Job", words)


def _timer(summary: Summary) -> HeadlineFigure:
    if measures_of(summary.timer).predicts:
        errors = prediction.errors(summary.device.name, *prediction.size_of_job(summary))
        return _sentence("Timer", f"predicted, like all times, rates and peaks here: nothing ran. {errors}")
    return _sentence("Timer", f"{summary.timer}: {measures_of(summary.timer).description}. A multiply-add is 2 FLOPs.")
