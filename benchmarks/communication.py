"""How far predicted collectives, and the steps of jobs on several GPUs, are off other people's measurements."""

from collections.abc import Iterator

from benchmarks.measure import Result
from benchmarks.prediction import collectives, jobs


def run() -> Iterator[Result]:
    yield from collectives.run()
    yield from jobs.run()
