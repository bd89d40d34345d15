"""Finding the steps of a training loop from its fetches, its calls of models, its backward passes and its updates.

A step is one batch. It begins with a fetch, or else with a model's call, and lasts until the next one does: at the
first fetch after backward, or when a call that led to backward comes again from the same place. Recording has to begin
before it is known what follows, so each guess is checked afterwards. A wrong one costs a step, and is not repeated.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from lightning_gpuprof.integrations.script.call_sites import CallSite, are_alternatives, is_in_a_loop, share_a_loop

_RECURS_WITHIN = 2  # steps; an evaluation comes less often
_MOST_REMEMBERED = 4096  # a loop may build a new module in each step


class ModelCall(NamedTuple):
    """An outermost call of a model. Its mode is no part of it: some loops forget to switch back after evaluation."""

    site: CallSite
    callee: int
    has_grad: bool


class _CallSet:
    """Calls, indexed so that no question takes longer with their number: a loop may call thousands of layers."""

    def __init__(self) -> None:
        self.sites: set[CallSite] = set()
        self._sites_by_callee: dict[tuple[int, bool], set[CallSite]] = {}

    def __bool__(self) -> bool:
        return bool(self.sites)

    def add(self, call: ModelCall) -> None:
        self.sites.add(call.site)
        self._sites_by_callee.setdefault((call.callee, call.has_grad), set()).add(call.site)

    def has_one_like(self, call: ModelCall) -> bool:
        """Whether it has the call, or one that stands for it in another branch, as with and without ``no_sync``."""
        sites = self._sites_by_callee.get((call.callee, call.has_grad), ())
        return call.site in sites or any(are_alternatives(site, call.site) for site in sites)


@dataclass(slots=True)
class _PendingCalls:
    """The step's calls that no backward has followed yet."""

    calls: dict[ModelCall, bool] = field(default_factory=dict)  # each with its model's ``training`` flag
    first_with_grad: ModelCall | None = None
    in_eval_mode: set[int] = field(default_factory=set)  # the callees that were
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


Fetch = tuple[CallSite, int]  # with the id of its dataset


class StepListener(Protocol):
    """What is told of the steps."""

    def step_began(self) -> None: ...

    def step_ended(self, is_broken: bool) -> None: ...

    def step_paused(self) -> None:
        """It seems to have ended, and something else to come next."""

    def step_went_on(self) -> None:
        """After all, so its figures lack a part."""

    def no_step(self, activity: str) -> None:
        """Drop the step that has begun, if any. What has run since the last one was this."""

    def is_given_the_batch(self, if_new: bool) -> bool:
        """Whether the latest call is given a tensor that the step has fetched or begun with, or a doubted call had.

        `if_new` leaves out those that the step before had too.
        """


@dataclass(slots=True)
class _BatchState:
    """What has happened since the last batch was done with. Calls come with their model's ``training`` flag."""

    fetches: set[Fetch] = field(default_factory=set)
    feed: Fetch | None = None  # the fetch that came last before the first call
    opening: _CallSet = field(default_factory=_CallSet)  # all calls before the first backward, dropped ones too
    pending: _PendingCalls = field(default_factory=_PendingCalls)
    doubted: dict[ModelCall, bool] | None = None  # the calls since the step was paused; None until it is
    doubts_loop: bool = False  # one of them came twice
    trained: _CallSet = field(default_factory=_CallSet)  # those that a backward has followed
    closure: CallSite | None = None  # of the optimizer's step that runs the passes
    has_backward: bool = False
    is_spent: bool = False  # its loader was empty, or it was evaluation
    is_unproven: bool = False  # a call was taken on trust, and nothing has followed it
    has_repeats: bool = False  # a call with gradients came again before any backward

    @property
    def builds_a_graph(self) -> bool:
        return self.pending.first_with_grad is not None


class StepFinder:
    """Turns a loop's events into steps.

    Attributes:
        is_open: Whether a step is running.
        has_trained: Whether any has run backward.
        adds_losses: Whether one backward pass is known to serve several batches.
        is_repeat: Whether the latest call has begun the first pass again.
    """

    def __init__(self, steps: StepListener) -> None:
        self.is_open = self.has_trained = self.adds_losses = self.is_repeat = False
        self._steps = steps
        self._batch = _BatchState()
        self._batches = 0  # that are done with
        self._is_fed = False  # a batch that trained has been fetched
        self._is_between_fetched_steps = False  # the next step will begin with a fetch
        self._batches_ahead = 0  # fetched in one go, and not yet used
        self._usual_opening = _CallSet()
        self._lead_to_backward: set[ModelCall] = set()
        self._of_the_step: set[ModelCall] = set()  # the other calls that are known to belong to it
        self._openers: set[ModelCall] = (
            set()
        )  # with no loader: those that come before the first pass, perhaps not always
        self._last_doubted: dict[ModelCall, int] = {}  # after which batch
        self._trained_in_train_mode: set[int] = set()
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
        """Whether the next step may turn out to begin with a call outside any step. Not if its batch is fetched."""
        return self._batch.has_backward or not self._is_fed

    @property
    def has_doubts(self) -> bool:
        return self._batch.is_unproven or self._batch.has_repeats or self._batches_ahead > 0

    @property
    def has_repeats(self) -> bool:
        """Whether the running step has begun its first pass again: it is unrolled, or the pass before has failed."""
        return self._batch.has_repeats and not self._batch.has_backward

    def can_rest_after(self, call: ModelCall) -> bool:
        """Whether the calls that follow the latest one, until the next fetch or backward, can change nothing."""
        if self.is_open:
            return call in self._lead_to_backward and call not in self._openers
        return self._batch.feed in self._evaluation_fetches and self._is_between_fetched_steps

    def fetching(self, fetch: Fetch) -> None:
        batch, is_repeated = self._batch, fetch in self._batch.fetches
        if batch.has_backward:
            if not self._is_fed:
                self.pause()
            self._is_between_fetched_steps = batch.feed is not None and len(batch.fetches) == 1
            self._next_batch()
            self._batches_ahead = 0
        elif is_repeated and batch.builds_a_graph and fetch in self._training_fetches:
            self._next_batch(is_broken=not self.adds_losses)
        elif batch.is_spent or (batch.opening and (is_repeated or self._ends_an_evaluation(fetch))):
            if is_repeated and batch.opening and fetch not in self._training_fetches:
                self._evaluation_fetches.add(fetch)
            self._drop_calls("evaluation" if batch.opening else "other")
            self._batch, self._batches_ahead = _BatchState(), 0
        elif is_repeated:
            self._batches_ahead += 1
        elif batch.fetches:
            self._is_between_fetched_steps = False  # a batch is waiting for its turn
        batch = self._batch
        batch.fetches.add(fetch)
        batch.feed = None if batch.pending else fetch
        if fetch in self._evaluation_fetches and not batch.builds_a_graph:
            self._drop_calls("evaluation")
        elif self.has_trained:
            self._begin()

    def _ends_an_evaluation(self, fetch: Fetch) -> bool:
        """One that was cut short, and built graphs."""
        return fetch in self._training_fetches and self._batch.feed in self._evaluation_fetches

    def exhausted(self) -> None:
        """The fetch got no batch. A step may still follow: some loaders are a batch ahead."""
        self._batch.is_spent = not self._batch.pending

    def calling(self, call: ModelCall, in_train_mode: bool) -> None:
        self.is_repeat = False
        if self._batch.has_backward and self._repeats(call):
            doubted = self._batch.pending.calls if self._batch.is_unproven else self._batch.doubted
            if doubted and not self._is_fed:
                self._learn_openers(doubted)
            self._next_batch()
            self._batches_ahead = max(0, self._batches_ahead - 1)
        if self._batch.has_backward:
            self._calling_after_backward(call, in_train_mode)
        else:
            self._calling_before_backward(call, in_train_mode)

    def running_closure(self, call: ModelCall) -> None:
        """An optimizer's step begins a step as a model's call does, and all the passes in it are that step's."""
        self.calling(call, True)
        self._batch.closure = self._batch.closure or call.site

    def _repeats(self, call: ModelCall) -> bool:
        """Whether a call is of the next batch. Where the loop fetches each one, it is another pass over this one."""
        batch = self._batch
        if call in self._openers:
            return True
        if not (batch.trained.has_one_like(call) or self._is_of_a_new_model(call)) or self._is_in_closure(call):
            return False
        return batch.feed is None or self._batches_ahead > 0 or not share_a_loop(batch.feed[0], call.site)

    def _is_of_a_new_model(self, call: ModelCall) -> bool:
        """One that has taken the place of the last. Those that a line calls in turn are known from the first batch."""
        is_new = self._batches > 0 and call.has_grad and call not in self._lead_to_backward
        return is_new and call.site in self._batch.trained.sites

    def _learn_openers(self, doubted: dict[ModelCall, bool]) -> None:
        """With no fetch to go by, a call before forward looks like one after the last step, until forward comes."""
        is_same_batch = self._steps.is_given_the_batch(if_new=True)
        for call, in_train_mode in () if self._batch.doubts_loop else doubted.items():
            is_like_evaluation = self._is_switched(call, in_train_mode) and not call.has_grad
            recurs = self._batches - self._last_doubted.get(call, -_RECURS_WITHIN - 1) <= _RECURS_WITHIN
            if is_same_batch or (recurs and not is_like_evaluation):
                self._learn(self._openers, {call: in_train_mode})
        self._last_doubted = dict.fromkeys(doubted, self._batches)

    def _is_in_closure(self, call: ModelCall) -> bool:
        closure = self._batch.closure
        return closure is not None and len(call.site) > len(closure) and call.site[: len(closure)] == closure

    def _calling_before_backward(self, call: ModelCall, in_train_mode: bool) -> None:
        batch = self._batch
        if batch.is_spent and not self._is_fed and call in self._lead_to_backward:  # only evaluation has a loader
            self._drop_calls("evaluation")
            batch = self._batch = _BatchState()
        batch.opening.add(call)
        if not self.has_trained and self._ends_the_preparations(call, in_train_mode):
            self._drop_calls("other")
        batch.is_spent = not batch.builds_a_graph and self._is_evaluation(call, in_train_mode)
        if batch.is_spent:
            self._drop_calls("evaluation")
            return
        self.is_repeat = call == batch.pending.first_with_grad
        batch.has_repeats |= self.is_repeat
        batch.pending.add(call, in_train_mode)
        self._begin()

    def _ends_the_preparations(self, call: ModelCall, in_train_mode: bool) -> bool:
        """Whether the calls so far were a first evaluation of this model, or a trial before any loop."""
        pending = self._batch.pending
        if in_train_mode and call.callee in pending.in_eval_mode:
            return True
        return bool(pending) and is_in_a_loop(call.site) and not pending.any_in_a_loop

    def _is_evaluation(self, call: ModelCall, in_train_mode: bool) -> bool:
        """Of a call that no other with gradients has come before."""
        feed, is_switched = self._batch.feed, self._is_switched(call, in_train_mode)
        if call.has_grad and not is_switched:
            return False
        if feed in self._evaluation_fetches and not call.has_grad:
            return True
        if not self.has_trained or call in self._openers or self._usual_opening.has_one_like(call):
            return False
        return feed not in self._training_fetches or (is_switched and not self._steps.is_given_the_batch(False))

    def _is_switched(self, call: ModelCall, in_train_mode: bool) -> bool:
        """Whether a model that trains is in eval mode. A teacher always is."""
        return not in_train_mode and call.callee in self._trained_in_train_mode

    def _calling_after_backward(self, call: ModelCall, in_train_mode: bool) -> None:
        """Another pass, as of a GAN; a look at the batch, as for its accuracy; or evaluation."""
        batch, is_switched = self._batch, self._is_switched(call, in_train_mode)
        is_known = batch.builds_a_graph or call in self._lead_to_backward or call in self._of_the_step
        if batch.doubted is None:
            # With no loader, a script may well evaluate on the very tensor that it trains on.
            if not is_known and self._steps.is_given_the_batch(if_new=is_switched and not batch.fetches):
                self._learn(self._of_the_step, {call: in_train_mode})
                is_known = True
            if is_known:
                batch.pending.add(call, in_train_mode)
                return
            if not self._batches and not is_switched:
                batch.is_unproven = True
                batch.pending.add(call, in_train_mode)
                return
        self.pause()
        assert batch.doubted is not None
        batch.doubts_loop |= call in batch.doubted
        batch.doubted[call] = in_train_mode
        self._steps.no_step("evaluation")

    def backward_ended(self) -> None:
        batch = self._batch
        if not (self.is_open or batch.has_backward):  # as evaluation under an adversarial attack runs it
            return
        if not batch.has_backward:
            self._usual_opening, self._training_fetches = batch.opening, batch.fetches
            self._is_fed |= bool(batch.fetches)
            if self._evaluation_fetches:
                self._evaluation_fetches -= batch.fetches
        calls = batch.pending.calls | (batch.doubted or {})
        if batch.doubted is not None:
            self._steps.step_went_on()
        if not self._lead_to_backward.issuperset(calls):
            self._learn(self._lead_to_backward, calls)
        for call, in_train_mode in calls.items():
            batch.trained.add(call)
            if call.has_grad and in_train_mode:
                self._trained_in_train_mode.add(call.callee)
        batch.pending = _PendingCalls()
        batch.is_spent = batch.is_unproven = False
        batch.has_backward = self.has_trained = True

    def updated(self) -> None:
        """What came between backward and the update was the step's, unless the model was in eval mode for it."""
        batch = self._batch
        batch.is_unproven = False
        if batch.has_backward and (batch.pending or batch.doubted is not None):
            calls = batch.pending.calls | (batch.doubted or {})
            self._learn(self._of_the_step, {c: m for c, m in calls.items() if not self._is_switched(c, m)})
            if batch.doubted is not None:
                self._steps.step_went_on()

    def _learn(self, known: set[ModelCall], calls: dict[ModelCall, bool]) -> None:
        if len(known) > _MOST_REMEMBERED:
            known.clear()
            self._trained_in_train_mode.clear()
        known.update(calls)

    def pause(self) -> None:
        """Something that is no training seems to come next, or the loop has ended."""
        batch = self._batch
        if batch.has_backward and batch.doubted is None:
            batch.doubted = {}
            if self.is_open:
                self.is_open = False
                self._steps.step_ended(True) if batch.is_unproven else self._steps.step_paused()
        elif not batch.has_backward and not batch.builds_a_graph:
            self._drop_calls("evaluation" if batch.opening else "other")

    def model_gone(self) -> None:
        """The next model's first call repeats none of the last one's. With no loader, nothing else ends the step."""
        if self._batch.has_backward and not self._batch.fetches:
            self.pause()
            self._next_batch()

    def _begin(self) -> None:
        if not self.is_open:
            self.is_open = True
            self._steps.step_began()

    def _next_batch(self, is_broken: bool = False) -> None:
        batch, self._batch, self._batches = self._batch, _BatchState(), self._batches + 1
        if self.is_open:
            self.is_open = False
            self._steps.step_ended(is_broken or batch.is_unproven)

    def _drop_calls(self, activity: str) -> None:
        self._batch.pending = _PendingCalls()
        self.is_open = self._batch.has_repeats = False
        self._steps.no_step(activity)


@dataclass(slots=True)
class _LoopEvent:
    key: Hashable  # None for one that is never routine
    tell: Callable[..., None]
    args: tuple[Any, ...]
    tells_calls: bool = True  # afterwards


class StepCache:
    """Spares the finder the steps that are like the last two, as judging each event costs a small step some percent.

    The finder stays as such a step leaves it. At the first event that differs, it is told of that step's so far.

    Attributes:
        expected: The key of the event that comes next; None while the finder is told of each.
        position: That event's place in the step.
    """

    def __init__(self, is_whole: Callable[[], bool]) -> None:
        """`is_whole` says whether the finder's step would count if it ended now."""
        self._is_whole = is_whole
        self.expected: Hashable = None
        self.position, self.is_replaying = 0, False
        self._events: list[_LoopEvent] = []  # of the running step
        self._usual: list[_LoopEvent] = []  # of the one before
        self._may_begin = False

    def tell(self, key: Hashable, tell: Callable[..., None], *args: Any) -> None:
        """Give the finder an event. If that ends a step like the one before it, the routine begins."""
        tell(*args)
        if len(self._events) < _MOST_REMEMBERED:
            self._events.append(_LoopEvent(key, tell, args))
        if self._may_begin and len(self._events) == len(self._usual):
            keys = [event.key for event in self._events]
            if None not in keys and keys == [event.key for event in self._usual] and self._is_whole():
                self.position, self.expected = 0, keys[0]

    def rest_after_last(self) -> None:
        self._events[-1].tells_calls = False

    def step_began(self, may_begin: bool) -> None:
        self._usual, self._events, self._may_begin = self._events, [], may_begin

    def forget(self) -> None:
        self._usual, self._events, self._may_begin = [], [], False

    def advance(self) -> bool:
        """The expected event has come. Returns whether calls are of interest after it."""
        events = self._events
        event, self.position = events[self.position], (self.position + 1) % len(events)
        self.expected = events[self.position].key
        return event.tells_calls

    def leave(self) -> None:
        if self.expected is None:
            return
        so_far, self.expected, self.is_replaying = self._events[: self.position], None, True
        try:
            for event in so_far:
                event.tell(*event.args)
        finally:
            self.is_replaying = self._may_begin = False
        self._events = so_far or self._events
