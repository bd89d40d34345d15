"""The patches of Inductor that give a map to each graph that it compiles during a run.

Nothing here runs in a step that does not compile, and none of it changes a graph or its code. Only the cache keys
differ, as an entry has to hold the map, and the map holds the names of one model. A fault of ours costs a graph its
map, and never the user a compilation.
"""

import contextlib
import secrets
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_gpuprof.torch_internals import dynamo, patches
from lightning_gpuprof.torch_internals.features import Feature, find
from lightning_gpuprof.torch_internals.inductor import graph_map, mapping, wrapper_code
from lightning_gpuprof.torch_internals.inductor.mapping import KernelLog, build_map

GRAPH = "torch._inductor.output_code:CompiledFxGraph"
_CACHE_KEY = "torch._inductor.codecache:FxGraphHashDetails"
_NODE = "torch._inductor.scheduler:BaseSchedulerNode"
_WRAPPER = "torch._inductor.codegen.wrapper:PythonWrapperCodegen"
_CURRENT = "torch._inductor.virtualized:V"
_TRACER = "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx"
_META_KEYS = "torch.fx.proxy:_COPY_META_FIELDS"
_REWRITES = [f"torch._inductor.pattern_matcher:{kind}PatternEntry" for kind in ("Lowering", "Graph", "Replacement")]


def _is_as_known() -> bool:
    node = wrapper_code.current_node()
    return (node is None or hasattr(node, "next_functions")) and "nn_module_stack" in find(_META_KEYS)


GRAPH_MAPS = Feature(
    *("torch._ops:OpOverload", "torch._ops:HigherOrderOperator"),
    f"{GRAPH}.__init__(self, current_callable, graph, gm)",
    f"{GRAPH}.__call__(self, inputs)",
    f"{_CACHE_KEY}.__init__(self, gm)",
    f"{_WRAPPER}.generate_kernel_call(self, kernel_name, call_args)",
    *(f"{_NODE}.mark_run", _CURRENT, _TRACER, _META_KEYS),
    *(f"{rewrite}.apply(self, match, graph)" for rewrite in _REWRITES),
    *(mapping.SIZE_PRINTER, wrapper_code.LOADED_MODULES, graph_map.REWRITTEN_CODE, wrapper_code.CURRENT_NODE),
    reads=[
        *("_TorchCompileInductorWrapper", "num_calls", "_schema", "_inductor_lowering_function"),
        "nn_module_stack",  # in an FX node's `meta`
    ],
    works=_is_as_known,
    without="Compiled regions are not split by layer",
)

_logs: "weakref.WeakKeyDictionary[Any, KernelLog]" = weakref.WeakKeyDictionary()  # by the graph being compiled
_on_first_install: list[Callable[[], None]] = []
_has_mapped = False  # whether any graph of this process may have a map


@contextlib.contextmanager
def graphs_mapped() -> Iterator[None]:
    """Map each graph that is compiled inside. Importing Inductor takes seconds, so most patches wait until then."""
    with contextlib.ExitStack() as stack:
        compiler_patches = _CompilerPatches(stack)
        stack.callback(compiler_patches.stop)
        if "torch._inductor.compile_fx" in sys.modules:
            compiler_patches.install()
        else:
            entries = [(getattr(torch, "_TorchCompileInductorWrapper", None), "__call__")]
            if "torch._dynamo" in sys.modules:  # a back end of the user's own may end in Inductor
                entries.append((find("torch._dynamo.output_graph:OutputGraph"), "call_user_compiler"))
            for owner, name in entries:
                if owner is not None and hasattr(owner, name):
                    stack.enter_context(
                        patches.wrapped(owner, name, _before(lambda *_, **__: compiler_patches.install()))
                    )
        yield


@contextlib.contextmanager
def calls_intercepted(run: Callable[..., Any], replay: Callable[..., None]) -> Iterator[None]:
    """For one step, ``run(graph, inputs, original)`` runs graphs, and ``replay(graph, original)`` CUDA graphs."""
    with contextlib.ExitStack() as stack:

        def intercept() -> None:
            stack.enter_context(patches.wrapped(find(GRAPH), "__call__", _through(run, 2)))
            stack.enter_context(patches.wrapped(torch.cuda.CUDAGraph, "replay", _through(replay, 1)))

        if _has_mapped:
            intercept()
        else:
            stack.enter_context(patches.appended(_on_first_install, intercept))
        yield


def _through(action: Callable[..., Any], known: int) -> patches.Wrap:
    """Hand a function's calls to `action`, which gets the first `known` arguments and the function to call."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if len(args) < known:
                return original(*args, **kwargs)
            if len(args) == known and not kwargs:
                return action(*args, original)
            return action(*args[:known], lambda *first: original(*first, *args[known:], **kwargs))

        dynamo.never_compile([call])
        return call

    return wrap


class _CompilerPatches:
    """Installs the patches at most once, and not after the run has ended."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack: contextlib.ExitStack | None = stack

    def stop(self) -> None:
        self._stack = None

    def install(self) -> None:
        global _has_mapped
        stack, self._stack = self._stack, None
        if stack is None or not GRAPH_MAPS.available():
            return
        _has_mapped = True
        for owner, name, wrap in (
            (_CACHE_KEY, "__init__", _after(_salt_key)),
            (GRAPH, "__init__", _after(_attach_map)),
            (_NODE, "mark_run", _before(lambda node, *_, **__: _log().note_node(node))),
            (_WRAPPER, "generate_kernel_call", _before(_note_kernel_call)),
            *((rewrite, "apply", _keeping_origins) for rewrite in _REWRITES),
        ):
            stack.enter_context(patches.wrapped(find(owner), name, wrap))
        stack.enter_context(wrapper_code.captures_noted())
        while _on_first_install:
            _on_first_install.pop()()


def _before(action: Callable[..., None]) -> patches.Wrap:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with GRAPH_MAPS.attempted():
                action(*args, **kwargs)
            return original(*args, **kwargs)

        return call

    return wrap


def _after(action: Callable[..., None]) -> patches.Wrap:
    def wrap(original: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            with GRAPH_MAPS.attempted():
                action(*args, **kwargs)

        return call

    return wrap


def _salt_key(details: Any, gm: Any, *_: Any, **__: Any) -> None:
    """Add the graph's modules to its cache key. Inductor and AOTAutograd both hash the attributes of `details`."""
    if gm is not None:
        details.lightning_gpuprof = secrets.token_hex()  # should the next line fail, no other model finds the entry
        details.lightning_gpuprof = (graph_map.VERSION, mapping.fingerprint(gm), repr(_module_calls()))


def _attach_map(compiled: Any, current_callable: Any, graph: Any, gm: Any, *_: Any, **__: Any) -> None:
    log = _logs.pop(graph, KernelLog())
    if not graph.cpp_wrapper:  # one in C++ has no statements that we could mark
        graph_map.attach(compiled, build_map(graph, compiled.source_code, log, _module_calls()))


def _note_kernel_call(_wrapper: Any, kernel_name: str, call_args: Any, *_: Any, **__: Any) -> None:
    _log().note_call(kernel_name, call_args)


def _log() -> KernelLog:
    return _logs.setdefault(find(_CURRENT).graph, KernelLog())


def _keeping_origins(original: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*args: Any, **kwargs: Any) -> Any:
        keeping = contextlib.ExitStack()
        with GRAPH_MAPS.attempted():
            _, match, graph, *_ = args
            keeping.enter_context(mapping.origins_kept(graph, list(match.nodes)))
        try:
            return original(*args, **kwargs)
        finally:
            with GRAPH_MAPS.attempted():
                keeping.close()

    return apply


def _module_calls() -> dict[str, int]:
    """How often the function that Dynamo is compiling calls each module. Backward is compiled later, outside it."""
    try:
        tracer = find(_TRACER)()
    except AttributeError:
        return {}
    return {} if tracer is None else dict(tracer.num_calls)
