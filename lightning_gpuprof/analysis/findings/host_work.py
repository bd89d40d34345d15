"""Python, and other work on the host, that keeps the GPU waiting."""

import re
from collections.abc import Iterator
from operator import attrgetter

from lightning_gpuprof.analysis.findings.evidence import also_at
from lightning_gpuprof.analysis.findings.idle_time import IdleTime, Sites, in_runtime, place_of
from lightning_gpuprof.schema.diagnosis import StallSite
from lightning_gpuprof.schema.summary import Finding
from lightning_gpuprof.units import percent, seconds

_SHARE, _LEAST_S = 0.1, 3e-3  # of a step
_LEAST_IN_A_LIBRARY_S = 10e-3  # a trainer needs some milliseconds for each step
_LINES_WEIGHED = 20
_LOGGING = re.compile(r"tqdm|rich\.|wandb|tensorboard|mlflow|comet|neptune|loggers|progress|printer", re.IGNORECASE)
_LOG_LESS = (
    "Log and redraw less often: Lightning's log_every_n_steps and the progress bar's refresh_rate, or the Hugging "
    "Face Trainer's logging_steps."
)


def host_work(idle: IdleTime) -> Iterator[Finding]:
    """Profiling leaves plain Python as fast as it was, so its time counts in full, as far as the job idles."""
    longest = sorted((stall for stall in idle.stalls if stall.host_ns), key=attrgetter("host_ns"), reverse=True)
    sites = [stall.site for stall in longest[:_LINES_WEIGHED]] + idle.sites_between_steps()

    def time_s(matches: Sites) -> float:
        return idle.recurring_s(matches, attrgetter("host_ns")) + idle.between_steps_s(matches)

    lines = {_line(site): site for site in reversed(sites)}
    times_s = {site: time_s(lambda other, line=line: _line(other) == line) for line, site in lines.items()}  # type: ignore[misc]
    recurring = sorted(filter(times_s.__getitem__, times_s), key=times_s.__getitem__, reverse=True)
    least_s = max(_LEAST_S, _SHARE * idle.step_s)
    mendable = [site for site in recurring if _advice(site)]
    work_s = sum(times_s[site] for site in mendable)
    if (saves_s := min(work_s, idle.total_s)) >= least_s:
        worst = mendable[0]
        where = place_of(worst, "It is " if len(mendable) == 1 else "The longest part is ")
        message = (
            f"Work on the host keeps the GPU waiting for {seconds(saves_s)}, "
            f"{percent(saves_s / idle.step_s)} of {idle.the_step()}. {where}. {_advice(worst)}"
            f"{also_at([site.source for site in mendable if site is worst or times_s[site] >= _SHARE * work_s])}"
        )
        yield Finding("host-work", message, layer=worst.layer, source=worst.source, saves_s=saves_s)
    for site in recurring:
        if not _advice(site) and (lost_s := min(times_s[site], idle.total_s)) >= max(least_s, _LEAST_IN_A_LIBRARY_S):
            message = f"The GPU waits for {seconds(lost_s)} of a step while the host is{place_of(site)}."
            yield Finding("library-stall", f"{message} We know of no setting that shortens that.", level="note")
            return


def _line(site: StallSite) -> tuple[object, ...]:
    """One line may run in many layers, and call many functions."""
    if site.source is None:
        return site.between, site.operator
    return site.source, site.library and site.function


def _advice(site: StallSite) -> str | None:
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
    advice = "Do it only every so many steps, move it into the DataLoader's workers, or do it on the GPU."
    return advice if site.source else f"{advice} GPUProfiler, or a trace with with_stack=True, names the line."
