"""The ranges that are open during one step, on all its threads."""

import contextlib
import threading

import torch

from lightning_gpuprof.capture.step import ranges
from lightning_gpuprof.capture.step.ranges import Entry, Listener, MarkStack, mark_of
from lightning_gpuprof.schema.trace import Kind

_abandoned: dict[int, int] = {}  # thread -> NVTX ranges left open there, which no other thread can close


def close_abandoned(device: torch.device) -> None:
    """A failed backward leaves its ranges open on autograd's thread for the device. An empty one closes them there."""
    if not _abandoned:
        return
    with contextlib.suppress(RuntimeError):  # the failure may have left the device unusable
        nothing = torch.empty(0, device=device, requires_grad=True)
        nothing.register_hook(lambda _gradient: _close_abandoned_here())
        nothing.backward(nothing.detach())


def _close_abandoned_here() -> None:
    for _ in range(_abandoned.pop(threading.get_ident(), 0)):
        ranges.domain().pop_range()


class OpenRanges:
    """A stack of ranges for each thread.

    Args:
        infer_forward: No framework marks the forward phase. It then lasts from the step's beginning, or from a module's
            call, until backward or the update begins.
    """

    def __init__(self, listener: Listener, infer_forward: bool) -> None:
        self._listener = listener
        self._stacks: dict[int, MarkStack] = {}
        self.main = self.stack()
        self._infer_forward = self._in_forward = infer_forward
        self._forward: Entry | None = None

    def stack(self) -> MarkStack:
        """The calling thread's."""
        thread = threading.get_ident()
        stack = self._stacks.get(thread)
        if stack is None:
            stack = self._stacks[thread] = MarkStack(self._listener)
            _close_abandoned_here()
        return stack

    def open_step(self, step: int) -> None:
        self.main.push(ranges.Mark(Kind.STEP, str(step), payload=step))
        self._settle_forward()

    def open(self, kind: Kind, name: str) -> Entry | None:
        """None for a phase that is open already."""
        stack = self.stack()
        if kind is Kind.PHASE:
            if stack.phase() == name:
                return None
            if name in ("optimizer", "clip"):
                self.end_forward()
            elif name in ("zero_grad", "data", "transfer") and stack.entries and stack.entries[-1] is self._forward:
                stack.pop()
        return stack.push(mark_of(kind, name))

    def close(self, entry: Entry | None) -> None:
        if entry is not None:
            self.stack().close(entry)
            self._settle_forward()

    def close_all(self) -> None:
        for thread, stack in list(self._stacks.items()):
            if thread == threading.get_ident():
                while stack.entries:
                    stack.pop()
            elif stack.entries:
                _abandoned[thread] = stack.abandon()

    def resume_forward(self) -> None:
        """A module is called outside backward."""
        if self._infer_forward and not self._in_forward:
            self._in_forward = True
            self._settle_forward()

    def end_forward(self) -> None:
        self._in_forward = False
        self._settle_forward()

    def _settle_forward(self) -> None:
        """Open or close the inferred forward range, as soon as no other range is in the way."""
        stack = self.main
        if not self._infer_forward or self.stack() is not stack or not stack.entries:
            return
        if self._in_forward and stack.phase() is None:
            self._forward = stack.push(mark_of(Kind.PHASE, "forward"))
        elif not self._in_forward and stack.entries[-1] is self._forward:
            stack.pop()
