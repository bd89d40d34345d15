"""All that capture asks of the device. To support another accelerator, add a subclass here, and to `_DEVICES`."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch

from lightning_gpuprof.torch_internals import cuda, kineto
from lightning_gpuprof.torch_internals.module_parts import all_buffers, all_parameters

Context = contextlib.AbstractContextManager[Any]
Reading = float | torch.Tensor
_SLOTS_IN_A_BLOCK = 256


class DeviceInterface:
    """What capture asks of a device. This class serves the CPU, and accelerators of which we see only the host's side.

    Attributes:
        profiler_type: Its name for torch's profiler; None if that cannot record its kernels.
        gpus: Every GPU that the steps are known to use, this one included, by index.
    """

    profiler_type: str | None = None

    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        self.is_cpu = device.type == "cpu"
        self.gpus: dict[int, DeviceInterface] = {}

    def add_gpu(self, index: int) -> None:
        """Add a GPU that the steps use too. The job must have used it already, or we would create a context there."""

    @property
    def name(self) -> str:
        return self.torch_device.type.upper()

    def selected(self) -> Context:
        """Make it the current device while inside."""
        return contextlib.nullcontext()

    def synchronize(self) -> None:
        """Wait for all queued work, on each of its `gpus`."""

    def profiler_window(self) -> Context:
        """Tell outside tools, such as Nsight, to record while inside."""
        return contextlib.nullcontext()

    def current_stream(self) -> Any:
        return None

    def timestamp(self, stream: Any = None, reuse: Any = None) -> Any:
        """Mark the moment at which the work queued so far is done. Nothing waits."""
        return time.perf_counter_ns()

    def timestamp_if_possible(self) -> Any:
        """As `timestamp`, but None where the device has no clock, or while a CUDA graph is captured."""
        return time.perf_counter_ns() if self.is_cpu else None  # the host's clock would miss an accelerator's work

    def recycle(self, timestamp: Any) -> None:
        """Take back a timestamp from `timestamp_if_possible` that has been read, to use it again."""

    def has_reached(self, timestamp: Any) -> bool:
        """Whether the work before this timestamp is done."""
        return True

    def wait_for(self, timestamp: Any) -> None:
        """Return once the work before this timestamp is done."""

    def elapsed_ns(self, start: Any, end: Any) -> int:
        """The time between two timestamps that it has reached."""
        return int(end - start)

    def is_capturing_graph(self) -> bool:
        """Whether launches go into a graph now, which a timestamp would spoil."""
        return False

    def read_later(self, value: torch.Tensor) -> Reading | None:
        """Start to copy a tensor's one number to the host, without waiting; None if that cannot be done.

        ``float`` gives the number once the device has reached a later timestamp.
        """
        return value.item() if value.is_cpu else None

    def graph_replays_shown(self) -> Context:
        """While inside, the replay of a CUDA graph shows in torch's profiler as an operator."""
        return contextlib.nullcontext()

    def launch_empty_kernels(self, count: int) -> None:
        """Queue kernels that are no operators and allocate nothing."""

    def allocated_bytes(self) -> int | None:
        """The bytes that tensors take now; None where the allocator is not read."""
        return None

    def allocated_and_peak_bytes(self) -> tuple[int, int]:
        """The bytes that tensors take on all its `gpus`, now and at their highest since anyone reset the peak."""
        return 0, 0

    def before_peak_resets(self, action: Callable[[], None]) -> Context:
        """While inside, call `action` before anyone resets the allocator's peak."""
        return contextlib.nullcontext()

    def reserved_bytes(self) -> int:
        return 0

    def ever_reserved_bytes(self) -> int:
        """The sum of all that the allocator has taken, whether or not it has given it back."""
        return 0

    def ever_requested_bytes(self) -> int:
        """The sum of the sizes of all tensors that were ever allocated, with no rounding."""
        return 0

    def why_allocations_are_unseen(self) -> str | None:
        """The reason why torch's profiler gets no allocations here; None if it does. Only then do sizes hold."""
        return "this device's allocator is not read"

    def capacity_bytes(self) -> int | None:
        """The most that torch could reserve: what it has, and what neither the context nor another process takes."""
        return None

    def locate(self, tensor: torch.Tensor) -> tuple[int, int] | None:
        """The address and the bytes of a plain tensor's storage; None if it has none on this device."""
        if tensor.device != self.torch_device:
            return None
        try:
            storage = tensor.untyped_storage()
            return (storage.data_ptr(), size) if (size := storage.nbytes()) else None
        except RuntimeError:  # torch.func's wrappers have no storage
            return None

    def tf32_allowed(self) -> frozenset[str]:
        """Which of "matmul" and "convolution" may run float32 as TF32."""
        return frozenset()


class CudaInterface(DeviceInterface):
    """A GPU under CUDA or ROCm."""

    profiler_type = "cuda"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device if device.index is not None else torch.device("cuda", torch.cuda.current_device()))
        self.gpus[self.torch_device.index] = self
        self._spare_events: list[Any] = []
        self._free_slots: dict[torch.dtype, list[torch.Tensor]] = {}  # pinned scalars, for `read_later`

    def add_gpu(self, index: int) -> None:
        if index not in self.gpus:
            self.gpus[index] = CudaInterface(torch.device("cuda", index))

    @property
    def name(self) -> str:
        """Unlike GPUs in one process get a name that has no known peak, as no single one's would be right."""
        return " and ".join(dict.fromkeys(map(torch.cuda.get_device_name, self.gpus)))

    def selected(self) -> Context:
        return torch.cuda.device(self.torch_device)

    def synchronize(self) -> None:
        for index in self.gpus:
            torch.cuda.synchronize(index)

    @contextlib.contextmanager
    def profiler_window(self) -> Iterator[None]:
        with self.selected():
            torch.cuda.profiler.start()
        try:
            yield
        finally:
            with self.selected():
                torch.cuda.profiler.stop()

    def current_stream(self) -> Any:
        return torch.cuda.current_stream(self.torch_device)

    def timestamp(self, stream: Any = None, reuse: Any = None) -> Any:
        event = torch.cuda.Event(enable_timing=True) if reuse is None else reuse
        event.record(self.current_stream() if stream is None else stream)
        return event

    def timestamp_if_possible(self) -> Any:
        if self.is_capturing_graph():
            return None
        return self.timestamp(reuse=self._spare_events.pop() if self._spare_events else None)

    def recycle(self, timestamp: Any) -> None:
        self._spare_events.append(timestamp)

    def has_reached(self, timestamp: Any) -> bool:
        return bool(timestamp.query())

    def wait_for(self, timestamp: Any) -> None:
        timestamp.synchronize()

    def elapsed_ns(self, start: Any, end: Any) -> int:
        return round(float(start.elapsed_time(end)) * 1e6)

    def is_capturing_graph(self) -> bool:
        return bool(torch.cuda.is_current_stream_capturing())

    def read_later(self, value: torch.Tensor) -> Reading | None:
        if not value.is_cuda:
            return super().read_later(value)
        if self.is_capturing_graph():
            return None
        slots = self._free_slots.setdefault(value.dtype, [])
        if not slots:
            with torch.inference_mode(False):
                slots += torch.zeros(_SLOTS_IN_A_BLOCK, dtype=value.dtype, device="cpu", pin_memory=True).unbind()
        return slots.pop().copy_(value.data.view(()) if value.dim() else value.data, non_blocking=True)

    def graph_replays_shown(self) -> Context:
        return kineto.graph_replays_shown()

    def launch_empty_kernels(self, count: int) -> None:
        with self.selected():
            cuda.launch_empty_kernels(count)

    def allocated_bytes(self) -> int:
        return self._statistics("allocated_bytes")["current"]

    def reserved_bytes(self) -> int:
        return self._statistics("reserved_bytes")["current"]

    def ever_reserved_bytes(self) -> int:
        return self._statistics("reserved_bytes")["allocated"]

    def ever_requested_bytes(self) -> int:
        return self._statistics("requested_bytes")["allocated"]

    def allocated_and_peak_bytes(self) -> tuple[int, int]:
        levels = [gpu._statistics("allocated_bytes") for gpu in self.gpus.values() if isinstance(gpu, CudaInterface)]
        return sum(level["current"] for level in levels), sum(level["peak"] for level in levels)

    def before_peak_resets(self, action: Callable[[], None]) -> Context:
        return cuda.before_peak_resets(action)

    def _statistics(self, name: str) -> Mapping[str, int]:
        """One of the allocator's statistics. ``torch.cuda.memory_stats`` would first flatten and sort all of them."""
        try:
            statistics = torch.cuda.memory_stats_as_nested_dict(self.torch_device)
        except RuntimeError:  # a pluggable allocator keeps none
            return Counter()
        return statistics[name]["all"] if statistics else Counter()

    def why_allocations_are_unseen(self) -> str | None:
        if (back_end := torch.cuda.get_allocator_backend()) != "native":
            return f"the {back_end} allocator does not report to torch's profiler, as the native one does"
        allocations = self._statistics("allocation")["allocated"]
        torch.empty(1, device=self.torch_device)
        if self._statistics("allocation")["allocated"] == allocations:
            return "torch's caching allocator is switched off, as by PYTORCH_NO_CUDA_MEMORY_CACHING"
        return None

    def capacity_bytes(self) -> int:
        free, total = torch.cuda.mem_get_info(self.torch_device)
        with self.selected():  # older releases leave the device that they are asked about current
            allowed = torch.cuda.get_per_process_memory_fraction(self.torch_device) * total
        return min(free + self.reserved_bytes(), round(allowed))

    def tf32_allowed(self) -> frozenset[str]:
        return cuda_tf32_allowed(rocm=torch.version.hip is not None)


def cuda_tf32_allowed(*, rocm: bool) -> frozenset[str]:
    """Read torch's TF32 switches, which a CPU build has too. That for convolutions never reaches ROCm's MIOpen."""
    backends: Any = torch.backends
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    # Reading the old switches raises once the new ones have been set, so the new ones come first.
    if hasattr(backends, "fp32_precision"):
        allowed = {"matmul": matmul.fp32_precision == "tf32", "convolution": cudnn.conv.fp32_precision == "tf32"}
    else:
        allowed = {"matmul": matmul.allow_tf32, "convolution": cudnn.allow_tf32}
    if rocm:
        del allowed["convolution"]
    return frozenset(name for name, is_allowed in allowed.items() if is_allowed)


_DEVICES = {"cuda": CudaInterface}


def device_for(device: torch.device) -> DeviceInterface:
    """The interface to a device."""
    return _DEVICES.get(device.type, DeviceInterface)(device)


def has_kernel_timing(device: torch.device) -> bool:
    """Whether we can time work on this kind of device."""
    return device.type in _DEVICES


def device_of(model: torch.nn.Module) -> torch.device:
    """The first accelerator that holds any of the model, as parts of it may be offloaded."""
    devices = (tensor.device for tensor in chain(all_parameters(model), all_buffers(model)))
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))


def gpu_indices_of(model: torch.nn.Module) -> set[int]:
    """The GPUs that hold any of the model: several under a ``device_map``."""
    devices = {tensor.device for tensor in chain(all_parameters(model), all_buffers(model))}
    return {device.index for device in devices if has_kernel_timing(device)}


def is_capturing_graph() -> bool:
    """Whether what the calling thread launches goes into a graph, and so does not run."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())  # type: ignore[no-untyped-call]


def profiler_records_kernels() -> bool:
    """Whether this build of torch has CUPTI, or ROCm's counterpart."""
    return torch.profiler.ProfilerActivity.CUDA in torch.profiler.supported_activities()


def has_nvtx() -> bool:
    """Whether this build of torch can give each operator an NVTX range."""
    return bool(torch.backends.cuda.is_built())
