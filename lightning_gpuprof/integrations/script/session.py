"""Profiling a plain loop, Fabric or Accelerate with no word from the script."""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Hashable
from pathlib import Path
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch import nn

from lightning_gpuprof.capture import observer
from lightning_gpuprof.capture.device import device_of, is_capturing_graph
from lightning_gpuprof.capture.recording import RunInfo
from lightning_gpuprof.capture.session import Session, guarded
from lightning_gpuprof.capture.step.autograd_graph import reaches_before
from lightning_gpuprof.capture.step_stats import StepStats
from lightning_gpuprof.capture.timers import check_timer
from lightning_gpuprof.config import Options
from lightning_gpuprof.integrations import final_report
from lightning_gpuprof.integrations.loggers import Loggers, LoopLoggers
from lightning_gpuprof.integrations.script.call_sites import line_of, site_of
from lightning_gpuprof.integrations.script.models import ScriptModels, SeenModel
from lightning_gpuprof.integrations.script.step_finder import ModelCall, StepCache, StepFinder
from lightning_gpuprof.launcher.run_program import stop_attaching
from lightning_gpuprof.result import Profile
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.torch_internals import autograd, module_calls, module_parts, tensors
from lightning_gpuprof.torch_internals.loaders import Feed
from lightning_gpuprof.torch_internals.tensors import first_tensors

_BEFORE_OTHER_FINALIZERS = 100
_BACKWARD = "backward"
_MOST_TENSORS = 64
_OPEN_ENDED = Note(
    "open-ended-step",
    "No step followed the last recorded one, so its figures include whatever the script did after its loop. "
    "Select earlier steps.",
)


class _ThreadLoop(threading.local):
    """What one thread has done so far."""

    def __init__(self, session: "ScriptSession") -> None:
        self.finder = StepFinder(session)
        self.began_ns = 0  # of the running step
        self.sightings: dict[SeenModel, None] = {}  # of the models that it calls, until backward shows that it trains
        self.trained_functions: set[int] = set()
        self.called: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # with gradients
        self.lifetime: object = None


class _ThreadSentinel:
    """Kept in a thread's local storage, it dies with that thread."""


class ScriptSession(Session):
    """Finds the steps and the models of whatever loop this process runs, and reports as the process ends.

    Where several threads train, it follows the first to run backward, and keeps the others' models out of the tree.

    Attributes:
        result: The profile, once it is over.
    """

    _finds_steps = True

    def __init__(self, options: Options) -> None:
        self.result: Profile | None = None
        self._models, self._loggers = ScriptModels(), Loggers()
        self._here = _ThreadLoop(self)
        self._routine = StepCache(lambda: self._finder.is_past_backward and not self._finder.has_doubts)
        self._vacancy = threading.Lock()  # the thread that we follow takes it, for good
        self._pid: int | None = None  # of the process that trains, until it has reported
        self._foreign_left_out = 0
        self._lacks_a_model = True
        self._batch: list[weakref.ref[torch.Tensor]] = []  # what the step has fetched, and begun with
        self._earlier_batch: list[weakref.ref[torch.Tensor]] = []
        self._caller: FrameType | None = None  # of the call that is being judged
        self._first_node = self._last_repeat = 0  # the first nodes of the step, and of a pass that it began again
        self._has_dropped_a_graph = self._drops_passes = False
        super().__init__(options, options.stages[0])
        self.observer.tell_calls()

    @guarded
    def _install(self) -> None:
        autograd.ENGINE.require()
        module_parts.CHILDREN.require()
        super()._install()

    def _is_for_the_finder(self) -> bool:
        """Not the events of another thread, a loader's worker, an estimate, or what a CUDA graph captures."""
        if not self.is_running:
            if torch.utils.data.get_worker_info() is not None:
                self.observer.silence()
                return False
        elif self.observer.thread != get_ident():
            return False
        if (self.recorder is None and observer.active() is not None) or is_capturing_graph():
            return False
        self._routine.leave()
        return True

    def _is_routine(self, key: Hashable) -> bool:
        """Whether an event is the next of the usual step, which then goes on without the finder."""
        routine = self._routine
        if routine.expected != key or get_ident() != self.observer.thread:
            return False
        if routine.position == 0:
            if self.step + 1 >= self._schedule.next_recorded:
                return False
            self.end_step()
            self.begin_step()
        self.observer.tells_calls = routine.advance()
        return True

    # What the observer says

    def fetching(self, feed: Feed, frame: FrameType) -> None:
        key = feed.source, frame.f_lasti
        if not self._is_routine(key) and self._is_for_the_finder():
            self._routine.tell(key, self._here.finder.fetching, (site_of(frame), feed.source))
            self.observer.tell_calls()

    def fetched(self, batch: Any) -> None:
        if self._routine.expected is None and len(self._batch) < _MOST_TENSORS:
            self._batch += map(weakref.ref, first_tensors([batch]))

    def exhausted(self) -> None:
        if self._is_for_the_finder():
            self._routine.tell(None, self._here.finder.exhausted)

    def calling(self, callee: Any, frame: FrameType) -> bool:
        has_grad = torch.is_grad_enabled()
        key = id(callee), has_grad, line_of(frame)
        if self._is_routine(key):
            return True
        here, is_module, sighting = self._here, isinstance(callee, nn.Module), None
        if is_module and has_grad and self.observer.thread != get_ident():
            here.called[id(callee)] = callee
        if is_module and self._models.is_known_to_lack_weights(callee):
            return False
        if not is_module and not has_grad and id(callee) not in here.trained_functions:
            return True
        if not self._is_for_the_finder():
            return True
        if is_module:
            self._drop_lost_models()
            if (sighting := self._models.sighting_of(callee, frame)) is None:
                return False
        else:
            here.trained_functions.add(id(callee))
        call, self._caller = ModelCall(site_of(frame), id(callee), has_grad), frame
        self._routine.tell(key, here.finder.calling, call, callee.training if is_module else True)
        self._caller = None
        if here.finder.is_repeat:
            self._last_repeat = autograd.next_sequence_number()
        if sighting is not None and not sighting.is_included:
            here.sightings[sighting] = None
        if self.in_step:
            self._follow_call(frame)
        elif here.finder.may_precede_a_step and len(self._batch) < _MOST_TENSORS:
            self._earlier_batch = self._earlier_batch or self._batch[:]
            self._batch += map(weakref.ref, first_tensors(module_calls.inputs_in(frame)[0]))
        if self.recorder is None and here.finder.can_rest_after(call):
            self.observer.tells_calls = False
            self._routine.rest_after_last()
        return True

    def _follow_call(self, frame: FrameType) -> None:
        if not self.observer.stats.passes and len(self._batch) < _MOST_TENSORS:
            self._batch += map(weakref.ref, first_tensors(module_calls.inputs_in(frame)[0]))
        if self.recorder is not None and self._include_models():
            self._models.fix_names()
            self.recording.add_new_layers()

    def running_closure(self, optimizer: Any, frame: FrameType) -> None:
        if self._is_for_the_finder():
            self._routine.tell(None, self._here.finder.running_closure, ModelCall(site_of(frame), id(optimizer), True))

    def backward_starting(self, roots: Any) -> None:
        if self._routine.expected is _BACKWARD and get_ident() == self.observer.thread:
            return
        here = self._here
        if self._is_for_the_finder() and not self.is_running and here.finder.is_open:
            self._follow()
        if self.observer.thread != get_ident():
            self._models.foreign.update(here.called)
        elif self.in_step:
            self._check_passes(roots)

    def _check_passes(self, roots: Any) -> None:
        """A pass that no backward follows is no training. The graph shows whether this one follows earlier ones."""
        finder = self._finder
        if self._has_dropped_a_graph and not finder.adds_losses and not finder.has_backward:
            finder.adds_losses = reaches_before(roots, self._first_node)
        self._has_dropped_a_graph = False
        if not finder.has_repeats or self._drops_passes:
            return
        if reaches_before(roots, self._last_repeat):
            self._history.loads.counts_rows = False  # each pass may have had a batch of its own
        else:
            self._drops_passes = not finder.has_trained  # one that does so from the start may mean it
            self.observer.stats.has_failed = finder.has_trained

    def backward_ended(self) -> None:
        if not self._is_routine(_BACKWARD) and self._is_for_the_finder():
            self._routine.tell(_BACKWARD, self._here.finder.backward_ended)
            if self.is_running:
                self._include_models()
            self.observer.tell_calls()

    def updated(self) -> None:
        if self._routine.expected is None and self._is_for_the_finder():
            self._here.finder.updated()

    def saving(self) -> None:
        if self._is_for_the_finder():
            self._routine.tell(None, self._here.finder.pause)
            super().saving()

    # What the finder says

    def step_began(self) -> None:
        here = self._here
        if not self.is_running:
            here.began_ns = time.perf_counter_ns()
            # A thread in the background that calls a model without gradients may only be preparing batches.
            may_train = torch.is_grad_enabled() or threading.current_thread() is threading.main_thread()
            if may_train and self.options.steps is not None and self.options.steps[0][0] == 0:
                self._models.include_all_in_sight()
                self._follow()
        here.sightings.clear()
        if not self._routine.is_replaying:
            self._first_node = autograd.next_sequence_number()
            self._earlier_batch, self._batch = self._batch, []
            self.begin_step()
            self._routine.step_began(may_begin=self.is_running and self.recorder is None)

    def _begin_recording(self) -> None:
        self._models.fix_names()
        super()._begin_recording()

    def step_ended(self, is_broken: bool) -> None:
        if self.in_step and not self._routine.is_replaying:
            self._has_dropped_a_graph |= is_broken
            self.observer.stats.has_failed |= is_broken
            self.observer.marks_work &= not self.observer.stats.batches
            self.end_step()

    def step_paused(self) -> None:
        if self.in_step:
            self.observer.stats.wait_ns = None if self.observer.marks_work else self.observer.stats.wait_ns
            self.end_step(is_certain=False)
            self.activity = "other"

    def step_went_on(self) -> None:
        if self.is_running:
            self.withdraw_step()

    def no_step(self, activity: str) -> None:
        self._has_dropped_a_graph = True
        self._routine.forget()
        if not self._here.finder.has_backward:  # else the step may still go on
            self._here.sightings.clear()
        if not self.is_running:
            self.observer.stats = StepStats()
        self.drop_step(activity)

    def is_given_the_batch(self, if_new: bool) -> bool:
        if self._caller is None or (if_new and not self._earlier_batch):
            return False
        inputs = first_tensors(module_calls.inputs_in(self._caller)[0])
        inputs = [tensor for tensor in inputs if not (if_new and _is_among(tensor, self._earlier_batch))]
        return any(_is_among(tensor, self._batch) for tensor in inputs)

    # Models

    def _drop_lost_models(self) -> None:
        """Those that the script has deleted, and those that turn out to hold another thread's."""
        models = self._models
        if not self.is_running:
            return
        if self._foreign_left_out != len(models.foreign):
            self._foreign_left_out = len(models.foreign)
            models.leave_out_foreign()
        if models.lost_any() and not models.trains:
            self._lacks_a_model = True
            self._here.finder.model_gone()

    def _include_models(self) -> bool:
        """Those that the step has called. Returns whether any is new."""
        is_new = self._models.include(self._here.sightings)
        self._here.sightings.clear()
        if self._lacks_a_model and not self._models.trains:  # a compiled function does not show which models it calls
            self._models.include_all_in_sight()
            is_new = True
        self._lacks_a_model = False
        return is_new

    def _model_device(self) -> torch.device:
        """Between the trials of a sweep there is no model to ask."""
        has_model = next(self._models.children(), None) is not None
        return device_of(self._models) if has_model else self.observer.device.torch_device

    # The beginning and the end

    def _follow(self) -> None:
        """Start with the calling thread's step. Report when this process ends, and follow none that it starts."""
        if not self._vacancy.acquire(blocking=False):
            return
        here, options, self._pid = self._here, self.options, os.getpid()
        under_way = here.began_ns, time.perf_counter_ns()
        atexit.register(self._conclude_at_exit)
        # A process that multiprocessing has forked ends without running `atexit`.
        multiprocessing.util.Finalize(None, self._conclude_at_exit, exitpriority=_BEFORE_OTHER_FINALIZERS)
        if threading.current_thread() is not threading.main_thread():  # it alone can stop its recording, as it ends
            here.lifetime = _ThreadSentinel()
            weakref.finalize(here.lifetime, self.finish).atexit = False
        stop_attaching()
        self._include_models()
        check_timer(options.timer, self._model_device())
        self._loggers = LoopLoggers(self, self._models, self.conclude)
        run = RunInfo(
            model=self._models,
            device=self._model_device,
            name=options.name or self._models.label,
            root=options.dirpath or Path("gpuprof").absolute(),
            steps_adjoin=True,
            on_trend=functools.partial(final_report.log_trend, self._loggers),
            conclude=self.conclude,
        )
        self._finder, self.observer.marks_work = here.finder, not self.observer.stats.batches
        self.start(run, under_way=under_way)
        self.begin_step()

    def finish(self, error: BaseException | None = None) -> None:
        if error is None and self.is_running:
            self._end_last_step()
        super().finish(error)

    @guarded
    def _end_last_step(self) -> None:
        """No step follows it, so it holds whatever the script did after its loop."""
        finder, self._stop, was_recording = self._finder, None, self.recorder is not None
        self._routine.leave()
        if finder.is_past_backward:
            self.step_paused()
            self.recording.unsaved += [_OPEN_ENDED] if was_recording else []
        if finder.has_backward and (last := self._history.last_step) is not None and last.counts_as == "steps":
            last.counts_as = "other"
        if not self.in_step:
            self.activity = "other"

    def conclude(self, error: BaseException | None = None) -> None:
        """Safe to repeat."""
        pid, self._pid = self._pid, None
        if pid == os.getpid():
            self.result = final_report.conclude(self, self._loggers, error) or final_report.open_run(self)
        elif pid is None:
            self.finish()

    def _conclude_at_exit(self) -> None:
        if self._pid == os.getpid():
            error = _fatal_error()
            self.conclude(error)
            if isinstance(error, KeyboardInterrupt):
                _keep_the_interrupts_exit_code()

    def give_way(self) -> None:
        """Another profiler takes over. What was seen of a warm-up before it is not worth a word."""
        if not self.has_recorded and not (self.is_running and self.recording.unsaved):
            self._pid = None
            self._release()
        self.conclude()


def _is_among(tensor: torch.Tensor, batch: list["weakref.ref[torch.Tensor]"]) -> bool:
    """Also as a view. The slices of one dataset share their base, so that alone says nothing."""
    base = tensors.base_of(tensor)
    return any(
        other is tensor
        or other is base
        or (base is not None and tensors.base_of(other) is base and other.storage_offset() == tensor.storage_offset())
        for reference in batch
        if (other := reference()) is not None
    )


def _keep_the_interrupts_exit_code() -> None:
    """Python ends by SIGINT only if the source text that it ran last was interrupted. Our report has run some since."""
    with contextlib.suppress(KeyboardInterrupt):
        exec("raise KeyboardInterrupt")


def _fatal_error() -> BaseException | None:
    """The exception that is ending this process, if any. torch's ``spawn`` turns it into an exit code."""
    error = getattr(sys, "last_value", None) or sys.exc_info()[1]
    return error.__context__ if isinstance(error, SystemExit) else error
