"""Finds the steps of a training loop from its fetches, its calls of models, its backward passes and its updates.

A step is one batch. It begins with a fetch, or else with a model's call, and lasts until the next step begins: at the
first fetch after backward, or when a call that led to backward comes again from the same place.

A call after backward may be a second pass, as in a GAN, a look at the batch, as for its accuracy, or an evaluation. If
it is unknown, the step is *paused*: it counts as ended, unless a backward or an update then shows that it went on.
Recording has to begin before it is known what follows, so each guess is checked afterwards. A wrong one costs one step,
and what it has taught keeps it from being made again.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from lightning_gpuprof.integrations.unedited.call_sites import CallSite, are_alternatives, is_in_a_loop, share_a_loop

_RECURS_WITHIN = 2  # a call that comes again within so many steps is part of them, as evaluation is rarer
_MOST_REMEMBERED = 4096  # a limit on what is learnt, as a loop may build a new module in each step


class ModelCall(NamedTuple):
    """An outermost call of a model. Its train or eval mode is left out, as some loops forget to switch back."""

    site: CallSite
    callee: int
    has_grad: bool


class _CallSet:
    """A set of calls, indexed so that lookups stay fast when a loop calls thousands of layers one by one."""

    def __init__(self) -> None:
        self.sites: set[CallSite] = set()
        self._sites_by_callee: dict[tuple[int, bool], set[CallSite]] = {}

    def __bool__(self) -> bool:
        return bool(self.sites)

    def add(self, call: ModelCall) -> None:
        self.sites.add(call.site)
        self._sites_by_callee.setdefault((call.callee, call.has_grad), set()).add(call.site)

    def has_one_like(self, call: ModelCall) -> bool:
        """Whether it has this call, or the same one in another branch, as with and without ``no_sync``."""
        sites = self._sites_by_callee.get((call.callee, call.has_grad), ())
        return call.site in sites or any(are_alternatives(site, call.site) for site in sites)


@dataclass(slots=True)
class _PendingCalls:
    """The step's calls that no backward has followed yet."""

    calls: dict[ModelCall, bool] = field(default_factory=dict)  # each with its model's ``training`` flag
    first_with_grad: ModelCall | None = None
    in_eval_mode: set[int] = field(default_factory=set)  # the ids of the models that were called in eval mode
    any_in_a_loop: bool = False

    def __bool__(self) -> bool:
        return bool(self.calls)

    def add(self, call: ModelCall, in_train_mode: bool) -> None:
        self.calls[call] = in_train_mode
        if call.has_grad and self.first_with_grad is None:
            self.first_with_grad = call
        if not in_train_mode:
            self.in_eval_mode.add(call.callee)
        self.any_in_a_loop = self.any_in_a_loop or is_in_a_loop(call.site)


Fetch = tuple[CallSite, int]  # where a loader is asked for a batch, and the id of its dataset


class StepListener(Protocol):
    """Hears from the finder where steps begin and end. `session.ScriptSession` implements it."""

    def step_began(self) -> None: ...

    def step_ended(self, is_broken: bool) -> None:
        """A broken step is not counted, since it is not known to have trained."""

    def step_paused(self) -> None:
        """The step seems to have ended, and something other than a step seems to come next."""

    def step_resumed(self) -> None:
        """The paused step has gone on after all, so its figures lack a part."""

    def no_step(self, activity: str) -> None:
        """Drop the step that has begun, if any. The time since the last one went into this activity."""

    def call_uses_the_batch(self, if_new: bool) -> bool:
        """Whether the latest call gets a tensor of the current batch.

        Those are the tensors that the step has fetched or begun with, and the inputs of calls in its pause. With
        `if_new`, tensors that the step before had too do not count.
        """


@dataclass(slots=True)
class _BatchState:
    """What has happened since the last batch was finished."""

    fetches: set[Fetch] = field(default_factory=set)
    last_fetch: Fetch | None = None  # the fetch that came last before the first call
    early_calls: _CallSet = field(default_factory=_CallSet)  # all calls before the first backward, dropped ones too
    pending: _PendingCalls = field(default_factory=_PendingCalls)
    paused_calls: dict[ModelCall, bool] | None = None  # the calls since the step was paused; None until it is
    loops_in_pause: bool = False  # one of those came twice, as in an evaluation's loop
    trained_calls: _CallSet = field(default_factory=_CallSet)  # the calls that a backward has followed
    closure: CallSite | None = None  # where an optimizer's step was called, if it runs the passes itself
    has_backward: bool = False
    is_no_training: bool = False  # its loader was empty, or it was evaluation
    has_assumed_call: bool = False  # a call after backward was assumed to train, and nothing has confirmed that
    has_repeats: bool = False  # a call with gradients came again before any backward

    @property
    def builds_a_graph(self) -> bool:
        return self.pending.first_with_grad is not None


class StepFinder:
    """Turns one thread's events into steps, and tells its listener of them.

    Attributes:
        is_open: Whether a step is running.
        has_trained: Whether any step has run backward.
        adds_losses: Whether one backward pass is known to serve several batches. The listener sets this.
        is_repeat: Whether the latest call has begun the step's first pass again.
    """

    def __init__(self, listener: StepListener) -> None:
        self.is_open = self.has_trained = self.adds_losses = self.is_repeat = False
        self._listener = listener
        self._batch = _BatchState()
        self._finished_batches = 0
        self._uses_a_loader = False  # some batch that has trained came from a fetch
        self._is_between_fetched_steps = False  # the next step will begin with a fetch
        self._batches_ahead = 0  # that were fetched in one go, and are not used yet

        # What earlier batches have taught us about the loop's calls and fetches.
        self._usual_early_calls = _CallSet()  # the last training batch's calls before its backward
        self._training_calls: set[ModelCall] = set()  # those that a backward has followed
        self._other_step_calls: set[ModelCall] = set()  # those that belong to a step, though no backward follows
        self._opening_calls: set[ModelCall] = set()  # without a loader: those that may come before a step's forward
        self._last_seen_in_pause: dict[ModelCall, int] = {}  # the batch after which each call came
        self._trained_in_train_mode: set[int] = set()  # the ids of such models
        self._training_fetches: set[Fetch] = set()
        self._evaluation_fetches: set[Fetch] = set()

    @property
    def has_backward(self) -> bool:
        """Whether the latest batch has had a backward pass."""
        return self._batch.has_backward

    @property
    def is_past_backward(self) -> bool:
        """Whether a step is running that has had a backward pass, and so will count."""
        return self.is_open and self._batch.has_backward

    @property
    def may_precede_a_step(self) -> bool:
        """Whether a call outside any step may turn out to open the next one. It cannot if that begins with a fetch."""
        return self._batch.has_backward or not self._uses_a_loader

    @property
    def is_uncertain(self) -> bool:
        """Whether later events may still change what the running step is taken for."""
        return self._batch.has_assumed_call or self._batch.has_repeats or self._batches_ahead > 0

    @property
    def has_repeats(self) -> bool:
        """Whether the running step has begun its first pass again: it is unrolled, or the pass before has failed."""
        return self._batch.has_repeats and not self._batch.has_backward

    def can_skip_calls_after(self, call: ModelCall) -> bool:
        """Whether the calls that follow the latest one, until the next fetch or backward, can change nothing."""
        if self.is_open:
            return call in self._training_calls and call not in self._opening_calls
        return self._batch.last_fetch in self._evaluation_fetches and self._is_between_fetched_steps

    def fetching(self, fetch: Fetch) -> None:
        """A loader is asked for a batch. What that means depends on what has happened since the last batch."""
        batch, is_repeated = self._batch, fetch in self._batch.fetches
        if batch.has_backward:  # the usual case: this begins the next step
            if not self._uses_a_loader:
                self.pause()
            self._is_between_fetched_steps = batch.last_fetch is not None and len(batch.fetches) == 1
            self._next_batch()
            self._batches_ahead = 0
        elif is_repeated and batch.builds_a_graph and fetch in self._training_fetches:
            # The last batch had no backward: it was skipped, or its loss is added to this one's.
            self._next_batch(is_broken=not self.adds_losses)
        elif batch.is_no_training or (batch.early_calls and (is_repeated or self._ends_an_evaluation(fetch))):
            # What ran since the last fetch was no training.
            if is_repeated and batch.early_calls and fetch not in self._training_fetches:
                self._evaluation_fetches.add(fetch)
            self._drop_calls("evaluation" if batch.early_calls else "other")
            self._batch, self._batches_ahead = _BatchState(), 0
        elif is_repeated:  # several batches are fetched before the first is used
            self._batches_ahead += 1
        elif batch.fetches:
            self._is_between_fetched_steps = False  # a batch is waiting for its turn
        batch = self._batch
        batch.fetches.add(fetch)
        batch.last_fetch = None if batch.pending else fetch
        if fetch in self._evaluation_fetches and not batch.builds_a_graph:
            self._drop_calls("evaluation")
        elif self.has_trained:
            self._begin()

    def _ends_an_evaluation(self, fetch: Fetch) -> bool:
        """Whether the training's loader is back after an evaluation that was cut short and ran with gradients."""
        return fetch in self._training_fetches and self._batch.last_fetch in self._evaluation_fetches

    def exhausted(self) -> None:
        """The fetch got no batch. A step may still follow, as some loaders run one batch ahead."""
        self._batch.is_no_training = not self._batch.pending

    def calling(self, call: ModelCall, in_train_mode: bool) -> None:
        """A model is about to run."""
        self.is_repeat = False
        if self._batch.has_backward and self._is_of_the_next_batch(call):
            paused_calls = self._batch.pending.calls if self._batch.has_assumed_call else self._batch.paused_calls
            if paused_calls and not self._uses_a_loader:
                self._learn_opening_calls(paused_calls)
            self._next_batch()
            self._batches_ahead = max(0, self._batches_ahead - 1)
        if self._batch.has_backward:
            self._calling_after_backward(call, in_train_mode)
        else:
            self._calling_before_backward(call, in_train_mode)

    def running_closure(self, call: ModelCall) -> None:
        """An optimizer is about to run a closure. That begins a step, and all passes inside belong to it."""
        self.calling(call, True)
        self._batch.closure = self._batch.closure or call.site

    def _is_of_the_next_batch(self, call: ModelCall) -> bool:
        """Whether a call after backward starts on a new batch. Inside the loop that fetches, it is one more pass."""
        batch = self._batch
        if call in self._opening_calls:
            return True
        if not (batch.trained_calls.has_one_like(call) or self._is_of_a_new_model(call)) or self._is_in_closure(call):
            return False
        return batch.last_fetch is None or self._batches_ahead > 0 or not share_a_loop(batch.last_fetch[0], call.site)

    def _is_of_a_new_model(self, call: ModelCall) -> bool:
        """Whether a line now calls a new model. The first batch would have shown if it calls several in turn."""
        is_new = self._finished_batches > 0 and call.has_grad and call not in self._training_calls
        return is_new and call.site in self._batch.trained_calls.sites

    def _learn_opening_calls(self, paused_calls: dict[ModelCall, bool]) -> None:
        """Decide which calls of a pause really opened the next step, such as a teacher's.

        Without a fetch to go by, those look like calls after the last step, until forward comes.
        """
        is_same_batch = self._listener.call_uses_the_batch(if_new=True)
        for call, in_train_mode in () if self._batch.loops_in_pause else paused_calls.items():
            is_like_evaluation = self._is_switched_to_eval(call, in_train_mode) and not call.has_grad
            recurs = self._finished_batches - self._last_seen_in_pause.get(call, -_RECURS_WITHIN - 1) <= _RECURS_WITHIN
            if is_same_batch or (recurs and not is_like_evaluation):
                self._learn(self._opening_calls, {call: in_train_mode})
        self._last_seen_in_pause = dict.fromkeys(paused_calls, self._finished_batches)

    def _is_in_closure(self, call: ModelCall) -> bool:
        closure = self._batch.closure
        return closure is not None and len(call.site) > len(closure) and call.site[: len(closure)] == closure

    def _calling_before_backward(self, call: ModelCall, in_train_mode: bool) -> None:
        """Begin the step with this call, or add it to the running one, unless it is an evaluation's."""
        batch = self._batch
        if batch.is_no_training and not self._uses_a_loader and call in self._training_calls:
            # Only the evaluation has a loader, so no fetch has told us that it is over.
            self._drop_calls("evaluation")
            batch = self._batch = _BatchState()
        batch.early_calls.add(call)
        if not self.has_trained and self._ends_the_preparations(call, in_train_mode):
            self._drop_calls("other")
        batch.is_no_training = not batch.builds_a_graph and self._is_evaluation(call, in_train_mode)
        if batch.is_no_training:
            self._drop_calls("evaluation")
            return
        self.is_repeat = call == batch.pending.first_with_grad
        batch.has_repeats |= self.is_repeat
        batch.pending.add(call, in_train_mode)
        self._begin()

    def _ends_the_preparations(self, call: ModelCall, in_train_mode: bool) -> bool:
        """Whether the calls so far were an evaluation before training, or a dry run before any loop."""
        pending = self._batch.pending
        if in_train_mode and call.callee in pending.in_eval_mode:
            return True
        return bool(pending) and is_in_a_loop(call.site) and not pending.any_in_a_loop

    def _is_evaluation(self, call: ModelCall, in_train_mode: bool) -> bool:
        """Whether a call is an evaluation's. This is asked only while the batch has had no call with gradients."""
        last_fetch, is_switched = self._batch.last_fetch, self._is_switched_to_eval(call, in_train_mode)
        if call.has_grad and not is_switched:
            return False
        if last_fetch in self._evaluation_fetches and not call.has_grad:
            return True
        if not self.has_trained or call in self._opening_calls or self._usual_early_calls.has_one_like(call):
            return False
        return last_fetch not in self._training_fetches or (
            is_switched and not self._listener.call_uses_the_batch(if_new=False)
        )

    def _is_switched_to_eval(self, call: ModelCall, in_train_mode: bool) -> bool:
        """Whether a model that usually trains is now in eval mode. A teacher is always in it, so does not count."""
        return not in_train_mode and call.callee in self._trained_in_train_mode

    def _calling_after_backward(self, call: ModelCall, in_train_mode: bool) -> None:
        """Keep the call in the step if it is known or uses the batch, and else pause the step."""
        batch, is_switched = self._batch, self._is_switched_to_eval(call, in_train_mode)
        is_known = batch.builds_a_graph or call in self._training_calls or call in self._other_step_calls
        if batch.paused_calls is None:
            # With no loader, a script may well evaluate on the very tensor that it trains on.
            if not is_known and self._listener.call_uses_the_batch(if_new=is_switched and not batch.fetches):
                self._learn(self._other_step_calls, {call: in_train_mode})
                is_known = True
            if is_known:
                batch.pending.add(call, in_train_mode)
                return
            if not self._finished_batches and not is_switched:
                batch.has_assumed_call = True
                batch.pending.add(call, in_train_mode)
                return
        self.pause()
        assert batch.paused_calls is not None
        batch.loops_in_pause |= call in batch.paused_calls
        batch.paused_calls[call] = in_train_mode
        self._listener.no_step("evaluation")

    def backward_ended(self) -> None:
        """A backward pass has ended, which proves that the calls before it were training."""
        batch = self._batch
        if not (self.is_open or batch.has_backward):  # an adversarial evaluation runs backward too
            return
        if not batch.has_backward:
            self._usual_early_calls, self._training_fetches = batch.early_calls, batch.fetches
            self._uses_a_loader |= bool(batch.fetches)
            if self._evaluation_fetches:
                self._evaluation_fetches -= batch.fetches
        calls = batch.pending.calls | (batch.paused_calls or {})
        if batch.paused_calls is not None:
            self._listener.step_resumed()
        if not self._training_calls.issuperset(calls):
            self._learn(self._training_calls, calls)
        for call, in_train_mode in calls.items():
            batch.trained_calls.add(call)
            if call.has_grad and in_train_mode:
                self._trained_in_train_mode.add(call.callee)
        batch.pending = _PendingCalls()
        batch.is_no_training = batch.has_assumed_call = False
        batch.has_backward = self.has_trained = True

    def updated(self) -> None:
        """An optimizer has stepped. The calls since backward belong to the step, but for those in eval mode."""
        batch = self._batch
        batch.has_assumed_call = False
        if batch.has_backward and (batch.pending or batch.paused_calls is not None):
            calls = batch.pending.calls | (batch.paused_calls or {})
            own = {call: mode for call, mode in calls.items() if not self._is_switched_to_eval(call, mode)}
            self._learn(self._other_step_calls, own)
            if batch.paused_calls is not None:
                self._listener.step_resumed()

    def _learn(self, known: set[ModelCall], calls: dict[ModelCall, bool]) -> None:
        if len(known) > _MOST_REMEMBERED:
            known.clear()
            self._trained_in_train_mode.clear()
        known.update(calls)

    def pause(self) -> None:
        """Something other than training seems to come next, such as a save, or the loop has ended."""
        batch = self._batch
        if batch.has_backward and batch.paused_calls is None:
            batch.paused_calls = {}
            if self.is_open:
                self.is_open = False
                if batch.has_assumed_call:
                    self._listener.step_ended(is_broken=True)
                else:
                    self._listener.step_paused()
        elif not batch.has_backward and not batch.builds_a_graph:
            self._drop_calls("evaluation" if batch.early_calls else "other")

    def model_gone(self) -> None:
        """The script has deleted its model. Without a loader, nothing else would end that model's last step."""
        if self._batch.has_backward and not self._batch.fetches:
            self.pause()
            self._next_batch()

    def _begin(self) -> None:
        if not self.is_open:
            self.is_open = True
            self._listener.step_began()

    def _next_batch(self, is_broken: bool = False) -> None:
        batch, self._batch, self._finished_batches = self._batch, _BatchState(), self._finished_batches + 1
        if self.is_open:
            self.is_open = False
            self._listener.step_ended(is_broken or batch.has_assumed_call)

    def _drop_calls(self, activity: str) -> None:
        self._batch.pending = _PendingCalls()
        self.is_open = self._batch.has_repeats = False
        self._listener.no_step(activity)


@dataclass(slots=True)
class _LoopEvent:
    key: Hashable  # None for an event that is never cached
    tell: Callable[..., None]
    args: tuple[Any, ...]
    tells_calls: bool = True  # whether the observer must report the calls that follow it


class StepCache:
    """Skips the finder while each step's events are the same as in the last two. Judging them costs some percent.

    Such a step would leave the finder as it found it. At the first event that differs, the finder is given the events
    of that step so far, and carries on from there.

    Attributes:
        expected: The key of the event that should come next; None while the finder gets every event.
        position: That event's index in the step.
        is_replaying: Whether the finder is catching up on events that the session has already acted on.
    """

    def __init__(self, is_whole: Callable[[], bool]) -> None:
        """`is_whole` says whether the finder's step would count if it ended now."""
        self._is_whole = is_whole
        self.expected: Hashable = None
        self.position, self.is_replaying = 0, False
        self._events: list[_LoopEvent] = []  # those of the running step
        self._usual: list[_LoopEvent] = []  # those of the step before
        self._may_begin = False

    def tell(self, key: Hashable, tell: Callable[..., None], *args: Any) -> None:
        """Give the finder an event by calling `tell`. If that completes a step like the last, skipping begins."""
        tell(*args)
        if len(self._events) < _MOST_REMEMBERED:
            self._events.append(_LoopEvent(key, tell, args))
        if self._may_begin and len(self._events) == len(self._usual):
            keys = [event.key for event in self._events]
            if None not in keys and keys == [event.key for event in self._usual] and self._is_whole():
                self.position, self.expected = 0, keys[0]

    def skip_calls_after_last(self) -> None:
        self._events[-1].tells_calls = False

    def step_began(self, may_begin: bool) -> None:
        self._usual, self._events, self._may_begin = self._events, [], may_begin

    def forget(self) -> None:
        self._usual, self._events, self._may_begin = [], [], False

    def advance(self) -> bool:
        """The expected event has come. Returns whether the observer must report the calls after it."""
        events = self._events
        event, self.position = events[self.position], (self.position + 1) % len(events)
        self.expected = events[self.position].key
        return event.tells_calls

    def leave(self) -> None:
        """Stop skipping, and replay to the finder the events of the running step that it has missed."""
        if self.expected is None:
            return
        so_far, self.expected, self.is_replaying = self._events[: self.position], None, True
        try:
            for event in so_far:
                event.tell(*event.args)
        finally:
            self.is_replaying = self._may_begin = False
        self._events = so_far or self._events
