"""The top of a run's report: what ran, and how fast."""

from lightning_gpuprof.reports.document import Text
from lightning_gpuprof.reports.run import prediction, whole_run
from lightning_gpuprof.reports.run.per_step import PerStep
from lightning_gpuprof.reports.run.step_parts import idle_by_cause
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Cost, Job, Summary
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.selection import format_numbers
from lightning_gpuprof.units import percent, scaled, seconds, times

_IDLE_CAUSES = 3


def headline(summary: Summary, view: View) -> Text:
    lines = {
        "Fits": _fits(summary),
        "Step time": _step_time(summary),
        "Update": whole_run.update(summary),
        "Throughput": _throughput(summary),
        "Padding": whole_run.padding(summary),
        "GPU idle": _idle(summary),
    }
    for phase in PASSES:
        cost = summary.phases[phase]
        may_have_run = cost.flops or cost.time_s or (cost.flops is None and cost.time_s is None)
        if phase == "forward" or may_have_run:
            lines[phase.capitalize()] = _pass_throughput(cost, PerStep(summary))
    lines["Peak"] = " ".join(whole_run.peak(summary.memory) or ())
    lines["Loss"] = whole_run.loss(summary.loss)
    lines["Wall time"] = whole_run.wall_time(summary.history)
    lines["Job"] = job(summary)
    lines["Timer"] = f"{summary.timer}: {measures_of(summary.timer).description}. A multiply-add is 2 FLOPs."
    if measures_of(summary.timer).predicts:
        lines["Timer"] = f"predicted, like all times and peaks here. {prediction.errors(summary.device.name)}"
    title = f"{summary.name}: {', '.join(facts(summary))}"
    return Text([f"{name:<10} {line}" for name, line in lines.items() if line], title)


def facts(summary: Summary) -> list[str]:
    """What ran, and where."""
    rank = f"rank {summary.rank} of {summary.job.world_size}" if summary.job.world_size > 1 else None
    stage = None if measures_of(summary.timer).predicts else summary.stage  # "fit" would read as "it fits"
    return list(filter(None, (stage, _steps(summary), rank, summary.device.name, summary.precision)))


def _steps(summary: Summary) -> str:
    if not measures_of(summary.timer).ran:
        return "prediction" if measures_of(summary.timer).predicts else "estimate"
    noun = "step" if len(summary.steps) == 1 else "steps"
    steps = f"{noun} {format_numbers(summary.steps)}"
    return f"{steps} (partial)" if summary.partial else steps


def _fits(summary: Summary) -> str | None:
    verdict = prediction.verdict(summary)
    return verdict and f"{verdict}: {prediction.room(summary)} ({prediction.FITS_MARK})"


def _step_time(summary: Summary) -> str | None:
    if measures_of(summary.timer).predicts and summary.step_time_s:
        return f"{seconds(summary.step_time_s)} ({prediction.step_time_mark(summary.device.name)})"
    profiled = summary.profiled_step_time_s
    if summary.step_time_s and summary.step_time_range_s:
        low, high = summary.step_time_range_s
        parts = [f"{seconds(summary.step_time_s)} unprofiled ({seconds(low)} to {seconds(high)})"]
        if summary.data_wait_s is not None:
            parts.append(f"data wait {seconds(summary.data_wait_s)}")
        if profiled:
            parts.append(f"profiled {seconds(profiled)} ({times(profiled / summary.step_time_s)})")
        return ", ".join(parts)
    if not measures_of(summary.timer).ran:
        return None
    return f"{seconds(profiled)} while profiled; unprofiled unknown" if profiled else "unknown"


def _throughput(summary: Summary) -> str:
    return ", ".join([*rates(summary), *(f"{name} {share}" for name, share in utilization(summary).items())])


def rates(figures: Summary | Job) -> list[str]:
    by_unit = {"tokens/s": figures.tokens_per_s, "samples/s": figures.samples_per_s}
    return [f"{scaled(rate)} {unit}" for unit, rate in by_unit.items() if rate]


def utilization(summary: Summary) -> dict[str, str]:
    """MFU and HFU, as far as they are known. ``+`` marks a lower bound."""
    complete = all(summary.phases[phase].complete for phase in PASSES)
    shares = {"MFU": summary.mfu, "HFU": summary.hfu}
    return {name: percent(share) + ("" if complete else "+") for name, share in shares.items() if share}


def _idle(summary: Summary) -> str | None:
    """The job's own share first: profiling slows the host, so the recorded steps idle for longer."""
    of_job, profiled = whole_run.idle_of_job(summary), _profiled_idle(summary)
    if of_job is None:
        return profiled
    return "; ".join(filter(None, ("{} of a step ({})".format(*of_job), profiled)))


def _profiled_idle(summary: Summary) -> str | None:
    by_cause = idle_by_cause(summary)
    if not by_cause or not summary.profiled_step_time_s:
        return None
    idle_s = sum(by_cause.values())
    causes = ", ".join(f"{cause} {seconds(time_s)}" for cause, time_s in list(by_cause.items())[:_IDLE_CAUSES])
    step = "profiled step" if measures_of(summary.timer).ran else "predicted step"
    return f"{seconds(idle_s)}, {percent(idle_s / summary.profiled_step_time_s)} of a {step}: {causes}"


def _pass_throughput(cost: Cost, per_step: PerStep) -> str:
    work = "FLOPs unknown" if cost.flops is None else per_step.flops(cost, "FLOP")
    if cost.time_s is None:
        return work
    if not cost.flops_per_s:
        return f"{work}, {per_step.time(cost)}"
    return f"{per_step.rate(cost, 'FLOP/s')}: {work_in_time(cost, per_step)}"


def work_in_time(cost: Cost, per_step: PerStep) -> str:
    """``3.00 GFLOP in 22.0 ms, 14% of peak``."""
    text = f"{per_step.flops(cost, 'FLOP')} in {per_step.time(cost)}"
    return text if cost.peak_share is None else f"{text}, {percent(cost.peak_share)} of peak"


def job(summary: Summary) -> str | None:
    """All ranks together, where there are several."""
    figures = summary.job
    if len(figures.ranks) < 2:
        return None
    known = [*rates(figures), *([scaled(figures.flops_per_s, "FLOP/s")] if figures.flops_per_s else [])]
    rate = f"{', '.join(known)} over" if known else "Rate unknown,"
    slowest = "" if figures.slowest_rank is None else f"; the slowest is rank {figures.slowest_rank}"
    if figures.straggler is not None:
        slowest = f"; rank {figures.straggler.rank} holds the others up ({figures.straggler.cause})"
    return f"{rate} {len(figures.ranks)} ranks{slowest}"
