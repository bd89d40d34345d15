"""Follows a trial's steps, and hands the launcher what they showed."""

import resource
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from lightning_gpuprof import garbage_collector
from lightning_gpuprof.analysis.totals.steady_steps import steady_among
from lightning_gpuprof.capture.device import device_for
from lightning_gpuprof.capture.faults import reason_for
from lightning_gpuprof.capture.history import RunHistory
from lightning_gpuprof.capture.ranks import Ranks
from lightning_gpuprof.capture.recording import RunInfo
from lightning_gpuprof.capture.step_stats import StepStats
from lightning_gpuprof.integrations.trial.changes import proposals
from lightning_gpuprof.integrations.trial.script_watch import LoaderUsage, ScriptWatch
from lightning_gpuprof.isolation.ending import wait_to_be_killed
from lightning_gpuprof.launcher import run_status
from lightning_gpuprof.result import load, summary_of
from lightning_gpuprof.schema.records import WARM_UP_STEPS, Cycle, encodable
from lightning_gpuprof.schema.trial import Failure, Measurement, Request, Restart

if TYPE_CHECKING:
    from lightning_gpuprof.integrations.trial.method import TrialMethod

_PROGRESS_EVERY_S = 0.1


class MeasuredTrial:
    """Collects a session's steps into a `Measurement`, and then ends the program. It implements `stopping.Trial`."""

    def __init__(self, request: Request, script: ScriptWatch) -> None:
        self.steps, self.records = request.steps, request.records
        self.method: TrialMethod | None = None
        self._proposes, self._script = request.proposes, script
        self._finished_steps: list[StepStats] = []
        self._total_steps: int | None = None
        self._progress_due = 0.0

    def begin(self, run: RunInfo) -> RunInfo:
        garbage_collector.catch_up()
        self._finished_steps, self._total_steps = [], run.plan.total_steps
        self._script.training_began(run)
        if self.steps is None:
            return run
        return replace(run, plan=replace(run.plan, total_steps=min(self.steps, self._total_steps or self.steps)))

    def add(self, stats: StepStats) -> None:
        self._finished_steps.append(stats)
        self._script.step_ended(stats)
        if (now := time.monotonic()) >= self._progress_due:
            self._progress_due = now + _PROGRESS_EVERY_S
            run_status.note_progress(len(self._finished_steps))
        if (
            self.method is not None and len(self._finished_steps) == WARM_UP_STEPS
        ):  # a few may only be a Trainer's warm-up
            self.method.check()

    def end(self, history: RunHistory, ranks: Ranks, saved_in: Path | None, is_cut_short: bool) -> None:
        # The real training may still follow a fast_dev_run, or a learning-rate search, whose steps callbacks miss.
        if not self._finished_steps or (self._script.trainer is not None and self._script.trainer.fast_dev_run):
            return
        try:
            if self.method is not None:
                self.method.check()
            measurement = self._measurement(history, ranks, is_cut_short)
            if self._proposes and saved_in is not None:
                summary = summary_of(load(saved_in, rank=ranks.rank))
                measurement.proposals = proposals(self._script, summary, measurement.steps)
        except Exception as error:
            self.fail(error)
        run_status.note_trial_outcome(f"{ranks.rank:06}", measurement)
        wait_to_be_killed()

    def fail(self, error: Exception) -> NoReturn:
        fail(f"it cannot be measured: {reason_for(error)}")

    def _measurement(self, history: RunHistory, ranks: Ranks, is_cut_short: bool) -> Measurement:
        steps, watch = self._finished_steps, self._script.loaders
        usages = {loader: watch.usage[loader] for loader in watch.of_training()}
        cycles = [record for record in history.records if isinstance(record, Cycle)]
        cycles = steady_among(cycles, any(stats.updated for stats in steps), history.loads.feed.workers)
        restarts = [
            _restart_cost(loader.restarts_after, usage, cycles, self._script.loop)
            for loader, usage in usages.items()
            if loader.restarts_after
        ]
        samples = list(_samples_of_updates(steps))
        return Measurement(
            world_size=ranks.world_size,
            steps=len(steps),
            total_steps=self._total_steps if is_cut_short else len(steps),
            cycles=cycles,
            restart=max(restarts, key=lambda restart: restart.time_s / restart.epoch_steps, default=None),
            losses=list(map(_loss_of, steps)),
            samples_per_update=max(statistics.multimode(samples), default=None),
            sample_keys=[key for usage in usages.values() for key in usage.sample_keys()],
            reads_a_stream=any(loader.is_stream for loader in usages),
            peak_bytes=self._peak_bytes(history),
        )

    def _peak_bytes(self, history: RunHistory) -> int | None:
        """The higher of two peaks: the history's survives the script's resets, and torch's covers the set-up."""
        device = device_for(self._script.device)
        if device.is_cpu:
            return _host_peak_bytes()
        return max(history.memory.peak_bytes, device.allocated_and_peak_bytes()[1]) or None


def fail(message: str, *, is_refusal: bool = False) -> NoReturn:
    """End the trial with this reason. `is_refusal` says that no other trial of this script would do better."""
    run_status.note_trial_outcome("failure", Failure(encodable(message), is_refusal))
    wait_to_be_killed()


def _restart_cost(epoch_steps: int, usage: LoaderUsage, cycles: list[Cycle], loop: str) -> Restart:
    """What it costs to start and end a loader's workers in each epoch.

    Accelerate fetches a batch ahead, so there the end of an epoch lies inside a step and is already timed with it.
    """
    starts_s, ends_s = usage.starts_s, [] if loop in ("accelerate", "transformers") else usage.ends_s
    steady = [step for step in starts_s if any(0 <= step - cycle.first_step < cycle.steps for cycle in cycles)]
    later_s = list(starts_s.values())[1:] or starts_s.values()  # the first may overlap a Trainer's set-up
    time_s = statistics.fmean(later_s) + statistics.fmean(ends_s or [0])
    return Restart(epoch_steps, time_s, in_cycles_s=sum(starts_s[step] for step in steady))


def _loss_of(stats: StepStats) -> float | None:
    is_known = stats.losses and all(loss is not None for loss in stats.losses)
    return sum(map(float, stats.losses)) if is_known else None


def _samples_of_updates(steps: list[StepStats]) -> Iterator[int]:
    """The number of samples in each optimizer update."""
    samples = 0
    for stats in steps:
        samples += (stats.load and stats.load.samples) or 0
        if stats.updated and samples:
            yield samples
            samples = 0


def _host_peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
