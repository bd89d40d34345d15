"""Which steps are profiled: the ranges that a user writes, and the default where they write none."""

import operator
import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import count, islice
from math import inf

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.schema.records import WARM_UP_STEPS

Ranges = tuple[tuple[int, int], ...]

_PART = re.compile(r"\s*([0-9]{1,18})\s*(?:[-\N{EN DASH}]\s*([0-9]{1,18})\s*)?")
_DEFAULT_LENGTH = 3


def parse_ranges(option: str, value: object) -> Ranges:
    """Read ``12``, ``"10-12,500-502"`` or a list of such parts into sorted, merged ranges, ends included."""

    def refuse(reason: str = "") -> InputError:
        return InputError(
            f"{option}={value!r} is not valid{reason}. Give a number from 0 (12), ranges with both ends included "
            '("10-12" or "10-12,500-502"), or a list of integers.'
        )

    if isinstance(value, range) and value.step == 1 and value and value.start >= 0:
        return ((value.start, value.stop - 1),)
    listed = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    found = []
    for item in value if listed else [value]:  # type: ignore[attr-defined]
        try:
            text = item if isinstance(item, str | bool) else operator.index(item)
        except TypeError:
            raise refuse() from None
        for part in str(text).strip().removesuffix(",").split(","):
            match = _PART.fullmatch(part)
            if not match:
                raise refuse(": write a range with '-', not ':'" if ":" in part else "")
            first, last = int(match[1]), int(match[2] or match[1])
            if last < first:
                raise refuse(f": the range {first}-{last} runs backwards")
            found.append((first, last))
    if not found:
        raise refuse(": it selects nothing")
    return merge_ranges(found)


def merge_ranges(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Sort ranges, and join those that overlap or touch."""
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        else:
            merged.append((first, last))
    return tuple(merged)


def format_ranges(ranges: Ranges) -> str:
    """Write ranges as `parse_ranges` reads them."""
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)


def format_numbers(numbers: Iterable[int]) -> str:
    """Write numbers as ranges for a message, leaving out the middle of a long list."""
    ranges = merge_ranges((number, number) for number in numbers)
    if len(ranges) > 4:
        return f"{format_ranges(ranges[:2])},...,{format_ranges(ranges[-1:])}"
    return format_ranges(ranges)


@dataclass(frozen=True)
class Selection:
    """The steps to profile: some ranges, which repeat for ever after `every` steps if that is set."""

    ranges: Ranges
    every: int | None = None

    def next_from(self, step: int) -> int | None:
        """The first selected step at or after `step`."""
        if self.every is None:
            index = bisect_left(self.ranges, step, key=operator.itemgetter(1))
            return max(step, self.ranges[index][0]) if index < len(self.ranges) else None
        candidates = []
        for first, last in self.ranges:
            repeats = max(0, -((last - step) // self.every))
            candidates.append(max(step, first + repeats * self.every))
        return min(candidates)

    def __contains__(self, step: int) -> bool:
        return self.next_from(step) == step

    def __str__(self) -> str:
        return format_ranges(self.ranges) + (f" every {self.every}" if self.every else "")


@dataclass(frozen=True, kw_only=True)
class StepPlan:
    """What is known beforehand of a run's steps."""

    first_step: int = 0
    total_steps: int | None = None  # the steps still to come
    accumulation: int | None = None
    epoch_steps: int | None = None
    position_in_epoch: int = 0
    fetches_ahead: bool = False  # the first step of an update cycle fetches the batches of all

    def updates_at(self, offset: int) -> bool:
        """Whether the optimizer steps `offset` steps into the run. Accumulation restarts with each epoch."""
        position = self.position_in_epoch + offset
        if self.epoch_steps:
            position %= self.epoch_steps
        return (position + 1) % (self.accumulation or 1) == 0 or position + 1 == self.epoch_steps

    def steps_for(self, updates: int) -> int:
        """How many steps, from an epoch's start, make so many optimizer updates."""
        accumulation, epoch = self.accumulation or 1, self.epoch_steps
        epochs, rest = divmod(updates, -(-epoch // accumulation)) if epoch else (0, updates)
        return epochs * (epoch or 0) + rest * accumulation

    @property
    def steps_per_update(self) -> float | None:
        """The mean number of steps in an update, with the short last one of each epoch; None if it is unknown."""
        if self.accumulation and self.epoch_steps:
            return self.epoch_steps / -(-self.epoch_steps // self.accumulation)
        return self.accumulation


def default_selection(plan: StepPlan, every: int | None) -> Selection:
    """Choose a few steps after warm-up that end with an update, or the latest that a short run has."""
    updates = (offset for offset in count() if plan.updates_at(offset))
    next(updates)  # it makes the optimizer's state, which the passes before it therefore lack
    last = next(offset for offset in updates if offset >= WARM_UP_STEPS + _DEFAULT_LENGTH - 1)
    if plan.total_steps and last >= plan.total_steps:
        earlier = range(plan.total_steps - 1, -1, -1)
        last = next((offset for offset in earlier if plan.updates_at(offset)), plan.total_steps - 1)
    # Where there is room, one step warms up and one more gives the unprofiled step time.
    length = max(1, min(_DEFAULT_LENGTH, last - 1, every or _DEFAULT_LENGTH))
    first = last - length + 1
    lacks_fetches = plan.fetches_ahead and not plan.updates_at(first - 1)
    has_room = last + 1 < (plan.total_steps or inf) and length < (every or inf)
    if lacks_fetches and has_room and _leaves_a_cycle(plan, first, last + 1):
        last += 1
    return Selection(((plan.first_step + first, plan.first_step + last),), every)


def _leaves_a_cycle(plan: StepPlan, first: int, last: int) -> bool:
    """Whether a whole update cycle lies beside this window, to give the step time. The run's first does not count."""
    if not plan.total_steps:
        return True
    before, after = range(first), range(last, plan.total_steps)
    # Such a cycle lies between two updates.
    return any(len(list(islice(filter(plan.updates_at, offsets), 2))) == 2 for offsets in (before, after))
