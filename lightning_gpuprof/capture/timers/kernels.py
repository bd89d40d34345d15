"""The ``kernels`` and ``cpu`` timers: one Kineto session for each step."""

import contextlib
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch

from lightning_gpuprof.analysis.attribution.steps import reduce_trace
from lightning_gpuprof.capture.step.ranges import Mark
from lightning_gpuprof.capture.timers import empty_kernels
from lightning_gpuprof.capture.timers.base import Timer, WeightGradients
from lightning_gpuprof.capture.timers.live_trace import to_trace
from lightning_gpuprof.schema.records import Step
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals import private

_PROBES = 4
_GLOO_GRACE_S = 0.005  # its thread ends a collective's range only after it has woken ours
_NOISE = re.compile(rb"(USDT|STAGE|INFO|WARNING|ERROR):\d{4}-\d\d-\d\d |.*Memory block of unknown size")


class KinetoTimer(Timer):
    def __init__(self, device: torch.device, kernels: bool) -> None:
        self.name = "kernels" if kernels else "cpu"
        self.log: list[str] = []  # what Kineto printed during the last step
        self._device, self._kernels = device, kernels
        self._session: Any = None
        self._result: Any = None
        self._allocated: int | None = None

    def start(self, step: int) -> None:
        self._result, self.log = None, []
        if self._kernels:
            torch.cuda.synchronize(self._device)  # or the last step's kernels land in this one
            self._allocated = torch.cuda.memory_allocated(self._device)
        # torch.profiler.profile would keep each step's events until the next full garbage collection.
        session = torch.autograd.profiler.profile(
            use_kineto=True,
            use_device="cuda" if self._kernels else None,
            record_shapes=True,
            profile_memory=self._kernels,
        )
        # torch warns once in a thousand times that it frees host memory older than the session. Use up that once.
        older = torch.empty(1, device="cpu") if self._kernels else None
        with _kineto_log(self.log), self._on_device():
            session.__enter__()
            self._session = session
            del older
            if self._kernels:
                empty_kernels.launch()
                torch.cuda.synchronize(self._device)

    def enter(self, mark: Mark) -> Any:
        if mark.kind is Kind.LAYER_BACKWARD:  # the trace has the nodes themselves
            return None
        token = private.record_function(mark.trace_name)
        token.__enter__()
        return token

    def exit(self, token: Any) -> None:
        if token is not None:
            token.__exit__(None, None, None)

    def stop(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            if self._device.type == "cpu" and torch.distributed.is_available() and torch.distributed.is_initialized():
                time.sleep(_GLOO_GRACE_S)
            with _kineto_log(self.log), self._on_device():
                session.__exit__(None, None, None)
            self._result = session.kineto_results

    def reduce(self, weight_gradients: WeightGradients) -> Step:
        result, self._result = self._result, None
        trace = to_trace(result.events(), self._device.index if self._kernels else None)
        trace.allocated_at_start, trace.weight_gradients, trace.tf32 = self._allocated, weight_gradients, tf32_allowed()
        if self._device.type == "cpu":
            trace.tf32 = frozenset()
        if self._kernels:
            empty_kernels.adapt(trace)
        (step,), _ = reduce_trace(trace, host_time=not self._kernels)
        return step

    def save_trace(self, path: Path) -> None:
        with _kineto_log(self.log):
            self._result.save(str(path))

    def last_node(self) -> int | None:
        nodes = [event for event in self._result.events() if event.scope() == 1] if self._result else []
        last = max(nodes, key=lambda event: event.start_ns(), default=None)
        return last.sequence_nr() if last is not None and last.sequence_nr() >= 0 else None

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self._device) if self._kernels else contextlib.nullcontext()


def sees_kernels(device: torch.device) -> tuple[bool, str]:
    """Whether Kineto gives a probe kernel back, and what it printed. Without CUPTI it fails silently."""
    if torch.profiler.ProfilerActivity.CUDA not in torch.profiler.supported_activities():
        return False, "this build of torch has no CUPTI support"
    timer = KinetoTimer(device, kernels=True)
    probe = torch.ones(1, device=device)
    for _ in range(_PROBES):
        try:
            timer.start(0)
            probe.add_(1)
        finally:
            timer.stop()
        trace = to_trace(timer._result.events(), device.index)
        found = any(activity.copy is None for activity in trace.activities)
        if not empty_kernels.adapt(trace) or found:
            break
    return found, " ".join(line for line in timer.log if "CUPTI" in line)


def tf32_allowed() -> frozenset[str]:
    """Reading the old switches raises once the new ones have been set, so the new ones come first."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(torch.backends, "fp32_precision"):
        allowed = {"matmul": matmul.fp32_precision == "tf32", "convolution": cudnn.conv.fp32_precision == "tf32"}  # type: ignore[attr-defined]
    else:
        allowed = {"matmul": matmul.allow_tf32, "convolution": cudnn.allow_tf32}
    return frozenset(name for name, on in allowed.items() if on)


def _scratch_file() -> IO[bytes]:
    return open(os.memfd_create("log"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


@contextlib.contextmanager
def _kineto_log(lines: list[str]) -> Iterator[None]:
    """Collect what Kineto's native code writes to standard error, and pass everything else on.

    ``KINETO_LOG_LEVEL`` is read once, and would also hide the errors of the user's own later profilers.
    """
    with contextlib.ExitStack() as stack:
        try:
            sink = stack.enter_context(_scratch_file())
            original = os.dup(2)
            stack.callback(os.close, original)
            sys.stderr.flush()
        except (OSError, ValueError, AttributeError):
            yield
            return
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            sink.seek(0)
            for line in sink:
                if _NOISE.match(line):
                    lines.append(line.decode(errors="replace").strip())
                else:
                    os.write(2, line)
