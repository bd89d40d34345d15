"""Python, and other work on the host, that keeps the GPU waiting."""

import re
from collections.abc import Iterator

from lightning_gpuprof.analysis.findings.evidence import also_at
from lightning_gpuprof.analysis.findings.idle_time import IdleTime, PeriodicSlowness, host_s, in_runtime, place_of
from lightning_gpuprof.schema.diagnosis import StallSite
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.selection import format_ranges
from lightning_gpuprof.units import percent, seconds

_HOST_WORK_SHARE, _LEAST_HOST_WORK_S = 0.1, 3e-3  # of a step
_LEAST_IN_A_LIBRARY_S = 10e-3  # a trainer needs some milliseconds for each step
_LINES_WEIGHED = 20
_IN_EVERY_STEP = 0.8  # of a line's longest time, for its mean
_LOGGING = re.compile(r"tqdm|rich\.|wandb|tensorboard|mlflow|comet|neptune|loggers|progress|printer", re.IGNORECASE)
_LOG_LESS = (
    "Log and redraw less often: Lightning's log_every_n_steps and the progress bar's refresh_rate, or the Hugging "
    "Face Trainer's logging_steps."
)


def host_work(summary: Summary, idle: IdleTime) -> Iterator[Finding]:
    """Profiling leaves plain Python as fast as it was, so its time counts in full, as far as the job idles."""
    times_s, idle_s, periodic = _recurring_by_line(idle), idle.with_slow_steps_s, idle.periodic
    of_slow_steps = None if periodic is None else _line_of_slow_steps(periodic, idle, times_s)
    if periodic is not None and of_slow_steps is not None:
        times_s = {site: time_s for site, time_s in times_s.items() if _line(site) != _line(of_slow_steps)}
        times_s[of_slow_steps] = periodic.each_step_s
    elif (
        periodic is not None
        and periodic.each_step_s >= _HOST_WORK_SHARE * idle.step_s
        and not periodic.is_among(summary.steps)
    ):
        yield _unexplained(periodic)
    longest_first = sorted(times_s, key=times_s.__getitem__, reverse=True)
    mendable = [site for site in longest_first if _host_work_advice(site)]
    work_s, least_s = sum(times_s[site] for site in mendable), max(_LEAST_HOST_WORK_S, _HOST_WORK_SHARE * idle.step_s)
    if (saves_s := min(work_s, idle_s)) >= least_s:
        worst, *others = mendable
        how_often = f" {_at_intervals(periodic)}" if periodic is not None and worst is of_slow_steps else ""
        sources = [worst.source, *(site.source for site in others if times_s[site] >= _HOST_WORK_SHARE * work_s)]
        message = (
            f"Work on the host keeps the GPU waiting for {seconds(saves_s)}, {percent(saves_s / idle.step_s)} of "
            f"{idle.the_step()}{place_of(worst)}.{how_often} {_host_work_advice(worst)}{also_at(sources)}"
        )
        yield Finding("host-work", message, layer=worst.layer, source=worst.source, saves_s=saves_s)
    in_a_library = next((site for site in longest_first if site not in mendable), None)
    if in_a_library and (lost_s := min(times_s[in_a_library], idle_s)) >= max(least_s, _LEAST_IN_A_LIBRARY_S):
        message = f"The GPU waits {seconds(lost_s)} a step for a library{place_of(in_a_library)}."
        yield Finding("library-stall", f"{message} We know of no setting that shortens that.", level="note")


def _recurring_by_line(idle: IdleTime) -> dict[StallSite, float]:
    """Each line's seconds in a step, under the site where it takes longest."""
    sites: dict[object, StallSite] = {}
    for stall in sorted(idle.host_work(), key=host_s, reverse=True):
        sites.setdefault(_line(stall.site), stall.site)

    def of_its_line_s(site: StallSite) -> float:
        def is_on_its_line(other: StallSite) -> bool:
            return _line(other) == _line(site)

        return idle.recurring(is_on_its_line, host_s) + idle.between_steps(is_on_its_line, host_s)

    times_s = {site: of_its_line_s(site) for site in list(sites.values())[:_LINES_WEIGHED]}
    return {site: time_s for site, time_s in times_s.items() if time_s}


def _line_of_slow_steps(
    periodic: PeriodicSlowness, idle: IdleTime, recurring_s: dict[StallSite, float]
) -> StallSite | None:
    """The recorded host work that is about as long as a periodic slowness, and does not run in every step."""
    usual_s = {_line(site): time_s for site, time_s in recurring_s.items()}
    longest = max(idle.host_work(), key=host_s, default=None)
    if longest is None or host_s(longest) < periodic.extra_s / 2:
        return None
    is_in_every_step = usual_s.get(_line(longest.site), 0) > _IN_EVERY_STEP * host_s(longest)
    return None if is_in_every_step else longest.site


def _unexplained(periodic: PeriodicSlowness) -> Finding:
    steps = format_ranges((periodic.example,))
    message = f'{_at_intervals(periodic)} The recorded steps do not show why: record it, as with steps="{steps}".'
    return Finding("slow-steps", message, level="note")


def _at_intervals(periodic: PeriodicSlowness) -> str:
    return f"Once in {periodic.interval} steps, the job takes {seconds(periodic.extra_s)} longer."


def _line(site: StallSite) -> tuple[object, ...]:
    return (site.between, site.operator) if site.source is None else site.line


def _host_work_advice(site: StallSite) -> str | None:
    """None where the work is a library's own."""
    if in_runtime(site) and re.search("Free|Malloc", site.operator):
        return (
            "Memory goes back to the driver in every step. Remove any torch.cuda.empty_cache(); if the card is nearly "
            "full, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        )
    if site.library:
        return _LOG_LESS if _LOGGING.search(site.function) else None
    if in_runtime(site):
        return None
    advice = "Do it less often, or leave it out. Work on the data belongs in the DataLoader's workers."
    return advice if site.source else f"{advice} GPUProfiler, or a trace with with_stack=True, names the line."
