"""When each kernel of a predicted step runs.

The clock follows the host and the GPU apart. The host takes a fixed time for each operator and runs ahead of the GPU,
until the launch queue is full or it reads a value back. Compute has one stream, and each group of ranks has another for
its collectives. So launch gaps, and hidden or exposed communication, come out as they do in a real trace.
"""

from collections import deque
from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

from lightning_gpuprof.analysis.attribution import intervals
from lightning_gpuprof.capture.device import cuda_tf32_allowed
from lightning_gpuprof.estimation.events import BufferCopy, CollectiveLaunch, LogEvent, StreamRecord, StreamWait
from lightning_gpuprof.estimation.job import JobStep
from lightning_gpuprof.estimation.kernels import PredictedKernel, kernels_of
from lightning_gpuprof.estimation.links import Links
from lightning_gpuprof.estimation.request import EstimateRequest
from lightning_gpuprof.estimation.timing import TimeModel, fitted
from lightning_gpuprof.schema.collectives import Message
from lightning_gpuprof.schema.fake_call import Operation
from lightning_gpuprof.schema.trace import Activity, Kind, Span

_QUEUE_LENGTH = 1024  # kernels that the driver lets wait before it blocks the host
_READ_BY_THE_HOST = frozenset(
    f"aten::{name}" for name in ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount")
)
_SCALAR_SHARE = 0.2  # the host time of an operator that launches nothing, as a share of one that does


class _TimedKernel(NamedTuple):
    """One launch of a kernel, with its time when it runs alone at the full clock rate."""

    name: str
    duration_ns: int
    bound: str
    tensor_ns: float  # what the tensor cores would take at their peak


class Machine:
    """A GPU with its links. `tf32` names what may use TF32: "matmul", "convolution" or both."""

    def __init__(self, model: TimeModel, tf32: frozenset[str], links: Links) -> None:
        self.links, self.tf32 = links, tf32
        self.host_ns = round(model.host_s * 1e9)
        self._model = model
        self._timed_kernels: dict[Operation | int, list[_TimedKernel]] = {}

    def with_links(self, links: Links) -> "Machine":
        other = copy(self)  # they share the kernels' times
        other.links = links
        return other

    def kernels(self, work: Operation | BufferCopy) -> list[_TimedKernel]:
        """The launches of an operator or a copy. They are cached, as most calls repeat."""
        key = work if isinstance(work, Operation) else work.moved_bytes
        if key not in self._timed_kernels:
            kernels = (
                kernels_of(key, self.tf32) if isinstance(key, Operation) else [PredictedKernel("elementwise", key)]
            )
            self._timed_kernels[key] = [timed for kernel in kernels for timed in self._launches(kernel)]
        return self._timed_kernels[key]

    def throttling(self, events: Sequence[LogEvent]) -> float:
        """How much the power limit slows the tensor cores in this step.

        It goes by their load in forward and backward, which are taken to end with the last kernel that uses them.
        """
        tensor_ns = busy_ns = host_ns = load = 0.0
        for event in events:
            if type(event) is not Operation:
                continue
            for kernel in self.kernels(event):
                busy_ns, host_ns = busy_ns + kernel.duration_ns, host_ns + self.host_ns
                if kernel.tensor_ns:
                    tensor_ns += kernel.tensor_ns
                    load = tensor_ns / max(busy_ns, host_ns)
        return self._model.throttling(load)

    def _launches(self, kernel: PredictedKernel) -> list[_TimedKernel]:
        seconds, bound, tensor_s = self._model.duration(kernel)
        name = f"predicted {kernel.kind.replace('_', ' ')}"
        launches = kernel.launches
        return [_TimedKernel(name, round(seconds / launches * 1e9), bound, tensor_s / launches * 1e9)] * launches


def machine_of(request: EstimateRequest) -> Machine | None:
    """The machine to predict for, or None without a GPU. TF32 follows torch's switches as they are now."""
    if request.gpu is None or request.links is None:
        return None
    tf32 = cuda_tf32_allowed(rocm=request.gpu.architecture.startswith("gfx"))
    return Machine(TimeModel(request.gpu, fitted()), tf32, request.links)


class StepClock:
    """Runs a step's events one at a time, and keeps the host's and the GPU's time in nanoseconds.

    Attributes:
        host: The time that the host has reached.
        spans: The host's launches and waits, and the operators that the fake trace lacks.
        activities: The GPU's kernels and collectives.
    """

    def __init__(self, machine: Machine, events: Sequence[LogEvent]) -> None:
        """`events` are those that `run` will be given. They are needed ahead, as the whole step sets the clock rate."""
        self.host = 0
        self.spans: list[Span] = []
        self.activities: list[Activity] = []
        self._machine = machine
        self._throttling = machine.throttling(events)
        self._contention = machine.links.topology.contention
        self._contended_ns = 0.0  # the time of collectives that compute has not yet run beside, nor waited for
        self._queued: deque[int] = deque([0], maxlen=_QUEUE_LENGTH)  # when each of the latest kernels ends
        self._event_times: dict[int, int] = {}  # when each CUDA event completes
        self._group_is_free: dict[tuple[int, int], int] = {}

    @property
    def done(self) -> int:
        """The time at which all that was launched on the compute stream has run."""
        return max(self.host, self._queued[-1])

    @property
    def exposed_ns(self) -> int:
        """The time in which only collectives run."""
        collectives = intervals.union(activity for activity in self.activities if activity.message)
        compute = intervals.union(activity for activity in self.activities if not activity.message)
        return intervals.length(collectives) - intervals.overlap(collectives, compute)

    def run(self, event: LogEvent) -> None:
        if type(event) is Operation:
            self._operate(event)
        elif type(event) is BufferCopy:
            start = self.host + 1
            self._compute(self._machine.kernels(event), operators=event.host_operators)
            self.host += 1
            self.spans.append(Span(Kind.OPERATOR, event.operator, start, self.host))
        elif type(event) is CollectiveLaunch:
            self._communicate(event)
        elif type(event) is StreamRecord:
            self._event_times[event.cuda_event] = self.done
        elif type(event) is StreamWait:
            self._wait_until(self._event_times[event.cuda_event])

    def _wait_until(self, time_ns: int) -> None:
        self._contended_ns = max(0.0, self._contended_ns - max(0, time_ns - self.done))
        self._queued[-1] = max(self._queued[-1], time_ns)

    def _operate(self, operation: Operation) -> None:
        kernels = self._machine.kernels(operation)
        self._compute(kernels, operators=1 if kernels else _SCALAR_SHARE)
        if operation.name in _READ_BY_THE_HOST and not operation.on_host:
            waited = Span(Kind.LAUNCH, "cudaStreamSynchronize", self.host + 1, self.done + 1, 0)
            self.spans.append(waited)
            self.host = waited.end

    def _compute(self, kernels: list[_TimedKernel], operators: float) -> None:
        self.host += round(self._machine.host_ns * operators)
        for kernel in kernels:
            self.host = max(self.host, self._queued[0]) + 1
            start, duration = self.done, self._slowed_ns(kernel)
            self.activities.append(Activity(kernel.name, start, start + duration, self._launch(), bound=kernel.bound))
            self._queued.append(start + duration)

    def _slowed_ns(self, kernel: _TimedKernel) -> int:
        """A kernel's time under the power limit, and beside the collectives that were launched before it."""
        alone_ns = kernel.duration_ns * (self._throttling if kernel.tensor_ns and kernel.bound == "compute" else 1.0)
        beside_ns = min(self._contended_ns, alone_ns / (1 - self._contention))
        self._contended_ns -= beside_ns
        return round(alone_ns + beside_ns * self._contention)

    def _communicate(self, collective: CollectiveLaunch) -> None:
        name, size, ranks = collective.name, collective.size_bytes, collective.ranks
        self.host += self._machine.host_ns
        group = ranks, collective.stride
        start = max(self.host, self._event_times[collective.after], self._group_is_free.get(group, 0))
        end = start + round(self._machine.links.seconds(name, size, *group) * 1e9)
        self._event_times[collective.cuda_event] = self._group_is_free[group] = end
        self._contended_ns += end - start
        message = Message(name, size // ranks if name == "all_gather" else size, ranks)
        self.activities.append(Activity(f"predicted {name}", start, end, self._launch(), message=message))

    def _launch(self) -> int:
        """Add the host's launch of the next activity, and return its correlation id."""
        correlation = len(self.activities) + 1
        self.spans.append(Span(Kind.LAUNCH, "cudaLaunchKernel", self.host, self.host, correlation))
        return correlation


class MeanStepTime(NamedTuple):
    """The mean step of an update: its whole time, and the part in which only collectives run."""

    step_s: float
    exposed_s: float


def mean_step_time(steps: Sequence[JobStep], machine: Machine) -> MeanStepTime:
    """Run an update's steps on the clock, and average them."""
    time_ns = exposed_ns = count = 0
    for events, repeats in steps:
        clock = StepClock(machine, events)
        for event in events:
            clock.run(event)
        time_ns += repeats * clock.done
        exposed_ns += repeats * clock.exposed_ns
        count += repeats
    return MeanStepTime(time_ns / count / 1e9, exposed_ns / count / 1e9)


def step_time_range_s(steps: Sequence[JobStep], machine: Machine, ranks: int) -> tuple[float, float] | None:
    """The mean step time on the fastest and on the slowest plausible links; None unless a rate is a guess."""
    if (bounds := machine.links.bounds(ranks)) is None:
        return None
    fastest, slowest = (mean_step_time(steps, machine.with_links(links)).step_s for links in bounds)
    return fastest, slowest
