"""Profiling a plain loop, Fabric or Accelerate with no word from the script."""

import atexit
import contextlib
import dataclasses
import functools
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, Concatenate, ParamSpec

import torch
from torch import nn

from lightning_gpuprof.capture.compile_events import CompileEvents
from lightning_gpuprof.capture.device import Device, device_for, device_of
from lightning_gpuprof.capture.faults import warn_stopped
from lightning_gpuprof.capture.ranks import Ranks
from lightning_gpuprof.capture.session import Session
from lightning_gpuprof.capture.step import hooks
from lightning_gpuprof.config import Options
from lightning_gpuprof.integrations.loop_loggers import with_loggers
from lightning_gpuprof.integrations.step_counter import LoopInfo, StepCounter
from lightning_gpuprof.integrations.unedited import models
from lightning_gpuprof.integrations.unedited.call_sites import site_of
from lightning_gpuprof.integrations.unedited.step_finder import Call, Fetch, StepFinder, Steps
from lightning_gpuprof.nsight.run_program import stop_attaching
from lightning_gpuprof.result import Profile
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.selection import Plan
from lightning_gpuprof.torch_internals.loop_events import Listener, LoopEvents

_P = ParamSpec("_P")
_BEFORE_OTHER_FINALIZERS = 100
_OPEN_ENDED = Note(
    "open-ended-step",
    "No step followed the last recorded one, so its figures include whatever the script did after its loop. "
    "Select earlier steps.",
)


def _event(method: Callable[Concatenate["WatchedLoop", _P], None]) -> Callable[Concatenate["WatchedLoop", _P], None]:
    """Let only this process's own events in, and no fault of ours out."""

    @functools.wraps(method)
    def call(loop: "WatchedLoop", /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        try:
            if loop._is_of_the_loop():
                method(loop, *args, **kwargs)
        except Exception as error:
            loop.finish(error)
            warn_stopped(error)

    return call


class _ThreadLoop:
    """What one thread has done so far."""

    def __init__(self, steps: Steps) -> None:
        self.finder = StepFinder(steps)
        self.sightings: dict[Call, list[models.Sighting]] = {}
        self.trained_functions: set[int] = set()
        self.called: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # with gradients
        self.device = Device(torch.device("cpu"))


class _Lifetime:
    """Kept in a thread's local storage, it dies with that thread."""


class WatchedLoop(Listener):
    """Finds the steps and the models of whatever loop this process runs, and reports as the process ends.

    Where several threads train, it follows the first to finish a backward pass. The others' models must stay out of
    the layer tree: torch can crash when one thread reads a gradient that another is clearing.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._events = LoopEvents(self)
        self._models = models.Models()
        self._lacks_a_model = False
        self._counter: StepCounter | None = None
        self._standby: Session | None = None
        self._compile_events = CompileEvents()
        self._local = threading.local()
        self._vacancy = threading.Lock()  # the thread that we follow takes it, for good
        self._thread: int | None = None  # that thread
        self._followed = _ThreadLoop(self)  # and its loop
        self._foreign: dict[int, weakref.ref[nn.Module]] = {}  # the modules that other threads train
        self._foreign_left_out = 0
        self._pid: int | None = None  # of the process that trains
        self._records_first_step = options.steps is not None and options.steps[0][0] == 0
        self._patches = contextlib.ExitStack()
        self._is_over = False

    @property
    def result(self) -> Profile | None:
        return self._counter.result if self._counter else None

    def install(self) -> None:
        # The rank is not known yet, but loaders may start and models compile before the first step has ended.
        self._standby = Session(dataclasses.replace(self._options, ranks=None), Ranks(0, 1, "fit"), "fit")
        self._events.install()

    def _is_of_the_loop(self) -> bool:
        if torch.utils.data.get_worker_info() is not None or self._pid not in (None, os.getpid()):
            self._events.remove()
            return False
        if self._is_over or self._here.device.is_capturing_graph():
            return False
        is_estimating = hooks.active() is not None and not self._is_recording()
        return not is_estimating

    def _is_recording(self) -> bool:
        """Whether a step of the calling thread is being recorded."""
        return self._is_followed and self._counter is not None and self._counter.is_recording

    @property
    def _here(self) -> _ThreadLoop:
        if not hasattr(self._local, "loop"):
            self._local.loop = _ThreadLoop(self)
        loop: _ThreadLoop = self._local.loop
        return loop

    @property
    def _is_followed(self) -> bool:
        return self._thread == threading.get_ident()

    @property
    def _follows_another(self) -> bool:
        return self._thread not in (None, threading.get_ident())

    def _follow_if_first(self) -> None:
        if self._vacancy.acquire(blocking=False):
            self._followed, self._thread = self._here, threading.get_ident()
            if threading.current_thread() is not threading.main_thread():
                self._local.lifetime = _Lifetime()
                weakref.finalize(self._local.lifetime, self._thread_ended).atexit = False
            self._claim_process()

    @_event
    def _thread_ended(self) -> None:
        """This runs on the ending thread, which alone can stop its recording."""
        if self._is_followed:
            self._end_last_step()
            self._stop()

    @_event
    def calling(self, callee: Any, args: tuple[Any, ...] | None, frame: FrameType) -> None:
        here, is_module, has_grad = self._here, isinstance(callee, nn.Module), torch.is_grad_enabled()
        if is_module and has_grad:
            here.called[id(callee)] = callee
        if self._follows_another:
            return
        call = Call(site_of(frame), id(callee), has_grad)
        if not is_module and has_grad:
            here.trained_functions.add(id(callee))
        elif not is_module and id(callee) not in here.trained_functions:  # such as a compiled optimizer step
            return
        if self._is_followed:
            self._drop_lost_models()
        if call not in here.sightings:
            here.sightings[call] = [models.sight(callee, frame, self._foreign_modules())] if is_module else []
            if is_module and (device := device_of(callee)) != here.device.torch_device:
                here.device = device_for(device)
            if here.device.is_capturing_graph():
                return
        had_hooks = hooks.is_installed()
        if self._is_followed and self._lacks_a_model and has_grad:
            self._take_next_model(call)
        here.finder.calling(call, callee.training if is_module else True)
        if self._is_recording():
            if args is not None and not had_hooks and (recorder := hooks.active()):
                recorder.guard(recorder.enter_module, callee, args)  # its hook came too late for this call
        elif here.finder.is_routine(call):
            self._events.rest()

    def _foreign_modules(self) -> list[nn.Module]:
        """Without those that the calling thread trains too."""
        references = [reference for key, reference in self._foreign.copy().items() if key not in self._here.called]
        return [module for reference in references if (module := reference()) is not None]

    def _drop_lost_models(self) -> None:
        """Those that the script has deleted, and those that turn out to hold another thread's."""
        if self._foreign_left_out != len(self._foreign):
            self._foreign_left_out = len(self._foreign)
            self._models.leave_out(self._foreign_modules())
        if self._models.lost_any():
            self._followed.sightings.clear()
            self._lacks_a_model = not self._models.trains
            if self._lacks_a_model:
                self._followed.finder.model_gone()

    def _take_next_model(self, call: Call) -> None:
        """In a sweep. A recorded step that began with its fetch begins again, now that its layers are known."""
        self._include([call])
        if self._is_recording() and self._followed.finder.is_before_calls:
            self.between_steps()
            self.begin_step()

    @_event
    def fetching(self, dataset: int, frame: FrameType) -> None:
        if not self._follows_another:
            self._here.finder.fetching(Fetch(site_of(frame), dataset))

    @_event
    def exhausted(self) -> None:
        self._here.finder.exhausted()

    @_event
    def saving(self) -> None:
        self._here.finder.pause()

    @_event
    def backward_ended(self) -> None:
        here = self._here
        calls, is_first = here.finder.pending_calls, not here.finder.has_trained
        here.finder.backward_ended()
        if here.finder.has_trained:
            self._follow_if_first()
        if not self._is_followed:
            self._foreign.update({key: weakref.ref(module) for key, module in here.called.items()})
            return
        self._lacks_a_model |= is_first
        self._include(calls)
        if is_first:
            stop_attaching()

    def _include(self, calls: list[Call]) -> None:
        sightings = self._followed.sightings
        for call in calls:
            if sightings.get(call):
                self._models.include(sightings[call].pop())
        if self._lacks_a_model and calls and not self._models.trains:
            # A compiled function does not show which models it calls.
            self._models.include_all_in_sight(self._foreign_modules())
        self._lacks_a_model = False

    def _claim_process(self) -> None:
        """Report when this process ends, and follow none that is forked from it."""
        if self._pid is None:
            self._pid = os.getpid()
            atexit.register(self._finish_at_exit)
            # A process that multiprocessing has forked ends without running `atexit`.
            multiprocessing.util.Finalize(None, self._finish_at_exit, exitpriority=_BEFORE_OTHER_FINALIZERS)

    def _start(self) -> StepCounter:
        self._end_standby()
        counter = self._counter = StepCounter(self._options)
        loop = LoopInfo(
            plan=Plan(),
            name=self._models.label,
            device=self._device,
            steps_adjoin=True,
            compile_events=self._compile_events,
        )
        counter.start(self._models, with_loggers(loop, self._models, self._patches, self.finish))
        return counter

    def _device(self) -> torch.device:
        """Between the trials of a sweep there is no model to ask."""
        has_model = next(self._models.children(), None) is not None
        return device_of(self._models) if has_model else self._followed.device.torch_device

    def _end_standby(self) -> None:
        standby, self._standby = self._standby, None
        if standby is not None:
            standby.finish()

    def begin_step(self) -> None:
        """The session starts after the first step, which shows the models, unless that very step is wanted."""
        if self._counter is None and self._records_first_step:
            self._start_on_trust()
        if self._counter is not None and self._is_followed:
            if self._counter.records_step:
                self._models.collect_garbage()
            self._counter.begin_step()

    def _start_on_trust(self) -> None:
        """A thread in the background that calls a model without gradients may only be preparing batches."""
        if torch.is_grad_enabled() or threading.current_thread() is threading.main_thread():
            self._follow_if_first()
        if self._is_followed:
            self._include(self._followed.finder.pending_calls)
            self._models.include_all_in_sight(self._foreign_modules())
            self._start()

    def end_step(self) -> None:
        if not self._is_followed:
            return
        if self._is_recording():
            self._models.keep_names()
        counter = self._counter or self._start()
        counter.end_step()
        if not counter.has_more:
            self._stop()

    def _stop(self) -> None:
        """Nothing more is measured. The report waits for the process to end."""
        self._events.remove()
        if self._counter is not None:
            self._counter.stop()

    def between_steps(self) -> None:
        if self._counter is not None and self._is_followed:
            self._counter.between_steps()

    def _finish_at_exit(self) -> None:
        if self._pid == os.getpid():
            error = _fatal_error()
            self.finish(error)
            if isinstance(error, KeyboardInterrupt):
                _keep_the_interrupts_exit_code()

    def finish(self, error: BaseException | None = None) -> None:
        """Safe to repeat."""
        if self._is_over:
            return
        self._is_over = True
        try:
            self._patches.close()
            if error is None and self._pid is not None:
                self._end_last_step()
            self._end_standby()
            if self._counter is not None:
                self._counter.finish(error)
        except Exception as fault:
            warn_stopped(fault)
        finally:
            self._events.remove()

    def _end_last_step(self) -> None:
        if self._counter is not None and self._is_recording() and self._followed.finder.is_past_backward:
            self._counter.add_note(_OPEN_ENDED)
        self._followed.finder.pause()

    def give_way(self) -> None:
        """Another profiler takes over. What was seen of a warm-up before it is not worth a word."""
        if self._counter is None:
            self._pid = None
        elif not self._counter.has_recorded:
            self._counter.discard()
        self.finish()


def _keep_the_interrupts_exit_code() -> None:
    """Python ends by SIGINT only if the source text that it ran last was interrupted. Our report has run some since."""
    with contextlib.suppress(KeyboardInterrupt):
        exec("raise KeyboardInterrupt")


def _fatal_error() -> BaseException | None:
    """The exception that is ending this process, if any. torch's ``spawn`` turns it into an exit code."""
    error = getattr(sys, "last_value", None) or sys.exc_info()[1]
    return error.__context__ if isinstance(error, SystemExit) else error
