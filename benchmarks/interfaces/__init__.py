"""Each feature through each interface that users call, on a small and a large input, against a baseline.

``python -m benchmarks.interfaces.training`` runs one part alone, as does the name of each other module here.
"""

from collections.abc import Iterator

from benchmarks.interfaces import commands, page, predicting, reports
from benchmarks.measure import Result, on_a_gpu


def run() -> Iterator[Result]:
    on_a_gpu("benchmarks.interfaces.training")
    for part in (commands, reports, page, predicting):
        yield from part.run()
