"""Autograd's engine and its threads, and what its nodes hold.

Autograd has one thread for each GPU, which serves all the threads that train on it. torch copies a thread's local
objects to whichever thread runs a node of its backward. So a tag among those tells whose backward a thread is running.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_gpuprof.torch_internals import dynamo, patches
from lightning_gpuprof.torch_internals.features import Feature, find, succeeds

_CHECKPOINT = "torch.utils.checkpoint"
_SAVED_PREFIX = "_raw_saved_"
_next_number = find("torch.autograd:_get_sequence_nr")

# The sequence number that the calling thread's next node will get.
next_sequence_number: Callable[[], int] = _next_number if succeeds(lambda: type(_next_number()) is int) else lambda: 0

# Held weakly: the class that make_graphed_callables makes for each call keeps its graphs, and so their memory.
_saved_attributes: weakref.WeakKeyDictionary[type, tuple[str, ...]] = weakref.WeakKeyDictionary()


def _trial_node() -> Any:
    """A node that has saved two tensors. No backward is tried, as its threads would keep the process from forking."""
    with torch.inference_mode(False), torch.enable_grad():
        factor = torch.ones(1, device="cpu", requires_grad=True)
        return (factor * factor).grad_fn


def _numbers_nodes() -> bool:
    first = next_sequence_number()
    return first <= sequence_number(_trial_node()) < next_sequence_number()


def _shows_saved() -> bool:
    node = _trial_node()
    return any(getattr(node, name).data is not None for name in saved_attributes(node.__class__))


ENGINE = Feature(
    "torch.autograd:_engine_run_backward(t_outputs)",
    "torch.autograd:Variable._execution_engine.queue_callback",
    "torch.autograd:_get_sequence_nr",
    reads=["_sequence_nr", "accumulate_grad"],
    works=_numbers_nodes,
    without="Saved bytes and gradient sizes are unknown, and backward has no NVTX ranges",
    note_id="no-gradient-sizes",
)
SAVED_TENSORS = Feature(
    "torch._C:_autograd.SavedTensor.data",
    "torch:Tensor._base",
    reads=[
        *(_SAVED_PREFIX, "_raw_saved_tensors", "_raw_saved_other", "_wrapped_node"),
        *("saved_args", "input_saver", "recompute_fn", "recompute_context"),
    ],
    works=_shows_saved,
    without="Saved bytes are unknown",
    note_id="no-saved-bytes",
)


# This switch keeps the calling thread's operators from torch's profiler, also in the middle of a session.
OPERATOR_SWITCH = Feature(
    "torch.autograd:_enable_record_function",
    works=lambda: find("torch.autograd:_enable_record_function")(True) is None,
    without="Steps that repeat an earlier one take longer to record, and launching gloo's collectives is not timed",
)
record_operators: Callable[[bool], None] = find(OPERATOR_SWITCH.needs[0])


def engine_wrapped(wrap: patches.Wrap) -> contextlib.AbstractContextManager[None]:
    """Intercept the one function that ``backward`` and ``grad`` both end in.

    The wrapper gets the roots as its first argument, and the keyword ``accumulate_grad``, or else `ENGINE` has failed.
    """
    if not ENGINE.available():
        return contextlib.nullcontext()
    return patches.wrapped(torch.autograd, "_engine_run_backward", wrap)


def after_backward(callback: Callable[[], None]) -> None:
    """From a node's hook: call back when the running backward ends, on the thread that ends it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def sequence_number(node: Any) -> int:
    """The number that a node got as it was made. `ENGINE` must be available."""
    return int(node._sequence_nr())


def can_read_saved() -> bool:
    """Whether this torch shows what its nodes have saved."""
    return ENGINE.available() and SAVED_TENSORS.available()


def saved_attributes(node_type: type) -> tuple[str, ...]:
    """The names of a node's raw saved tensors. ``_saved_*`` would unpack them, and so run checkpoints again."""
    names = _saved_attributes.get(node_type)
    if names is None:
        names = _saved_attributes[node_type] = tuple(name for name in dir(node_type) if name.startswith(_SAVED_PREFIX))
    return names


def unwrapped(node: Any) -> Any:
    """An in-place operation on a view hides its node inside a ``CopySlices``. torch shows that node since 2.14."""
    return getattr(node, "_wrapped_node", None) or node


def checkpoint_frame(saved: Any) -> Any:
    """The non-reentrant checkpoint that a saved tensor stands in for, if any."""
    hooks = [getattr(saved, "unpack_hook", None)]
    if getattr(hooks[0], "__module__", None) != _CHECKPOINT and type(saved.data).__module__ != _CHECKPOINT:
        return None
    for hook in hooks:
        for value in _closure_of(hook).values():
            if type(value).__module__ == _CHECKPOINT and hasattr(value, "recompute_fn"):
                return value
            if getattr(value, "__module__", None) == _CHECKPOINT and value not in hooks:
                hooks.append(value)
    SAVED_TENSORS.fail()
    return None


def checkpoint_inputs(frame: Any) -> list[Any]:
    """The tensors that a non-reentrant checkpoint keeps in order to run again."""
    try:
        saved: list[Any]
        if hasattr(frame, "saved_args"):
            saved = [item for item in frame.saved_args if isinstance(item, torch._C._autograd.SavedTensor)]
        else:
            node = frame.input_saver.grad_fn
            saved = [] if node is None else node._raw_saved_tensors
        return [item.data for item in saved] + list(_cached_outputs(frame))
    except (AttributeError, LookupError, TypeError):
        SAVED_TENSORS.fail()
        return []


def _cached_outputs(frame: Any) -> Iterator[Any]:
    """What a selective checkpoint's policy chose to keep."""
    context = _closure_of(frame.recompute_fn)["recompute_context"]
    pending = [getattr(context, "storage", None)]
    for item in pending:
        if isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, list | tuple):
            pending += item
        elif isinstance(output := getattr(item, "val", item), torch.Tensor):
            yield output


def _closure_of(function: Any) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if not hasattr(function, "__code__"):
        return variables
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # never assigned
            variables[name] = cell.cell_contents
    return variables


# What a loss was divided by

# Before 2.10, torch shows a saved tensor only by unpacking it. If a hook has packed it, that may run a checkpoint again
# or use up what backward needs. So we read only the nodes that were made after the last such hook had ended.
_SHOWS_PACKED = SAVED_TENSORS.missing() is None
HOOK_ENDS = Feature(
    "torch._C:_autograd._pop_saved_tensors_default_hooks",
    reads=["_saved_other"],
    without="A loss that the loop divides or multiplies is unknown",
)
_last_hook = threading.local()  # its `end` is a sequence number, which each thread counts for itself


def divisors_readable() -> contextlib.AbstractContextManager[None]:
    """Call `constant_divisor` only inside this."""

    def noting_the_end(pop_hooks: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            _last_hook.end = next_sequence_number()
            return pop_hooks(*args, **kwargs)

        dynamo.never_compile([call])
        return call

    if _SHOWS_PACKED or not HOOK_ENDS.available():
        return contextlib.nullcontext()
    return patches.wrapped(torch._C._autograd, "_pop_saved_tensors_default_hooks", noting_the_end)


def constant_divisor(loss: torch.Tensor) -> float | None:
    """The number that a tensor was last divided by; 1 if none, and None if that is unknown."""
    node: Any = loss.grad_fn
    kind = type(node).__name__
    if kind not in ("DivBackward0", "MulBackward0") or node.next_functions[1][0] is not None:  # no constant
        return 1
    other = None
    if _SHOWS_PACKED:
        other = getattr(getattr(node, "_raw_saved_other", None), "data", None)
    elif not _may_be_packed(node):
        with contextlib.suppress(AttributeError, RuntimeError):  # if it was freed or overwritten, backward will say so
            other = node._saved_other
    if not isinstance(other, torch.Tensor):
        return None
    if type(other) is not torch.Tensor or other.dim() or not other.is_cpu:
        return 1
    number = float(other.item().real) or 1
    return number if kind == "DivBackward0" else 1 / number


def _may_be_packed(node: Any) -> bool:
    """Whether a saved-tensor hook may have been active as this thread made the node."""
    if not (HOOK_ENDS.available() and ENGINE.available()):
        return True
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("a hook is active"):  # raises if one is
            return sequence_number(node) < getattr(_last_hook, "end", 0)
    except RuntimeError:
        return True


# Whose backward a thread runs

THREAD_TAGS = Feature(
    "torch._C:_stash_obj_in_tls",
    "torch._C:_is_key_in_tls",
    without="The work of other threads that train may be taken for the step's",
)
# Some releases, 2.8 and 2.11 among them, take no reference to what they store, and drop one as the thread ends. So the
# tag is the key alone, and the value one that Python never frees.
_NO_VALUE = 0
_stash, _has = map(find, THREAD_TAGS.needs)
_keys: dict[int, str] = {}  # the tag of each thread that has one
_last_tagged: int | None = None  # stands in for the tags where torch cannot carry them


def tag_thread() -> None:
    """Tag the calling thread, before it runs backward. The tag lasts as long as the thread."""
    global _last_tagged
    thread = threading.get_ident()
    if not (_stash and _has):
        THREAD_TAGS.available()
        _last_tagged = thread
    elif not _has(key := _keys.setdefault(thread, f"lightning_gpuprof.thread.{thread}")):
        _stash(key, _NO_VALUE)


def works_for(thread: int) -> bool:
    """Whether the calling thread is that one, or autograd's while it runs a backward of that one."""
    return threading.get_ident() == thread or served_thread() == thread


def served_thread() -> int | None:
    """The thread that the calling one works for, which may be itself; None if that thread has no tag."""
    if _last_tagged is not None:
        return _last_tagged
    for thread, key in list(_keys.items()):
        if _has(key):
            return thread
    return None
