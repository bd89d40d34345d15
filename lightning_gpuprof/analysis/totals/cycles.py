"""Groups steps into update cycles while the run goes on. A cycle is the steps from one optimizer update to the next.

Capture calls this for every step, so it must stay cheap. `steady_steps` later chooses among the saved cycles.
"""

from typing import Any

from lightning_gpuprof.schema.records import WARM_UP_STEPS, Cycle, Period

LOADER_BOUND_SHARE = 0.1  # a loop that waits for data for more of a step than this is held up by its loader
_QUEUE_TURNS = 5  # a queue drains slowly where the workers almost keep up, so we watch for this many times its length
_REAL_WAIT_NS = 5_000_000  # handing over a batch that is ready takes less
_STEPS_FOR_EACH_IN_A_RECORD = 250


def record_length(steps_before: int) -> int:
    """How many steps share one saved record by now, so that a profile grows with the logarithm of the run's length."""
    return steps_before // _STEPS_FOR_EACH_IN_A_RECORD


class CycleBuilder:
    """Joins steps into update cycles, and leaves out those that live off batches which piled up in a pause.

    While the loop stands still, a loader's workers fill their queue. It is empty again once the loop has to wait. If
    that does not happen soon, the workers keep up, and only as many steps as the queue is long are left out.

    Attributes:
        prefetched: The length of that queue.
        losses: Give it each step's loss before the step is added here.
    """

    def __init__(self, records: list[Any]) -> None:
        self.prefetched, self.has_updated = 0, False
        self.losses = CycleLosses()
        self._records = records
        self._cycle: Cycle | None = None
        self._is_excluded = self._has_drained = False
        self._since_pause = self._record_length = 0
        self._pending: list[Cycle] = []  # until it is known whether the queue drains
        self._unfinished_records: dict[tuple[object, ...], Cycle] = {}

    def pause(self) -> None:
        """Notes that the loop has stood still, so that the loader's queue may be full."""
        self._accept_pending()
        self._since_pause, self._has_drained = 0, False

    def flush(self) -> None:
        """Hands over the records that have not reached their length yet."""
        self._records += self._unfinished_records.values()
        self._unfinished_records.clear()

    def add(self, step: Cycle | None, updated: bool, steps_before: int) -> None:
        """Takes the next step, as a cycle of one step. It is None for one that cannot count, such as a recorded one."""
        self._record_length = record_length(steps_before)
        self.losses.end_step(updated)
        if step is None or (updated and not self.has_updated):  # the first update makes the optimizer's state
            self._is_excluded = True
        else:
            step.warmth = min(steps_before, WARM_UP_STEPS) if self._since_pause else 1
            self._since_pause += 1
            if not self._has_drained:
                self._follow_queue(step)
            if self._cycle is None:
                self._cycle = step
            else:
                self._cycle.add(step)
        self.has_updated |= updated
        if updated or not self.has_updated:
            if self._cycle is not None and not self._is_excluded:
                if self._has_drained:
                    self._accept(self._cycle)
                else:
                    self._pending.append(self._cycle)
            self._cycle, self._is_excluded = None, False

    def _follow_queue(self, step: Cycle) -> None:
        """Decides by a step after a pause whether the loader's queue has drained."""
        if self._since_pause > _QUEUE_TURNS * self.prefetched:
            self._has_drained = True
            self._accept_pending()
        elif (step.data_wait_ns or 0) > max(_REAL_WAIT_NS, LOADER_BOUND_SHARE * step.time_ns):
            self._has_drained = self._is_excluded = True
            self._pending.clear()
        elif self._since_pause <= self.prefetched:
            self._is_excluded = True

    def _accept_pending(self) -> None:
        for cycle in self._pending:
            self._accept(cycle)
        self._pending.clear()

    def _accept(self, cycle: Cycle) -> None:
        """Saves a cycle. Later in a run, cycles of the same kind are first added up to the length of a record."""
        if cycle.steps >= self._record_length:
            self._records.append(cycle)
            return
        kind = cycle.with_cupti, cycle.warmth, cycle.data_wait_ns is None, cycle.updates > 0
        record = self._unfinished_records.setdefault(kind, cycle)
        if record is not cycle:
            record.add(cycle)
        if record.steps >= self._record_length:
            self._records.append(self._unfinished_records.pop(kind))


class CycleLosses:
    """Adds each step's loss to its period, so that a loop's division of it for accumulation can be undone.

    That covers an epoch's short last cycle, and a division by more steps than an epoch has. Only the lengths of the
    update cycles tell these apart. Where the Hugging Face Trainer weights batches by their tokens, a step has only a
    share of a loss, and the update has their sum.
    """

    def __init__(self) -> None:
        self._steps = 0  # since the last update
        self._last_cycle = 0  # its number of steps
        self._cycle_lengths: set[int] = set()
        self._shares, self._sum_of_shares = 0, 0.0
        self._iterator: object = None
        self._steps_in_epoch = 0
        self._epoch_cycle = 0  # the steps of the last epoch, if it was a single cycle

    def note_feed(self, iterator: object) -> None:
        """Notes the iterator that the running step has its batch from. Each epoch has a new one."""
        if iterator is not self._iterator:
            is_one_cycle = not self._steps and self._last_cycle == self._steps_in_epoch
            self._epoch_cycle = self._last_cycle if is_one_cycle else 0
            self._iterator, self._steps_in_epoch = iterator, 0

    def add(self, period: Period, loss: float, divisor: int) -> None:
        """Adds the finite loss of the running step, which the loop has divided by `divisor`."""
        if 1 < self._epoch_cycle < divisor:  # it divides for a longer cycle than an epoch can hold
            loss, divisor = loss * divisor / self._epoch_cycle, self._epoch_cycle
        if period.loss is not None and divisor != period.loss_divisor:
            larger = max(divisor, period.loss_divisor)
            if larger in self._cycle_lengths:  # it divides a short cycle by that cycle's own length
                period.loss *= period.loss_divisor / larger
                loss, divisor = loss * divisor / larger, larger
        period.losses += 1
        period.loss = loss if period.loss is None else period.loss + (loss - period.loss) / period.losses
        period.loss_divisor = divisor

    def add_share(self, period: Period, share: float, updated: bool) -> None:
        """Adds a step's share of its cycle's loss. The step that updates gets the sum, unless a share is missing."""
        self._shares += 1
        self._sum_of_shares += share
        if updated and self._shares == self._steps + 1:
            self.add(period, self._sum_of_shares, divisor=1)

    def end_step(self, updated: bool) -> None:
        self._steps += 1
        self._steps_in_epoch += 1
        if updated:
            self._cycle_lengths.add(self._steps)
            self._last_cycle, self._steps = self._steps, 0
            self._shares, self._sum_of_shares = 0, 0.0
