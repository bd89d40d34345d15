"""Each feature through each interface that users call, on a small and a large input, against a baseline.

``python -m benchmarks.interfaces.training`` runs one part alone, as does the name of each other module here.
"""

from collections.abc import Iterator

from benchmarks.interfaces import commands, page, predicting, reports
from benchmarks.measure import Result, has_real_gpu, on_simulated_gpu, run_module
from tests.simgpu import library


def run() -> Iterator[Result | str]:
    simulates = not has_real_gpu() and not library.missing()
    yield from (on_simulated_gpu if simulates else run_module)("benchmarks.interfaces.training")
    for part in (commands, reports, page, predicting):
        yield from part.run()
