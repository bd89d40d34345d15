"""What the names of Kineto's events mean, in a live step or a file, and how our own ranges are named there."""

import functools
import re
import string
from urllib.parse import quote, unquote

from lightning_gpuprof.analysis.attribution.places import INDUCTOR
from lightning_gpuprof.schema.trace import Activity, Kind

_OURS = "[gpuprof] "
_NAMED_BY_THE_USER = (Kind.LAYER, Kind.RANGE)
# Kineto's files change quotes and backslashes, and lose a name that has anything but printable ASCII.
_KEPT_IN_FILES = "".join(set(string.punctuation + " ") - set('"\\%'))
_NODE = "autograd::engine::evaluate_function: "
_BACK_ENDS = ("nccl:", "gloo:", "xccl:", "ucc:", "mpi:")
_COMMUNICATION = ("c10d::", "_c10d_functional", "c10d_functional::", "record_param_comms", *_BACK_ENDS)
_NO_MEANING = (
    "hccl:",  # it lasts until the result is used, with all the work that is done meanwhile inside it
    "TorchDynamo Cache Lookup",
    "Pregraph bytecode",
    "AOTDispatcher Runtime Wrapper",
    "CUDAGraphTreeManager.run_eager",  # torch 2.6 times a CUDA graph's warm-up as compilation, but it is the real pass
)
# Calls of the runtime that neither queue work nor wait for any. They can be most of a trace's calls.
RUNTIME_QUERIES = frozenset(
    {
        "cudaDeviceGetAttribute",
        "cudaEventQuery",
        "cudaFuncGetAttributes",
        "cudaFuncSetAttribute",
        "cudaGetErrorString",
        "cudaGetFuncBySymbol",
        "cudaOccupancyMaxActiveBlocksPerMultiprocessor",
        "cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags",
        "cudaPeekAtLastError",
        "cudaPointerGetAttributes",
        "cudaStreamGetCaptureInfo",
        "cudaStreamGetCaptureInfo_v2",
        "cudaStreamIsCapturing",
        "hipCtxGetCurrent",
        "hipDeviceGetAttribute",
        "hipEventQuery",
        "hipGetDevicePropertiesR0600",
        "hipPointerGetAttribute",
        "hipStreamGetCaptureInfo_v2",
        "hipStreamGetDevice",
        "hipStreamIsCapturing",
    }
)
_LIGHTNING_ACTIONS = {
    "train_dataloader_next": "data",
    "val_next": "data",
    "test_next": "data",
    "predict_next": "data",
    "batch_to_device": "transfer",
    "on_before_batch_transfer": "transfer",
    "training_step": "forward",
    "validation_step": "forward",
    "test_step": "forward",
    "predict_step": "forward",
    "configure_gradient_clipping": "clip",
    "optimizer_zero_grad": "zero_grad",
}
_DTYPES = {
    "float": "float32",
    "double": "float64",
    "c10::Half": "float16",
    "long int": "int64",
    "long": "int64",
    "long long": "int64",
    "int": "int32",
    "short int": "int16",
    "signed char": "int8",
    "unsigned char": "uint8",
    "c10::complex<c10::Half>": "complex32",
    "c10::complex<float>": "complex64",
    "c10::complex<double>": "complex128",
}
# XPU writes H for pinned host memory, and M for pageable.
_DIRECTIONS = dict.fromkeys(("HtoD", "H2D", "M2D"), "to_device") | dict.fromkeys(("DtoH", "D2H", "D2M"), "to_host")
_PAGEABLE = ("Pageable", "M2D", "D2M")
_NO_TENSOR = frozenset({"", "Scalar", "ScalarList", "TensorList", "GenericList", "Int", "Bool", "Double"})


def mark_name(kind: Kind, name: str, module_type: str = "") -> str:
    """The name under which one of our own ranges is recorded, such as ``[gpuprof] layer Conv2d: features.0``."""
    label = quote(name, safe=_KEPT_IN_FILES) if kind in _NAMED_BY_THE_USER else name
    return f"{_OURS}{kind.name.lower()} {quote(module_type)}".rstrip() + f": {label}"


def layer_type(name: str) -> str:
    """The class in the name of a layer's range, ours or Lightning's."""
    return unquote(re.split(r"[ .\]]", name.partition(": ")[0])[-1])


def optimizer_class(name: str) -> str | None:
    """``AdamW`` for the range ``Optimizer.step#AdamW.step``."""
    return name.partition("#")[2].removesuffix(".step") if name.startswith("Optimizer.step#") else None


def is_ours(name: str) -> bool:
    """Whether `mark_name` wrote this name."""
    return name.startswith(_OURS)


def lightning_phase(action: str) -> str | None:
    """The phase of one of Lightning's profiler actions, such as ``[Strategy]DDPStrategy.training_step``."""
    return _LIGHTNING_ACTIONS.get(action.rpartition(".")[2])


def classify(name: str, annotation: bool) -> tuple[Kind, str]:
    """The kind and the plain name of a host event. `annotation` says that it came from ``record_function``."""
    if name.startswith("aten::"):
        return Kind.OPERATOR, name
    if name.startswith(_OURS):
        head, _, label = name.removeprefix(_OURS).partition(": ")
        kind = Kind.__members__.get(head.partition(" ")[0].upper(), Kind.NOTE)
        return kind, unquote(label) if kind in _NAMED_BY_THE_USER else label
    if name.startswith(_NODE):
        return Kind.NODE, name.removeprefix(_NODE)
    if name.startswith(_COMMUNICATION):
        return Kind.COMMUNICATION, name
    if name.startswith("## Call CompiledFxGraph"):
        return Kind.OPERATOR, INDUCTOR
    if name.startswith(_NO_MEANING):
        return Kind.NOTE, name
    if name.endswith("(dynamo_timed)"):
        return Kind.OVERHEAD, "compile"
    if match := re.match(r"(?:\[pl\]\[profile\])?ProfilerStep#(\d{1,18})$", name):
        return Kind.STEP, match[1]
    if name.startswith("Optimizer.step#"):
        return Kind.PHASE, "optimizer"
    if name.startswith("Optimizer.zero_grad#"):
        return Kind.PHASE, "zero_grad"
    if name.startswith("enumerate(DataLoader)#"):
        return Kind.PHASE, "data"
    if name.startswith("[pl][profile]"):
        phase = lightning_phase(name)
        return (Kind.PHASE, phase) if phase else (Kind.NOTE, name)
    if name.startswith("[pl][module]"):
        return Kind.LAYER, name.partition(": ")[2]
    return Kind.RANGE if annotation else Kind.OPERATOR, name


def classify_beside_ours(name: str, annotation: bool) -> tuple[Kind, str]:
    """As `classify`, in a trace whose steps, phases, layers and ranges are our marks alone."""
    kind, label = classify(name, annotation)
    foreign = kind in (Kind.STEP, Kind.PHASE, Kind.LAYER, Kind.RANGE) and not is_ours(name)
    return Kind.NOTE if foreign else kind, label


def runs_apart(name: str) -> bool:
    """Whether a range is ended by another thread, so that it nests with nothing."""
    return name.startswith("gloo:")


@functools.lru_cache(maxsize=256)
def dtype_name(name: str) -> str | None:
    """torch's name for a C++ type in a trace; None if the argument is no tensor."""
    return None if name in _NO_TENSOR else _DTYPES.get(name, name.removeprefix("c10::").lower())


def device_activity(name: str, start: int, end: int, correlation: int, size: int = 0) -> Activity:
    """A kernel, a copy or a memset, as its name tells."""
    if name.startswith("Memset"):
        return Activity(name, start, end, correlation, copy="memset", bytes=size)
    if name.startswith("Memcpy"):
        direction = next((direction for word, direction in _DIRECTIONS.items() if word in name), "on_device")
        # ROCm says "Host" for CUDA's "Pageable" and "Pinned".
        pageable = None if "Host" in name else any(word in name for word in _PAGEABLE)
        return Activity(name, start, end, correlation, copy=direction, bytes=size, pageable=pageable)
    return Activity(name, start, end, correlation)
