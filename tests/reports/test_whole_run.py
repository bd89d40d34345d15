"""The whole run in a report and in a comparison."""

import csv
import io
import math

import pytest

from lightning_gpuprof import compare
from lightning_gpuprof.analysis.comparison.ratios import RunComparison
from lightning_gpuprof.reports import render_comparison
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.memory import Moment, Peak
from lightning_gpuprof.schema.records import MemorySample
from lightning_gpuprof.schema.summary import Stall
from tests.support.pages import DESKTOP, PHONE, box, tip
from tests.support.profiles import GIGA
from tests.support.whole_runs import profile_of, recorded, steps, summary_of


def words(report):
    return " ".join(str(report).split())


@pytest.fixture
def fine_tuning():
    """100 steps of 10 ms, with 2 ms for data, and an evaluation of 1 s that raises the peak."""
    records = steps(
        100,
        wait_ms=lambda step: 2,
        loss=lambda step: 4 if step < 50 else 1.5,
        memory=lambda step: MemorySample(step, 2 * GIGA, GIGA, (3 if step < 50 else 5) * GIGA),
        between_ms=lambda step: step == 50 and {"evaluation": 1000},
    )
    step = recorded(peak_bytes={"forward": 3 * GIGA}, peak=Peak(Moment("forward", "net", {"other": 3 * GIGA})))
    figures = {
        "steps_per_update": 4,
        "update_time_s": 0.04,
        "idle_share": 0.04,
        "stalls": [Stall("launch", 0.0046, 9, None, None)],
    }
    return profile_of(*records, step=step, tokens_per_s=8000, unpadded_tokens_per_s=800, padding_share=0.9, **figures)


def test_the_headline_has_the_figures_of_the_job(fine_tuning):
    text = words(fine_tuning)
    for expected in (
        "Update 40.0 ms for 4 steps; a step is one batch",
        "Padding 90% of the tokens; 800 tokens/s without it",
        "GPU idle 4.0% of a step (400 us); 4.60 ms, 46% of a profiled step",
        "Peak 5.00 GB in the whole run; the recorded steps reach only 3.00 GB",
        "Loss 4.00 in the first tenth of the run, 1.50 in the last",
        "Wall time 2.00 s for 100 steps: steps 40%, data 10%, evaluation 50%",
        "The run reached 5.00 GB elsewhere",
    ):
        assert expected in text


@pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_page_draws_the_run_to_scale(show, fine_tuning, screen):
    page = show(fine_tuning.to_html(), **screen)
    cards = words(page.inner_text(".cards"))
    assert all(part in cards for part in ("40.0 ms for 4 steps", "800 tokens/s without it", "idle 4.0%", "5.00 GB"))
    assert box(page, "#history .track .evaluation")["width"] == pytest.approx(
        box(page, "#history .track")["width"] / 2, abs=1
    )
    page.locator(".course rect").nth(75).click()
    assert tip(page).splitlines() == [
        "step 75",
        "step time: 10.0 ms",
        "data wait: 2.00 ms",
        "GPU memory between steps: 1.00 GB",
        "host memory: 2.00 GB",
        "loss: 1.50",
    ]
    loss, zero = box(page, ".course path.forward"), box(page, ".course .plot:has(.forward)")["bottom"]
    assert (zero - loss["bottom"]) / (zero - loss["top"]) == pytest.approx(1.5 / 4, abs=0.02)
    assert page.evaluate("document.documentElement.scrollWidth") <= screen["viewport"]["width"]


@pytest.mark.parametrize("loss", [0, -3, 1e-9, 1e300, math.nan])
@pytest.mark.parametrize("count", [1, 30])
def test_any_loss_can_be_drawn(count, loss):
    page = profile_of(*steps(count, loss=lambda step: loss)).to_html()
    assert ('<path class="forward"' in page) == (loss != 0 and not math.isnan(loss))


def test_a_run_whose_loss_is_not_finite_is_no_winner(show):
    runs = {
        "full": steps(30, ms=lambda step: 20, loss=lambda step: 1.52),
        "half": steps(30, loss=lambda step: 2 if step < 5 else math.nan),
        "lora": steps(30, loss=lambda step: 5.17),
    }
    comparison = compare({name: profile_of(*records) for name, records in runs.items()})
    result = comparison.to_dict()
    assert result["runs"][1]["loss"] == {"first": 2, "last": None, "finite": False}
    assert result["warnings"][0]["id"] == "loss-not-finite"
    assert "Loss, last tenth 1.52 not finite 5.17" in words(comparison)
    assert "Update time" not in words(comparison)
    page = show(comparison.to_html())
    assert [page.locator(f"#methods td:nth-of-type({run}) .better").count() > 0 for run in (2, 3)] == [False, True]
    assert "half loss not finite 10.0 ms" in words(page.inner_text("[data-chart='Step time']"))
    table = render_comparison(
        RunComparison({name: summary_of(*records) for name, records in runs.items()}), "csv", View()
    )
    assert [row["loss_finite"] for row in csv.DictReader(io.StringIO(table))] == ["True", "False", "True"]


@pytest.mark.parametrize("share", [0, None], ids=["with a mask", "with none"])
def test_removing_padding_is_no_slowdown(show, fine_tuning, share):
    packed = profile_of(
        *steps(30), tokens_per_s=2400, padding_share=share, unpadded_tokens_per_s=None if share is None else 2400
    )
    comparison = compare({"padded": fine_tuning, "packed": packed})
    text = words(comparison)
    assert "The runs differ in padding: 90% (padded)" in text
    assert ("without padding 800 2.40 k 3.00x" in text) == (share == 0)
    assert "Update time 40.0 ms" in text and "Peak memory 5.00 GB" in text
    page = show(comparison.to_html())
    assert page.locator("#methods tr:has-text('Tokens/s') .ratio").get_attribute("class").split() == ["ratio"]
