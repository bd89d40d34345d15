"""Running a model on tensors that have shapes and no memory.

The modules of this package import private names of torch. Call `require` before importing any of them.
"""

import torch

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.torch_internals.features import find

_FAKE_TENSORS = "torch._subclasses.fake_tensor"
NEEDS = (
    *(f"{_FAKE_TENSORS}:{name}" for name in ("FakeTensor", "FakeTensorMode")),
    *(f"{_FAKE_TENSORS}:{name}Exception" for name in ("DataDependentOutput", "DynamicOutputShape")),
    f"{_FAKE_TENSORS}:UnsupportedOperatorException",
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch.utils._python_dispatch:_disable_current_modes",
    "torch._prims_common:suggest_memory_format",
    "torch.utils._pytree:tree_map_only",
    "torch.autograd:_enable_record_function",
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
)


def require() -> None:
    for name in NEEDS:
        if find(name) is None:
            raise InputError(
                f"estimate needs {name.replace(':', '.')}, a private API that torch {torch.__version__} lacks. "
                "Use another release of torch, or measure the step with profile()."
            )
