"""Signs of work that no operator shows: a detour through NumPy, or a kernel that an ``autograd.Function`` launches.

Where kernels are recorded, one that torch did not launch speaks for itself. Elsewhere the sign is a result that the
function allocates and that no operator fills. A function that only calls torch's operators shows neither.
"""

import re
from collections import deque
from dataclasses import dataclass

from lightning_gpuprof.analysis.attribution.places import Place
from lightning_gpuprof.analysis.attribution.sweep_state import Frame
from lightning_gpuprof.schema.trace import Span

NUMPY = "(NumPy)"


def _aten(names: str) -> tuple[str, ...]:
    return tuple(f"aten::{name}" for name in names.split())


_TORCHS_OWN = re.compile(
    r"Checkpoint|_NoopSaveInputs|CompiledFunction|FlexAttention|RegisterPostBackward|(Scatter|Gather)(Backward)?$"
    r"|PreBackwardFunctionForModule|PostBackwardFunctionModule"  # as FSDP's, ZeRO-3's only move weights
)
_TO_NUMPY = _aten("detach to resolve_conj resolve_neg")  # `tolist` has the last two
_LITERAL = _aten("empty to lift_fresh")  # `torch.tensor(1.0)`; a tensor from NumPy has only the last
_BLANKS = _aten("empty empty_like empty_strided new_empty new_empty_strided")
_ZEROS = _aten("zeros zeros_like new_zeros")
_NO_ARITHMETIC = frozenset(
    _aten("alias as_strided chunk contiguous detach expand flatten item is_nonzero narrow permute reshape resolve_conj")
    + _aten("resolve_neg select slice split squeeze t to transpose type_as unbind unsqueeze view view_as")
)
_ARGUMENTS_WITH_OUT = {"aten::mm": 3, "aten::bmm": 3, "aten::addmm": 6, "aten::baddbmm": 6}


@dataclass(slots=True, eq=False)
class _WatchedCall:
    """One call of a function or a custom operator, and what the operators directly inside it did."""

    frame: Frame
    blanks: int = 0  # tensors that it allocated and that nothing has filled
    zeroed: bool = False
    computed: bool = False
    left_torch: bool = False
    came_back: bool = False

    def saw(self, span: Span) -> None:
        name = span.name
        if name in _BLANKS:
            self.blanks += 1
        elif name in _ZEROS:
            self.zeroed = True
        elif name == _TO_NUMPY[-1]:
            self.left_torch = True
        elif name == _LITERAL[-1]:
            self.came_back = self.left_torch
        elif not name.startswith("aten::"):  # another library's operator, which may fill them all
            self.blanks, self.computed = 0, True
        elif name not in _NO_ARITHMETIC:
            self.computed = True
            if _writes_into_an_argument(span):
                self.blanks = max(0, self.blanks - 1)

    def contains(self, span: Span) -> bool:
        return self.frame.span.start <= span.start and span.end <= self.frame.end

    def leaves_a_result_unexplained(self, zeros_count: bool) -> bool:
        unexplained = self.blanks > 0 or (zeros_count and self.zeroed and not self.computed)
        return unexplained and not any(map(self.contains, self.frame.step.collectives))


class HiddenWork:
    """Watches the operators of the passes, and marks the places where work went past them."""

    def __init__(self, *, host_time: bool) -> None:
        self._host_time = host_time
        self._calls: list[_WatchedCall] = []
        self._open: list[_WatchedCall] = []
        self._recent: deque[str] = deque(maxlen=len(_TO_NUMPY))
        self._in_numpy: Place | None = None  # the layer that last handed a tensor to NumPy

    def saw(self, frame: Frame) -> None:
        """Take note of an operator that is inside none of torch's."""
        span, open_calls = frame.span, self._open
        while open_calls and not open_calls[-1].contains(span):
            open_calls.pop()
        if open_calls and open_calls[-1].frame.place is frame.place:
            open_calls[-1].saw(span)
        elif frame.place.layer is not None:
            self._saw_in_layer(frame)

    def watch(self, frame: Frame) -> None:
        """Follow what the function or the custom operator that opens here does."""
        self._open.append(_WatchedCall(frame))
        self._calls.append(self._open[-1])

    def _saw_in_layer(self, frame: Frame) -> None:
        name, recent = frame.span.name, self._recent
        recent.append(name)
        if name == _TO_NUMPY[-1] and tuple(recent) == _TO_NUMPY:
            self._in_numpy = frame.place
        elif name == _LITERAL[-1] and self._in_numpy is frame.place and tuple(recent)[1:] != _LITERAL:
            self._in_numpy = None
            frame.step.add_uncounted(frame.place, NUMPY, 0)

    def settle(self) -> None:
        hiding = set()
        for call in self._calls:
            frame, name = call.frame, call.frame.span.name
            if frame.opaque is not None and (frame.opaque.own_ns or not frame.opaque.has_matmuls):
                continue  # it is listed anyway
            # A backward that returns zeros is common, and suspect only after a forward that hid its work.
            zeros_count = frame.place.phase != "backward" or name.removesuffix("Backward") in hiding
            if call.came_back or (self._host_time and call.leaves_a_result_unexplained(zeros_count)):
                hiding.add(name)
                own_ns = max(0, frame.end - frame.span.start - frame.inner_ns)
                frame.step.add_uncounted(frame.place, name, own_ns if self._host_time else 0)


def is_users_function(frame: Frame) -> bool:
    """Whether an operator is the forward or the backward of an ``autograd.Function`` that is not torch's own."""
    span, node = frame.span, frame.node
    if node is not None and span.name == node.name:
        found = span.name.endswith("Backward") or span.name.startswith("torch::autograd::CppNode")
    else:
        found = span.number >= 0 and span.name.isidentifier()
    return found and not _TORCHS_OWN.match(span.name)


def _writes_into_an_argument(span: Span) -> bool:
    if span.call is not None and len(span.call.shapes) == _ARGUMENTS_WITH_OUT.get(span.name):
        return True
    return span.name.endswith("_")
