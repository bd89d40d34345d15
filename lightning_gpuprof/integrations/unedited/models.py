"""The models of an unedited script, named after the variables that hold them."""

import gc
import inspect
import sys
import threading
import weakref
from collections.abc import Collection, Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from lightning_gpuprof.capture.step.model_map import class_name
from lightning_gpuprof.integrations.unedited.call_sites import is_of_the_user
from lightning_gpuprof.torch_internals import module_parts

_ONLY_MODEL = "_original_module"  # a wrapper's name for what it wraps, which adds nothing to the layers' names
_OWNERS = ("self", "trainer")  # variables whose attributes are looked at too
_REFERENCES_TO_AN_UNSHARED_SNAPSHOT = 3  # the frame's, ours, and getrefcount's


class Sighting(NamedTuple):
    """A model that is not yet known to be trained with. The script may still delete it."""

    name: str
    model: "weakref.ref[nn.Module]"


class Models(nn.Module):
    """The root of the layer tree. One model's layers keep their names; with several, each gets its model's in front.

    It holds them weakly, so a model that the script deletes is gone from here too.
    """

    def __init__(self) -> None:
        super().__init__()
        self._named: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
        self._modules = weakref.WeakValueDictionary()  # type: ignore[assignment]
        self._count = 0  # of the models, when it was last looked at
        self._keeps_names = self._has_prefixes = self._may_hold_garbage = False

    @property
    def label(self) -> str:
        return "+".join(dict.fromkeys(map(class_name, self._named.values()))) or "script"

    @property
    def trains(self) -> bool:
        return any(parameter.requires_grad for parameter in module_parts.all_parameters(self))

    def keep_names(self) -> None:
        """Layers have been recorded under their names, so an only model stays the only one for as long as it lives."""
        self._keeps_names = True

    def holds(self, module: nn.Module) -> bool:
        return any(_holds(known, module) for known in self._named.values())

    def lost_any(self) -> bool:
        """Whether a model has gone since the last call."""
        count, self._count = self._count, len(self._named)
        return self._count < count

    def collect_garbage(self) -> None:
        """A deleted model that refers to itself would count beside its successor until Python next collects."""
        if self._may_hold_garbage:
            self._may_hold_garbage = False
            gc.collect()
            self._place()

    def leave_out(self, foreign: Collection[nn.Module]) -> None:
        """Drop each model that holds one of these modules."""
        for name, known in list(self._named.items()):
            if _holds_any(known, foreign):
                del self._named[name]
        self._place()

    def include_all_in_sight(self, foreign: Collection[nn.Module] = ()) -> None:
        """Every model that a variable of the running functions holds, for where calls cannot be waited for."""
        for name, module in _variables(sys._getframe()):
            if module_parts.has_parameters(module) and not _holds_any(module, foreign):
                self.include(Sighting(name, weakref.ref(module)))

    def include(self, sighting: Sighting) -> None:
        model = sighting.model()
        if model is None or self.holds(model):
            return
        parts = [name for name, known in self._named.items() if _holds(model, known)]
        self._may_hold_garbage |= len(self._named) > len(parts)
        if self._keeps_names and (parts or (self._named and not self._has_prefixes)):
            return
        name = parts[0] if len(parts) == 1 else self._free_name(sighting.name)
        for part in parts:
            del self._named[part]
        self._named[name] = model
        self._count += 1 - len(parts)
        self._place()

    def _place(self) -> None:
        named = dict(self._named)
        if not self._keeps_names:
            self._has_prefixes = len(named) > 1
        self._modules.clear()
        self._modules.update(named if self._has_prefixes else zip([_ONLY_MODEL], named.values(), strict=False))

    def _free_name(self, wanted: str) -> str:
        name, count = wanted, 1
        while name in self._named:
            count += 1
            name = f"{wanted}_{count}"
        return name


def sight(module: nn.Module, frame: FrameType, foreign: Collection[nn.Module] = ()) -> Sighting:
    """The whole model of a module that `frame` calls: a script may call its parts one by one.

    What also holds a `foreign` module, which another thread trains, is only a container of several models.
    """
    variables = list(_variables(frame))
    whole = module
    for _, other in variables:
        if _holds(other, whole) and not _holds_any(other, foreign):
            whole = other
    name = next((name for name, other in variables if other is whole), class_name(whole))
    return Sighting(name, weakref.ref(whole))


def _holds_any(outer: nn.Module, modules: Collection[nn.Module]) -> bool:
    return any(_holds(outer, module) for module in modules)


def _holds(outer: nn.Module, inner: nn.Module) -> bool:
    return any(part is inner for part in outer.modules())


def _variables(innermost: FrameType) -> Iterator[tuple[str, nn.Module]]:
    """The modules that the running functions can name, the outermost function's first."""
    frames = []
    frame: FrameType | None = innermost
    while frame is not None:
        if is_of_the_user(frame):
            frames.append(frame)
        frame = frame.f_back
    for frame in reversed(frames):
        for name, value in (_globals_of(frame) | _locals_of(frame)).items():
            if _is_module(value):
                yield (class_name(value) if name == "self" else name), value
            elif name in _OWNERS:
                attributes = getattr(value, "__dict__", {})
                yield from ((key, part) for key, part in attributes.items() if _is_module(part))


def _is_module(value: Any) -> bool:
    """Not ``isinstance``, which would wake lazy proxies. One that is still being built has no parts yet."""
    return issubclass(type(value), nn.Module) and module_parts.is_built(value)


def _globals_of(frame: FrameType) -> dict[str, Any]:
    """Off the main thread, only those that the function names. The rest may be other threads' models."""
    variables = dict(frame.f_globals)
    if threading.get_ident() == threading.main_thread().ident:
        return variables
    return {name: variables[name] for name in frame.f_code.co_names if name in variables}


def _locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a frame keeps the snapshot that it hands out, and so tensors that the script lets go."""
    snapshot = frame.f_locals
    variables = dict(snapshot)
    is_a_copy = isinstance(snapshot, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_a_copy and sys.getrefcount(snapshot) <= _REFERENCES_TO_AN_UNSHARED_SNAPSHOT:
        for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *frame.f_code.co_freevars):
            snapshot.pop(name, None)
    return variables
