"""Seeing the modules that run eagerly inside a compiled function, after a graph break.

No hook may be in place there, as Dynamo's guards would see it and compile again. A trace function is invisible to
them.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import nn

from lightning_gpuprof.torch_internals import dynamo
from lightning_gpuprof.torch_internals.features import Feature, find


def _is_as_known() -> bool:
    module_call, counters = map(find, EAGER_PARTS.needs)
    has_variables = {"self", "args"} <= set(module_call.co_varnames)
    return has_variables and isinstance(counters, dict) and hasattr(nn.Module, "_compiled_call_impl")


EAGER_PARTS: Feature = Feature(
    "torch.nn:Module._wrapped_call_impl.__code__",
    "torch._dynamo.utils:counters",
    reads=["_compiled_call_impl"],
    works=_is_as_known,
    without="Layers that run eagerly after a graph break count under the layer around them",
)


@contextlib.contextmanager
def eager_calls_traced(before: Callable[..., None], after: Callable[..., None]) -> Iterator[Callable[[bool], None]]:
    """Gives a function to tell, on each thread, whether compiled code is running. The hooks are a module's.

    Tracing slows Python down, so it stays off while every function has compiled whole. It also gives way to a debugger.
    """
    available = EAGER_PARTS.available()
    module_call, counters = map(find, EAGER_PARTS.needs)

    def on_call(frame: FrameType, _event: str, _argument: Any) -> Any:
        if frame.f_code is not module_call:
            return None
        variables = frame.f_locals
        if variables["self"]._compiled_call_impl is not None:  # it has a wrapper that calls the hooks
            return None
        before(variables["self"], variables["args"])
        frame.f_trace_lines = False
        return on_event

    def on_event(frame: FrameType, event: str, _argument: Any) -> Any:
        if event == "return":  # also after an exception
            variables = frame.f_locals
            after(variables["self"], variables["args"], None)
        return on_event

    def set_running(running: bool) -> None:
        tracer = sys.gettrace()
        if not running and tracer is on_call:
            sys.settrace(None)
        elif running and tracer is None and available:
            has_breaks = counters.get("graph_break") or counters.get("unimplemented")
            if has_breaks or not counters.get("stats"):  # before the first compilation we cannot know
                sys.settrace(on_call)

    dynamo.never_compile([on_call, on_event, set_running])
    try:
        yield set_running
    finally:
        set_running(False)
