"""Live ranges for each layer's backward. They need a hook on every node, so only tools and CUDA events get them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from lightning_gpuprof.analysis.attribution.autograd import Creators
from lightning_gpuprof.analysis.attribution.places import ACCUMULATION, OUTSIDE
from lightning_gpuprof.capture.step.autograd_graph import is_leaf
from lightning_gpuprof.capture.step.ranges import Mark, MarkStack, backward_range_mark, backward_thread_mark
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals import autograd


class BackwardRanges:
    """A layer's range lasts until another layer's node starts, so it holds the engine's sums of gradients too."""

    def __init__(self, stack: Callable[[], MarkStack], guard: Callable[..., Any]) -> None:
        self.layer: str | None = None  # of the last node that started
        self._stack, self._guard = stack, guard
        self._marks: dict[tuple[str, tuple[str, ...]], list[Mark]] = {}
        self._closing_queued = False

    @contextlib.contextmanager
    def on(self, nodes: list[Any], creators: Creators[str | None]) -> Iterator[None]:
        range_creators = self._stack().range_creators
        with contextlib.ExitStack() as hooks:
            for node in nodes:
                if is_leaf(node):
                    marks = self._marks_for(ACCUMULATION, ())
                else:
                    number = autograd.sequence_number(node)
                    layer = creators.find(number)
                    marks = self._marks_for(OUTSIDE if layer is None else layer, range_creators.find(number) or ())
                hooks.callback(node.register_prehook(functools.partial(self._guard, self._switch, marks)).remove)
            del nodes  # or the graph outlives its backward
            yield

    def _marks_for(self, layer: str, ranges: tuple[str, ...]) -> list[Mark]:
        if (layer, ranges) not in self._marks:
            inner = [backward_range_mark(layer, name) for name in ranges]
            self._marks[layer, ranges] = [Mark(Kind.LAYER_BACKWARD, layer), *inner]
        return self._marks[layer, ranges]

    def _switch(self, marks: list[Mark], _gradients: Any) -> None:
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
