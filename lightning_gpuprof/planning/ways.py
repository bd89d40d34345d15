"""Predicting one way to train: its batch, its memory and its pace."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from math import isqrt
from typing import Any

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.estimation import allocator, batch_search
from lightning_gpuprof.estimation.clock import Machine, mean_step_time, step_time_range_s
from lightning_gpuprof.estimation.events import MemoryLog
from lightning_gpuprof.estimation.job import PredictedJob
from lightning_gpuprof.estimation.request import EstimateRequest
from lightning_gpuprof.planning.tracer import Tracer
from lightning_gpuprof.schema.plan import Plan


def spread_of(sharding: str, gpus: int) -> dict[str, int]:
    """The keywords of `estimate` for one of `schema.plan.SHARDINGS`."""
    stages = {"zero1": 1, "zero2": 2, "fsdp": 3}
    return {"shards": gpus, "zero": stages[sharding]} if sharding in stages else {"replicas": gpus}


@dataclass(frozen=True)
class Candidate:
    """All of a plan but its batch. `labels` has the fields of `Plan` that say which way it is."""

    tracer: Tracer
    request: EstimateRequest
    machine: Machine
    capacity_bytes: int
    labels: dict[str, Any]

    def largest(self) -> Plan:
        """With the largest batch that fits, and no accumulation."""

        def log_at(batch: int) -> MemoryLog:
            return self._job(self._accepted(batch), 1).memory_log

        batch = batch_search.largest_fitting(log_at, self.capacity_bytes)
        return self._plan(batch, 1, fits=True) if batch else self._plan(self._accepted(1), 1, fits=False)

    def with_batch(self, batch: int, accumulate: int) -> Plan:
        return self._plan(batch, accumulate, fits=self._runs(batch, accumulate))

    def dividing(self, samples: int) -> Plan:
        """With the largest batch that fits and gives each GPU so many samples in an update."""
        if self._runs(samples, 1):
            return self._plan(samples, 1, fits=True)
        batches = _divisors(samples)
        between = batches[1:-1]
        if fitting := bisect_left(between, True, key=lambda batch: not self._runs(batch, samples // batch)):
            batch = between[fitting - 1]
            return self._plan(batch, samples // batch, fits=True)
        smallest = next(batch for batch in batches if batch >= self._accepted(1))
        return self.with_batch(smallest, samples // smallest)

    def _job(self, batch: int, accumulate: int) -> PredictedJob:
        parallelism = replace(self.request.parallelism, accumulate=accumulate)
        return self.tracer.job(replace(self.request, parallelism=parallelism), batch)

    def _accepted(self, batch: int) -> int:
        """Two samples in place of one that the step refuses, as BatchNorm does."""
        if batch == 1:
            try:
                self._job(1, 1)
            except InputError:
                return 2
        return batch

    def _runs(self, batch: int, accumulate: int) -> bool:
        return batch_search.runs(self._job(batch, accumulate).memory_log, self.capacity_bytes)

    def _plan(self, batch: int, accumulate: int, fits: bool) -> Plan:
        job, ranks = self._job(batch, accumulate), self.request.parallelism.ranks
        memory = allocator.replay(*job.memory_log, self.capacity_bytes)
        plan = Plan(
            **self.labels,
            trainable_params=self.tracer.trained_params,
            batch=batch,
            accumulate=accumulate,
            fits=fits,
            peak_bytes=memory.peak_bytes,
            reserved_bytes=memory.reserved_bytes,
            capacity_bytes=self.capacity_bytes,
        )
        if plan.fits:
            plan.step_time_s, plan.exposed_communication_s = pace = mean_step_time(job.steps, self.machine)
            plan.step_time_range_s = step_time_range_s(job.steps, self.machine, ranks)
            plan.samples_per_s = batch * ranks / pace.step_s
            plan.tokens_per_s = self.tracer.tokens and self.tracer.tokens * plan.samples_per_s
        return plan


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
