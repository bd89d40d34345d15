"""The autograd engine, and what its nodes hold."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_gpuprof.torch_internals import patches
from lightning_gpuprof.torch_internals.features import Feature, find

ENGINE = Feature(
    "torch.autograd:_engine_run_backward",
    "torch.autograd:Variable._execution_engine.queue_callback",
    "torch.autograd:_get_sequence_nr",
    without="Saved bytes, gradient sizes and the NVTX ranges of backward are missing",
)
SAVED_TENSORS = Feature(
    "torch._C:_autograd.SavedTensor.data", without="Saved bytes are unknown", note_id="no-saved-bytes"
)


def engine_wrapped(wrap: patches.Wrap) -> contextlib.AbstractContextManager[None]:
    """Intercept the one function that ``backward`` and ``grad`` both end in."""
    if not ENGINE.available():
        return contextlib.nullcontext()
    return patches.wrapped(torch.autograd, "_engine_run_backward", wrap)


def after_backward(callback: Callable[[], None]) -> None:
    """From a node's hook: call back when the running backward ends, on the thread that ends it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# The sequence number that the calling thread's next node will get.
next_sequence_number: Callable[[], int] = find("torch.autograd:_get_sequence_nr") or (lambda: 0)


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def can_read_saved() -> bool:
    return ENGINE.available() and SAVED_TENSORS.available()


@functools.lru_cache(maxsize=1024)
def saved_attributes(node_type: type) -> tuple[str, ...]:
    """The raw attributes: ``_saved_*`` would unpack the tensors, and so run checkpoints again."""
    return tuple(name for name in dir(node_type) if name.startswith("_raw_saved_"))


def checkpoint_frame(saved: Any) -> Any:
    """The non-reentrant checkpoint that a saved tensor stands in for, if any."""
    hook = getattr(saved, "unpack_hook", None)
    while variables := _closure_of(hook):
        if type(variables.get("frame")).__name__ == "_CheckpointFrame":
            return variables["frame"]
        hook = variables.get("unpack_hook")
    return None


def checkpoint_inputs(frame: Any) -> list[Any]:
    """What a checkpoint keeps in order to run again."""
    saved: list[Any]
    if hasattr(frame, "saved_args"):
        saved = [item for item in frame.saved_args if isinstance(item, torch._C._autograd.SavedTensor)]
    else:
        saved = getattr(frame.input_saver.grad_fn, "_raw_saved_tensors", [])
    return [item.data for item in saved] + list(_cached_outputs(frame))


def _cached_outputs(frame: Any) -> Iterator[Any]:
    """What a selective checkpoint's policy chose to keep."""
    context = _closure_of(frame.recompute_fn).get("recompute_context")
    pending = [getattr(context, "storage", None)]
    for item in pending:
        if isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, list | tuple):
            pending += item
        else:
            yield getattr(item, "val", item)


def _closure_of(function: Any) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if not hasattr(function, "__code__"):
        return variables
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # never assigned
            variables[name] = cell.cell_contents
    return variables
