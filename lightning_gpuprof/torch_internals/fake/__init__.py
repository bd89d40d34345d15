"""Running a model on tensors that have shapes and no memory.

The way in is `stand_ins`, which swaps a model's tensors for fake ones. Every operator then passes through
`dispatch_mode`. That runs it for real if its inputs have `values` and it is cheap, and otherwise works out only the
`shapes` of its results. `cuda` makes torch choose the operators that it would on a GPU, and `random_draws` controls the
random numbers on which a step may branch.

These modules import private names of torch. Import and use them only inside `explained`.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import nn

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.torch_internals import autograd
from lightning_gpuprof.torch_internals.features import Feature, succeeds

_FAKE_TENSORS = "torch._subclasses.fake_tensor"
ESTIMATES = Feature(
    *(f"{_FAKE_TENSORS}:{name}" for name in ("FakeTensor", "FakeTensorMode")),
    *(f"{_FAKE_TENSORS}:{name}Exception" for name in ("DataDependentOutput", "DynamicOutputShape")),
    f"{_FAKE_TENSORS}:UnsupportedOperatorException",
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch.utils._python_dispatch:_disable_current_modes",
    "torch._prims_common:suggest_memory_format",
    "torch.utils._pytree:tree_map_only",
    "torch.autograd:_enable_record_function",
    "torch.nn:Module._apply",
    "torch:Tensor._make_subclass",
    "torch:Tensor._make_wrapper_subclass",
    "torch._C:_DisableTorchDispatch",
    "torch._C:DisableTorchFunction",
    "torch._C:_current_autograd_node",
    "torch._C:_dispatch_get_all_op_names",
    "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "torch._C:_ExcludeDispatchKeyGuard",
    "torch._C:_SetExcludeDispatchKeyGuard",
    "torch._C:_IncludeDispatchKeyGuard",
    "torch._C:_PreserveDispatchKeyGuard",
    reads=[
        *("_schema", "_parameters", "_buffers"),
        *("_validate_device", "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", "_set_compilation_env"),
        "_temp_remove_metadata_torch_function_mode",
    ],
    without="estimate cannot run",
)


@contextlib.contextmanager
def explained(trial: Callable[[], bool]) -> Iterator[None]:
    """Give one clear error where torch has changed. A failure is torch's if `trial`, of a known model, fails too."""
    name = ESTIMATES.missing() or autograd.ENGINE.missing()
    needed = "a private API" if name is None else f"{name.replace(':', '.')}, a private API"
    message = (
        f"estimate needs {needed} that torch {torch.__version__} lacks, or has changed. "
        "Use another release of torch, or measure the step with profile()."
    )
    if name is not None or not autograd.ENGINE.available():
        raise InputError(message)
    try:
        yield
    except Exception as error:
        if succeeds(trial):
            raise
        raise InputError(message) from error
    if not autograd.ENGINE.available():  # it may fail in use
        raise InputError(message)


@contextlib.contextmanager
def swapped(module: nn.Module, name: str, parameter: nn.Parameter) -> Iterator[None]:
    """Give a module another parameter for a while, past any hook on its assignment."""
    original, module._parameters[name] = module._parameters[name], parameter
    try:
        yield
    finally:
        module._parameters[name] = original
