"""The whole run in the summary, and the findings that only it shows, on made-up records."""

import math
import random

import pytest

from lightning_gpuprof.analysis.findings.rules import findings_for
from lightning_gpuprof.schema.memory import Moment, Peak
from lightning_gpuprof.schema.records import ACTIVITIES, Cycle, Load, MemorySample, Period
from lightning_gpuprof.schema.summary import Loss
from tests.support.profiles import GIGA, MS
from tests.support.whole_runs import advice, recorded, run_of, steps, summary_of


def test_a_run_without_periods_has_no_history():
    summary = summary_of(Cycle(0, 1, MS))
    assert (summary.history, summary.loss, summary.memory.run_peak_bytes) == (None, None, None)
    assert summary_of(*steps(5)).loss is None


def test_recording_and_compiling_cost_only_what_they_add_to_a_step():
    history = summary_of(
        *steps(20, wait_ms=lambda step: 2),
        Period(20, 1, {"profiler": 50 * MS}, {"profiler": 1}),
        Period(21, 3, {"steps": 8 * MS, "data": 2 * MS, "compilation": 1020 * MS}, {"compilation": 2}),
        Period(24, 1, {"other": 5 * MS}, {"other": 1}),  # it broke halfway
        Period(25, 0, {"evaluation": 70 * MS, "checkpoints": 30 * MS}),
    ).history
    expected_ms = (24.5 * 8, 24.5 * 2, 70, 30, 1000, 40, 0)
    assert history.spent_s == pytest.approx({key: ms / 1000 for key, ms in zip(ACTIVITIES, expected_ms, strict=True)})
    assert (history.steps, history.wall_s) == (25, pytest.approx(0.2 + 0.05 + 1.03 + 0.005 + 0.1))
    assert [(point.step, point.step_time_s, point.data_wait_s) for point in history.points[19:]] == [
        (19, 0.01, 0.002),
        (20, None, None),
        (21, 0.01, 0.002),
        (24, None, None),
    ]


@pytest.mark.parametrize("count", [500, 501, 1499])
def test_points_cover_the_run_and_carry_memory_forward(count):
    def memory(step):
        return MemorySample(step, 1000 + step, step) if step % 300 == 6 else None

    points = summary_of(*steps(count, loss=float, memory=memory)).history.points
    length = math.ceil(count / 500)
    assert [point.step for point in points] == list(range(0, count, length))
    assert points[10].loss == 10 * length + (length - 1) / 2
    assert [(point.host_bytes, point.device_bytes) for point in (points[0], points[50])] == [(None, None), (1006, 6)]


def test_the_loss_is_of_the_first_and_last_tenth():
    assert summary_of(*steps(100, loss=float)).loss == Loss(4.5, 94.5, True)
    long_periods = Period(0, 5, loss=8, losses=5), Period(5, 89, loss=2, losses=89), Period(94, 6, loss=1, losses=6)
    assert summary_of(*long_periods).loss == Loss((5 * 8 + 5 * 2) / 10, (6 * 1 + 4 * 2) / 10, True)


@pytest.mark.parametrize(("divisor", "expected"), [(4, 2.0), (1, 0.5), (512, 0.5)])
def test_only_a_division_for_accumulation_is_undone(divisor, expected):
    cycles = Cycle(0, 4, MS), Cycle(4, 4, MS), Cycle(8, 2, MS)
    summary = summary_of(*cycles, Period(0, 10, loss=0.5, losses=10, loss_divisor=divisor))
    assert (summary.loss.last, summary.history.points[0].loss) == (expected, expected)


@pytest.mark.parametrize(
    ("bad", "expected", "says"),
    [
        (range(100), Loss(None, None, False), "first at step 0. Lower"),
        (range(37, 100), Loss(1, None, False), "first at step 37. Lower"),
        ([37], Loss(1, 1, False), "first at step 37. Later losses are finite"),
    ],
)
def test_a_loss_that_is_not_finite_leads_the_findings(bad, expected, says):
    summary = summary_of(
        *steps(100, ms=lambda step: 40, wait_ms=lambda step: 30, loss=lambda step: math.nan if step in bad else 1)
    )
    assert summary.loss == expected
    assert [finding.id for finding in summary.findings[:2]] == ["loss-not-finite", "input-bound"]
    assert says in summary.findings[0].message


@pytest.mark.parametrize(("highest", "fits"), [(9, True), (11, False)])
def test_memory_is_judged_by_the_peak_of_the_whole_run(highest, fits):
    peak = Peak(Moment("forward", "net", {"other": 4 * GIGA}), capacity_bytes=10 * GIGA)
    step = recorded(peak_bytes={"forward": 4 * GIGA}, reserved_bytes=5 * GIGA, peak=peak)

    def memory(step):
        return None if step % 10 else MemorySample(step, peak_bytes=(highest if step > 25 else 4) * GIGA)

    assert "memory-tight" not in advice(*steps(25, memory=memory), step=step)
    records = steps(50, memory=memory)
    found = summary_of(*records, step=step).memory
    assert (found.peak_bytes, found.run_peak_bytes, found.fits) == (4 * GIGA, highest * GIGA, fits)
    assert f"between steps 21 and 30, {highest}0% of" in advice(*records, step=step)["memory-tight"].message


@pytest.mark.parametrize("freed_at", [None, 199], ids=["kept", "freed as the loop returns"])
def test_a_leak_is_a_finding(freed_at):
    found = advice(*steps(200, memory=lambda step: MemorySample(step, GIGA, 1 if step == freed_at else step * 10**6)))
    assert found["memory-growth"].message.startswith("GPU memory grows by 1.00 MB a step")


@pytest.mark.parametrize(
    "ms", [lambda step: 10 + step / 10, lambda step: 10 if step < 130 else 20], ids=["gradually", "at once"]
)
def test_a_run_that_slows_down(ms):
    found = advice(*steps(200, ms=ms))["slowing-down"]
    assert "work that grows" in found.message
    assert found.saves_s == pytest.approx(sum(ms(step) - ms(25) for step in range(10, 200)) / 190e3, rel=0.15)
    assert (
        "wait for data grew" in advice(*steps(200, ms=ms, wait_ms=lambda step: ms(step) - 10))["slowing-down"].message
    )


@pytest.mark.parametrize(
    "options",
    [
        {"ms": lambda step: 10 + step, "load": lambda step: Load(4, 10 + step)},
        {"ms": lambda step: (10 + step) ** 2, "load": lambda step: Load(4, 10 + step, (10 + step) ** 2)},
        {"ms": lambda step: 10 + 20 * (step > 90), "load": lambda step: Load(4, 64, nodes=20 + 5 * (step > 90))},
        {"ms": lambda step: 0.3 + 0.6 * (step > 100)},
        {"ms": lambda step: 10 + 40 * (step > 175)},
        {"ms": lambda step: 10 + 40 * (80 < step < 160)},
        {"ms": lambda step: 10 + 90 * (step % 4 == 0), "wait_ms": lambda step: 90 * (step % 4 == 0)},
    ],
    ids=["longer batches", "attention", "unfreezing", "tiny steps", "a late burst", "a passing burst", "workers"],
)
def test_what_is_no_slowdown(options):
    assert "slowing-down" not in advice(*steps(200, **options))


def test_a_noisy_steady_run_has_no_finding_of_the_whole_run():
    generator = random.Random(0)
    for count in [40, 60, 100, 300] * 10:
        found = advice(*steps(count, ms=lambda step: 8 + generator.lognormvariate(0, 1.5), loss=lambda step: 1))
        assert not found


@pytest.mark.parametrize(("activity", "id"), [("evaluation", "slow-evaluation"), ("checkpoints", "slow-checkpoints")])
def test_what_runs_between_steps_counts_if_it_recurs_or_is_long(activity, id):
    def every_25(ms):
        return steps(100, between_ms=lambda step: step % 25 == 24 and {activity: ms})

    assert "takes 1.00 s, 50% of the run's 2.00 s" in advice(*every_25(250))[id].message
    assert not advice(*every_25(100))
    assert not advice(*steps(1000, between_ms=lambda step: step == 500 and {activity: 900}))
    assert not advice(*steps(100), Period(100, 0, {activity: 5000 * MS}))
    assert "takes 5.00 min" in advice(*steps(100), Period(100, 0, {activity: 300_000 * MS}))[id].message


def findings_with(**figures):
    records = steps(30)
    found = findings_for(summary_of(*records, **figures), run_of(*records), lag=None, work_ratio=1)
    return {finding.id: finding for finding in found}


def test_padding_saves_its_share_of_the_passes():
    assert "padding" not in findings_with(padding_share=0.2)
    found = findings_with(padding_share=0.75, tokens_per_s=8000, unpadded_tokens_per_s=2000)["padding"]
    assert "75% of the batches: of 8.00 k tokens/s, 2.00 k are real" in found.message
    assert found.saves_s == pytest.approx(0.75 * 0.008)


def test_advice_goes_by_the_idle_share_of_the_job():
    assert findings_with(data_wait_s=0.006, idle_share=0.6)["input-bound"].saves_s == pytest.approx(0.006)
    assert "input-bound" not in findings_with(data_wait_s=0.006, idle_share=0.1)
