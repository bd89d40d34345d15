"""Reducing a light step, which was recorded without most of its operators, by those of an earlier step.

Inside the model's calls and inside backward, a light step's trace has only our ranges, the launches and the
allocations. If those match the earlier step's one for one, each gets the operator and the place that it had there. All
times and bytes are the step's own, and so is everything outside the calls. `capture.timers.light_steps` decides
which steps are light.
"""

import dataclasses
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec import structs

from lightning_gpuprof.analysis.attribution.intervals import Intervals, contains
from lightning_gpuprof.analysis.attribution.launches import by_correlation, queues_work
from lightning_gpuprof.analysis.attribution.matmuls import Matmul
from lightning_gpuprof.analysis.attribution.steps import steps_of
from lightning_gpuprof.analysis.attribution.sweep import Sweep
from lightning_gpuprof.analysis.attribution.sweep_state import Frame, PlacedAllocation, StepAccumulator
from lightning_gpuprof.analysis.attribution.syncs import is_sync
from lightning_gpuprof.schema.records import PASSES, Step
from lightning_gpuprof.schema.trace import Kind, Span, Trace

_TRUTH_TEST = "aten::is_nonzero"  # as in `if mask.all():`, which chooses a branch and gives no size
_NOTABLE_SHARE = 0.05  # of a step's time: more idle time than this inside operators needs them to explain it
_LARGE_BLOCK = 2**20  # torch's allocator rounds a larger block up by as much as this, depending on what is cached
_start, _name = attrgetter("start"), attrgetter("name")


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
    """What a fully recorded step did inside its `calls`, which are the times of the model's forward and backward."""

    def __init__(self, sweep: Sweep, step: Step, calls: Intervals) -> None:
        layout = sweep.layout
        self._host_time, self._places, self._ddp_passes = sweep.host_time, sweep.places, step.ddp_passes
        self._main, self._creators = layout.main, sweep.nodes.creators[layout.main]
        self._forward_threads = sweep.nodes.forward_threads
        self._threads = {layout.main, *(thread for thread, found in layout.autograd.items() if found.nodes)}
        events = _events_in(sweep.trace, self._threads, calls)
        self._launch_times, self._names = [launch.start for launch in events.launches], events.names
        self._origins = [sweep.launches.origins[id(launch)] for launch in events.launches]
        allocations = (event for event in sweep.steps[0].allocations if contains(calls, event.time))
        self._allocations = sorted(allocations, key=attrgetter("time"))
        self._matmuls = [matmul for matmul in sweep.operators.matmuls if contains(calls, matmul.span.start)]

    def reads_values(self) -> bool:
        """Whether the host reads a tensor inside the calls. Only then can shapes depend on the values on a GPU."""
        return any(
            frame.operator != _TRUTH_TEST and any("DtoH" in name for name in names[1:])
            for names, (frame, _) in zip(self._names, self._origins, strict=True)
        )

    def has_matmuls(self, since: int, until: int) -> bool:
        """Whether a matmul began between these two times of the template's step."""
        return any(since <= matmul.span.start < until for matmul in self._matmuls)

    def reduce(self, trace: Trace, light: Intervals, cut: Cut | None) -> Step | None:
        """Reduce a step that has no operators in the `light` intervals. Returns None if it did other work in them.

        With a `cut`, only the template's part before the cut is used. The template and the trace stay as they are.
        """
        events = _events_in(trace, self._threads, light)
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
            # The rest of the step has autograd nodes of its own, which must find the operators that made them.
            sweep.nodes.creators[self._main] = self._creators.shifted(cut.node_shift, below=cut.node)
            sweep.nodes.forward_threads |= self._forward_threads
        sweep.walk_threads()
        _, light_until = light[-1]
        if any(_may_have_backward(matmul) and matmul.span.start < light_until for matmul in sweep.operators.matmuls):
            return None  # it is not the template's, and so neither is its backward
        (collected,) = sweep.steps
        copies = _TemplateCopies(self._matmuls, 0 if cut is None else cut.node_shift)
        for launch, (frame, place) in zip(events.launches, self._origins, strict=False):
            sweep.launches.attribute(launch, copies.frame(frame), place, collected)
        for matmul in matmuls:
            work = copies.works[id(matmul.work)]
            if not work.flops:
                work.counted_ns = 0
            collected.work_at(matmul.place, matmul.span.name).add(work)
        for allocation in allocations:
            collected.add_allocation(allocation)
        sweep.finish()
        (step,) = steps_of(sweep)
        if cut is None and self._ddp_passes:
            *earlier, last = self._ddp_passes
            step.ddp_passes = [*earlier, structs.replace(last, updated=step.updates > 0)]
        return step


class _TemplateCopies:
    """One step's own copies of a template's frames and matmuls, which take that step's times and sequence numbers."""

    def __init__(self, matmuls: list[Matmul], node_shift: int) -> None:
        self._node_shift = node_shift
        self._frames: dict[Frame, Frame] = {}
        # Each matmul's FLOPs without its time, by the id of the template's `Work`, which nested matmuls share.
        self.works = {id(each.work): structs.replace(each.work, time_ns=0, counted_ns=0, kernels=0) for each in matmuls}

    def frame(self, original: Frame) -> Frame:
        """A frame that differs in nothing from step to step is shared, as most are."""
        matmul, node = original.matmul, original.node if self._node_shift else None
        if matmul is None and node is None:
            return original
        if original not in self._frames:
            self._frames[original] = copy = Frame(original.span, original.place, original.step, original)
            if matmul is not None:
                span = matmul.span
                if self._node_shift and span.number >= 0:
                    span = structs.replace(span, number=span.number + self._node_shift)
                copy.matmul = Matmul(span, matmul.place, self.works[id(matmul.work)])
            if node is not None:
                copy.node = dataclasses.replace(node, number=node.number + self._node_shift)
        return self._frames[original]


def template_of(sweep: Sweep, step: Step, calls: Intervals) -> StepTemplate | None:
    """Make a template of a step.

    Returns None if a later step could not borrow all figures, or is unlikely to repeat it.
    """
    (collected,) = sweep.steps
    if not _is_all_counted(sweep, step, calls) or step.ranks_per_batch != 1:
        return None
    if not sweep.host_time and not _kernels_tell_all(sweep, step, collected):
        return None
    template = StepTemplate(sweep, step, calls)
    return None if template.reads_values() else template


def _is_all_counted(sweep: Sweep, step: Step, calls: Intervals) -> bool:
    """Whether the FLOPs of the passes are all known, and those with a backward all lie inside the calls."""
    (collected,) = sweep.steps
    if step.uncounted_ns or sweep.operators.opaques or step.compiled or collected.mapped_graphs:
        return False
    if any(matmul.work.unknown for matmul in sweep.operators.matmuls):
        return False
    outside = (matmul for matmul in sweep.operators.matmuls if not contains(calls, matmul.span.start))
    return not any(_may_have_backward(matmul) or _holds_a_call(matmul, calls) for matmul in outside)


def _holds_a_call(matmul: Matmul, calls: Intervals) -> bool:
    """A function with a registered formula may call the model. A light step would hide its launches from it."""
    return any(matmul.span.start <= start < matmul.span.end for start, _ in calls)


def _may_have_backward(matmul: Matmul) -> bool:
    """A matmul has no sequence number, and so no backward, if it ran with gradients off, as a teacher's do."""
    return matmul.span.number >= 0


def _kernels_tell_all(sweep: Sweep, step: Step, collected: StepAccumulator) -> bool:
    """Whether the step's figures would be the same without its operators.

    They would not if records are lost, if other threads use the GPU, or if it takes operators to explain a collective
    or much of the idle time.
    """
    if not step.timed or step.lost_kernels or step.losses or step.gpus or "unattributed" in step.layers:
        return False
    if any(span.kind is Kind.COMMUNICATION for span in collected.marks) or collected.collective_kernels:
        return False
    if any(place.mark == "background" for _, place in sweep.launches.origins.values()):
        return False
    if any(matmul.work.flops and not matmul.work.kernels for matmul in sweep.operators.matmuls):  # on the host
        return False
    pauses = (stall for stall in step.stalls if stall.site.cause == "other" and stall.site.phase in PASSES)
    in_operators_ns = sum(pause.idle_ns for pause in pauses if pause.site.operator or not pause.site.is_host_work)
    return in_operators_ns <= _NOTABLE_SHARE * (step.elapsed_ns or 0)


def _events_in(trace: Trace, threads: set[Hashable], calls: Intervals) -> _EventsInCalls:
    """Take the launches and allocations inside `calls` out of these threads' spans."""
    work = by_correlation(trace.activities)
    events = _EventsInCalls([], [], [], dict(trace.threads))
    launch, allocation = Kind.LAUNCH, Kind.ALLOCATION
    for thread in threads & trace.threads.keys():
        rest = events.rest[thread] = []
        for span in trace.threads[thread]:
            kind = span.kind
            if (kind is not launch and kind is not allocation) or not contains(calls, span.start):
                rest.append(span)
            elif kind is allocation:
                events.allocations.append(span)
            elif queues_work(span, work) or is_sync(span.name):
                events.launches.append(span)
            else:  # such as cudaMalloc, which comes and goes
                rest.append(span)
    events.launches.sort(key=_start)
    events.allocations.sort(key=_start)
    events.names.extend([(span.name, *map(_name, work.get(span.number, ()))) for span in events.launches])
    return events


def _placed(events: Sequence[Span], expected: Sequence[PlacedAllocation]) -> list[PlacedAllocation] | None:
    """Give each allocation the place of the expected one. Returns None unless they allocate just what was expected.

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
