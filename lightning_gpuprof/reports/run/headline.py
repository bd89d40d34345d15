"""The top of a run's report: what ran, and how fast. A terminal has a line for each figure, and a page a card."""

from collections.abc import Iterator
from typing import NamedTuple

from lightning_gpuprof.reports.cell import SHARE, PerStep, cell, peak_share_cell
from lightning_gpuprof.reports.document import Text
from lightning_gpuprof.reports.run import prediction, whole_run
from lightning_gpuprof.reports.run.step_parts import idle_by_cause
from lightning_gpuprof.reports.view import View, enclosing
from lightning_gpuprof.schema.compiled import common_ancestor
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Cost, Job, Summary
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.selection import format_numbers
from lightning_gpuprof.units import percent, scaled, seconds, times

# MERGED
# Which model a run is of.


_CONTAINERS = frozenset({"Module", "ModuleDict", "ModuleList", "Sequential"})


def model_name(summary: Summary) -> str | None:
    """The class of the innermost module that holds all the work, so not a wrapper's. None if the run's name has it."""
    types = {row.name: row.type for row in summary.layers if row.type is not None}
    working = [row.name for row in summary.layers if row.name in types and (row.param_bytes or row.forward.flops)]
    holder = common_ancestor(working) if len(working) > 1 else ""
    classes = [types[name] for name in (holder, *enclosing(holder)) if name in types]
    name = next((name for name in classes if name not in _CONTAINERS), types.get(""))
    return None if name is None or name in summary.name else name


_IDLE_CAUSES = 3
_MFU = "MFU"


class HeadlineFigure(NamedTuple):
    title: str
    value: str  # a number, and after a space its unit; empty where no single one stands for the rest
    rest: str = ""  # the words that follow it, from the space or the punctuation on


def headline(summary: Summary, view: View) -> Text:
    lines: list[str] = []
    for title, value, rest in figures(summary):
        if title == _MFU and rates(summary):  # it goes on the line of the other rates
            lines[-1] += f", {title} {value}{rest}"
        else:
            lines.append(f"{title:<10} {value}{rest}")
    return Text(lines, f"{summary.name}: {', '.join(facts(summary))}")


def figures(summary: Summary) -> list[HeadlineFigure]:
    known = (
        _fits(summary),
        _step_time(summary),
        _figure("Update", whole_run.update(summary)),
        _throughput(summary),
        _utilization(summary),
        _figure("Padding", whole_run.padding(summary)),
        _idle(summary),
        *_passes(summary),
        _figure("Peak", whole_run.peak(summary.memory)),
        _trainable(summary),
        _sentence("Loss", whole_run.loss(summary.loss)),
        _sentence("Wall time", whole_run.wall_time(summary.history)),
        _sentence("Job", _job_rates(summary)),
        _sentence("Timer", _timer(summary)),
    )
    return [figure for figure in known if figure]


def _figure(title: str, value_and_words: tuple[str, str] | None) -> HeadlineFigure | None:
    return value_and_words and HeadlineFigure(title, value_and_words[0], f" {value_and_words[1]}")


def _sentence(title: str, words: str | None) -> HeadlineFigure | None:
    return HeadlineFigure(title, "", words) if words else None


def _timer(summary: Summary) -> str:
    if measures_of(summary.timer).predicts:
        errors = prediction.errors(summary.device.name, *prediction.size_of_job(summary))
        return f"predicted, like all times, rates and peaks here: nothing ran. {errors}"
    return f"{summary.timer}: {measures_of(summary.timer).description}. A multiply-add is 2 FLOPs."


def facts(summary: Summary) -> list[str]:
    """What ran, and where."""
    rank = f"rank {summary.rank} of {summary.job.world_size}" if summary.job.world_size > 1 else None
    stage = None if measures_of(summary.timer).predicts else summary.stage  # "fit" would read as "it fits"
    return list(
        filter(None, (model_name(summary), stage, _steps(summary), rank, summary.device.name, summary.precision))
    )


def _steps(summary: Summary) -> str:
    if not measures_of(summary.timer).ran:
        return "prediction" if measures_of(summary.timer).predicts else "estimate"
    noun = "step" if len(summary.steps) == 1 else "steps"
    steps = f"{noun} {format_numbers(summary.steps)}"
    return f"{steps} (partial)" if summary.partial else steps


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


def _throughput(summary: Summary) -> HeadlineFigure | None:
    if not rates(summary):
        return None
    first, *others = rates(summary)
    mark = " (predicted)" if measures_of(summary.timer).predicts else ""
    return HeadlineFigure("Throughput", first, "".join(f", {rate}" for rate in others) + mark)


def rates(figures: Summary | Job) -> list[str]:
    by_unit = {"tokens/s": figures.tokens_per_s, "samples/s": figures.samples_per_s}
    return [f"{scaled(rate)} {unit}" for unit, rate in by_unit.items() if rate]


def _utilization(summary: Summary) -> HeadlineFigure | None:
    if not summary.mfu:
        return None
    misses_flops = not all(summary.phases[phase].complete for phase in PASSES)
    mfu, hfu = (cell(share, SHARE, is_lower_bound=misses_flops).text for share in (summary.mfu, summary.hfu))
    return HeadlineFigure(_MFU, mfu, f", HFU {hfu}" if summary.hfu else "")


def _idle(summary: Summary) -> HeadlineFigure | None:
    """The job's own share first: profiling slows the host, so the recorded steps idle for longer."""
    of_job, profiled = whole_run.idle_of_job(summary), _profiled_idle(summary)
    if of_job is None:
        return profiled
    share, time = of_job
    return HeadlineFigure(
        "GPU idle", share, f" of a step ({time})" + (f"; {profiled.value}{profiled.rest}" if profiled else "")
    )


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
    """Where the share is not the rate over one of the device's peaks, it says what it is."""
    if cost.peak_share is None:
        return ""
    words = f", {peak_share_cell(cost).text} of peak"
    if len(set(summary.device.peak_flops_per_s.values())) > 1:
        words += " for its dtypes"
    return words if cost.executed_flops == cost.flops else f"{words}, by executed FLOPs"


def _trainable(summary: Summary) -> HeadlineFigure | None:
    """An estimate with no times has room for them."""
    if measures_of(summary.timer).times or summary.trainable_params is None:
        return None
    return HeadlineFigure("Trainable", scaled(summary.trainable_params), " parameters")


def _job_rates(summary: Summary) -> str | None:
    """All ranks together, where there are several, and times."""
    figures = summary.job
    if len(figures.ranks) < 2 or not measures_of(summary.timer).times:
        return None
    known = [*rates(figures), *([scaled(figures.flops_per_s, "FLOP/s")] if figures.flops_per_s else [])]
    rate = f"{', '.join(known)} over" if known else "Rate unknown,"
    slowest = "" if figures.slowest_rank is None else f"; the slowest is rank {figures.slowest_rank}"
    if figures.straggler is not None:
        slowest = f"; rank {figures.straggler.rank} holds the others up ({figures.straggler.cause})"
    return f"{rate} {len(figures.ranks)} ranks{slowest}"
