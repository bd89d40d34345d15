"""Interleaved rounds, and results with their spread."""

import contextlib
import io
import json
import logging
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import median, quantiles
from typing import NamedTuple, TypeVar

from tests.simgpu import library

_T = TypeVar("_T")
COMMAND = (sys.executable, "-m", "lightning_gpuprof")
NEEDS_A_REAL_GPU = "Skipped: it needs a real GPU."


class Result(NamedTuple):
    what: str
    value: float
    limit: float | None  # the target: at most this
    detail: str = ""

    def __str__(self) -> str:
        verdict = "" if self.limit is None else f"{'meets' if self.value <= self.limit else 'MISSES'} {self.limit:g}"
        return f"{self.what:<72} {self.value:7.3f}  {verdict}\n    {self.detail}"


def interleaved(variants: dict[str, Callable[[], _T]], rounds: int, warm_up: int = 1) -> dict[str, list[_T]]:
    """Run each variant once in each round, starting with another one each time."""
    names = list(variants)
    results: dict[str, list[_T]] = {name: [] for name in names}
    for index in range(warm_up + rounds):
        for name in names[index % len(names) :] + names[: index % len(names)]:
            results[name].append(variants[name]())
    return {name: values[warm_up:] for name, values in results.items()}


def spread(values: Sequence[float], scale: float = 1e3, unit: str = "ms") -> str:
    """The median, with the quartiles."""
    low, _, high = quantiles(values, method="inclusive") if len(values) > 1 else [values[0]] * 3
    return f"{median(values) * scale:.4g} {unit} ({low * scale:.4g} to {high * scale:.4g})"


def ratio(what: str, ours: Sequence[float], theirs: Sequence[float], limit: float | None, **units: object) -> Result:
    return Result(
        what, median(ours) / median(theirs), limit, f"{spread(ours, **units)} against {spread(theirs, **units)}"
    )


def paired(what: str, ours: Sequence[float], theirs: Sequence[float], limit: float | None) -> Result:
    """The median of each round's own ratio, which a machine that drifts between rounds does not move."""
    ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    return Result(what, median(ratios), limit, f"{spread(ratios, 1, 'times')}: {spread(ours)} against {spread(theirs)}")


def megabytes(what: str, ours: Sequence[float], theirs: Sequence[float], limit: float | None) -> Result:
    return ratio(what, ours, theirs, limit, scale=1e-6, unit="MB")


class Usage(NamedTuple):
    time_s: float  # CPU time of the statement, without the set-up
    peak_bytes: int  # of the whole process


def in_fresh_process(setup: str, statement: str, python: str = sys.executable) -> Usage:
    script = (
        f"import json, time\n{setup}\nstart = time.process_time()\n{statement}\ntook = time.process_time() - start\n"
        # ru_maxrss would start from this process's own size, which the child inherits.
        "peak = next(line for line in open('/proc/self/status') if line.startswith('VmHWM'))\n"
        "print('\\n' + json.dumps([took, int(peak.split()[1]) * 1024]))"
    )
    output = subprocess.run([python, "-c", script], check=True, capture_output=True, text=True).stdout
    return Usage(*json.loads(output.splitlines()[-1]))


def has_real_gpu() -> bool:
    import torch  # the reading benchmarks' processes do without it

    return torch.cuda.is_available() and not library.is_loaded()


def process_time_s(*command: object, cwd: str | None = None) -> float:
    """The wall time of a whole process."""
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), cwd=cwd, check=True, capture_output=True)
    return time.perf_counter() - start


def show(results: Iterable[Result]) -> None:
    for result in results:
        print(result, flush=True)


def on_a_gpu(module: str) -> None:
    """Run a module in a process of its own: on the real GPU, or else on the simulated one, or else on the CPU."""
    is_simulated = not has_real_gpu() and not library.missing()
    subprocess.run([sys.executable, "-m", module], env=library.environment() if is_simulated else None, check=True)


def on_simulated_gpu(benchmark: str) -> None:
    """Run a benchmark again, in a process that has the simulated GPU. Its host work is real; its kernels are not."""
    if missing := library.missing():
        print(f"Not run on the simulated GPU, which needs {missing}.")
    else:
        subprocess.run([sys.executable, "-m", "benchmarks", benchmark], env=library.environment(), check=True)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Reports are still rendered, but not shown."""
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        yield
    logging.disable(logging.NOTSET)
