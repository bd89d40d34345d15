"""What Dynamo remembers of its graph breaks and recompilations. Reading it installs nothing."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning_gpuprof.torch_internals import dynamo
from lightning_gpuprof.torch_internals.features import Feature, find

REASONS = Feature(
    "torch._dynamo.utils:graph_break_reasons",
    "torch._dynamo.utils:guard_failures",
    reads=["user_stack"],
    without="Graph breaks and recompilations are not reported",
)
_COMPILE_ID = re.compile(r"([\d!/]+): ")
_STACK_LINE = re.compile(r'File "(.+)", line (\d+), in ')
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(\w+?)(?:_at_\d+)+")
_DEFAULT_LIMIT = 8


class DynamoEvent(NamedTuple):
    """A graph break or a recompilation."""

    token: object  # Dynamo's own object, which tells this entry from an equal one
    is_break: bool
    reason: str
    function: str
    stack: tuple[tuple[str, int], ...]  # files and lines, the innermost first
    at_limit: bool = False


def logged_events() -> list[DynamoEvent]:
    """All since the process began, or since ``torch.compiler.reset()``."""
    found: list[DynamoEvent] = []
    if dynamo.is_loaded() and REASONS.available():
        breaks, failures = map(find, REASONS.needs)
        with REASONS.attempted():
            found += [_graph_break(reason) for reason in list(breaks) if reason.user_stack]
            for code, reasons in list(failures.items()):
                found += _recompilations(code, reasons)
    return found


def _graph_break(reason: Any) -> DynamoEvent:
    text = reason.reason.strip().partition("\n")[0]
    if text.startswith("generic_jump"):
        text = "Data-dependent branching"  # as Dynamo's log calls it
    elif context := re.search(r"Developer debug context: builtin (\w+)", reason.reason):
        text += f" {context[1]}"
    stack = tuple((frame.filename, frame.lineno) for frame in reversed(reason.user_stack))
    function = str(reason.user_stack[-1].name)  # in older releases, DDP puts a class there
    return DynamoEvent(reason, is_break=True, reason=text, function=_as_written(function), stack=stack)


def _recompilations(code: Any, failures: list[str]) -> Iterator[DynamoEvent]:
    """Each time, Dynamo lists a failed guard of every earlier compilation. That of the newest is the cause."""
    causes: dict[str, str] = {}
    for failure in failures:
        if prefix := _COMPILE_ID.match(failure):
            causes.setdefault(prefix[1], failure)
    limit = find("torch._dynamo:config.recompile_limit") or find("torch._dynamo:config.cache_size_limit")
    at_limit = len(causes) >= (limit or _DEFAULT_LIMIT)
    for compile_id, failure in causes.items():
        guard = failure.removeprefix(f"{compile_id}: ").partition("\n")[0].partition("  #")[0].strip()
        stack = [(filename, int(line)) for filename, line in reversed(_STACK_LINE.findall(failure))]
        stack.append((code.co_filename, code.co_firstlineno))
        function = _as_written(code.co_name)
        yield DynamoEvent(
            failure, is_break=False, reason=guard, function=function, stack=tuple(stack), at_limit=at_limit
        )


def _as_written(function: str) -> str:
    """Dynamo makes a new function of what follows a graph break."""
    resumed = _RESUMED.fullmatch(function)
    return resumed[1] if resumed else function
