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

_reported: dict[int, object] = {}  # the tokens of what earlier runs have told, by their ids


class CompileEvents:
    """Dynamo's log is the whole process's. Of what is older than the run, only that in the model's own code counts."""

    def __init__(self) -> None:
        self._older = {id(entry.token): entry.token for entry in dynamo.logged_events()}
        self._of_earlier_runs = {key for key in self._older if key in _reported}

    def so_far(self, model: ModelMap) -> list[CompileEvent]:
        entries = dynamo.logged_events()
        _reported.clear()
        _reported.update({id(entry.token): entry.token for entry in entries})
        entries = [entry for entry in entries if id(entry.token) not in self._of_earlier_runs and _can_be_mended(entry)]
        layers = _layers_by_line(model) if entries else {}
        events: dict[tuple[bool, Line, str], CompileEvent] = {}
        for entry in entries:
            layer = next((layers[line] for line in entry.stack if line in layers), None)
            if layer is None and id(entry.token) in self._older:
                continue
            key = entry.is_break, entry.stack[0], _VALUE.sub("", entry.reason)
            earlier = events.get(key)
            events[key] = structs.replace(earlier, count=earlier.count + 1) if earlier else _event(entry, layer, layers)
        return sorted(events.values(), key=lambda event: -event.count)[:_KEPT]


def _can_be_mended(entry: dynamo.DynamoEvent) -> bool:
    """Not what we cause, nor the breaks that ``torch.compiler.disable`` makes on purpose, as around FSDP's hooks."""
    library = library_of(entry.stack[0][0])
    is_by_design = entry.is_break and "disable" in entry.reason
    return library != OURS and not is_by_design and not _OUR_GUARDS.search(entry.reason)


def _event(entry: dynamo.DynamoEvent, layer: str | None, layers: dict[Line, str]) -> CompileEvent:
    return CompileEvent(
        kind="break" if entry.is_break else "recompile",
        reason=encodable(entry.reason[:_REASON_CHARACTERS]),
        function=entry.function,
        source=users_line(entry.stack)[0],
        layer=layer,
        at_limit=entry.at_limit,
        in_library=_is_in_library(entry, layers),
    )


def _is_in_library(entry: dynamo.DynamoEvent, layers: dict[Line, str]) -> bool:
    """A call to a library's function can be moved. What a library's layer does inside cannot."""
    for line in entry.stack:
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
