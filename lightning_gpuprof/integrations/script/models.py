"""The models of an unedited script, named after the variables that hold them."""

import functools
import gc
import inspect
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count
from types import FrameType
from typing import Any

from torch import nn

from lightning_gpuprof.capture.step.model_map import class_name
from lightning_gpuprof.integrations.script.call_sites import is_of_the_user
from lightning_gpuprof.torch_internals import module_parts

_ONLY_MODEL = "_original_module"  # a wrapper's name for what it wraps, which adds nothing to the layers' names
_OWNERS = ("self", "trainer")  # variables whose attributes are looked at too
_REFERENCES_TO_AN_UNSHARED_SNAPSHOT = 3  # the frame's, ours, and getrefcount's


@dataclass(eq=False)
class SeenModel:
    """A model that has been seen. The script may still delete it."""

    name: str
    model: "weakref.ref[nn.Module]"
    is_included: bool = False
    place: str | None = None  # its key in the layer tree, once layers have been recorded under that


class ScriptModels(nn.Module):
    """The root of the layer tree. One model's layers keep their names; with several, each gets its model's in front.

    Recorded layers are never renamed, so only a model that joins later gets a prefix then. It holds them weakly: a
    model that the script deletes is gone from here too, and its successor takes its place.

    Attributes:
        foreign: The modules that other threads train, by their ids. What holds one is only a container of models.
    """

    def __init__(self, first: nn.Module | None = None) -> None:
        super().__init__()
        self.foreign: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._modules = weakref.WeakValueDictionary()  # type: ignore[assignment]
        self._included: list[SeenModel] = []
        self._by_part: dict[int, tuple[SeenModel | None, Any]] = {}  # with the reference that removes the entry
        self._has_prefixes: bool | None = None  # None until layers have been recorded
        self._may_hold_garbage = False
        if first is not None:
            self.include([SeenModel("model", weakref.ref(first))])

    @property
    def label(self) -> str:
        return "+".join(dict.fromkeys(class_name(model) for _, model in self._alive())) or "script"

    @property
    def trains(self) -> bool:
        return any(parameter.requires_grad for parameter in module_parts.all_parameters(self))

    def _alive(self) -> list[tuple[SeenModel, nn.Module]]:
        return [(sighting, model) for sighting in self._included if (model := sighting.model()) is not None]

    def lost_any(self) -> bool:
        """Whether a model has gone since the last call."""
        if len(self._modules) == len(self._included):  # the first is weak
            return False
        self._included = [alive for alive, _ in self._alive()]
        self._place()
        return True

    def is_known_to_lack_weights(self, module: nn.Module) -> bool:
        return self._by_part.get(id(module), (True,))[0] is None

    def sighting_of(self, module: nn.Module, frame: FrameType) -> SeenModel | None:
        """The whole model of a module that `frame` calls, as a script may call its parts; None if it has no weights."""
        if (known := self._by_part.get(id(module))) is not None and (known[0] is None or known[0].model() is not None):
            return known[0]
        if not module_parts.has_parameters(module):
            self._remember([module], None)
            return None
        variables, whole = list(_variables(frame)), module
        for _, other in variables:
            if other is not whole and _holds(other, whole) and not self._is_foreign(other):
                whole = other
        name = next((name for name, other in variables if other is whole), class_name(whole))
        sighting = SeenModel(name, weakref.ref(whole))
        self._remember(module_parts.all_modules(whole), sighting)
        return sighting

    def _remember(self, modules: Any, sighting: SeenModel | None) -> None:
        for module in modules:
            forget = functools.partial(self._by_part.pop, id(module))
            self._by_part[id(module)] = sighting, weakref.ref(module, forget)

    def _is_foreign(self, model: nn.Module) -> bool:
        return bool(self.foreign) and any(id(part) in self.foreign for part in module_parts.all_modules(model))

    def leave_out_foreign(self) -> None:
        """torch can crash when one thread reads a gradient that another is clearing."""
        self._included = [sighting for sighting, model in self._alive() if not self._is_foreign(model)]
        self._by_part.clear()
        self._place()

    def include_all_in_sight(self) -> None:
        """Every model that a variable of the running functions holds, for where calls cannot be waited for."""
        self.include(
            SeenModel(name, weakref.ref(module))
            for name, module in _variables(sys._getframe())
            if module_parts.has_parameters(module) and not self._is_foreign(module)
        )

    def include(self, sightings: Iterable[SeenModel]) -> bool:
        """Returns whether any brings new weights. A wrapper takes the place of what it wraps, unless that is fixed."""
        new = [(each, model) for each in sightings if not each.is_included and (model := each.model()) is not None]
        if not new:
            return False
        known = {id(model): sighting for sighting, model in self._alive()}
        held, weights = set(map(id, module_parts.all_modules(self))), _weights(self)
        included = dict.fromkeys(self._included)
        has_grown = False
        for sighting, model in new:
            sighting.is_included = True
            if id(model) in held:
                continue
            modules = list(map(id, module_parts.all_modules(model)))
            parts = {key: known[key] for key in modules if key in known}
            is_fixed = any(part.place is not None for part in parts.values())
            if is_fixed and _weights(model) <= weights:
                continue
            self._may_hold_garbage |= len(known) > len(parts)
            for key, part in parts.items():
                if part.place is None:
                    del known[key], included[part]
                    sighting.name = part.name if len(parts) == 1 else sighting.name
            known[id(model)], included[sighting], has_grown = sighting, None, True
            held.update(modules)
            weights |= _weights(model)
        if has_grown:
            self._included = list(included)
            self._place()
        return has_grown

    def fix_names(self) -> None:
        """Before layers are recorded."""
        if self._may_hold_garbage:  # a deleted model that refers to itself would count beside its successor
            self._may_hold_garbage = False
            gc.collect()
        for sighting, place in self._place().items():
            sighting.place = place
        if self._has_prefixes is None and self._modules:
            self._has_prefixes = _ONLY_MODEL not in self._modules

    def _place(self) -> dict[SeenModel, str]:
        alive = self._alive()
        has_prefixes = len(alive) > 1 if self._has_prefixes is None else self._has_prefixes
        places = {sighting: sighting.place for sighting, _ in alive if sighting.place is not None}
        taken = set(places.values())
        candidates = functools.cache(_numbered)  # so that each search goes on where the last for that name ended
        for sighting, model in alive:
            if sighting not in places:
                is_only = not has_prefixes and _ONLY_MODEL not in taken
                free = (name for name in candidates(sighting.name) if name not in taken)
                places[sighting] = _ONLY_MODEL if is_only else next(free)
                taken.add(places[sighting])
            if places[sighting] == _ONLY_MODEL:
                taken.update(name for name, _ in model.named_children())
        self._modules.clear()
        self._modules.update({places[sighting]: model for sighting, model in alive})
        return places


def _numbered(name: str) -> Iterator[str]:
    return chain([name], (f"{name}_{number}" for number in count(2)))


def _holds(outer: nn.Module, inner: nn.Module) -> bool:
    return any(part is inner for part in module_parts.all_modules(outer))


def _weights(model: nn.Module) -> set[int]:
    return set(map(id, module_parts.all_parameters(model)))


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
