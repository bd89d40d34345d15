"""From a trace to reduced steps."""

from lightning_gpuprof.analysis.attribution import intervals
from lightning_gpuprof.analysis.attribution.structure import Layout, lay_out
from lightning_gpuprof.analysis.attribution.sweep import Attribution, is_collective
from lightning_gpuprof.schema.records import Copies, Note, Step, Work, add_work
from lightning_gpuprof.schema.trace import Activity, Kind, Span, Trace

_KERNEL_NAME_LENGTH = 200


def reduce_trace(trace: Trace, *, host_time: bool) -> tuple[list[Step], list[Note]]:
    """Reduce each step of a trace, timed by its kernels or, with `host_time`, by its operators on the host."""
    layout = lay_out(trace)
    if not layout.steps:
        return [], layout.notes
    steps = [Step(span.number, timed=host_time, wall_ns=span.end - span.start or None) for span in layout.steps]
    found = Attribution(trace, layout, steps, host_time)
    if not any(step.timed for step in steps):  # with no launch record at all, unattributed time is all there is
        for step in steps:
            step.timed = bool(step.kernels) and not any(found.launched)
    if host_time:
        _add_host_communication(found, layout, steps)
    else:
        for step, activities in zip(steps, found.activities, strict=True):
            _add_device_timeline(step, activities)
        _add_elapsed(steps, layout.steps, found.activities)
    for place in found.places.values():
        for (index, operator), work in place.cells.items():
            step = steps[index]
            add_work(step.layers, place.phase, place.row, work)
            add_work(step.operators, place.phase, operator, work)
            for name in place.ranges:
                add_work(step.ranges, place.phase, name, work)
    _add_walls(trace.threads.get(layout.main, []), layout, steps)
    if trace.allocated_at_start is not None:
        allocated = trace.allocated_at_start
        for _, size, index, phase in sorted(found.allocations):
            peaks = steps[index].peak_bytes
            peaks[phase] = max(peaks.get(phase, 0), allocated, allocated + size)
            allocated += size
    if not trace.marked:  # torch.profiler opens one more step as it stops
        steps = [step for step, launched in zip(steps, found.launched, strict=True) if step.layers or launched] or steps
    return steps, layout.notes


def _add_device_timeline(step: Step, activities: list[Activity]) -> None:
    kernels = [activity for activity in activities if activity.copy is None]
    step.busy_ns = intervals.length(intervals.union(activities))
    compute = intervals.union(kernel for kernel in kernels if not is_collective(kernel.name))
    collectives = intervals.union(kernel for kernel in kernels if is_collective(kernel.name))
    step.exposed_communication_ns = intervals.length(collectives) - intervals.overlap(collectives, compute)
    for direction in sorted({activity.copy for activity in activities if activity.copy}):
        copies = [activity for activity in activities if activity.copy == direction]
        step.copies[direction] = Copies(
            count=len(copies),
            time_ns=sum(copy.end - copy.start for copy in copies),
            bytes=sum(copy.bytes for copy in copies),
            pageable=sum(copy.pageable for copy in copies),
            overlapped_ns=intervals.overlap(intervals.union(copies), compute),
        )
    named, step.kernels = step.kernels, {}
    for phase, works in named.items():
        for name, work in works.items():
            add_work(step.kernels, phase, name[:_KERNEL_NAME_LENGTH], work)


def _add_elapsed(steps: list[Step], spans: list[Span], activities: list[list[Activity]]) -> None:
    """The host runs ahead of the device, so a step lasts from the end of the last one's work to the end of its own."""
    done = spans[0].start
    for step, span, own in zip(steps, spans, activities, strict=True):
        start, done = max(span.start, done), max([done, span.end, *(activity.end for activity in own)])
        if step.wall_ns and own:
            step.elapsed_ns = done - start or None


def _add_host_communication(found: Attribution, layout: Layout, steps: list[Step]) -> None:
    """A collective shows as a call, a worker thread's range and a wait, so its time is their union."""
    collectives: list[list[Span]] = [[] for _ in steps]
    computing: list[list[Span]] = [[] for _ in steps]
    for spans, by_step in ((found.collectives, collectives), (found.computing, computing)):
        for span in spans if found.collectives else ():
            by_step[layout.step_at(span.start)].append(span)
    for index, step in enumerate(steps):
        busy = intervals.union(collectives[index])
        waits = intervals.union(span for span in collectives[index] if "wait" in span.name)
        compute = intervals.union(computing[index])
        hidden = intervals.overlap(busy, compute) - intervals.overlap(waits, compute)
        step.exposed_communication_ns = intervals.length(busy) - hidden
        if busy:
            found.places["communication", None, ()].cell(index, "(collectives)").add(
                Work(time_ns=intervals.length(busy))
            )


def _add_walls(spans: list[Span], layout: Layout, steps: list[Step]) -> None:
    """Host time in each phase of the main thread, without nested phases and without our own work."""
    stack: list[Span] = []
    for span in spans:
        if span.kind is not Kind.PHASE and span.kind is not Kind.OVERHEAD:
            continue
        while stack and stack[-1].end < span.end:
            stack.pop()
        walls = steps[layout.step_at(span.start)].phase_wall_ns
        for owner, sign in ((span, 1), *((outer, -1) for outer in stack[-1:])):
            name = "overhead" if owner.kind is Kind.OVERHEAD else owner.name
            walls[name] = walls.get(name, 0) + sign * (span.end - span.start)
        stack.append(span)
