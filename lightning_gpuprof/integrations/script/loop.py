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
from pathlib import Path
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch import nn

from lightning_gpuprof.capture import observer
from lightning_gpuprof.capture.batches import first_tensors
from lightning_gpuprof.capture.device import device_of, is_capturing_graph
from lightning_gpuprof.capture.recording import RunInfo
from lightning_gpuprof.capture.session import Session, guarded
from lightning_gpuprof.capture.step.autograd_graph import reaches_before
from lightning_gpuprof.capture.timers.choice import check_timer
from lightning_gpuprof.config import Options
from lightning_gpuprof.integrations import final_report
from lightning_gpuprof.integrations.loggers import Loggers, LoopLoggers
from lightning_gpuprof.integrations.script.call_sites import site_of
from lightning_gpuprof.integrations.script.models import Models, Sighting
from lightning_gpuprof.integrations.script.step_finder import Call, StepFinder
from lightning_gpuprof.nsight.run_program import stop_attaching
from lightning_gpuprof.result import Profile
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.torch_internals import autograd, module_calls, tensors
from lightning_gpuprof.torch_internals.loaders import Feed

_BEFORE_OTHER_FINALIZERS = 100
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
        self.sightings: set[Sighting] = set()  # of the models that it has called, until backward shows that it trains
        self.trained_functions: set[int] = set()
        self.called: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # with gradients
        self.lifetime: object = None


class _Lifetime:
    """Kept in a thread's local storage, it dies with that thread."""


class ScriptSession(Session):
    """Finds the steps and the models of whatever loop this process runs, and reports as the process ends.

    Where several threads train, it follows the first to run backward, and keeps the others' models out of the tree.

    Attributes:
        result: The profile, once it is over.
    """

    def __init__(self, options: Options) -> None:
        self.result: Profile | None = None
        self._models, self._loggers = Models(), Loggers()
        self._here = _ThreadLoop(self)
        self._vacancy = threading.Lock()  # the thread that we follow takes it, for good
        self._pid: int | None = None  # of the process that trains, until it has reported
        self._foreign_left_out = 0
        self._lacks_a_model = True
        self._batch: list[weakref.ref[torch.Tensor]] = []  # what the step has fetched, and began with
        self._inputs: list[torch.Tensor] = []  # of the call that is being judged
        self._first_node = self._last_repeat = 0  # the first nodes of the step, and of a pass that it began again
        self._has_dropped_a_graph = self._drops_passes = False
        super().__init__(options, options.stages[0])
        self.keep(self.observer.watching_checkpoints())
        self.keep(module_calls.room_for_hook_frames())
        self.observer.watch_calls(True)

    def _is_for_the_finder(self) -> bool:
        """Not the events of another thread, a loader's worker, an estimate, or what a CUDA graph captures."""
        if self._thread is None:
            if torch.utils.data.get_worker_info() is not None:
                self.observer.silence()
                return False
        elif self._thread != get_ident():
            return False
        return (self.recorder is not None or observer.active() is None) and not is_capturing_graph()

    # What the observer says

    def _rest(self) -> None:
        """The finder decides."""

    @guarded
    def fetching(self, feed: Feed, frame: FrameType) -> None:
        if self._is_for_the_finder():
            self._here.finder.fetching((site_of(frame), feed.source))
            self.observer.watch_calls(True)

    @guarded
    def fetched(self, feed: Feed, batch: Any, wait_ns: int) -> None:
        if self.in_step or get_ident() != self._thread:
            super().fetched(feed, batch, wait_ns)
        if batch is observer.NO_BATCH and self._is_for_the_finder():
            self._here.finder.exhausted()
        elif self.in_step and get_ident() == self._thread:
            self._batch += map(weakref.ref, first_tensors([batch]))

    def calling(self, callee: Any, frame: FrameType) -> bool:
        try:
            return self.is_over or self._calling(callee, frame)
        except Exception as error:
            self.give_up(error)
            return True

    def _calling(self, callee: Any, frame: FrameType) -> bool:
        here, is_module, has_grad = self._here, isinstance(callee, nn.Module), torch.is_grad_enabled()
        if is_module and has_grad and self._thread != get_ident():
            here.called[id(callee)] = callee
        if not self._is_for_the_finder():
            return True
        sighting = None
        if is_module:
            if self._thread is not None:
                self._drop_lost_models()
            if (sighting := self._models.sighting_of(callee, frame)) is None:
                return False
        elif has_grad:
            here.trained_functions.add(id(callee))
        elif id(callee) not in here.trained_functions:
            return True
        args, keywords = module_calls.inputs_in(frame)
        inputs = self._inputs = first_tensors([*args, *keywords.values()])
        call, finder = Call(site_of(frame), id(callee), has_grad), here.finder
        finder.calling(call, callee.training if is_module else True)
        self._inputs = []
        if finder.is_repeat:
            self._last_repeat = autograd.next_sequence_number()
        if sighting is not None and not sighting.is_included:
            here.sightings.add(sighting)
        if self.in_step:
            self._follow_call(inputs, keywords)
        if self.recorder is None and finder.can_rest_after(call) and not (self.in_step and self.wants_inputs):
            self.observer.watch_calls(False)
        return True

    def _follow_call(self, inputs: list[torch.Tensor], keywords: dict[str, Any]) -> None:
        if self.wants_inputs:
            self._batch += map(weakref.ref, inputs)
            self._note_tensors(inputs, keywords)
        if self.recorder is not None and self._include_models():
            self._models.fix_names()
            self.add_new_layers()

    @guarded
    def updating_with_closure(self, optimizer: Any, frame: FrameType) -> None:
        if self._is_for_the_finder():
            self._here.finder.running_closure(Call(site_of(frame), id(optimizer), True))

    @guarded
    def backward_starting(self, roots: Any, unscaled_loss: tuple[torch.Tensor, float] | None) -> None:
        here = self._here
        if self._thread is None and here.finder.is_open and self._is_for_the_finder():
            self._follow()
        if self._thread != get_ident():
            self._models.foreign.update(here.called)
        elif self.in_step:
            self._check_passes(roots)
            super().backward_starting(roots, unscaled_loss)

    def _check_passes(self, roots: Any) -> None:
        """A pass that no backward follows is no training. The graph shows whether this one follows earlier ones."""
        finder = self._here.finder
        if self._has_dropped_a_graph and not finder.adds_losses:
            finder.adds_losses = reaches_before(roots, self._first_node)
        self._has_dropped_a_graph = False
        if finder.has_repeats and not self._drops_passes and not reaches_before(roots, self._last_repeat):
            self._drops_passes = not finder.has_trained  # one that does so from the start may mean it
            self._so_far.has_failed = finder.has_trained

    @guarded
    def backward_ended(self, has_failed: bool) -> None:
        if self._is_for_the_finder():
            self._here.finder.backward_ended()
            if self._thread is not None:
                self._include_models()
                super().backward_ended(has_failed)
                self.observer.watch_calls(True)

    @guarded
    def updated(self) -> None:
        if self._is_for_the_finder():
            self._here.finder.updated()
        super().updated()

    @guarded
    def saving(self) -> None:
        if self._is_for_the_finder():
            self._here.finder.pause()
            super().saving()

    # What the finder says

    def step_began(self) -> None:
        here = self._here
        if self._thread is None:
            here.began_ns = time.perf_counter_ns()
            # A thread in the background that calls a model without gradients may only be preparing batches.
            may_train = torch.is_grad_enabled() or threading.current_thread() is threading.main_thread()
            if may_train and self.options.steps is not None and self.options.steps[0][0] == 0:
                self._models.include_all_in_sight()
                self._follow()
        self._first_node, self._batch = autograd.next_sequence_number(), []
        here.sightings.clear()
        self.begin_step()

    def _begin_recording(self) -> None:
        self._models.fix_names()
        super()._begin_recording()

    def step_ended(self, is_broken: bool) -> None:
        self._has_dropped_a_graph |= is_broken
        if self.in_step:
            self._end_step(False, None, is_broken)

    def step_paused(self) -> None:
        if self.in_step:
            self._end_step(False, None, False, is_certain=False)
            self.activity = "other"

    def step_went_on(self) -> None:
        if self._thread is not None:
            self.withdraw_step()

    def no_step(self, activity: str) -> None:
        self._has_dropped_a_graph = True
        if not self._here.finder.has_backward:  # else the step may still go on
            self._here.sightings.clear()
        self.drop_step(activity)

    def is_given_the_batch(self) -> bool:
        batch = [_base_of(tensor) for reference in self._batch if (tensor := reference()) is not None]
        return not set(map(id, batch)).isdisjoint(id(_base_of(tensor)) for tensor in self._inputs)

    # Models

    def _drop_lost_models(self) -> None:
        """Those that the script has deleted, and those that turn out to hold another thread's."""
        models = self._models
        if self._foreign_left_out != len(models.foreign):
            self._foreign_left_out = len(models.foreign)
            models.leave_out_foreign()
        if models.lost_any() and not models.trains:
            self._lacks_a_model = True
            self._here.finder.model_gone()

    def _include_models(self) -> bool:
        """Those that the step has called. Returns whether any is new."""
        sightings, is_new = self._here.sightings, False
        while sightings:
            is_new |= self._models.include(sightings.pop())
        if self._lacks_a_model and not self._models.trains:  # a compiled function does not show which models it calls
            self._models.include_all_in_sight()
            is_new = True
        self._lacks_a_model = False
        return is_new

    def _model_device(self) -> torch.device:
        """Between the trials of a sweep there is no model to ask."""
        has_model = next(self._models.children(), None) is not None
        return device_of(self._models) if has_model else self._device.torch_device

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
            here.lifetime = _Lifetime()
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
        self._finder = here.finder
        self.start(run, under_way=under_way)
        self.begin_step()

    def finish(self, error: BaseException | None = None) -> None:
        if error is None and self.is_running:
            self._end_last_step()
        super().finish(error)

    @guarded
    def _end_last_step(self) -> None:
        """No step follows it, so it holds whatever the script did after its loop."""
        finder, self._stop = self._finder, None
        if finder.is_past_backward and self.recorder is not None:
            self.add_note(_OPEN_ENDED)
        if finder.is_past_backward:
            self.step_paused()
        if finder.has_backward and (lap := self._history.last_lap) is not None and lap.activity == "steps":
            lap.activity = "other"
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
        if not self.has_recorded and not self._unconfirmed:
            self._pid = None
            self._release()
        self.conclude()


def _base_of(tensor: torch.Tensor) -> torch.Tensor:
    base = tensors.base_of(tensor)
    return tensor if base is None else base


def _keep_the_interrupts_exit_code() -> None:
    """Python ends by SIGINT only if the source text that it ran last was interrupted. Our report has run some since."""
    with contextlib.suppress(KeyboardInterrupt):
        exec("raise KeyboardInterrupt")


def _fatal_error() -> BaseException | None:
    """The exception that is ending this process, if any. torch's ``spawn`` turns it into an exit code."""
    error = getattr(sys, "last_value", None) or sys.exc_info()[1]
    return error.__context__ if isinstance(error, SystemExit) else error
