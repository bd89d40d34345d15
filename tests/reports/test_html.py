"""The pages, in a real browser."""

import math
import re

import pytest

from lightning_gpuprof import GPUProfiler, compare, load
from lightning_gpuprof.result import summary_of
from lightning_gpuprof.schema.summary import Finding
from tests.support.pages import TREE, cells, click, names
from tests.support.profiles import AWKWARD, estimated, saved
from tests.support.reference import shared
from tests.support.training import BATCH, HIDDEN, IN, Task, batches, trainer


def test_a_real_run_has_every_section(show):
    profiler = GPUProfiler(steps="1-2", dirpath="out")
    trainer(profiler, limit_val_batches=0).fit(Task(), batches(6))
    page = show((profiler.result.path / "report.html").read_text(encoding="utf-8"))
    sections = {"Step breakdown", "Forward against backward", "Roofline", "Memory by layer", "Layers"}
    assert sections <= set(page.locator("h2").all_inner_texts())
    page.fill("#search", "linear")
    click(page, "FLOPs")
    assert names(page) == ["net", "net.0", "net.2"]
    assert cells(page, "net.0")[2] == f"{2 * BATCH * IN * HIDDEN / 1000:.2f} k"
    assert page.locator("#roofline circle").count() == 4
    assert page.locator("#roofline .roof").count() == 0
    assert "peak is unknown" in page.inner_text("#roofline")


def test_findings_come_before_the_charts(show):
    result = load(saved("run"))
    summary_of(result).findings = [Finding("input-bound", "Add <workers>."), Finding("partial", "Cut short.", "note")]
    page = show(result.to_html())
    assert page.locator("h2").first.inner_text() == "Findings"
    assert "Add <workers>." in page.inner_text("#findings")
    assert "Cut short." in page.inner_text("#notes")


def test_the_tree_folds_sorts_and_searches(show):
    page = show(load(saved("run", TREE)).to_html())
    click(page, "Collapse all")
    assert names(page) == ["body", "z"]
    assert cells(page, "body")[1:3] == ["55.0 ms", "15.0 G"]  # five layers of 11 ms, and 1 + ... + 5 GFLOP
    click(page, "body")
    assert names(page) == ["body", "body.0", "body.1", "body", "z"]  # the second is its own cost
    click(page, "FLOPs")
    assert names(page) == ["body", "body.1", "body.0", "body", "z"]
    click(page, "Flat")
    assert names(page) == ["z", "body.1.norm", "body.1", "body.0.conv", "body.0", "body"]
    page.locator("[aria-sort] button").click()
    assert names(page)[-1] == "z"
    click(page, "Tree")
    page.fill("#search", "NORM")
    assert names(page) == ["body", "body.1", "body.1.norm"]
    page.fill("#search", "nothing (")
    assert page.inner_text("#count") == "No layer matches."
    page.fill("#search", "")
    assert len(names(page)) == 5
    click(page, "By type")
    click(page, "Memory")
    assert cells(page, "Block")[0] == "6.00 kB"


def test_the_keyboard_is_enough(show):
    page = show(load(saved("run", TREE)).to_html())

    def tab_to(text):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent") == text:
                return
        pytest.fail(f"Tab never reaches {text}")

    page.keyboard.press("/")
    assert page.evaluate("document.activeElement.id") == "search"
    tab_to("Collapse all")
    page.keyboard.press("Enter")
    tab_to("body")
    for key in ("ArrowRight", "ArrowDown", "ArrowDown", "Space"):
        page.keyboard.press(key)
    assert "body.1.norm" in names(page)
    assert "body.0.conv" not in names(page)
    for _ in range(3):
        page.keyboard.press("ArrowLeft")
    assert names(page) == ["body", "z"]


def test_a_comparison_shows_methods_and_layer_differences(show):
    wrapped = {f"wrapper.{name}": kind for name, kind in TREE.items()}
    page = show(compare({"full": saved("a", TREE), "double": saved("b", wrapped, scale=2)}).to_html())
    assert page.locator("#methods tr", has_text="Forward FLOPs").inner_text().split()[2:] == [
        "21.0",
        "G",
        "42.0",
        "G",
        "2.00x",
    ]
    click(page, "Forward FLOPs")
    click(page, "Collapse all")
    click(page, "double")
    click(page, "Expand all")
    assert names(page)[:2] == ["body", "body.1"]
    page.fill("#search", "conv")
    assert cells(page, "body.0.conv") == ["3.00 G", "6.00 G+3.00 G"]


def test_a_real_gpu_trace(show):
    page = show(load(shared("traces/mi300x_resnet18_ddp_checkpointed_train.json.gz")).to_html())
    folded = len(names(page))
    click(page, "Expand all")
    assert len(names(page)) > folded
    click(page, "Flat")
    page.fill("#search", "conv2d")
    assert len(names(page)) == 20  # the convolutions of ResNet-18
    click(page, "FLOPs")
    assert names(page)[0].endswith("Conv2d_0")  # 7x7 on 112x112 pixels
    assert page.locator("#roofline .roof").count() == 2


@pytest.mark.parametrize("trace", ["mi250_one_linear_train", "a100_resnet50_ddp_noshapes_train"])
def test_a_trace_without_modules_or_peaks_says_so(show, trace):
    page = show(load(shared(f"traces/{trace}.json.gz")).to_html())
    assert "names no modules" in page.inner_text("#notes")
    assert page.locator(".roof").count() == 0
    assert page.locator("details[open]", has_text="Costliest kernels").count() == 1


def test_the_roofline_is_drawn_to_scale(show):
    page = show(load(saved("run", ["a"], times_ms=[10])).to_html())

    def at(selector, attribute):
        return float(page.locator(selector).first.get_attribute(attribute).rstrip("%"))

    # Forward is 100 GFLOP/s at 1,000 FLOP/B, and backward twice both. An H100 has 989.4 TFLOP/s and 3.35 TB/s.
    x, y = at("circle.forward", "cx"), at("circle.forward", "cy")
    assert (at(".roof", "y1") - y) / (at("circle.backward", "cy") - y) == pytest.approx(math.log2(9894), rel=0.01)
    ridge = math.log2(989.4 / 3.35 / 1000)
    assert (at(".roof", "x1") - x) / (at("circle.backward", "cx") - x) == pytest.approx(ridge, rel=0.01)
    page.hover("circle.backward")
    assert "200 GFLOP/s, 2.00 k FLOP/B" in page.inner_text("#tip")


def test_an_estimate_shows_no_times(show):
    for result in (load(estimated("a")), compare(["a", estimated("b", scale=2)])):
        text = show(result.to_html()).inner_text("main")
        assert "6.00 G" in text
        assert not re.search(r"\d [mu]?s\b|FLOP/s", text)


def test_names_stay_text(show):
    layers = {name: name for name in AWKWARD}
    runs = {name: saved(f"run{index}", layers, name=name, device=name) for index, name in enumerate(AWKWARD)}
    for result in (load("run0"), compare(runs)):
        page = show(result.to_html())
        assert names(page) == AWKWARD
        assert AWKWARD[0] in page.inner_text("h1")
        page.locator("[data-tip]").last.hover(force=True)
        assert page.evaluate("window.ran") is None
        assert (page.locator("img, #injected").count(), page.locator("script").count()) == (0, 2)


def test_light_and_dark(show):
    def brightness(page):
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    html = load(saved("run")).to_html()
    for scheme in ("light", "dark"):
        page = show(html, color_scheme=scheme)
        assert (brightness(page) > 128) == (scheme == "light")
        page.click("#theme")
        assert (brightness(page) > 128) == (scheme == "dark")


def test_a_narrow_screen_does_not_scroll_sideways(show):
    runs = [saved(name * 90, [name * 200, "b"], device=name * 70) for name in "xyz"]
    for result in (load(runs[0]), compare(runs)):
        page = show(result.to_html(), viewport={"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_notebook_is_left_as_it_was(show):
    outputs = load(saved("a", AWKWARD))._repr_html_() + compare(["a", saved("b", TREE)])._repr_html_()
    probe = "() => [document.body, ...document.querySelectorAll('h1, td')].map(it => getComputedStyle(it).font)"
    notebook = "<!doctype html><meta charset=utf-8><h1>Mine</h1>{}<table id=tree><tr><td>after</table>"
    page = show(notebook.format(outputs))
    assert page.evaluate(probe) == show(notebook.format("")).evaluate(probe)
    assert page.evaluate("[typeof layerTable, document.styleSheets.length]") == ["undefined", 0]
    assert names(page.frames[1]) == AWKWARD
    page.frames[2].fill("#search", "Head")
    assert "z" in names(page.frames[2])


def test_a_thousand_layers_stay_under_a_megabyte(show):
    layers = [f"model.encoder.layers.{index // 10}.attention.projection_number_{index % 10}" for index in range(1000)]
    passes = ("forward", "backward", "recompute")
    runs = [saved(f"r{it}", layers, scale=1237 + it, times_ms=[1.23457 + it], passes=passes) for it in range(7)]
    for result in (load(runs[0]), compare(runs)):
        html = result.to_html()
        assert len(html.encode()) < 1_000_000
        page = show(html)
        click(page, "Flat")
        assert names(page) == layers
