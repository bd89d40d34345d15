"""Which steps of a run are recorded."""

import math

from lightning_gpuprof.config import Options
from lightning_gpuprof.selection import Selection, StepPlan, default_selection

_TRIES_FOR_AN_UPDATE = 3
_LONGEST_CYCLE = 1024  # a loop that has not updated by then has no optimizer that we see


class Schedule:
    """The selection, as the run goes through it.

    The default one must hold an update whose optimizer already has its state, or the peak would lack that. If it
    turns out to hold none, the step that is due to have the next one is recorded too.

    Attributes:
        next_recorded: The next step to record; infinite if none is known.
        next_of_interest: The next step whose end must be told.
        cycle: The steps of an early update cycle, a full one where the plan tells; 0 before the first.
        seeks_update: Whether such a step may still be added.
    """

    def __init__(self, options: Options, plan: StepPlan, records: bool) -> None:
        steps = options.steps
        self.selection = Selection(steps, options.every) if steps else default_selection(plan, options.every)
        self.next_recorded: float = math.inf
        self.cycle = 0
        self.seeks_update = steps is None and records
        self.next_of_interest: float = plan.first_step
        self._first_step, self._records = plan.first_step, records
        self._last_update = plan.first_step - 1
        self._full_cycle = min(plan.accumulation or 0, plan.epoch_steps or plan.accumulation or 0)
        self._last_cycle = self._longest_cycle = 0
        self._has_state = self._trains = False
        self._added: int | None = None
        self._tries = 0
        self.move_to(plan.first_step)

    def move_to(self, step: int) -> None:
        """`step` comes next."""
        coming = (self.selection.next_from(step), self._added) if self._records else ()
        self.next_recorded = min((each for each in coming if each is not None and each >= step), default=math.inf)
        awaits_update = self.seeks_update or not self.cycle
        has_patience = step < self._last_update + _LONGEST_CYCLE
        self.next_of_interest = step if awaits_update and has_patience else self.next_recorded

    def step_ended(self, step: int, *, trained: bool, updated: bool, skipped: bool) -> None:
        """`skipped` says that a gradient scaler has left the update out."""
        was_recorded, has_stepped = step >= self.next_recorded, updated and not skipped
        if updated and (self.seeks_update or not self.cycle):
            self._last_cycle, self._last_update = step - self._last_update, step
            self.cycle = max(self._last_cycle, self._full_cycle)
            self._longest_cycle = max(self._longest_cycle, self.cycle)
        self._trains |= trained
        if self.seeks_update:
            self._tries += step == self._added
            self.seeks_update = not (was_recorded and has_stepped and self._has_state)
            if step >= self.selection.ranges[0][1]:
                self.seeks_update &= self._trains and self._tries < _TRIES_FOR_AN_UPDATE
                is_due = self.seeks_update and (self._has_state or has_stepped)
                self._added = self._next_update(step) if is_due else None
        self._has_state |= has_stepped
        self.move_to(step + 1)

    def _next_update(self, step: int) -> int:
        """The last cycle recurs, unless it proves to have been an epoch's short one."""
        expected = self._last_update + self._last_cycle
        return expected if expected > step else self._last_update + self._longest_cycle

    def is_through(self, step: int) -> bool:
        """Whether the selection has passed once, and the update cycle is known if there is one."""
        awaits_update = self._trains and self.next_of_interest <= step + 1 < self.next_recorded
        is_pending = self.seeks_update and self.next_recorded == self._added
        return self._records and step >= self.selection.ranges[-1][1] and not awaits_update and not is_pending

    def is_unfinished(self, step: int) -> bool:
        """Whether the user asked for steps from this one on. A repeating selection has no end to reach."""
        return self.selection.every is None and self.selection.next_from(step) is not None

    def unreached_message(self, recorded_any: bool) -> str:
        resumed = f" It resumed at step {self._first_step}." if self._first_step else ""
        if recorded_any:
            cause = (
                f"the rest of the selection was never reached: the run never completed all of steps {self.selection}."
            )
        else:
            cause = f"nothing was recorded: the run never completed any of steps {self.selection}."
        return f"{cause}{resumed} Steps are batches, counted from 0 across epochs; select some that the run reaches."
