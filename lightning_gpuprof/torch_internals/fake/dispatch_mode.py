"""The dispatch mode of a fake run: each operator runs for real if that is possible and cheap, and else on shapes."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from lightning_gpuprof.analysis.flops.registry import has_formula
from lightning_gpuprof.schema.fake_call import Operation, TensorInfo
from lightning_gpuprof.torch_internals.fake import random_draws, shapes
from lightning_gpuprof.torch_internals.fake.shapes import CPU, on_meta, shaped_like
from lightning_gpuprof.torch_internals.fake.values import RealValues, tensors_among
from lightning_gpuprof.torch_internals.kineto import record_function

_NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
_CHOOSING = frozenset(f"aten::{name}" for name in ("topk", "sort", "max", "argmax"))
# The result of these losses is one number, in a storage that has room for the loss of each element.
_REDUCE_IN_PLACE = frozenset(
    f"aten::{name}" for name in ("mse_loss", "smooth_l1_loss", "soft_margin_loss", "binary_cross_entropy")
)
_FIRST_ARGUMENT = object()  # cached for an operator that returns its first argument, as in-place ones do


class OperatorListener(Protocol):
    """Is told of each operator of a fake run."""

    def ran(self, operation: Operation, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        """An operator that is no view has run."""


class _OperatorFacts(NamedTuple):
    """What is true of every call of one operator."""

    name: str
    is_plumbing: bool  # it does no work on tensors, such as the profiler's own operators
    is_view: bool
    reads_values: bool  # its result, or that result's shape, depends on its inputs' values
    arguments: tuple[tuple[str, Any], ...]  # names and defaults
    written: tuple[str, ...]  # the arguments that it writes to


class _DispatchedCall(NamedTuple):
    """One call of an operator."""

    func: Any
    facts: _OperatorFacts
    args: Any
    kwargs: dict[str, Any]
    key: Any  # equal for calls that differ only in their tensors' values
    inputs: list[torch.Tensor]
    written: list[torch.Tensor]


class FakeDispatchMode(TorchDispatchMode):
    """Runs each operator on shapes or for real, and describes the call to a listener.

    Attributes:
        names: The names of the operators that ran.
        values: Which tensors have real values.
    """

    def __init__(self, listener: OperatorListener, draws: random_draws.RandomDraws, results: dict[Any, Any]) -> None:
        super().__init__()
        self._draws = draws
        self.names: set[str] = set()
        self.values = RealValues()
        self._listener = listener
        self._operations: dict[Any, Operation] = {}
        self._results = results  # a cache of results, on the meta device. Most calls repeat, and torch's own is slow

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled in a fake run, and the wrapper that hides a mode from Dynamo is slow

    def copy_of(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A tensor like this one on the CPU, with its values only if it is small and no weight."""
        if tensor.layout is not torch.strided:
            return tensor.detach().to(CPU, dtype)
        if isinstance(tensor, nn.Parameter | FakeTensor) or not self.values.affords(tensor):
            return shaped_like(tensor, dtype)
        if not tensor.is_meta:
            real = tensor.detach().to(CPU, dtype, copy=True)
        elif not tensor.dim() and not tensor.is_floating_point():  # a counter, by which BatchNorm may divide
            real = torch.zeros((), dtype=dtype, device=CPU)
        else:
            return shaped_like(tensor, dtype)
        self.values.keep(real)
        return real

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        facts, kwargs = _facts_of(func), kwargs or {}
        if facts.is_plumbing:
            return func(*args, **kwargs)
        self.names.add(facts.name)
        with torch._C.DisableTorchFunction():
            if has_formula(facts.name):
                with record_function("ran"):  # shows that it ran: checkpointing records matmuls that never do
                    pass
            elif facts.name in shapes.CALL_MATMULS:
                with record_function("stand-in"):
                    shapes.show_inner_matmuls(func, args, kwargs)
            if facts.is_view:
                with _Unrecorded():
                    view = shapes.run_view(func, args, kwargs)
                return self.values.keep(view) if facts.name == "aten::lift_fresh" else view
            inputs = list(tensors_among((args, tuple(kwargs.values()))))
            with _Unrecorded():
                operation, outputs, result = self._call(func, facts, args, kwargs, inputs)
            self._listener.ran(operation, inputs, outputs)
            return result

    def _call(
        self, func: Any, facts: _OperatorFacts, args: Any, kwargs: dict[str, Any], inputs: list[torch.Tensor]
    ) -> tuple[Operation, list[torch.Tensor], Any]:
        """Run an operator. Returns its description, the tensors that it made or wrote to, and its result."""
        key = (func, _described(args), _described(tuple(kwargs.items())), tuple(map(type, args)))
        written = [tensor for name in facts.written for tensor in tensors_among(_argument(facts, args, kwargs, name))]
        result = self._result(_DispatchedCall(func, facts, args, kwargs, key, inputs, written))
        outputs = written or list(tensors_among(result))
        operation = self._operations.get(key)
        if operation is None or facts.reads_values:
            arguments = {name: _described(value) for name, value in _arguments(facts, args, kwargs).items()}
            on_host = all(not tensor.dim() and self.values.is_known(tensor) for tensor in (*inputs, *outputs))
            operation = Operation(facts.name, arguments, tuple(map(_described, outputs)), on_host)
            if any(tensor.dim() for tensor in (*inputs, *outputs)):
                self._operations[key] = operation
        return operation, outputs, result

    def _result(self, call: _DispatchedCall) -> Any:
        """Compute real values where they are needed or cheap, and otherwise only shapes."""
        values, facts = self.values, call.facts
        has_values = all(map(values.is_known, call.inputs)) and all(map(values.is_ours, call.written))
        can_run = has_values and not has_formula(facts.name)  # matmuls never run for real
        # Routing is whatever follows from our made-up choice of experts.
        is_routing = (can_run or facts.reads_values) and any(map(values.is_routing, call.inputs))
        values.used_routing |= is_routing and facts.reads_values

        def run_for_real() -> Any:
            real = call.func(*call.args, **call.kwargs)
            if facts.name in random_draws.OPERATORS:
                self._draws.overwrite(facts.name, _arguments(facts, call.args, call.kwargs), real)
            return values.keep(real, is_routing)

        if can_run and (call.written or facts.reads_values):  # shapes alone would not do
            return run_for_real()
        if facts.name.startswith("aten::_foreach_") and _are_fake(call.args[0]):
            return _shaped(shapes.foreach_result(facts.name, call.args))
        rule = None if can_run else shapes.SHAPE_RULES.get(facts.name)
        if rule is not None and (on_meta_device := rule(call.args, call.kwargs, values.is_known)) is not None:
            return _shaped(on_meta_device)
        try:
            result = self._fake_result(call)
        except (*_NEEDS_VALUES, fake_tensor.UnsupportedOperatorException) as error:
            if can_run:  # torch has no fake result for it
                return run_for_real()
            if isinstance(error, _NEEDS_VALUES):
                return values.guess(facts.name, call.args)
            raise
        is_cheap = can_run and all(values.affords(tensor, is_routing) for tensor in tensors_among(result))
        if is_cheap:
            with contextlib.suppress(NotImplementedError):  # only a GPU has it
                return run_for_real()
        for tensor in call.written:
            if not isinstance(tensor, FakeTensor):
                values.miss_write(tensor)
        return self._corrected(call, result)

    def _corrected(self, call: _DispatchedCall, result: Any) -> Any:
        """torch's fake result, with the storages that the real kernel takes, and with experts chosen evenly."""
        name, args = call.facts.name, call.args
        if name == "aten::mkldnn_rnn_layer":
            return (*result[:3], shaped_like(shapes.lstm_workspace(args[0], args[2])))
        if name == "aten::_cudnn_rnn":
            return (*result[:3], shaped_like(shapes.cudnn_rnn_reserve(args)), result[4])
        if name in _REDUCE_IN_PLACE and not result.dim():
            elements = torch.empty(args[0].shape, dtype=result.dtype, device="meta")
            return shaped_like(elements).as_strided((), ())
        if name in _CHOOSING and not call.written and _chooses_columns(call.facts, args, call.kwargs):
            if isinstance(result, torch.Tensor):
                return self.values.even_choices(args[0], result)
            return result[0], self.values.even_choices(args[0], result[1])
        return result

    def _fake_result(self, call: _DispatchedCall) -> Any:
        """The result of torch's fake kernel, or that of an equal call if there was one."""
        func, args, kwargs, inputs = call.func, call.args, call.kwargs, call.inputs
        key = (call.key, torch.get_default_dtype())
        if key in self._results:
            cached = self._results[key]
            return args[0] if cached is _FIRST_ARGUMENT else _shaped(cached)
        result = shapes.run_on_shapes(func, args, kwargs)
        outputs = list(tensors_among(result))
        if any(tensor.layout is not torch.strided for tensor in (*inputs, *outputs)) or "out" in kwargs:
            return result
        if args and result is args[0]:
            self._results[key] = _FIRST_ARGUMENT
        elif not func._schema.is_mutable and outputs:
            self._results[key] = tree_map_only(torch.Tensor, on_meta, result)
        return result


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Inside, neither the profiler nor the fake run sees an operator. It is for work that is no part of the step."""
    with _Unrecorded(), _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def in_backward() -> bool:
    """Whether autograd is running a node on this thread, as it is during a checkpoint's second forward too."""
    return torch._C._current_autograd_node() is not None


@functools.cache
def _facts_of(func: Any) -> _OperatorFacts:
    schema, tags = func._schema, func.tags
    return _OperatorFacts(
        name=schema.name,
        is_plumbing=schema.name.startswith(("prim::", "profiler::")),
        is_view=shapes.is_view(func),
        reads_values=torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags,
        arguments=tuple((argument.name, argument.default_value) for argument in schema.arguments),
        written=tuple(
            argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write
        ),
    )


def _are_fake(tensors: Any) -> bool:
    return isinstance(tensors, list | tuple) and all(type(tensor) is shapes.ShapeTensor for tensor in tensors)


def _shaped(result: Any) -> Any:
    """A result with new fake tensors in place of its meta tensors."""
    if isinstance(result, torch.Tensor):
        return shaped_like(result)
    return type(result)(map(_shaped, result)) if type(result) in (list, tuple) else result


def _argument(facts: _OperatorFacts, args: Any, kwargs: dict[str, Any], name: str) -> Any:
    for position, (candidate, default) in enumerate(facts.arguments):
        if candidate == name:
            return args[position] if position < len(args) else kwargs.get(name, default)
    return None


def _arguments(facts: _OperatorFacts, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: _argument(facts, args, kwargs, name) for name, _ in facts.arguments}


def _chooses_columns(facts: _OperatorFacts, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call picks the best columns of each row of scores, as a router picks experts for each token."""
    scores = args[0]
    along_rows = _argument(facts, args, kwargs, "dim") in (-1, scores.dim() - 1)
    return bool(scores.dim() > 1 and scores.is_floating_point() and along_rows)


def _described(value: Any) -> Any:
    """An argument as plain, hashable data."""
    if isinstance(value, torch.Tensor):
        strides = value.stride() if value.layout is torch.strided else (0,) * value.dim()
        return TensorInfo(tuple(value.shape), strides, _dtype_name(value.dtype), value.element_size())
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return value if value is None or isinstance(value, int | float | str) else str(value)


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class _Unrecorded:
    """Hides our own operators from the profiler, or the trace would have each one twice, and its decomposition too."""

    def __enter__(self) -> None:
        torch.autograd._enable_record_function(False)  # type: ignore[attr-defined]

    def __exit__(self, *_: object) -> None:
        torch.autograd._enable_record_function(True)  # type: ignore[attr-defined]
