"""Charge every kernel, or every operator's host time, to one step, phase and layer.

Each thread is swept once, in order of time, with a stack of the spans that are open.
"""

import functools
import re
from bisect import bisect_right
from collections.abc import Hashable
from math import inf

from lightning_gpuprof.analysis.attribution.autograd import Creators, forward_threads, recomputation
from lightning_gpuprof.analysis.attribution.places import ACCUMULATION, Opaque, Place, Places, Product
from lightning_gpuprof.analysis.attribution.structure import Layout
from lightning_gpuprof.analysis.flops import registry
from lightning_gpuprof.schema.records import Step, Work
from lightning_gpuprof.schema.trace import Activity, Kind, Span, Trace

NO_OPERATOR = "(kernels outside operators)"
INDUCTOR = "(Inductor kernels)"

_COLLECTIVE = re.compile(r"nccl|rccl|msccl|nvshmem|(multimem|one_shot|two_shot)_all_", re.IGNORECASE)
_TF32_KERNEL = re.compile(r"tf32|s1688gemm|s16816gemm_f32|_xf32|_MX_", re.IGNORECASE)
_HOUSEKEEPING = frozenset({"aten::detach", "detach", "aten::clone", "aten::to", "PythonDispatchMode"})
_COMPILED = (INDUCTOR, "Torch-Compiled Region", "CompiledFunction")
_PLAIN, _COUNTED, _OPAQUE, _WRAPPER = range(4)


@functools.lru_cache(maxsize=4096)
def is_collective(kernel: str) -> bool:
    return _COLLECTIVE.search(kernel) is not None


@functools.lru_cache(maxsize=4096)
def _is_tf32(kernel: str) -> bool:
    return _TF32_KERNEL.search(kernel) is not None


class _Roles(dict[str, int]):
    def __missing__(self, name: str) -> int:
        if registry.has_formula(name):
            role = _COUNTED
        elif registry.hides_work(name):
            role = _OPAQUE
        else:
            role = _PLAIN if name.startswith("aten::") or name in _HOUSEKEEPING else _WRAPPER
        self[name] = role
        return role


class _Node:
    """An autograd node that is being evaluated."""

    __slots__ = ("gradients", "last_redone", "name", "place", "products", "redo_place", "redo_until")

    def __init__(self, name: str, place: Place) -> None:
        self.name, self.place, self.redo_place = name, place, place
        self.redo_until = -inf
        self.last_redone: Product | None = None
        self.products: list[Product] = []
        self.gradients: tuple[int, int] | None = None


class _Frame:
    """An open span, with what it hands down to the spans inside it."""

    __slots__ = (
        "end",
        "in_aten",
        "inner_ns",
        "node",
        "opaque",
        "operator",
        "place",
        "product",
        "span",
        "step",
        "timed",
    )

    def __init__(self, span: Span, place: Place, step: int, outer: "_Frame | None") -> None:
        self.span, self.end, self.place, self.step = span, span.end, place, step
        self.inner_ns = 0
        self.timed = False  # whether its own time is an operator's
        self.in_aten: bool = outer.in_aten if outer else False
        self.operator: str = outer.operator if outer else NO_OPERATOR
        self.product: Product | None = outer.product if outer else None
        self.opaque: Opaque | None = outer.opaque if outer else None
        self.node: _Node | None = outer.node if outer else None


class Attribution:
    """Sweeps a trace. Costs end up in `places`; calls, kernel names and uncounted work go straight into `steps`."""

    def __init__(self, trace: Trace, layout: Layout, steps: list[Step], host_time: bool) -> None:
        self.places = Places()
        self.activities: list[list[Activity]] = [[] for _ in steps]
        self.allocations: list[tuple[int, int, int, str]] = []  # time, bytes, step, phase
        self.collectives: list[Span] = []
        self.computing: list[Span] = []  # with host time: operators that waited for no collective
        self.launched = [False] * len(steps)
        self._trace, self._layout, self._steps, self._host_time = trace, layout, steps, host_time
        self._unphased = "" if trace.marked or "forward" in layout.phases else "forward"
        self._roles = _Roles()
        self._creators: dict[Hashable, Creators[Place]] = {thread: Creators() for thread in trace.threads}
        self._forward_threads = forward_threads(trace.threads, layout.outlines)
        self._callers: dict[str, str | None] = {}
        self._main_times: list[float] = [-inf]
        self._main_places = [self.places[self._unphased, None, ()]]
        self._products: list[Product] = []
        self._opaques: list[Opaque] = []
        self._pending: dict[int, list[Activity]] = {}
        for activity in trace.activities:
            self._pending.setdefault(activity.correlation, []).append(activity)
        self._recorded = set(self._pending)
        # Nodes look up threads that must have been swept by then.
        for thread in sorted(trace.threads, key=lambda t: (t != layout.main, bool(layout.outlines[t].nodes))):
            self._sweep(thread)
        self._settle()

    def _sweep(self, thread: Hashable) -> None:
        spans = self._trace.threads[thread]
        layout, roles, marked = self._layout, self._roles, self._trace.marked
        note = self._creators[thread].note
        is_main = thread == layout.main
        follows_main = not is_main and self._follows_main(thread)
        base = self._main_places[0] if is_main or follows_main else self.places["background", None, ()]
        root = top = _Frame(Span(Kind.NOTE, "", 0, 2**63), base, 0, None)
        stack: list[_Frame] = []
        step, next_start = 0, -inf
        operator, launch = Kind.OPERATOR, Kind.LAUNCH
        for index, span in enumerate(spans):
            while top.end < span.end:
                closed, top = top, stack.pop()
                self._close(closed, top, is_main)
            kind = span.kind
            if kind is operator and top.in_aten and roles[span.name] == _PLAIN:  # most spans end here
                if span.number >= 0:
                    note(span.number, top.place)
                if top.product is not None:
                    top.product.saw(span.name)
                continue
            if span.start >= next_start:
                step = layout.step_at(span.start)
                next_start = layout.starts[step + 1] if step + 1 < len(layout.starts) else inf
            if top is root:
                if marked and not layout.steps[step].start <= span.start <= layout.steps[step].end:
                    if kind is launch:
                        self._pending.pop(span.number, None)
                    continue
                if follows_main:
                    root.place = self._main_places[bisect_right(self._main_times, span.start) - 1]
            place, node = top.place, top.node
            if node is not None and span.start < node.redo_until and place is node.place and span.name != node.name:
                place = node.redo_place
            if kind is launch:
                if span.number in self._pending or "Launch" in span.name:
                    self._launch(span, top, place, step)
                continue
            if kind is Kind.ALLOCATION:
                place.cell(step, top.operator).net_bytes += span.number
                self.allocations.append((span.start, span.number, step, place.phase))
                continue
            frame = _Frame(span, place, step, top)
            if place.mark == "overhead":  # compilers run the model on fake tensors
                pass
            elif kind is operator:
                if span.number >= 0:
                    note(span.number, place)
                self._open_operator(frame)
            elif kind is Kind.NODE:
                self._open_node(frame, thread, index)
            else:
                self._open_range(frame, is_main)
            stack.append(top)
            top = frame
        while stack:
            closed, top = top, stack.pop()
            self._close(closed, top, is_main)

    def _follows_main(self, thread: Hashable) -> bool:
        """Whether a thread works for the main one, as autograd's threads do, and so shares its phase."""
        if self._layout.outlines[thread].nodes:
            return True
        spans = self._trace.threads[thread]
        if self._trace.marked:
            return any(span.kind in (Kind.LAYER, Kind.LAYER_BACKWARD, Kind.PHASE) for span in spans)
        return not self._layout.has_operators or any(self._roles[span.name] == _COUNTED for span in spans)

    def _open_operator(self, frame: _Frame) -> None:
        span, place, product, node = frame.span, frame.place, frame.product, frame.node
        name = span.name
        role = self._roles[name]
        frame.timed = node is None or name != node.name or node.redo_place is node.place
        if product is not None:
            if role == _COUNTED:
                product.saw_product(span)
            else:
                product.saw(name)
            return
        if node is not None and place.phase == "recompute" and name not in _HOUSEKEEPING:
            node.last_redone = None
        if role == _COUNTED:
            frame.product = product = Product(span, place, frame.step)
            self._products.append(product)
            if frame.opaque is not None:
                frame.opaque.has_products = True
            if node is not None:
                if place.phase == "recompute":
                    node.last_redone = product
                else:
                    node.products.append(product)
        elif role == _OPAQUE and frame.opaque is None and place.is_pass:
            frame.opaque = Opaque(name, place, frame.step)
            self._opaques.append(frame.opaque)
        elif role == _WRAPPER and place.phase == "forward" and name.startswith(_COMPILED):
            compiled = self._steps[frame.step].compiled
            if place.row not in compiled:
                compiled.append(place.row)
        if role == _COUNTED or not frame.in_aten:
            frame.operator = name
            frame.in_aten = role == _COUNTED or name.startswith("aten::")

    def _open_node(self, frame: _Frame, thread: Hashable, index: int) -> None:
        span = frame.span
        forward_thread = self._forward_threads.get(span.forward_thread)
        creator = self._creators[forward_thread].find(span.number) if forward_thread is not None else None
        layer, ranges = (creator.layer, creator.ranges) if creator else (None, ())
        if span.name.endswith("AccumulateGrad"):
            layer, ranges = ACCUMULATION, ()
        if frame.place.ranges:
            ranges = tuple(dict.fromkeys(ranges + frame.place.ranges))
        frame.place = self.places["backward", layer, ranges]
        frame.operator, frame.in_aten, frame.product = span.name, False, None
        frame.node = node = _Node(span.name, frame.place)
        node.gradients = self._trace.weight_gradients.get((forward_thread, span.number))
        spans, differentiable = self._trace.threads[thread], self._layout.outlines[thread].differentiable
        following = bisect_right(differentiable, index)
        has_gradients_on = following < len(differentiable) and spans[differentiable[following]].end <= span.end
        if has_gradients_on and (redone := recomputation(spans, index)):
            # The node is the checkpointed function's last; the function itself ran where its layers were called.
            owner = layer if redone.first_layer is None else self._callers.get(redone.first_layer)
            node.redo_until, node.redo_place = redone.until, self.places["recompute", owner, ranges]

    def _open_range(self, frame: _Frame, is_main: bool) -> None:
        span, place, step = frame.span, frame.place, self._steps[frame.step]
        kind, name = span.kind, span.name
        mark, layer, ranges = place.mark, place.layer, place.ranges
        again = frame.node is not None or mark == "recompute" or (mark == "backward" and layer is not None)
        if kind is Kind.LAYER:
            if again:
                mark = "recompute"
            else:
                step.layer_calls[name] = step.layer_calls.get(name, 0) + 1
                self._callers[name] = layer
            layer = name
        elif kind is Kind.LAYER_BACKWARD:
            mark, layer = "backward", name
        elif kind is Kind.RANGE:
            if not again:
                step.range_calls[name] = step.range_calls.get(name, 0) + 1
            ranges = ranges if name in ranges else (*ranges, name)
        elif kind is Kind.PHASE:
            if name == "optimizer" and mark != name:
                step.updates += 1
            mark, layer = name, None
        elif kind is Kind.OVERHEAD:
            mark, layer, ranges = "overhead", None, ()
            frame.product = frame.opaque = frame.node = None
        elif kind is Kind.COMMUNICATION and self._host_time:
            self.collectives.append(span)
            mark, layer = "communication", None
        frame.place = self.places[mark, layer, ranges]
        if is_main and (kind is Kind.PHASE or kind is Kind.RANGE):
            self._main_is_at(span.start, frame.place)

    def _main_is_at(self, time: int, place: Place) -> None:
        self._main_times.append(time)
        self._main_places.append(self.places[place.mark, None, place.ranges])

    def _close(self, frame: _Frame, outer: _Frame, is_main: bool) -> None:
        span = frame.span
        kind, duration = span.kind, span.end - span.start
        outer.inner_ns += duration
        if frame.timed:
            if self._host_time and frame.place.mark != "communication":
                own_ns = max(0, duration - frame.inner_ns)
                self._charge(frame, frame.place, frame.step, own_ns, 0)
                if frame.in_aten:
                    self.computing.append(span)
                elif frame.operator == INDUCTOR:
                    self._uncounted(INDUCTOR, frame.place, frame.step, own_ns)
        elif kind is Kind.NODE:
            if frame.node is not None and frame.node is not outer.node:
                self._close_node(frame.node)
        elif kind is Kind.COMMUNICATION:
            outer.timed = outer.timed and outer.in_aten  # Python code around a collective waits for the peer
        elif is_main and (kind is Kind.PHASE or kind is Kind.RANGE):
            self._main_is_at(span.end, outer.place)

    def _close_node(self, node: _Node) -> None:
        # Checkpointing stops early by raising while the last operator saves its inputs: that one never runs.
        if node.last_redone is not None:
            node.last_redone.skippable = True
        if node.gradients is not None and node.gradients[1] == len(node.products):
            weights, gradients = node.gradients
            for product in node.products:
                if product.count is not None:
                    product.work.weight_grad_flops = product.count.flops * weights // gradients
                    product.work.input_grad_flops = product.count.flops - product.work.weight_grad_flops

    def _launch(self, span: Span, frame: _Frame, place: Place, step: int) -> None:
        self.launched[step] = True
        # A compiler launches kernels into CUDA graphs, where they do not run.
        if span.number not in self._recorded and "LaunchKernel" in span.name and place.mark != "overhead":
            self._steps[step].lost_kernels += 1
        if frame.product is not None:
            frame.product.ran = True
        for activity in self._pending.pop(span.number, ()):
            self._steps[step].timed |= activity.copy is None
            if not self._book(activity, place, step):
                continue
            duration = activity.end - activity.start
            self._charge(frame, place, step, duration, 1)
            if frame.product is not None:
                frame.product.tf32 |= _is_tf32(activity.name)
            elif not self._layout.has_operators:
                place.cell(step, frame.operator).unknown += 1
            elif frame.in_aten:
                pass
            elif frame.opaque is not None:
                frame.opaque.own_ns += duration
            else:
                name = "(CUDA graph)" if "Graph" in span.name else frame.operator
                self._uncounted(frame.operator, place, step, duration, name)

    def _book(self, activity: Activity, place: Place, step: int) -> bool:
        """File device work under its step. Returns whether it is a kernel that `place` is still to be charged."""
        self.activities[step].append(activity)
        if activity.copy is not None:
            return False
        collective = is_collective(activity.name)
        kernels = self._steps[step].kernels.setdefault("communication" if collective else place.phase, {})
        works = [kernels.get(activity.name) or kernels.setdefault(activity.name, Work())]
        if collective:
            works.append(self.places["communication", None, place.ranges].cell(step, "(collectives)"))
        for work in works:
            work.time_ns += activity.end - activity.start
            work.kernels += 1
        return not collective

    def _charge(self, frame: _Frame, place: Place, step: int, time_ns: int, kernels: int) -> None:
        if frame.product is not None:
            work = frame.product.work
            work.counted_ns += time_ns
        else:
            work = place.cell(step, frame.operator)
            if frame.opaque is not None:
                frame.opaque.time_ns += time_ns
        work.time_ns += time_ns
        work.kernels += kernels

    def _uncounted(self, operator: str, place: Place, step: int, time_ns: int, name: str = "") -> None:
        if place.is_pass:
            name = name or operator
            place.cell(step, operator).uncounted += 1
            times = self._steps[step].uncounted_ns
            times[name] = times.get(name, 0) + time_ns

    def _settle(self) -> None:
        for product in self._products:
            name, place, work = product.span.name, product.place, product.work
            if place.phase == "recompute" and product.skippable and not product.ran:
                work.counted_ns = 0
            else:
                product.settle(self._trace.tf32)
                if work.uncounted:
                    self._uncounted(name, place, product.step, work.time_ns)
            place.cell(product.step, name).add(work)
        for opaque in self._opaques:
            if opaque.own_ns or not opaque.has_products:
                time_ns = opaque.own_ns if opaque.has_products else opaque.time_ns
                self._uncounted(opaque.name, opaque.place, opaque.step, time_ns)
        nowhere = self.places["unattributed", None, ()]
        for activities in self._pending.values():
            for activity in activities:
                step = self._layout.step_at(activity.start)
                if self._book(activity, nowhere, step):
                    work = Work(time_ns=activity.end - activity.start, kernels=1, unknown=1)
                    nowhere.cell(step, "(no launch record)").add(work)
