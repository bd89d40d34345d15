"""What a step's runs of the autograd engine show: saved bytes, gradients, and which of them are of weights."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lightning_gpuprof.capture.step import gradient_split
from lightning_gpuprof.capture.step.autograd_graph import GraphWalker, nodes_behind
from lightning_gpuprof.capture.step.backward_ranges import BackwardRanges
from lightning_gpuprof.capture.step.holdings import StepHoldings
from lightning_gpuprof.capture.step.model_map import ModelMap, size_of
from lightning_gpuprof.capture.step.open_ranges import OpenRanges
from lightning_gpuprof.capture.step.saved_bytes import SavedInGraphs, SavedTensors, storages_of
from lightning_gpuprof.capture.timers.base import WeightGradients
from lightning_gpuprof.schema.memory import Held
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals import autograd, deepspeed


class BackwardWatch:
    """Reads the graph before each backward, and the gradients after it.

    Attributes:
        depth: How many backward calls are running now; a reentrant checkpoint nests them.
        grad_bytes: By the id of each parameter.
    """

    def __init__(
        self, model: ModelMap, ranges: OpenRanges, guard: Callable[..., Any], holdings: StepHoldings, live_ranges: bool
    ) -> None:
        self.depth = 0
        self.ran = self.failed = False
        self.grad_bytes: dict[int, int] = {}
        self.weight_gradients: WeightGradients = {}
        self.live_ranges = BackwardRanges(ranges.stack, guard) if live_ranges else None
        self._model, self._ranges, self._guard = model, ranges, guard
        self._holdings = holdings
        self._saved = SavedTensors(holdings.locate) if autograd.can_read_saved() else None
        self._walker = GraphWalker()
        self._own_storages: set[int] | None = None
        self._hooks_of_the_step = contextlib.ExitStack()
        self._first_node = autograd.next_sequence_number()

    @contextlib.contextmanager
    def running(self, roots: Any, accumulates: bool, keeps_graph: bool = False) -> Iterator[None]:
        """Wraps a run of the engine. `accumulates` is False for ``autograd.grad``."""
        guard, ranges = self._guard, self._ranges
        outermost = not self.depth
        with contextlib.ExitStack() as node_hooks:
            if outermost and accumulates:
                guard(ranges.end_forward)
            with self._overhead():
                guard(self._read_graph, roots, accumulates, keeps_graph, node_hooks)
            entry = guard(ranges.open, Kind.PHASE, "backward") if outermost else None
            self.depth += 1
            try:
                yield
            except BaseException:
                self.failed = True
                raise
            finally:
                self.depth -= 1
                guard(ranges.close, entry)
        if outermost and accumulates:
            with self._overhead():
                guard(self._read_gradients)

    @contextlib.contextmanager
    def _overhead(self) -> Iterator[None]:
        entry = self._guard(self._ranges.open, Kind.OVERHEAD, "profiler")
        yield
        self._guard(self._ranges.close, entry)

    def _read_graph(self, roots: Any, accumulates: bool, keeps_graph: bool, node_hooks: contextlib.ExitStack) -> None:
        self.ran = True
        if self.depth:
            self._read_nodes(nodes_behind(roots), node_hooks)
            return
        walk = self._walker.whole(roots) if accumulates else self._walker.new_part(roots, keeps_graph)
        self._read_nodes(walk.nodes, node_hooks if accumulates else self._hooks_of_the_step)
        if self._saved is not None:
            self._holdings.before_backward()
            if accumulates or self._own_storages is None:
                self._own_storages = storages_of(self._model.current_tensors())
            self._saved.read(walk, self._own_storages)

    def _read_nodes(self, nodes: list[Any], node_hooks: contextlib.ExitStack) -> None:
        stack = self._ranges.stack()
        for number, gradients in gradient_split.weight_gradients(nodes).items():
            self.weight_gradients[stack.thread, number] = gradients
        if self.live_ranges is not None:
            node_hooks.enter_context(self.live_ranges.on(nodes, stack.creators))

    def close(self) -> None:
        """The step is over."""
        self._hooks_of_the_step.close()

    def notes(self) -> list[Note]:
        return [] if self._saved is None else sorted(self._saved.notes, key=lambda note: note.id)

    def _read_gradients(self) -> None:
        self._holdings.after_backward()
        parameters = self._model.parameters
        for parameter in parameters:
            if (grad := parameter.grad) is not None:
                self.grad_bytes[id(parameter)] = size_of(grad)
        self.grad_bytes |= deepspeed.partitioned_gradient_bytes(parameters)

    def saved_blocks(self) -> list[list[Held]]:
        return [] if self._saved is None else self._saved.blocks(self._ranges.main.creators)

    def saved_bytes(self, in_graphs: SavedInGraphs) -> dict[str, int] | None:
        """By layer; None if a graph was built that no backward went through."""
        if self._saved is None:
            return None
        built_no_graph = not self.ran and autograd.next_sequence_number() == self._first_node
        return {} if built_no_graph else self._saved.by_layer(self._ranges.main.creators, in_graphs)
