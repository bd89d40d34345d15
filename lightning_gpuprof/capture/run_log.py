"""Where a rank's records go: to its file at once, and into small running sums."""

from pathlib import Path

from msgspec import structs

from lightning_gpuprof.analysis.totals.job import rank_total
from lightning_gpuprof.analysis.totals.rank_run import RankTotal, Run
from lightning_gpuprof.capture.faults import CannotProfile
from lightning_gpuprof.formats.saved_profile import Writer, read_records
from lightning_gpuprof.schema.records import Cycle, Header, Model, Note, Progress, Record, Step, total


class RunLog:
    """One rank's file, with the sums that loggers need during the run.

    Attributes:
        steps: How many steps it has written.
        overall: The phase totals of all timed steps.
    """

    def __init__(self, folder: Path, header: Header) -> None:
        self.steps = 0
        self.overall = Step(0)
        self._writer = Writer(folder, header)
        self._recent = Run(header)
        self._model: Model | None = None
        self._notes: set[Note] = set()

    def write(self, *records: Record) -> None:
        """A note, a description of the model or a progress that says nothing new is left out."""
        path = self._writer.path
        if not path.is_file() or not path.stat().st_size:  # writing on would make a file with no header
            raise CannotProfile(
                f"{path} was deleted, and the recorded steps with it. Set dirpath to a folder that stays."
            )
        if fresh := [record for record in records if self._take_note_of(record)]:
            self._writer.write(*fresh)

    def _take_note_of(self, record: Record) -> bool:
        """Returns whether it is new."""
        is_new = True
        if isinstance(record, Cycle):
            self._recent.add(record)
        elif isinstance(record, Progress):
            is_new, self._recent.progress = record != self._recent.progress, record
        elif isinstance(record, Model):
            is_new, self._model = record != self._model, record
        elif isinstance(record, Note):
            is_new = record not in self._notes
            self._notes.add(record)
        elif isinstance(record, Step):
            brief = _phase_totals(record)
            self._recent.add(brief)
            self.steps += 1
            if record.timed:
                self.overall.add(brief)
        return is_new

    @property
    def recent_steps(self) -> int:
        return len(self._recent.timed.steps) + len(self._recent.untimed.steps)

    def take_recent(self) -> Run:
        """The phase totals and the cycles since the last call."""
        recent, self._recent = self._recent, Run(self._recent.header, progress=self._recent.progress)
        return recent

    def total(self) -> RankTotal | None:
        return rank_total(Run.from_records(read_records(self._writer.path))) if self.steps else None


def _phase_totals(step: Step) -> Step:
    """The step with one row for each phase."""
    return structs.replace(
        step,
        layers={phase: {"": total(rows.values())} for phase, rows in step.layers.items()},
        saved_bytes=None if step.saved_bytes is None else {"": sum(step.saved_bytes.values())},
        **{name: {} for name in ("layer_calls", "ranges", "range_calls", "operators", "kernels", "fused")},
        **{name: [] for name in ("stalls", "stalls_by_update", "patterns", "compile_events", "compiled")},
        timeline=None,
        peak=None,
    )
