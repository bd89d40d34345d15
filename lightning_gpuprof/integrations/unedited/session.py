"""The session for a plain loop, Fabric or Accelerate in an unedited script, which does not say where its steps are.

Events go from the observer to a `StepFinder`, which calls back with the steps that it finds. Module hooks slow each
layer, so they are in only until a step's forward pass has begun, and during an evaluation that has no loader of its
own.
"""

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
from lightning_gpuprof.integrations.unedited.call_sites import line_of, site_of
from lightning_gpuprof.integrations.unedited.models import ScriptModels, SeenModel
from lightning_gpuprof.integrations.unedited.step_finder import ModelCall, StepCache, StepFinder
from lightning_gpuprof.launcher.run_program import stop_attaching
from lightning_gpuprof.result import Profile
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.torch_internals import autograd, module_calls, module_parts, tensors
from lightning_gpuprof.torch_internals.loaders import Feed
from lightning_gpuprof.torch_internals.tensors import first_tensors

_BEFORE_OTHER_FINALIZERS = 100  # a priority for multiprocessing's clean-up
_BACKWARD = "backward"  # the step cache's key for the end of a backward pass
_MOST_TENSORS = 64  # of one batch, that are remembered
_OPEN_ENDED = Note(
    "open-ended-step",
    "No step followed the last recorded one, so its figures include whatever the script did after its loop. "
    "Select earlier steps.",
)


class _ThreadLoop(threading.local):
    """What one thread has done so far. Each has its own finder, until it is known which of them trains."""

    def __init__(self, session: "ScriptSession") -> None:
        self.finder = StepFinder(session)
        self.began_ns = 0  # when the running step began
        self.seen_models: dict[SeenModel, None] = {}  # called, but not yet shown by a backward to train
        self.trained_functions: set[int] = set()
        self.called: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # with gradients
        self.sentinel: object = None


class _ThreadSentinel:
    """An object in a thread's local storage, whose death tells us that the thread has ended."""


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
        self._step_cache = StepCache(lambda: self._finder.is_past_backward and not self._finder.is_uncertain)
        self._follow_lock = threading.Lock()  # the thread that we follow takes it, and never releases it
        self._pid: int | None = None  # of the process that trains, until it has reported
        self._other_threads_modules_seen = 0
        self._lacks_a_model = True
        self._batch: list[weakref.ref[torch.Tensor]] = []  # the tensors that the step has fetched or begun with
        self._earlier_batch: list[weakref.ref[torch.Tensor]] = []
        self._caller: FrameType | None = None  # the frame of the call that the finder is judging
        # Autograd's sequence numbers at the start of the step, and of the last pass that it began again.
        self._first_node = self._last_repeat = 0
        self._has_dropped_a_graph = self._drops_passes = False
        super().__init__(options, options.stages[0])
        self.observer.tell_calls()

    @guarded
    def _install(self) -> None:
        autograd.ENGINE.require()
        module_parts.CHILDREN.require()
        super()._install()

    def _is_for_the_finder(self) -> bool:
        """Whether the current event is the training loop's. If so, the step cache is left, to let the finder see it.

        Events of another thread, a loader's worker, an estimate or a CUDA graph's capture are not.
        """
        if not self.is_running:
            if torch.utils.data.get_worker_info() is not None:
                self.observer.silence()
                return False
        elif self.observer.thread != get_ident():
            return False
        if (self.recorder is None and observer.active() is not None) or is_capturing_graph():
            return False
        self._step_cache.leave()
        return True

    def _is_cached(self, key: Hashable) -> bool:
        """Whether an event is the one that the step cache expects. If so, it is handled here, without the finder."""
        cache = self._step_cache
        if cache.expected != key or get_ident() != self.observer.thread:
            return False
        if cache.position == 0:
            if self.step + 1 >= self._schedule.next_recorded:
                return False
            self.end_step()
            self.begin_step()
        self.observer.tells_calls = cache.advance()
        return True

    # Events from the observer

    def fetching(self, feed: Feed, frame: FrameType) -> None:
        key = feed.source, frame.f_lasti
        if not self._is_cached(key) and self._is_for_the_finder():
            self._step_cache.tell(key, self._here.finder.fetching, (site_of(frame), feed.source))
            self.observer.tell_calls()

    def fetched(self, batch: Any) -> None:
        if self._step_cache.expected is None and len(self._batch) < _MOST_TENSORS:
            self._batch += map(weakref.ref, first_tensors([batch]))

    def exhausted(self) -> None:
        if self._is_for_the_finder():
            self._step_cache.tell(None, self._here.finder.exhausted)

    def calling(self, callee: Any, frame: FrameType) -> bool:
        """Give the finder a call of a model or of compiled code. Returns whether to ignore the calls inside it."""
        has_grad = torch.is_grad_enabled()
        key = id(callee), has_grad, line_of(frame)
        if self._is_cached(key):
            return True
        here, is_module, seen = self._here, isinstance(callee, nn.Module), None
        if is_module and has_grad and self.observer.thread != get_ident():
            here.called[id(callee)] = callee
        if is_module and self._models.is_known_to_lack_weights(callee):
            return False
        if not is_module and not has_grad and id(callee) not in here.trained_functions:
            return True
        if not self._is_for_the_finder():
            return True
        if is_module:
            self._drop_stale_models()
            if (seen := self._models.whole_model_of(callee, frame)) is None:
                return False
        else:
            here.trained_functions.add(id(callee))
        call, self._caller = ModelCall(site_of(frame), id(callee), has_grad), frame
        self._step_cache.tell(key, here.finder.calling, call, callee.training if is_module else True)
        self._caller = None
        if here.finder.is_repeat:
            self._last_repeat = autograd.next_sequence_number()
        if seen is not None and not seen.is_included:
            here.seen_models[seen] = None
        if self.in_step:
            self._follow_call(frame)
        elif here.finder.may_precede_a_step and len(self._batch) < _MOST_TENSORS:
            self._earlier_batch = self._earlier_batch or self._batch[:]
            self._batch += map(weakref.ref, first_tensors(module_calls.inputs_in(frame)[0]))
        if self.recorder is None and here.finder.can_skip_calls_after(call):
            self.observer.tells_calls = False
            self._step_cache.skip_calls_after_last()
        return True

    def _follow_call(self, frame: FrameType) -> None:
        """Note the inputs of a step's first call, and add a new model to a step that is being recorded."""
        if not self.observer.stats.passes and len(self._batch) < _MOST_TENSORS:
            self._batch += map(weakref.ref, first_tensors(module_calls.inputs_in(frame)[0]))
        if self.recorder is not None and self._include_models():
            self._models.freeze_names()
            self.recording.add_new_layers()

    def running_closure(self, optimizer: Any, frame: FrameType) -> None:
        if self._is_for_the_finder():
            self._step_cache.tell(
                None, self._here.finder.running_closure, ModelCall(site_of(frame), id(optimizer), True)
            )

    def backward_starting(self, roots: Any) -> None:
        if self._step_cache.expected is _BACKWARD and get_ident() == self.observer.thread:
            return
        here = self._here
        if self._is_for_the_finder() and not self.is_running and here.finder.is_open:
            self._start_following()
        if self.observer.thread != get_ident():
            self._models.of_other_threads.update(here.called)
        elif self.in_step:
            self._check_passes(roots)

    def _check_passes(self, roots: Any) -> None:
        """Look in the autograd graph for whether this backward reaches earlier passes. If not, those did not train."""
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
        if not self._is_cached(_BACKWARD) and self._is_for_the_finder():
            self._step_cache.tell(_BACKWARD, self._here.finder.backward_ended)
            if self.is_running:
                self._include_models()
            self.observer.tell_calls()

    def updated(self) -> None:
        if self._step_cache.expected is None and self._is_for_the_finder():
            self._here.finder.updated()

    def saving(self) -> None:
        if self._is_for_the_finder():
            self._step_cache.tell(None, self._here.finder.pause)
            super().saving()

    # Events from the step finder

    def step_began(self) -> None:
        here = self._here
        if not self.is_running:
            here.began_ns = time.perf_counter_ns()
            # A thread in the background that calls a model without gradients may only be preparing batches.
            may_train = torch.is_grad_enabled() or threading.current_thread() is threading.main_thread()
            if may_train and self.options.steps is not None and self.options.steps[0][0] == 0:
                self._models.include_all_in_scope()
                self._start_following()
        here.seen_models.clear()
        if not self._step_cache.is_replaying:
            self._first_node = autograd.next_sequence_number()
            self._earlier_batch, self._batch = self._batch, []
            self.begin_step()
            self._step_cache.step_began(may_begin=self.is_running and self.recorder is None)

    def _begin_recording(self) -> None:
        self._models.freeze_names()
        super()._begin_recording()

    def step_ended(self, is_broken: bool) -> None:
        if self.in_step and not self._step_cache.is_replaying:
            self._has_dropped_a_graph |= is_broken
            self.observer.stats.has_failed |= is_broken
            self.observer.marks_work &= not self.observer.stats.batches
            self.end_step()

    def step_paused(self) -> None:
        if self.in_step:
            self.observer.stats.wait_ns = None if self.observer.marks_work else self.observer.stats.wait_ns
            self.end_step(is_certain=False)
            self.activity = "other"

    def step_resumed(self) -> None:
        if self.is_running:
            self.withdraw_step()

    def no_step(self, activity: str) -> None:
        self._has_dropped_a_graph = True
        self._step_cache.forget()
        if not self._here.finder.has_backward:  # else the step may still go on
            self._here.seen_models.clear()
        if not self.is_running:
            self.observer.stats = StepStats()
        self.drop_step(activity)

    def call_uses_the_batch(self, if_new: bool) -> bool:
        if self._caller is None or (if_new and not self._earlier_batch):
            return False
        inputs = first_tensors(module_calls.inputs_in(self._caller)[0])
        inputs = [tensor for tensor in inputs if not (if_new and _is_among(tensor, self._earlier_batch))]
        return any(_is_among(tensor, self._batch) for tensor in inputs)

    # Models

    def _drop_stale_models(self) -> None:
        """Drop the models that the script has deleted, and those that turn out to hold another thread's."""
        models = self._models
        if not self.is_running:
            return
        if self._other_threads_modules_seen != len(models.of_other_threads):
            self._other_threads_modules_seen = len(models.of_other_threads)
            models.drop_those_of_other_threads()
        if models.drop_deleted() and not models.trains:
            self._lacks_a_model = True
            self._here.finder.model_gone()

    def _include_models(self) -> bool:
        """Add the models that the step has called to the layer tree. Returns whether any is new."""
        is_new = self._models.include(self._here.seen_models)
        self._here.seen_models.clear()
        if self._lacks_a_model and not self._models.trains:  # a compiled function does not show which models it calls
            self._models.include_all_in_scope()
            is_new = True
        self._lacks_a_model = False
        return is_new

    def _model_device(self) -> torch.device:
        """The models' device, or else the last one known: between the runs of a sweep there is no model."""
        has_model = next(self._models.children(), None) is not None
        return device_of(self._models) if has_model else self.observer.device.torch_device

    # The beginning and the end

    def _start_following(self) -> None:
        """Start the run with the calling thread's step, and arrange for the report when this process ends.

        Only the first call does anything. Processes that this one starts from now on are not profiled.
        """
        if not self._follow_lock.acquire(blocking=False):
            return
        here, options, self._pid = self._here, self.options, os.getpid()
        under_way = here.began_ns, time.perf_counter_ns()
        atexit.register(self._conclude_at_exit)
        # A process that multiprocessing has forked ends without running `atexit`.
        multiprocessing.util.Finalize(None, self._conclude_at_exit, exitpriority=_BEFORE_OTHER_FINALIZERS)
        if threading.current_thread() is not threading.main_thread():  # only that thread can stop its recording
            here.sentinel = _ThreadSentinel()
            weakref.finalize(here.sentinel, self.finish).atexit = False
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
        """End the last step, and leave it out of the step time, as it holds all that ran after the loop."""
        finder, self._stop, was_recording = self._finder, None, self.recorder is not None
        self._step_cache.leave()
        if finder.is_past_backward:
            self.step_paused()
            self.recording.unsaved += [_OPEN_ENDED] if was_recording else []
        if finder.has_backward and (last := self._history.last_step) is not None and last.counts_as == "steps":
            last.counts_as = "other"
        if not self.in_step:
            self.activity = "other"

    def conclude(self, error: BaseException | None = None) -> None:
        """Finish the session and report it. Calling this again does nothing."""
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

    def step_aside(self) -> None:
        """Let another profiler take over. Steps that were not recorded, such as a warm-up, get no report."""
        if not self.has_recorded and not (self.is_running and self.recording.unsaved):
            self._pid = None
            self._release()
        self.conclude()


def _is_among(tensor: torch.Tensor, batch: list["weakref.ref[torch.Tensor]"]) -> bool:
    """Whether a tensor is one of the batch's, or a view of one. A dataset's slices differ only by offset."""
    base = tensors.base_of(tensor)
    return any(
        other is tensor
        or other is base
        or (base is not None and tensors.base_of(other) is base and other.storage_offset() == tensor.storage_offset())
        for reference in batch
        if (other := reference()) is not None
    )


def _keep_the_interrupts_exit_code() -> None:
    """Python ends by SIGINT only if the last source text that it ran was interrupted, and our report has run more."""
    with contextlib.suppress(KeyboardInterrupt):
        exec("raise KeyboardInterrupt")


def _fatal_error() -> BaseException | None:
    """The exception that is ending this process, if any. torch's ``spawn`` turns it into an exit code."""
    error = getattr(sys, "last_value", None) or sys.exc_info()[1]
    return error.__context__ if isinstance(error, SystemExit) else error
