"""The report of a tuning, from figures that are made up here."""

import csv
import io
import json
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from lightning_gpuprof.reports import render_tuning
from lightning_gpuprof.schema.trial import TriedChange, Tuning, UntriedChange
from tests.support.pages import DESKTOP, PHONE, box
from tests.support.profiles import AWKWARD, GIGA, H100

AUTOCAST = 'with torch.autocast("cuda", dtype=torch.bfloat16):'
FOR_READING = ("table", "markdown", "html")


def change(id, verdict, step_ms=None, *, edit="Edit it.", line=None, **fields):
    """Of a script whose step takes 200 ms."""
    figures = {"speedup": 200 / step_ms, "step_time_s": step_ms / 1000, "peak_bytes": 8 * GIGA} if step_ms else {}
    source = line and f"{Path.cwd() / 'train.py'}:{line}"
    return TriedChange(id=id, verdict=verdict, edit=edit, source=source, **figures | fields)


def tuning_of(*changes, **fields):
    settings = {"speedup": 1, "not_tried": [], "name": "ResNet", "device": H100, "gpu": True, "ranks": 1, "steps": 30}
    figures = {"noise": 0.03 if changes else None, "step_time_s": 0.2, "peak_bytes": 8 * GIGA}
    return Tuning(trials=list(changes), **settings | figures | fields)


def tuned():
    return tuning_of(
        change("workers", "kept", 100, edit="Give this DataLoader `num_workers=4`.", line=12),
        change("bf16", "kept", 125, edit=f"Put the forward pass and the loss under `{AUTOCAST}`.", line=40),
        change("compile", "kept", 160, edit="Call `model.compile()`.", one_off_s=48, pays_back_at_step=1200),
        change("pin-memory", "no-gain", 198, reason="It gained 1.0%, which is within the noise."),
        change("tf32", "changes-training", 150, reason="The loss left that of the script as it is."),
        change("no-checkpointing", "failed", reason="It stopped with OutOfMemoryError: CUDA out of memory."),
        speedup=4,
        tuned_step_time_s=0.05,
        tuned_peak_bytes=5 * GIGA,
        not_tried=[
            UntriedChange("channels-last", "The model has no convolutions."),
            UntriedChange("fused-optimizer", "The optimizer is fused already."),
            UntriedChange("cudnn-benchmark", "The model has no convolutions."),
        ],
        notes=["Checkpoints went to a folder that is now deleted."],
    )


def words(report):
    return " ".join(report.split())


def test_the_answer_comes_first_and_then_the_edits_and_the_trials():
    text = words(render_tuning(tuned(), "table"))
    assert text.startswith(
        "3 changes together give a measured speed-up of 4.00x: a step goes from 200 ms to 50.0 ms, and the peak memory "
        "goes from 8.00 GB to 5.00 GB."
    )
    in_order = (
        "- workers, 2.00x as fast, at train.py:12: Give this DataLoader `num_workers=4`.",
        "- compile, 1.25x as fast: Call `model.compile()`. It costs 48.0 s once, and pays back at step 1,200.",
        "script as it is 1.00x 200 ms 8.00 GB - -",
        "compile kept 1.25x 160 ms 8.00 GB 48.0 s 1,200",
        "no-checkpointing failed - - - - - It stopped with OutOfMemoryError",
        "all kept changes 4.00x 50.0 ms 5.00 GB",
        "Each trial ran 30 steps. The noise is 3.0%",
        "Each change was measured alone",
        "- channels-last, cudnn-benchmark: The model has no convolutions. - fused-optimizer:",
        "Notes - Checkpoints went",
    )
    places = [text.index(part) for part in in_order]
    assert places == sorted(places)


@pytest.mark.parametrize("form", FOR_READING)
@pytest.mark.parametrize(
    ("verdicts", "why"),
    [
        ([], "no change was tried."),
        (["no-gain", "no-gain"], "no change beat the noise of 3.0%."),
        (["failed"], "of 1 change tried, 1 failed."),
        (["changes-training", "failed", "failed"], "of 3 changes tried, 1 altered the training and 2 failed."),
    ],
)
def test_it_says_why_nothing_was_kept(form, verdicts, why):
    text = words(render_tuning(tuning_of(*(change("bf16", verdict) for verdict in verdicts)), form))
    assert f"Nothing was kept: {why}" in text
    assert not any(part in text for part in ("Edits to make", "all kept changes", "one-off"))


@pytest.mark.parametrize("form", FOR_READING)
def test_a_cpu_s_figures_are_named_as_such(form):
    on_gpu, on_cpu = (words(render_tuning(it, form)) for it in (tuned(), replace(tuned(), gpu=False, device=None)))
    for part in ("4.00x on the CPU", "the peak of host memory goes from", "Times are those of runs on the CPU."):
        assert part in on_cpu and part not in on_gpu


def test_what_is_unknown_is_left_out_of_the_answer_and_is_a_dash_in_the_table():
    tuning = tuning_of(change("workers", "kept", 100, peak_bytes=None), speedup=2, peak_bytes=None)
    text = words(render_tuning(tuning, "table"))
    assert text.startswith("One change gives a measured speed-up of 2.00x. ")
    assert "workers kept 2.00x 100 ms - all kept changes 2.00x - - " in text


def test_json_is_the_tuning_and_csv_has_a_row_for_each_trial():
    assert msgspec.convert(json.loads(render_tuning(tuned(), "json")), Tuning) == tuned()
    rows = list(csv.DictReader(io.StringIO(render_tuning(tuned(), "csv"))))
    assert [row["id"] for row in rows] == ["workers", "bf16", "compile", "pin-memory", "tf32", "no-checkpointing"]
    assert (rows[2]["speedup"], rows[2]["one_off_s"], rows[5]["speedup"]) == ("1.25", "48", "")


@pytest.mark.parametrize("columns", [40, 60, 80, 120])
def test_a_terminal_keeps_code_on_one_line_where_it_fits(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    text = render_tuning(tuned(), "table")
    assert max(map(len, text.splitlines())) <= columns
    assert AUTOCAST in (text if columns > len(AUTOCAST) else words(text))
    assert columns < 80 or "changes-training" in text


def test_markdown_has_only_an_edit_s_code_as_code():
    edit = "Set `a[0] = *b < 2`, not *c* or `d."
    text = render_tuning(
        tuning_of(change("x", "kept", edit=edit), change("y", "failed", reason="No `e`|<f>")), "markdown"
    )
    assert r"Set `a[0] = *b < 2`, not \*c\* or \`d." in text
    assert r"| No \`e\`\|&lt;f&gt; |" in text


def test_users_text_stays_text(show):
    changes = [change(text, "kept", edit=f"{text} `{text}`", reason=text) for text in AWKWARD]
    tuning = tuning_of(*changes, name=AWKWARD[0], notes=AWKWARD, not_tried=[UntriedChange(it, it) for it in AWKWARD])
    assert not any("\x1b" in render_tuning(tuning, form) for form in ("table", "markdown", "csv"))
    assert "'=1+1" in render_tuning(tuning, "csv")
    page = show(render_tuning(tuning, "html"))
    assert page.locator("#edits code").all_text_contents() == AWKWARD
    assert page.evaluate("window.ran") is None and page.locator("#injected").count() == 0


@pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_page_draws_the_step_times_to_scale(show, screen):
    page = show(render_tuning(tuned(), "html"), **screen)
    widths = page.locator(".methods .track").evaluate_all("all => all.map(it => it.firstChild?.offsetWidth ?? 0)")
    full = box(page, ".methods .track")["width"]
    assert widths == pytest.approx([full * ms / 200 for ms in (200, 100, 125, 160, 198, 150, 0, 50)], abs=1)
    assert page.locator("#edits div > code").all_inner_texts() == ["num_workers=4", AUTOCAST, "model.compile()"]
    assert page.evaluate("document.documentElement.scrollWidth") <= screen["viewport"]["width"]
