"""How far predictions are off, on rows that no constant was fitted to.

Each model is rebuilt on the meta device with today's libraries. Each set of runs is also scored without its GPU's own
efficiencies. That is how most of the device table is predicted: a GPU that nobody measured takes the median of those
most like it. The step time's mean error is then 8.1% for peft's runs, 12% for timm's and 18% for NeuSight's.

The largest errors of single rows:

- HRA on the L40S, among the fitted rows, -94%. Unexplained: the rebuilt step has far less work than its time implies.
- ``tresnet_xl_448`` with channels last is unexplained. Most of its predicted time is in ``convolution_backward``,
  which is also where ``vgg13`` is off.
- C3A on the L40S, +25%, in FFTs, which have only one constant.
- BERT at batch 2 on the L4, +26%, in float32 matmuls.
- The peak of QLoRA without checkpointing, -18%. Probably attention: torch 2.6 ran grouped queries in float32 unfused,
  and 2.14 fuses them.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import NamedTuple

from benchmarks.measure import Result, json_from
from benchmarks.prediction import fine_tuning, measured_runs
from benchmarks.prediction.errors import mean_error
from benchmarks.prediction.measured_operators import measured_kernels
from benchmarks.prediction.measured_runs import TF32, MeasuredRun
from lightning_gpuprof.analysis.flops.known_gpus import find_gpu
from lightning_gpuprof.estimation import allocator
from lightning_gpuprof.estimation.clock import Machine, mean_step_time
from lightning_gpuprof.estimation.events import MemoryLog
from lightning_gpuprof.estimation.job import JobStep
from lightning_gpuprof.estimation.kernels import kernels_of
from lightning_gpuprof.estimation.request import capacity_bytes, links_of
from lightning_gpuprof.estimation.timing import FittedConstants, TimeModel, fitted
from lightning_gpuprof.schema.fake_call import Operation
from lightning_gpuprof.schema.prediction import STEP_TIME_ERRORS, UNMEASURED_GPU_ERRORS, kernel_time_error
from tests.simgpu import library


class RebuiltRun(NamedTuple):
    """A run that others measured, with the log of our fake step of the same model."""

    run: MeasuredRun
    log: MemoryLog

    @property
    def operations(self) -> list[Operation]:
        return [event for event in self.log.events if isinstance(event, Operation)]

    def time_error(self, constants: FittedConstants) -> float:
        gpu = find_gpu(self.run.gpu)
        machine = Machine(TimeModel(gpu, constants), TF32, links_of(gpu, None))
        return mean_step_time([JobStep(self.log.events, repeats=1)], machine).step_s / self.run.step_s - 1

    def memory(self) -> allocator.ReplayedMemory:
        return allocator.replay(*self.log, capacity_bytes(find_gpu(self.run.gpu)))

    def main_operator(self) -> str:
        """The operator with the most predicted time."""
        model, times = TimeModel(find_gpu(self.run.gpu), fitted()), Counter()
        for operation, count in Counter(self.operations).items():
            times[operation.name] += count * sum(model.duration(each).seconds for each in kernels_of(operation, TF32))
        return times.most_common(1)[0][0]


def rebuilt(runs: Iterable[MeasuredRun]) -> dict[str, RebuiltRun]:
    found = [RebuiltRun(run, measured_runs.log_of(run)) for run in runs if not run.is_fitted]
    several_gpus = len({row.run.gpu for row in found}) > 1
    return {f"{row.run.name} on {row.run.gpu}" if several_gpus else row.run.name: row for row in found if row.log}


def step_times(what: str, rows: dict[str, RebuiltRun], target: float) -> Iterator[Result]:
    errors = {f"{name} ({row.main_operator()})": row.time_error(fitted()) for name, row in rows.items()}
    yield mean_error(f"{what}: step time", errors, target)
    gpus = sorted({row.run.gpu for row in rows.values()})
    for gpu in gpus if len(gpus) > 1 else ():
        errors = {name: row.time_error(fitted()) for name, row in rows.items() if row.run.gpu == gpu}
        yield mean_error(f"  on the {gpu}", errors, None)
    errors = {name: row.time_error(without(row.run.gpu)) for name, row in rows.items()}
    yield mean_error("  the same without that GPU's own efficiencies", errors, None)


def without(gpu: str) -> FittedConstants:
    """The fitted constants without one GPU's own efficiencies, as if nobody had measured it."""
    efficiency = fitted().efficiency
    others = {
        units: {name: share for name, share in known.items() if name != gpu} for units, known in efficiency.items()
    }
    return FittedConstants(fitted().credit, fitted().constants, others)


def simulated_rtx_4080() -> dict[str, str]:
    """The environment of a process that sees this GPU, with the memory that the card has for torch's allocator."""
    gpu = find_gpu("RTX 4080")
    return library.environment() | {
        "SIMGPU_NAME": gpu.name,
        "SIMGPU_CAPABILITY": gpu.architecture.removeprefix("sm"),
        "SIMGPU_MULTIPROCESSORS": str(gpu.sms),
        "SIMGPU_MEMORY_MIB": str(capacity_bytes(gpu) // 2**20),
    }


def against_the_allocator() -> Iterator[Result | str]:
    if missing := library.missing():
        yield f"Not checked against torch's allocator: the simulated GPU needs {missing}."
        return
    cases = json_from(f"{__name__}.simulated", env=simulated_rtx_4080())
    worst = max(cases, key=lambda name: abs(cases[name]["error"]))
    detail = f"{len(cases)} models and methods; the worst: {worst}"
    yield Result("torch's allocator, simulated GPU: peak, largest error", abs(cases[worst]["error"]), 0.02, detail)
    failed = [name for name, case in cases.items() if not case["fits"]]
    yield Result("  largest batches that do not run in every script", len(failed), 0, "; ".join(failed))
    timid = [name for name, case in cases.items() if case["more_fits"]]
    yield Result("  largest batches where 12% more fits the plain loop", len(timid), 0, "; ".join(timid))
    for wrapper, errors in json_from(f"{__name__}.simulated_ranks", env=simulated_rtx_4080()).items():
        mean = mean_error(wrapper, errors, None)
        detail = f"the mean is {mean.value:.1%}, over {mean.detail}"
        yield Result(f"  peak under {wrapper}, largest error", max(map(abs, errors.values())), 0.03, detail)


def against_real_gpus() -> Iterator[Result]:
    rows = rebuilt(measured_runs.image_generation_runs())
    errors = {name: row.memory().reserved_bytes / row.run.reserved_bytes - 1 for name, row in rows.items()}
    yield mean_error("peft's image generation, L40S: reserved memory", errors, 0.03)
    yield from step_times("peft's image generation, L40S", rows, 0.08)
    rows = rebuilt(measured_runs.qlora_runs())
    errors = {name: row.memory().peak_bytes / row.run.peak_bytes - 1 for name, row in rows.items()}
    yield mean_error("QLoRA, RTX 4080: peak memory", errors, 0.10)
    yield from step_times("NeuSight's training; H100, L4, V100", rebuilt(measured_runs.neusight_runs()), 0.12)
    yield from step_times("timm's training, RTX 3090", rebuilt(measured_runs.timm_runs()), 0.20)


def single_kernels() -> Iterator[Result]:
    for name, table in measured_kernels().items():
        models = {row.gpu.name: TimeModel(row.gpu, fitted()) for row in {row.gpu.name: row for row in table}.values()}
        errors = [abs(models[row.gpu.name].duration(row.kernel).seconds / row.seconds - 1) for row in table[1::2]]
        yield Result(
            f"single kernels: {name}, mean error", fmean(errors), None, f"{len(errors)} rows, {len(models)} GPUs"
        )


def kernels_by_gpu() -> Iterator[Result]:
    rows = [row for table in measured_kernels().values() for row in table[1::2]]
    unmeasured = []
    for name, gpu in sorted({row.gpu.name: row.gpu for row in rows}.items()):
        own = [row for row in rows if row.gpu.name == name]
        with_own, without_own = (
            fmean(abs(model.duration(row.kernel).seconds / row.seconds - 1) for row in own)
            for model in (TimeModel(gpu, fitted()), TimeModel(gpu, without(name)))
        )
        unmeasured.append(without_own)
        detail = f"{len(own)} rows; reports state {kernel_time_error(name)}"
        yield Result(f"single kernels on the {name}, mean error", with_own, None, detail)
    detail = f"reports state {kernel_time_error(None)}"
    yield Result("  the mean of those without their GPUs' own efficiencies", fmean(unmeasured), None, detail)


def run() -> Iterator[Result | str]:
    yield from against_the_allocator()
    yield from against_real_gpus()
    yield from fine_tuning.results()
    yield from single_kernels()
    yield from kernels_by_gpu()
    yield f"Reports state these mean errors of the step time, from schema/prediction.py: {STEP_TIME_ERRORS}"
    yield f"And on any other GPU: {UNMEASURED_GPU_ERRORS}"
