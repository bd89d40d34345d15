"""Patches for the rest of an isolated process's life. They are never undone, as the process is killed."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

from lightning_gpuprof.torch_internals import imports


def when_imported(module: str, patch: Callable[[Any], None]) -> None:
    """Call `patch` with a module as soon as the script has imported it."""
    imports.when_imported(module, lambda: patch(sys.modules[module]))


def route(module: str, path: str, around: Callable[..., Any]) -> None:
    """Send the calls of a module's function or class to ``around(original, *args, **kwargs)``.

    The patch goes in when the module is imported. A release that lacks the name is left alone.
    """
    when_imported(module, functools.partial(_route, path, around))


def _route(path: str, around: Callable[..., Any], module: Any) -> None:
    from lightning_gpuprof.torch_internals import patches  # it takes long to import, and few Pythons get here

    try:
        original = operator.attrgetter(path)(module)
    except AttributeError:
        return
    if isinstance(original, type):
        setattr(module, path, proxy_class(original, around))
    else:
        patches.route(module, path, around)


class BuiltinProxy:
    """Replaces a built-in function and behaves like one: it does not bind as a method, and it pickles as the original.

    The pickle matters to the datasets library. It finds cached results by the pickle of the script's function, which
    includes the functions that it calls.
    """

    def __init__(self, original: Any, replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._replacement, self._name = replacement, str(original.__name__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


def proxy_class(original: Any, around: Callable[..., Any]) -> Any:
    """A replacement for a native class, which cannot be patched. ``around(original, ...)`` makes its instances."""

    class Kind(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if cls is stand_in else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> Any:
            return isinstance(instance, original) if cls is stand_in else super().__instancecheck__(instance)

    names = {"__module__": original.__module__, "__doc__": original.__doc__}
    try:
        stand_in = Kind(original.__name__, (original,), names)
    except TypeError:  # it is final
        stand_in = Kind(original.__name__, (), names)
    return stand_in
