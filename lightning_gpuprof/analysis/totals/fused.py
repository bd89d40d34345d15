"""The time of fused kernels, as the rows of a table of layers meet it."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from lightning_gpuprof.schema.compiled import common_ancestor
from lightning_gpuprof.schema.summary import Summary


class SharedTimes(NamedTuple):
    """Seconds by row and phase, of the kernels that serve more than one row."""

    served: defaultdict[tuple[str, str], float]  # of those that work for the row: each counts whole for each row
    held: defaultdict[tuple[str, str], float]  # of those that are part of the row's own time
    lower_bounds: set[tuple[str, str]]  # some of the row's work is timed in another


def shared_times(summary: Summary, row_of: Callable[[str], str]) -> SharedTimes:
    """`row_of` gives the row of the table that each layer is folded into."""
    shared = SharedTimes(defaultdict(float), defaultdict(float), set())
    for entry in summary.fused:
        rows, holder = set(map(row_of, entry.layers)), row_of(common_ancestor(entry.layers))
        if rows != {holder} and entry.time_s:
            shared.held[holder, entry.phase] += entry.time_s
            shared.lower_bounds.update((row, entry.phase) for row in rows - {holder})
            for row in rows:
                shared.served[row, entry.phase] += entry.time_s
    return shared
