"""Patching another library for good, once the script has imported it."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

from lightning_gpuprof.isolation import stand_ins
from lightning_gpuprof.torch_internals import imports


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
        setattr(module, path, stand_ins.class_made_by(original, around))
    else:
        patches.route(module, path, around)
