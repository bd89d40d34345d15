"""What tells that a trace's work ran on an accelerator, and on which kind."""

import re

from lightning_gpuprof.schema.records import Note

GPU = "GPU"  # of NVIDIA or AMD
_UNNAMED = "accelerator"
# Kineto's categories for other devices than those, and the one of torch_npu's arrows.
_ACCELERATOR_CATEGORIES = {
    "xpu_runtime": "XPU",
    "xpu_driver": "XPU",
    "mtia_runtime": "MTIA",
    "mtia_ccp_events": "MTIA",
    "hpu_op": "HPU",
    "async_npu": "NPU",
    "privateuse1_runtime": _UNNAMED,
    "privateuse1_driver": _UNNAMED,
    "glow_runtime": _UNNAMED,
}
_OPERATORS = {
    GPU: r"nccl:|aten::_?(cudnn|miopen)_(?!is_)",
    "XPU": r"xccl:",
    "MPS": r"aten::\w*(?<![a-z])mps(?![a-z])",
    "HPU": r"hpu::",
    "NPU": r"npu::|aclnn",
    "XLA": r"xla::",
    _UNNAMED: r"hccl:|aten::(record_stream|\w+_overrideable|_scaled_dot_product_(flash|efficient|cudnn)_attention)$",
}
_DEVICE_TYPES = {1: GPU, 6: GPU, 12: "XPU", 13: "MPS", 15: "HPU", 19: "MTIA"}  # c10::DeviceType


def _accelerator_of_type(number: int) -> str:
    return _DEVICE_TYPES.get(number, _UNNAMED)


def _accelerator_of_operator(name: str) -> str | None:
    """The kind of accelerator that an operator or a range needs; None if a CPU can run it."""
    return next((kind for kind, pattern in _OPERATORS.items() if re.match(pattern, name)), None)


def _most_specific_accelerator(kinds: set[str]) -> str | None:
    return min(kinds, key=lambda kind: (kind == _UNNAMED, kind == GPU, kind), default=None)


def _note_on_accelerator(kind: str, *, has_kernel_times: bool) -> Note:
    """For a device that is not known to be one of NVIDIA's or AMD's."""
    if has_kernel_times:
        return Note(
            "other-accelerator",
            f"The work ran on an {kind}, which this report calls the GPU. Its host synchronisations are not "
            "recognised, so the idle time that they cause is listed under other causes.",
        )
    return Note(
        "host-time-only",
        f"The work ran on an {kind}, but the trace ties no kernels to the operators: times are the host's, and rates "
        "are unknown. If torch.profiler has an activity for the device, record with it.",
    )
