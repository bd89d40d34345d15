"""Finding the steps of a training loop from its fetches, its calls of models and its backward passes.

A step is one batch. It begins with a fetch, or else with a model's call, and lasts until the next one does: at the
first fetch after backward, or when a call that led to backward comes again from the same place. Recording has to begin
before it is known what follows, so a step is begun on trust, and dropped if it turns out to be evaluation.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from lightning_gpuprof.integrations.unedited.call_sites import Site, are_alternatives, is_in_a_loop, share_a_loop


class Call(NamedTuple):
    """An outermost call of a model. Its mode is no part of it: some loops forget to switch back after evaluation."""

    site: Site
    callee: Hashable
    has_grad: bool

    def is_like_one_of(self, calls: "set[Call]") -> bool:
        """Whether it is one of them, or stands for one in another branch, as with and without ``no_sync``."""
        return self in calls or any(
            (other.callee, other.has_grad) == (self.callee, self.has_grad) and are_alternatives(other.site, self.site)
            for other in calls
        )


class Fetch(NamedTuple):
    site: Site
    dataset: int


class Steps(Protocol):
    """What is told of the steps."""

    def begin_step(self) -> None: ...

    def end_step(self) -> None: ...

    def between_steps(self) -> None:
        """Drop the step that has begun, if any. What has run since the last one belongs to none."""


@dataclass
class _Batch:
    """What has happened since the last batch was done with. Calls come with their model's ``training`` flag."""

    fetches: set[Fetch] = field(default_factory=set)
    feed: Fetch | None = None  # the fetch that came last before the first call
    opening: set[Call] = field(default_factory=set)  # all calls before the first backward, dropped ones too
    pending: dict[Call, bool] = field(default_factory=dict)  # the calls that no backward has followed yet
    trained: set[Call] = field(default_factory=set)  # those that one has
    has_backward: bool = False
    is_spent: bool = False  # its loader was empty, or it was evaluation

    @property
    def builds_a_graph(self) -> bool:
        return any(call.has_grad for call in self.pending)


class StepFinder:
    """Turns a loop's events into steps.

    Attributes:
        has_trained: Whether any step has run backward.
    """

    def __init__(self, steps: Steps) -> None:
        self.has_trained = False
        self._steps = steps
        self._batch = _Batch()
        self._is_open = self._was_interrupted = False
        self._batches_ahead = 0  # fetched in one go, and not yet used
        self._usual_opening: set[Call] = set()
        self._led_to_backward: set[Call] = set()
        self._trained_in_train_mode: set[Hashable] = set()
        self._training_fetches: set[Fetch] = set()
        self._evaluation_fetches: set[Fetch] = set()

    @property
    def pending_calls(self) -> list[Call]:
        """Those of the running step that no backward has followed yet."""
        return list(self._batch.pending)

    @property
    def is_past_backward(self) -> bool:
        """Whether a step is running that has had a backward pass, and so will count."""
        return self._is_open and self._batch.has_backward

    @property
    def is_before_calls(self) -> bool:
        """Whether the running step has at most fetched its batch."""
        return not self._batch.opening

    def model_gone(self) -> None:
        """The next model's first call repeats none of the last one's. With no loader, nothing else ends the step."""
        if self._batch.has_backward and not self._batch.fetches:
            self.pause()
            self._next_batch()

    def is_routine(self, call: Call) -> bool:
        """Whether backward is known to follow this call, which has just been reported."""
        return self._is_open and call in self._led_to_backward

    def fetching(self, fetch: Fetch) -> None:
        batch, is_repeated = self._batch, fetch in self._batch.fetches
        if batch.has_backward or (is_repeated and batch.builds_a_graph and fetch in self._training_fetches):
            self._next_batch()  # without backward, the loop has skipped the batch or is adding losses up
            self._batches_ahead = 0
        elif is_repeated and (batch.opening or batch.is_spent):
            if batch.opening and fetch not in self._training_fetches:
                self._evaluation_fetches.add(fetch)
            self._drop_batch()
        elif batch.is_spent:
            self._drop_batch()
        elif is_repeated:
            self._batches_ahead += 1
        batch = self._batch
        batch.fetches.add(fetch)
        batch.feed = None if batch.pending else fetch
        if self.has_trained and fetch not in self._evaluation_fetches:
            self._begin()

    def exhausted(self) -> None:
        """The fetch got no batch. A step may still follow: some loaders are a batch ahead."""
        self._batch.is_spent = not self._batch.pending

    def calling(self, call: Call, in_train_mode: bool) -> None:
        if self._batch.has_backward and self._repeats(call):
            self._next_batch()
            self._batches_ahead = max(0, self._batches_ahead - 1)
        if self._batch.has_backward:
            self._calling_after_backward(call, in_train_mode)
        else:
            self._calling_before_backward(call, in_train_mode)

    def _repeats(self, call: Call) -> bool:
        """Whether a call is of the next batch. Where the loop fetches each one, it is another pass over this one."""
        batch = self._batch
        if not call.is_like_one_of(batch.trained):
            return False
        return batch.feed is None or self._batches_ahead > 0 or not share_a_loop(batch.feed.site, call.site)

    def _calling_before_backward(self, call: Call, in_train_mode: bool) -> None:
        batch = self._batch
        batch.opening.add(call)
        if not self.has_trained and self._ends_the_preparations(call, in_train_mode):
            self._drop_calls()
        batch.is_spent = not batch.builds_a_graph and self._is_evaluation(call, in_train_mode)
        if batch.is_spent:
            self._drop_calls()
        else:
            batch.pending[call] = in_train_mode
            self._begin()

    def _ends_the_preparations(self, call: Call, in_train_mode: bool) -> bool:
        """Whether the calls so far were a first evaluation of this model, or a trial before any loop."""
        pending = self._batch.pending
        if in_train_mode and any(other.callee == call.callee and not mode for other, mode in pending.items()):
            return True
        return bool(pending) and is_in_a_loop(call.site) and not any(is_in_a_loop(other.site) for other in pending)

    def _is_evaluation(self, call: Call, in_train_mode: bool) -> bool:
        """A teacher runs without gradients too, but does so in every step."""
        if not call.has_grad and self._batch.feed in self._evaluation_fetches:
            return True
        is_suspect = self.has_trained and self._may_be_evaluation(call, in_train_mode)
        return is_suspect and not call.is_like_one_of(self._usual_opening)

    def _may_be_evaluation(self, call: Call, in_train_mode: bool) -> bool:
        return not call.has_grad or (not in_train_mode and call.callee in self._trained_in_train_mode)

    def _calling_after_backward(self, call: Call, in_train_mode: bool) -> None:
        """A second pass, as of a GAN, or evaluation."""
        batch = self._batch
        if not batch.builds_a_graph and call not in self._led_to_backward:
            if self._may_be_evaluation(call, in_train_mode):
                self.pause()
            if not call.has_grad and not in_train_mode and call.callee in self._trained_in_train_mode:
                return
        batch.pending[call] = in_train_mode

    def backward_ended(self) -> None:
        batch = self._batch
        if not (self._is_open or batch.has_backward):  # as evaluation under an adversarial attack runs it
            return
        if not batch.has_backward:
            self._usual_opening = batch.opening
            self._training_fetches = batch.fetches
            self._evaluation_fetches -= batch.fetches
        self._trained_in_train_mode.update(
            call.callee for call, mode in batch.pending.items() if call.has_grad and mode
        )
        self._led_to_backward.update(batch.pending)
        batch.trained.update(batch.pending)
        batch.pending.clear()
        batch.is_spent = False
        batch.has_backward = self.has_trained = True

    def pause(self) -> None:
        """Something that is no training comes next, or the loop has ended."""
        if self._batch.has_backward:
            self._end()
            self._was_interrupted = True
        elif not self._batch.builds_a_graph:
            self._drop_calls()

    def _begin(self) -> None:
        if not self._is_open:
            if self._was_interrupted:
                self._steps.between_steps()
            self._is_open, self._was_interrupted = True, False
            self._steps.begin_step()

    def _end(self) -> None:
        if self._is_open:
            self._is_open = False
            self._steps.end_step()

    def _next_batch(self) -> None:
        self._end()
        self._batch = _Batch()

    def _drop_calls(self) -> None:
        self._batch.pending.clear()
        if self._is_open:
            self._steps.between_steps()
        self._is_open, self._was_interrupted = False, True

    def _drop_batch(self) -> None:
        self._drop_calls()
        self._batch, self._batches_ahead = _Batch(), 0
