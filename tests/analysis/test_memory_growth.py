"""Leaks are found, and no point of a sound run is taken for one."""

import math
import random
from itertools import accumulate

import pytest

from lightning_gpuprof.analysis.findings.whole_run import memory_growth
from lightning_gpuprof.schema.records import MemorySample

MB, BASE = 10**6, 900 * 10**6


def sampled(level, steps, every, kind="host_bytes"):
    """At first every so many steps, later every 3% of the run, and with the last step."""
    chosen, step = [], 0
    while step < steps - 1:
        chosen.append(step)
        step += max(every, step * 3 // 100)
    return [MemorySample(step, **{kind: BASE + int(level(step))}) for step in [*chosen, steps - 1]]


def lengths(seed):
    generator = random.Random(seed)
    return [generator.lognormvariate(0, 0.5) for _ in range(1000)]


SOUND = {
    "flat": lambda step: 0,
    "warm-up": lambda step: 800 * MB * (1 - math.exp(-step / 15)),
    "a heap that settles slowly": lambda step: 200 * MB * math.log1p(step),
    "optimizer state, a window and a checkpoint": lambda step: 400 * MB * sum(step >= at for at in (16, 30, 70, 200)),
    "a sweep of larger and larger models": lambda step: 300 * MB * min(step // 60, 5),
    "a list of losses": lambda step: 600 * step,
}


@pytest.mark.parametrize("every", [1, 5, 32])
@pytest.mark.parametrize("name", SOUND)
def test_no_prefix_of_a_sound_run_grows(name, every):
    samples = sampled(SOUND[name], 1000, every)
    assert [end for end in range(len(samples) + 1) if list(memory_growth(samples[:end]))] == []


@pytest.mark.parametrize("every", [1, 32])
def test_batches_of_varying_length_are_no_leak(every):
    for seed in range(5):
        held = [500 * MB * length for length in lengths(seed)]
        for levels in (held, list(accumulate(held, max))):
            samples = sampled(levels.__getitem__, 1000, every)
            assert [end for end in range(len(samples) + 1) if list(memory_growth(samples[:end]))] == []


@pytest.mark.parametrize(("steps", "every"), [(200, 32), (300, 32), (120, 1), (100_000, 32)])
@pytest.mark.parametrize(("kind", "name"), [("host_bytes", "Host"), ("device_bytes", "GPU")])
def test_a_leak_is_found_with_its_rate(kind, name, steps, every):
    (finding,) = memory_growth(sampled(lambda step: MB * step, steps, every, kind))
    assert finding.id == "memory-growth"
    assert finding.message.startswith(f"{name} memory grows by 1.00 MB a step")


@pytest.mark.parametrize(
    "level",
    [
        lambda step: MB * step + 2000 * MB * (step > 600),
        lambda step: MB * step - 500 * MB * (step > 600),
        lambda step: MB * max(0, step - 750),
    ],
    ids=["beside a one-off rise", "beside a one-off fall", "that begins late"],
)
def test_a_leak_is_found_among_other_changes(level):
    (finding,) = memory_growth(sampled(level, 1000, 5))
    assert "1.00 MB a step" in finding.message


@pytest.mark.parametrize("seed", range(5))
def test_a_leak_is_found_under_the_noise_of_varying_lengths(seed):
    held = lengths(seed)
    assert list(memory_growth(sampled(lambda step: MB * step + 50 * MB * held[step], 600, 5)))
