"""Putting fake tensors in the place of a model's own, and of those that a step closes over.

Calls that cannot run on the CPU are swapped too: a move to a GPU does nothing, and ``flex_attention`` becomes a fused
attention operator, since its compiled kernel keeps no matrix of scores either.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.attention import flex_attention
from torch.overrides import TorchFunctionMode

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.torch_internals import module_parts, patches
from lightning_gpuprof.torch_internals.fake.dispatch_mode import FakeDispatchMode, unobserved
from lightning_gpuprof.torch_internals.fake.shapes import CPU, ShapeTensor

FLEX_ATTENTION = "flex_attention"
_FLEX_OPERATOR = getattr(flex_attention, "flex_attention_hop", None)
_FLEX_RETURNS_MAXIMA = hasattr(flex_attention, "AuxOutput")


class StandIns:
    """The fake tensors of one run, each of which stands in for a tensor of the user's.

    `dtype`, if given, replaces that of floating-point weights and inputs. `casts` has exceptions, by a weight's name.
    """

    def __init__(self, operators: FakeDispatchMode, dtype: torch.dtype | None, casts: dict[str, torch.dtype]) -> None:
        self._operators, self._dtype, self._casts = operators, dtype, casts
        self._modules: dict[int, nn.Module] = {}  # the modules that hold stand-ins, by id
        self._undo = contextlib.ExitStack()
        self._made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # holding the original keeps its id taken

    @contextlib.contextmanager
    def in_place(self, model: nn.Module) -> Iterator[None]:
        """Inside, the model holds stand-ins for its tensors. Afterwards it is as it was, whatever was set on it."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._undo)
            for name, dtype in self._casts.items():
                self._stand_in(model.get_parameter(name), dtype)
            for module in model.modules():
                self._take_over(module)
            stack.enter_context(patches.wrapped(nn.Module, "_apply", self._converting_stand_ins))
            stack.enter_context(_flex_allowed_on_cpu())
            stack.enter_context(self._operators)
            stack.enter_context(_ArgumentSwapMode(self, self._operators))
            yield

    def argument(self, value: Any) -> Any:
        """What a torch function gets in place of a value: everything is on the CPU, and nothing is the model's own."""
        if type(value) in (list, tuple):
            return type(value)(map(self.argument, value))
        if isinstance(value, torch.device):
            return CPU
        if not isinstance(value, torch.Tensor) or isinstance(value, FakeTensor):
            return value
        if id(value) in self._made or not value.is_cpu:
            return self._stand_in(value)
        has_other_dtype = self._dtype not in (None, value.dtype) and value.is_floating_point()
        return self._stand_in(value) if has_other_dtype and not self._operators.values.is_ours(value) else value

    def _take_over(self, module: nn.Module) -> None:
        """Replace one module's own parameters and buffers, and arrange to put them back."""
        if id(module) in self._modules:
            return
        self._modules[id(module)] = module
        self._undo.enter_context(module_parts.attributes_kept(module))
        tables: tuple[Any, ...] = (module._parameters, module._buffers)
        for tensors in tables:
            for name, tensor in list(tensors.items()):
                if tensor is not None:
                    _check_plain(tensor, f"{type(module).__name__}.{name}")
                    tensors[name] = self._stand_in(tensor)
                    self._undo.callback(tensors.__setitem__, name, tensor)

    def _converting_stand_ins(self, apply: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
        """Replace the code behind a module's ``to`` and ``half``, which fails on fake parameters that are in use."""
        thread = threading.get_ident()

        def convert(module: Any, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
            if threading.get_ident() != thread:
                return apply(module, fn, recurse)
            for child in module.children() if recurse else ():
                child._apply(fn)
            with unobserved():
                self._take_over(module)  # it may be no part of the model, as a teacher is not
            for parameter in module.parameters(recurse=False):
                with torch.no_grad():
                    if (converted := fn(parameter)) is not parameter:
                        parameter.data = converted
            for name, buffer in list(module.named_buffers(recurse=False)):
                module._buffers[name] = fn(buffer)
            return module

        return convert

    def _stand_in(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> Any:
        if id(tensor) not in self._made:
            dtype = dtype or (self._dtype if self._dtype and tensor.is_floating_point() else tensor.dtype)
            with unobserved():
                made = self._operators.copy_of(tensor, dtype)
                if isinstance(tensor, nn.Parameter):
                    made = nn.Parameter(made, tensor.requires_grad)
                else:
                    made.requires_grad_(tensor.requires_grad)
            self._made[id(tensor)] = tensor, made
        return self._made[id(tensor)][1]


class _ArgumentSwapMode(TorchFunctionMode):
    """Swaps the tensors that a step closes over, before autocast and autograd see them."""

    def __init__(self, stand_ins: StandIns, operators: FakeDispatchMode) -> None:
        super().__init__()
        self._swap, self._names = stand_ins.argument, operators.names

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads_attribute = len(args) == 1 and type(args[0]) is ShapeTensor and getattr(func, "__name__", "") == "__get__"
        if reads_attribute or func is torch.device:
            return func(*args, **kwargs or {})
        args = self._swap(tuple(args))
        kwargs = {key: CPU if key == "device" else self._swap(value) for key, value in (kwargs or {}).items()}
        if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.to and len(args) > 1 and isinstance(args[1], str | int):
            args = (args[0], CPU, *args[2:])
        if func is torch.Tensor.__format__ and isinstance(args[0], FakeTensor) and not args[0].dim():
            args, func = (args[0].item(), *args[1:]), format
        if func is _FLEX_OPERATOR:
            self._names.add(FLEX_ATTENTION)
            return _flex_as_fused_attention(*args)
        return func(*args, **kwargs)


def only_stand_ins() -> contextlib.AbstractContextManager[None]:
    """Switch off the swapping of arguments. Our own code meets only stand-ins, and runs several times faster so."""
    switched_off: contextlib.AbstractContextManager[None] = torch._C.DisableTorchFunction()
    return switched_off


def _check_plain(tensor: torch.Tensor, name: str) -> None:
    if nn.parameter.is_lazy(tensor):
        raise InputError(f"estimate: {name} has no shape yet. Call the lazy model once; the meta device will do.")
    if not (type(tensor) in (torch.Tensor, nn.Parameter) or isinstance(tensor, FakeTensor)) or tensor.is_quantized:
        raise InputError(
            f"estimate: {name} is a {type(tensor).__name__} of {tensor.dtype}, and only plain tensors can be faked. "
            "Of quantized layers, only bitsandbytes' linear ones are known. Give the model before it is sharded or "
            "quantized, and set shards= or quantize=."
        )


@contextlib.contextmanager
def _flex_allowed_on_cpu() -> Iterator[None]:
    """Lift two obstacles: torch refuses flex attention's backward on a CPU, and traces even eager calls with Dynamo."""
    replacements = {
        "_validate_device": lambda *tensors: None,
        "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG": True,
        "setup_compilation_env": contextlib.nullcontext,
        "_set_compilation_env": contextlib.nullcontext,
        "_temp_remove_metadata_torch_function_mode": functools.partial(contextlib.nullcontext, None),
    }
    with contextlib.ExitStack() as stack:
        for name, replacement in replacements.items():
            if hasattr(flex_attention, name):
                stack.enter_context(patches.replaced(flex_attention, name, replacement))
        yield


def _flex_as_fused_attention(query: Any, key: Any, value: Any, _score_mod: Any, block_mask: Any, *_: Any) -> Any:
    """The results of flex attention's operator, from the fused attention that costs about the same."""
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    if query.dtype != torch.float32 and query.shape[-1] == value.shape[-1]:
        attend = torch.ops.aten._scaled_dot_product_flash_attention
        output, logsumexp, *_ = attend(query, key, value, is_causal=_is_causal(block_mask))
    else:
        output, logsumexp, *_ = attend(query, key, value, None, True, is_causal=_is_causal(block_mask))
    logsumexp = logsumexp[..., : query.shape[2]]
    return (output, logsumexp, logsumexp) if _FLEX_RETURNS_MAXIMA else (output, logsumexp)


def _is_causal(block_mask: Any) -> bool:
    """A mask with no more blocks than a causal one counts as causal, and any other as dense."""
    tables: list[Any] = [table for table in block_mask if table is None or isinstance(table, torch.Tensor)]
    partial_counts, indices, full_counts = tables[:3]
    if type(partial_counts) is not torch.Tensor or indices.shape[-1] == 1:  # unknown, or a single block
        return False
    with unobserved():
        counts = partial_counts if full_counts is None else partial_counts + full_counts
        return bool((counts <= torch.arange(1, counts.shape[-1] + 1, device="cpu")).all())
