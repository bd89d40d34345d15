"""For each planted mistake: what its finding says that the fix can save, beside what the fix gained.

Each run takes turns with the run after the advised fix, and the gain is the difference of their median step times.
On the simulated GPU, fused attention takes 50 us at any size, so that fix gains too much. The compiled block uses the
``eager`` back end and recompiles only before the timed steps, so the two fixes of compiled code gain nothing.
"""

from collections.abc import Iterator
from functools import partial
from statistics import median

import torch

from benchmarks.measure import interleaved, on_simulated_gpu, quiet
from lightning_gpuprof.units import seconds
from tests.simgpu import library
from tests.simgpu.plugin import DEFAULT_SETTINGS, as_variables
from tests.support.planted import MISTAKES, advice_in, trained

ROUNDS = 3


def run() -> Iterator[str]:
    if not torch.cuda.is_available():
        yield from on_simulated_gpu("benchmarks", "savings", **as_variables(DEFAULT_SETTINGS))
        return
    if library.is_loaded():
        yield "On the simulated GPU, whose kernels take as long in any dtype, size or layout."
    yield f"{'mistake':<18}{'first finding':<19}{'step':>10}{'saves_s':>10}{'gained':>10}"
    for name in MISTAKES:
        variants = {"planted": partial(trained, name), "fixed": partial(trained, name, planted=False)}
        with quiet():
            runs = interleaved(variants, ROUNDS, warm_up=0)
        before, after = (median(summary["step_time_s"] for summary in runs[variant]) for variant in variants)
        firsts = [advice_in(summary)[0] for summary in runs["planted"]]
        savings = [finding["saves_s"] for finding in firsts if finding["saves_s"] is not None]
        figures = [seconds(before), seconds(median(savings) if savings else None), seconds(before - after)]
        found = "/".join(sorted({finding["id"] for finding in firsts}))
        yield f"{name:<18}{found:<19}" + "".join(f"{figure:>10}" for figure in figures)
