"""The graph breaks and recompilations of a run, also those from before its recorded steps."""

import re
from collections.abc import Iterable
from types import FunctionType

from msgspec import structs
from torch import nn

from lightning_gpuprof.capture.step.model_map import ModelMap
from lightning_gpuprof.capture.user_code import OURS, Line, library_of, users_line
from lightning_gpuprof.schema.diagnosis import CompileEvent
from lightning_gpuprof.schema.records import encodable
from lightning_gpuprof.torch_internals import dynamo

_KEPT = 20
_REASON_CHARACTERS = 160
_VALUE = re.compile(r"(==|!=|<=|>=|expected|actual).*|\d{6,}")  # what differs between failures of one guard
_OUR_GUARDS = re.compile(rf"{OURS}|_global_(forward|optimizer)\w*_hooks")

_reported: dict[int, object] = {}  # the tokens of the events that a run has already reported, by their ids


class CompileEvents:
    """Picks the events of one run from Dynamo's log, which is the whole process's.

    Of those that are older than the run, only the ones in the model's own code count.
    """

    def __init__(self) -> None:
        self._older = {id(logged.token): logged.token for logged in dynamo.logged_events()}
        self._of_earlier_runs = {key for key in self._older if key in _reported}

    def so_far(self, model: ModelMap) -> list[CompileEvent]:
        """The most frequent events until now. Repeats of one cause on one line count as one event."""
        entries = dynamo.logged_events()
        _reported.clear()
        _reported.update({id(logged.token): logged.token for logged in entries})
        entries = [
            logged for logged in entries if id(logged.token) not in self._of_earlier_runs and _can_be_mended(logged)
        ]
        layers = _layers_by_line(model) if entries else {}
        events: dict[tuple[bool, Line, str], CompileEvent] = {}
        for logged in entries:
            layer = next((layers[line] for line in logged.stack if line in layers), None)
            if layer is None and id(logged.token) in self._older:
                continue
            key = logged.is_break, logged.stack[0], _VALUE.sub("", logged.reason)
            earlier = events.get(key)
            events[key] = (
                structs.replace(earlier, count=earlier.count + 1) if earlier else _event(logged, layer, layers)
            )
        return sorted(events.values(), key=lambda event: -event.count)[:_KEPT]


def _can_be_mended(logged: dynamo.DynamoEvent) -> bool:
    """False for what we cause, and for the breaks that ``torch.compiler.disable`` makes on purpose, as in FSDP."""
    library = library_of(logged.stack[0][0])
    is_by_design = logged.is_break and "disable" in logged.reason
    return library != OURS and not is_by_design and not _OUR_GUARDS.search(logged.reason)


def _event(logged: dynamo.DynamoEvent, layer: str | None, layers: dict[Line, str]) -> CompileEvent:
    return CompileEvent(
        kind="break" if logged.is_break else "recompile",
        reason=encodable(logged.reason[:_REASON_CHARACTERS]),
        function=logged.function,
        source=users_line(logged.stack)[0],
        layer=layer,
        at_limit=logged.at_limit,
        in_library=_is_in_library(logged, layers),
    )


def _is_in_library(logged: dynamo.DynamoEvent, layers: dict[Line, str]) -> bool:
    """Whether an event lies inside a library's layer. The user can move a call to a library, but cannot edit that."""
    for line in logged.stack:
        if library_of(line[0]) is None:
            return False
        if line in layers:
            return True
    return True


def _layers_by_line(model: ModelMap) -> dict[Line, str]:
    """For each line of a module's methods, the first layer of that class."""
    first_of_class: dict[type, str] = {}
    for module in model.modules:
        first_of_class.setdefault(type(module), model.marks[id(module)].name)
    layers: dict[Line, str] = {}
    for kind, name in first_of_class.items():
        for line in _lines_of(base for base in kind.__mro__ if base is not nn.Module):
            layers.setdefault(line, name)
    return layers


def _lines_of(classes: Iterable[type]) -> Iterable[Line]:
    for kind in classes:
        for method in vars(kind).values():
            if isinstance(method, FunctionType) and library_of(method.__code__.co_filename) != "torch":
                code = method.__code__
                yield code.co_filename, code.co_firstlineno
                yield from ((code.co_filename, line) for _, _, line in code.co_lines() if line is not None)
