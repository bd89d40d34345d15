"""What a reader does with a page: following a link, going back, zooming, and scrolling a table on a phone."""

import re
from pathlib import Path

import pytest

from lightning_gpuprof import compare, load
from lightning_gpuprof.formats.saved_profile import Writer
from lightning_gpuprof.reports import render_run
from lightning_gpuprof.reports.html.memory_chart import memory_chart
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.result import summary_of
from lightning_gpuprof.schema.memory import Moment, Peak, Saving
from lightning_gpuprof.schema.records import Header, Step, Work
from lightning_gpuprof.schema.summary import Cost, Finding, Gap, Interval, NamedCost, Stall, Timeline
from tests.support.pages import DESKTOP, PHONE, TREE, box, cells, click, names, tip
from tests.support.profiles import GIGA, H100, MS, estimated, fused_run, saved
from tests.support.small_runs import from_nsys, predicted
from tests.support.whole_runs import profile_of, recorded

screens = pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
NUMBERED = {f"{index}{part}": "Linear" for index in range(12) for part in ("", ".1")}


def settle(page):
    """Until the page has answered a change of its size or its scrolling."""
    page.evaluate("async () => { for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame) }")


def with_finding(layer):
    profile = load(saved("run", NUMBERED))
    summary_of(profile).findings = [Finding("host-sync", "Drop it.", layer=layer)]
    return profile.to_html()


def test_fused_times_are_lower_bounds_up_to_the_row_that_holds_their_kernel(show):
    page = show(load(fused_run()).to_html())
    times = {name: cells(page, name)[1] for name in names(page)}
    assert times == {
        "block": "12.0 ms+",
        "block.up": "9.00 ms",
        "block.act": "0+",
        "block.norm": "0+",
        "head": "4.00 ms+",
        "(root)": "2.00 ms",
    }
    assert page.locator("#passes .name").all_inner_texts()[:2] == ["(root)", "block (own)"]
    assert page.locator("#passes .value").nth(2).inner_text() == "3.00 ms"


def test_shares_of_peak_follow_from_the_peaks_shown(show):
    work = Work(100 * GIGA, MS, dtype_flops={"bfloat16": 90 * GIGA, "float32": 10 * GIGA})
    step = Step(0, layers={"forward": {"net": work}})
    Writer(Path("run"), Header(2, "run", "kernels", device=H100, gpu=True)).write(step)
    run = load("run")
    # 90 GFLOP at 989.4 TFLOP/s take 91.0 us, and 10 GFLOP at 66.9 TFLOP/s take 149.5 us.
    expected = "forward, with 90.0 GFLOP in bfloat16 and 10.0 GFLOP in float32, would take 240 us, 24% of its 1.00 ms"
    assert expected in show(run.to_html()).inner_text("#step")
    assert expected in " ".join(str(run).split())


def test_each_way_down_has_its_cost_and_sizes_come_in_both_units(show):
    moment = Moment("forward", "net", {"other": 2**33})
    savings = [Saving(["fused-optimizer"], GIGA), Saving(["checkpointing"], 3 * GIGA, ["net"])]
    peak = Peak(moment, timeline=[moment], savings=savings, capacity_bytes=9 * 2**30)
    page = show(profile_of(step=recorded(peak_bytes={"forward": 2**33}, peak=peak)).to_html())
    first, second = page.locator("#peak .notes li").all_inner_texts()
    assert "cheapest way down is a fused optimizer" in page.inner_text("#findings")
    assert "a fused optimizer, about 1.00 GB less" in first and "costs nothing" in first
    assert "about 3.00 GB less" in second and "forward twice" in second
    assert all(size in page.inner_text("#peak") for size in ("8.59 GB allocated", "8.00 GiB allocated", "9.00 GiB"))


def test_a_peak_in_the_loss_is_called_so():
    assert re.search(r"allocated in the (for|back)ward of the loss;", str(predicted()))


@pytest.mark.parametrize(
    ("run", "reason"), [(from_nsys, "the trace has no dtypes"), (lambda: load(estimated("run")), "no pass was timed")]
)
def test_a_missing_roofline_has_its_true_reason(run, reason):
    assert f"There is no roofline: {reason}" in run().to_html()


def test_a_page_has_the_rows_that_a_terminal_leaves_out(show):
    profile = load(saved("run"))
    summary_of(profile).kernels = [NamedCost(f"kernel{index}", "forward", Cost(time_s=1)) for index in range(80)]
    page = show(profile.to_html())
    assert page.locator("details", has_text="Costliest kernels").locator("tbody tr").count() == 80


@screens
def test_a_link_finds_only_its_layer_and_back_and_reload_restore_the_rows(show, screen):
    page = show(with_finding("1"), **screen)
    click(page, "Flat")
    click(page, "FLOPs")
    page.fill("#search", "11")
    assert names(page) == ["11.1", "11"]
    page.focus("#findings button")
    before = page.evaluate("scrollY")
    page.keyboard.press("Enter")
    linked = ["1", "1.1", "1"]  # the last is its own cost
    assert (names(page), page.evaluate("document.activeElement.parentNode.title")) == (linked, "1")
    page.reload()
    assert names(page) == linked
    page.go_back()
    page.wait_for_function("top => scrollY === top && document.querySelector('#search').value === '11'", arg=before)
    assert names(page) == ["11.1", "11"]
    page.goto("about:blank")
    page.go_back()
    assert (page.input_value("#search"), names(page)) == ("11", ["11.1", "11"])


def test_in_a_comparison_a_link_follows_the_alignment_of_a_wrapped_model(show):
    plain = {"": "Llama", "model": "Body", "model.0": "Block", "model.1": "Block", "head": "Linear"}
    wrapped = {"": "Peft", "base": "Lora"} | {f"base.model.{name}".rstrip("."): kind for name, kind in plain.items()}
    lora = load(saved("lora", wrapped))
    summary_of(lora).findings = [
        Finding("memory-tight", "Full.", layer=name) for name in ("base.model", "base.model.head")
    ]
    page = show(compare([saved("full", plain), lora]).to_html())
    links = page.locator("details:has-text('Findings: lora') button")
    for place, row in enumerate(("(root)", "head")):
        links.nth(place).dispatch_event("click")
        assert names(page) == [row]


def test_a_name_in_a_chart_is_a_link_and_one_with_no_row_is_not(show):
    page = show(with_finding("(profiling)"))
    assert "(profiling)" in page.inner_text("#findings") and page.locator("#findings button").count() == 0
    page.click("#memory .name:has-text('11')")
    assert names(page) == ["11", "11.1", "11"]


def test_the_theme_outlasts_a_reload(show):
    page = show(load(saved("run")).to_html(), color_scheme="light")
    page.click("#theme")
    page.reload()
    assert page.evaluate("getComputedStyle(document.documentElement).colorScheme") == "dark"


def test_the_title_names_the_model_inside_its_wrappers(show):
    layers = {
        "": "Task",
        "net": "Peft",
        "net.model": "Llama",
        "net.model.layers": "ModuleList",
        "net.model.head": "Linear",
    }
    profile = load(saved("lora", layers | {"net.model.layers.0": "Block"}))
    for wrapper in summary_of(profile).layers[:2]:
        wrapper.param_bytes, wrapper.forward = 0, Cost()
    assert show(profile.to_html()).title().startswith("lora · Llama")
    assert str(profile).startswith("lora: Llama, fit")


def test_on_a_phone_no_number_shows_in_part_and_the_headings_stay(show):
    page = show(load(saved("run", NUMBERED)).to_html(), **PHONE)
    is_whole = """region => {
        const row = region.querySelector("tbody tr"), cover = region.nextElementSibling;
        const start = row.cells[0].getBoundingClientRect().right;
        const end = (cover.offsetWidth ? cover.getBoundingClientRect().left : region.getBoundingClientRect().right);
        const boxes = [...row.cells].slice(1).map(cell => cell.getBoundingClientRect());
        const seen = boxes.filter(box => box.right > start + 1 && box.left < end - 1);
        return seen.length > 0 && seen.every(box => box.left >= start - 1 && box.right <= end + 1);
    }"""
    for section in ("#step", "#layers"):
        region = page.locator(f"{section} .scroll")
        for left in (0, 25, 90, 170, 9999):
            region.evaluate("(region, left) => region.scrollLeft = left", left)
            settle(page)
            assert region.evaluate(is_whole), (section, left)
        assert region.evaluate("region => getComputedStyle(region).maskImage") == "none"
        region.evaluate("region => scrollBy(0, region.getBoundingClientRect().top + 40)")
        settle(page)
        assert box(page, f"{section} thead")["top"] == pytest.approx(0, abs=1)
    scrolled = region.evaluate("region => region.scrollLeft")
    page.focus("#tree tbody [tabindex='0']")
    for key in ("ArrowDown", "End", "ArrowUp", "Home"):
        page.keyboard.press(key)
        settle(page)
        assert region.evaluate("region => region.scrollLeft") == scrolled > 0
    assert box(page, "#tree thead td")["left"] == box(page, "#tree tbody th")["left"]


@screens
def test_zooming_keeps_the_longest_gap_its_tip_and_the_time_labels(show, screen):
    profile = load(saved("run", TREE))
    gaps = [Gap("sync", 0.01, 0.0001, None, None), Gap("data", 0.09, 0.0004, None, None)]
    gaps.append(Gap("other", 0.05, 0.01, "(profiling)", None))
    summary_of(profile).timeline = Timeline(1, 0.1, [Interval("forward", 0, 0.1)], [], gaps)
    page = show(profile.to_html(), **screen)
    page.click("#longest")
    for zoom in (4, 16, 1):
        page.click(f"#zoom [value='{zoom}']")
        settle(page)
        view, gap = box(page, "#lanes"), box(page, ".lane .data")
        assert view["left"] <= gap["left"] and gap["right"] <= view["right"]
        assert tip(page) == "GPU idle waiting for data\n400 us, from 90.0 ms"
        ticks = page.locator(".ticks:visible span").evaluate_all(
            "ticks => ticks.map(tick => [tick.textContent, tick.getBoundingClientRect().toJSON()])"
        )
        in_view = [
            (text, at) for text, at in ticks[1:-1] if view["left"] <= at["left"] and at["right"] <= view["right"]
        ]
        assert len(in_view) >= 3
        lane = box(page, ".lane")
        for text, at in in_view:
            share = (at["left"] + at["width"] / 2 - lane["left"]) / lane["width"]
            assert float(text.removesuffix(" ms")) == pytest.approx(100 * share, abs=0.1)


def test_the_slowest_point_of_the_roofline_lies_on_top_and_comes_first(show):
    profile = load(saved("run", passes=("forward",)))
    slow, quick = (row.forward for row in summary_of(profile).layers)
    quick.executed_flops, quick.moved_bytes = slow.executed_flops // 10, slow.moved_bytes // 10
    quick.counted_time_s = slow.counted_time_s / 10  # so both are at one place
    page = show(profile.to_html())
    page.locator("#roofline .plot").scroll_into_view_if_needed()
    settle(page)  # scrolling hides a tip
    point = box(page, "#roofline circle")
    page.mouse.move(point["left"] + point["width"] / 2, point["top"] + point["height"] / 2)
    assert tip(page).startswith("a\n")
    assert page.get_attribute("#roofline [tabindex='0']", "data-tip").startswith("a\n")


def test_of_many_layers_the_first_thousand_are_drawn_and_the_rest_with_scrolling(show):
    page = show(load(saved("run", [f"layer{index}" for index in range(1200)], times_ms=[1])).to_html())
    page.locator("#tree thead button").nth(3).dispatch_event("click")  # forward FLOPs
    assert (names(page)[0], len(names(page))) == ("layer1199", 1000)
    page.locator("#layers .scroll").evaluate("region => region.scrollTop = region.scrollHeight")
    settle(page)
    assert names(page)[999:] == [f"layer{index}" for index in range(200, -1, -1)]


def test_the_work_around_a_gap_is_named_whole_on_a_narrow_screen(show, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    layer = "base_model.model.model.layers.8.self_attn"
    sides = (f"backward of {layer}.o_proj", f"backward of {layer}.v_proj.base_layer")
    profile = load(saved("run", NUMBERED))
    summary_of(profile).stalls = [
        Stall(cause="other", layer=None, source="train.py:18", idle_s=0.002, count=1, between=sides)
    ]
    between = f"between {sides[0]} and {sides[1]}"
    assert between in " ".join(str(profile).split())
    assert f"| {between} |" in render_run(summary_of(profile), "markdown", View())
    page = show(profile.to_html(), **PHONE)
    assert page.inner_text(".follow-up") == between
    assert box(page, ".follow-up span")["right"] <= box(page, "#timeline .scroll")["right"]
    idle_time = "#timeline tbody td:not(.text)"
    assert box(page, idle_time)["right"] <= box(page, "#timeline .scroll")["right"]


def test_memory_that_is_reserved_far_above_the_peak_does_not_flatten_its_chart():
    moment = Moment("forward", "net", {"other": GIGA})
    memory = summary_of(load(saved("run", NUMBERED))).memory
    memory.timeline, memory.at_peak, memory.peak_bytes, memory.reserved_bytes = [moment], moment, GIGA, 50 * GIGA
    chart = memory_chart(memory)
    assert chart.peak[1] < 10 and "50.0 GB reserved" in chart.level
