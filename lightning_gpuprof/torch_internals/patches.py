"""The one way to install something into code that is not ours, and to take it out again.

Each patch is a context manager, and that of an attribute gives its `Patch`. Patches may end in any order, and one that
someone else has covered with their own stays underneath it, so a replacement must do no harm when it is called after
its time.
"""

import contextlib
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from lightning_gpuprof.torch_internals import imports

_ABSENT: Any = object()
Wrap = Callable[[Any], Callable[..., Any]]  # from the original function to its replacement


@dataclass(eq=False)
class Patch:
    """One replaced attribute."""

    owner: Any
    name: str
    original: Any  # _ABSENT if the owner inherits the attribute
    replacement: Any

    def lift(self) -> None:
        """Give the attribute its original value again, unless someone has covered ours with their own."""
        if _own_value(self.owner, self.name) is self.replacement:
            if self.original is _ABSENT:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, self.original)

    def put_back(self) -> None:
        """Undo `lift`."""
        if _own_value(self.owner, self.name) is self.original:
            setattr(self.owner, self.name, self.replacement)


_installed: list[Patch] = []


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: Any) -> Iterator[Any]:
    """Give an attribute another value for a while. For a function, use `wrapped`."""
    patch = Patch(owner, name, _own_value(owner, name), replacement)
    setattr(owner, name, replacement)
    _installed.append(patch)
    try:
        yield patch
    finally:
        _undo(patch)


def _own_value(owner: Any, name: str) -> Any:
    if isinstance(owner, type):
        return vars(owner).get(name, _ABSENT)
    return getattr(owner, name, _ABSENT)


def _undo(patch: Patch) -> None:
    later = _installed[_installed.index(patch) + 1 :]
    _installed.remove(patch)
    on_top = next((other for other in later if other.owner is patch.owner and other.name == patch.name), None)
    if on_top is None:
        patch.lift()
    elif on_top.original is patch.replacement:
        on_top.original = patch.original


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrap: Wrap) -> Iterator[Any]:
    """Replace a function or a method by ``wrap(original)``, which gets the original's name and signature.

    Patch a method on its class: an instance that holds a function of ours no longer pickles.
    """
    with replaced(owner, name, _replacement(owner, name, wrap)) as patch:
        yield patch


def _replacement(owner: Any, name: str, wrap: Wrap) -> Any:
    original = getattr(owner, name)
    replacement: Any = functools.update_wrapper(wrap(original), original)
    # pickle saves a function by name, and checks that this name leads to it.
    if isinstance(owner, type):
        replacement.__module__, replacement.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
        if isinstance(inspect.getattr_static(owner, name), staticmethod):
            replacement = staticmethod(replacement)
    elif inspect.ismodule(owner):
        replacement.__module__, replacement.__qualname__ = owner.__name__, name
    return replacement


def route(module: Any, path: str, around: Callable[..., Any]) -> None:
    """Have ``around(original, *args, **kwargs)`` make the calls of a function such as ``Trainer.fit``, for good."""
    inside, _, name = path.rpartition(".")
    owner = operator.attrgetter(inside)(module) if inside else module
    is_of_the_class = isinstance(found := inspect.getattr_static(owner, name), classmethod)
    original = found.__func__ if is_of_the_class else getattr(owner, name)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, classmethod(call) if is_of_the_class else call)


def route_once_imported(modules: Iterable[str], path: str, around: Callable[..., Any]) -> None:
    """`route` in each of these modules, as soon as it is loaded."""

    def install(name: str) -> None:
        route(sys.modules[name], path, around)

    for name in modules:
        imports.when_imported(name, functools.partial(install, name))


@contextlib.contextmanager
def function_wrapped(module: ModuleType, name: str, wrap: Wrap) -> Iterator[Any]:
    """`wrapped` for a function that others import by name. A module that is loaded meanwhile gets the original back."""
    loaded_before = set(sys.modules)
    with wrapped(module, name, wrap) as patch:
        try:
            yield patch
        finally:
            for loaded in set(sys.modules) - loaded_before:
                _give_back(sys.modules.get(loaded), patch)


def _give_back(module: Any, patch: Patch) -> None:
    if issubclass(type(module), ModuleType):
        names = object.__getattribute__(module, "__dict__")  # any other access would make a lazy module load
        names.update({name: patch.original for name, value in list(names.items()) if value is patch.replacement})


@contextlib.contextmanager
def method_wrapped(kind: type, name: str, wrap: Wrap) -> Iterator[Any]:
    """`wrapped` for a method of a class that may be the user's own.

    It patches the class that defines the method. On one that only inherits it, the patch would hide a mixin's method.
    """
    owner = next(base for base in kind.__mro__ if name in vars(base))
    with replaced(owner, name, _PicklableMethod(vars(owner)[name], _replacement(owner, name, wrap))) as patch:
        yield patch


class _PicklableMethod:
    """A wrapped method that unpickles as the original, as dill and cloudpickle save a script's class whole."""

    def __init__(self, original: Any, replacement: Any) -> None:
        self._original, self._replacement = original, replacement

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        return self._replacement.__get__(instance, kind)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter([self._original]),)


@contextlib.contextmanager
def once_imported(module: str, patch: Callable[[Any], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    """Install ``patch(module)`` as soon as that module is loaded, which may be never."""
    with contextlib.ExitStack() as stack:

        def install() -> None:
            stack.enter_context(patch(sys.modules[module]))

        stack.callback(imports.cancel, module, install)
        imports.when_imported(module, install)
        yield


@contextlib.contextmanager
def entry(table: MutableMapping[Any, Any], key: Any, value: Any) -> Iterator[None]:
    """While inside, keep a hook in one of torch's tables."""
    table[key] = value
    try:
        yield
    finally:
        table.pop(key, None)


@contextlib.contextmanager
def appended(callbacks: list[Any], callback: Any) -> Iterator[None]:
    """While inside, keep a callback in a list, which torch may clear meanwhile."""
    callbacks.append(callback)
    try:
        yield
    finally:
        if callback in callbacks:
            callbacks.remove(callback)


class StandIn:
    """The base of an object that we pass on in another's place. It has the other's type, attributes and pickle."""

    def __init__(self, original: Any) -> None:
        self.__wrapped__ = original

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter([self.__wrapped__]),)  # unpickles as the original, with nothing of ours
