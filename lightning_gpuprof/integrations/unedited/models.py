"""Finds the models of an unedited script, and names them after the variables that hold them."""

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
from lightning_gpuprof.integrations.unedited.call_sites import is_of_the_user
from lightning_gpuprof.torch_internals import module_parts

_ONLY_MODEL = "_original_module"  # a wrapper's name for what it wraps, which adds nothing to the layers' names
_HOLDERS = ("self", "trainer")  # variables whose attributes are looked at too
_REFERENCES_TO_AN_UNSHARED_SNAPSHOT = 3  # the frame's, ours, and getrefcount's


@dataclass(eq=False)
class SeenModel:
    """A model that the script has called. It is held weakly, as the script may still delete it."""

    name: str
    model: "weakref.ref[nn.Module]"
    is_included: bool = False
    key: str | None = None  # its key in the layer tree, once layers have been recorded under that


class ScriptModels(nn.Module):
    """The root of the layer tree, whose children are the script's models.

    A single model's layers keep their own names. With several models, each layer gets its model's name as a prefix.
    Recorded layers are never renamed, so if a second model joins after recording has begun, only that one gets a
    prefix. Models are held weakly: one that the script deletes disappears from here too, and its successor takes its
    place.

    Attributes:
        of_other_threads: The modules that other threads train, by their ids. A module that holds one of them is taken
            for a mere container, and not for a model.
    """

    def __init__(self, first: nn.Module | None = None) -> None:
        super().__init__()
        self.of_other_threads: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._modules = weakref.WeakValueDictionary()  # type: ignore[assignment]
        self._included: list[SeenModel] = []
        # By each module's id: its whole model, or None without weights, and a weak reference that removes the entry.
        self._by_submodule: dict[int, tuple[SeenModel | None, Any]] = {}
        self._has_prefixes: bool | None = None  # None until layers have been recorded
        self._may_hold_garbage = False
        if first is not None:
            self.include([SeenModel("model", weakref.ref(first))])

    @property
    def label(self) -> str:
        """The default name of the run: the models' class names."""
        return "+".join(dict.fromkeys(class_name(model) for _, model in self._alive())) or "script"

    @property
    def trains(self) -> bool:
        return any(parameter.requires_grad for parameter in module_parts.all_parameters(self))

    def _alive(self) -> list[tuple[SeenModel, nn.Module]]:
        return [(seen, model) for seen in self._included if (model := seen.model()) is not None]

    def drop_deleted(self) -> bool:
        """Forget the models that the script has deleted since the last call. Returns whether there were any."""
        if len(self._modules) == len(self._included):  # a deleted model drops out of `_modules` by itself
            return False
        self._included = [alive for alive, _ in self._alive()]
        self._assign_keys()
        return True

    def is_known_to_lack_weights(self, module: nn.Module) -> bool:
        """Whether `whole_model_of` has found that this module, such as a loss, has no parameters."""
        entry = self._by_submodule.get(id(module))
        return entry is not None and entry[0] is None

    def whole_model_of(self, module: nn.Module, frame: FrameType) -> SeenModel | None:
        """The model that a called module belongs to, or None if the module has no weights.

        A script may call a model's parts one by one, so this is the outermost module around it that a variable holds.
        """
        if (entry := self._by_submodule.get(id(module))) is not None:
            known, _ = entry
            if known is None or known.model() is not None:  # a part may outlive its model
                return known
        if not module_parts.has_parameters(module):
            self._remember([module], None)
            return None
        variables, whole = list(_variables(frame)), module
        for _, other in variables:
            if other is not whole and _holds(other, whole) and not self._is_of_another_thread(other):
                whole = other
        name = next((name for name, other in variables if other is whole), class_name(whole))
        seen = SeenModel(name, weakref.ref(whole))
        self._remember(module_parts.all_modules(whole), seen)
        return seen

    def _remember(self, modules: Any, seen: SeenModel | None) -> None:
        for module in modules:
            forget = functools.partial(self._by_submodule.pop, id(module))
            self._by_submodule[id(module)] = seen, weakref.ref(module, forget)

    def _is_of_another_thread(self, model: nn.Module) -> bool:
        others = self.of_other_threads
        return bool(others) and any(id(part) in others for part in module_parts.all_modules(model))

    def drop_those_of_other_threads(self) -> None:
        """Take them out of the tree, as torch can crash when one thread reads a gradient that another is clearing."""
        self._included = [seen for seen, model in self._alive() if not self._is_of_another_thread(model)]
        self._by_submodule.clear()
        self._assign_keys()

    def include_all_in_scope(self) -> None:
        """Add every model that a variable of the running functions holds. This is for when calls cannot be seen."""
        self.include(
            SeenModel(name, weakref.ref(module))
            for name, module in _variables(sys._getframe())
            if module_parts.has_parameters(module) and not self._is_of_another_thread(module)
        )

    def include(self, seen_models: Iterable[SeenModel]) -> bool:
        """Add models to the tree, and return whether it has grown.

        A wrapper such as DDP replaces the model that it wraps, unless that model's name is frozen already.
        """
        new = [(each, model) for each in seen_models if not each.is_included and (model := each.model()) is not None]
        if not new:
            return False
        known = {id(model): seen for seen, model in self._alive()}
        held, weights = set(map(id, module_parts.all_modules(self))), _weights(self)
        included = dict.fromkeys(self._included)
        has_grown = False
        for seen, model in new:
            seen.is_included = True
            if id(model) in held:
                continue
            modules = list(map(id, module_parts.all_modules(model)))
            parts = {identity: known[identity] for identity in modules if identity in known}
            is_frozen = any(part.key is not None for part in parts.values())
            if is_frozen and _weights(model) <= weights:
                continue
            self._may_hold_garbage |= len(known) > len(parts)
            for identity, part in parts.items():
                if part.key is None:
                    del known[identity], included[part]
                    seen.name = part.name if len(parts) == 1 else seen.name
            known[id(model)], included[seen], has_grown = seen, None, True
            held.update(modules)
            weights |= _weights(model)
        if has_grown:
            self._included = list(included)
            self._assign_keys()
        return has_grown

    def freeze_names(self) -> None:
        """Call this before layers are recorded. The models that are in the tree now keep their names from then on."""
        if self._may_hold_garbage:  # a deleted model that refers to itself would count beside its successor
            self._may_hold_garbage = False
            gc.collect()
        for seen, key in self._assign_keys().items():
            seen.key = key
        if self._has_prefixes is None and self._modules:
            self._has_prefixes = _ONLY_MODEL not in self._modules

    def _assign_keys(self) -> dict[SeenModel, str]:
        """Rebuild this module's children, giving a free name to each model whose name is not frozen."""
        alive = self._alive()
        has_prefixes = len(alive) > 1 if self._has_prefixes is None else self._has_prefixes
        keys = {seen: seen.key for seen, _ in alive if seen.key is not None}
        taken = set(keys.values())
        candidates = functools.cache(_numbered)  # so that each search goes on where the last for that name ended
        for seen, model in alive:
            if seen not in keys:
                is_only = not has_prefixes and _ONLY_MODEL not in taken
                free = (name for name in candidates(seen.name) if name not in taken)
                keys[seen] = _ONLY_MODEL if is_only else next(free)
                taken.add(keys[seen])
            if keys[seen] == _ONLY_MODEL:
                taken.update(name for name, _ in model.named_children())
        self._modules.clear()
        self._modules.update({keys[seen]: model for seen, model in alive})
        return keys


def _numbered(name: str) -> Iterator[str]:
    return chain([name], (f"{name}_{number}" for number in count(2)))


def _holds(outer: nn.Module, inner: nn.Module) -> bool:
    return any(part is inner for part in module_parts.all_modules(outer))


def _weights(model: nn.Module) -> set[int]:
    return set(map(id, module_parts.all_parameters(model)))


def _variables(innermost: FrameType) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module that the user's running functions can name, with that name. The outermost function is first."""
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
            elif name in _HOLDERS:
                attributes = getattr(value, "__dict__", {})
                yield from ((attribute, part) for attribute, part in attributes.items() if _is_module(part))


def _is_module(value: Any) -> bool:
    """``isinstance`` would wake up lazy proxies. A module that is still being built does not count."""
    return issubclass(type(value), nn.Module) and module_parts.is_built(value)


def _globals_of(frame: FrameType) -> dict[str, Any]:
    """A frame's globals. Off the main thread, only those that the function names, as the rest may be other threads'."""
    variables = dict(frame.f_globals)
    if threading.get_ident() == threading.main_thread().ident:
        return variables
    return {name: variables[name] for name in frame.f_code.co_names if name in variables}


def _locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's locals.

    Before Python 3.13 a frame keeps the snapshot that it hands out, and with it tensors that the script has let go. So
    the snapshot is emptied, unless a debugger or the script holds it too.
    """
    snapshot = frame.f_locals
    variables = dict(snapshot)
    is_a_copy = isinstance(snapshot, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_a_copy and sys.getrefcount(snapshot) <= _REFERENCES_TO_AN_UNSHARED_SNAPSHOT:
        for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *frame.f_code.co_freevars):
            snapshot.pop(name, None)
    return variables
