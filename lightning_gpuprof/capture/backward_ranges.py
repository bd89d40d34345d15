"""Live ranges for each layer's backward. They need a hook on every node, so only tools and CUDA events get them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from lightning_gpuprof.analysis.autograd import Creators
from lightning_gpuprof.analysis.ledger import ACCUMULATION, OUTSIDE
from lightning_gpuprof.capture import private
from lightning_gpuprof.capture.marks import Mark, MarkStack, backward_thread_mark
from lightning_gpuprof.events import Kind


class BackwardRanges:
    """A layer's range lasts until another layer's node starts, so it holds the engine's sums of gradients too."""

    def __init__(self, stack: Callable[[], MarkStack], guard: Callable[..., Any]) -> None:
        self.layer: str | None = None  # of the last node that started
        self._stack, self._guard = stack, guard
        self._marks: dict[str, Mark] = {}
        self._closing_queued = False

    @contextlib.contextmanager
    def on(self, nodes: list[Any], creators: Creators[str | None]) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for node in nodes:
                layer = ACCUMULATION if hasattr(node, "variable") else creators.find(private.sequence_number(node))
                layer = OUTSIDE if layer is None else layer
                mark = self._marks.get(layer) or self._marks.setdefault(layer, Mark(Kind.LAYER_BACKWARD, layer))
                hooks.callback(node.register_prehook(functools.partial(self._guard, self._switch, mark)).remove)
            del nodes  # or the graph outlives its backward
            yield

    def _switch(self, mark: Mark, _gradients: Any) -> None:
        stack = self._stack()
        self.layer = mark.name
        if not self._closing_queued:
            self._closing_queued = True
            private.after_backward(functools.partial(self._guard, self._close))
        if not stack.entries:
            stack.push(backward_thread_mark())
        top = stack.entries[-1]
        if top.mark is not mark:
            if top.owner is self:
                stack.pop()
            stack.push(mark, self)

    def _close(self) -> None:
        self._closing_queued = False
        stack = self._stack()
        while stack.entries and stack.entries[-1].mark.kind is Kind.LAYER_BACKWARD:
            stack.pop()
