"""From a launch to its place: walking each thread in order of time, with a stack of the spans that are open.

Spans nest, so whenever the walk meets a launch, the stack holds all that encloses it, for example:

    step 12 > forward > layer blocks.0 > layer blocks.0.mlp > aten::linear > aten::addmm > cudaLaunchKernel

Each `Frame` of the stack inherits from the one below, so the top alone tells the phase, the layer and the operator. The
same goes for allocations and FLOPs.
"""

from collections.abc import Hashable
from math import inf

from msgspec import structs

from lightning_gpuprof.analysis.attribution import compiled, intervals
from lightning_gpuprof.analysis.attribution.autograd import AutogradNodes
from lightning_gpuprof.analysis.attribution.launches import Launches
from lightning_gpuprof.analysis.attribution.layout import lay_out
from lightning_gpuprof.analysis.attribution.operators import COMPILED_FRAME, OperatorCalls, Role
from lightning_gpuprof.analysis.attribution.places import Place, PlaceHistory, Places
from lightning_gpuprof.analysis.attribution.sweep_state import (
    NO_OPERATOR,
    Frame,
    OpenGraph,
    PlacedAllocation,
    StepAccumulator,
)
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.schema.trace import MAX_NESTING, NO_UPDATE, TOO_DEEP, Kind, Span, Trace

_ALL_OF_TIME = Span(Kind.NOTE, "", 0, 2**63)
_MARKS = (Kind.PHASE, Kind.OVERHEAD, Kind.COMMUNICATION, Kind.SOURCE)
_LAYERS = (Kind.LAYER, Kind.LAYER_BACKWARD)


def attribute(trace: Trace, *, host_time: bool) -> "Sweep":
    """Attribute all of a trace's work, timed by its kernels or, with `host_time`, by its operators on the host."""
    sweep = Sweep(trace, Places(), host_time=host_time)
    if sweep.steps:
        sweep.walk_threads()
        sweep.finish()
    return sweep


class Sweep:
    """One walk over a trace. It follows the steps, phases, layers and ranges itself, and hands on the rest.

    Attributes:
        steps: What each step has collected so far.
        operators: Gets each operator, and counts FLOPs.
        launches: Gets each call of the runtime, and adds up its kernels.
        nodes: Gets each autograd node, and finds its layer.
    """

    def __init__(self, trace: Trace, places: Places, *, host_time: bool) -> None:
        self.trace, self.places, self.host_time = trace, places, host_time
        self.layout = layout = lay_out(trace)
        self.steps = [StepAccumulator(span) for span in layout.steps]
        self.operators = OperatorCalls(host_time=host_time)
        self.launches = Launches(trace.activities, layout, places)
        self.nodes = AutogradNodes(trace, layout.threads, layout.autograd, places)
        self._graphs = compiled.CompiledGraphs(places, self.operators, self.launches)
        self._unphased = places["", None, ()]
        self._main_history = PlaceHistory(self._unphased)

    def walk_threads(self) -> None:
        """Walk the main thread first, as others follow its phases, and autograd's last, as they look up forward."""
        layout = self.layout
        for thread in sorted(layout.threads, key=lambda key: (key != layout.main, bool(layout.autograd[key].nodes))):
            self._walk(thread)

    def finish(self) -> None:
        """Add what is known only after the walk: the operators' FLOPs, and the kernels that no launch claimed."""
        self.operators.finish(self.trace.tf32)
        self.launches.attribute_unlaunched(self.steps)

    def _walk(self, thread: Hashable) -> None:
        """Walk one thread. This loop meets every span, so it handles the commonest cases itself, without a call."""
        layout, roles = self.layout, self.operators.roles
        note_creator = self.nodes.creators[thread].note
        is_main = thread == layout.main
        follows_main = not is_main and self._follows_main(thread)
        background = self.places["background", None, ()]
        base = self._unphased if is_main or follows_main else background
        # Autograd's thread also serves other threads that train. Of their backward, we record only the launches.
        may_serve_others = layout.marked and bool(layout.autograd[thread].nodes)
        step, next_step_start = self.steps[0], -inf
        root = top = Frame(_ALL_OF_TIME, base, step, None)
        stack: list[Frame] = []
        operator, launch, plain = Kind.OPERATOR, Kind.LAUNCH, Role.PLAIN
        for index, span in enumerate(layout.threads[thread]):
            # Close the frames that do not hold this span.
            while top.end < span.end:
                if span.start < top.end and span.kind is launch:  # ROCm times its calls by a clock of its own
                    break
                if span.start < top.end and _outlives_phase(span, top.span):
                    span = structs.replace(span, end=top.end)
                    break
                closed, top = top, stack.pop()
                self._close(closed, top, is_main)
            kind = span.kind
            # An operator inside one of torch's, such as a transpose inside aten::linear, needs no frame.
            if kind is operator and top.in_aten and roles[span.name] is plain:
                if span.number >= 0:
                    note_creator(span.number, top.place)
                if top.matmul is not None:
                    top.matmul.saw(span.name)
                continue
            # Find its step. In a trace of our own, what lies outside every step does not count.
            if span.start >= next_step_start:
                step, next_step_start = self._step_at(span.start)
            if top is root and layout.marked and not step.span.start <= span.start <= step.span.end:
                if kind is launch:
                    self.launches.discard(span)
                continue
            # Find its place. That is the top frame's, unless it lies in an inferred forward or in a recomputation.
            if top is root and follows_main:
                root.place = background if may_serve_others and kind is launch else self._main_history.at(span.start)
            place, node = top.place, top.node
            if not place.mark and intervals.holds(layout.inferred_forward, span):
                place = self.places["forward", place.layer, place.ranges]
            if node is not None and node.recompute_since <= span.start < node.recompute_until:
                in_node_itself = place is node.place  # no range inside it has set another place
                if in_node_itself and span.name != node.name:  # the node's own event spans its backward too
                    place = node.recompute_place
            # A launch or an allocation belongs to that place. Any other span opens a frame.
            if kind is launch:
                was_replay = top.compiled is not None and self._graphs.attribute_replay(span, top)
                if not was_replay:
                    self.launches.attribute(span, top, place, step)
            elif kind is Kind.ALLOCATION:
                name = None if top.operator == NO_OPERATOR else top.operator
                in_matmul = top.matmul is not None
                step.add_allocation(PlacedAllocation(span.start, span.number, place, name, in_matmul, span.block))
            else:
                if len(stack) >= MAX_NESTING:
                    raise InputError(TOO_DEEP)
                stack.append(top)
                top = Frame(span, place, step, top)
                self._open(top, thread, index)
        while stack:
            closed, top = top, stack.pop()
            self._close(closed, top, is_main)

    def _step_at(self, time: int) -> tuple[StepAccumulator, float]:
        """The step at that time, and when the next one starts."""
        index, starts = self.layout.step_at(time), self.layout.starts
        return self.steps[index], starts[index + 1] if index + 1 < len(starts) else inf

    def _follows_main(self, thread: Hashable) -> bool:
        """Whether a thread works for the main one, as autograd's threads do, and so shares its phase."""
        layout, spans = self.layout, self.layout.threads[thread]
        if layout.autograd[thread].nodes:
            return True
        if layout.marked:
            return any(span.kind in (Kind.LAYER, Kind.LAYER_BACKWARD, Kind.PHASE) for span in spans)
        return not layout.has_operators or any(self.operators.roles[span.name] is Role.COUNTED for span in spans)

    def _open(self, frame: Frame, thread: Hashable, index: int) -> None:
        """Set the place and the operator of a new frame, by the kind of its span."""
        span = frame.span
        if frame.place.mark == "overhead":  # compilers run the model on fake tensors
            if span.kind is Kind.GRAPH_REPLAY and frame.compiled is not None:  # but a new CUDA graph on real ones
                self._graphs.open(frame)
            return
        if span.kind is Kind.OPERATOR:
            if span.number >= 0:  # its autograd sequence number, by which backward finds this place again
                self.nodes.creators[thread].note(span.number, frame.place)
            self.operators.open(frame)
        elif span.kind is Kind.NODE:
            self.nodes.open(frame, thread, index)
        elif span.kind in compiled.KINDS:
            self._graphs.open(frame)
        elif frame.compiled is None or span.kind not in _LAYERS:  # a graph's layer ranges are only for viewers
            frame.place = self._enter_range(frame)
            if thread == self.layout.main:
                self._move_main(span, span.start, frame.place)

    def _enter_range(self, frame: Frame) -> Place:
        """Return the place inside a phase, layer or other range, and count its call."""
        span, place, step = frame.span, frame.place, frame.step
        kind, name = span.kind, span.name
        mark, layer, ranges = place.mark, place.layer, place.ranges
        in_backward = frame.node is not None or mark == "recompute" or (mark == "backward" and layer is not None)
        if kind in _MARKS and mark != "background":
            step.marks.append(span)
        if kind is Kind.COMMUNICATION and mark == "forward":
            step.forward_collectives[span.start] = layer is not None
        if kind is Kind.LAYER:
            if in_backward:  # a layer's forward runs there only for checkpointing
                mark = "recompute"
            else:
                step.layer_calls[name] = step.layer_calls.get(name, 0) + 1
                self.nodes.callers[name] = layer
            layer = name
        elif kind is Kind.LAYER_BACKWARD:
            mark, layer = "backward", name
        elif kind is Kind.RANGE:
            if not in_backward:
                step.range_calls[name] = step.range_calls.get(name, 0) + 1
            ranges = ranges if name in ranges else (*ranges, name)
        elif kind is Kind.PHASE:
            if name == "optimizer" and mark != name and span.number != NO_UPDATE:
                step.updates += 1
            mark, layer = name, None
        elif kind is Kind.OVERHEAD:
            mark, layer, ranges = "overhead", None, ()
            frame.matmul = frame.opaque = frame.node = None
            frame.compiled = frame.compiled and OpenGraph(frame.compiled.around)
        elif kind is Kind.COMMUNICATION and self.host_time:
            step.collectives.append(span)
            mark, layer = "communication", None
        return self.places[mark, layer, ranges]

    def _move_main(self, span: Span, time: int, place: Place) -> None:
        """Note where the main thread is from now on. Other threads take its phase and ranges, but not its layer."""
        if span.kind is Kind.PHASE or span.kind is Kind.RANGE:
            self._main_history.move(time, self.places[place.mark, None, place.ranges])

    def _close(self, frame: Frame, outer: Frame, is_main: bool) -> None:
        """Finish a frame that has left the stack. With `host_time`, this is where an operator's time is added."""
        span = frame.span
        outer.inner_ns += span.end - span.start
        if frame.timed:
            if self.host_time and frame.place.mark != "communication":
                self.operators.add_host_time(frame)
        elif span.kind is Kind.NODE:
            if frame.node is not None and frame.node is not outer.node:
                self.nodes.close(frame.node)
        elif span.kind is Kind.GRAPH_REPLAY:
            self._graphs.close(frame)
        elif span.kind is Kind.COMMUNICATION:
            outer.timed = outer.timed and outer.in_aten  # Python code around a collective waits for the peer
        elif is_main:
            self._move_main(span, span.end, outer.place)


def _outlives_phase(span: Span, outer: Span) -> bool:
    """Whether a span begins in a phase and ends after it, as a compiled function that calls backward does.

    A ``record_function`` may do so too. Such a span is cut off at the phase's end, so that the stack stays nested.
    """
    is_compiled_frame = span.kind is Kind.OPERATOR and span.name.startswith(COMPILED_FRAME)
    return outer.kind is Kind.PHASE and (is_compiled_frame or span.kind is Kind.NOTE)
