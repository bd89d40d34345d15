"""The one observer of what a training loop asks of torch: fetches, calls of models, backward, updates and saves.

It notes each in the running step's `StepStats`, and tells its listener, which is the session. In a recorded step it
also tells that step's recorder. Most of this file runs in every step, and is written to do little there.

The functions after the classes let other code find the recorder, and open a phase on it.
"""

import contextlib
import functools
import sys
import threading
import time
import weakref
from collections import UserDict
from collections.abc import Callable, Iterator
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_compiling

from lightning_gpuprof.capture.device import DeviceInterface
from lightning_gpuprof.capture.step.ranges import OpenRange
from lightning_gpuprof.capture.step.recorder import StepRecorder
from lightning_gpuprof.capture.step_stats import (
    SEQUENCE_LAYERS,
    Inputs,
    StepStats,
    are_ids,
    samples_by_shape,
    sequences_in,
)
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals import (
    autograd,
    compiled_code,
    cuda_graphs,
    deepspeed,
    dynamo,
    kineto,
    loaders,
    module_calls,
    optimizer_calls,
    patches,
)
from lightning_gpuprof.torch_internals.inductor import compilation
from lightning_gpuprof.torch_internals.loaders import Feed
from lightning_gpuprof.torch_internals.tensors import first_tensors

_NO_THREAD = -1
_MOST_BATCHES, _MOST_MASKS_ON_A_GPU = 1024, 16  # that one step's stats keep
_MOST_CALLS = 4  # of the model in one pass whose inputs are noted
_MASKS = ("attention_mask", "decoder_attention_mask")
_PICKLES_TENSORS = "torch.storage"  # it calls torch.save to pickle a tensor, which is no checkpoint

_recorder: StepRecorder | None = None  # a process records one step at a time


class LoopListener:
    """Hears of a loop's events, on whichever thread has them. By default it ignores them."""

    def give_up(self, error: Exception) -> None:
        """One of the other methods, or the observer itself, has raised this."""
        raise error

    def fetching(self, feed: Feed, frame: FrameType) -> None:
        """A loader other than the observer's `usual_feed` is asked for a batch."""

    def exhausted(self) -> None:
        """A loader had no batch left, or has failed."""

    def started_loader(self, source: int, time_ns: int) -> None:
        """The loader of the dataset with this id took so long to begin an epoch."""

    def calling_between_steps(self) -> None:
        """A module is about to run outside a step, while the observer has `calls_left`."""

    def saving(self) -> None:
        """A checkpoint is about to be written."""

    def saved(self) -> None:
        """The checkpoint has been written."""

    def calling(self, callee: Any, frame: FrameType) -> bool:
        """A module, or compiled or checkpointed code, is about to run. Only told while the observer `tells_calls`.

        Return True to hear nothing of the calls inside it.
        """
        return True

    # Only for an observer that `tells_passes`:

    def fetched(self, batch: Any) -> None:
        """A loader has returned this batch."""

    def running_closure(self, optimizer: Any, frame: FrameType) -> None:
        """An optimizer is about to run the passes itself."""

    def backward_starting(self, roots: Any) -> None:
        """Backward is about to run from these tensors."""

    def backward_ended(self) -> None:
        """Backward has returned or failed."""

    def updated(self) -> None:
        """An optimizer has stepped."""


class _ThreadState(threading.local):
    """What a thread is in the middle of."""

    is_in_backward = is_saving = False
    feed: Feed | None = None  # the loader that it is fetching from
    outermost = 0  # the id of the module whose call the listener was last told of
    depth = 0  # how many calls of that module are running
    is_in_compiled_function = False
    may_update = False  # that function has stepped an optimizer before
    compiled_update: OpenRange | None = None  # the range of its update


class LoopObserver:
    """Watches torch through patches and hooks. `installed` puts in those of the run, and `recording` those of a step.

    Any module hook slows every layer. So in an ordinary step, the hook is in only until the model's first call has
    shown its inputs.

    Args:
        tells_passes: Also tell the listener of each batch, backward and update, so that it can find the steps.

    Attributes:
        stats: Those of the running step, or else of the next one.
        thread: The thread whose events count for the steps. Until that is known, any thread's fetches do.
        device: The one that holds the model.
        usual_feed: The steps' own loader, of whose fetches the listener need not hear.
        calls_left: For how many more calls of the model the hook stays in, to note their inputs.
        tells_calls: Whether the listener hears of each outermost call.
        reads_loss: Whether the tensor that backward starts from is taken for the loss.
        marks_work: Whether the stats get their `work_end`, as is needed where no loader shows the wait for data.
        optimizers: Those that have stepped, by their ids.
    """

    def __init__(self, listener: LoopListener, *, tells_passes: bool = False) -> None:
        self.stats = StepStats()
        self.thread: int | None = None
        self.device = DeviceInterface(torch.device("cpu"))
        self.usual_feed: Feed | None = None
        self.reads_loss, self.marks_work, self.tells_calls = tells_passes, False, False
        self._listener, self._tells_passes = listener, tells_passes
        self._here = _ThreadState()
        self._feeds = loaders.Feeds()
        self._hooks = module_calls.GlobalHooks(self._before_module, self._after_module)
        self._compiled_updates = optimizer_calls.CompiledUpdates()
        self.calls_left = 0
        self._usual_calls = 0  # how many calls a pass has, as the first pass and the recorded ones have shown
        self._calls: list[Inputs] | None = None  # the inputs of the running pass's calls so far
        self._batches_have_masks = self._has_read_loss = False
        self.optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._weights: dict[int, int] = {}  # how many each optimizer has, by its id
        self._recorder: StepRecorder | None = None
        self._updates: dict[int, list[_OptimizerRange]] = {}  # those running in a recorded step, by thread

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Watch torch while inside. This is for the length of a run."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._hooks.installed())
            stack.enter_context(self._feeds.fetches_wrapped(self._watched_fetch))
            stack.enter_context(loaders.starts_wrapped(self._watched_start))
            stack.enter_context(module_calls.room_for_hook_frames())
            stack.enter_context(autograd.engine_wrapped(self._watched_engine))
            stack.enter_context(autograd.divisors_readable())
            stack.enter_context(optimizer_calls.steps_hooked(self._after_update, after=True))
            stack.enter_context(optimizer_calls.loss_scalers_wrapped(self._watched_scaler))
            stack.enter_context(optimizer_calls.saves_wrapped(self._watched_save))
            stack.enter_context(compiled_code.calls_seen(self._entering_compiled_code, self._left_compiled_code))
            if self._tells_passes:
                stack.enter_context(optimizer_calls.steps_hooked(self._before_update, after=False))
                stack.enter_context(module_calls.checkpoints_seen(self._before_code))
            stack.callback(self.silence)
            yield

    @contextlib.contextmanager
    def recording(self, recorder: StepRecorder) -> Iterator[None]:
        """Tell this recorder of every layer and phase while inside. This is for the length of one step."""
        with contextlib.ExitStack() as stack:
            self._set_recorder(recorder)
            stack.callback(self._set_recorder, None)
            self.calls_left = _MOST_CALLS
            self._hooks.put_in_both()
            stack.enter_context(module_calls.hooked_in_compiled_code(_enter_layer, _exit_layer, recorder.model.modules))
            if not self._tells_passes:
                stack.enter_context(optimizer_calls.steps_hooked(self._before_update, after=False))
            stack.enter_context(optimizer_calls.zero_grad_wrapped(functools.partial(_as_phase, "zero_grad")))
            stack.enter_context(optimizer_calls.clipping_wrapped(functools.partial(_as_phase, "clip")))
            stack.enter_context(deepspeed.update_wrapped(functools.partial(_as_phase, "optimizer")))
            stack.enter_context(kineto.custom_operators_recorded())
            stack.enter_context(cuda_graphs.replays_noted())
            stack.enter_context(compilation.calls_intercepted(recorder.graphs.run, recorder.graphs.replay))
            stack.enter_context(cuda_graphs.graph_captures_inside(_during_capture))
            stack.enter_context(dynamo.compile_callbacks(_before_compile, _after_compile))
            yield

    def _set_recorder(self, recorder: StepRecorder | None) -> None:
        global _recorder
        _recorder = self._recorder = recorder
        self._updates.clear()

    def _active(self) -> StepRecorder | None:
        return None if self._recorder is None else active()

    def watching_iterator(self, kind: type) -> contextlib.AbstractContextManager[None]:
        """While inside, ``__next__`` of this class counts as a fetch, as that of a DataLoader's iterator does."""
        return loaders.iterator_wrapped(kind, self._watched_fetch)

    def begin_step(self) -> None:
        """A step begins on the calling thread. What was fetched since the last step stays in its stats."""
        stats, self.thread = self.stats, get_ident()
        stats.began_ns, stats.passes, stats.sequences = time.perf_counter_ns(), [], 0
        self.expect_calls()

    def expect_calls(self, count: int = 0) -> None:
        """Put the module hook in for so many calls of a model; by default for those of a new pass."""
        usual_calls = self._usual_calls if self._recorder is None else 0
        self._calls, self.calls_left = None, count or usual_calls or _MOST_CALLS
        if not self._hooks.wanted:
            self._hooks.put_in_before()

    def tell_calls(self) -> None:
        """Tell the listener of each outermost call, until it clears `tells_calls` again."""
        self.tells_calls = True
        if not self._hooks.wanted:
            self._hooks.put_in_before()

    def note_loss(self, loss: Any, factor: float = 1, is_share: bool = False) -> None:
        """Keep the loss of the running step without waiting for the GPU.

        Args:
            factor: The batch's loss is this many times `loss`.
            is_share: `loss` is only the batch's share of a loss, which is the sum over the update cycle.
        """
        if type(loss) is torch.Tensor and loss.numel() == 1 and (divisor := autograd.constant_divisor(loss)):
            stats = self.stats
            # A recorded step's loss is read after the step, or the copy would show in its trace.
            stats.losses.append(self.device.read_later(loss) if self._recorder is None else loss.data)
            stats.loss_factor, stats.loss_is_share, stats.loss_divisor = factor, is_share, divisor

    def silence(self) -> None:
        """Stop noting and telling for good.

        Some patches go on being called: one that someone has covered with their own, and all of them in a forked child.
        """
        if self._recorder is not None:
            self._set_recorder(None)
        self._listener, self.thread, self.stats = LoopListener(), _NO_THREAD, StepStats()
        self.tells_calls, self.calls_left = False, 0
        self._hooks.take_out()

    @dynamo.unseen_by_dynamo
    def _tell(self, method: Callable[..., object], *args: Any) -> None:
        """Call a method, and hand any fault to the listener instead of the user's code."""
        try:
            method(*args)
        except Exception as error:
            self._listener.give_up(error)

    # Fetches

    def _watched_fetch(self, fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wrap an iterator's ``__next__``, so that it adds the wait and the batch to the step's stats."""

        def call(iterator: Any) -> Any:
            if is_compiling():
                return fetch(iterator)
            here, feed = self._here, self._feeds.get(id(iterator)) or self._feeds.add(iterator)
            if here.feed is not None:  # this loader lies inside another, as under Accelerate
                here.feed.inner = feed
                return fetch(iterator)
            if here.depth and self._is_in_a_call(own_calls=0):  # a model's own loader is part of its forward
                return fetch(iterator)
            if feed is not self.usual_feed:
                self._tell(self._listener.fetching, feed, sys._getframe().f_back or sys._getframe())
            here.feed, start = feed, time.perf_counter_ns()
            try:
                batch = fetch(iterator) if self._recorder is None else call_in_phase("data", fetch, iterator)
            except BaseException:
                self._tell(self._listener.exhausted)
                raise
            finally:
                here.feed = None
                if is_ours := self.thread in (get_ident(), None):
                    self.stats.wait_ns += time.perf_counter_ns() - start  # type: ignore[operator]
            if is_ours:
                self._tell(self._note_batch, feed, batch)
            return batch

        dynamo.never_compile([call])
        return call

    def _watched_start(self, start: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wrap ``iter(loader)``, so that the listener hears how long starting its workers takes."""

        def call(loader: Any) -> Any:
            if is_compiling() or self._here.feed is not None or get_ident() != self.thread:
                return start(loader)
            began_ns = time.perf_counter_ns()
            iterator = start(loader)
            source = id(getattr(loader, "dataset", loader))
            self._tell(self._listener.started_loader, source, time.perf_counter_ns() - began_ns)
            return iterator

        dynamo.never_compile([call])
        return call

    def _note_batch(self, feed: Feed, batch: Any) -> None:
        stats, samples = self.stats, feed.asked.popleft() if feed.asked else None
        if not samples:
            samples = samples_by_shape([tensor.shape for tensor in first_tensors([batch])])
            stats.has_guessed_samples = True
        if len(stats.batches) < _MOST_BATCHES:
            stats.batches.append((feed, samples))
        stored = batch.data if type(batch) is not list and isinstance(batch, UserDict) else batch
        if isinstance(stored, dict):
            for key in _MASKS:
                if (mask := dict.get(stored, key)) is not None:
                    self._batches_have_masks = True
                    self._note_mask(mask)
        if stats.passes:  # another pass follows
            self.expect_calls()
        if self._tells_passes:
            self._listener.fetched(batch)

    def _note_mask(self, mask: Any) -> None:
        """Keep an attention mask, whose padding is counted as the step ends."""
        masks = self.stats.masks
        has_room = len(masks) < _MOST_MASKS_ON_A_GPU or (len(masks) < _MOST_BATCHES and getattr(mask, "is_cpu", False))
        if has_room and type(mask) is torch.Tensor and mask.dim() == 2 and mask.layout is torch.strided:
            masks.append(mask)

    # Calls of models

    def _before_module(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        """The global hook before each module's call.

        In a recorded step, it has the recorder open the layer's range, which `_after_module` closes. In any other, it
        takes itself out once it has seen enough.
        """
        if is_compiling():
            return
        here = self._here
        if here.feed is None and not here.is_in_backward:
            try:
                if self.tells_calls:
                    self._follow_call(module, sys._getframe(1))
                if self.calls_left and get_ident() == self.thread:
                    self._note_inputs(sys._getframe(1))
                    if isinstance(module, SEQUENCE_LAYERS) and args and not self.stats.sequences:
                        self.stats.sequences = sequences_in(module, args[0])
            except Exception as error:
                self._listener.give_up(error)
        if (recorder := self._recorder) is not None:
            recorder.before_module(module, args)
        elif not (self.calls_left or self.tells_calls):
            here.depth = 0
            self._hooks.take_out()

    def _follow_call(self, module: torch.nn.Module, frame: FrameType) -> None:
        """Tell the listener of this call, unless it lies inside one that the listener has claimed as a whole."""
        here = self._here
        if here.depth and (id(module) != here.outermost or self._is_in_a_call(own_calls=1)):
            here.depth += id(module) == here.outermost
        elif self._listener.calling(module, frame) and self.tells_calls:
            here.outermost, here.depth = id(module), 1
            self._hooks.put_in_both()

    def _note_inputs(self, frame: FrameType) -> None:
        """Note the inputs of a pass's first call, and of later calls with ids, as for documents after their queries."""
        if not self.stats.began_ns:
            self.calls_left -= 1
            self._listener.calling_between_steps()
            return
        calls = self._calls
        if calls is not None and module_calls.lies_in_calls(frame, 2):  # this is a layer inside the model
            return
        values, mask = module_calls.inputs_in(frame)
        inputs = tuple([(tensor.shape, tensor.dtype) for tensor in first_tensors(values)])
        if not inputs or (calls is not None and not are_ids(*inputs[0])):
            return
        if calls is None:
            calls = self._calls = []
            self.stats.passes.append(calls)
        calls.append(inputs)
        self.calls_left -= 1
        if len(calls) > self._usual_calls:
            self._usual_calls = len(calls)
        if mask is not None and not self._batches_have_masks:
            self._note_mask(mask)

    def _after_module(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if is_compiling():
            return
        here = self._here
        if here.depth and id(module) == here.outermost and not here.is_in_backward:
            here.depth -= 1
            if self.stats.work_end is not None and get_ident() == self.thread:
                self._tell(self._mark_work)
        if (recorder := self._recorder) is not None:
            recorder.after_module(module)

    def _is_in_a_call(self, own_calls: int) -> bool:
        """Check on the stack that the outermost call is still running. After Ctrl-C, torch runs no hook at its end."""
        if not module_calls.lies_in_calls(sys._getframe(), own_calls + 1):
            self._here.depth = 0
        return self._here.depth > 0

    def _before_code(self, callee: Any, frame: FrameType) -> None:
        """As `_before_module`, for compiled or checkpointed code, where no hook runs."""
        here = self._here
        if not (here.depth or here.feed or here.is_in_backward):
            if self.tells_calls:
                self._tell(self._listener.calling, callee, frame)
            if self.calls_left and get_ident() == self.thread:
                self._tell(self._note_inputs, frame)

    def _entering_compiled_code(self, frame: FrameType) -> None:
        """Treat compiled code as a call of the model, and prepare to find out whether it steps an optimizer."""
        here, is_of_interest = self._here, self.tells_calls or self.calls_left or self.stats.has_backward
        if not is_of_interest or here.depth or here.feed or here.is_in_backward:
            return
        if (callee := compiled_code.callee_in(frame)) is None:
            return
        if not isinstance(getattr(callee, "__self__", None), torch.optim.Optimizer):
            self._before_code(callee, frame)
        if not isinstance(callee, torch.nn.Module) and self.thread in (None, get_ident()):
            with optimizer_calls.STEP_HOOKS.attempted():
                here.may_update, here.is_in_compiled_function = self._compiled_updates.before_call(callee), True
            if self.stats.has_backward:
                self._open_compiled_update()

    def _open_compiled_update(self) -> None:
        """In a compiled function that steps an optimizer, count all that follows backward as the update."""
        here = self._here
        if (recorder := self._active()) and here.may_update and here.compiled_update is None:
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
            self._after_update(optimizer)

    # Backward

    def _watched_scaler(self, scale: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a gradient scaler, so that the loss is read before it is scaled."""

        def call(scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_wanted = not is_compiling() and self.reads_loss and not self._has_read_loss
            if is_wanted and args and self.thread in (get_ident(), None):
                self._has_read_loss = True
                self._tell(self.note_loss, args[0])
            return scale(scaler, *args, **kwargs)

        dynamo.never_compile([call])
        return call

    def _watched_engine(self, run_backward: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap autograd's engine.

        Only an outermost ``backward`` ends a pass: ``autograd.grad`` and nested runs do not.
        """

        def call(*args: Any, **kwargs: Any) -> Any:
            if not args or "accumulate_grad" not in kwargs:
                autograd.ENGINE.fail()
                return run_backward(*args, **kwargs)
            here, is_ours = self._here, get_ident() == self.thread
            if here.is_in_backward or not kwargs["accumulate_grad"] or is_compiling():
                if self._has_read_loss and is_ours:  # what was scaled was no loss, but a gradient penalty's input
                    self._has_read_loss, self.stats.losses = False, self.stats.losses[:-1]
                return _run_backward(self._active(), run_backward, args, kwargs)
            # On a GPU, the nested backward of a reentrant checkpoint runs on autograd's own thread.
            if not is_ours and autograd.served_thread() not in (None, get_ident()):
                return _run_backward(self._active(), run_backward, args, kwargs)
            self._tell(self._before_backward, args[0])
            here.is_in_backward = has_failed = True
            try:
                if self._recorder is None:
                    gradients = run_backward(*args, **kwargs)
                else:
                    gradients = _run_backward(active(), run_backward, args, kwargs)
                has_failed = False
                return gradients
            finally:
                here.is_in_backward = False
                self._tell(self._after_backward, has_failed)

        dynamo.never_compile([call])
        return call

    def _before_backward(self, roots: Any) -> None:
        if self._tells_passes:
            self._listener.backward_starting(roots)
        if get_ident() == self.thread:
            if self.reads_loss and not self._has_read_loss and len(roots) == 1:
                self.note_loss(roots[0])
            self._has_read_loss = False

    def _after_backward(self, has_failed: bool) -> None:
        if get_ident() == self.thread:
            stats = self.stats
            stats.trained_passes, stats.has_backward = len(stats.passes), True
            self.expect_calls()
            if has_failed:
                stats.has_failed = True
            elif self.marks_work:
                self._mark_work()
        if self._tells_passes:
            self._listener.backward_ended()
        if self._recorder is not None:
            self._open_compiled_update()

    # Updates

    def _before_update(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Open the optimizer's range. Given a closure, as by Lightning, it opens only after forward and backward."""
        is_positional = len(args) > 1  # the first is the optimizer
        closure = args[1] if is_positional else kwargs.get("closure")
        if (closure is None and self._recorder is None) or is_compiling():
            return None
        has_closure = callable(closure) and not isinstance(closure, torch.nn.Module)  # some take the model there
        if has_closure:
            self._tell(self._listener.running_closure, optimizer, sys._getframe(1))
        if (recorder := self._active()) is None:
            return None
        update = _OptimizerRange(closure, recorder)
        self._updates.setdefault(get_ident(), []).append(update)
        if not has_closure:
            update.open()
            return None
        return ((args[0], update, *args[2:]), kwargs) if is_positional else (args, {**kwargs, "closure": update})

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        if is_compiling():
            return
        if self._recorder is not None and (recorder := active()):
            if running := self._updates.get(get_ident()):
                running.pop().close()
            recorder.optimizers[id(optimizer)] = weakref.ref(optimizer)
            recorder.guard(recorder.first_calls.note_update)
        if self._tells_passes:
            self._tell(self._listener.updated)
        if get_ident() == self.thread or (self.thread is not None and autograd.served_thread() == self.thread):
            self.stats.weights += self._weights.get(id(optimizer)) or self._count_weights(optimizer)
            if self.marks_work:
                self._tell(self._mark_work)

    def _mark_work(self) -> None:
        self.stats.work_end = self.device.timestamp_if_possible()

    def _count_weights(self, optimizer: Any) -> int:
        """Count an optimizer's weights at its first step. The count tells the models of a sweep apart."""
        count = 1
        with contextlib.suppress(Exception):  # it may be any kind of optimizer
            count = sum(weight.numel() for group in optimizer.param_groups for weight in group["params"]) or 1
        weakref.finalize(optimizer, self._weights.pop, id(optimizer), None).atexit = False
        self.optimizers[id(optimizer)] = optimizer
        return self._weights.setdefault(id(optimizer), count)

    # Checkpoints

    def _watched_save(self, save: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function that writes a checkpoint, so that the listener hears of each outermost call."""

        def call(*args: Any, **kwargs: Any) -> Any:
            here = self._here
            is_enclosed = is_compiling() or here.is_saving or here.feed or here.is_in_backward or here.depth
            caller = sys._getframe().f_back  # there is none under `atexit`
            if is_enclosed or (caller is not None and caller.f_globals.get("__name__") == _PICKLES_TENSORS):
                return save(*args, **kwargs)
            self._tell(self._listener.saving)
            here.is_saving = True
            try:
                return save(*args, **kwargs)
            finally:
                here.is_saving = False
                self._tell(self._listener.saved)

        dynamo.never_compile([call])
        return call


class _OptimizerRange(patches.StandIn):
    """The range of a running optimizer step. It stands in for the user's closure, which runs outside that range."""

    def __init__(self, closure: Any, recorder: StepRecorder) -> None:
        super().__init__(closure)
        self._recorder = recorder
        self._entry: OpenRange | None = None

    def open(self) -> None:
        self._entry = self._recorder.guard(self._recorder.open, Kind.PHASE, "optimizer")

    def close(self) -> None:
        self._recorder.guard(self._recorder.close, self._entry)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.close()
        result = self.__wrapped__(*args, **kwargs)
        self.open()
        return result


def _run_backward(recorder: StepRecorder | None, run_backward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run autograd's engine, inside the recorder's backward phase if there is a recorder."""
    if recorder is None:
        return run_backward(*args, **kwargs)
    recorder.guard(recorder.stop_if_too_large)
    keeps_graph = bool(args[2]) if len(args) > 2 else False  # after the roots and their gradients
    with recorder.backward.running(args[0], kwargs["accumulate_grad"], keeps_graph):
        return run_backward(*args, **kwargs)


def is_recording() -> bool:
    """Whether any thread of this process is recording a step."""
    return _recorder is not None


def active() -> StepRecorder | None:
    """The recorder of the step that the calling thread works for, if that step is recorded."""
    recorder = _active_on_any_thread()
    return recorder if recorder is not None and recorder.is_at_work_here() else None


def _active_on_any_thread() -> StepRecorder | None:
    """The process's recorder. There is none while a compiler traces the user's code."""
    if is_compiling():
        return None
    recorder = _recorder
    return recorder if recorder is not None and recorder.compiling is None else None


def call_in_phase(phase: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function. In a recorded step, its work counts under this phase."""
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
        recorder.before_module(module, args)


def _exit_layer(module: torch.nn.Module, _args: Any, _output: Any) -> None:
    if recorder := _active_on_any_thread():
        recorder.after_module(module)


def _before_compile(*_: Any) -> None:
    if (recorder := _recorder) is not None:
        recorder.guard(recorder.enter_compilation)


def _after_compile(*_: Any) -> None:
    if (recorder := _recorder) is not None:
        recorder.guard(recorder.exit_compilation)


@contextlib.contextmanager
def _during_capture() -> Iterator[None]:
    """Count the capture of a CUDA graph as compilation, since what it launches does not run."""
    recorder = _recorder
    entry = recorder.guard(recorder.open, Kind.OVERHEAD, "compile") if recorder else None
    try:
        yield
    finally:
        if recorder is not None:
            recorder.guard(recorder.close, entry)


dynamo.never_compile([active, _active_on_any_thread, StepRecorder.is_at_work_here, autograd.served_thread])
dynamo.never_compile([call_in_phase, _run_backward, _enter_layer, _exit_layer])
dynamo.never_compile(
    [LoopObserver._before_module, LoopObserver._after_module, LoopObserver._before_update, LoopObserver._after_update]
)
