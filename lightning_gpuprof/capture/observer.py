"""The one observer of what a training loop asks of torch: fetches, calls of models, backward, updates and saves.

It tells its listener in every step, and in a recorded step the recorder too. It judges nothing itself.
"""

import contextlib
import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_compiling

from lightning_gpuprof.capture.step.ranges import Entry
from lightning_gpuprof.capture.step.recorder import Recorder
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals import (
    autograd,
    autograd_threads,
    compiled_code,
    custom_ops,
    deepspeed,
    dynamo,
    graph_capture,
    graph_pools,
    loaders,
    module_calls,
    optimizer_calls,
    patches,
)
from lightning_gpuprof.torch_internals.inductor import compilation
from lightning_gpuprof.torch_internals.loaders import Feed

NO_BATCH: Any = object()
_PICKLES_TENSORS = "torch.storage"  # with torch.save, as for all_gather_object

_recorder: Recorder | None = None  # a process records one step at a time


class Listener:
    """Hears of a loop's events, on whichever thread has them. It must not raise.

    Attributes:
        wants_inputs: Whether to hear of the calls inside a model too, with `note_inputs`.
    """

    wants_inputs = False

    def fetching(self, feed: Feed, frame: FrameType) -> None:
        """A loader is asked for a batch."""

    def fetched(self, feed: Feed, batch: Any, wait_ns: int) -> None:
        """The batch is `NO_BATCH` if it had none left, or failed."""

    def prefetching(self, feed: Feed) -> None:
        """A loader is asked for a batch inside another one."""

    def calling(self, callee: Any, frame: FrameType) -> bool:
        """A module, or compiled or checkpointed code, is about to run. Returns whether the calls in it are its own."""
        return True

    def note_inputs(self, frame: FrameType) -> None:
        """`module_calls.inputs_in` reads them from the frame."""

    def backward_starting(self, roots: Any, unscaled_loss: tuple[torch.Tensor, float] | None) -> None:
        """Gradients are about to be accumulated. Where a scaler made the root, its input comes with its divisor."""

    def backward_ended(self, has_failed: bool) -> None: ...

    def updating_with_closure(self, optimizer: Any, frame: FrameType) -> None:
        """An optimizer is about to run the passes itself."""

    def updated(self) -> None: ...

    def saving(self) -> None:
        """A checkpoint is about to be written."""

    def saved(self) -> None: ...


class _Thread(threading.local):
    """What a thread is in the middle of."""

    is_fetching = is_in_backward = is_saving = False
    outermost = 0  # the id of the module whose call is running
    depth = 0  # of the calls of that module
    unscaled_loss: Any = None
    is_in_compiled_function = may_update = False
    compiled_update: Entry | None = None


class Observer:
    """Its patches stay for the run. Its module hooks, which slow each layer, are in only while someone wants calls.

    Attributes:
        is_past_backward: Whether an update may come next. Whoever begins a step clears it.
    """

    def __init__(self, listener: Listener) -> None:
        self.is_past_backward = False
        self._listener = listener
        self._here = _Thread()
        self._feeds = loaders.Feeds()
        self._hooks = module_calls.GlobalHooks(self._before_module, self._after_module)
        self._compiled_updates = optimizer_calls.CompiledUpdates()
        self._watches_calls = False
        self._recorder: Recorder | None = None
        self._updates: dict[int, list[_Update]] = {}  # the running ones of a recorded step, by thread

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._hooks.installed())
            stack.enter_context(self._feeds.fetches_wrapped(self._watched_fetch))
            stack.enter_context(autograd.engine_wrapped(self._watched_engine))
            stack.enter_context(optimizer_calls.around_steps(self._before_update, self._after_update))
            stack.enter_context(optimizer_calls.loss_scalers_wrapped(self._watched_scaler))
            stack.enter_context(optimizer_calls.saves_wrapped(self._watched_save))
            stack.enter_context(compiled_code.calls_seen(self._entering_compiled_code, self._left_compiled_code))
            stack.callback(self.silence)
            yield

    def watching_iterator(self, kind: type) -> contextlib.AbstractContextManager[None]:
        """Take ``__next__`` of this class for a fetch too."""
        return loaders.iterator_wrapped(kind, self._watched_fetch)

    def watching_checkpoints(self) -> contextlib.AbstractContextManager[None]:
        """Take a reentrant checkpoint for a call too."""
        return module_calls.checkpoints_seen(self._before_code)

    def watch_calls(self, watches: bool) -> None:
        if watches != self._watches_calls:
            self._watches_calls = watches
            self._here.depth = 0
            is_recording = self._recorder is not None
            self._hooks.place(watches or is_recording, is_recording)

    def silence(self) -> None:
        """For good. A patch that someone has covered with their own stays, as do all in a forked child."""
        global _recorder
        if _recorder is self._recorder:
            _recorder = None
        self._listener, self._recorder, self._watches_calls = Listener(), None, False
        self._hooks.place(False, False)

    @contextlib.contextmanager
    def recording(self, recorder: Recorder) -> Iterator[None]:
        """For the length of a step, with what only a recorder needs."""
        with contextlib.ExitStack() as stack:
            self._set_recorder(recorder)
            stack.callback(self._set_recorder, None)
            stack.enter_context(module_calls.room_for_hook_frames())
            stack.enter_context(module_calls.hooked_in_compiled_code(_enter_layer, _exit_layer, recorder.model.modules))
            stack.enter_context(optimizer_calls.zero_grad_wrapped(functools.partial(_as_phase, "zero_grad")))
            stack.enter_context(optimizer_calls.clipping_wrapped(functools.partial(_as_phase, "clip")))
            stack.enter_context(deepspeed.update_wrapped(functools.partial(_as_phase, "optimizer")))
            stack.enter_context(custom_ops.dispatched())
            stack.enter_context(graph_pools.replays_noted())
            stack.enter_context(compilation.calls_intercepted(recorder.graphs.run, recorder.graphs.replay))
            stack.enter_context(graph_capture.around(_during_capture))
            stack.enter_context(dynamo.compile_callbacks(_before_compile, _after_compile))
            yield

    def _set_recorder(self, recorder: Recorder | None) -> None:
        global _recorder
        _recorder = self._recorder = recorder
        self._updates.clear()
        self._hooks.place(self._watches_calls or recorder is not None, self._watches_calls or recorder is not None)

    def _active(self) -> Recorder | None:
        return None if self._recorder is None else active()

    # Fetches

    def _watched_fetch(self, fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def call(iterator: Any) -> Any:
            here, feed, batch = self._here, self._feeds.of(iterator), NO_BATCH
            if here.is_fetching or (here.depth and self._is_in_a_call(own_calls=0)):
                self._listener.prefetching(feed)
                return fetch(iterator)
            self._listener.fetching(feed, sys._getframe(1))
            here.is_fetching = True
            start = time.perf_counter_ns()
            try:
                batch = fetch(iterator) if self._recorder is None else call_in_phase("data", fetch, iterator)
                return batch
            finally:
                here.is_fetching = False
                self._listener.fetched(feed, batch, time.perf_counter_ns() - start)

        dynamo.never_compile([call])
        return call

    # Calls of models

    def _before_module(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        if is_compiling():
            return
        here = self._here
        if self._watches_calls and not here.is_fetching and not here.is_in_backward:
            if here.depth and (id(module) != here.outermost or self._is_in_a_call(own_calls=1)):
                here.depth += id(module) == here.outermost
                if self._listener.wants_inputs:
                    self._listener.note_inputs(sys._getframe(1))
            elif self._listener.calling(module, sys._getframe(1)) and self._watches_calls:
                here.outermost, here.depth = id(module), 1
                self._hooks.place(True, True)
        if self._recorder is not None:
            _enter_layer(module, args)

    def _after_module(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if is_compiling():
            return
        here = self._here
        if here.depth and id(module) == here.outermost and not here.is_in_backward:
            here.depth -= 1
        if self._recorder is not None:
            _exit_layer(module, args, output)

    def _is_in_a_call(self, own_calls: int) -> bool:
        """torch runs no hook after Ctrl-C, so the outermost call may have ended unseen."""
        if module_calls.running_calls(sys._getframe()) <= own_calls:
            self._here.depth = 0
        return self._here.depth > 0

    def _before_code(self, callee: Any, frame: FrameType) -> None:
        here = self._here
        if self._watches_calls and not (here.depth or here.is_fetching or here.is_in_backward):
            self._listener.calling(callee, frame)

    def _entering_compiled_code(self, frame: FrameType) -> None:
        here = self._here
        if not (self._watches_calls or self.is_past_backward) or here.depth or here.is_fetching or here.is_in_backward:
            return
        if (callee := compiled_code.callee_in(frame)) is None:
            return
        self._before_code(callee, frame)
        if not isinstance(callee, torch.nn.Module):
            with optimizer_calls.STEP_HOOKS.attempted():
                here.may_update, here.is_in_compiled_function = self._compiled_updates.before_call(callee), True
            if self.is_past_backward:
                self._open_compiled_update()

    def _open_compiled_update(self) -> None:
        """What follows backward in a compiled function that steps an optimizer is the update."""
        here = self._here
        if here.may_update and here.compiled_update is None and (recorder := self._active()):
            here.compiled_update = recorder.guard(recorder.open, Kind.PHASE, "optimizer")

    def _left_compiled_code(self) -> None:
        here = self._here
        if not here.is_in_compiled_function:
            return
        entry, here.compiled_update = here.compiled_update, None
        here.is_in_compiled_function = here.may_update = False
        if recorder := self._active():
            recorder.guard(recorder.close, entry)
        for optimizer in self._compiled_updates.after_call():
            self._note_update(optimizer)

    # Backward

    def _watched_scaler(self, scale: Callable[..., Any]) -> Callable[..., Any]:
        def call(scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
            here = self._here
            if args and isinstance(args[0], torch.Tensor) and not is_compiling():
                here.unscaled_loss = args[0].data, autograd.constant_divisor(args[0])
            return scale(scaler, *args, **kwargs)

        dynamo.never_compile([call])
        return call

    def _watched_engine(self, run_backward: Callable[..., Any]) -> Callable[..., Any]:
        def call(roots: Any, *args: Any, **kwargs: Any) -> Any:
            here = self._here
            unscaled_loss, here.unscaled_loss = here.unscaled_loss, None
            if here.is_in_backward or not kwargs["accumulate_grad"] or is_compiling() or _runs_anothers_backward():
                return self._run_backward(run_backward, roots, args, kwargs)
            self._listener.backward_starting(roots, unscaled_loss)
            del unscaled_loss
            here.is_in_backward = has_failed = True
            try:
                gradients = self._run_backward(run_backward, roots, args, kwargs)
                has_failed = False
            finally:
                here.is_in_backward, self.is_past_backward = False, True
                self._listener.backward_ended(has_failed)
            self._open_compiled_update()
            return gradients

        dynamo.never_compile([call])
        return call

    def _run_backward(self, run_backward: Callable[..., Any], roots: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._recorder is None or (recorder := active()) is None:
            return run_backward(roots, *args, **kwargs)
        recorder.guard(recorder.stop_if_too_large)
        keeps_graph = bool(args[1]) if len(args) > 1 else False  # after the gradients of the outputs
        with recorder.backward.running(roots, kwargs["accumulate_grad"], keeps_graph):
            return run_backward(roots, *args, **kwargs)

    # Updates

    def _before_update(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Open the optimizer's range. Given a closure, as by Lightning, it opens only after forward and backward."""
        if is_compiling():
            return None
        is_positional = len(args) > 1  # the first is the optimizer
        closure = args[1] if is_positional else kwargs.get("closure")
        has_closure = callable(closure) and not isinstance(closure, torch.nn.Module)  # some take the model there
        if has_closure:
            self._listener.updating_with_closure(optimizer, sys._getframe(1))
        if (recorder := self._active()) is None:
            return None
        update = _Update(closure, recorder)
        self._updates.setdefault(threading.get_ident(), []).append(update)
        if not has_closure:
            update.open()
            return None
        return ((args[0], update, *args[2:]), kwargs) if is_positional else (args, {**kwargs, "closure": update})

    def _after_update(self, optimizer: Any, _args: Any, _kwargs: Any) -> None:
        if is_compiling():
            return
        if self._updates and self._active() and (running := self._updates.get(threading.get_ident())):
            running.pop().close()
        self._note_update(optimizer)

    def _note_update(self, optimizer: Any) -> None:
        if recorder := self._active():
            recorder.optimizers[id(optimizer)] = weakref.ref(optimizer)
            recorder.guard(recorder.first_calls.note_update)
        self._listener.updated()

    # Checkpoints

    def _watched_save(self, save: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            here = self._here
            is_enclosed = is_compiling() or here.is_saving or here.is_fetching or here.is_in_backward or here.depth
            if is_enclosed or sys._getframe(1).f_globals.get("__name__") == _PICKLES_TENSORS:
                return save(*args, **kwargs)
            self._listener.saving()
            here.is_saving = True
            try:
                return save(*args, **kwargs)
            finally:
                here.is_saving = False
                self._listener.saved()

        dynamo.never_compile([call])
        return call


class _Update(patches.StandIn):
    """The range of a running optimizer step. It stands in for the user's closure, which runs outside that range."""

    def __init__(self, closure: Any, recorder: Recorder) -> None:
        super().__init__(closure)
        self._recorder = recorder
        self._entry: Entry | None = None

    def open(self) -> None:
        self._entry = self._recorder.guard(self._recorder.open, Kind.PHASE, "optimizer")

    def close(self) -> None:
        self._recorder.guard(self._recorder.close, self._entry)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.close()
        result = self.__wrapped__(*args, **kwargs)
        self.open()
        return result


def _runs_anothers_backward() -> bool:
    """On a GPU, backward runs reentrant checkpoints on a thread of its own."""
    return autograd_threads.client() not in (None, threading.get_ident())


def is_recording() -> bool:
    return _recorder is not None


def active() -> Recorder | None:
    """The recorder of the step that the calling thread works for."""
    recorder = _active_on_any_thread()
    return recorder if recorder is not None and recorder.is_at_work_here() else None


def _active_on_any_thread() -> Recorder | None:
    """There is none while a compiler traces the user's code."""
    if is_compiling():
        return None
    recorder = _recorder
    return recorder if recorder is not None and recorder.compiling is None else None


def call_in_phase(phase: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function. In a recorded step, its work is of this phase."""
    recorder = active()
    if recorder is None:
        return function(*args, **kwargs)
    entry = recorder.guard(recorder.open, Kind.PHASE, phase)
    try:
        return function(*args, **kwargs)
    finally:
        recorder.guard(recorder.close, entry)


@functools.lru_cache(maxsize=16)
def _as_phase(phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return call_in_phase(phase, function, *args, **kwargs)

    dynamo.never_compile([call])
    return call


def _enter_layer(module: torch.nn.Module, args: tuple[Any, ...]) -> None:
    if recorder := _active_on_any_thread():
        recorder.guard_on_any_thread(recorder.enter_module, module, args)


def _exit_layer(module: torch.nn.Module, _args: Any, _output: Any) -> None:
    if recorder := _active_on_any_thread():
        recorder.guard_on_any_thread(recorder.exit_module, module)


def _before_compile(*_: Any) -> None:
    if (recorder := _recorder) is not None:
        recorder.guard(recorder.enter_compilation)


def _after_compile(*_: Any) -> None:
    if (recorder := _recorder) is not None:
        recorder.guard(recorder.exit_compilation)


@contextlib.contextmanager
def _during_capture() -> Iterator[None]:
    """What a CUDA graph captures does not run."""
    recorder = _recorder
    entry = recorder.guard(recorder.open, Kind.OVERHEAD, "compile") if recorder else None
    try:
        yield
    finally:
        if recorder is not None:
            recorder.guard(recorder.close, entry)


dynamo.never_compile([active, _active_on_any_thread, Recorder.is_at_work_here, autograd_threads.client])
dynamo.never_compile([call_in_phase, _enter_layer, _exit_layer])
dynamo.never_compile([Observer._before_module, Observer._after_module, Observer._before_update, Observer._after_update])
