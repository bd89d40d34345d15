"""From Dynamo's paths, such as ``L['self'].blocks.0``, to the modules of one call of a compiled function."""

import ast
import contextlib
import functools
import re
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import nn

REWRITTEN_CODE = "torch._dynamo.utils:orig_code_map"
_GETATTR = re.compile(r"getattr\(((?:(?!getattr\().)*?), '([^']*)'\)")
_STEP = re.compile(r"\.(?P<name>[^.\[]+)|\[slice\((?P<bounds>[^)]*)\)\]|\[(?P<key>'[^']*'|\"[^\"]*\"|[^\]]*)\]")

ModulePath = tuple[str, ...]  # "L" or "G", and then each step as Dynamo writes it


class CompiledFrame(NamedTuple):
    """The Python frames around a forward graph's call."""

    function: FrameType  # of the compiled function, as Dynamo rewrote it
    node: Any  # the autograd node that will run the backward graph, if any


def find_caller() -> CompiledFrame | None:
    rewritten = sys.modules["torch._dynamo.utils"].orig_code_map
    frame: FrameType | None = sys._getframe(1)
    node = None
    while frame is not None:
        code: CodeType = frame.f_code
        if code in rewritten:
            return CompiledFrame(frame, node)
        if node is None and code.co_name == "forward" and code.co_varnames[:1] == ("ctx",):
            with variables_of(frame) as variables:
                node = variables["L"].get("ctx")
        frame = frame.f_back
    return None


@contextlib.contextmanager
def variables_of(frame: FrameType) -> Iterator[dict[str, Any]]:
    """Where paths start. Before Python 3.13 a frame keeps the copy of its locals, which would keep tensors alive."""
    variables = frame.f_locals
    try:
        yield {"L": variables, "G": frame.f_globals}
    finally:
        if isinstance(variables, dict):
            variables.clear()


@functools.lru_cache(maxsize=65536)
def parse_path(path: str) -> ModulePath:
    """Paths are no Python: ``.0`` and ``.my-layer`` are children's names. Empty for one that we cannot follow."""
    replaced = 1
    while replaced:
        path, replaced = _GETATTR.subn(r"\1.\2", path)
    steps = (path[:1], *(match[0] for match in _STEP.finditer(path, 1)))
    return steps if steps[0] in ("L", "G") and "".join(steps) == path else ()


def first_module(variables: Mapping[str, Any], path: ModulePath) -> tuple[ModulePath, nn.Module] | None:
    """The shortest start of a path that leads to a module, and that module."""
    value = variables.get(path[0]) if path else None
    for length, step in enumerate(path[1:], start=2):
        value = follow_path(value, (step,))
        if isinstance(value, nn.Module):
            return path[:length], value
    return None


def follow_path(value: Any, steps: ModulePath) -> Any:
    """None where the steps lead nowhere."""
    try:
        for step in steps:
            value = _take_step(value, step)
    except (AttributeError, LookupError, TypeError, ValueError, SyntaxError):
        return None
    return value


def _take_step(value: Any, step: str) -> Any:
    is_name, key = _read_step(step)
    if not is_name:
        return value[key]
    if isinstance(value, nn.Module):
        with contextlib.suppress(AttributeError):
            return nn.Module.__getattr__(value, key)  # a child, also one whose name a method has
    return getattr(value, key)


@functools.lru_cache(maxsize=4096)
def _read_step(step: str) -> tuple[bool, Any]:
    """Whether it is an attribute, and its name or key."""
    match = _STEP.fullmatch(step)
    assert match is not None
    if match["name"] is not None:
        return True, match["name"]
    if match["bounds"] is not None:
        return False, slice(*ast.literal_eval(match["bounds"]))
    return False, ast.literal_eval(match["key"])
