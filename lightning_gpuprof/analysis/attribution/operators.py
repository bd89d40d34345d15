"""Counting FLOPs at the place of each operator, and noticing the work that cannot be counted.

An operator's `Role` says whether it has a formula. One that has becomes a `Matmul`. Work that may hold matmuls which we
cannot see makes its place's FLOPs a lower bound, and is listed as uncounted.
"""

import re
from collections import deque
from dataclasses import dataclass
from enum import Enum, auto

from lightning_gpuprof.analysis.attribution.matmuls import STAND_IN, Matmul
from lightning_gpuprof.analysis.attribution.places import INDUCTOR, Place
from lightning_gpuprof.analysis.attribution.sweep_state import Frame, OpaqueCall, OpenGraph, StepAccumulator
from lightning_gpuprof.analysis.flops import registry
from lightning_gpuprof.schema.compiled import REPLAY
from lightning_gpuprof.schema.records import Work
from lightning_gpuprof.schema.trace import Call, Kind, Span

COMPILED_FRAME = ("Torch-Compiled Region", "CompiledFunction")

_NUMPY = "(NumPy)"
_TORCHS_OWN = re.compile(
    r"Checkpoint|_NoopSaveInputs|CompiledFunction|FlexAttention|RegisterPostBackward|(Scatter|Gather)(Backward)?$"
    r"|PreBackwardFunctionForModule|PostBackwardFunctionModule"  # as FSDP's, ZeRO-3's only move weights
)
_TO_NUMPY = ("aten::detach", "aten::to", "aten::resolve_conj", "aten::resolve_neg")  # `tolist` has the last two
_LITERAL = ("aten::empty", "aten::to", "aten::lift_fresh")  # `torch.tensor(1.0)`; `from_numpy` has only the last
_BLANKS = ("aten::empty", "aten::empty_like", "aten::empty_strided", "aten::new_empty", "aten::new_empty_strided")
_ZEROS = ("aten::zeros", "aten::zeros_like", "aten::new_zeros")
_NO_ARITHMETIC = frozenset(
    f"aten::{name}"
    for name in (
        *("alias", "as_strided", "chunk", "contiguous", "detach", "expand", "flatten", "item", "is_nonzero", "narrow"),
        *("permute", "reshape", "resolve_conj", "resolve_neg", "select", "slice", "split", "squeeze", "t", "to"),
        *("transpose", "type_as", "unbind", "unsqueeze", "view", "view_as"),
    )
)
_ARGUMENTS_WITH_OUT = {"aten::mm": 3, "aten::bmm": 3, "aten::addmm": 6, "aten::baddbmm": 6}
_HOUSEKEEPING = frozenset({"aten::detach", "detach", "aten::clone", "aten::to", "PythonDispatchMode"})


class Role(Enum):
    """What an operator's name tells about its FLOPs."""

    PLAIN = auto()  # one of torch's own, with no FLOPs
    COUNTED = auto()  # it has a formula
    OPAQUE = auto()  # it may do matmuls that nothing inside it shows
    NO_MATMUL = auto()  # another library's, whose own kernels are known to do none
    WRAPPER = auto()  # it holds other operators, as an autograd.Function does
    GENERATED = auto()  # a part of a compiled launch, whose mark says what FLOPs it has


_KNOWN_WORK = (Role.COUNTED, Role.NO_MATMUL, Role.GENERATED)


class _Roles(dict[str, Role]):
    """Each operator's role, looked up once."""

    def __missing__(self, name: str) -> Role:
        if registry.has_formula(name):
            role = Role.COUNTED
        elif registry.holds_no_matmul(name):
            role = Role.NO_MATMUL
        elif registry.hides_work(name):
            role = Role.OPAQUE
        elif name.startswith("aten::") or name in _HOUSEKEEPING:
            role = Role.PLAIN
        else:
            role = Role.WRAPPER
        self[name] = role
        return role


class OperatorCalls:
    """Follows the operator calls of all threads, and adds their FLOPs to the steps once the walk is over."""

    def __init__(self, *, host_time: bool) -> None:
        self.roles = _Roles()
        self._hidden = _HiddenWork(host_time=host_time)
        self._stand_ins_until = -1
        self.matmuls: dict[Matmul, StepAccumulator] = {}  # the outermost calls, each with its step
        self.opaques: list[OpaqueCall] = []

    def open(self, frame: Frame) -> None:
        """Take note of an operator that opens, and make it the frame's operator unless it is a detail of another."""
        span, place, node = frame.span, frame.place, frame.node
        name = span.name
        role = self.roles[name]
        if frame.compiled is not None:
            if name == INDUCTOR:  # the launches' marks fill it, and the gaps between them are our own work
                frame.operator = name
                return
            role = _role_in_graph(name, role, frame.compiled)
        counted = role is Role.COUNTED
        # A node's own event spans both its recomputation and its backward, so its time is neither's.
        frame.timed = node is None or name != node.name or node.recompute_place is node.place
        if frame.matmul is not None:
            if counted:
                frame.matmul = frame.matmul.open_inner(span)
            else:
                frame.matmul.saw(name)
            return
        if node is not None and place.phase == "recompute" and name not in _HOUSEKEEPING:
            node.last_recomputed = None
        if place.is_pass and not frame.in_aten:
            self._hidden.saw(frame)
        if counted:
            self._open_matmul(frame)
        elif role is Role.OPAQUE and frame.opaque is None and place.is_pass:
            frame.opaque = OpaqueCall(name, place, frame.step)
            self.opaques.append(frame.opaque)
            self._hidden.watch(frame)
        elif role is Role.WRAPPER:
            self._open_wrapper(frame)
        if counted or not frame.in_aten:
            frame.operator = name
            frame.in_aten = role in _KNOWN_WORK or name.startswith("aten::")

    def _open_wrapper(self, frame: Frame) -> None:
        if frame.span.name == STAND_IN:
            self._stand_ins_until = frame.end
        elif frame.place.is_pass and not frame.in_aten and _is_users_function(frame):
            self._hidden.watch(frame)
        elif frame.place.phase == "forward":
            _note_compiled(frame)

    def open_hidden(self, frame: Frame, call: Call) -> None:
        """Open an operator that a compiled kernel stands for. `frame` is that of the kernel, or one with no time."""
        role = self.roles[call.name]
        if role is Role.COUNTED:
            span = Span(Kind.OPERATOR, call.name, frame.span.start, frame.end, call=call)
            frame.matmul = Matmul(span, frame.place, Work())
            self.matmuls[frame.matmul] = frame.step
        elif role is Role.OPAQUE and frame.place.is_pass:
            frame.opaque = OpaqueCall(call.name, frame.place, frame.step)
            self.opaques.append(frame.opaque)

    def _open_matmul(self, frame: Frame) -> None:
        stands_in = frame.end <= self._stand_ins_until
        frame.matmul = matmul = Matmul(frame.span, frame.place, Work(), stands_in=stands_in)
        self.matmuls[matmul] = frame.step
        if frame.opaque is not None:
            frame.opaque.has_matmuls = True
        if frame.node is None or frame.compiled is not None:  # a compiled graph runs to its end
            return
        if frame.place.phase == "recompute":
            frame.node.last_recomputed = matmul
        else:
            frame.node.matmuls.append(matmul)

    def add_host_time(self, frame: Frame) -> None:
        """Add a closing operator's own time on the host, without that of the spans inside it."""
        if frame.step.mapped_graphs and frame.span.name.startswith(COMPILED_FRAME):
            return  # Python code between launches, which has no time in eager mode either
        own_ns = max(0, frame.end - frame.span.start - frame.inner_ns)
        frame.add_time(frame.place, frame.step, own_ns)
        if frame.is_known_work():
            frame.step.computing.append(frame.span)
        elif frame.operator == INDUCTOR and frame.compiled is None:
            frame.step.add_uncounted(frame.place, INDUCTOR, own_ns)

    def finish(self, tf32: frozenset[str] | None) -> None:
        """Add each matmul's FLOPs and time to its step, and list the uncounted work. `tf32` is `Trace.tf32`."""
        for matmul, step in self.matmuls.items():
            name, place, work = matmul.span.name, matmul.place, matmul.work
            matmul.finish(tf32)
            if work.uncounted:
                step.add_uncounted(place, name, work.time_ns)
            elif work.unknown and matmul.span.call is not None:
                step.lacks_scalars = True
            step.work_at(place, name).add(work)
        for opaque in self.opaques:
            if not opaque.has_matmuls:
                opaque.step.add_uncounted(opaque.place, opaque.name, opaque.time_ns)
            elif opaque.own_ns:
                opaque.step.add_uncounted(opaque.place, opaque.name, opaque.own_ns)
        self._hidden.finish()


def _role_in_graph(name: str, role: Role, compiled: OpenGraph) -> Role:
    """Inside a compiled graph, an operator must not count again what the graph's marks have counted."""
    if name == REPLAY:  # its mark tells its work
        return Role.WRAPPER
    if compiled.in_launch and (name.startswith("triton_") or (compiled.is_counted and role is Role.COUNTED)):
        return Role.GENERATED
    return role


def _note_compiled(frame: Frame) -> None:
    """List the row of a graph that has no marks, or of code that Dynamo runs."""
    if frame.span.name == INDUCTOR:
        frame.step.compiled[frame.place.row] = None
    elif frame.span.name.startswith(COMPILED_FRAME):
        frame.step.compiled_frames[frame.place.row] = None


class _HiddenWork:
    """Looks for work that no operator shows: a detour through NumPy, or an ``autograd.Function``'s own kernel.

    Where kernels are recorded, one that torch did not launch speaks for itself. Elsewhere the sign is a result that the
    function allocates and that no operator fills. That sign misses a kernel that works in place, and also marks an
    elementwise operator that is given ``out=``. A function that only calls torch's operators shows neither sign.
    """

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
        """Look for the operators by which a layer's own code hands a tensor to NumPy and takes one back."""
        name, recent = frame.span.name, self._recent
        recent.append(name)
        if name == _TO_NUMPY[-1] and tuple(recent) == _TO_NUMPY:
            self._in_numpy = frame.place
        elif name == _LITERAL[-1] and self._in_numpy is frame.place and tuple(recent)[1:] != _LITERAL:
            self._in_numpy = None
            frame.step.add_uncounted(frame.place, _NUMPY, 0)

    def finish(self) -> None:
        """List each watched call that hid work as uncounted."""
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


def _is_users_function(frame: Frame) -> bool:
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
