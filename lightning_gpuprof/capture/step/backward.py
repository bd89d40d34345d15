"""Following a recorded step's runs of autograd's engine.

Backward needs no module hooks, which would break in-place operations: the sequence number of each node says which layer
made it. torch's profiler records the nodes with those numbers, so for its timers only the backward phase gets a range
here, and `analysis.attribution.autograd` finds the layers afterwards. `BackwardRanges` serves the other timers and
NVTX.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from lightning_gpuprof.analysis.attribution.autograd import Creators
from lightning_gpuprof.analysis.attribution.places import ACCUMULATION, OUTSIDE
from lightning_gpuprof.capture.step import autograd_graph
from lightning_gpuprof.capture.step.autograd_graph import SavedInGraphs, SavedTensors, storages_of
from lightning_gpuprof.capture.step.model_map import ModelMap, StepBlocks
from lightning_gpuprof.capture.step.ranges import (
    RangeMark,
    RangeStack,
    StepRanges,
    backward_range_mark,
    backward_thread_mark,
    tool_is_listening,
)
from lightning_gpuprof.capture.timers.base import Timer, WeightGradients
from lightning_gpuprof.schema.memory import KnownTensor
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals import autograd, deepspeed
from lightning_gpuprof.torch_internals.tensors import size_of


class BackwardWatch:
    """Opens the backward phase, reads the graph before each backward, and sizes the gradients after it.

    Attributes:
        depth: How many runs of the engine are going on now; a reentrant checkpoint nests them.
        ran: Whether the step had a backward.
        failed: Whether one raised.
        is_repeat: All the step's graphs are those of an earlier step, so none was read, and saved bytes are not known.
        grad_bytes: The size of each gradient, by the id of its parameter.
        weight_gradients: For each matmul, how many of its gradients are of weights.
        live_ranges: Opens each layer's range in backward, for a timer or a tool that needs those.
    """

    def __init__(
        self, model: ModelMap, ranges: StepRanges, guard: Callable[..., Any], blocks: StepBlocks, timer: Timer
    ) -> None:
        live_ranges = timer.needs_backward_ranges or tool_is_listening()
        self.depth = 0
        self.ran = self.failed = self.is_repeat = False
        self.grad_bytes: dict[int, int] = {}
        self.weight_gradients: WeightGradients = {}
        self.live_ranges = BackwardRanges(ranges.stack, guard) if live_ranges else None
        self._model, self._ranges, self._guard = model, ranges, guard
        self._blocks, self._timer = blocks, timer
        self._saved = SavedTensors(blocks.locate) if autograd.can_read_saved() else None
        self._walker = autograd_graph.GraphWalker()
        self._own_storages: set[int] | None = None
        self._hooks_of_the_step = contextlib.ExitStack()
        self._first_node = autograd.next_sequence_number()

    @contextlib.contextmanager
    def running(self, roots: Any, accumulates: bool, keeps_graph: bool = False) -> Iterator[None]:
        """Enclose one run of the engine. `accumulates` is False for ``autograd.grad``."""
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
        """Read what the graph has saved and which gradients it has, unless an earlier step has shown the same."""
        repeats = self.live_ranges is None and self._timer.repeats_backward()
        self.ran, self.is_repeat = True, repeats and (self.is_repeat or not self.ran)
        if repeats:
            return
        if self.depth:  # a reentrant checkpoint's graph, whose tensors were not saved in forward
            self._read_nodes(autograd_graph.nodes_behind(roots), node_hooks)
            return
        walk = self._walker.whole(roots) if accumulates else self._walker.new_part(roots, keeps_graph)
        self._read_nodes(walk.nodes, node_hooks if accumulates else self._hooks_of_the_step)
        if self._saved is not None:
            self._blocks.before_backward()
            if accumulates or self._own_storages is None:
                self._own_storages = storages_of(self._model.current_tensors())
            self._saved.read(walk, self._own_storages)

    def _read_nodes(self, nodes: list[Any], node_hooks: contextlib.ExitStack) -> None:
        stack = self._ranges.stack()
        for number, gradients in autograd_graph.weight_gradients(nodes).items():
            self.weight_gradients[stack.thread, number] = gradients
        if self.live_ranges is not None:
            node_hooks.enter_context(self.live_ranges.on(nodes, stack.creators))

    def close(self) -> None:
        """Remove the hooks that are left on nodes, as the step is over."""
        self._hooks_of_the_step.close()

    def notes(self) -> list[Note]:
        return [] if self._saved is None else sorted(self._saved.notes, key=lambda note: note.id)

    def _read_gradients(self) -> None:
        owned = self._model.owned_parameters()
        if not self.is_repeat:
            self._blocks.after_backward(owned)
        parameters = [parameter for _, parameter in owned]
        for parameter in parameters:
            if (grad := parameter.grad) is not None:
                self.grad_bytes[id(parameter)] = size_of(grad)
        self.grad_bytes |= deepspeed.partitioned_gradient_bytes(parameters)

    def saved_blocks(self) -> list[list[KnownTensor]]:
        """For each backward, the blocks of the device's memory that its graph held."""
        return [] if self._saved is None else self._saved.blocks(self._ranges.main.creators)

    def saved_bytes(self, in_graphs: SavedInGraphs) -> dict[str, int] | None:
        """The bytes saved for backward, by layer; None if unknown, as when no backward went through the graph."""
        if self._saved is None:
            return None
        built_no_graph = not self.ran and autograd.next_sequence_number() == self._first_node
        return {} if built_no_graph else self._saved.by_layer(self._ranges.main.creators, in_graphs)


class BackwardRanges:
    """Opens each layer's range during backward, from hooks on the graph's nodes.

    A range lasts until another layer's node starts, so it also holds the sums of gradients that the engine does in
    between.

    Attributes:
        layer: The layer of the last node that started.
    """

    def __init__(self, stack: Callable[[], RangeStack], guard: Callable[..., Any]) -> None:
        self.layer: str | None = None
        self._stack, self._guard = stack, guard
        self._marks: dict[tuple[str, tuple[str, ...]], list[RangeMark]] = {}
        self._closing_queued = False

    @contextlib.contextmanager
    def on(self, nodes: list[Any], creators: Creators[str | None]) -> Iterator[None]:
        """Hook these nodes while inside. `creators` tell the layer of each."""
        range_creators = self._stack().range_creators
        with contextlib.ExitStack() as hooks:
            for node in nodes:
                if autograd_graph.is_leaf(node):
                    marks = self._marks_for(ACCUMULATION, ())
                else:
                    number = autograd.sequence_number(node)
                    layer = creators.find(number)
                    marks = self._marks_for(OUTSIDE if layer is None else layer, range_creators.find(number) or ())
                hooks.callback(node.register_prehook(functools.partial(self._guard, self._switch, marks)).remove)
            del nodes  # or the graph outlives its backward
            yield

    def _marks_for(self, layer: str, ranges: tuple[str, ...]) -> list[RangeMark]:
        if (layer, ranges) not in self._marks:
            inner = [backward_range_mark(layer, name) for name in ranges]
            self._marks[layer, ranges] = [RangeMark(Kind.LAYER_BACKWARD, layer), *inner]
        return self._marks[layer, ranges]

    def _switch(self, marks: list[RangeMark], _gradients: Any) -> None:
        """Run before each node: put its layer's ranges in the place of the last node's."""
        stack = self._stack()
        self.layer = marks[0].name
        if not self._closing_queued:
            self._closing_queued = True
            autograd.after_backward(functools.partial(self._guard, self._close))
        if not stack.entries:
            stack.push(backward_thread_mark())
        if stack.entries[-1].mark is not marks[-1]:
            while stack.entries[-1].owner is self:
                stack.pop()
            for mark in marks:
                stack.push(mark, self)

    def _close(self) -> None:
        self._closing_queued = False
        stack = self._stack()
        while stack.entries and stack.entries[-1].mark.kind is Kind.LAYER_BACKWARD:
            stack.pop()
