"""Building a graph's map: from each statement of its wrapper, through the scheduler's nodes, to their FX origins."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lightning_gpuprof.torch_internals.inductor import fx_nodes
from lightning_gpuprof.torch_internals.inductor.graph_map import GraphMap, GraphOperation, ModuleOrigin, Statement
from lightning_gpuprof.torch_internals.inductor.wrapper_code import WorkStatement, work_statements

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
        """A kernel with no nodes is the user's own, or a later stage of the last one."""
        buffers = frozenset(_BUFFER.findall(" ".join(map(str, arguments))))
        self.calls.append(KernelCall(name.partition(".")[0], buffers, self._nodes))
        self._nodes = []


def build_map(lowering: Any, source: str, log: KernelLog, module_calls: dict[str, int]) -> GraphMap:
    """`lowering` is Inductor's ``GraphLowering``, and `source` its wrapper."""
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
        working = [node for node in computed if fx_nodes.does_work(node)]
        origins = fx_nodes.origins_of_all(working) or fx_nodes.origins_of_all(computed) or _borrowed_origins(working)
        self._last_origins = origins
        return Statement(origins, tuple(self._decomposed_matmuls(working)), kernel=call.name)

    def _computed_in(self, node: Any) -> list[Any]:
        """A buffer's origins also name work that was meant to be inlined, but that it reads from another buffer."""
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
            if node not in self._decomposed and (operation := fx_nodes.decomposed_matmul(node)):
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
    """Also of a template. Of its origins, only the last is the call itself: the others made its arguments."""
    origins = list(buffer.get_origins())
    working = [node for node in origins if fx_nodes.does_work(node)] or origins
    last: list[Any] = [node for node in working if node is getattr(buffer, "fx_node", None)]
    last = last or [node for node in working if fx_nodes.is_matmul(node)] or working
    if not last:
        return Statement(traced=True)
    node = max(last)
    served = fx_nodes.origins_of(node) or _borrowed_origins([node])
    traced = not fx_nodes.operator_name(node).startswith("higher_order::")
    return Statement(served, fx_nodes.operations_of(node), traced)


def _borrowed_origins(nodes: list[Any]) -> tuple[ModuleOrigin, ...]:
    """Work of no module goes to what it comes after, as a sum of gradients does in eager mode, or else before."""
    sources = sorted((source for node in nodes for source in node.all_input_nodes), reverse=True)
    neighbours = [*sources, *(user for node in nodes for user in node.users)]
    return next(filter(None, map(fx_nodes.origins_of, neighbours)), ())


def _lookups(nodes: Iterable[Any]) -> Iterator[GraphOperation]:
    for node in nodes:
        if fx_nodes.operator_name(node) == "aten::embedding":
            yield from fx_nodes.operations_of(node)


def _symbols(inputs: list[Any]) -> Iterator[tuple[str, tuple[int, int | None]]]:
    for index, node in enumerate(inputs):
        value = node.meta.get("val")
        is_tensor = isinstance(value, torch.Tensor) and not value.is_nested
        sizes: Any = enumerate(value.shape) if is_tensor else [(None, value)]
        for axis, size in sizes:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                yield str(size.node.expr), (index, axis)


def _saved_for(inputs: list[Any]) -> dict[int, ModuleOrigin]:
    """As in eager mode, a tensor counts under the first layer in forward that needs it again."""
    owners = {}
    for index, node in enumerate(inputs):
        if isinstance(node.meta.get("val"), torch.Tensor):
            origins = [origin for user in sorted(_working_users(node)) for origin in fx_nodes.origins_of(user)]
            recomputed = [origin for origin in origins if not origin.backward]
            if origins:
                owners[index] = recomputed[0] if recomputed else origins[-1]
    return owners


def _working_users(node: Any) -> Iterator[Any]:
    for user in node.users:
        if fx_nodes.does_work(user):
            yield user
        else:
            yield from _working_users(user)
