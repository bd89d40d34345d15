"""Building a graph's map as Inductor compiles it.

`build_map` goes from each statement of the wrapper, through the scheduler's nodes, to the FX nodes that they came from.
The second half of the file reads an FX node: the modules that it comes from, and the operator call that it stands for.
"""

import contextlib
import hashlib
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lightning_gpuprof.analysis.flops import registry
from lightning_gpuprof.torch_internals.features import find
from lightning_gpuprof.torch_internals.inductor.graph_map import GraphMap, GraphOperation, ModuleOrigin, Size, Statement
from lightning_gpuprof.torch_internals.inductor.wrapper_code import WorkStatement, work_statements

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

_BUFFER = re.compile(r"\bbuf\d+\b")
_FOR_THE_GRAPH = ModuleOrigin((), backward=True)


class KernelCall(NamedTuple):
    name: str
    buffers: frozenset[str]  # among its arguments
    nodes: list[Any]  # of the scheduler


@dataclass
class KernelLog:
    """The generated kernels of one graph. Inductor marks some nodes as run, and then writes their kernel's call."""

    calls: list[KernelCall] = field(default_factory=list)
    _nodes: list[Any] = field(default_factory=list)

    def note_node(self, node: Any) -> None:
        if type(node).__name__ == "SchedulerNode":  # others call a library, or do nothing
            self._nodes.append(node)

    def note_call(self, name: str, arguments: Sequence[Any]) -> None:
        """Note a kernel's call. One with no nodes is the user's own, or a later stage of the last one."""
        buffers = frozenset(_BUFFER.findall(" ".join(map(str, arguments))))
        self.calls.append(KernelCall(name.partition(".")[0], buffers, self._nodes))
        self._nodes = []


def build_map(lowering: Any, source: str, log: KernelLog, module_calls: dict[str, int]) -> GraphMap:
    """Map one graph. `lowering` is Inductor's ``GraphLowering``, and `source` the code of its wrapper."""
    mapper = _Mapper(lowering, log)
    statements = {found.line: mapper.describe(found) for found in work_statements(source)}
    if mapper.has_unmatched_kernels():
        raise LookupError("the wrapper has no statement for one of the graph's kernels")
    inputs = [node for node in lowering.module.graph.nodes if node.op == "placeholder"]
    backward = bool(lowering.is_backward)
    return GraphMap(
        backward=backward,
        statements=statements,
        module_calls={} if backward else module_calls,
        lookups=() if backward else tuple(_lookups(lowering.module.graph.nodes)),
        symbols=dict(_symbols(inputs)),
        saved_for=_saved_for(inputs) if backward else {},
    )


class _Mapper:
    """Pairs statements with the scheduler's work by callee and buffers. Equal ones come in the same order in both."""

    def __init__(self, lowering: Any, log: KernelLog) -> None:
        self._scheduler = lowering.scheduler
        self._kernels: dict[str, list[KernelCall]] = {}
        for call in log.calls:
            self._kernels.setdefault(call.name, []).append(call)
        self._library_calls: dict[str, list[Any]] = {}
        for node in self._scheduler.nodes:
            for callee in _callees_of(node.node) if node.is_extern() else ():
                self._library_calls.setdefault(callee, []).append(node.node)
        self._decomposed: set[Any] = set()  # a kernel may compute again what another has counted
        self._last_origins: tuple[ModuleOrigin, ...] = ()

    def has_unmatched_kernels(self) -> bool:
        return any(self._kernels.values())

    def describe(self, found: WorkStatement) -> Statement:
        kernels = self._kernels.get(found.callee.partition(".")[0], [])
        if call := next((call for call in kernels if call.buffers <= found.names), None):
            kernels.remove(call)
            return self._kernel(call)
        candidates = self._library_calls.get(found.callee)
        if candidates:
            chosen = next((index for index, node in enumerate(candidates) if node.get_name() in found.names), 0)
            return _library_call(candidates.pop(chosen))
        if found.runs_subgraph:
            return Statement(operations=(GraphOperation(_FOR_THE_GRAPH, "higher_order::subgraph"),))
        return Statement()

    def _kernel(self, call: KernelCall) -> Statement:
        if not call.nodes:
            own = self._library_calls.get(call.name)
            return _library_call(own.pop(0)) if own else Statement(self._last_origins, kernel=call.name)
        template = next((node for node in call.nodes if node.is_template()), None)
        if template is not None:
            statement = _library_call(template.node)
            unknown = GraphOperation(next(iter(statement.origins), _FOR_THE_GRAPH), "higher_order::template")
            return Statement(statement.origins, statement.operations or (unknown,), kernel=call.name)
        computed = [origin for node in call.nodes for origin in self._computed_in(node)]
        working = [node for node in computed if _does_work(node)]
        origins = _origins_of_all(working) or _origins_of_all(computed) or _borrowed_origins(working)
        self._last_origins = origins
        return Statement(origins, tuple(self._decomposed_matmuls(working)), kernel=call.name)

    def _computed_in(self, node: Any) -> list[Any]:
        """The FX nodes that a kernel computes. Its origins also name work that it only reads from another buffer."""
        origins = dict.fromkeys(node.node.get_origins())
        buffers = (self._scheduler.name_to_buf.get(read.name) for read in node.read_writes.reads)
        read = {buffer.node.get_origin_node() for buffer in buffers if buffer is not None}
        computed = [origin for origin in origins if not any(user in origins for user in origin.users)]
        seen = {*computed, *read}
        for origin in computed:
            for source in origin.all_input_nodes:
                if source in origins and source not in seen:
                    seen.add(source)
                    computed.append(source)
        return computed

    def _decomposed_matmuls(self, nodes: list[Any]) -> Iterator[GraphOperation]:
        for node in nodes:
            if node not in self._decomposed and (operation := _decomposed_matmul(node)):
                self._decomposed.add(node)
                yield operation


def _callees_of(buffer: Any) -> list[str]:
    """The names by which the wrapper calls a library, subgraphs or the user's own Triton kernel."""
    if subgraphs := [value for name, value in vars(buffer).items() if name.endswith("subgraph") and value]:
        return [subgraph.graph.name for subgraph in subgraphs]
    if hasattr(buffer, "get_kernel_and_metadata"):
        return [f"{buffer.get_kernel_and_metadata()[0].__name__}_0"]
    return [str(buffer.python_kernel_name)]


def _library_call(buffer: Any) -> Statement:
    """Describe the call of a library or a template. That is its last origin, as the others made its arguments."""
    origins = list(buffer.get_origins())
    working = [node for node in origins if _does_work(node)] or origins
    last: list[Any] = [node for node in working if node is getattr(buffer, "fx_node", None)]
    last = last or [node for node in working if _is_matmul(node)] or working
    if not last:
        return Statement(traced=True)
    node = max(last)
    served = _origins_of(node) or _borrowed_origins([node])
    traced = not _operator_name(node).startswith("higher_order::")
    return Statement(served, _operations_of(node), traced)


def _borrowed_origins(nodes: list[Any]) -> tuple[ModuleOrigin, ...]:
    """Give work of no module to what it follows, as eager mode does with a sum of gradients, or else precedes."""
    sources = sorted((source for node in nodes for source in node.all_input_nodes), reverse=True)
    neighbours = [*sources, *(user for node in nodes for user in node.users)]
    return next(filter(None, map(_origins_of, neighbours)), ())


def _lookups(nodes: Iterable[Any]) -> Iterator[GraphOperation]:
    for node in nodes:
        if _operator_name(node) == "aten::embedding":
            yield from _operations_of(node)


def _symbols(inputs: list[Any]) -> Iterator[tuple[str, tuple[int, int | None]]]:
    for index, node in enumerate(inputs):
        value = node.meta.get("val")
        is_tensor = isinstance(value, torch.Tensor) and not value.is_nested
        sizes: Any = enumerate(value.shape) if is_tensor else [(None, value)]
        for axis, size in sizes:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                yield str(size.node.expr), (index, axis)


def _saved_for(inputs: list[Any]) -> dict[int, ModuleOrigin]:
    """The layer of each input of a backward graph. As in eager mode, it is the first in forward to need it again."""
    owners = {}
    for index, node in enumerate(inputs):
        if isinstance(node.meta.get("val"), torch.Tensor):
            origins = [origin for user in sorted(_working_users(node)) for origin in _origins_of(user)]
            recomputed = [origin for origin in origins if not origin.backward]
            if origins:
                owners[index] = recomputed[0] if recomputed else origins[-1]
    return owners


def _working_users(node: Any) -> Iterator[Any]:
    for user in node.users:
        if _does_work(user):
            yield user
        else:
            yield from _working_users(user)


def _origins_of(node: Any) -> tuple[ModuleOrigin, ...]:
    """The modules that an FX node comes from; none for such as a sum of gradients or a folded constant."""
    meta = node.meta
    if _ORIGINS in meta:
        origins: tuple[ModuleOrigin, ...] = meta[_ORIGINS]
        return origins
    stack = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack")
    if not stack and _wraps_random_operator(node):  # torch leaves the operator's metadata on its results alone
        return _origins_of_all(node.users)[:1]
    # Older releases tag no node, and give none of backward a stack of its own.
    backward = meta["partitioner_tag"] == "is_backward" if "partitioner_tag" in meta else "nn_module_stack" not in meta
    if not stack:
        sums_gradients = backward and "fwd_nn_module_stack" not in meta and _operator_name(node) == "aten::add"
        if sums_gradients or "original_aten" not in meta:
            return ()
    return (ModuleOrigin(tuple(path for path, _ in (stack or {}).values()), backward),)


def _origins_of_all(nodes: Iterable[Any]) -> tuple[ModuleOrigin, ...]:
    return tuple(dict.fromkeys(origin for node in nodes for origin in _origins_of(node)))


def _operator_name(node: Any) -> str:
    """The name of a node's operator in a trace; empty if it calls none."""
    target, _ = _call_of(node)
    if isinstance(target, torch._ops.OpOverload):
        return str(target._schema.name)
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order::{target.name()}"
    return ""


def _does_work(node: Any) -> bool:
    """False for views, sizes and constants. They cost nothing, so no kernel serves a layer for their sake."""
    if node.op != "call_function" or node.target is operator.getitem or _operator_name(node) in _FREE:
        return False
    return not getattr(node.target, "is_view", False)


def _is_matmul(node: Any) -> bool:
    """Whether a node has FLOPs: a matmul, a convolution, an attention, or a rewrite's stand-in for some."""
    return _OPERATIONS in node.meta or registry.has_formula(_operator_name(node))


def _operations_of(node: Any) -> tuple[GraphOperation, ...]:
    if _OPERATIONS in node.meta:
        operations: tuple[GraphOperation, ...] = node.meta[_OPERATIONS]
        return operations
    name = _operator_name(node)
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


def _decomposed_matmul(node: Any) -> GraphOperation | None:
    """The FLOPs of a thin matmul that Inductor has turned into a multiplication and a sum; None for other nodes."""
    original = getattr(node.meta.get("original_aten"), "_schema", None)
    if _operator_name(node) != "aten::mul" or original is None or not _MATMULS.match(original.name):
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
    matmuls = [node for node in matched if _is_matmul(node)]
    of_matmuls = _origins_of_all(matmuls)
    of_others = _origins_of_all(node for node in matched if _does_work(node) and not _is_matmul(node))
    operations = tuple(operation for node in matmuls for operation in _operations_of(node))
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
        stands_in = bool(matmuls) and _does_work(node) and not _operator_name(node) and callable(node.target)
        if stands_in and hasattr(node.target, "_inductor_lowering_function"):
            node.meta[_OPERATIONS] = operations
        inherited = of_matmuls or of_others if _is_matmul(node) else of_others or of_matmuls
        node.meta[_ORIGINS] = _of_one_pass(inherited, node)


def fingerprint(module: Any) -> str:
    """A hash of each node's origins, in a graph and its subgraphs. torch's cache keys leave them out."""
    digest = hashlib.sha256()
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            digest.update(repr(_origins_of(node)).encode())
    return digest.hexdigest()


def _of_one_pass(origins: tuple[ModuleOrigin, ...], node: Any) -> tuple[ModuleOrigin, ...]:
    """A rewrite of attention matches forward and backward at once, and adds one operator for each."""
    if not _is_matmul(node) or len({origin.backward for origin in origins}) < 2:
        return origins
    return tuple(origin for origin in origins if origin.backward == ("backward" in _operator_name(node)))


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
    return next(iter(_origins_of(node)), ModuleOrigin((), backward=True))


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
