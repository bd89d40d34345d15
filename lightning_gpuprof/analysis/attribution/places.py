"""The places that work is attributed to. A place is a phase, a layer, and the user's ranges around them."""

from bisect import bisect_right
from math import inf

from lightning_gpuprof.schema.records import PASSES

OUTSIDE = "(outside modules)"  # the row for a pass's work that is in no layer, such as the loss
ACCUMULATION = "(gradient accumulation)"  # the row for autograd's AccumulateGrad nodes
INDUCTOR = "(Inductor kernels)"  # a row among the operators
# The values of `Place.mark` that count as the phase "other", and the row that each gets there.
_OTHER_ROWS = {
    "clip": "(gradient clipping)",
    "zero_grad": "(zero_grad)",
    "background": "(background threads)",
    "overhead": "(compilation and profiling)",
    "": "(between phases)",
}


class Place:
    """Where the host is: in which phase, in which layer, and inside which of the user's ranges.

    Attributes:
        mark: The name of the innermost phase range. It is finer than `phase`: "clip" and "zero_grad" both count as
            "other", as does the empty name between phases. The sweep also sets names that no such range has, such as
            "recompute", "communication", "overhead" and "background".
        phase: The phase that the work is reported in.
        layer: The innermost module's name, which is empty for the root, or None outside all modules.
        is_pass: Whether the phase is forward, backward or recompute.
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
    """Keeps one `Place` for each mark, layer and ranges, so that places can be compared and hashed by identity."""

    def __missing__(self, key: tuple[str, str | None, tuple[str, ...]]) -> Place:
        place = self[key] = Place(*key)
        return place


class PlaceHistory:
    """Remembers where the main thread was at each time, for the threads that work on its behalf."""

    def __init__(self, first: Place) -> None:
        self._times: list[float] = [-inf]
        self._places = [first]

    def move(self, time: int, place: Place) -> None:
        self._times.append(time)
        self._places.append(place)

    def at(self, time: int) -> Place:
        return self._places[bisect_right(self._times, time) - 1]
