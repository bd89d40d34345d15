"""One profiled step: its ranges, and what the hooks learn on the way."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TypeVar

import torch

from lightning_gpuprof.capture.step import autograd_graph, ranges
from lightning_gpuprof.capture.step.backward_ranges import BackwardRanges
from lightning_gpuprof.capture.step.model_map import ModelMap, size_of, tensors_in
from lightning_gpuprof.capture.step.ranges import Entry, Mark, MarkStack, mark_of
from lightning_gpuprof.capture.timers.base import Timer
from lightning_gpuprof.schema.records import Step
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals import private

_T = TypeVar("_T")
_INPUTS_KEPT = 8
_abandoned: dict[int, int] = {}  # thread -> NVTX ranges left open there, which no other thread can close


class Recorder:
    """Hooks call in through `guard`: a fault of ours ends the recording, and never reaches the user's code."""

    def __init__(self, step: int, model: ModelMap, timer: Timer, infer_forward: bool) -> None:
        self.step = step
        self.error: Exception | None = None
        self.compiling: Entry | None = None
        self.compiled = False
        self.ran_backward = False
        self.used_other_threads = False  # layers ran on the user's own, where torch's profiler sees no operators
        self.optimizers: dict[int, Any] = {}
        self.grad_bytes: dict[int, int] = {}
        self.input_shapes: list[list[int]] = []
        self.model, self._marks, self._timer = model, model.marks, timer
        self._stacks: dict[int, MarkStack] = {}
        self._main = self.stack()
        # Without a framework to say so, forward lasts from a module call until backward or the update begins.
        self._infer_forward = self._in_forward = infer_forward
        self._forward: Entry | None = None
        self._backwards = 0  # running now; a reentrant checkpoint nests them
        self._backward_failed = False
        wanted = timer.needs_backward_ranges or ranges.tool_is_listening()
        self._backward_ranges = BackwardRanges(self.stack, self.guard) if wanted else None
        self._weight_gradients: dict[tuple[Any, int], tuple[int, int]] = {}
        self._saved = autograd_graph.SavedTensors()
        self._first_node = private.next_sequence_number()
        self._running = False

    @private.unseen_by_dynamo
    def guard(self, action: Callable[..., _T], *args: Any) -> _T | None:
        if self.error is None and self._running:
            try:
                return action(*args)
            except Exception as error:
                self.error = error
        return None

    def stack(self) -> MarkStack:
        thread = threading.get_ident()
        stack = self._stacks.get(thread)
        if stack is None:
            stack = self._stacks[thread] = MarkStack(self._timer)
            for _ in range(_abandoned.pop(thread, 0)):
                ranges.domain().pop_range()
        return stack

    def start(self) -> None:
        self._running = True  # first, so that `stop` ends a timer that fails halfway
        self._timer.start(self.step)
        self._main.push(Mark(Kind.STEP, str(self.step), payload=self.step))
        self._settle_forward()

    def stop(self) -> None:
        """Close every range and stop the timer. Safe to repeat."""
        if not self._running:
            return
        self._running = False
        try:
            for thread, stack in self._stacks.items():
                if thread != threading.get_ident() and stack.entries:
                    _abandoned[thread] = len(stack.entries)
                while thread == threading.get_ident() and stack.entries:
                    stack.pop()
        finally:
            self._timer.stop()

    def reduce(self) -> Step:
        step = self._timer.reduce(self._weight_gradients)
        step.input_shapes, step.saved_bytes = self.input_shapes, self._saved.by_layer(self._main.creators)
        step.updates = max(step.updates, len(self.optimizers))
        if not self.ran_backward and private.next_sequence_number() == self._first_node and private.CAN_READ_SAVED:
            step.saved_bytes = {}  # no graph was built
        return step

    def note_inputs(self, inputs: Any) -> None:
        tensors = islice(tensors_in(inputs), _INPUTS_KEPT)
        self.input_shapes = [[size for size in it.shape if isinstance(size, int)] for it in tensors if not it.is_nested]

    def open(self, kind: Kind, name: str) -> Entry | None:
        stack = self.stack()
        if kind is Kind.PHASE:
            if stack.phase() == name:
                return None
            if name in ("optimizer", "clip"):
                self._end_forward()
            elif name == "zero_grad" and stack.entries and stack.entries[-1] is self._forward:
                stack.pop()
        return stack.push(mark_of(kind, name))

    def close(self, entry: Entry | None) -> None:
        if entry is not None:
            self.stack().close(entry)
            self._settle_forward()

    def enter_module(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        mark = self._marks.get(id(module))
        if mark is None:
            return
        stack = self.stack()
        entries = stack.entries
        if entries and entries[-1].mark is mark and entries[-1].owner is not module:
            return  # its wrapper has opened the range
        if not self._backwards:
            self.used_other_threads |= stack is not self._main
            if self._infer_forward and not self._in_forward:
                self._in_forward = True
                self._settle_forward()
        if not self.input_shapes:
            self.note_inputs(args)
        self._timer.layer_inputs(mark, args)
        stack.push(mark, module)

    def exit_module(self, module: torch.nn.Module) -> None:
        stack = self.stack()
        entries = stack.entries
        if entries and entries[-1].owner is module:
            stack.pop()
        elif id(module) in self._marks:
            self.close(next((entry for entry in reversed(entries) if entry.owner is module), None))

    def _end_forward(self) -> None:
        self._in_forward = False
        self._settle_forward()

    def _settle_forward(self) -> None:
        stack = self._main
        if not self._infer_forward or self.stack() is not stack or not stack.entries:
            return
        if self._in_forward and stack.phase() is None:
            self._forward = stack.push(mark_of(Kind.PHASE, "forward"))
        elif not self._in_forward and stack.entries[-1] is self._forward:
            stack.pop()

    @contextlib.contextmanager
    def backward(self, roots: Any, accumulates: bool) -> Iterator[None]:
        """Wraps a run of the autograd engine. `accumulates` is False for ``autograd.grad``."""
        outermost = not self._backwards
        with contextlib.ExitStack() as closing:
            if outermost and accumulates:
                self.guard(self._end_forward)
            with self._overhead():
                self.guard(self._read_graph, roots, outermost, closing)
            entry = self.guard(self.open, Kind.PHASE, "backward") if outermost else None
            self._backwards += 1
            try:
                yield
            except BaseException:
                self._backward_failed = True
                raise
            finally:
                self._backwards -= 1
                self.guard(self.close, entry)
        if outermost and accumulates:
            with self._overhead():
                self.guard(self._read_gradients)

    @contextlib.contextmanager
    def _overhead(self) -> Iterator[None]:
        entry = self.guard(self.open, Kind.OVERHEAD, "profiler")
        yield
        self.guard(self.close, entry)

    def _read_graph(self, roots: Any, outermost: bool, closing: contextlib.ExitStack) -> None:
        self.ran_backward = True
        stack, nodes = self.stack(), autograd_graph.nodes_behind(roots)
        self._weight_gradients.update(
            ((stack.thread, n), it) for n, it in autograd_graph.weight_gradients(nodes).items()
        )
        if outermost and private.CAN_READ_SAVED:
            self._saved.read(nodes, self.model.current_parameters())
        if self._backward_ranges is not None:
            closing.enter_context(self._backward_ranges.on(nodes, stack.creators))

    def _read_gradients(self) -> None:
        for parameter in self.model.parameters:
            if (grad := parameter.grad) is not None:
                self.grad_bytes[id(parameter)] = size_of(grad)

    def running_layer(self, error: BaseException) -> tuple[str | None, str]:
        """The layer and the pass in which the user's error arose. Call it after `stop`."""
        layer = None
        traceback = error.__traceback__
        while traceback is not None:
            frame = traceback.tb_frame
            if frame.f_code.co_name == "_call_impl" and (mark := self._marks.get(id(frame.f_locals.get("self")))):
                layer = mark.name
            traceback = traceback.tb_next
        if not self._backward_failed:
            return layer, "forward"
        if layer is not None:
            return layer, "recompute"
        if self._backward_ranges is not None:
            return self._backward_ranges.layer, "backward"
        node = self._timer.last_node()
        return None if node is None else self._main.creators.find(node), "backward"
