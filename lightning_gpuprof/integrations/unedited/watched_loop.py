"""Profiling a plain loop, Fabric or Accelerate with no word from the script."""

import atexit
import contextlib
import dataclasses
import functools
import multiprocessing.util
import os
import sys
import threading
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
from lightning_gpuprof.integrations.unedited.step_finder import Call, Fetch, StepFinder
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
    """Let only the training loop's events in, and no fault of ours out."""

    @functools.wraps(method)
    def call(loop: "WatchedLoop", /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        try:
            if loop._is_of_the_loop():
                method(loop, *args, **kwargs)
        except Exception as error:
            loop.finish(error)
            warn_stopped(error)

    return call


class WatchedLoop(Listener):
    """Finds the steps and the models of whatever loop this process runs, and reports as the process ends."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._events, self._finder = LoopEvents(self), StepFinder(self)
        self._models = models.Models()
        self._sightings: dict[Call, list[models.Sighting]] = {}
        self._trained_functions: set[int] = set()
        self._counter: StepCounter | None = None
        self._standby: Session | None = None
        self._compile_events = CompileEvents()
        self._thread: int | None = None
        self._pid: int | None = None  # of the process that trains
        self._records_first_step = options.steps is not None and options.steps[0][0] == 0
        self._device = Device(torch.device("cpu"))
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
        if self._is_over or self._thread not in (None, threading.get_ident()):
            return False
        return not self._device.is_capturing_graph() and (
            self._is_recording() or not hooks.is_installed()
        )  # as in `estimate`

    def _is_recording(self) -> bool:
        return self._counter is not None and self._counter.is_recording

    @_event
    def calling(self, callee: Any, args: tuple[Any, ...] | None, frame: FrameType) -> None:
        is_module = isinstance(callee, nn.Module)
        call = Call(site_of(frame), id(callee), torch.is_grad_enabled())
        if not is_module and call.has_grad:
            self._trained_functions.add(id(callee))
        elif not is_module and id(callee) not in self._trained_functions:  # such as a compiled optimizer step
            return
        if call not in self._sightings:
            self._sightings[call] = [models.sight(callee, frame)] if is_module else []
            if is_module and (device := device_of(callee)) != self._device.torch_device:
                self._device = device_for(device)
            if self._device.is_capturing_graph():
                return
        had_hooks = hooks.is_installed()
        self._finder.calling(call, callee.training if is_module else True)
        if self._is_recording():
            if args is not None and not had_hooks and (recorder := hooks.active()):
                recorder.guard(recorder.enter_module, callee, args)  # its hook came too late for this call
        elif self._finder.is_routine(call):
            self._events.rest()

    @_event
    def fetching(self, dataset: int, frame: FrameType) -> None:
        if self._thread is not None or threading.current_thread() is threading.main_thread():
            self._finder.fetching(Fetch(site_of(frame), dataset))

    @_event
    def exhausted(self) -> None:
        self._finder.exhausted()

    @_event
    def saving(self) -> None:
        self._finder.pause()

    @_event
    def backward_ended(self) -> None:
        calls = self._finder.pending_calls
        self._include(calls)
        self._finder.backward_ended()
        if self._finder.has_trained and self._thread is None:
            self._thread = threading.get_ident()
            self._claim_process()
            stop_attaching()

    def _include(self, calls: list[Call]) -> None:
        for call in calls:
            if self._sightings.get(call):
                self._models.include(self._sightings[call].pop())
        if self._thread is None and calls and not any(p.requires_grad for p in self._models.parameters()):
            self._models.include_all_in_sight()  # a compiled function does not show which models it calls

    def _claim_process(self) -> None:
        """Report when this process ends, and follow none that is forked from it."""
        if self._pid is None:
            self._pid = os.getpid()
            atexit.register(self._finish_at_exit)
            # A process that multiprocessing has forked ends without running `atexit`.
            multiprocessing.util.Finalize(None, self._finish_at_exit, exitpriority=_BEFORE_OTHER_FINALIZERS)

    def _start(self) -> StepCounter:
        self._claim_process()
        self._end_standby()
        counter = self._counter = StepCounter(self._options)
        loop = LoopInfo(plan=Plan(), name=self._models.label, steps_adjoin=True, compile_events=self._compile_events)
        counter.start(self._models, with_loggers(loop, self._models, self._patches, self.finish))
        return counter

    def _end_standby(self) -> None:
        standby, self._standby = self._standby, None
        if standby is not None:
            standby.finish()

    def begin_step(self) -> None:
        """The session starts after the first step, which shows the models, unless that very step is wanted."""
        if self._counter is None and self._records_first_step:
            self._include(self._finder.pending_calls)
            self._models.include_all_in_sight()
            self._start()
        if self._counter is not None:
            self._counter.begin_step()

    def end_step(self) -> None:
        if self._is_recording():
            self._models.keep_names()
        counter = self._counter or self._start()
        counter.end_step()
        if not counter.has_more:
            self._events.remove()
            counter.stop()
            self._models = models.Models()  # the script may want their memory back

    def between_steps(self) -> None:
        if self._counter is not None:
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
        if self._counter is not None and self._counter.is_recording and self._finder.is_past_backward:
            self._counter.add_note(_OPEN_ENDED)
        self._finder.pause()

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
