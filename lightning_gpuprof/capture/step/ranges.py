"""The named ranges of a recorded step: its phases, its layers and the user's own.

A `RangeMark` describes a range, and an `OpenRange` is one opening of it. Each thread's open ones are in a `RangeStack`,
which shows them to NVTX and to the timer. `StepRanges` holds the stacks of one step.
"""

import contextlib
import functools
import threading
from typing import Any, Protocol

import nvtx
import torch
from msgspec import Struct

from lightning_gpuprof.analysis.attribution.autograd import Creators
from lightning_gpuprof.analysis.attribution.places import OUTSIDE
from lightning_gpuprof.formats import nvtx_names
from lightning_gpuprof.formats.kineto import event_names
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals import autograd

_GREEN, _RED, _GREY = 0x2E9E44, 0xD62728, 0x8C8C8C
_COLOURS = {
    "forward": _GREEN,
    "backward": _RED,
    "data": 0xF2B701,
    "transfer": 0x17BECF,
    "optimizer": 0x1F77B4,
    "clip": 0x9467BD,
}
_KIND_COLOURS = {Kind.LAYER: 0x7FCB8A, Kind.LAYER_BACKWARD: 0xEE8F8F, Kind.RANGE: 0xFF7F0E}
_abandoned: dict[int, int] = {}  # thread -> NVTX ranges left open there, which no other thread can close


def domain() -> Any:
    """Our NVTX domain."""
    return nvtx.get_domain(nvtx_names.DOMAIN)


def tool_is_listening() -> bool:
    """Whether a tool such as Nsight Systems takes NVTX ranges from this process."""
    return type(domain()).__name__ != "DummyDomain"


class RangeMark:
    """A range with its names worked out beforehand, since a model opens thousands in each step.

    Attributes:
        meaning: The kind and the name that it is timed as. These are its own, but for a phase or a user's range that is
            opened once more on autograd's thread.
        trace_name: Its name in torch's profiler.
        attributes: Its name, colour and category for NVTX.
    """

    __slots__ = ("attributes", "kind", "meaning", "name", "trace_name")

    def __init__(self, kind: Kind, name: str, module_type: str = "", payload: int | None = None) -> None:
        self.kind, self.name = kind, name
        self.meaning = (kind, name)
        self.trace_name = event_names.mark_name(kind, name, module_type)
        self.attributes = domain().get_event_attributes(
            message=nvtx_names.range_name(kind, name),
            color=_KIND_COLOURS.get(kind) or _COLOURS.get(name, _GREY),
            category=nvtx_names.CATEGORIES.get(kind),
            payload=payload,
        )


@functools.lru_cache(maxsize=1024)
def mark_of(kind: Kind, name: str) -> RangeMark:
    """The shared mark of a range that is no layer of the model."""
    return RangeMark(kind, name)


@functools.cache
def backward_thread_mark() -> RangeMark:
    """The ``backward`` range once more, for autograd's threads: NVIDIA's tools match ranges by thread."""
    mark = RangeMark(Kind.LAYER_BACKWARD, OUTSIDE)
    mark.meaning, mark.attributes = (Kind.PHASE, "backward"), mark_of(Kind.PHASE, "backward").attributes
    return mark


def backward_range_mark(layer: str, name: str) -> RangeMark:
    """A user's range once more, inside a layer's backward, around the backward of what ran in that range."""
    mark = RangeMark(Kind.LAYER_BACKWARD, layer)
    mark.meaning = (Kind.RANGE, name)
    mark.attributes = domain().get_event_attributes(
        message=name, color=_KIND_COLOURS[Kind.RANGE], category=nvtx_names.BACKWARD_RANGE
    )
    return mark


class RangeListener(Protocol):
    """What a timer is told as ranges open and close. `exit` gets back what `enter` returned."""

    def enter(self, mark: RangeMark) -> Any: ...

    def exit(self, token: Any) -> None: ...


class OpenRange(Struct, eq=False):
    """One opening of a mark."""

    mark: RangeMark
    owner: object  # whoever may close it, such as the module that is running
    layer: str | None  # the innermost layer at this point
    token: Any  # the timer's


class RangeStack:
    """One thread's open ranges. NVTX and the timer see each one open and close, always balanced.

    Autograd numbers its nodes as forward makes them. So the stack notes the next number as a layer opens or closes, and
    that later tells which layer saved a tensor, and which range `BackwardRanges` opens for a node. A kernel's time does
    not depend on it where the trace has the nodes: `analysis.attribution.autograd` then makes that link again.
    """

    def __init__(self, listener: RangeListener) -> None:
        self.entries: list[OpenRange] = []
        self.creators: Creators[str | None] = Creators()  # which layer made each autograd node
        self.range_creators: Creators[tuple[str, ...]] = Creators()  # and in which of the user's ranges
        self.thread = threading.get_native_id()
        self._listener = listener
        self._domain = domain()

    def push(self, mark: RangeMark, owner: object = None) -> OpenRange:
        """Open a range inside the others."""
        entries = self.entries
        layer = entries[-1].layer if entries else None
        if mark.kind is Kind.LAYER or mark.kind is Kind.LAYER_BACKWARD:
            layer = mark.name
            self.creators.note(autograd.next_sequence_number(), layer)
        entry = OpenRange(mark, owner, layer, self._listener.enter(mark))
        self._domain.push_range(mark.attributes)
        entries.append(entry)
        if mark.kind is Kind.RANGE:
            self._note_ranges()
        return entry

    def pop(self) -> None:
        """Close the innermost range."""
        entries = self.entries
        entry = entries.pop()
        self._domain.pop_range()
        self._listener.exit(entry.token)
        self.creators.note(autograd.next_sequence_number(), entries[-1].layer if entries else None)
        if entry.mark.kind is Kind.RANGE:
            self._note_ranges()

    def _note_ranges(self) -> None:
        names = (entry.mark.name for entry in self.entries if entry.mark.kind is Kind.RANGE)
        self.range_creators.note(autograd.next_sequence_number(), tuple(dict.fromkeys(names)))

    def close(self, entry: OpenRange) -> None:
        """Close an entry, with anything left open inside it, unless it is closed already."""
        while entry in self.entries:
            self.pop()

    def abandon(self) -> int:
        """From another thread, which cannot close NVTX ranges: let go of all entries, and say how many were open.

        A profiler's range ends when its token is freed, and that must be before the session stops.
        """
        count = len(self.entries)
        for entry in self.entries:
            entry.token = None
        self.entries.clear()
        return count

    def phase(self) -> str | None:
        """The innermost phase that is open."""
        return next((entry.mark.name for entry in reversed(self.entries) if entry.mark.kind is Kind.PHASE), None)


def close_abandoned(device: torch.device) -> None:
    """Close the ranges that a failed backward has left open on autograd's thread, by running an empty one there."""
    if not _abandoned:
        return
    with contextlib.suppress(RuntimeError):  # the failure may have left the device unusable
        nothing = torch.empty(0, device=device, requires_grad=True)
        nothing.register_hook(lambda _gradient: _close_abandoned_here())
        nothing.backward(nothing.detach())


def _close_abandoned_here() -> None:
    for _ in range(_abandoned.pop(threading.get_ident(), 0)):
        domain().pop_range()


class StepRanges:
    """The open ranges of one step, in a stack for each thread.

    Args:
        infer_forward: No adapter marks the forward phase. It then lasts from the step's beginning, or from a module's
            call, until backward or the update begins.

    Attributes:
        main: The stack of the step's own thread.
    """

    def __init__(self, listener: RangeListener, infer_forward: bool) -> None:
        self._listener = listener
        self._stacks: dict[int, RangeStack] = {}
        self.main = self.stack()
        self._infer_forward = self._in_forward = infer_forward
        self._forward: OpenRange | None = None

    def stack(self) -> RangeStack:
        """The calling thread's stack."""
        thread = threading.get_ident()
        stack = self._stacks.get(thread)
        if stack is None:
            stack = self._stacks[thread] = RangeStack(self._listener)
            _close_abandoned_here()
        return stack

    def open_step(self, step: int) -> None:
        self.main.push(RangeMark(Kind.STEP, str(step), payload=step))
        self._settle_forward()

    def open(self, kind: Kind, name: str) -> OpenRange | None:
        """Open a range on the calling thread. Returns None for a phase that is open already."""
        stack = self.stack()
        if kind is Kind.PHASE:
            if stack.phase() == name:
                return None
            if name in ("optimizer", "clip"):
                self.end_forward()
            elif name in ("zero_grad", "data", "transfer") and stack.entries and stack.entries[-1] is self._forward:
                stack.pop()
        return stack.push(mark_of(kind, name))

    def close(self, entry: OpenRange | None) -> None:
        if entry is not None:
            self.stack().close(entry)
            self._settle_forward()

    def close_all(self) -> None:
        """Close the calling thread's ranges, and abandon those of other threads."""
        for thread, stack in list(self._stacks.items()):
            if thread == threading.get_ident():
                while stack.entries:
                    stack.pop()
            elif stack.entries:
                _abandoned[thread] = stack.abandon()

    def resume_forward(self) -> None:
        """Say that a module is called outside backward, so that another forward begins if none is running."""
        if self._infer_forward and not self._in_forward:
            self._in_forward = True
            self._settle_forward()

    def end_forward(self) -> None:
        """Say that backward or the update begins."""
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
