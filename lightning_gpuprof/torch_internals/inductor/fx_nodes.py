"""What an FX node tells: the modules that it comes from, and the operator call that it stands for."""

import contextlib
import hashlib
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from lightning_gpuprof.analysis.flops import registry
from lightning_gpuprof.torch_internals.features import find
from lightning_gpuprof.torch_internals.inductor.graph_map import GraphOperation, ModuleOrigin, Size

SIZE_PRINTER = "torch._inductor.codegen.wrapper:pexpr"
_ORIGINS = "lightning_gpuprof_origins"  # in the meta of a node that a rewrite made
_OPERATIONS = "lightning_gpuprof_operations"
_MATMULS = re.compile(r"aten::(mm|bmm|mv|dot|vdot|addmm|baddbmm|addmv)$")
# A random operator that a checkpoint runs again is wrapped in one of these. Each has the index of its argument that is
# the operator, whose own arguments follow.
_RANDOM_WRAPPERS = {"graphsafe_run_with_rng_state": 0, "run_and_save_rng_state": 0, "run_with_rng_state": 1}
_FREE = (
    "aten::_unsafe_view",
    "aten::sym_size",
    "aten::sym_stride",
    "aten::sym_numel",
    "aten::full",
    "aten::scalar_tensor",
    "prims::iota",
)


def origins_of(node: Any) -> tuple[ModuleOrigin, ...]:
    """Empty for a node that belongs to no module's code, such as a sum of gradients or a folded constant."""
    meta = node.meta
    if _ORIGINS in meta:
        origins: tuple[ModuleOrigin, ...] = meta[_ORIGINS]
        return origins
    stack = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack")
    if not stack and _wraps_random_operator(node):  # torch leaves the operator's metadata on its results alone
        return origins_of_all(node.users)[:1]
    # Older releases tag no node, and give none of backward a stack of its own.
    backward = meta["partitioner_tag"] == "is_backward" if "partitioner_tag" in meta else "nn_module_stack" not in meta
    if not stack:
        sums_gradients = backward and "fwd_nn_module_stack" not in meta and operator_name(node) == "aten::add"
        if sums_gradients or "original_aten" not in meta:
            return ()
    return (ModuleOrigin(tuple(path for path, _ in (stack or {}).values()), backward),)


def origins_of_all(nodes: Iterable[Any]) -> tuple[ModuleOrigin, ...]:
    return tuple(dict.fromkeys(origin for node in nodes for origin in origins_of(node)))


def operator_name(node: Any) -> str:
    """As a trace names it; empty if the node calls no operator."""
    target, _ = _call_of(node)
    if isinstance(target, torch._ops.OpOverload):
        return str(target._schema.name)
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order::{target.name()}"
    return ""


def does_work(node: Any) -> bool:
    """Views, sizes and constants cost nothing, so they make no kernel serve their layer."""
    if node.op != "call_function" or node.target is operator.getitem or operator_name(node) in _FREE:
        return False
    return not getattr(node.target, "is_view", False)


def is_matmul(node: Any) -> bool:
    """Also a convolution, an attention, or a rewrite's stand-in for some of them."""
    return _OPERATIONS in node.meta or registry.has_formula(operator_name(node))


def operations_of(node: Any) -> tuple[GraphOperation, ...]:
    if _OPERATIONS in node.meta:
        operations: tuple[GraphOperation, ...] = node.meta[_OPERATIONS]
        return operations
    name = operator_name(node)
    if not name:
        return ()
    shapes, dtypes, scalars = [], [], []
    for given in _arguments(node):
        value: Any = given.meta.get("val") if isinstance(given, torch.fx.Node) else given
        is_tensor = isinstance(value, torch.Tensor)
        shapes.append(tuple(map(_size, value.shape)) if is_tensor else ())
        dtypes.append(_dtype_name(value) if is_tensor else None)
        scalars.append(value if _is_scalar(value) else None)
    return (GraphOperation(_first_origin(node), name, tuple(shapes), tuple(dtypes), tuple(scalars)),)


def decomposed_matmul(node: Any) -> GraphOperation | None:
    """Inductor turns a thin matmul into a multiplication and a sum: one multiply-add for each element of the former."""
    original = getattr(node.meta.get("original_aten"), "_schema", None)
    if operator_name(node) != "aten::mul" or original is None or not _MATMULS.match(original.name):
        return None
    if not all(isinstance(factor, torch.fx.Node) for factor in node.args):  # alpha or beta
        return None
    result = node.meta["val"]
    vector, dtype = (_size(result.numel()),), _dtype_name(result)
    return GraphOperation(_first_origin(node), "aten::dot", (vector, vector), (dtype, dtype), (None, None))


@contextlib.contextmanager
def origins_kept(graph: Any, matched: list[Any]) -> Iterator[None]:
    """Around a rewrite: the nodes that it adds inherit the origins of those that it matched.

    torch copies the last node's metadata, and none of backward's: ``x + mm`` becomes an ``addmm`` of no layer.
    """
    matmuls = [node for node in matched if is_matmul(node)]
    of_matmuls = origins_of_all(matmuls)
    of_others = origins_of_all(node for node in matched if does_work(node) and not is_matmul(node))
    operations = tuple(operation for node in matmuls for operation in operations_of(node))
    create, added = graph.create_node, []

    def create_and_list(*args: Any, **kwargs: Any) -> Any:
        added.append(create(*args, **kwargs))
        return added[-1]

    torchs_own = vars(graph).get("create_node")  # it watches its rewrites in the same way
    graph.create_node = create_and_list
    try:
        yield
    finally:
        del graph.create_node
        if torchs_own is not None:
            graph.create_node = torchs_own
    for node in added:
        stands_in = bool(matmuls) and does_work(node) and not operator_name(node) and callable(node.target)
        if stands_in and hasattr(node.target, "_inductor_lowering_function"):
            node.meta[_OPERATIONS] = operations
        inherited = of_matmuls or of_others if is_matmul(node) else of_others or of_matmuls
        node.meta[_ORIGINS] = _of_one_pass(inherited, node)


def fingerprint(module: Any) -> str:
    """A hash of each node's origins, in a graph and its subgraphs. torch's cache keys leave them out."""
    digest = hashlib.sha256()
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            digest.update(repr(origins_of(node)).encode())
    return digest.hexdigest()


def _of_one_pass(origins: tuple[ModuleOrigin, ...], node: Any) -> tuple[ModuleOrigin, ...]:
    """A rewrite of attention matches forward and backward at once, and adds one operator for each."""
    if not is_matmul(node) or len({origin.backward for origin in origins}) < 2:
        return origins
    return tuple(origin for origin in origins if origin.backward == ("backward" in operator_name(node)))


def _wraps_random_operator(node: Any) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() in _RANDOM_WRAPPERS


def _call_of(node: Any) -> tuple[Any, Sequence[Any]]:
    """What a node really calls, and the positional arguments of that call."""
    if _wraps_random_operator(node):
        target, *args = node.args[_RANDOM_WRAPPERS[node.target.name()] :]
        return target, args
    return node.target, node.args


def _arguments(node: Any) -> list[Any]:
    """In the order of the operator's schema, if it has one."""
    target, args = _call_of(node)
    declared = target._schema.arguments if isinstance(target, torch._ops.OpOverload) else []
    return [*args, *(node.kwargs.get(later.name, later.default_value) for later in declared[len(args) :])]


def _first_origin(node: Any) -> ModuleOrigin:
    return next(iter(origins_of(node)), ModuleOrigin((), backward=True))


def _size(size: Any) -> Size:
    if isinstance(size, int):
        return size
    expression = size.node.expr
    return int(expression) if expression.is_number else str(find(SIZE_PRINTER)(expression))


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _is_scalar(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_scalar, value))
    return type(value) in (bool, int, float)
