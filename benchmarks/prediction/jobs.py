"""How far the step times of jobs on several GPUs are off, each beside a model with no communication.

No constant is fitted to a job, and the host's time for ``fully_shard`` is timed on the simulated GPU. Two are assumed:

- A collective on NVLink takes a fifth of the SMs while it runs, and 3% on PCIe.
- A GPU of 700 TFLOP/s or more meets its power limit where its passes ask for over 0.33 of the peak. That is the load of
  the Llama in ``predicted_runs``, which was not slowed. Without the limit, LLM Foundry's H100 runs come out about 30%
  too fast. The rule was chosen with those runs and the other H100 jobs in view.

Under FSDP in one node, the mean errors by source are 9.7% for LLM Foundry's MPT (33 rows; 5.5% for the 22 of up to
2,048 tokens), 11% for fms-acceleration (12), 10% for fsdp_qlora's Llama-2-70B (4) and 14% for torchtitan's Llama-3-8B
(1). The largest errors follow. Their causes are inferred, since no source has a trace.

- MPT at 8,192 tokens, -11% to -26%: its Triton attention is slower than torch's. torchtitan's A100 runs, which use
  torch's, are within 4%. Without these 11 rows, the mean error under FSDP in one node is 8.0%.
- QLoRA on two GPUs, -16% and -49% for Santacoder and -9.5% for Mistral: FSDP 1 made a unit of each adapter, which
  costs the host time.
- fsdp_qlora on RTX 3090s and A5000s at small batches, to -82%: a slow host, and those units again. The runs'
  communication adds to their compute, where we overlap it.
- fsdp_qlora on RTX 6000 Ada cards, -51%, and on H100s, -23%: unexplained.
- MPT-70B, and MPT-13B on 8 GPUs, on A100s with 40 GB, to -29%: memory is nearly full, so the allocator retries.
- torchtitan's H100s, -14% and -17%: they are limited to 500 W.
- The rate of the Ultra-Scale Playbook's 1B model on 64 GPUs at batch 2, +115%, and of MPT-1B on 32, +24%: outliers
  beside their neighbours. Without them, the mean error of the jobs whose rate falls by 15% or more is 13%.
- The rate of that 1B model under ZeRO-1 on 256 GPUs, +28%: that cluster's all-gather reaches under half of its
  all-reduce's rate, and its fused kernels shorten compute.
"""

import functools
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import NamedTuple

from scipy.optimize import brentq

from benchmarks.measure import Result
from benchmarks.prediction import measured_jobs
from benchmarks.prediction.errors import mean_error
from benchmarks.prediction.measured_jobs import MeasuredJob, steps_of
from benchmarks.prediction.measured_runs import TF32
from lightning_gpuprof.analysis.flops.known_gpus import find_gpu
from lightning_gpuprof.estimation.clock import Machine, mean_step_time
from lightning_gpuprof.estimation.events import CollectiveLaunch, StreamWait
from lightning_gpuprof.estimation.job import JobStep
from lightning_gpuprof.estimation.request import links_of
from lightning_gpuprof.estimation.timing import TimeModel, fitted
from lightning_gpuprof.schema.prediction import step_time_error

_NODE = 8
_COMMUNICATION_BOUND = 0.85  # a GPU's measured rate is below this share of that in one node


class Predicted(NamedTuple):
    step_s: float
    compute_only_s: float  # with no communication


@functools.cache
def predicted(job: MeasuredJob) -> Predicted:
    steps = steps_of(job)
    compute_only = [
        step._replace(events=[event for event in step.events if not isinstance(event, CollectiveLaunch | StreamWait)])
        for step in steps
    ]
    return Predicted(_step_s(steps, job), _step_s(compute_only, job))


def _step_s(steps: list[JobStep], job: MeasuredJob) -> float:
    gpu = find_gpu(job.gpu)
    return mean_step_time(steps, Machine(TimeModel(gpu, fitted()), TF32, links_of(gpu, job.links))).step_s


def _beside_no_communication(what: str, errors: dict[str, tuple[float, float]], target: float | None) -> Result:
    """The mean error of our predictions, beside that of the same model with no communication. `errors` has both."""
    result = mean_error(what, {name: ours for name, (ours, _) in errors.items()}, target)
    compute_only = fmean(abs(error) for _, error in errors.values())
    return result._replace(detail=f"{compute_only:.1%} with no communication; {result.detail}")


def step_times(what: str, jobs: Iterable[MeasuredJob], target: float | None = None) -> Result:
    errors = {job.name: tuple(time_s / job.step_s - 1 for time_s in predicted(job)) for job in jobs}
    return _beside_no_communication(what, errors, target)


def in_one_node(jobs: list[MeasuredJob]) -> Iterator[Result]:
    on_nvlink = [job for job in jobs if 1 < job.gpus <= _NODE and ("A100" in job.gpu or "H100" in job.gpu)]
    sharded = [job for job in on_nvlink if job.zero == 3]
    yield step_times("step time under FSDP in one node, A100 and H100", sharded, 0.10)
    for source in dict.fromkeys(job.source for job in sharded):
        yield step_times(f"  {source}", (job for job in sharded if job.source == source))
    yield step_times("  fms-acceleration's Mistral", (job for job in sharded if job.model == "mistral-7b"), 0.05)
    yield step_times("  LLM Foundry up to 2,048 tokens", (job for job in sharded if _is_short_mpt(job)))


def _is_short_mpt(job: MeasuredJob) -> bool:
    return job.model.startswith("mpt") and job.tokens <= 2048


def scaling(jobs: list[MeasuredJob]) -> Iterator[Result]:
    """Each job that was given the network's rate, against the same training in one node."""
    errors, bound = {}, []
    for job in jobs:
        bases = [other for other in jobs if other.gpus == _NODE and _training(other) == _training(job)]
        if job.gpus <= _NODE or not job.network_gb_per_s or not bases:
            continue
        base = min(bases, key=lambda other: abs(other.batch - job.batch))
        measured = base.step_s / job.step_s
        pairs = zip(predicted(base), predicted(job), strict=True)
        errors[job.name] = tuple(base_s / job_s / measured - 1 for base_s, job_s in pairs)
        if measured * job.batch / base.batch < _COMMUNICATION_BOUND:
            bound.append(job.name)
    yield _beside_no_communication("each GPU's rate over that in one node, 16 to 256 GPUs", errors, 0.12)
    yield _beside_no_communication(
        "  where communication costs 15% or more", {name: errors[name] for name in bound}, 0.12
    )
    yield _beside_no_communication("  the others", {name: errors[name] for name in errors if name not in bound}, None)


def _training(job: MeasuredJob) -> tuple:
    return job.source, job.model, job.gpu, job.tokens, job.zero, job.checkpointing


def on_pcie(jobs: list[MeasuredJob]) -> Iterator[Result]:
    """The rate of the RTX 3090s' link is unknown, so it is taken from the row that communicates most."""
    slow = [job for job in jobs if "3090" in job.gpu]
    most = min((job for job in slow if job.method == "lora"), key=lambda job: job.batch * job.tokens)
    steps = steps_of(most)
    rate = brentq(lambda rate: _step_s(steps, most._replace(node_gb_per_s=rate)) - most.step_s, 0.5, 20, xtol=0.01)
    others = (job._replace(node_gb_per_s=rate) for job in slow if job is not most)
    yield step_times(f"two RTX 3090s, given {rate:.2g} GB/s from one other row", others)
    guessed = [job for job in jobs if "RTX" in job.gpu]
    yield step_times("RTX cards on their usual links", guessed)


def by_gpu(jobs: list[MeasuredJob]) -> Iterator[Result]:
    """The figures that reports state."""
    kinds: dict[tuple[str, str], list[MeasuredJob]] = {}
    for job in jobs:
        kind = "one" if job.gpus == 1 else "one node of" if job.gpus <= _NODE else "several nodes of"
        kinds.setdefault((job.gpu, kind), []).append(job)
    for (gpu, kind), own in sorted(kinds.items()):
        stated = step_time_error(gpu, own[0].gpus, max(1, own[0].gpus // _NODE))
        yield step_times(f"step time on {kind} {gpu} (reports state {stated.text})", own)


def run() -> Iterator[Result]:
    jobs = measured_jobs.all_jobs()
    yield from in_one_node(jobs)
    yield from scaling(jobs)
    yield from on_pcie(jobs)
    yield step_times("step time on several nodes", (job for job in jobs if job.gpus > _NODE))
    yield from by_gpu(jobs)
