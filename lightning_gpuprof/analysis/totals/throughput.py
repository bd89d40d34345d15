"""The step time, and the figures that are taken over it."""

from statistics import fmean

from lightning_gpuprof.analysis.totals.meter import Meter
from lightning_gpuprof.analysis.totals.phase_costs import steps_served
from lightning_gpuprof.analysis.totals.rank_run import Run, known_flops
from lightning_gpuprof.schema.records import PHASES

MODEL_PHASES = ("forward", "backward")
ALL_PHASES = tuple(phase for phase in PHASES if phase != "unattributed")


class Throughput:
    """The pace of a run's unprofiled steps. Each figure is a total over those steps, so that a stall weighs in full."""

    def __init__(self, run: Run, meter: Meter) -> None:
        self._run, self._meter = run, meter
        cycles = [cycle for cycle in run.cycles if cycle.steps]
        self._cycles = [cycle for cycle in cycles if not cycle.slowed_by_cupti] or cycles
        steps = sum(cycle.steps for cycle in self._cycles)
        self.step_time_s = sum(cycle.time_ns for cycle in self._cycles) / steps / 1e9 if steps else None

    def step_time_range_s(self) -> tuple[float, float] | None:
        times = [cycle.time_ns / cycle.steps / 1e9 for cycle in self._cycles]
        return (min(times), max(times)) if times else None

    def data_wait_s(self) -> float | None:
        """Unknown unless it is of the same steps as the step time."""
        waits = [cycle.data_wait_ns for cycle in self._cycles if cycle.data_wait_ns is not None]
        if not waits or len(waits) < len(self._cycles):
            return None
        return sum(waits) / sum(cycle.steps for cycle in self._cycles) / 1e9

    def profiled_step_time_s(self) -> float | None:
        times = [step.elapsed_ns / 1e9 for step in self._run.tally.steps if step.elapsed_ns is not None]
        return fmean(times) if times and self._meter.timed else None

    def per_second(self, total: int | None) -> float | None:
        """The rate of something that the recorded steps have this much of."""
        return total / len(self._run.tally.steps) / self.step_time_s if total and self.step_time_s else None

    def utilization(self, phases: tuple[str, ...]) -> float | None:
        """The time that a step's executed FLOPs in these phases take at the GPUs' peak, over the step time."""
        ideal_s = 0.0
        for phase in phases:
            work = self._run.phase(phase)
            if known_flops(work) is None and phase in MODEL_PHASES:
                return None
            if work.flops:
                phase_s = self._meter.ideal_time_s(work)
                if phase_s is None:
                    return None
                ideal_s += phase_s / steps_served(self._run, phase)
        ideal_s /= self._run.header.gpu_count
        return ideal_s / self.step_time_s if ideal_s and self.step_time_s else None
