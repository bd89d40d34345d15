"""Where a rank's records go: to its file at once, and into small running sums."""

from pathlib import Path

from lightning_gpuprof.analysis.totals.rank_run import RankTotal, Run
from lightning_gpuprof.formats.saved_profile import Writer
from lightning_gpuprof.schema.records import Cycle, Header, Model, Note, Progress, Record, Step, total


class Journal:
    """Its memory does not grow with the number of steps."""

    def __init__(self, folder: Path, header: Header) -> None:
        self.folder = folder
        self.steps = 0
        self.overall = Step(0)  # phase totals of the whole run
        self._writer = Writer(folder, header)
        self._recent = Run(header)
        self._untimed = Step(0)
        self._untimed_steps = 0
        self._model: Model | None = None
        self._notes: set[Note] = set()

    def write(self, *records: Record) -> None:
        fresh = [it for it in records if it != self._model and not (isinstance(it, Note) and it in self._notes)]
        if fresh:
            self._writer.write(*fresh)
        for record in fresh:
            if isinstance(record, Model):
                self._model = record
            elif isinstance(record, Note):
                self._notes.add(record)
            elif isinstance(record, Cycle | Progress):
                self._recent.add(record)
            elif isinstance(record, Step):
                self._add(record)

    def _add(self, step: Step) -> None:
        layers = {phase: {"": total(rows.values())} for phase, rows in step.layers.items()}
        brief = Step(step.step, step.timed, step.updates, samples=step.samples, wall_ns=step.wall_ns, layers=layers)
        brief.elapsed_ns, brief.phase_wall_ns, brief.peak_bytes = step.elapsed_ns, step.phase_wall_ns, step.peak_bytes
        brief.saved_bytes = None if step.saved_bytes is None else {"": sum(step.saved_bytes.values())}
        self._recent.add(brief)
        (self.overall if step.timed else self._untimed).add(brief)
        self.steps += 1
        self._untimed_steps += not step.timed

    @property
    def recent_steps(self) -> int:
        return len(self._recent.timed.steps) + len(self._recent.untimed.steps)

    def take_recent(self) -> Run:
        """The phase totals since the last call."""
        recent, self._recent = self._recent, Run(self._recent.header, progress=self._recent.progress)
        return recent

    def total(self) -> RankTotal | None:
        timed_steps = self.steps - self._untimed_steps
        summed = self.overall if timed_steps else self._untimed
        return (
            RankTotal.of(self._recent.header.rank, summed, timed_steps or self.steps, bool(timed_steps))
            if self.steps
            else None
        )
