"""One rank's records, added up as they stream past. All of `totals` and `findings` read the `RankRun` that results."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple, TypeVar

from msgspec import Struct, structs

from lightning_gpuprof.analysis.attribution.places import OUTSIDE
from lightning_gpuprof.garbage_collector import garbage_collection_paused
from lightning_gpuprof.schema.collectives import DdpPass
from lightning_gpuprof.schema.diagnosis import NOT_THE_PROGRAMS, PROFILER, Idle, StepTimeline
from lightning_gpuprof.schema.records import (
    BetweenSteps,
    Cycle,
    Header,
    Layer,
    Load,
    MemorySample,
    Model,
    Note,
    Period,
    Progress,
    Record,
    Step,
    Work,
    total,
)
from lightning_gpuprof.schema.summary import LAYER_SIZES
from lightning_gpuprof.schema.timers import Measures, measures_of

NOT_COMPUTE = ("data", "communication")  # the phases in which a rank waits for something else

_V = TypeVar("_V")
_TIMELINES_KEPT = 32
_USUAL_CYCLE_SHARE = 0.5  # a cycle length is usual if it occurs this often, relative to the most common one


class OwnTime(Struct, array_like=True, gc=False):
    """What a rank spends in a recorded step, without its waits for other ranks and without the profiler's work.

    `data_s`, `compute_s` and `host_s` add up to that part of the step. Ranks are compared by it to find a straggler.
    """

    data_s: float
    compute_s: float  # in kernels and copies, or on a CPU in operators
    host_s: float  # in which the device, or on a CPU the operators, waited for the rest of the program
    paused_s: float  # the part of `host_s` in long gaps
    running_s: float  # how long the host ran, whether the device waited for it or not
    waiting_s: float  # in communication that no compute hid
    flops: int


class StepDigest(NamedTuple):
    """The little that is kept of each recorded step: enough for spreads, for weighting updates and for scaling work."""

    step: int
    updated: bool
    elapsed_ns: int | None
    time_ns: dict[str, int]  # by phase
    load: Load | None
    samples: int | None
    tokens: int | None
    flops: int  # executed, in forward and backward
    attention_flops: int  # the part of them in attention
    own: OwnTime | None
    stalls: list[list[Idle]]  # one list, or one for each of its many updates
    ddp_passes: list[DdpPass]


@dataclass
class RecordedSteps:
    """Recorded steps, added up as they arrive so that only a digest of each stays in memory.

    Attributes:
        summed: All of them as one step. ``summed.layers[phase][layer]`` is that layer's work in all the steps.
        steps: The digest of each.
        timelines: The timelines of the latest ones.
        fastest_ns: Each layer's time in the step where it was shortest, by phase and layer. Noise only adds time.
    """

    summed: Step = field(default_factory=lambda: Step(0))
    steps: list[StepDigest] = field(default_factory=list)
    timelines: deque[StepTimeline] = field(default_factory=lambda: deque(maxlen=_TIMELINES_KEPT))
    fastest_ns: dict[tuple[str, str], int] = field(default_factory=dict)

    def add(self, step: Step) -> None:
        """Adds a step, or as many equal steps as an estimate's record stands for."""
        self.summed.add(_repeated(step, step.repeats))
        self._note_fastest(step)
        if step.timeline is not None:
            self.timelines.extend([step.timeline] * step.repeats)
        digest = _digest(step)
        self.steps += [digest._replace(step=step.step + later) for later in range(step.repeats)]

    def _note_fastest(self, step: Step) -> None:
        if not self.steps:
            self.fastest_ns = {
                (phase, layer): work.time_ns for phase, layers in step.layers.items() for layer, work in layers.items()
            }
        for (phase, layer), fastest_ns in self.fastest_ns.items():
            work = step.layers[phase].get(layer) if phase in step.layers else None
            if work is None or work.time_ns < fastest_ns:
                self.fastest_ns[phase, layer] = 0 if work is None else work.time_ns


@dataclass
class RankRun:
    """One rank's part of a profile.

    Attributes:
        timed: The recorded steps that have times.
        untimed: Those for which the timer returned nothing.
        between_steps: The host's work after each recorded step, until the next one began.
        cycles: The update cycles of the steps that were not recorded, which give the step time.
        periods: Stretches that cover the run's wall time, which give its history.
        notes: What capture wants the reader to know, each note once and in order.
    """

    header: Header
    timed: RecordedSteps = field(default_factory=RecordedSteps)
    untimed: RecordedSteps = field(default_factory=RecordedSteps)
    model: Model = field(default_factory=lambda: Model({}, measured=False))
    between_steps: dict[int, list[Idle]] = field(default_factory=dict)  # by the number of the step before
    cycles: list[Cycle] = field(default_factory=list)
    periods: list[Period] = field(default_factory=list)
    notes: dict[Note, None] = field(default_factory=dict)
    progress: Progress = field(default_factory=lambda: Progress(partial=False))

    @classmethod
    @garbage_collection_paused()
    def from_records(cls, records: Iterable[Record]) -> "RankRun":
        """Reads a rank's records, of which the header must be the first."""
        stream = iter(records)
        header = next(stream)
        assert isinstance(header, Header)
        run = cls(header)
        for record in stream:
            run.add(record)
        return run

    def add(self, record: Record) -> None:
        if isinstance(record, Step):
            if record.compiled == [OUTSIDE] and not record.layer_calls and "" in self.model.layers:
                record = _given_to_root(record)
            (self.timed if record.timed else self.untimed).add(record)
        elif isinstance(record, Model):
            layers = self.model.layers
            larger = {name: _merged_layer(layers.get(name), layer) for name, layer in record.layers.items()}
            self.model = Model(layers | larger, record.measured)
        elif isinstance(record, BetweenSteps):
            self.between_steps[record.step] = record.work
        elif isinstance(record, Cycle):
            self.cycles.append(record)
        elif isinstance(record, Period):
            self.periods.append(record)
        elif isinstance(record, Note):
            self.notes[record] = None
        elif isinstance(record, Progress):
            self.progress = record

    @property
    def recorded(self) -> RecordedSteps:
        """The steps that the report is of. Those without times are left out if any has them, so that rates hold."""
        return self.timed if self.timed.steps else self.untimed

    @property
    def summed(self) -> Step:
        """The sum of the recorded steps."""
        return self.recorded.summed

    @property
    def steps(self) -> list[StepDigest]:
        """The digest of each recorded step."""
        return self.recorded.steps

    @property
    def measures(self) -> Measures:
        """What this run's timer can measure."""
        return measures_of(self.header.timer)

    @property
    def gives_rates(self) -> bool:
        """Whether the times cover all the work, so that FLOP/s follow from them.

        They do not where kernels were lost, or where the host's clock timed a GPU's work: that is only its launching.
        """
        return (
            bool(self.timed.steps) and not (self.header.gpu and self.measures.on_host) and not self.timed.summed.losses
        )

    @property
    def sees_gaps(self) -> bool:
        """Whether every kernel was timed on a real GPU, so that the gaps between them are its idle time."""
        return bool(self.timed.steps) and self.measures.kernels and self.measures.ran and not self.timed.summed.losses

    @property
    def steps_per_update(self) -> float:
        """The mean length of an update cycle, short ones included: as configured, or else as the run shows it."""
        updating = [cycle for cycle in self.cycles if cycle.updates]
        seen = sum(cycle.steps for cycle in updating) / sum(cycle.updates for cycle in updating) if updating else 0
        return self.progress.steps_per_update or seen or self.progress.cycle or 1

    @property
    def accumulation(self) -> int:
        """The steps of a full update cycle: the trainer's setting, or in a plain loop the longest cycle that is usual.

        An epoch's short last cycle does not lower it, but an epoch that is shorter than the accumulation does.
        """
        lengths = [self.progress.cycle] if self.progress.cycle else []
        lengths += [cycle.steps for cycle in self.cycles if cycle.updates == 1]
        if mean := self.progress.steps_per_update:
            # An epoch has at most one short cycle, so a full one is at least the trainer's mean and under twice that.
            return next((steps for steps in reversed(lengths) if mean <= steps < 2 * mean), ceil(mean))
        if not lengths:
            return ceil(self.steps_per_update)
        # A rare long cycle is one whose update a gradient scaler has skipped.
        counts = Counter(lengths)
        return max(steps for steps, count in counts.items() if count >= _USUAL_CYCLE_SHARE * max(counts.values()))

    def memory_samples(self) -> list[MemorySample]:
        """The memory levels that were sampled all through the run, in order."""
        return [period.memory for period in self.periods if period.memory is not None]

    def has_note(self, note_id: str) -> bool:
        return any(note.id == note_id for note in self.notes)

    def phase(self, name: str) -> Work:
        """The work of all layers in one phase, over all recorded steps."""
        return total(self.summed.layers.get(name, {}).values())


class RankTotal(Struct):
    """What the job's figures need of one rank. It is small, so that ranks can send it to each other."""

    rank: int
    steps: int
    flops: int | None
    time_ns: int | None  # all phases
    communication_ns: int = 0
    gpu: bool = False
    step_time_s: float | None = None
    profiled_step_time_s: float | None = None
    data_wait_s: float | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    ranks_per_batch: int | None = 1
    communicates: bool = False  # also where its timer could not have seen a collective
    own_times: list[OwnTime] = []  # of its latest recorded steps
    undisturbed_s: float = 0.0  # a step's compute, with each layer as fast as it ever was
    recorded_load_ratio: float | None = None  # the size of those steps' batches, over that of the steady steps'


def known_flops(work: Work) -> int | None:
    """The work's FLOPs. They are None where shapes were missing, or where none of the work has a formula."""
    return None if work.unknown or (work.uncounted and not work.flops) else work.flops


def _digest(step: Step) -> StepDigest:
    phases = {phase: total(rows.values()) for phase, rows in step.layers.items()}
    passes = total(phases.get(phase, Work()) for phase in ("forward", "backward"))
    return StepDigest(
        step=step.step,
        updated=step.updates > 0,
        elapsed_ns=step.elapsed_ns or step.wall_ns,
        time_ns={phase: work.time_ns for phase, work in phases.items()},
        load=step.load,
        samples=step.samples,
        tokens=step.tokens,
        flops=passes.flops - sum(passes.skipped_flops.values()),
        attention_flops=passes.attention_flops,
        own=_own_time(step, phases),
        stalls=step.stalls_by_update or [step.stalls],
        ddp_passes=step.ddp_passes,
    )


def _own_time(step: Step, phases: dict[str, Work]) -> OwnTime | None:
    """`phases` has the step's total for each phase. Returns None where the timer cannot tell waits from work."""
    if step.exposed_communication_ns is None or not step.wall_ns or step.losses:
        return None
    flops = sum(work.flops for work in phases.values())
    data_ns = step.phase_wall_ns.get("data", 0)
    running_ns = step.wall_ns - data_ns - step.phase_wall_ns.get("overhead", 0)
    if step.busy_ns is None:
        compute_ns = sum(work.time_ns for phase, work in phases.items() if phase not in NOT_COMPUTE)
        host_ns = running_ns = max(0, running_ns - compute_ns - step.exposed_communication_ns)
    else:
        stalls = [stall for stall in step.stalls if stall.site.phase != PROFILER.phase]
        data_ns = sum(stall.idle_ns for stall in stalls if stall.site.cause == "data")
        compute_ns = step.busy_ns - step.exposed_communication_ns
        host_ns = sum(stall.idle_ns for stall in stalls if stall.site.cause not in NOT_THE_PROGRAMS)
        running_ns -= sum(stall.waited_ns for stall in stalls)
    return OwnTime(
        data_s=data_ns / 1e9,
        compute_s=compute_ns / 1e9,
        host_s=host_ns / 1e9,
        paused_s=step.paused_ns / 1e9,
        running_s=running_ns / 1e9,
        waiting_s=step.exposed_communication_ns / 1e9,
        flops=flops,
    )


def _repeated(step: Step, count: int) -> Step:
    """The sum of `count` equal steps, built by doubling."""
    if count == 1:
        return step
    half, whole = _repeated(step, count // 2), Step(0)
    for part in [half, half] + [step] * (count % 2):
        whole.add(part)
    return whole


def _given_to_root(step: Step) -> Step:
    """Moves the work outside all modules to the model's own row.

    A compiled LightningModule has its whole ``training_step`` in one region, and no module is called outside it.
    """
    return structs.replace(
        step,
        compiled=[""],
        layer_calls={"": 1},
        layers={phase: _outside_as_root(rows) for phase, rows in step.layers.items()},
        saved_bytes=step.saved_bytes and _outside_as_root(step.saved_bytes),
    )


def _outside_as_root(rows: dict[str, _V]) -> dict[str, _V]:
    renamed = dict(rows)
    if OUTSIDE in renamed:
        renamed[""] = renamed.pop(OUTSIDE)
    return renamed


def _merged_layer(old: Layer | None, new: Layer) -> Layer:
    """Keeps the larger of each size, as gradients and optimizer state appear only as training goes on."""
    if old is None:
        return new
    sizes = {}
    for key in ("params", *(size.key for size in LAYER_SIZES if size.of_module)):
        known = [size for size in (getattr(old, key), getattr(new, key)) if size is not None]
        has_become_unknown = getattr(new, key) is None and not any(known)  # as state that the first update makes
        sizes[key] = None if has_become_unknown else max(known, default=None)
    return structs.replace(
        new,
        **sizes,
        trainable=old.trainable | new.trainable,
        input_shapes=old.input_shapes or new.input_shapes,
        input_dtype=old.input_dtype or new.input_dtype,
        source=old.source or new.source,
        definition=old.definition or new.definition,
        library=old.library or new.library,
        updates_statistics=old.updates_statistics or new.updates_statistics,
    )
