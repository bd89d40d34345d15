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
from pathlib import Path
from statistics import median, quantiles
from typing import Any, NamedTuple, TypeVar

from tests.simgpu import library

_T = TypeVar("_T")
_ROOT = Path(__file__).parents[1]
COMMAND = (sys.executable, "-m", "lightning_gpuprof")
NEEDS_A_REAL_GPU = "Skipped: it needs a real GPU."


class Result(NamedTuple):
    """One line of a benchmark's output: a figure, with its target and how it came about."""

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
    """The ratio of two medians. `units` are the keywords of `spread`."""
    return Result(
        what, median(ours) / median(theirs), limit, f"{spread(ours, **units)} against {spread(theirs, **units)}"
    )


def paired(what: str, ours: Sequence[float], theirs: Sequence[float], limit: float | None) -> Result:
    """The median of each round's own ratio, which a machine that drifts between rounds does not move."""
    ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    return Result(what, median(ratios), limit, f"{spread(ratios, 1, 'times')}: {spread(ours)} against {spread(theirs)}")


def megabytes(what: str, ours: Sequence[float], theirs: Sequence[float], limit: float | None) -> Result:
    """`ratio` for sizes in bytes."""
    return ratio(what, ours, theirs, limit, scale=1e-6, unit="MB")


class ProcessUsage(NamedTuple):
    time_s: float  # CPU time of the statement, without the set-up
    peak_bytes: int  # of the whole process


def in_fresh_process(setup: str, statement: str, python: str = sys.executable) -> ProcessUsage:
    """Run a statement in a new Python, after its set-up, and measure it there."""
    script = (
        f"import json, time\n{setup}\nstart = time.process_time()\n{statement}\ntook = time.process_time() - start\n"
        # ru_maxrss would start from this process's own size, which the child inherits.
        "peak = next(line for line in open('/proc/self/status') if line.startswith('VmHWM'))\n"
        "print('\\n' + json.dumps([took, int(peak.split()[1]) * 1024]))"
    )
    output = subprocess.run([python, "-c", script], check=True, capture_output=True, text=True).stdout
    return ProcessUsage(*json.loads(output.splitlines()[-1]))


def has_real_gpu() -> bool:
    import torch  # the reading benchmarks' processes do without it

    return torch.cuda.is_available() and not library.is_loaded()


def wall_time_s(*command: object, cwd: str | None = None) -> float:
    """Run a command, and return the time from its start to its exit."""
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), cwd=cwd, check=True, capture_output=True)
    return time.perf_counter() - start


def show(results: Iterable[Result | str]) -> None:
    for result in results:
        print(result, flush=True)


def run_module(module: str, *arguments: object, env: dict[str, str] | None = None) -> Iterator[str]:
    """Run ``python -m`` in a process of its own, and yield the lines that it prints as they come."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with subprocess.Popen(command, env=env, cwd=_ROOT, stdout=subprocess.PIPE, text=True) as process:
        yield from (line.rstrip("\n") for line in process.stdout)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


def json_from(module: str, *arguments: object, env: dict[str, str] | None = None) -> Any:
    """Run a module in a process of its own, and read the last line that it prints as JSON."""
    *_, last_line = run_module(module, *arguments, env=env)
    return json.loads(last_line)


def on_simulated_gpu(module: str, *arguments: object, **variables: str) -> Iterator[str]:
    """`run_module` on the simulated GPU, with these SIMGPU_* variables. Its host work is real; its kernels are not."""
    if missing := library.missing():
        yield f"Not run on the simulated GPU, which needs {missing}."
    else:
        yield from run_module(module, *arguments, env=library.environment() | variables)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hide all output. Reports are still rendered, so their time counts."""
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        yield
    logging.disable(logging.NOTSET)
