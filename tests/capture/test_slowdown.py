"""Which steps give the step time when CUPTI stays attached, on laps of known lengths."""

import pytest
import torch

from lightning_gpuprof.capture import attached_cupti
from lightning_gpuprof.capture.device import DeviceInterface
from lightning_gpuprof.capture.history import RunHistory
from lightning_gpuprof.capture.step_stats import StepStats
from lightning_gpuprof.schema.records import Progress, Step
from lightning_gpuprof.torch_internals.loaders import Feed
from tests.analysis.test_throughput import profile_of

MS = 1_000_000
WINDOW = range(10, 13)
COST = attached_cupti.CuptiCost(launch_ns=1500, launches=2000, busy_ns=20 * MS)
INLINE = Feed()


@pytest.fixture(autouse=True)
def _as_on_an_h100(monkeypatch):
    monkeypatch.setattr(attached_cupti, "cost", lambda: COST)


def outcome(time_ms, *, wait_ms=lambda step: 0, accumulation=1, prefetching=INLINE, window=WINDOW):
    """The step time in milliseconds, and the notes."""
    now_ns, has_cupti = 0, False
    gpu = DeviceInterface(torch.device("cpu"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("time.perf_counter_ns", lambda: now_ns)
        patch.setattr(attached_cupti, "is_attached", lambda: has_cupti)
        patch.setattr(gpu, "timestamp_if_possible", lambda: now_ns)
        gpu.is_cpu, history = False, RunHistory(gpu, first_step=0)
        for step in range(96):
            if step == window.start:
                history.catch_up()
            has_cupti, now_ns = step >= window.start, now_ns + round(time_ms(step) * MS)
            stats = StepStats(step=step, wait_ns=wait_ms(step) * MS, batches=[(prefetching, 1)])
            stats.counts_as, stats.updated = "profiler" if step in window else "steps", (step + 1) % accumulation == 0
            history.add_step(stats)
        history.finish(may_wait=True)
    workers, watch = prefetching.workers, history.slowdown
    progress = Progress(False, workers=workers, slowdown=watch.found(workers))
    summary = profile_of(Step(10, updates=1), *history.records, progress, *watch.notes(workers)).to_dict()
    notes = {finding["id"]: finding["message"] for finding in summary["findings"] if "cupti" in finding["id"]}
    return round(1e3 * summary["step_time_s"], 6), notes


def from_to(before, after):
    return lambda step: before if step < WINDOW.start else after


def test_the_earlier_steps_count_and_the_note_has_the_figure():
    step_ms, notes = outcome(from_to(50, 60))
    assert step_ms == 50
    assert "20% (10.0 ms) slower" in notes["cupti-attached"]
    assert "5 steps before it" in notes["cupti-attached"]


def test_with_no_whole_update_before_the_window_the_measured_share_is_taken_off():
    def time_ms(step):
        update_ms = 16 if (step + 1) % 16 == 0 else 0
        return 4 + (50 + update_ms) * from_to(1, 1.2)(step)

    step_ms, notes = outcome(time_ms, wait_ms=lambda step: 4, accumulation=16)
    assert step_ms == pytest.approx(4 + 50 + 1)
    assert "taken off" in notes["cupti-attached"]


def test_one_stall_among_the_few_earlier_steps_is_not_the_jobs_pace():
    step_ms, _ = outcome(lambda step: 300 if step == 7 else from_to(50, 60)(step))
    assert step_ms == pytest.approx(50)


def test_a_stall_that_recurs_counts_though_the_few_earlier_steps_miss_it():
    step_ms, _ = outcome(lambda step: (50 + 200 * (step % 10 == 0)) * from_to(1, 1.2)(step))
    assert step_ms == pytest.approx(50 + 200 * 8 / 82)  # steps 14 to 95


@pytest.mark.parametrize("after_ms", [50, 50.5], ids=["as fast", "a trifle slower"])
def test_otherwise_the_later_steps_count(after_ms):
    assert outcome(from_to(50, after_ms)) == (after_ms, {})


def test_more_than_cupti_explains_stays_in_the_step_time_with_a_note():
    step_ms, notes = outcome(from_to(50, 200))
    assert step_ms == 200
    assert "300% slower" in notes["cupti-in-step-time"]


def test_a_busy_gpu_that_slows_down_is_not_put_down_to_cupti(monkeypatch):
    monkeypatch.setattr(attached_cupti, "cost", lambda: COST._replace(busy_ns=150 * MS))
    assert outcome(from_to(151, 158)) == (158, {})


def test_workers_that_restart_with_each_epoch_do_not_hide_the_slowdown():
    def wait_ms(step):
        return 200 * (step % 20 == 0)

    workers = Feed(workers=2, prefetched=4)
    step_ms, _ = outcome(lambda step: from_to(40, 50)(step) + wait_ms(step), wait_ms=wait_ms, prefetching=workers)
    assert step_ms == pytest.approx(40 + 200 / 20, rel=0.06)


def test_a_difference_within_the_spread_of_varying_batches_is_none():
    step_ms, notes = outcome(lambda step: from_to(50, 55)(step) + 20 * (step % 3 - 1))
    assert (step_ms, notes) == (pytest.approx(55, rel=0.01), {})


def test_where_the_loaders_workers_set_the_pace_the_later_steps_count():
    workers = Feed(workers=4, prefetched=8)
    assert outcome(from_to(50, 100), wait_ms=from_to(0, 40), prefetching=workers) == (100, {})


def test_with_no_step_before_the_window_the_note_gives_the_cost_of_a_launch():
    step_ms, notes = outcome(lambda step: 60, window=range(3))
    assert step_ms == 60
    assert "1.50 us to each launch" in notes["cupti-in-step-time"]
