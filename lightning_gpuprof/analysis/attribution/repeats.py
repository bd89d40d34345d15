"""A step that repeats an earlier one needs no operators of its own.

Inside the model's calls and inside backward, its trace has only our ranges, the launches and the allocations. If those
are the earlier step's, one for one, each gets the operator and the place that it had there. All times and bytes are
the step's own, and so is everything outside the calls.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec import structs

from lightning_gpuprof.analysis.attribution.intervals import Intervals
from lightning_gpuprof.analysis.attribution.matmuls import Matmul
from lightning_gpuprof.analysis.attribution.steps import steps_of
from lightning_gpuprof.analysis.attribution.sweep import Sweep
from lightning_gpuprof.analysis.attribution.sweep_state import PlacedAllocation, StepAccumulator
from lightning_gpuprof.analysis.attribution.syncs import is_sync
from lightning_gpuprof.schema.records import PASSES, Step
from lightning_gpuprof.schema.trace import Activity, Kind, Span, Trace

_TRUTH_TEST = "aten::is_nonzero"  # as in `if mask.all():`, which chooses a branch and gives no size
_NOTABLE_SHARE = 0.05  # of a step
_LARGE_BLOCK = 2**20  # torch's allocator rounds a larger block up by as much as this, depending on what is cached
_start = attrgetter("start")


class Cut(NamedTuple):
    """Where a step stopped repeating its template, and recorded its operators again."""

    time: int  # in the template
    node: int  # the sequence number of the template's next autograd node
    node_shift: int  # from the template's sequence numbers to the step's


class _EventsInCalls(NamedTuple):
    """What a trace has inside some calls, apart from ranges, in order of time."""

    launches: list[Span]  # with the synchronisations
    names: list[tuple[str, ...]]  # of each of those, and of its kernels or copies
    allocations: list[Span]
    rest: dict[Hashable, list[Span]]  # all other spans of the trace


class StepTemplate:
    """What a step that was recorded in full did inside its `calls`."""

    def __init__(self, sweep: Sweep, step: Step, calls: Intervals) -> None:
        layout, edges = sweep.layout, _edges_of(calls)
        self._host_time, self._places, self._ddp_passes = sweep.host_time, sweep.places, step.ddp_passes
        self._main, self._creators = layout.main, sweep.nodes.creators[layout.main]
        self._forward_threads = sweep.nodes.forward_threads
        self._threads = {layout.main, *(thread for thread, found in layout.outlines.items() if found.nodes)}
        events = _events_in(sweep.trace, self._threads, edges)
        self._launch_times, self._names = [launch.start for launch in events.launches], events.names
        self._origins = [sweep.launches.origins[id(launch)] for launch in events.launches]
        allocations = (event for event in sweep.steps[0].allocations if bisect_right(edges, event.time) % 2)
        self._allocations = sorted(allocations, key=attrgetter("time"))
        self._matmuls = [matmul for matmul in sweep.operators.matmuls if bisect_right(edges, matmul.span.start) % 2]

    def reads_values(self) -> bool:
        """Whether the host reads a tensor inside the calls. Only then can shapes depend on the values on a GPU."""
        return any(
            frame.operator != _TRUTH_TEST and any("DtoH" in name for name in names[1:])
            for names, (frame, _) in zip(self._names, self._origins, strict=True)
        )

    def has_matmuls(self, since: int, until: int) -> bool:
        return any(since <= matmul.span.start < until for matmul in self._matmuls)

    def reduce(self, trace: Trace, light: Intervals, cut: Cut | None) -> Step | None:
        """The step whose trace has no operators in these intervals. None if it did other work in them.

        After a `cut`, the template is used up.
        """
        events = _events_in(trace, self._threads, _edges_of(light))
        launches = len(self._names) if cut is None else bisect_left(self._launch_times, cut.time)
        expected = self._allocations if cut is None else [each for each in self._allocations if each.time < cut.time]
        allocations = _placed(events.allocations, expected)
        if allocations is None or events.names != self._names[:launches]:
            return None
        sweep = Sweep(structs.replace(trace, threads=events.rest), self._places, host_time=self._host_time)
        matmuls = self._matmuls
        if cut is not None:
            matmuls = [matmul for matmul in matmuls if matmul.span.start < cut.time]
            if self._ddp_passes and any(matmul.place.phase == "backward" for matmul in matmuls):
                return None  # its collectives are not known pass by pass
            self._renumber(sweep, cut)
        sweep.walk_threads()
        _, light_until = light[-1]
        if any(_may_have_backward(matmul) and matmul.span.start < light_until for matmul in sweep.operators.matmuls):
            return None  # it is not the template's, and so neither is its backward
        (tally,) = sweep.steps
        for matmul in matmuls:
            matmul.work.time_ns = matmul.work.counted_ns = matmul.work.kernels = 0
        for launch, (frame, place) in zip(events.launches, self._origins, strict=False):
            sweep.launches.book(launch, frame, place, tally)
        for matmul in matmuls:
            if not matmul.work.flops:
                matmul.work.counted_ns = 0
            tally.cell(matmul.place, matmul.span.name).add(matmul.work)
        for allocation in allocations:
            tally.add_allocation(allocation)
        sweep.settle()
        (step,) = steps_of(sweep)
        if cut is None and self._ddp_passes:
            *earlier, last = self._ddp_passes
            step.ddp_passes = [*earlier, structs.replace(last, updated=step.updates > 0)]
        return step

    def _renumber(self, sweep: Sweep, cut: Cut) -> None:
        """The rest of the step has autograd nodes of its own, which must find the operators that made them."""
        for matmul in self._matmuls:
            matmul.span = structs.replace(matmul.span, number=matmul.span.number + cut.node_shift)
        for node in {frame.node for frame, _ in self._origins if frame.node is not None}:
            node.number += cut.node_shift
        sweep.nodes.creators[self._main] = self._creators.shifted(cut.node_shift, below=cut.node)
        sweep.nodes.forward_threads |= self._forward_threads


def template_of(sweep: Sweep, step: Step, calls: Intervals) -> StepTemplate | None:
    """None for a step of which a later one could not borrow all figures, or that it is unlikely to repeat."""
    (tally,) = sweep.steps
    if not _is_all_counted(sweep, step, _edges_of(calls)) or step.ranks_per_batch != 1:
        return None
    if not sweep.host_time and not _kernels_tell_all(sweep, step, tally):
        return None
    template = StepTemplate(sweep, step, calls)
    return None if template.reads_values() else template


def _is_all_counted(sweep: Sweep, step: Step, edges: list[int]) -> bool:
    """Whether the FLOPs of the passes are all known, and those with a backward all lie inside the calls."""
    (tally,) = sweep.steps
    if step.uncounted_ns or sweep.operators.opaques or step.compiled or tally.mapped_graphs:
        return False
    return not any(
        matmul.work.unknown or (_may_have_backward(matmul) and not bisect_right(edges, matmul.span.start) % 2)
        for matmul in sweep.operators.matmuls
    )


def _may_have_backward(matmul: Matmul) -> bool:
    """Not one that ran with gradients off, as a teacher's do."""
    return matmul.span.number >= 0


def _kernels_tell_all(sweep: Sweep, step: Step, tally: StepAccumulator) -> bool:
    """Not if records are lost, others use the GPU, or it takes operators to explain a collective or the idle time."""
    if not step.timed or step.lost_kernels or step.losses or step.gpus or "unattributed" in step.layers:
        return False
    if any(span.kind is Kind.COMMUNICATION for span in tally.marks) or tally.collective_kernels:
        return False
    if any(place.mark == "background" for _, place in sweep.launches.origins.values()):
        return False
    if any(matmul.work.flops and not matmul.work.kernels for matmul in sweep.operators.matmuls):  # on the host
        return False
    pauses = (stall for stall in step.stalls if stall.site.cause == "other" and stall.site.phase in PASSES)
    in_operators_ns = sum(pause.idle_ns for pause in pauses if pause.site.operator or not pause.site.is_host_work)
    return in_operators_ns <= _NOTABLE_SHARE * (step.elapsed_ns or 0)


def _edges_of(calls: Intervals) -> list[int]:
    """A time lies in a call if an odd number of these are not after it."""
    return [edge for call in calls for edge in call]


def _events_in(trace: Trace, threads: set[Hashable], edges: list[int]) -> _EventsInCalls:
    work: dict[int, list[Activity]] = {}
    for activity in trace.activities:
        work.setdefault(activity.correlation, []).append(activity)
    events = _EventsInCalls([], [], [], dict(trace.threads))
    launch, allocation = Kind.LAUNCH, Kind.ALLOCATION
    for thread in threads & trace.threads.keys():
        rest = events.rest[thread] = []
        for span in trace.threads[thread]:
            kind = span.kind
            if (kind is not launch and kind is not allocation) or not bisect_right(edges, span.start) % 2:
                rest.append(span)
            elif kind is allocation:
                events.allocations.append(span)
            elif span.number in work or "Launch" in span.name or is_sync(span.name):
                events.launches.append(span)
            else:  # such as cudaMalloc, which comes and goes
                rest.append(span)
    events.launches.sort(key=_start)
    events.allocations.sort(key=_start)
    events.names.extend((span.name, *[each.name for each in work.get(span.number, ())]) for span in events.launches)
    return events


def _placed(events: Sequence[Span], expected: Sequence[PlacedAllocation]) -> list[PlacedAllocation] | None:
    """The events, each with the place of the expected one. None unless all that they allocate was expected.

    Frees need not match: Python's garbage collector makes some at any time.
    """
    placed: list[PlacedAllocation] = []
    index, count = 0, len(expected)
    for event in events:
        size = event.number
        while size > 0 and index < count and expected[index].size < 0:
            index += 1
        if index < count and (size == expected[index].size or _is_rounded(size, expected[index].size)):
            origin, index = expected[index], index + 1
        elif size > 0 or not count:
            return None
        else:
            origin = expected[min(index, count - 1)]
        placed.append(PlacedAllocation(event.start, size, origin.place, origin.operator, origin.in_matmul, event.block))
    return None if any(left.size > 0 for left in expected[index:]) else placed


def _is_rounded(size: int, other: int) -> bool:
    return min(abs(size), abs(other)) > _LARGE_BLOCK and abs(size - other) <= _LARGE_BLOCK
