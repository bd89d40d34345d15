"""Seeing what an unedited training loop does: its outermost calls of models, its fetches and its backward passes."""

import contextlib
import inspect
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from lightning_gpuprof.errors import warn
from lightning_gpuprof.torch_internals import (
    autograd,
    autograd_threads,
    compiled_code,
    dynamo,
    imports,
    loaders,
    module_calls,
    module_parts,
    patches,
)
from lightning_gpuprof.torch_internals.features import Feature, find

_HOOK_KEY = module_calls.HOOK_KEY - 1
_PICKLES_TENSORS = "torch.storage"  # with torch.save, as for all_gather_object
_FRAMES, _CHECKPOINT = "torch._dynamo.eval_frame", "torch.utils.checkpoint"

_placing = threading.RLock()  # compiled code on any thread moves the hooks
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_placing.acquire, after_in_parent=_placing.release, after_in_child=_placing.release)

# A compiled function calls this one just before it switches Dynamo on, and again after switching it off.
COMPILED_CALLS = Feature(
    f"{_FRAMES}:set_skip_guard_eval_unsafe",
    reads=["callback", "fn"],  # variables of the compiled function
    without="A compiled model cannot be seen",
)
CHECKPOINTS = Feature(
    f"{_CHECKPOINT}:CheckpointFunction.apply", without="A step that begins with a reentrant checkpoint cannot be seen"
)
# torch 2.6 switches Dynamo on first. A step that began there would put our hooks into the compiled graph.
SEES_COMPILED_CALLS_IN_TIME = torch.__version__ >= "2.7"
LOADER_KINDS = Feature(
    "torch.utils.data.dataloader:_SingleProcessDataLoaderIter",
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter",
    without="An unedited script's steps begin at its model, not at its fetches",
)


class Listener:
    """Gets the events that no other one encloses, on the thread that has them. It must not raise."""

    def calling(self, callee: Any, args: tuple[Any, ...] | None, frame: FrameType) -> None:
        """A module with parameters is about to run. With no `args`, it is compiled or checkpointed code."""

    def fetching(self, dataset: int, frame: FrameType) -> None:
        """A DataLoader of the dataset with this id is asked for a batch."""

    def exhausted(self) -> None:
        """It had none left."""

    def backward_ended(self) -> None:
        """Gradients have been accumulated."""

    def saving(self) -> None:
        """A checkpoint is about to be written."""


class _Thread(threading.local):
    outermost: Any = None  # the module whose call is running
    depth = 0  # of the calls of that module
    is_fetching = is_in_backward = False
    compiled_frame: FrameType | None = None


class LoopEvents:
    """The hooks and patches behind a `Listener`. The module hooks are out while Dynamo is on, so it never sees them."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._thread = _Thread()
        self._installed: contextlib.ExitStack | None = None
        self._placed: contextlib.ExitStack | None = None
        self._hooks: list[tuple[Any, Any]] = []
        self._resting_thread: int | None = None
        self._in_compiled_code = False

    def install(self) -> None:
        """Safe to repeat."""
        if self._installed is not None:
            return
        for feature in (module_calls.GLOBAL_HOOKS, module_parts.CHILDREN, autograd.ENGINE):
            if not feature.available():
                self._give_up(feature)
                return
        stack = self._installed = contextlib.ExitStack()
        hooks = (self._before_module, self._after_module, True)
        self._hooks = list(zip(module_calls.hook_tables(), hooks, strict=True))
        stack.enter_context(module_calls.room_for_hook_frames())
        stack.enter_context(autograd.engine_wrapped(self._watched_engine))
        stack.enter_context(compiled_code.absent(patches.wrapped(torch, "save", self._watched_save)))
        if LOADER_KINDS.available():
            for kind in map(find, LOADER_KINDS.needs):
                stack.enter_context(patches.wrapped(kind, "__next__", self._watched_fetch(kind)))
        self._place_hooks()
        imports.when_imported(_FRAMES, self._watch_compiled_calls)
        imports.when_imported(_CHECKPOINT, self._watch_checkpoints)

    def remove(self) -> None:
        """Safe to repeat."""
        installed, self._installed = self._installed, None
        self._place_hooks()
        if installed is not None:
            installed.close()

    def _give_up(self, missing: Feature) -> None:
        self.remove()
        warn(f"a plain loop is followed no further, and training goes on. {missing.note().message}")

    def rest(self) -> None:
        """Report no call until the next fetch or backward. Any hook slows each layer's call, and so the step."""
        self._resting_thread = threading.get_ident()
        self._place_hooks()

    @property
    def _is_resting(self) -> bool:
        return self._resting_thread is not None

    def _wake(self) -> None:
        if self._resting_thread == threading.get_ident():
            self._resting_thread = None
            self._place_hooks()

    def _place_hooks(self) -> None:
        with _placing:
            wanted = self._installed is not None and not self._in_compiled_code and not self._is_resting
            if not wanted and self._placed is not None:
                placed, self._placed = self._placed, None
                placed.close()
            elif wanted and self._placed is None:
                self._placed = contextlib.ExitStack()
                self._placed.enter_context(module_calls.hook_warning_silenced())
                for table, hook in self._hooks:
                    self._placed.enter_context(patches.entry(table, _HOOK_KEY, hook))
                    table.move_to_end(_HOOK_KEY, last=False)  # a step begins before its recorder hears of the call

    def _is_outermost(self) -> bool:
        thread = self._thread
        is_enclosed = thread.depth > 0 or thread.is_fetching or self._is_in_backward()
        return self._installed is not None and not is_enclosed and not is_compiling()

    def _is_in_backward(self) -> bool:
        """On a GPU, backward recomputes layers on a thread of its own."""
        return self._thread.is_in_backward or autograd_threads.client() not in (None, threading.get_ident())

    def _before_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        thread = self._thread
        if thread.depth:
            if module is thread.outermost:
                thread.depth += 1
        elif self._is_outermost() and module_parts.has_parameters(module):
            self._listener.calling(module, args, sys._getframe(1))
            if not self._is_resting:
                thread.outermost, thread.depth = module, 1

    def _after_module(self, module: nn.Module, _args: Any, _output: Any) -> None:
        thread = self._thread
        if module is thread.outermost:
            thread.depth -= 1
            if not thread.depth:
                thread.outermost = None

    def _watch_checkpoints(self) -> None:
        """A reentrant checkpoint calls its module inside a profiler range, where no recording may end."""
        if self._installed is None or not CHECKPOINTS.available():
            return
        checkpoint_function = sys.modules[_CHECKPOINT].CheckpointFunction
        unbound = inspect.getattr_static(checkpoint_function, "apply")  # a subclass must run its own forward

        def apply(kind: type, /, *args: Any, **kwargs: Any) -> Any:
            if args and self._placed is not None and self._is_outermost():
                self._listener.calling(getattr(args[0], "__code__", type(args[0])), None, sys._getframe(1))
            return unbound.__get__(None, kind)(*args, **kwargs)

        dynamo.never_compile([apply])
        self._installed.enter_context(patches.replaced(checkpoint_function, "apply", classmethod(apply)))

    def _watch_compiled_calls(self) -> None:
        if self._installed is None:
            return
        if not COMPILED_CALLS.available():
            self._give_up(COMPILED_CALLS)
            return
        patch = patches.wrapped(sys.modules[_FRAMES], "set_skip_guard_eval_unsafe", self._watched_switch)
        self._installed.enter_context(patch)

    def _watched_switch(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @dynamo.unseen_by_dynamo
        def switching(frame: FrameType) -> None:
            thread = self._thread
            if frame is thread.compiled_frame:
                thread.compiled_frame, self._in_compiled_code = None, False
                self._place_hooks()
            elif thread.compiled_frame is None and self._installed is not None and _is_of_compiled_call(frame):
                if "fn" not in frame.f_code.co_freevars:
                    self._give_up(COMPILED_CALLS)
                    return
                if SEES_COMPILED_CALLS_IN_TIME and self._is_outermost() and not self._is_resting:
                    self._listener.calling(_compiled_callee(frame), None, frame)
                thread.compiled_frame, self._in_compiled_code = frame, True
                self._place_hooks()

        def call(*args: Any, **kwargs: Any) -> Any:
            switching(sys._getframe(1))
            return original(*args, **kwargs)

        dynamo.never_compile([call])
        return call

    def _watched_engine(self, run_backward: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self._is_in_backward() or not kwargs.get("accumulate_grad", True):
                return run_backward(*args, **kwargs)
            autograd_threads.sign()
            self._thread.is_in_backward = True
            try:
                gradients = run_backward(*args, **kwargs)
            finally:
                self._thread.is_in_backward = False
                self._wake()
            if self._installed is not None:
                self._listener.backward_ended()
            return gradients

        dynamo.never_compile([call])
        return call

    def _watched_fetch(self, kind: type) -> patches.Wrap:
        """The patch is on a subclass, so that it runs before any on the base class, also one installed meanwhile."""

        def fetch(iterator: Any) -> Any:
            base: Any = super(kind, iterator)  # type: ignore[arg-type]
            if not self._is_outermost():
                return base.__next__()
            state = loaders.state_of(iterator)
            self._listener.fetching(0 if state is None else state.dataset, sys._getframe(1))
            self._thread.is_fetching = True
            try:
                return base.__next__()
            except StopIteration:
                self._listener.exhausted()
                raise
            finally:
                self._thread.is_fetching = False
                self._wake()

        dynamo.never_compile([fetch])
        return lambda _inherited: fetch

    def _watched_save(self, save: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any, **kwargs: Any) -> None:
            if self._is_outermost() and sys._getframe(1).f_globals.get("__name__") != _PICKLES_TENSORS:
                self._listener.saving()
            return save(*args, **kwargs)

        dynamo.never_compile([call])
        return call


def _is_of_compiled_call(frame: FrameType) -> bool:
    """Not of a ``with`` block of Dynamo's, nor of `disable`'s wrapper, which calls the same in older releases."""
    if torch.__version__ < "2.8":
        return "callback" in frame.f_code.co_freevars
    return frame.f_code.co_name not in ("__enter__", "__exit__")


def _compiled_callee(frame: FrameType) -> Any:
    """The function that a frame of ``torch.compile``'s wrapper runs; for a method of a module, the module."""
    function = frame.f_locals["fn"]
    owner = getattr(function, "__self__", None)
    return owner if isinstance(owner, nn.Module) else function
