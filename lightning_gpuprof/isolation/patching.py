"""Patching another library for good, once the script has imported it."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

from lightning_gpuprof.torch_internals import imports

# MERGED
# What takes the place of a function, a class or a tracker's object.


class Builtin:
    """A function that passes for a built-in one: it becomes no method in a class, and it has the original's pickle.

    The datasets library finds its cached results by the pickle of the script's function, and of those that it calls.
    """

    def __init__(self, original: Any, replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._replacement, self._name = replacement, str(original.__name__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


def class_made_by(original: Any, around: Callable[..., Any]) -> Any:
    """For a native class, which cannot be patched. ``around(original, *args, **kwargs)`` makes the instances."""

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


class NullTracker:
    """Stands for a tracker's run, or for anything that it gives, and takes any call."""

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> "NullTracker":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *_args: Any, **_kwargs: Any) -> "NullTracker":
        return self

    __getitem__ = __setitem__ = __delitem__ = __enter__ = __call__

    def __exit__(self, *_error: object) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __str__(self) -> str:
        return "trial"  # a script may name a folder after its run

    __fspath__ = __str__

    def connect(self, settings: Any = None, *_args: Any, **_kwargs: Any) -> Any:
        """ClearML gives a script its settings back."""
        return settings

    connect_configuration = connect


def when_imported(module: str, patch: Callable[[Any], None]) -> None:
    imports.when_imported(module, lambda: patch(sys.modules[module]))


def route(module: str, path: str, around: Callable[..., Any]) -> None:
    """Have ``around(original, *args, **kwargs)`` make the calls of a function or a class, if this release has it."""
    when_imported(module, functools.partial(_route, path, around))


def _route(path: str, around: Callable[..., Any], module: Any) -> None:
    from lightning_gpuprof.torch_internals import patches  # it takes long to import, and few Pythons get here

    try:
        original = operator.attrgetter(path)(module)
    except AttributeError:
        return
    if isinstance(original, type):
        setattr(module, path, class_made_by(original, around))
    else:
        patches.route(module, path, around)
