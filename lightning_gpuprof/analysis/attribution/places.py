"""Where work is booked: under a phase, a layer and the user's ranges."""

from bisect import bisect_right
from math import inf

from lightning_gpuprof.schema.records import PASSES

OUTSIDE = "(outside modules)"
ACCUMULATION = "(gradient accumulation)"
INDUCTOR = "(Inductor kernels)"  # a row among the operators
# Marks whose work is in the phase "other", and the row that each gets there.
_OTHER_ROWS = {
    "clip": "(gradient clipping)",
    "zero_grad": "(zero_grad)",
    "background": "(background threads)",
    "overhead": "(compilation and profiling)",
    "": "(between phases)",
}


class Place:
    """A point in the nesting of phases, layers and ranges.

    Attributes:
        mark: The innermost phase range: a phase, or one of the finer marks that make up the phase "other".
        row: The row of the layer table that gets the work.
    """

    __slots__ = ("is_pass", "layer", "mark", "phase", "ranges", "row")

    def __init__(self, mark: str, layer: str | None, ranges: tuple[str, ...]) -> None:
        self.mark, self.layer, self.ranges = mark, layer, ranges
        self.phase = "other" if mark in _OTHER_ROWS else mark
        self.is_pass = mark in PASSES
        if layer is not None:
            self.row = layer
        elif self.is_pass:
            self.row = OUTSIDE
        else:
            self.row = _OTHER_ROWS.get(mark, f"({mark})")


class Places(dict[tuple[str, str | None, tuple[str, ...]], Place]):
    """One object for each distinct place, made on first use."""

    def __missing__(self, key: tuple[str, str | None, tuple[str, ...]]) -> Place:
        place = self[key] = Place(*key)
        return place


class PlaceHistory:
    """Where the main thread was at each time, for the threads that work on its behalf."""

    def __init__(self, first: Place) -> None:
        self._times: list[float] = [-inf]
        self._places = [first]

    def move(self, time: int, place: Place) -> None:
        self._times.append(time)
        self._places.append(place)

    def at(self, time: int) -> Place:
        return self._places[bisect_right(self._times, time) - 1]
