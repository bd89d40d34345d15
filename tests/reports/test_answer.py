"""What a report opens with: throughput, where the time goes, the ranked findings and the timeline."""

import csv
import io
from pathlib import Path

import pytest

from lightning_gpuprof import load
from lightning_gpuprof.reports import render_run
from lightning_gpuprof.reports.run.step_parts import parts_of_step
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.result import summary_of
from lightning_gpuprof.schema.summary import Finding, Gap, Interval, Stall, Timeline
from tests.support.pages import DESKTOP, PHONE, TREE, box, names, tip
from tests.support.profiles import AWKWARD, saved
from tests.support.reference import shared


@pytest.fixture
def stalled():
    """Two steps of 100 ms: 30 ms of forward, 30 ms of backward, and 40 ms idle."""
    profile = load(saved("run", TREE, times_ms=(5, 5)))
    summary, line = summary_of(profile), f"{Path.cwd()}/train.py:42"
    summary.profiled_step_time_s, summary.device.busy_s = 0.1, 2 * 0.06
    summary.tokens_per_s, summary.mfu, summary.hfu, summary.data_wait_s = 12_300, 0.41, 0.52, 0.002
    summary.stalls = [
        Stall("data", idle_s=2 * 0.0298, count=2, layer=None, source=None),
        Stall("launch", idle_s=2 * 0.01, count=40, layer=None, source=None),
        Stall("sync", idle_s=2 * 0.0002, count=2, layer="body.1.norm", source=line),
    ]
    summary.timeline = Timeline(
        step=1,
        duration_s=0.1,
        host=[Interval("data", 0, 0.03), Interval("forward", 0.03, 0.03), Interval("backward", 0.06, 0.04)],
        device=[Interval("forward", 0.0298, 0.03), Interval("backward", 0.06, 0.04, idle_s=0.01)],
        gaps=[Gap("data", 0, 0.0298, None, None), Gap("sync", 0.0598, 0.0002, "body.1.norm", line)],
    )
    summary.findings = [
        Finding("input-bound", "Add workers.", saves_s=0.0298),
        Finding("host-sync", "Drop .item().", layer="body.1.norm", source=line, saves_s=0.0002),
    ]
    head = summary.layers[-1]
    head.dtype, head.input_shapes = "bfloat16", [[8, 512], []]
    summary.phases["forward"].executed_flops = summary.phases["forward"].flops // 2
    return profile


def test_the_terminal_has_throughput_idle_time_and_each_findings_line(stalled, monkeypatch):
    monkeypatch.setenv("COLUMNS", "130")
    text = " ".join(str(stalled).split())
    for expected in (
        "data wait 2.00 ms",
        "Throughput 12.3 k tokens/s, 129 samples/s, MFU 41%, HFU 52%",  # 4 samples in 31 ms
        "GPU idle 40.0 ms, 40% of a profiled step: data 29.8 ms, launch 10.0 ms, sync 200 us",
        "Drop .item(). Can save about 200 us a step. Layer: body.1.norm Line: train.py:42",
        "sync body.1.norm train.py:42 200 us 0.2% 1",
        "masked attention skips: forward 10.5 G",  # half of 1 + ... + 6 GFLOP
        "6.00 kB bfloat16 8x512, scalar",
    ):
        assert expected in text
    *_, head = csv.DictReader(io.StringIO(render_run(summary_of(stalled), "csv", View())))
    assert (head["dtype"], head["input_shapes"]) == ("bfloat16", "8x512, scalar")


@pytest.mark.parametrize("trace", ["h100_mlp_adam_train", "mi250_one_linear_train", "mi300x_compiled_block_inference"])
def test_the_parts_of_a_real_step_add_up_to_it(trace):
    summary = summary_of(load(shared(f"traces/{trace}.json.gz")))
    assert sum(part.time_s for part in parts_of_step(summary)) == pytest.approx(summary.profiled_step_time_s, rel=2e-3)


def test_kernels_that_overlap_are_not_made_to_fit_their_phases(stalled):
    summary = summary_of(stalled)
    summary.phases["forward"].time_s *= 2
    busy, *idle = parts_of_step(summary)
    assert ("several streams" in busy.name, busy.time_s) == (True, pytest.approx(0.06))
    assert all(part.name.startswith("idle") for part in idle)


@pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_page_opens_with_the_time_and_the_findings_which_lead_to_their_layers(show, stalled, screen):
    page = show(stalled.to_html(), **screen)
    assert box(page, "#parts")["top"] < box(page, "#findings")["top"] < box(page, "#timeline")["top"]
    assert {"12.3", "tokens/s", "MFU", "41%", "HFU"} <= set(page.inner_text(".cards").split())
    assert "idle waiting for data 29.8 ms" in page.inner_text("#parts")
    assert box(page, "#parts .track .data")["width"] / box(page, "#parts .track")["width"] == pytest.approx(0.298, 0.01)
    assert page.locator("#findings strong").all_inner_texts() == [
        f"Can save about {x} a step" for x in ("29.8 ms", "200 us")
    ]
    assert page.inner_text("#findings code") == "train.py:42"
    assert "bfloat16 8x512, scalar" in page.inner_text("#tree")
    page.click("#findings button")
    assert names(page) == ["body", "body.1", "body.1.norm"]
    assert 0 < box(page, "#tree :focus")["top"] < 800
    assert page.evaluate("document.documentElement.scrollWidth") <= screen["viewport"]["width"]


@pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_timeline_is_to_scale_and_a_thin_gap_tells_its_cause(show, stalled, screen):
    page = show(stalled.to_html(), **screen)
    page.locator("#lanes").scroll_into_view_if_needed()
    lane, gap = box(page, ".lane"), box(page, ".lane .sync")
    assert (gap["left"] - lane["left"]) / lane["width"] == pytest.approx(0.598, abs=0.002)
    cause = "GPU idle after a host sync\n200 us, from 59.8 ms\nin body.1.norm\ntrain.py:42"
    if screen is PHONE:
        page.touchscreen.tap(gap["right"] + 10, gap["top"] + gap["height"] / 2)
    else:
        page.hover(".lane .sync")
    assert tip(page) == cause
    page.click("#zoom [value='16']")
    assert box(page, ".lane")["width"] == pytest.approx(16 * lane["width"], abs=1)
    page.focus(".lane i")
    said = []
    for key in ("ArrowDown", "ArrowRight", "End"):
        page.keyboard.press(key)
        said.append(tip(page))
    assert said[0].startswith("GPU: forward")
    assert said[1:] == ["GPU: backward\n40.0 ms, from 60.0 ms\nof which 10.0 ms idle in short gaps", cause]
    assert lane["left"] <= box(page, ":focus")["left"] <= lane["right"]


def test_a_findings_layer_and_line_stay_text(show, stalled):
    summary = summary_of(stalled)
    summary.findings = [Finding("host-sync", name, layer=name, source=name) for name in AWKWARD]
    summary.timeline.gaps = [Gap("sync", 0, 0.01, name, name) for name in AWKWARD]
    summary.stalls = [Stall("sync", 0.01, 1, name, name) for name in AWKWARD]
    page = show(stalled.to_html())
    assert page.locator("#findings code").all_text_contents() == AWKWARD
    assert (page.evaluate("window.ran"), page.locator("img, #injected").count()) == (None, 0)
    assert "\x1b" not in str(stalled)
