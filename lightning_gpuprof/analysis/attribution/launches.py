"""The device's work: each kernel and copy belongs to the place from which the host launched it."""

from collections.abc import Sequence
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
    """Matches launches with device activities by their correlation ids, and books the kernels.

    Attributes:
        origins: In a trace of our own, where each launch and each synchronisation was made, by the id of its span.
    """

    def __init__(self, activities: list[Activity], layout: Layout, places: Places) -> None:
        self.origins: dict[int, tuple[Frame, Place]] = {}
        self._layout, self._places = layout, places
        self._waiting: dict[int, list[Activity]] = {}  # for their launch
        for activity in activities:
            self._waiting.setdefault(activity.correlation, []).append(activity)
        self._with_kernels = {activity.correlation for activity in activities if activity.copy is None}
        self._collectives: set[str] = set()  # the names of kernels that a collective itself launched
        self._last_copy: tuple[Frame, QueuedWork] | None = None

    def waiting_for(self, launch: Span) -> Sequence[Activity]:
        return self._waiting.get(launch.number, ())

    def discard(self, launch: Span) -> None:
        """Forget the work of a launch that is outside every step, or is booked in parts."""
        self._waiting.pop(launch.number, None)

    def book(self, launch: Span, frame: Frame, place: Place, step: StepAccumulator) -> None:
        """`frame` is the innermost span around the launch."""
        queues_work, waits = launch.number in self._waiting or "Launch" in launch.name, is_sync(launch.name)
        if self._layout.marked and (queues_work or waits):
            self.origins[id(launch)] = frame, place
        if queues_work:
            self._book_launch(launch, frame, place, step)
        if waits and place.mark not in ("overhead", "background"):
            self._book_sync(launch, frame, place, step)

    def _book_sync(self, call: Span, frame: Frame, place: Place, step: StepAccumulator) -> None:
        """A copy from or to pageable memory does the waiting itself, so it is a part of the synchronisation."""
        sync = Sync(call.start, call.end, place, frame.operator if frame.in_aten else "")
        if self._last_copy is not None:
            copying_frame, copy = self._last_copy
            if copy.launch is call or (copying_frame is frame and frame.in_aten):
                sync.start, sync.copied_ns = copy.launch.start, copy.activity.end - copy.activity.start
                sync.copy = copy.activity.copy
        self._last_copy = None
        step.syncs.append(sync)

    def _book_launch(self, launch: Span, frame: Frame, place: Place, step: StepAccumulator) -> None:
        step.launched = True
        if launch.number not in self._with_kernels and place.mark != "overhead":
            self._note_loss(launch, frame, place, step)
        if frame.matmul is not None:
            frame.matmul.launched = True
        self.book_activities(self._waiting.pop(launch.number, ()), launch, frame, place, step)

    def _note_loss(self, launch: Span, frame: Frame, place: Place, step: StepAccumulator) -> None:
        """For a call that has no kernel. One that a CUDA graph captures does not run, and so has none to lose."""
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
        """When graphs were captured, by our marks or the runtime's calls. Autograd's thread launches into them too."""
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

    def book_activities(
        self, activities: Sequence[Activity], launch: Span, frame: Frame, place: Place, step: StepAccumulator
    ) -> None:
        node = None if frame.node is None else frame.node.number
        for activity in activities:
            queued = QueuedWork(activity, launch, place, frame.operator, frame.matmul, node)
            step.activities.append(activity)
            step.queued.append(queued)
            if activity.copy is not None:
                self._last_copy = frame, queued
                continue
            step.has_kernels = True
            if frame.span.kind is Kind.COMMUNICATION:  # what it packs and unpacks goes through torch's operators
                self._collectives.add(activity.name)
            if self._is_collective(activity):
                self._book_collective(activity, place, step)
            else:
                _list_kernel(activity, place.phase, step)
                self._charge(activity, launch, frame, place, step)

    def _charge(self, kernel: Activity, launch: Span, frame: Frame, place: Place, step: StepAccumulator) -> None:
        duration = kernel.end - kernel.start
        frame.charge(place, step, duration, kernels=1, bound=kernel.bound)
        if frame.matmul is not None:
            frame.matmul.tf32 |= is_tf32(kernel.name)
        elif not self._layout.has_operators:
            step.cell(place, frame.operator).unknown += 1
        elif frame.is_known_work():
            return
        elif frame.opaque is not None:
            frame.opaque.own_ns += duration
        else:
            listed_as = _GRAPH if "Graph" in launch.name else frame.operator
            step.add_uncounted(place, frame.operator, duration, listed_as)

    def _is_collective(self, kernel: Activity) -> bool:
        return kernel.name in self._collectives or is_collective(kernel.name)

    def _book_collective(self, kernel: Activity, place: Place, step: StepAccumulator) -> None:
        step.collective_kernels.add(kernel.name)
        _list_kernel(kernel, "communication", step)
        work = step.cell(self._places["communication", None, place.ranges], COLLECTIVES)
        work.time_ns += kernel.end - kernel.start
        work.kernels += 1

    def book_unlaunched(self, steps: list[StepAccumulator]) -> None:
        """Work whose launch the trace lacks goes to no layer, and to the step in which it ran unless it is older."""
        nowhere = self._places["unattributed", None, ()]
        unlaunched = [activity for activities in self._waiting.values() for activity in activities]
        earlier, later = _split_off_earlier(unlaunched, steps)
        steps[0].earlier = earlier
        for activity in earlier:
            if activity.copy is None:
                _book_unattributed(activity, nowhere, steps[0])
        for activity in later:
            step = steps[self._layout.step_at(activity.start)]
            step.activities.append(activity)
            if activity.copy is not None:
                continue
            if self._is_collective(activity):
                self._book_collective(activity, nowhere, step)
            else:
                _book_unattributed(activity, nowhere, step)


def _split_off_earlier(
    unlaunched: list[Activity], steps: list[StepAccumulator]
) -> tuple[list[Activity], list[Activity]]:
    """What was queued before the first step, and the rest, whose launch records were lost.

    Earlier work starts before any of the first step's. On another stream it may start among it, with a lower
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


def _book_unattributed(kernel: Activity, nowhere: Place, step: StepAccumulator) -> None:
    _list_kernel(kernel, nowhere.phase, step)
    step.cell(nowhere, "(no launch record)").add(Work(time_ns=kernel.end - kernel.start, kernels=1, unknown=1))


def _list_kernel(kernel: Activity, phase: str, step: StepAccumulator) -> None:
    kernels = step.kernels.setdefault(phase, {})
    work = kernels.get(kernel.name)
    if work is None:
        work = kernels[kernel.name] = Work()
    work.time_ns += kernel.end - kernel.start
    work.kernels += 1
