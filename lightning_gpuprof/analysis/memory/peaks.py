"""From a step's allocations to the peak of each phase, and to what is alive at the step's own peak."""

import heapq
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from msgspec import structs

from lightning_gpuprof.analysis.attribution.layout import Layout
from lightning_gpuprof.analysis.attribution.places import OUTSIDE, Place
from lightning_gpuprof.analysis.attribution.sweep_state import PlacedAllocation, StepAccumulator
from lightning_gpuprof.analysis.memory.lifetimes import AllocationHistory, BlockKinds, BlockLifetime, LiveBytes
from lightning_gpuprof.analysis.memory.savings import savings
from lightning_gpuprof.schema.compiled import common_ancestor, read_launch
from lightning_gpuprof.schema.memory import KINDS, LiveTensor, Moment, Peak
from lightning_gpuprof.schema.trace import Kind, Span, Trace

_LOSS_OPERATOR = re.compile("_loss|log_softmax|cross_entropy")
_LARGEST_TENSORS = 10
_POINTS = 80  # of a timeline, roughly
_FEWEST_POINTS = 8  # for one phase
_MARKS = (Kind.PHASE, Kind.GRAPH, Kind.GRAPH_LAUNCH)
_SECTION_OF = {"forward": "forward", "backward": "backward", "recompute": "backward", "optimizer": "optimizer"}


class StepMemory(NamedTuple):
    """One step's figures. `Step` explains them under the same names."""

    peak_bytes: dict[str, int]
    peak: Peak | None = None
    reserved_bytes: int | None = None
    saved_bytes: dict[str, int] | None = None


def step_memories(trace: Trace, layout: Layout, steps: Sequence[StepAccumulator]) -> Iterator[StepMemory]:
    """The memory figures of each step. Only a peak higher than all before it is explained, as reports show no other."""
    if trace.allocated_at_start is None:
        yield from (StepMemory({}) for _ in steps)
        return
    level, highest = trace.allocated_at_start, trace.explained_bytes
    for step, marks in zip(steps, _marks_by_step(trace, layout, steps), strict=True):
        history = AllocationHistory(_events(step, marks), level)
        level, peak, saved = history.levels[-1], None, None
        if history.events and max(history.levels) > highest:
            highest = max(history.levels)
            peak = _explained(history, trace, marks)
            if _only_allocations_show_saved(trace, step):
                saved = _saved_by_lifetime(history, _AllocatingLayers(marks))
        yield StepMemory(_phase_peaks(history), peak, trace.reserved_bytes, saved)


def raised(peak: Peak, extra_bytes: int) -> Peak:
    """The peak of a step that does the same work with a little more memory in use, such as the losses so far."""

    def higher(moment: Moment) -> Moment:
        return structs.replace(moment, bytes=moment.bytes | {"other": (moment.bytes["other"] or 0) + extra_bytes})

    return structs.replace(peak, moment=higher(peak.moment), timeline=list(map(higher, peak.timeline)))


def _marks_by_step(trace: Trace, layout: Layout, steps: Sequence[StepAccumulator]) -> list[list[Span]]:
    """Each step's spans that matter for memory.

    Those are its phases, its compiled graphs, the launches of collectives, and the ranges that say when known tensors
    were seen.
    """
    seen_at = {known.when for known in trace.known_tensors}
    marks: list[list[Span]] = [[] for _ in steps]
    for ranges in layout.ranges.values():
        for span in ranges:
            if span.kind in _MARKS or (span.kind is Kind.NOTE and span.name in seen_at):
                marks[layout.step_at(span.start)].append(span)
    for step, its_marks in zip(steps, marks, strict=True):
        if step.collective_kernels:
            collectives = (queued for queued in step.queued if queued.activity.name in step.collective_kernels)
            its_marks.extend({queued.launch.number: queued.launch for queued in collectives}.values())
    return marks


def _events(step: StepAccumulator, marks: list[Span]) -> list[PlacedAllocation]:
    """The step's allocations, with an empty one at each end of a phase, so that a phase with none has a peak too."""
    starts, ends = [], []
    for span in marks:
        if span.kind in (Kind.PHASE, Kind.LAUNCH):
            place = Place(span.name if span.kind is Kind.PHASE else "communication", None, ())
            starts.append(PlacedAllocation(span.start, 0, place))
            ends.append(PlacedAllocation(span.end, 0, place))
    return sorted([*starts, *step.allocations, *ends], key=attrgetter("time"))


def _phase_peaks(history: AllocationHistory) -> dict[str, int]:
    peaks: dict[str, int] = {}
    start = 0
    for phase, events in groupby(map(attrgetter("place.phase"), history.events)):
        end = start + len(list(events))
        peaks[phase], start = max(peaks.get(phase, 0), *history.levels[start : end + 1]), end
    return peaks


class _AllocatingLayers:
    """Tells the layer of an allocation, also in a compiled graph, which allocates just before each launch."""

    def __init__(self, marks: Sequence[Span]) -> None:
        self._graphs = [span for span in marks if span.kind is Kind.GRAPH]
        self._launches = sorted((span for span in marks if span.kind is Kind.GRAPH_LAUNCH), key=lambda span: span.end)
        self._ends = [span.end for span in self._launches]

    def of(self, event: PlacedAllocation) -> str | None:
        """In a graph, the layer of the launch that it is in or that comes next; elsewhere, the running layer."""
        following = bisect_left(self._ends, event.time)
        if following < len(self._launches):
            span = self._launches[following]
            in_one_graph = any(graph.start <= event.time and span.end <= graph.end for graph in self._graphs)
            if in_one_graph and (launch := read_launch(span.name)) and launch.layers:
                return common_ancestor(launch.layers)
        return event.place.layer


def _explained(history: AllocationHistory, trace: Trace, marks: list[Span]) -> Peak:
    """Describe the peak: what is alive at it, the largest tensors, the step's timeline, and the ways to lower it."""
    levels, kinds, layers = history.levels, BlockKinds(history, trace.known_tensors, marks), _AllocatingLayers(marks)
    has_pools = any(known.kind == "graphs" for known in trace.known_tensors)
    listed = [kind for kind in KINDS if kind != "graphs" or has_pools]
    sizes = {kind: kinds.sizes(kind) for kind in listed if kind in kinds.known}

    def described(moment: int) -> Moment:
        by_kind: dict[str, int | None] = dict.fromkeys(listed)
        rest = levels[moment]
        for kind, size in sizes.items():  # a tensor can lie in memory that torch's allocator does not own
            by_kind[kind] = part = min(size[moment], rest)
            rest -= part
        event = history.event_at(moment)
        in_loss = event.place.is_pass and _LOSS_OPERATOR.search(event.operator or "") is not None
        return Moment(event.place.phase, layers.of(event), by_kind | {"other": rest}, in_loss)

    top = levels.index(max(levels))
    alive = (block for block in kinds.blocks if block.born <= top < block.died and block.kind != "graphs")
    largest = heapq.nlargest(_LARGEST_TENSORS, alive, key=attrgetter("size"))
    return Peak(
        moment=described(top),
        largest=[_live_tensor(block, kinds, layers, top) for block in largest],
        timeline=[described(max(part, key=levels.__getitem__)) for part in _timeline_parts(history)],
        savings=savings(history, kinds),
        capacity_bytes=trace.capacity_bytes,
    )


def _live_tensor(block: BlockLifetime, kinds: BlockKinds, layers: _AllocatingLayers, moment: int) -> LiveTensor:
    claim, origin = kinds.claims.get(block), block.origin
    kind = block.kind if claim is not None and moment < claim.live.end else "other"
    layer = claim.tensor.layer if claim is not None and claim.tensor is not None else None
    if origin is None:
        return LiveTensor(block.size, kind, layer, operator=None)
    if layer is None or block.kind == "saved":
        layer = layers.of(origin)
    return LiveTensor(block.size, kind, layer, origin.operator)


def _timeline_parts(history: AllocationHistory) -> Iterator[range]:
    """The moments that each point of the timeline stands for. A short phase gets more than its share."""
    sections = list(_sections(history))
    if len(sections) * _FEWEST_POINTS > _POINTS:
        sections = [range(history.never)]
    for section in sections:
        count = max(_FEWEST_POINTS, round(_POINTS * len(section) / history.never))
        for point in range(count):
            start, end = (len(section) * edge // count for edge in (point, point + 1))
            yield section[start : max(end, start + 1)]


def _sections(history: AllocationHistory) -> Iterator[range]:
    """Split the step's moments into forward, backward and the update, each with whatever follows it."""
    names, name = [], None
    for event in history.events[:1] + history.events:  # one for each moment
        name = _SECTION_OF.get(event.place.phase, name)
        names.append(name)
    start = 0
    for _, run in groupby(names):
        end = start + len(list(run))
        yield range(start, end)
        start = end


def _only_allocations_show_saved(trace: Trace, step: StepAccumulator) -> bool:
    """Whether the model was in sight but its autograd graph was not, so that lifetimes must tell the saved bytes.

    They cannot in a step that replays a CUDA graph, as that allocates nothing.
    """
    kinds = {known.kind for known in trace.known_tensors}
    if "parameters" not in kinds or "saved" in kinds:
        return False
    return not step.lost_a_replay and not any("GraphLaunch" in queued.launch.name for queued in step.queued)


def _saved_by_lifetime(history: AllocationHistory, layers: _AllocatingLayers) -> dict[str, int] | None:
    """Estimate each layer's saved bytes as what its operators allocate in forward and backward frees.

    They are taken at the moment when they are most. FSDP's gathered weights can live as long, but no operator allocates
    them. Returns None if there is no such block, as the graph may still hold older ones.
    """
    saved = [
        (LiveBytes(block.born, block.died, block.size), block.origin)
        for block in history.blocks
        if block.origin is not None and block.origin.operator is not None
        if block.is_from("forward") and history.dies_in(block, "backward", "recompute")
    ]
    totals = history.summed(live for live, _ in saved)
    fullest = totals.index(max(totals))
    sizes: Counter[str] = Counter()
    for live, origin in saved:
        if live.start <= fullest < live.end:
            layer = layers.of(origin)
            sizes[OUTSIDE if layer is None else layer] += live.size
    return dict(sizes) or None
