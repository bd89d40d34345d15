"""Deciding which steps of a run are recorded."""

import math

from lightning_gpuprof.config import Options
from lightning_gpuprof.selection import Selection, StepPlan, default_selection

_TRIES_FOR_AN_UPDATE = 3
_LONGEST_CYCLE = 1024  # a loop that has not updated by then has no optimizer that we see


class Schedule:
    """Follows the run through the selection of steps, and says which one is recorded next.

    The default selection must hold an update whose optimizer already has its state, or the peak memory would lack that
    state. If it turns out to hold none, the step that is due to have the next update is added to it.

    Attributes:
        next_recorded: The next step to record; infinite if none is known.
        next_of_interest: The next step for which `step_ended` must be called. Other steps are spared that call.
        last_update: The last step that had an update. For a step that is not of interest, the session sets it.
        cycle: The number of steps from one update to the next, as seen early in the run; 0 before the first update.
        seeks_update: Whether a step may still be added for the sake of its update.
    """

    def __init__(self, options: Options, plan: StepPlan, records: bool) -> None:
        steps = options.steps
        self.selection = Selection(steps, options.every) if steps else default_selection(plan, options.every)
        self.next_recorded: float = math.inf
        self.cycle = 0
        self.seeks_update = steps is None and records
        self.next_of_interest: float = plan.first_step
        self._first_step, self._records = plan.first_step, records
        self.last_update = plan.first_step - 1
        self._full_cycle = min(plan.accumulation or 0, plan.epoch_steps or plan.accumulation or 0)
        self._last_cycle = self._longest_cycle = 0  # the last cycle of an epoch may be short
        self._has_state = False  # an optimizer has stepped, and so has made its state
        self._trains = False  # a step has run backward
        self._added: int | None = None  # the step that is recorded for its update
        self._tries = 0
        self.move_to(plan.first_step)

    def move_to(self, step: int) -> None:
        """Say that this step comes next."""
        coming = (self.selection.next_from(step), self._added) if self._records else ()
        self.next_recorded = min((each for each in coming if each is not None and each >= step), default=math.inf)
        awaits_update = self.seeks_update or not self.cycle
        has_patience = step < self.last_update + _LONGEST_CYCLE
        self.next_of_interest = step if awaits_update and has_patience else self.next_recorded

    def step_ended(self, step: int, *, trained: bool, updated: bool, skipped: bool) -> None:
        """Learn from a step of interest. `skipped` says that a gradient scaler has left its update out."""
        has_stepped = updated and not skipped
        if updated:
            if self.seeks_update or not self.cycle:
                self._last_cycle = step - self.last_update
                self.cycle = max(self._last_cycle, self._full_cycle)
                self._longest_cycle = max(self._longest_cycle, self.cycle)
            self.last_update = step
        self._trains |= trained
        if self.seeks_update:
            self._seek_update(step, has_stepped)
        self._has_state |= has_stepped
        self.move_to(step + 1)

    def _seek_update(self, step: int, has_stepped: bool) -> None:
        """Stop seeking if this step had the wanted update. Once the selection is over, add the next step that may."""
        was_recorded = step >= self.next_recorded
        self._tries += step == self._added
        self.seeks_update = not (was_recorded and has_stepped and self._has_state)
        if step >= self.selection.ranges[0][1]:
            self.seeks_update &= self._trains and self._tries < _TRIES_FOR_AN_UPDATE
            is_due = self.seeks_update and (self._has_state or has_stepped)
            self._added = self._next_update(step) if is_due else None

    def is_due_to_update(self, step: int) -> bool | None:
        """Whether this step should have an update, going by the earlier ones; None before the run's first."""
        return step - self.last_update >= self.cycle if self.cycle else None

    def _next_update(self, step: int) -> int:
        """Expect the last cycle to recur, unless it has proved to be the short one at the end of an epoch."""
        expected = self.last_update + self._last_cycle
        return expected if expected > step else self.last_update + self._longest_cycle

    def is_through(self, step: int) -> bool:
        """Whether, after this step, the selection has passed once and the update cycle is known if there is one."""
        awaits_update = self._trains and self.next_of_interest <= step + 1 < self.next_recorded
        is_pending = self.seeks_update and self.next_recorded == self._added
        return self._records and step >= self.selection.ranges[-1][1] and not awaits_update and not is_pending

    def is_unfinished(self, step: int) -> bool:
        """Whether the user asked for steps from this one on. A repeating selection has no end to reach."""
        return self.selection.every is None and self.selection.next_from(step) is not None

    def unreached_message(self, recorded_any: bool) -> str:
        """The warning for a run that ended before its selected steps."""
        resumed = f" It resumed at step {self._first_step}." if self._first_step else ""
        if recorded_any:
            cause = (
                f"the rest of the selection was never reached: the run never completed all of steps {self.selection}."
            )
        else:
            cause = f"nothing was recorded: the run never completed any of steps {self.selection}."
        return f"{cause}{resumed} Steps are batches, counted from 0 across epochs; select some that the run reaches."
