"""Acting as soon as a module has been imported. This file imports no torch: it runs as Python starts."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[], None]) -> None:
    """Call `action` once, right after the module's own code has run; at once if it is loaded already.

    A module whose code is running counts as loaded, unless an action was waiting for it when it began.
    """
    if name in sys.modules and name not in _FINDER.running:
        action()
        return
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    _FINDER.actions.setdefault(name, []).append(action)


def cancel(name: str, action: Callable[[], None]) -> None:
    """Forget an action, if it has not run."""
    waiting = _FINDER.actions.get(name, [])
    if action in waiting:
        waiting.remove(action)


class _Finder:
    """Comes first on ``sys.meta_path``, and gives the modules that an action waits for a `_NotifyingLoader`."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[], None]]] = {}
        self.running: set[str] = set()
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not self.actions.get(name) or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _NotifyingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _NotifyingLoader:
    """Stands in for a module's loader until the module runs, and then calls the actions that wait for it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        spec = module.__spec__
        assert spec is not None
        module.__loader__ = spec.loader = self._loader
        _FINDER.running.add(spec.name)
        try:
            self._loader.exec_module(module)
        finally:
            _FINDER.running.discard(spec.name)
        for action in _FINDER.actions.pop(spec.name, ()):
            action()


_FINDER = _Finder()
