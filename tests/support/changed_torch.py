"""Another release of torch, made out of this one in a fork: a private name is renamed, or its function changes.

torch's own code is rewritten to match, so it goes on working, and only we are surprised.
"""

import collections
import contextlib
import ctypes
import gc
import inspect
import pkgutil
import sys
import types
from pathlib import Path

import torch

_TORCH = str(Path(torch.__file__).parent) + "/"
_OUR_USERS_OF_TORCH = tuple(
    f"lightning_gpuprof.{part}" for part in ("torch_internals", "capture", "estimation", "integrations")
)
_NAMING = ("co_names", "co_varnames", "co_freevars", "co_cellvars")


def forget_our_package():
    """The next import looks every name up again."""
    for name in [name for name in sys.modules if name.startswith(_OUR_USERS_OF_TORCH)]:
        del sys.modules[name]
    for name in _OUR_USERS_OF_TORCH:
        vars(sys.modules["lightning_gpuprof"]).pop(name.rpartition(".")[2], None)


def _words(code):
    for field in _NAMING:
        yield from getattr(code, field)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _words(constant)
        elif isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple):
            yield from (item for item in constant if isinstance(item, str))


def _rewritten(value, old, new):
    if isinstance(value, types.CodeType):
        return value.replace(
            **{field: _rewritten(getattr(value, field), old, new) for field in (*_NAMING, "co_consts")}
        )
    if isinstance(value, tuple):
        return tuple(_rewritten(item, old, new) for item in value)
    return new if isinstance(value, str) and value == old else value


def rename_in(function, old, new):
    function.__code__ = _rewritten(function.__code__, old, new)


def _namespace(owner):
    if issubclass(type(owner), type):
        return gc.get_referents(vars(owner))[0]
    return object.__getattribute__(owner, "__dict__")


def _is_of_torch(value):
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        return str(_namespace(value).get("__name__")).partition(".")[0] == "torch"
    if issubclass(kind, type):
        return str(vars(value).get("__module__")).partition(".")[0] == "torch"
    return kind.__dictoffset__ and str(vars(kind).get("__module__")).startswith("torch.")


def _is_list_of_names(value):
    return type(value) in (set, list) and 0 < len(value) < 50 and all(type(item) is str for item in value)


class Uses:
    """Where the loaded part of torch has these names. Search once, and change it in each fork."""

    def __init__(self, names):
        names = set(names)
        self._functions, self._owners = collections.defaultdict(list), collections.defaultdict(list)
        self._lists = collections.defaultdict(dict)
        built_in = [*vars(torch._C).values(), *vars(torch._C._functions).values()]
        built_in = [value for value in built_in if isinstance(value, type)]
        gc.unfreeze()  # or it would not list all
        for value in gc.get_objects():
            if type(value) is types.FunctionType and value.__code__.co_filename.startswith(_TORCH):
                for name in names.intersection(_words(value.__code__)):
                    self._functions[name].append(value)
            elif _is_of_torch(value):
                self._note_owner(value, names)
        for kind in built_in:
            self._note_owner(kind, names)
        gc.freeze()

    def _note_owner(self, owner, names):
        for key, value in list(_namespace(owner).items()):
            for name in [name for name in names if name in value] if _is_list_of_names(value) else ():
                self._lists[name][id(value)] = value
            name = "_raw_saved_" if str(key).startswith("_raw_saved_") else key
            if name in names:
                self._owners[name].append((owner, key))

    def has(self, name):
        return bool(self._functions[name] or self._owners[name])

    def rename(self, name):
        for function in self._functions[name]:
            rename_in(function, name, _new(name))
            if name in (function.__kwdefaults__ or ()):
                function.__kwdefaults__[_new(name)] = function.__kwdefaults__.pop(name)
        for members in self._lists[name].values():
            members.remove(name)
            members.add(_new(name)) if type(members) is set else members.append(_new(name))
        for owner, key in self._owners[name]:
            namespace = _namespace(owner)
            if key in namespace:
                is_public = owner is torch._C.TensorBase and key == "data"  # unlike a saved tensor's
                namespace[_new(key)] = namespace[key] if is_public else namespace.pop(key)
                _note_change(owner)

    @contextlib.contextmanager
    def renamed(self, name):
        self.rename(name)
        try:
            yield
        finally:
            for function in self._functions[name]:
                rename_in(function, _new(name), name)
            for owner, key in self._owners[name]:
                if _new(key) in _namespace(owner):
                    _namespace(owner)[key] = _namespace(owner).pop(_new(key))
                    _note_change(owner)

    def change(self, path, first_argument):
        """The function gets a keyword that it requires and another kind of result, or else a new first argument."""
        owner_path, _, name = path.replace(":", ".").rpartition(".")
        owner = pkgutil.resolve_name(owner_path)
        original = getattr(owner, name)
        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        skipped = 1 if isinstance(owner, type) and not is_static else 0  # `self` stays in front

        def with_keyword(*args, new_option, **kwargs):
            return types.SimpleNamespace(result=original(*args, **kwargs))

        def with_first(new_first, *args, **kwargs):
            return original(*args, **kwargs)

        def method_with_first(self, new_first, *args, **kwargs):
            return original(self, *args, **kwargs)

        def call_of_torch(*args, **kwargs):
            if first_argument:
                return getattr(owner, name)(*args[:skipped], "new", *args[skipped:], **kwargs)
            return getattr(owner, name)(*args, new_option=True, **kwargs).result

        changed = (method_with_first if skipped else with_first) if first_argument else with_keyword
        torch._dynamo.eval_frame.skip_code(call_of_torch.__code__)
        torch._dynamo.eval_frame.skip_code(changed.__code__)
        self.rename(name)
        for holder, _ in [*self._owners[name], (owner, name)]:
            held = _namespace(holder).get(_new(name))
            if holder is owner or held is original:
                as_held = staticmethod if is_static else lambda function: function
                _namespace(holder).update({name: as_held(changed), _new(name): as_held(call_of_torch)})
                _note_change(holder)


def _new(name):
    return f"_new_{name}"


def _note_change(owner):
    if issubclass(type(owner), type):  # Python caches what it finds in a class
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
