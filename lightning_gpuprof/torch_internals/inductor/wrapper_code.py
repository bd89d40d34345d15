"""The Python wrapper that Inductor writes for a graph: the statements that do work, and a twin that announces them."""

import ast
import contextlib
import re
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

LOADED_MODULES = "torch._inductor.codecache:PyCodeCache.modules"
_ENTRY_POINTS = re.compile(r"call|partition_\d+")
_PLUMBING = re.compile(
    r"(.*\.)?(empty_strided\w*|empty_generic|reinterpret_tensor|alloc_from_pool|assert_\w+|copy_\w*misaligned"
    r"|get_raw_stream|set_device|clear|size|stride)"
)
_PLACEHOLDER = "<lightning_gpuprof announcer>"


class WorkStatement(NamedTuple):
    line: int
    callee: str  # such as ``extern_kernels.mm`` or ``triton_poi_fused_add_0.run``
    names: frozenset[str]  # every variable in it
    runs_subgraph: bool


def work_statements(source: str) -> list[WorkStatement]:
    """Each call in the wrapper that is not known to be free, in the order of the source."""
    tree = ast.parse(source)
    functions = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    found = []
    for _, function in _entry_points(tree):
        for block in _blocks(function):
            for statement in block:
                callee = _callee(statement)
                if callee and not _PLUMBING.fullmatch(callee):
                    names = frozenset(node.id for node in ast.walk(statement) if isinstance(node, ast.Name))
                    runs_subgraph = callee in functions and not _ENTRY_POINTS.fullmatch(callee)
                    found.append(WorkStatement(statement.lineno, callee, names, runs_subgraph))
    return sorted(found, key=lambda statement: statement.line)


class InstrumentedWrapper:
    """The wrapper's own code, with a call of ``announce(line)`` before each of these lines and its allocations.

    Others hold the wrapper's functions, inside closures of their own, so it is the functions' code that is swapped.
    """

    def __init__(self, graph: Any, lines: Collection[int], announce: Callable[[int], None]) -> None:
        loaded = sys.modules["torch._inductor.codecache"].PyCodeCache.modules
        modules = [module for module in loaded if getattr(module, "key", None) == graph.cache_key]
        if not modules:
            raise LookupError(f"torch has forgotten the module of graph {graph.cache_key}")
        self._swaps: list[tuple[types.FunctionType, types.CodeType]] = []
        for path, definition in _entry_points(ast.parse(graph.source_code)):
            _insert_announcements(definition, lines)
            code = _compile(definition, modules[0].__file__, announce)
            for module in modules:
                owner = getattr(module, path) if path else module
                self._swaps.append((getattr(owner, definition.name), code))

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        swaps = [(function, function.__code__, code) for function, code in self._swaps if function.__code__ is not code]
        for function, _, code in swaps:
            function.__code__ = code
        try:
            yield
        finally:
            for function, original, _ in swaps:
                function.__code__ = original


def _entry_points(tree: ast.Module) -> Iterator[tuple[str, ast.FunctionDef]]:
    """The functions that run the graph itself, each with the name of its class, if it has one."""
    classes = [(node.name, node.body) for node in tree.body if isinstance(node, ast.ClassDef)]
    for name, body in [("", tree.body), *classes]:
        for node in body:
            if isinstance(node, ast.FunctionDef) and _ENTRY_POINTS.fullmatch(node.name):
                yield name, node


def _blocks(node: Any) -> Iterator[list[ast.stmt]]:
    """The lists of statements in a function, but not in the functions that it defines."""
    for block in filter(None, (getattr(node, "body", None), getattr(node, "orelse", None))):
        yield block
        for statement in block:
            if isinstance(statement, ast.With | ast.If | ast.While | ast.For):
                yield from _blocks(statement)


def _callee(statement: ast.stmt) -> str:
    if isinstance(statement, ast.Expr | ast.Assign) and isinstance(statement.value, ast.Call):
        return ast.unparse(statement.value.func)
    return ""


def _insert_announcements(function: ast.FunctionDef, lines: Collection[int]) -> None:
    """A launch's turn begins with the first allocation since the last launch, as an eager operator's does."""
    for block in list(_blocks(function)):
        statements: list[ast.stmt] = []
        first_allocation = None
        for statement in block:
            if first_allocation is None and _callee(statement).startswith("empty_"):
                first_allocation = len(statements)
            if statement.lineno in lines and _callee(statement):
                position = len(statements) if first_allocation is None else first_allocation
                statements.insert(position, _announcement(statement))
                first_allocation = None
            statements.append(statement)
        block[:] = statements


def _announcement(statement: ast.stmt) -> ast.stmt:
    announce = ast.Attribute(ast.Constant(_PLACEHOLDER), "__call__", ast.Load())
    call = ast.Expr(ast.Call(announce, [ast.Constant(statement.lineno)], []))
    return ast.fix_missing_locations(ast.copy_location(call, statement))


def _compile(function: ast.FunctionDef, filename: str, announce: Callable[[int], None]) -> types.CodeType:
    """`announce` becomes a constant of the code, so that the wrapper's module gains no name of ours."""
    module = compile(ast.Module([function], []), filename, "exec", dont_inherit=True)
    code = next(constant for constant in module.co_consts if isinstance(constant, types.CodeType))
    return code.replace(co_consts=tuple(announce if value == _PLACEHOLDER else value for value in code.co_consts))
