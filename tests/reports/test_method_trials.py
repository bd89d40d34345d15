"""Loss curves in any comparison, and what trials of methods add to one."""

import csv
import io
import json
import math

import pytest

from lightning_gpuprof.analysis.comparison.mismatches import MethodTrials
from lightning_gpuprof.analysis.comparison.ratios import RunComparison
from lightning_gpuprof.reports import FORMATS, render_comparison
from lightning_gpuprof.reports.view import View
from tests.support.pages import DESKTOP, PHONE, box, tip
from tests.support.profiles import AWKWARD
from tests.support.whole_runs import steps, summary_of

TRIALS = MethodTrials(30, {"qlora": "It ran out of memory.", "dora": "It hung for 60 s."})


def run(count, loss):
    return summary_of(*steps(count, loss=loss))


def methods():
    return {
        "full": run(30, lambda step: 4 - step / 10),
        "head": run(12, lambda step: 3),
        "lora": run(30, lambda step: 2 if step < 12 else math.nan),
        "trace": summary_of(),
    }


def report(runs, form, trials=TRIALS, **view):
    return render_comparison(RunComparison(runs, trials=trials), form, View(**view))


def words(text):
    return " ".join(text.split())


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("view", [{}, {"depth": 1}], ids=["runs", "layers"])
@pytest.mark.parametrize("count", [1, 4])
def test_every_format_has_the_caveat_and_the_failures(form, view, count):
    text = words(report(dict(list(methods().items())[:count]), form, **view))
    for part in ("short run of 30 steps", "names no winner", *TRIALS.failures, *TRIALS.failures.values()):
        assert part in text
    if count == 1:
        assert not any(part in text for part in ("1 runs", "0 runs", "ratios to", "All runs"))


@pytest.mark.parametrize("form", FORMATS)
def test_other_comparisons_have_no_caveat_and_no_table_of_losses(form):
    text = words(report(methods(), form, trials=None))
    assert "names no winner" not in text and "mean loss of each stretch" not in text


def test_json_has_the_failures_and_each_run_s_curve():
    result = json.loads(report(methods(), "json"))
    assert result["failed"][0] == {"name": "qlora", "reason": "It ran out of memory."}
    assert result["warnings"][0]["id"] == "short-run"
    full, head, lora, trace = (run["loss_curve"] for run in result["runs"])
    assert full == [{"step": step, "loss": 4 - step / 10} for step in range(30)]
    assert (len(head), trace) == (12, [])
    assert [point["loss"] for point in lora] == [2] * 12 + [None] * 18


def test_a_failed_method_is_a_row_of_csv_with_no_figures():
    *_, last_run, failed, _ = csv.DictReader(io.StringIO(report(methods(), "csv")))
    assert [key for key, value in failed.items() if value] == ["name", "failure", "warning"]
    assert (failed["name"], failed["failure"]) == ("qlora", "It ran out of memory.")
    assert (last_run["name"], last_run["failure"]) == ("trace", "")


def test_the_table_has_the_mean_loss_of_each_sixth():
    text = words(report(methods(), "table"))
    assert text.index("- qlora: It ran out of memory.") < text.index("At a glance")
    assert "steps 0-4 5-9 10-14 15-19 20-24 25-29" in text
    assert "full 3.80 3.30 2.80 2.30 1.80 1.30 head 3.00 3.00 3.00 - - -" in text
    assert "lora 2.00 2.00 not finite not finite not finite not finite trace - - - - - -" in text


def test_a_mean_weighs_each_point_by_its_steps():
    """1,000 steps are 500 points of two steps each, and the second sixth has one step of the point at step 332."""
    text = words(report({"full": run(1000, lambda step: 1670 if step in (332, 333) else 0)}, "table"))
    assert "steps 0-165 166-332 333-499" in text and "full 0.00 10.0 10.0 0.00" in text


@pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_page_draws_each_loss_to_scale(show, screen):
    page = show(report(methods(), "html", trials=None), **screen)
    assert page.locator("#losses .legend li").all_inner_texts() == ["full", "head", "lora"]
    full, head, lora = (box(page, f"#losses .plot .line-{place}") for place in range(3))
    assert head["width"] / full["width"] == lora["width"] / full["width"] == pytest.approx(12 / 30, abs=0.02)
    assert (lora["top"] - head["top"]) / full["height"] == pytest.approx((3 - 2) / (4 - 1.1), abs=0.02)
    page.locator("#losses rect").nth(20).click()
    assert tip(page).splitlines() == ["step 20", "full: 2.00", "lora: not finite"]
    assert "No loss was seen in: trace." in page.inner_text("#losses")
    assert page.evaluate("document.documentElement.scrollWidth") <= screen["viewport"]["width"]


def test_ten_runs_are_told_apart_in_both_themes_and_names_stay_text(show):
    names = [*AWKWARD, "a", "b", "c"]
    trials = MethodTrials(3, {AWKWARD[1]: AWKWARD[0]})
    page = show(report({name: run(3, lambda step: 1) for name in names}, "html", trials))
    assert page.locator("#losses .legend li").all_text_contents() == names
    for theme in ("light", "dark"):
        page.emulate_media(color_scheme=theme)
        colours = page.locator("#losses .plot path").evaluate_all("all => all.map(it => getComputedStyle(it).stroke)")
        assert len(set(colours)) == len(names) == 10
    assert page.evaluate("window.ran") is None


def test_a_run_that_explodes_flattens_no_other(show):
    page = show(
        report({"calm": run(30, lambda step: 4 - step / 10), "wild": run(30, lambda step: 4 * 9**step)}, "html")
    )
    assert box(page, "#losses .plot .line-0")["height"] > 0.8 * box(page, "#losses .plot")["height"]
    assert "cut off" in page.inner_text("#losses")


@pytest.mark.parametrize("loss", [0, -3, 1e-9, 1e300, math.nan])
@pytest.mark.parametrize("count", [1, 30])
def test_any_loss_can_be_drawn(count, loss):
    page = report({"full": run(count, lambda step: loss)}, "html")
    assert ('<path class="line-0"' in page) == (not math.isnan(loss))
