"""A comparison leads with what decides, and says the same in every format."""

import csv
import io
import json
import re
from pathlib import Path

import pytest

from lightning_gpuprof import Profile, compare, load
from lightning_gpuprof.analysis.comparison.ratios import RunComparison
from lightning_gpuprof.analysis.flops.known_gpus import gpu_named
from lightning_gpuprof.formats.saved_profile import Writer
from lightning_gpuprof.reports import render_comparison
from lightning_gpuprof.reports.comparison.figures import figure_tables
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.result import summary_of
from lightning_gpuprof.schema import prediction
from lightning_gpuprof.schema.memory import Moment, Peak
from lightning_gpuprof.schema.records import Cycle, Header, Layer, Model, Step, Work
from lightning_gpuprof.schema.summary import Fused, NamedCost
from tests.support.pages import DESKTOP, PHONE, TREE, box, cells, click
from tests.support.profiles import GIGA, MS, command, saved

RTX_4090, L40S = "NVIDIA GeForce RTX 4090", "NVIDIA L40S"
screens = pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])


def words(report):
    return " ".join(str(report).split())


def method(name, *, batch, step_ms, peak_gb, tokens=1000, timer="predicted", device=RTX_4090):
    """A run on a card of 24 GB. Its one layer takes the whole step, and 1 GFLOP for each token."""
    step = Step(0, updates=1, samples=batch, tokens=batch * tokens, input_shapes=[[batch, tokens]])
    step.layers = {"forward": {"net": Work(batch * tokens * GIGA, step_ms * MS)}}
    step.peak_bytes, step.reserved_bytes = {"forward": peak_gb * GIGA}, (peak_gb + 1) * GIGA
    moment = Moment("forward", "net", {"parameters": 2 * GIGA, "other": (peak_gb - 2) * GIGA})
    step.peak = Peak(moment, capacity_bytes=24 * GIGA)
    writer = Writer(Path(name), Header(1, name=name, timer=timer, device=device, gpu=True))
    writer.write(Model({"net": Layer("Linear")}), step, Cycle(100, 1, step_ms * MS))
    return name


@pytest.fixture
def methods():
    return [
        method("full", batch=1, step_ms=800, peak_gb=72),
        method("lora", batch=1, step_ms=400, peak_gb=18),
        method("qlora", batch=8, step_ms=1600, peak_gb=12),
    ]


def test_every_format_leads_with_fit_batch_peak_and_rate(methods, capsys, show):
    expected = [
        "Fits no yes yes",
        "Batch 1 1 8",
        "Tokens per step 1.00 k 1.00 k 8.00 k",
        "Peak memory 72.0 GB 4.00x 18.0 GB 12.0 GB 0.67x",
        "share of usable 300% 75% 50%",
        "Reserved memory 73.0 GB 3.84x 19.0 GB 13.0 GB 0.68x",
        "Usable GPU memory 24.0 GB 24.0 GB 24.0 GB",
        "Tokens/s 1.25 k 0.50x 2.50 k 5.00 k 2.00x",
        "Samples/s 1.25 0.50x 2.50 5 2.00x",
        "Step time 800 ms 2.00x 400 ms 1.60 s",  # four times as long for eight times the batch is no slowdown
    ]
    table, markdown, sheet, html = (
        command(capsys, "compare", *methods, "--format", form)[1] for form in ("table", "markdown", "csv", "html")
    )
    rows = {
        "terminal": table.partition("-\n")[2].splitlines(),
        "markdown": re.sub(r"[|()]", " ", markdown.partition("--: |\n")[2]).splitlines(),
        "page": show(html).locator("#glance tbody tr").all_inner_texts(),
    }
    for form, lines in rows.items():
        assert [words(line) for line in lines[: len(expected)]] == expected, form
    assert "(does not fit)" in table and "full (does not fit)" in markdown
    full, _, qlora = csv.DictReader(io.StringIO(sheet))
    assert list(full)[:3] == ["name", "fits", "batch_size"]
    assert (full["fits"], full["capacity_share"], full["baseline"]) == ("False", "3.0", "lora")
    assert "step_time_s" in qlora["unequal_batch"].split()


@screens
def test_the_page_draws_the_peak_against_the_card_and_the_rate(methods, show, screen):
    page = show(compare(methods).to_html(), **screen)
    charts = page.locator("[data-chart]").evaluate_all("charts => charts.map(chart => chart.dataset.chart)")
    assert charts == ["Peak memory", "Tokens/s"]
    peaks = "full batch 1 does not fit 72.0 GB lora batch 1 18.0 GB qlora batch 8 0.67x 12.0 GB"
    assert words(page.inner_text("[data-chart='Peak memory']")) == peaks
    track, line = box(page, ".track"), box(page, ".limit")
    assert (line["right"] - track["left"]) / track["width"] == pytest.approx(24 / 72, abs=0.005)
    assert box(page, "[data-chart='Tokens/s']")["bottom"] < screen["viewport"]["height"]
    assert page.locator("#methods td:nth-of-type(1) :is(.better, .worse)").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= screen["viewport"]["width"]


def test_the_baseline_is_the_first_run_that_fits_unless_one_is_named(methods, capsys):
    result = compare(methods).to_dict()
    assert (result["baseline"], [run["name"] for run in result["runs"]]) == ("lora", methods)
    assert [run["ratio"]["peak_bytes"] for run in result["runs"]] == [72 / 18, 1, 12 / 18]
    assert [run["difference"]["forward_time_s"] for run in result["layers"][0]["runs"]] == pytest.approx([0.4, 0, 1.2])
    assert compare(methods, baseline="full").to_dict()["runs"][1]["ratio"]["peak_bytes"] == 18 / 72
    assert compare([methods[0], methods[0]]).to_dict()["baseline"] == "full"
    code, _, said = command(capsys, "compare", *methods, "--baseline", "dora")
    assert code == 2 and "full, lora, qlora" in said


def test_a_gate_keeps_its_first_run_though_that_does_not_fit(methods, capsys):
    code, output, said = command(capsys, "compare", *methods, "--fail-above", "peak_bytes=1", "--format", "json")
    assert (code, json.loads(output)["baseline"]) == (0, "full")
    assert "peak_bytes of lora is 0.25 times that of full" in said
    code, _, said = command(capsys, "compare", *methods[1:], "--fail-above", "step_time_s=2")
    assert code == 1 and "4 times that of lora (limit 2), with another batch" in words(said)


@pytest.mark.parametrize(
    ("figures", "step", "update"),
    [
        ({}, False, False),
        ({"tokens_per_step": 4200}, False, False),
        ({"tokens_per_step": 8000}, True, True),
        ({"tokens_per_step": 8000, "padding_share": 0.5}, False, False),
        ({"batch_size": 1, "tokens_per_step": 1000, "steps_per_update": 4}, True, False),
        ({"batch_size": None, "tokens_per_step": None}, False, False),
    ],
)
def test_times_compare_where_the_samples_and_the_real_tokens_do(figures, step, update):
    runs = [load(method(name, batch=4, step_ms=100, peak_gb=8, timer="kernels")) for name in "ab"]
    for key, value in figures.items():
        setattr(summary_of(runs[1]), key, value)
    comparison = compare(runs)
    unequal = comparison.to_dict()["runs"][1]["unequal_batch"]
    assert ("step_time_s" in unequal, "update_time_s" in unequal) == (step, update)
    assert ('data-chart="Step time"' in comparison.to_html()) is not step


def test_unequal_batches_get_no_chart_of_steps_though_the_baseline_tells_no_batch(methods):
    unknown = load(saved("trace"))
    summary_of(unknown).batch_size = None
    html = compare([unknown, *methods]).to_html()
    assert re.findall(r'data-chart="(.*?)"', html) == ["Peak memory", "Samples/s"]


def test_fewer_samples_of_more_tokens_are_not_worse():
    short = method("short", batch=8, tokens=500, step_ms=1000, peak_gb=8)
    long = method("long", batch=2, tokens=4000, step_ms=1000, peak_gb=8)
    deciding, _ = figure_tables(RunComparison({name: summary_of(load(name)) for name in (short, long)}))
    of_long = {figure.key: row[1] for figure, row in deciding.rows.items()}
    assert (of_long["tokens_per_s"], of_long["samples_per_s"]) == (("8.00 k", "2.00x", "better"), ("2", "0.25x", ""))


def test_the_peak_of_a_larger_batch_is_not_worse():
    small, large = method("small", batch=1, step_ms=100, peak_gb=8), method("large", batch=4, step_ms=400, peak_gb=16)
    deciding, _ = figure_tables(RunComparison({name: summary_of(load(name)) for name in (small, large)}))
    assert {figure.key: row[1] for figure, row in deciding.rows.items()}["highest_bytes"] == ("16.0 GB", "2.00x", "")


def test_the_column_that_ranks_the_differences_comes_first():
    fast, slow = method("fast", batch=1, step_ms=100, peak_gb=8), method("slow", batch=1, step_ms=200, peak_gb=8)
    slower = load(slow)
    summary_of(slower).layers[0].forward.flops += GIGA  # a thousandth more, which is too little to rank by
    assert "| layer | fwd time | fwd FLOPs |" in render_comparison(
        RunComparison({"fast": summary_of(load(fast)), "slow": summary_of(slower)}), "markdown", View()
    )


def test_without_a_peak_the_page_draws_no_sum_of_sizes(show):
    page = show(compare([saved("a"), saved("b")]).to_html())
    assert words(page.inner_text("[data-chart]")) == "a 3.00 kB b 1.00x 3.00 kB"
    assert page.get_attribute("[data-chart]", "data-chart") == "Saved for backward"


@pytest.mark.parametrize(("scale", "warnings"), [(1, []), (2, ["unknown-batch"])])
def test_other_work_at_an_unknown_batch_is_warned_about(scale, warnings):
    runs = load(saved("a")), load(saved("b", scale=scale))
    summary_of(runs[1]).batch_size = None
    assert [warning["id"] for warning in compare(runs).to_dict()["warnings"]] == warnings


@pytest.mark.parametrize(("device", "error"), [(RTX_4090, "8% to 18%"), (L40S, "6.3%"), ("NVIDIA H200", "8% to 18%")])
def test_a_prediction_states_the_error_of_its_own_gpu(device, error):
    run = load(method("a", batch=1, step_ms=100, peak_gb=8, device=device))
    for result in (run, compare([run, run])):
        for report in (words(result), result.to_html()):
            assert f"on the {device}: step time {error}" in report and "8.9%" not in report
    assert f"100 ms (predicted, mean error {error})" in words(run)


def test_errors_are_kept_under_the_names_of_the_gpu_table():
    names = [*prediction.STEP_TIME_ERRORS, *prediction.KERNEL_TIME_ERRORS]
    names += [*prediction.IN_ONE_NODE_ERRORS, *prediction.ACROSS_NODES_ERRORS]
    assert [gpu_named(name).name for name in names] == names


@pytest.mark.parametrize(
    ("change", "is_listed"), [({}, True), ({"batch": 2}, False), ({"tokens": 2000}, False), ({"device": L40S}, False)]
)
def test_a_run_is_slower_than_predicted_only_at_the_same_step_on_the_same_gpu(change, is_listed):
    settings = {"batch": 1, "peak_gb": 8}
    runs = method("guess", step_ms=100, **settings), method("real", step_ms=200, timer="kernels", **settings | change)
    assert ("slower than guess predicts" in words(compare(runs))) is is_listed


def test_predicted_kernels_are_not_set_against_real_ones():
    runs = {"real": load(saved("real")), "guess": load(saved("guess", timer="predicted"))}
    summary = summary_of(runs["guess"])
    summary.kernels = [NamedCost("predicted matmul", "forward", summary.kernels[0].cost)]
    assert "kernels whose time changed most" not in compare(runs).to_html()


@screens
def test_the_largest_differences_are_the_first_rows_of_the_sorted_table(show, screen):
    runs = {name: summary_of(load(saved(name, TREE))) for name in ("base", "frozen", "lean", "slow")}
    # Layer i has 2i GFLOP in backward, i kB saved and 11 ms in forward.
    for index, factor in ((0, 0), (3, 0.5), (5, 0.9)):
        runs["frozen"].layers[index].backward.flops *= factor
        runs["lean"].layers[-index].saved_bytes *= factor
        runs["slow"].layers[index].forward.time_s *= 2 + factor
    comparison, view = RunComparison(runs), View(depth=2, top=0)
    expected = {
        "frozen": ["body.1", "body (own)", "z"],  # -4, -2 and -1.2 GFLOP
        "lean": ["body.1", "body (own)", "body.0"],  # -2, -1 and -0.2 kB
        "slow": ["z", "body.1", "body (own)"],  # 1.9, 1.5 and 1 times 11 ms more
    }
    listed = [f"{layer} {run}" for run, layers in expected.items() for layer in layers]
    terminal = render_comparison(comparison, "table", view).rpartition("-\n")[2]
    rule = "Ranked by the size of the difference in backward FLOPs (frozen); saved bytes (lean); forward time (slow)."
    assert [" ".join(re.split(r"\s{2,}", line)[:2]) for line in terminal.splitlines()[:9]] == listed
    page = show(render_comparison(comparison, "html", view), **screen)
    largest = page.locator("details", has_text="Largest differences")
    assert words(largest.inner_text()).count(words(terminal)) == 1 and rule in words(terminal)
    for run, layers in expected.items():
        largest.get_by_role("button", name=run, exact=True).click()
        assert page.locator("#tree tbody th > span").all_inner_texts()[:3] == layers


def test_a_fused_layer_does_not_look_free_under_a_wrapper(show):
    eager = load(saved("eager", "abc"))
    compiled = summary_of(load(saved("compiled", [f"_orig_mod.{name}" for name in "abc"], times_ms=(1, 1))))
    compiled.fused = [Fused(["_orig_mod.a", "_orig_mod.b"], "forward", 0.002)]
    comparison = compare([eager, Profile(compiled)])
    bounds = [layer["runs"][1]["lower_bounds"] for layer in comparison.to_dict()["layers"]]
    assert bounds == [["forward_time_s"], ["forward_time_s"], []]
    assert "a -10.0 ms? -10.0 ms b -10.0 ms? -10.0 ms c -10.0 ms -10.0 ms" in words(comparison)
    assert "a 22.0 ms 2.00 ms 1.00 ms -20.0 ms to -19.0 ms" in words(comparison)
    page = show(comparison.to_html())
    click(page, "Forward time")
    assert [words(cell) for cell in cells(page, "a")] == ["11.0 ms", "1.00 ms+-10.0 ms?"]
