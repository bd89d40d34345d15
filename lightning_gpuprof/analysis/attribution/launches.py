"""From a kernel to its launch: each kernel and copy belongs to the place from which the host launched it.

CUPTI gives a call of the runtime, such as ``cudaLaunchKernel``, and the device work that it queues one correlation id.
The sweep meets the call on its thread, and `Launches.attribute` looks the work up by that id.
"""

from collections.abc import Container, Sequence
from functools import cached_property

from lightning_gpuprof.analysis.attribution.kernel_names import is_collective, is_tf32
from lightning_gpuprof.analysis.attribution.layout import Layout
from lightning_gpuprof.analysis.attribution.places import Place, Places
from lightning_gpuprof.analysis.attribution.sweep_state import Frame, QueuedWork, StepAccumulator
from lightning_gpuprof.analysis.attribution.syncs import Sync, is_sync
from lightning_gpuprof.schema.records import Work
from lightning_gpuprof.schema.trace import Activity, Kind, Span

COLLECTIVES = "(collectives)"
_GRAPH = "(CUDA graph)"


class Launches:
    """Matches the runtime's calls with the device's activities by correlation id, and adds up the kernels' times.

    Attributes:
        origins: In a trace of our own, the frame and the place of each launch and synchronisation, by the id of its
            span. `repeats` lends them to later steps.
    """

    def __init__(self, activities: list[Activity], layout: Layout, places: Places) -> None:
        self.origins: dict[int, tuple[Frame, Place]] = {}
        self._layout, self._places = layout, places
        self._waiting = by_correlation(activities)  # those whose launch the sweep has not met yet
        self._with_kernels = {activity.correlation for activity in activities if activity.copy is None}
        self._collectives: set[str] = set()  # the names of kernels that a collective itself launched
        self._last_copy: tuple[Frame, QueuedWork] | None = None

    def waiting_for(self, launch: Span) -> Sequence[Activity]:
        """The activities that this call queued, unless they have been attributed already."""
        return self._waiting.get(launch.number, ())

    def discard(self, launch: Span) -> None:
        """Forget the work of a launch that is outside every step, or that is attributed in parts."""
        self._waiting.pop(launch.number, None)

    def attribute(self, launch: Span, frame: Frame, place: Place, step: StepAccumulator) -> None:
        """Give the work of one call of the runtime to `place` in `step`. `frame` is the innermost span around it."""
        has_queued_work, waits = queues_work(launch, self._waiting), is_sync(launch.name)
        if self._layout.marked and (has_queued_work or waits):
            self.origins[id(launch)] = frame, place
        if has_queued_work:
            self._attribute_launch(launch, frame, place, step)
        if waits and place.mark not in ("overhead", "background"):
            self._add_sync(launch, frame, place, step)

    def _add_sync(self, call: Span, frame: Frame, place: Place, step: StepAccumulator) -> None:
        """Note a wait for the device. A copy from or to pageable memory waits too, so it counts as a part of it."""
        sync = Sync(call.start, call.end, place, frame.operator if frame.in_aten else "")
        if self._last_copy is not None:
            copying_frame, copy = self._last_copy
            if copy.launch is call or (copying_frame is frame and frame.in_aten):
                sync.start, sync.copied_ns = copy.launch.start, copy.activity.end - copy.activity.start
                sync.copy = copy.activity.copy
        self._last_copy = None
        step.syncs.append(sync)

    def _attribute_launch(self, launch: Span, frame: Frame, place: Place, step: StepAccumulator) -> None:
        step.has_launches = True
        if launch.number not in self._with_kernels and place.mark != "overhead":
            self._note_missing_kernel(launch, frame, place, step)
        if frame.matmul is not None:
            frame.matmul.launched = True
        self.attribute_activities(self._waiting.pop(launch.number, ()), launch, frame, place, step)

    def _note_missing_kernel(self, launch: Span, frame: Frame, place: Place, step: StepAccumulator) -> None:
        """Count a launch whose kernel CUPTI has lost. One that a CUDA graph captures does not run, so it loses none."""
        is_replay = "GraphLaunch" in launch.name
        if not (is_replay or "LaunchKernel" in launch.name):
            return
        if any(start <= launch.start <= end for start, end in self._captures):
            return
        if not is_replay:
            step.lost_kernels += 1
            return
        step.lost_a_replay = True
        if frame.compiled is None:  # no mark tells its FLOPs, and they are not 0
            step.add_uncounted(place, frame.operator, 0, _GRAPH)

    @cached_property
    def _captures(self) -> list[tuple[int, int]]:
        """The times in which CUDA graphs were captured. They hold for all threads, as autograd's launches too."""
        captures = []
        for spans in self._layout.threads.values():
            begun = None
            for span in spans:
                if span.kind is Kind.OVERHEAD and span.name == "compile":
                    captures.append((span.start, span.end))
                elif span.kind is Kind.LAUNCH and "StreamBeginCapture" in span.name:
                    begun = span.start
                elif span.kind is Kind.LAUNCH and "StreamEndCapture" in span.name and begun is not None:
                    captures.append((begun, span.end))
        return captures

    def attribute_activities(
        self, activities: Sequence[Activity], launch: Span, frame: Frame, place: Place, step: StepAccumulator
    ) -> None:
        """Add one launch's kernels and copies to the step. Copies count only for its timeline, not for a layer."""
        node = None if frame.node is None else frame.node.number
        for activity in activities:
            queued = QueuedWork(activity, launch, place, frame.operator, frame.matmul, node)
            step.activities.append(activity)
            step.queued.append(queued)
            if activity.copy is not None:
                self._last_copy = frame, queued
                continue
            step.has_kernels = True
            if frame.span.kind is Kind.COMMUNICATION:  # a collective's packing would be inside an operator
                self._collectives.add(activity.name)
            if self._is_collective(activity):
                self._add_collective(activity, place, step)
            else:
                _list_kernel(activity, place.phase, step)
                self._add_kernel_time(activity, launch, frame, place, step)

    def _add_kernel_time(
        self, kernel: Activity, launch: Span, frame: Frame, place: Place, step: StepAccumulator
    ) -> None:
        """Add the kernel's duration to its place. If it may hold uncounted FLOPs, mark the place's as incomplete."""
        duration = kernel.end - kernel.start
        frame.add_time(place, step, duration, kernels=1, bound=kernel.bound)
        if frame.matmul is not None:
            frame.matmul.tf32 |= is_tf32(kernel.name)
        elif not self._layout.has_operators:
            step.work_at(place, frame.operator).unknown += 1
        elif frame.is_known_work():
            return
        elif frame.opaque is not None:
            frame.opaque.own_ns += duration
        else:
            listed_as = _GRAPH if "Graph" in launch.name else frame.operator
            step.add_uncounted(place, frame.operator, duration, listed_as)

    def _is_collective(self, kernel: Activity) -> bool:
        return kernel.name in self._collectives or is_collective(kernel.name)

    def _add_collective(self, kernel: Activity, place: Place, step: StepAccumulator) -> None:
        """A collective's kernel counts as communication, whichever layer or phase launched it."""
        step.collective_kernels.add(kernel.name)
        _list_kernel(kernel, "communication", step)
        work = step.work_at(self._places["communication", None, place.ranges], COLLECTIVES)
        work.time_ns += kernel.end - kernel.start
        work.kernels += 1

    def attribute_unlaunched(self, steps: list[StepAccumulator]) -> None:
        """Add the work whose launch is not in the trace. It is "unattributed", in the step in which it ran.

        As the host runs ahead, a trace often begins with the work of earlier steps. The first step's time begins when
        that work ends.
        """
        nowhere = self._places["unattributed", None, ()]
        unlaunched = [activity for activities in self._waiting.values() for activity in activities]
        earlier, later = _split_off_earlier(unlaunched, steps)
        steps[0].earlier = earlier
        for activity in earlier:
            if activity.copy is None:
                _add_unattributed(activity, nowhere, steps[0])
        for activity in later:
            step = steps[self._layout.step_at(activity.start)]
            step.activities.append(activity)
            if activity.copy is not None:
                continue
            if self._is_collective(activity):
                self._add_collective(activity, nowhere, step)
            else:
                _add_unattributed(activity, nowhere, step)


def by_correlation(activities: list[Activity]) -> dict[int, list[Activity]]:
    """The activities by their correlation id. The launch of a CUDA graph has many."""
    grouped: dict[int, list[Activity]] = {}
    for activity in activities:
        grouped.setdefault(activity.correlation, []).append(activity)
    return grouped


def queues_work(call: Span, correlations: Container[int]) -> bool:
    """Whether a call of the runtime queued device work. Its name tells so even if CUPTI has lost the kernel."""
    return call.number in correlations or "Launch" in call.name


def _split_off_earlier(
    unlaunched: list[Activity], steps: list[StepAccumulator]
) -> tuple[list[Activity], list[Activity]]:
    """Split work without a launch into what was queued before the first step, and what has lost its launch record.

    Earlier work starts before any of the first step's. On another stream it may start among it, but then it has a lower
    correlation id.
    """
    own = next((step.activities for step in steps if step.activities), None)
    if not unlaunched or own is None:
        return [], unlaunched
    first_start, last_end = min(work.start for work in own), max(work.end for work in own)
    first_id = min(work.correlation for work in own)
    earlier: list[Activity] = []
    later: list[Activity] = []
    for work in unlaunched:
        is_earlier = work.start < first_start or (0 < work.correlation < first_id and work.start < last_end)
        (earlier if is_earlier else later).append(work)
    return earlier, later


def _add_unattributed(kernel: Activity, nowhere: Place, step: StepAccumulator) -> None:
    _list_kernel(kernel, nowhere.phase, step)
    step.work_at(nowhere, "(no launch record)").add(Work(time_ns=kernel.end - kernel.start, kernels=1, unknown=1))


def _list_kernel(kernel: Activity, phase: str, step: StepAccumulator) -> None:
    """Add a kernel to the step's table of kernels by name."""
    kernels = step.kernels.setdefault(phase, {})
    work = kernels.get(kernel.name)
    if work is None:
        work = kernels[kernel.name] = Work()
    work.time_ns += kernel.end - kernel.start
    work.kernels += 1
