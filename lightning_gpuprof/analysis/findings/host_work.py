"""Python, and other work on the host, that keeps the GPU waiting."""

import re
from collections.abc import Iterator

from lightning_gpuprof.analysis.findings.evidence import also_at
from lightning_gpuprof.analysis.findings.idle_time import IdleTime, host_s, in_runtime, place_of
from lightning_gpuprof.schema.diagnosis import StallSite
from lightning_gpuprof.schema.summary import Finding
from lightning_gpuprof.units import percent, seconds

_SHARE, _LEAST_S = 0.1, 3e-3  # of a step
_LEAST_IN_A_LIBRARY_S = 10e-3  # a trainer needs some milliseconds for each step
_SITES_WEIGHED = 20
_LOGGING = re.compile(r"tqdm|rich\.|wandb|tensorboard|mlflow|comet|neptune|loggers|progress|printer", re.IGNORECASE)
_LOG_LESS = (
    "Log and redraw less often: Lightning's log_every_n_steps and the progress bar's refresh_rate, or the Hugging "
    "Face Trainer's logging_steps."
)


def host_work(idle: IdleTime) -> Iterator[Finding]:
    """Profiling leaves plain Python as fast as it was, so its time counts in full, as far as the job idles."""
    times_s = _recurring_by_line(idle)
    least_s = max(_LEAST_S, _SHARE * idle.step_s)
    mendable = [site for site in times_s if _advice(site)]
    work_s = sum(times_s[site] for site in mendable)
    if (saves_s := min(work_s, idle.total_s)) >= least_s:
        worst, *others = mendable
        sources = [worst.source, *(site.source for site in others if times_s[site] >= _SHARE * work_s)]
        message = (
            f"Work on the host keeps the GPU waiting for {seconds(saves_s)}, {percent(saves_s / idle.step_s)} of "
            f"{idle.the_step()}{place_of(worst)}. {_advice(worst)}{also_at(sources)}"
        )
        yield Finding("host-work", message, layer=worst.layer, source=worst.source, saves_s=saves_s)
    in_a_library = next((site for site in times_s if site not in mendable), None)
    if in_a_library is not None:
        lost_s = min(times_s[in_a_library], idle.total_s)
        if lost_s >= max(least_s, _LEAST_IN_A_LIBRARY_S):
            message = f"The GPU waits {seconds(lost_s)} a step for a library{place_of(in_a_library)}."
            yield Finding("library-stall", f"{message} We know of no setting that shortens that.", level="note")


def _recurring_by_line(idle: IdleTime) -> dict[StallSite, float]:
    """Each line's seconds in a step, under the site where it takes longest. The longest line comes first."""
    longest = sorted((stall for stall in idle.stalls if stall.host_ns), key=host_s, reverse=True)
    sites: dict[object, StallSite] = {}
    for site in (*(stall.site for stall in longest[:_SITES_WEIGHED]), *idle.sites_between_steps()):
        sites.setdefault(_line(site), site)

    def time_s(site: StallSite) -> float:
        def is_on_its_line(other: StallSite) -> bool:
            return _line(other) == _line(site)

        return idle.recurring(is_on_its_line, host_s) + idle.between_steps_s(is_on_its_line)

    times_s = {site: time_s(site) for site in sites.values()}
    return {site: times_s[site] for site in sorted(times_s, key=times_s.__getitem__, reverse=True) if times_s[site]}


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
