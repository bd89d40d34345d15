"""The marks of one graph's launches, worked out once, as a step opens thousands of them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import structs

from lightning_gpuprof.analysis.attribution.places import OUTSIDE
from lightning_gpuprof.capture.compiled.layer_names import LayerNames
from lightning_gpuprof.capture.step.ranges import Mark, mark_of
from lightning_gpuprof.formats.kineto import event_names
from lightning_gpuprof.schema.compiled import REPLAY, HiddenCall, Launch, common_ancestor, launch_name, replay_name
from lightning_gpuprof.schema.trace import Call, Kind
from lightning_gpuprof.torch_internals.inductor.cuda_graphs import Capture

_SHAPES_KEPT = 64


class LaunchMark(NamedTuple):
    mark: Mark
    layers: tuple[Mark, ...]  # the ranges of the layers around it, outermost first, for Nsight's viewers and filters


class LaunchMarks:
    def __init__(self, names: LayerNames) -> None:
        self.names, self.calls = names, names.calls()
        self.saved_for = {index: names.layer(origin) for index, origin in names.map.saved_for.items()}
        self._made: dict[str, LaunchMark] = {}
        self._by_line = {line: self._mark(names.launch(line, {})) for line in names.map.statements}
        # Hidden calls have shapes in their marks, so those marks differ with the graph's symbols.
        self._with_shapes = [line for line in self._by_line if names.map.symbols and names.launch(line, {}).hidden]
        self._by_symbols: dict[tuple[Any, ...], Any] = {}

    def by_line(self, symbols: Mapping[str, int]) -> dict[int, LaunchMark]:
        if not self._with_shapes:
            return self._by_line
        key = tuple(symbols.values())
        if key not in self._by_symbols:
            sized = {line: self._mark(self.names.launch(line, symbols)) for line in self._with_shapes}
            self._remember(key, self._by_line | sized)
        marks: dict[int, LaunchMark] = self._by_symbols[key]
        return marks

    def replay(self, capture: Capture | None, symbols: Mapping[str, int]) -> Mark:
        """The mark around a CUDA graph's replay. Without its capture, the work is uncounted."""
        if capture is None:
            whole = self.names.whole()
            unknown = HiddenCall(whole.phase, whole.layers[0], Call(REPLAY, ()))
            return self._mark(structs.replace(whole, hidden=(unknown,))).mark
        key = (capture, *symbols.values())
        if key not in self._by_symbols:
            launches = [
                structs.replace(self.names.launch(line, symbols, replayed=True), activities=nodes)
                for line, nodes in capture
            ]
            mark = Mark(Kind.GRAPH_REPLAY, "CUDA graph")
            mark.trace_name = event_names.mark_name(Kind.GRAPH_REPLAY, replay_name(launches))
            self._remember(key, mark)
        replay: Mark = self._by_symbols[key]
        return replay

    def _remember(self, key: tuple[Any, ...], value: Any) -> None:
        if len(self._by_symbols) >= _SHAPES_KEPT:
            self._by_symbols.clear()
        self._by_symbols[key] = value

    def _mark(self, launch: Launch) -> LaunchMark:
        """Launches that follow each other with one mark share a range, unless each has FLOPs to tell."""
        name = launch_name(launch, details=False)
        if launch.hidden:
            mark = Mark(Kind.GRAPH_LAUNCH, name)
            mark.trace_name = event_names.mark_name(Kind.GRAPH_LAUNCH, launch_name(launch, details=True))
            return LaunchMark(mark, self._layers_around(launch))
        if name not in self._made:
            self._made[name] = LaunchMark(Mark(Kind.GRAPH_LAUNCH, name), self._layers_around(launch))
        return self._made[name]

    def _layers_around(self, launch: Launch) -> tuple[Mark, ...]:
        row, owner = common_ancestor(launch.layers), self.names.scope.owner
        if row == OUTSIDE or (row == owner and launch.phase != "recompute"):
            return ()
        parts = row.split(".")
        ancestors = (".".join(parts[:length]) for length in range(1, len(parts)))
        inside_owner = [name for name in ancestors if owner == OUTSIDE or len(name) > len(owner)]
        kind = Kind.LAYER_BACKWARD if launch.phase == "backward" else Kind.LAYER
        return tuple(mark_of(kind, name) for name in (*inside_owner, row))
