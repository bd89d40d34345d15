"""Working the pages by mouse, keyboard and touch, on a desktop and on a phone."""

from unittest.mock import Mock

import pytest

from lightning_gpuprof import compare, load
from lightning_gpuprof.analysis.totals import rollup
from lightning_gpuprof.result import summary_of
from lightning_gpuprof.schema.summary import Cost, NamedCost
from tests.support.pages import DESKTOP, PHONE, TREE, box, cells, click, names, tip
from tests.support.profiles import saved

screens = pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
MANY = {f"net.block{index}{part}": "Conv" for index in range(40) for part in ("", ".conv")}


def focused(page, expression):
    return page.evaluate(f"document.activeElement.{expression}")


@screens
def test_bars_of_a_comparison_have_one_scale_whatever_their_columns_width(show, screen):
    page = show(compare({"a": saved("a"), "a name that widens its column": saved("b", scale=2)}).to_html(), **screen)
    widths = page.locator("#tree td i").evaluate_all("bars => bars.map(bar => bar.getBoundingClientRect().width)")
    assert [width / widths[0] for width in widths] == pytest.approx([1, 2, 2, 4], rel=0.01)


def test_a_comparison_lists_and_sorts_by_differences_and_keeps_the_sort(show):
    # Forward GFLOP: a, b and c have 1, 2 and 3, and then 8, 4 and 12.
    page = show(compare({"old": saved("old", "abc"), "new": saved("new", "bac", scale=4)}).to_html())
    largest = page.locator("details[open]", has_text="Largest differences").locator("tbody tr")
    # Backward differs twice as much as forward, so it ranks the layers and comes first.
    assert dict(row.split()[:2] for row in largest.all_inner_texts()) == {"a": "+14.0", "b": "+4.00", "c": "+18.0"}
    click(page, "new")
    click(page, "Saved bytes")  # they differ by +1, -1 and 0 kB, and c has the most
    assert names(page) == ["a", "b", "c"]
    assert page.inner_text("[aria-sort=descending] button") == "new"
    click(page, "Forward FLOPs")
    assert names(page) == ["c", "a", "b"]


def test_the_flat_view_says_which_rows_leave_their_children_out(show):
    page = show(load(saved("run", TREE)).to_html())
    click(page, "Flat")
    labels = dict(zip(names(page), page.locator("#tree tbody th > span").all_inner_texts(), strict=True))
    assert (labels["body.0"], labels["body.0.conv"]) == ("body.0 (own)", "body.0.conv")


def test_a_large_tree_is_one_tab_stop_and_shows_the_focus_and_the_first_result(show):
    page = show(load(saved("run", MANY)).to_html(), **PHONE)
    click(page, "Expand all")
    assert page.locator("#tree :is(button, [tabindex]):not([tabindex='-1'])").count() == 2  # headings and rows
    page.focus("#tree tbody [tabindex='0']")
    page.keyboard.press("End")
    assert focused(page, "parentNode.title") == "net.block39"
    for _ in range(22):  # past the top of what was in view
        page.keyboard.press("ArrowUp")
    assert box(page, ":focus")["top"] >= box(page, "#tree thead")["bottom"]
    for act in (lambda: click(page, "FLOPs"), lambda: page.fill("#search", "conv")):
        page.locator("#layers .scroll").evaluate("region => region.scrollTop = 300")
        act()
        assert page.locator("#layers .scroll").evaluate("region => region.scrollTop") == 0


@screens
def test_a_long_kernel_name_leaves_its_time_in_view_and_unfolds(show, screen):
    profile, name = load(saved("run")), f"gemm<{'Tile<128, 64>, ' * 60}Last>"
    summary_of(profile).kernels = [NamedCost(name, "communication", Cost(time_s=0.002, kernels=2))]
    page = show(profile.to_html(), **screen)
    page.click("summary:has-text('Costliest kernels')")
    assert box(page, "details[open] td:has-text('1.00 ms')")["right"] <= box(page, "details[open] .scroll")["right"]
    folded = page.locator("details[open] .long")
    is_whole = "name => name.scrollHeight <= name.clientHeight"
    assert not folded.evaluate(is_whole)
    folded.tap() if screen is PHONE else folded.click()
    assert folded.evaluate(is_whole)
    assert folded.inner_text() == name


def test_on_a_phone_names_stay_beside_their_figures_and_more_columns_are_announced(show):
    html = compare([saved(f"method{index}", TREE, scale=index) for index in range(1, 5)]).to_html()
    assert not show(html, **DESKTOP).is_visible("#glance .more")
    page = show(html, **PHONE)
    for section in ("#glance", "#layers"):
        region, left = page.locator(f"{section} .scroll"), box(page, f"{section} tbody th")["left"]
        page.tap(f"{section} .more")
        assert region.evaluate("region => region.scrollLeft") > 0
        region.evaluate("region => region.scrollLeft = region.scrollWidth")
        page.wait_for_selector(f"{section} .more", state="hidden")
        name, last = box(page, f"{section} tbody th"), box(page, f"{section} tbody td:last-child")
        assert name["left"] == left
        assert name["right"] <= last["left"] and last["right"] <= 390


@screens
def test_marks_answer_to_the_keyboard(show, screen):
    page = show(load(saved("run")).to_html(), **screen)
    page.focus("#passes .switch button:last-child")
    said = []
    for key in ("Tab", "ArrowRight", "ArrowDown", "Home", "Escape", "Tab"):
        page.keyboard.press(key)
        said.append(tip(page))
    forward, backward = "forward: 11.0 ms", "backward: 11.0 ms"
    assert said[:5] == [f"a\n{forward}", f"a\n{backward}", f"b\n{backward}", f"a\n{forward}", None]
    assert "FLOP/B" in said[5] and focused(page, "tagName") == "circle"
    assert focused(page, "getAttribute('aria-label')") == said[5]


def test_a_tap_near_a_mark_shows_its_figures_on_the_screen(show):
    page = show(load(saved("run", ["a"])).to_html(), **PHONE)
    page.locator("#roofline .plot").scroll_into_view_if_needed()
    point = box(page, "circle.backward")
    page.touchscreen.tap(point["right"] + 8, point["top"])
    assert tip(page).startswith("a\nbackward: 182 GFLOP/s")  # 2 GFLOP in 11 ms
    assert 0 <= box(page, "#tip")["left"] < box(page, "#tip")["right"] <= 390
    page.tap("#memory i.optimizer[data-tip]")
    assert tip(page) == "a\noptimizer state: 80 B"
    page.tap("#memory h2")
    assert tip(page) is None


def test_a_page_of_several_ranks_has_the_job_and_owns_up_to_recompute(show):
    passes = ("forward", "backward", "recompute")
    for rank, time_ms in enumerate((10, 20)):
        saved("run", times_ms=[time_ms], passes=passes, rank=rank, world_size=2)
    page = show(load("run").to_html())
    assert "200 GFLOP/s over 2 ranks; the slowest is rank 1" in page.inner_text("header")  # 24 GFLOP in 120 ms
    assert "recompute added to backward" in page.inner_text("#passes")


def test_a_parameters_name_finds_its_layer(show):
    page = show(compare([saved("a", TREE), saved("b", TREE, scale=2)]).to_html())
    for parameter in ("body.0.conv.weight", "base_model.body.0.conv.lora_A.default.weight"):
        page.fill("#search", parameter)
        assert names(page) == ["body", "body.0", "body.0.conv"]
    assert cells(page, "body.0.conv")[0] == "9.00 G"
    page.fill("#search", "other.weight")
    assert names(page) == []


def test_a_print_says_which_measure_it_shows_and_has_every_column(show):
    runs = [saved(f"method{index}", TREE, scale=index) for index in range(1, 8)]
    page = show(compare(runs).to_html(), viewport={"width": 720, "height": 1000})  # A4 within its margins
    click(page, "Saved bytes")
    page.emulate_media(media="print")
    assert page.locator("#tabs button:visible").all_inner_texts() == ["Saved bytes"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 720


def test_a_thousand_nested_modules_are_each_added_once(show, monkeypatch):
    profile = load(saved("run", [".".join(["m"] * depth) for depth in range(1, 1001)], times_ms=[1]))
    add_rows = Mock(wraps=rollup.add_rows)
    monkeypatch.setattr(rollup, "add_rows", add_rows)
    page = show(profile.to_html())
    assert sum(len(call.args[-1]) for call in add_rows.call_args_list) <= 4 * 1000  # for the tree, the types and charts
    click(page, "Collapse all")
    assert cells(page, "m")[1:3] == ["1.00 s", "500 T"]  # 1 + ... + 1000 GFLOP, rounded to even
