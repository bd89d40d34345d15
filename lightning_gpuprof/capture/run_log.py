"""Where a rank's records go: to its file at once, and into small running sums."""

from pathlib import Path

from lightning_gpuprof.analysis.totals.rank_run import RankTotal, Run
from lightning_gpuprof.capture.faults import CannotProfile
from lightning_gpuprof.formats.saved_profile import Writer
from lightning_gpuprof.schema.records import Cycle, Header, Model, Note, Progress, Record, Step, total


class RunLog:
    """One rank's file, with the sums that loggers and the other ranks need. Its memory does not grow with the steps.

    Attributes:
        steps: How many steps it has written.
        overall: The phase totals of all timed steps.
    """

    def __init__(self, folder: Path, header: Header) -> None:
        self.steps = 0
        self.overall = Step(0)
        self._writer = Writer(folder, header)
        self._recent = Run(header)
        self._untimed = Step(0)
        self._untimed_steps = 0
        self._model: Model | None = None
        self._notes: set[Note] = set()

    def write(self, *records: Record) -> None:
        """A note, or a description of the model, that has been written already is left out."""
        self.check_file()
        fresh = [record for record in records if not self._is_repeat(record)]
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

    def check_file(self) -> None:
        """Writing on would make a file with no header."""
        path = self._writer.path
        if not path.is_file() or not path.stat().st_size:
            raise CannotProfile(
                f"{path} was deleted, and the recorded steps with it. Set dirpath to a folder that stays."
            )

    def _is_repeat(self, record: Record) -> bool:
        return record in self._notes if isinstance(record, Note) else record == self._model

    def _add(self, step: Step) -> None:
        brief = _phase_totals(step)
        self._recent.add(brief)
        self.steps += 1
        if step.timed:
            self.overall.add(brief)
        else:
            self._untimed.add(brief)
            self._untimed_steps += 1

    @property
    def recent_steps(self) -> int:
        return len(self._recent.timed.steps) + len(self._recent.untimed.steps)

    def take_recent(self) -> Run:
        """The phase totals since the last call."""
        recent, self._recent = self._recent, Run(self._recent.header, progress=self._recent.progress)
        return recent

    def total(self) -> RankTotal | None:
        rank, timed_steps = self._recent.header.rank, self.steps - self._untimed_steps
        if timed_steps:
            return RankTotal.of(rank, self.overall, timed_steps, timed=True)
        return RankTotal.of(rank, self._untimed, self.steps, timed=False) if self.steps else None


def _phase_totals(step: Step) -> Step:
    """The step with one row for each phase."""
    return Step(
        step=step.step,
        timed=step.timed,
        updates=step.updates,
        samples=step.samples,
        tokens=step.tokens,
        wall_ns=step.wall_ns,
        elapsed_ns=step.elapsed_ns,
        phase_wall_ns=step.phase_wall_ns,
        layers={phase: {"": total(rows.values())} for phase, rows in step.layers.items()},
        saved_bytes=None if step.saved_bytes is None else {"": sum(step.saved_bytes.values())},
        peak_bytes=step.peak_bytes,
    )
