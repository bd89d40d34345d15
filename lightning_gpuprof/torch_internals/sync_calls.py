"""Hearing of each call that makes the host wait for the GPU, while its Python stack is still there.

torch's sync debug mode reports them as warnings. A warnings filter of ours, kept ahead of the user's own, takes
those and no others. Python's record of the warnings that it has shown is left as it is.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_gpuprof.torch_internals import dynamo, patches
from lightning_gpuprof.torch_internals.features import Feature


def _mode_can_be_set() -> bool:
    mode = torch._C._cuda_get_sync_debug_mode()
    torch._C._cuda_set_sync_debug_mode(mode)
    return type(mode) is int


SYNC_REPORTS = Feature(
    "torch._C:_cuda_get_sync_debug_mode",
    "torch._C:_cuda_set_sync_debug_mode",
    "torch._C:_cuda_synchronize",
    works=_mode_can_be_set,
    without="Host synchronisations have no source line",
)
_OFF, _WARN = 0, 1
_SYNCHRONISED = "called a synchronizing CUDA operation"
_MODE_IS_NEW = "Synchronization debug mode is a prototype"
_FILTERS_CHANGED = ("_filters_mutated", "_filters_mutated_lock_held")  # the second since Python 3.14

_listeners: list[Callable[[], None]] = []
_filter_lists: dict[int, Any] = {}  # those that have our filter; catch_warnings works on copies
_users_mode = _OFF  # what they have set, and what they are told


@dynamo.unseen_by_dynamo
def _report() -> None:
    for listener in _listeners:
        listener()


class _OurWarnings:
    """Takes the place of a warnings filter's compiled pattern, and so is called with each warning's text."""

    pattern = _SYNCHRONISED

    def match(self, text: str) -> bool:
        if not _listeners:  # only a call that began while we listened
            return text.startswith(_SYNCHRONISED) and torch.cuda.get_sync_debug_mode() == _OFF
        if text.startswith(_SYNCHRONISED):
            _report()
            return _users_mode == _OFF
        return text.startswith(_MODE_IS_NEW)


dynamo.never_compile([_OurWarnings.match])
_FILTER = ("ignore", _OurWarnings(), UserWarning, None, 0)


@contextlib.contextmanager
def reported_to(listener: Callable[[], None]) -> Iterator[None]:
    """Call `listener` after each synchronisation. The user's own debug mode goes on working.

    Another thread's call may still be under way at the end, and warn as it returns. So our filter stays until
    `remove_filter`.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(patches.appended(_listeners, listener))
        stack.enter_context(_filter_kept_first())  # also for the warning that the trial of the mode gives
        if SYNC_REPORTS.available():
            stack.enter_context(patches.wrapped(torch._C, "_cuda_synchronize", _reporting))
            stack.enter_context(patches.wrapped(torch.cuda.Event, "synchronize", _reporting))
            stack.enter_context(_at_least_warning())
        yield


@contextlib.contextmanager
def _at_least_warning() -> Iterator[None]:
    """Keep the debug mode on while inside. The user may read and set it, and keeps what they set last."""
    get_mode, set_mode = torch._C._cuda_get_sync_debug_mode, torch._C._cuda_set_sync_debug_mode

    def get_users_mode(*_: Any, **__: Any) -> int:
        return _users_mode

    def set_users_mode(mode: int, *args: Any, **kwargs: Any) -> Any:
        global _users_mode
        result = set_mode(mode or _WARN, *args, **kwargs)
        _users_mode = mode
        return result

    dynamo.never_compile([get_users_mode, set_users_mode])
    set_users_mode(get_mode())  # type: ignore[arg-type]
    try:
        with (
            patches.wrapped(torch._C, "_cuda_get_sync_debug_mode", lambda _: get_users_mode),
            patches.wrapped(torch._C, "_cuda_set_sync_debug_mode", lambda _: set_users_mode),
        ):
            yield
    finally:
        set_mode(_users_mode)


@functools.lru_cache(maxsize=4)
def _reporting(synchronize: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that waits for the GPU, but that the debug mode does not report."""

    def call(*args: Any, **kwargs: Any) -> Any:
        result = synchronize(*args, **kwargs)
        _report()
        return result

    dynamo.never_compile([call])
    return call


@contextlib.contextmanager
def _filter_kept_first() -> Iterator[None]:
    """Keep our filter first. Otherwise "error", set in mid-step, would make a synchronisation raise."""

    def put_first() -> None:
        filters = _filter_lists.setdefault(id(warnings.filters), warnings.filters)
        filters[:] = [_FILTER, *_without_ours(filters)]

    def putting_first(changed: Callable[[], None]) -> Callable[[], None]:
        def call() -> None:
            changed()
            if _listeners:
                put_first()

        dynamo.never_compile([call, put_first, _without_ours])
        return call

    try:
        with contextlib.ExitStack() as stack:
            for name in _FILTERS_CHANGED:
                if hasattr(warnings, name):
                    stack.enter_context(patches.wrapped(warnings, name, putting_first))
            put_first()
            yield
    finally:
        remove_filter(but_from=warnings.filters)


def remove_filter(but_from: object = None) -> None:
    """Take our filter out of every list of filters, other than `but_from`."""
    for key, filters in list(_filter_lists.items()):
        if filters is not but_from:
            filters[:] = _without_ours(_filter_lists.pop(key))


def _without_ours(filters: list[Any]) -> list[Any]:
    return [entry for entry in filters if entry is not _FILTER]
