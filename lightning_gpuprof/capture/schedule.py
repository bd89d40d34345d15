"""Which steps of a run are recorded, and which are only timed."""

import math

from lightning_gpuprof.config import Options
from lightning_gpuprof.selection import Plan, Selection, default_selection

_MAX_STEPS_TO_AN_UPDATE = 32


class Schedule:
    """The selection, as the run goes through it.

    Attributes:
        next_recorded: The next step to record; infinite if there is none.
        next_watched: The first step that needs a look, to be timed or recorded.
    """

    def __init__(self, options: Options, plan: Plan) -> None:
        self._is_default = options.steps is None
        self._repeats = options.every is not None
        self._first_step = plan.first_step
        self.selection = (
            Selection(options.steps, options.every) if options.steps else default_selection(plan, options.every)
        )
        self.next_recorded: float = math.inf
        self.next_watched: float = math.inf
        self._watch_until = -1

    def move_to(self, step: int, lead: int) -> None:
        """`step` comes next. Timing begins `lead` steps before a window."""
        following = self.selection.next_from(step)
        self.next_recorded = math.inf if following is None else following
        self.next_watched = step if step <= self._watch_until else self.next_recorded - lead

    def watch_until(self, step: int) -> None:
        """Go on timing after a window, from the next `move_to` on."""
        self._watch_until = step

    def times_after_window(self, step: int) -> bool:
        return step <= self._watch_until

    def extend_window(self, step: int) -> bool:
        """Record `step` too, if the default selection is still to reach an update. They may come later than planned."""
        if not self._is_default or step > self.selection.ranges[0][1] + _MAX_STEPS_TO_AN_UPDATE:
            return False
        self.next_recorded = self.next_watched = step
        return True

    @property
    def has_more(self) -> bool:
        return self.next_recorded < math.inf

    @property
    def is_unfinished(self) -> bool:
        """Whether steps that the user asked for are still to come. A repeating selection has no end to reach."""
        return self.has_more and not self._repeats

    def unreached_message(self, recorded_any: bool) -> str:
        resumed = f" It resumed at step {self._first_step}." if self._first_step else ""
        if recorded_any:
            cause = (
                f"the rest of the selection was never reached: the run never completed all of steps {self.selection}."
            )
        else:
            cause = f"nothing was recorded: the run never completed any of steps {self.selection}."
        return f"{cause}{resumed} Steps are batches, counted from 0 across epochs; select some that the run reaches."
