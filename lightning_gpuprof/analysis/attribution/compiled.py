"""Attributing the launches inside compiled graphs.

No module's hook runs in a compiled graph, and one kernel may serve several layers. So `capture.step.compiled_graphs`
puts a mark around each launch, whose name tells its phase, its layers and the operators that it stands for
(`schema.compiled`). A launch's time goes to the innermost layer that holds all of its layers.
"""

from collections import Counter
from collections.abc import Sequence

from lightning_gpuprof.analysis.attribution.kernel_names import is_collective
from lightning_gpuprof.analysis.attribution.launches import Launches
from lightning_gpuprof.analysis.attribution.operators import OperatorCalls, Role
from lightning_gpuprof.analysis.attribution.places import INDUCTOR, Place, Places
from lightning_gpuprof.analysis.attribution.sweep_state import Frame, OpenGraph
from lightning_gpuprof.schema.compiled import HiddenCall, Launch, common_ancestor, join_layers, read_launch, read_replay
from lightning_gpuprof.schema.records import Work
from lightning_gpuprof.schema.trace import Activity, Kind, Span

KINDS = (Kind.GRAPH, Kind.GRAPH_LAUNCH, Kind.GRAPH_REPLAY)


class CompiledGraphs:
    """Places the spans of `KINDS`, and shares out the kernels of a CUDA graph among the launches that it captured."""

    def __init__(self, places: Places, operators: OperatorCalls, launches: Launches) -> None:
        self._places, self._operators, self._launches = places, operators, launches

    def open(self, frame: Frame) -> None:
        """Set the place of a frame whose span is a graph's call, one of its launches, or a CUDA graph's replay."""
        span = frame.span
        if span.kind is Kind.GRAPH:
            frame.step.mapped_graphs += 1
            frame.compiled = OpenGraph(around=frame.place)
        elif frame.compiled is None:  # recording began inside the graph
            frame.compiled = OpenGraph(around=frame.place)
        if span.kind is Kind.GRAPH_REPLAY:
            frame.place, frame.operator = frame.compiled.around, INDUCTOR
            frame.compiled = OpenGraph(frame.compiled.around, replay=read_replay(span.name))
        elif span.kind is Kind.GRAPH_LAUNCH and (launch := read_launch(span.name)):
            self._enter_launch(frame, frame.compiled.around, launch)

    def close(self, frame: Frame) -> None:
        """If a replay's kernels were not shared out, put all its FLOPs where its time is."""
        compiled = frame.compiled
        if frame.span.kind is not Kind.GRAPH_REPLAY or compiled is None or not compiled.replay:
            return
        frame.step.unsplit_replays[frame.place.row] = None
        for launch in compiled.replay:
            for hidden in launch.hidden:
                self._operators.open_hidden(Frame(frame.span, frame.place, frame.step, None), hidden.call)

    def attribute_replay(self, graph_launch: Span, frame: Frame) -> bool:
        """Attribute a CUDA graph's kernels layer by layer. Returns False if it is in doubt which kernel is whose."""
        compiled = frame.compiled
        if compiled is None or not compiled.replay or "Graph" not in graph_launch.name:
            return False
        recorded = self._launches.waiting_for(graph_launch)
        shares = _shared_out(recorded, compiled.replay)
        if shares is None:
            frame.step.lost_a_replay |= _lacks_kernels(recorded, compiled.replay)
            return False
        self._launches.discard(graph_launch)
        frame.step.has_launches = True
        for launch, activities in zip(compiled.replay, shares, strict=True):
            inner = Frame(frame.span, frame.place, frame.step, None)
            self._enter_launch(inner, compiled.around, launch)
            self._launches.attribute_activities(activities, graph_launch, inner, inner.place, inner.step)
        compiled.replay = ()
        return True

    def _enter_launch(self, frame: Frame, around: Place, launch: Launch) -> None:
        frame.place = place = self._place(around, launch.phase, common_ancestor(launch.layers))
        frame.operator, frame.in_aten, frame.timed = INDUCTOR, False, True
        frame.compiled = compiled = OpenGraph(around, in_launch=True)
        if len(launch.layers) > 1:
            fused = frame.step.fused.setdefault(place.phase, {})
            compiled.fused = fused.setdefault(join_layers(launch.layers), Work())
        for hidden in launch.hidden:
            compiled.is_counted |= self._operators.roles[hidden.call.name] is Role.COUNTED
            self._open_hidden(frame, around, hidden, alone=len(launch.hidden) == 1)

    def _open_hidden(self, frame: Frame, around: Place, hidden: HiddenCall, *, alone: bool) -> None:
        """Count an operator that a kernel stands for under its own layer. It gets the time only if it is `alone`."""
        place = self._place(around, hidden.phase, hidden.layer)
        takes_time = alone and place is frame.place
        self._operators.open_hidden(frame if takes_time else Frame(frame.span, place, frame.step, None), hidden.call)

    def _place(self, around: Place, phase: str, layer: str) -> Place:
        """A forward graph is recomputation if backward runs it, and belongs to no pass in an optimizer's step."""
        if not around.is_pass and phase == "forward":
            return around
        if phase == "forward" and around.phase != "forward":
            phase = "recompute"
        return self._places[phase, layer, around.ranges]


def _lacks_kernels(activities: Sequence[Activity], launches: Sequence[Launch]) -> bool:
    """Whether CUPTI lost kernels of a replay: there are too few, and one that Inductor generated is missing.

    One sign alone is not enough, as a graph may have nodes that run nothing, and a kernel may go by another name.
    """
    has_fewer = len(activities) < sum(launch.activities or 0 for launch in launches)
    generated = Counter(launch.kernel for launch in launches if launch.kernel)
    return has_fewer and bool(generated - Counter(activity.name for activity in activities))


def _shared_out(activities: Sequence[Activity], launches: Sequence[Launch]) -> list[list[Activity]] | None:
    """Split a replay's activities among the launches that the graph captured; None if they do not fit.

    On one stream they run in the order of capture, which the kernels' names confirm.
    """
    counts = [launch.activities for launch in launches if launch.activities is not None]
    if len(counts) != len(launches) or sum(counts) != len(activities):
        return None
    if any(is_collective(activity.name) for activity in activities):  # they run on a stream of their own
        return None
    generated = {launch.kernel for launch in launches if launch.kernel}
    in_order = sorted(activities, key=lambda activity: activity.start)
    shares, start = [], 0
    for launch, count in zip(launches, counts, strict=True):
        share = in_order[start : start + count]
        if {activity.name for activity in share} & generated != {launch.kernel} - {""}:
            return None
        shares.append(share)
        start += count
    return shares
