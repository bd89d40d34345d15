"""Rules for a GPU that waits for the host: for its data, for the launches of its kernels, or for slow Python."""

import re
from collections.abc import Iterator

from lightning_gpuprof.analysis.attribution.syncs import is_sync
from lightning_gpuprof.analysis.findings.evidence import NOISE_S, also_at, busy_s, per_recorded_step
from lightning_gpuprof.analysis.findings.idle_time import (
    IdleTime,
    PeriodicSlowness,
    anywhere,
    caused_by,
    host_s,
    in_runtime,
    place_of,
    waited_s,
)
from lightning_gpuprof.analysis.findings.optimizer import waiting_for_a_loop_s
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.diagnosis import StallSite, summed_stalls
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.selection import format_ranges
from lightning_gpuprof.units import percent, seconds

_INPUT_SHARE = 0.25  # of a step, in the wait for data
_FAST_SUPPLY = 0.5  # of a step: workers that deliver a batch in less time are not what limits it
_IDLE_SHARE, _PROFILED_IDLE_SHARE = 0.4, 0.3  # of a step, in gaps that wait for a launch
_REST_SHARE = 0.1  # of the step, in recorded gaps outside an unfused optimizer
_SHORT_KERNEL_S, _MANY_KERNELS = 100e-6, 20

_HOST_WORK_SHARE, _LEAST_HOST_WORK_S = 0.1, 3e-3  # of a step
_LEAST_IN_A_LIBRARY_S = 10e-3  # a trainer needs some milliseconds for each step
_LINES_WEIGHED = 20
_IN_EVERY_STEP = 0.8  # a line runs in every step if its mean is this share of its longest time
_LOGGING = re.compile(r"tqdm|rich\.|wandb|tensorboard|mlflow|comet|neptune|loggers|progress|printer", re.IGNORECASE)
_LOG_LESS = (
    "Log and redraw less often: Lightning's log_every_n_steps and the progress bar's refresh_rate, or the Hugging "
    "Face Trainer's logging_steps."
)


def input_bound(summary: Summary, run: RankRun, idle: IdleTime) -> Iterator[Finding]:
    """``input-bound``: the wait for data takes much of a step.

    The evidence is the first of these that the run has: the unprofiled steps' wait, the GPU's gaps, the profiled steps'
    wait, or the speed of the loader's workers. The saving is that wait, as far as the GPU idles.
    """
    gpu, step_s = summary.device.gpu, idle.step_s
    if not step_s or (gpu and idle.total_s < _INPUT_SHARE * step_s):
        return  # a wait that queued kernels cover costs nothing
    if summary.data_wait_s is not None:
        found = _notable_wait(summary.data_wait_s, "the loop", step_s, idle.describe_step())
    elif idle.stalls and not idle.has_steady_steps:
        found = _notable_wait(idle.recurring(caused_by("data")), "the GPU", step_s, idle.describe_step())
    else:
        found = _profiled_wait(summary, step_s) or _slow_workers(summary, busy_s(summary))
    if found is None:
        return
    share, evidence = found
    saves_s = min(share * step_s, idle.total_s) if gpu else share * step_s
    if seconds(saves_s) != seconds(share * step_s):
        evidence += f", and the GPU idles for {seconds(saves_s)}"
    source = None if run.progress.has_loader else _longest_between_steps(run)
    advice = _input_advice(summary, run, step_s)
    yield Finding("input-bound", f"Input-bound: {evidence}. {advice}", source=source, saves_s=saves_s)


def _notable_wait(wait_s: float, who: str, step_s: float, step_in_words: str) -> tuple[float, str] | None:
    """The wait's share of the step, and the evidence in words. None if it is too short to matter."""
    share = min(1.0, wait_s / step_s)
    if share < _INPUT_SHARE or wait_s < NOISE_S:
        return None
    return share, f"{who} waits {seconds(wait_s)} for data, {percent(share)} of {step_in_words}"


def _profiled_wait(summary: Summary, step_s: float) -> tuple[float, str] | None:
    """The wait in the recorded steps, for where neither the unprofiled steps nor the GPU's gaps show it."""
    wait_s, profiled_s = per_recorded_step(summary, summary.phases["data"].wall_s), summary.profiled_step_time_s
    if not wait_s or not profiled_s or wait_s > 3 * step_s:  # a longer one is a loader starting up
        return None
    return _notable_wait(wait_s, "the loop", profiled_s, f"a {seconds(profiled_s)} profiled step")


def _slow_workers(summary: Summary, busy: float | None) -> tuple[float, str] | None:
    """Whether the workers deliver about as slowly as the steps go.

    They catch up while we read a recorded step, so the profiled steps may wait for nothing.
    """
    supply, step = _supply_s(summary), summary.step_time_s
    if supply is None or not step or busy is None:
        return None
    idle_share = 1 - busy / step
    if supply < max(NOISE_S, 0.8 * step) or idle_share < _INPUT_SHARE:
        return None
    return idle_share, f"the workers deliver a batch every {seconds(supply)}, and a step takes {seconds(step)}"


def _supply_s(summary: Summary) -> float | None:
    """How often the loader's workers together can deliver a batch. None unless they were traced."""
    workers = summary.workers
    return workers.time_s / workers.batches / workers.count if workers and workers.count else None


def _longest_between_steps(run: RankRun) -> str | None:
    """The source line that takes longest between two steps. With no loader, it is what the loop waits for."""
    work = summed_stalls(stall for stalls in run.between_steps.values() for stall in stalls if stall.host_ns)
    return max(work, key=lambda stall: stall.host_ns).site.source if work else None


def _input_advice(summary: Summary, run: RankRun, step_s: float) -> str:
    progress = run.progress
    if not progress.has_loader or run.has_note("data-wait-inferred"):
        return "Load the batches ahead in a DataLoader with num_workers above 0, or do less between two steps."
    is_trainers = run.header.trainer == "transformers"
    if (supply_s := _supply_s(summary)) is not None and supply_s < _FAST_SUPPLY * step_s:
        owner = "TrainingArguments" if is_trainers else "the DataLoader"
        setting = "dataloader_persistent_workers" if is_trainers else "persistent_workers"
        return (
            f"The workers can deliver a batch every {seconds(supply_s)}, so the loop probably waits for them to start "
            f"again in each epoch: give {owner} {setting}=True. If it has that, make the epochs longer or "
            "the batches quicker to hand over, with fewer tensors and compact dtypes."
        )
    setting = "dataloader_num_workers" if is_trainers else "the DataLoader's num_workers"
    if progress.workers:
        advice = (
            f"Raise {setting} from {progress.workers} while cores are free, keep the workers between epochs "
            "(persistent_workers), or decode and augment ahead of training."
        )
    else:
        advice = f"Raise {setting}, or move decoding and augmentation out of the loop."
    if progress.streams:
        advice += " The dataset is a stream: split it by get_worker_info(), or each worker repeats all of it."
    return advice


def launch_bound(summary: Summary, run: RankRun, idle: IdleTime) -> Iterator[Finding]:
    """``launch-bound``: the kernels are many and short, and the GPU waits for the host to launch them.

    The saving is those waits, as far as other causes leave the GPU idle. Gaps inside an optimizer that loops over
    tensors belong to ``unfused-optimizer``, and are no part of this saving. Profiling adds idle time, so without an
    unprofiled step time the finding says only "probably".
    """
    step_s, busy = idle.step_s, busy_s(summary)
    if not idle.stalls or not step_s or not busy:
        return
    computing = [cost for phase, cost in summary.phases.items() if phase not in ("communication", "unattributed")]
    kernels = sum(cost.kernels or 0 for cost in computing)
    time_s = sum(cost.time_s or 0 for cost in computing)
    if kernels < _MANY_KERNELS * len(summary.steps) or time_s / kernels > _SHORT_KERNEL_S:
        return
    recorded_s = idle.recurring(caused_by("launch"))
    left_s = _left_by_other_causes_s(summary, idle) if idle.has_steady_steps else recorded_s
    launching_s = min(left_s, recorded_s)
    saves_s = launching_s - waiting_for_a_loop_s(run, idle)
    least_share = _IDLE_SHARE if idle.has_steady_steps else _PROFILED_IDLE_SHARE
    if left_s < least_share * step_s or saves_s < _REST_SHARE * step_s:
        return
    start = "Launch-bound" if idle.has_steady_steps else "Probably launch-bound"
    caveat = "" if idle.has_steady_steps else " Profiling slows the host."
    outside = "" if saves_s == launching_s else f", {seconds(saves_s)} of it outside the optimizer"
    message = (
        f"{start}: the GPU works for {seconds(busy)} of {idle.describe_step()}, in "
        f"{kernels / len(summary.steps):,.0f} kernels that average {seconds(time_s / kernels)}, and waits "
        f"{seconds(launching_s)} for their launches{outside}.{caveat} {_launch_advice(summary, run)}"
    )
    yield Finding("launch-bound", message, saves_s=saves_s)


def _left_by_other_causes_s(summary: Summary, idle: IdleTime) -> float:
    """The job's idle time that no other cause explains.

    Profiling slows the launches, so the job waits for them for at most this long.
    """
    wait_s = idle.recurring(caused_by("data")) if summary.data_wait_s is None else summary.data_wait_s
    others_s = idle.recurring(lambda site: site.is_host_work or site.cause in ("copy", "communication"))
    syncs_s = min(idle.recurring(caused_by("sync")), idle.recurring(caused_by("sync"), waited_s))
    return idle.total_s - wait_s - others_s - syncs_s - idle.between_steps(anywhere, host_s)


def _launch_advice(summary: Summary, run: RankRun) -> str:
    """Names CUDA graphs only where they can work.

    They are recorded anew for each shape, and overwrite the gradients that accumulation keeps.
    """
    if run.accumulation > 1:
        return "Use a larger batch with less accumulation, which leaves the update as it is, or try torch.compile."
    if summary.tokens_per_s and len({step.tokens for step in run.steps}) > 1:
        return "Use larger batches, or torch.compile(dynamic=True)."
    return 'Use larger batches, or torch.compile(mode="reduce-overhead") where the shapes stay the same.'


def host_work(summary: Summary, idle: IdleTime) -> Iterator[Finding]:
    """``host-work``: a line of Python keeps the GPU waiting.

    Profiling leaves plain Python as fast as it was, so its time counts in full, as far as the job idles. What the user
    cannot change gets the note ``library-stall``, and slow steps that were not recorded the note ``slow-steps``.
    """
    times_s, idle_s, periodic = _recurring_by_line(idle), idle.with_slow_steps_s, idle.periodic
    # A line that explains the periodic slow steps counts with what those add to the mean step.
    of_slow_steps = None if periodic is None else _line_of_slow_steps(periodic, idle, times_s)
    if periodic is not None and of_slow_steps is not None:
        times_s = {site: time_s for site, time_s in times_s.items() if _line_of(site) != _line_of(of_slow_steps)}
        times_s[of_slow_steps] = periodic.per_step_s
    elif (
        periodic is not None
        and periodic.per_step_s >= _HOST_WORK_SHARE * idle.step_s
        and not periodic.is_among(summary.steps)
    ):
        yield _unexplained_slow_steps(periodic)
    longest_first = sorted(times_s, key=times_s.__getitem__, reverse=True)
    fixable = [site for site in longest_first if _host_work_advice(site)]
    work_s, least_s = sum(times_s[site] for site in fixable), max(_LEAST_HOST_WORK_S, _HOST_WORK_SHARE * idle.step_s)
    if (saves_s := min(work_s, idle_s)) >= least_s:
        worst, *others = fixable
        how_often = f" {_at_intervals(periodic)}" if periodic is not None and worst is of_slow_steps else ""
        sources = [worst.source, *(site.source for site in others if times_s[site] >= _HOST_WORK_SHARE * work_s)]
        message = (
            f"Work on the host keeps the GPU waiting for {seconds(saves_s)}, {percent(saves_s / idle.step_s)} of "
            f"{idle.describe_step()}{place_of(worst)}.{how_often} {_host_work_advice(worst)}{also_at(sources)}"
        )
        yield Finding("host-work", message, layer=worst.layer, source=worst.source, saves_s=saves_s)
    in_a_library = next((site for site in longest_first if site not in fixable and _is_a_librarys(site)), None)
    if in_a_library and (lost_s := min(times_s[in_a_library], idle_s)) >= max(least_s, _LEAST_IN_A_LIBRARY_S):
        message = f"The GPU waits {seconds(lost_s)} a step for a library{place_of(in_a_library)}."
        yield Finding("library-stall", f"{message} We know of no setting that shortens that.", level="note")


def _is_a_librarys(site: StallSite) -> bool:
    """Whether a library is to blame. It is not for the user's own line, and ``host-sync`` has synchronisations."""
    return bool(site.library or not site.source) and not is_sync(site.operator)


def _recurring_by_line(idle: IdleTime) -> dict[StallSite, float]:
    """The seconds that each source line takes in a step, under the site where it takes longest."""
    sites: dict[object, StallSite] = {}
    for stall in sorted(idle.host_work(), key=host_s, reverse=True):
        sites.setdefault(_line_of(stall.site), stall.site)

    def of_its_line_s(site: StallSite) -> float:
        def is_on_its_line(other: StallSite) -> bool:
            return _line_of(other) == _line_of(site)

        return idle.recurring(is_on_its_line, host_s) + idle.between_steps(is_on_its_line, host_s)

    times_s = {site: of_its_line_s(site) for site in list(sites.values())[:_LINES_WEIGHED]}
    return {site: time_s for site, time_s in times_s.items() if time_s}


def _line_of_slow_steps(
    periodic: PeriodicSlowness, idle: IdleTime, recurring_s: dict[StallSite, float]
) -> StallSite | None:
    """The recorded host work that is about as long as a periodic slowness, and does not run in every step."""
    usual_s = {_line_of(site): time_s for site, time_s in recurring_s.items()}
    longest = max(idle.host_work(), key=host_s, default=None)
    if longest is None or host_s(longest) < periodic.extra_s / 2:
        return None
    is_in_every_step = usual_s.get(_line_of(longest.site), 0) > _IN_EVERY_STEP * host_s(longest)
    return None if is_in_every_step else longest.site


def _unexplained_slow_steps(periodic: PeriodicSlowness) -> Finding:
    steps = format_ranges((periodic.example,))
    message = f'{_at_intervals(periodic)} The recorded steps do not show why: record it, as with steps="{steps}".'
    return Finding("slow-steps", message, level="note")


def _at_intervals(periodic: PeriodicSlowness) -> str:
    return f"Once in {periodic.interval} steps, the job takes {seconds(periodic.extra_s)} longer."


def _line_of(site: StallSite) -> tuple[object, ...]:
    """What identifies a site's source line. Without one, the work around the gap has to do."""
    return (site.between, site.operator) if site.source is None else site.line


def _host_work_advice(site: StallSite) -> str | None:
    """What to do about the work at this site. None where it is a library's own."""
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
