"""The operators of a trace: which are counted, which may hide work, and which only hold others."""

from enum import Enum, auto

from lightning_gpuprof.analysis.attribution.frames import Frame, Opaque
from lightning_gpuprof.analysis.attribution.matmuls import Matmul
from lightning_gpuprof.analysis.flops import registry

INDUCTOR = "(Inductor kernels)"

_HOUSEKEEPING = frozenset({"aten::detach", "detach", "aten::clone", "aten::to", "PythonDispatchMode"})
_COMPILED = (INDUCTOR, "Torch-Compiled Region", "CompiledFunction")


class Role(Enum):
    PLAIN = auto()  # one of torch's own, with no FLOPs
    COUNTED = auto()  # it has a formula
    OPAQUE = auto()  # it may do matmuls that nothing inside it shows
    WRAPPER = auto()  # it holds other operators, as an autograd.Function does


class Roles(dict[str, Role]):
    """Each operator's role, looked up once."""

    def __missing__(self, name: str) -> Role:
        if registry.has_formula(name):
            role = Role.COUNTED
        elif registry.hides_work(name):
            role = Role.OPAQUE
        elif name.startswith("aten::") or name in _HOUSEKEEPING:
            role = Role.PLAIN
        else:
            role = Role.WRAPPER
        self[name] = role
        return role


class Operators:
    """Follows the operator calls of all threads, and books their FLOPs once each call has been seen whole."""

    def __init__(self) -> None:
        self.roles = Roles()
        self._matmuls: list[Matmul] = []
        self._opaques: list[Opaque] = []

    def open(self, frame: Frame) -> None:
        span, place, node = frame.span, frame.place, frame.node
        name = span.name
        role = self.roles[name]
        counted = role is Role.COUNTED
        # A node's own event spans both its recomputation and its backward, so its time is neither's.
        frame.timed = node is None or name != node.name or node.recompute_place is node.place
        if frame.matmul is not None:
            if counted:
                frame.matmul.saw_matmul(span)
            else:
                frame.matmul.saw(name)
            return
        if node is not None and place.phase == "recompute" and name not in _HOUSEKEEPING:
            node.last_recomputed = None
        if counted:
            self._open_matmul(frame)
        elif role is Role.OPAQUE and frame.opaque is None and place.is_pass:
            frame.opaque = Opaque(name, place, frame.step)
            self._opaques.append(frame.opaque)
        elif role is Role.WRAPPER and place.phase == "forward" and name.startswith(_COMPILED):
            frame.step.compiled[place.row] = None
        if counted or not frame.in_aten:
            frame.operator = name
            frame.in_aten = counted or name.startswith("aten::")

    def _open_matmul(self, frame: Frame) -> None:
        frame.matmul = matmul = Matmul(frame.span, frame.place, frame.step)
        self._matmuls.append(matmul)
        if frame.opaque is not None:
            frame.opaque.has_matmuls = True
        if frame.node is None:
            return
        if frame.place.phase == "recompute":
            frame.node.last_recomputed = matmul
        else:
            frame.node.matmuls.append(matmul)

    def charge_host_time(self, frame: Frame) -> None:
        """Book a closing operator's own time, without that of the spans inside it."""
        own_ns = max(0, frame.end - frame.span.start - frame.inner_ns)
        frame.charge(frame.place, frame.step, own_ns)
        if frame.in_aten:
            frame.step.computing.append(frame.span)
        elif frame.operator == INDUCTOR:
            frame.step.add_uncounted(frame.place, INDUCTOR, own_ns)

    def settle(self, tf32: frozenset[str] | None) -> None:
        for matmul in self._matmuls:
            name, place, work = matmul.span.name, matmul.place, matmul.work
            if place.phase == "recompute" and matmul.skippable and not matmul.ran:
                work.counted_ns = 0
            else:
                matmul.settle(tf32)
                if work.uncounted:
                    matmul.step.add_uncounted(place, name, work.time_ns)
            matmul.step.cell(place, name).add(work)
        for opaque in self._opaques:
            if not opaque.has_matmuls:
                opaque.step.add_uncounted(opaque.place, opaque.name, opaque.time_ns)
            elif opaque.own_ns:
                opaque.step.add_uncounted(opaque.place, opaque.name, opaque.own_ns)
