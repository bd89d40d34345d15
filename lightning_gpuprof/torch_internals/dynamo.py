"""Keeping Dynamo from compiling our own functions, and learning when it compiles, breaks a graph or recompiles."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple, TypeVar, cast

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_gpuprof.torch_internals import patches
from lightning_gpuprof.torch_internals.features import Feature, find, succeeds

_F = TypeVar("_F", bound=Callable[..., Any])
_frames = find("torch._C:_dynamo.eval_frame")

SKIPPING = Feature(
    reads=["set_code_exec_strategy", "_FrameAction", "_FrameExecStrategy", "skip_code", "set_eval_frame"],
    works=lambda: _SPARES_CALLEES or _SPARES_FRAMES,
    without="torch.compile may try to compile the profiler's own functions",
)
COMPILE_CALLBACKS: Feature = Feature(
    "torch._dynamo:callback_handler.start_callbacks",
    "torch._dynamo:callback_handler.end_callbacks",
    works=lambda: all(isinstance(find(name), list) for name in COMPILE_CALLBACKS.needs),
    without="Compilation in a selected step is not told apart from the model's work",
)
COMPILE_TIMES = Feature(
    "torch._dynamo.utils:compilation_time_metrics", without="Steps that compile are not left out of the step time"
)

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


def is_loaded() -> bool:
    """Whether Dynamo has been imported. That takes seconds, and nothing can be compiled until someone has."""
    return "torch._dynamo" in sys.modules


def compiled_module(wrapper: Any) -> Any:
    """The module that ``torch.compile`` has put into this wrapper, without DDP's; None for any other module."""
    is_wrapper = type(wrapper).__module__.startswith("torch._dynamo")
    inner = next(nn.Module.children(wrapper), None) if is_wrapper else None
    return inner.module if isinstance(inner, DistributedDataParallel) else inner


def trace_into_checkpoint(seen: Callable[[], None]) -> None:
    """Make Dynamo trace whatever has replaced ``checkpoint``, for good, and call `seen` when it meets that.

    Dynamo knows the function by its place in torch, and would otherwise ignore the replacement.
    """

    def never(is_checkpoint: Callable[[Any], bool], value: Any) -> bool:
        if is_checkpoint(value):
            seen()
        return False

    patches.route_once_imported(["torch._dynamo.variables.builder"], "is_utils_checkpoint", never)


def _skip_with_callees(code: CodeType) -> bool:
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(skip, skip))
    return True


def _skip_frame(code: CodeType) -> bool:
    """Skip a function's own frame, which is all that torch can do before 2.7."""
    _frames.skip_code(code)
    return True


def _switch_off_and_back() -> bool:
    _frames.set_eval_frame(_frames.set_eval_frame(None))
    return True


# These run at once, so they must follow the functions that they try.
_SPARES_CALLEES: bool = succeeds(lambda: _skip_with_callees(is_loaded.__code__))
_SPARES_FRAMES: bool = succeeds(lambda: _skip_frame(is_loaded.__code__))


def never_compile(functions: Iterable[Callable[..., Any]]) -> None:
    """Keep Dynamo from compiling these functions, and what they call, when eager code runs them."""
    for function in functions:
        if _SPARES_CALLEES:
            _skip_with_callees(function.__code__)
        elif _SPARES_FRAMES:
            _skip_frame(function.__code__)


def unseen_by_dynamo(function: _F) -> _F:
    """A decorator like `never_compile`, which spares what the function calls even before torch 2.7."""

    @functools.wraps(function)
    def with_dynamo_off(*args: Any) -> Any:
        compiler = _frames.set_eval_frame(None)
        try:
            return function(*args)
        finally:
            _frames.set_eval_frame(compiler)

    chosen: Any = with_dynamo_off if not _SPARES_CALLEES and succeeds(_switch_off_and_back) else function
    never_compile([chosen])
    return cast(_F, chosen)


@contextlib.contextmanager
def compile_callbacks(before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    """While inside, call back before and after each compilation."""
    with contextlib.ExitStack() as stack:
        if is_loaded() and COMPILE_CALLBACKS.available():
            starts, ends = map(find, COMPILE_CALLBACKS.needs)
            stack.enter_context(patches.appended(starts, before))
            stack.enter_context(patches.appended(ends, after))
        yield


def compile_counter() -> Callable[[], int]:
    """A function whose value changes whenever something is compiled or autotuned. It installs nothing."""
    times: dict[str, list[float]] | None = None

    def count() -> int:
        nonlocal times
        if times is None and is_loaded():
            times = find(COMPILE_TIMES.needs[0]) if COMPILE_TIMES.available() else {}
        try:
            return sum(map(len, times.values())) if times else 0
        except (AttributeError, TypeError):
            COMPILE_TIMES.fail()
            times = {}
            return 0

    return count


class DynamoEvent(NamedTuple):
    """A graph break or a recompilation."""

    token: object  # Dynamo's own object, which tells this entry from an equal one
    is_break: bool
    reason: str
    function: str
    stack: tuple[tuple[str, int], ...]  # files and lines, the innermost first
    at_limit: bool = False


def logged_events() -> list[DynamoEvent]:
    """The graph breaks and recompilations since the process began, or since ``torch.compiler.reset()``."""
    found: list[DynamoEvent] = []
    if is_loaded() and REASONS.available():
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
    """Find the cause of each recompilation, among the failed guards that Dynamo lists for all earlier versions."""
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
    """The name of the user's function. Dynamo makes up a new one for what follows a graph break."""
    resumed = _RESUMED.fullmatch(function)
    return resumed[1] if resumed else function
