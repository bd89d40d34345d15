"""The page, the terminal, Markdown and CSV say the same of a run."""

import csv
import html
import io
import re

import pytest

from lightning_gpuprof import load
from lightning_gpuprof.reports import render_run
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.result import summary_of
from tests.support.pages import click
from tests.support.profiles import fused_run
from tests.support.reference import shared
from tests.support.small_runs import from_nsys, on_a_cpu, predicted

FACTORS = {"": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "s": 1, "ms": 1e-3, "us": 1e-6, "%": 0.01}
LAYER_HEADINGS = {"fwd": "forward", "bwd": "backward", "recomp.": "recompute"}
CSV_ENDINGS = {"time": "time_s", "FLOPs": "flops", "FLOP/s": "flops_per_s", "bound": "bound"}
READ_TABLE = """table => [...table.rows].map(row =>
    [...row.cells].flatMap(cell => Array(cell.colSpan).fill((cell.querySelector("th > span") ?? cell).textContent)))"""


RUNS = {
    "cpu": on_a_cpu,
    "trace": lambda: load(shared("traces/mi300x_resnet18_ddp_checkpointed_train.json.gz")),
    "nsys": from_nsys,
    "compiled": lambda: load(fused_run()),
    "estimate": predicted,
}


def words(text):
    return " ".join(text.split())


def read_markdown(text):
    """Its tables by their titles, and all other lines."""
    tables, sentences, title = {}, [], None
    for line in html.unescape(re.sub(r"\\(.)", r"\1", text)).splitlines():
        if line.startswith("#"):
            title = line.partition(" ")[2]
        elif line.startswith("| ") and not line.startswith("| :--"):
            tables.setdefault(title, []).append([words(cell) for cell in line[2:-2].split(" | ")])
        elif line and not line.startswith("|"):
            sentences.append(words(line.removeprefix("- ")))
    return tables, sentences


def layers_of_page(page):
    """Each row's cells by their two headings, of every tab."""
    click(page, "Flat")
    layers = {}
    for tab in page.locator("#tabs button").all():
        tab.dispatch_event("click")
        groups, labels, *rows = page.locator("#tree").evaluate(READ_TABLE)
        for name, *cells in rows:
            headings = zip(map(str.lower, groups[1:]), labels[1:], strict=True)
            layers.setdefault(name, {}).update(zip(headings, cells, strict=True))
    return layers


def follow_ups_as_a_column(rows):
    """As Markdown has them. On the page a follow-up is one cell across the table, below its row."""
    joined = []
    for row in rows:
        if row[0].startswith(("between ", "within ")):
            joined[-1][-1] = row[0]
        else:
            joined.append([*row, ""])
    return joined if len(joined) < len(rows) else rows


def number(text):
    digits, unit = re.fullmatch(r"([-\d.]+) ?(\S*?)B?\+?", text).groups()
    return float(digits) * FACTORS[unit]


def check_layers(page, table, spreadsheet):
    on_page, (headings, *rows) = layers_of_page(page), table
    for short_name, *cells in rows:
        (name,) = [name for name in on_page if name == short_name] or [n for n in on_page if n.endswith(short_name)]
        in_csv = spreadsheet[name.removesuffix(" (own)")]
        for heading, text in zip(headings[1:], cells, strict=True):
            group, _, label = heading.partition(" ")
            if group in LAYER_HEADINGS:
                place, key = (LAYER_HEADINGS[group], label), f"{LAYER_HEADINGS[group]}_{CSV_ENDINGS[label]}"
            elif group in ("share", "saved"):
                place, key = (
                    ((group, label), "share") if label else (("activations", "saved for backward"), "saved_bytes")
                )
            else:
                continue
            assert on_page[name].get(place, text if text in ("0", "-") else None) == text  # no column of only those
            assert text.endswith("+") == (key in in_csv["lower_bounds"].split())
            if label == "bound":
                assert text == (in_csv[key] or "-")
            elif text not in ("-", "<0.1%"):
                assert number(text) == pytest.approx(
                    float(in_csv[key]), **({"abs": 0.005} if key == "share" else {"rel": 0.005})
                )
    chart = page.locator("#passes-1 .bars > :not(.track)").all_text_contents()
    assert chart
    for name, forward in zip(chart[::3], chart[1::3], strict=True):
        assert on_page[name]["forward", "time"] == forward


@pytest.mark.parametrize("kind", RUNS)
def test_every_format_has_the_same_cells_and_sentences(show, monkeypatch, kind):
    monkeypatch.setenv("COLUMNS", "5000")
    summary, view = summary_of(RUNS[kind]()), View(depth=99, top=0)
    tables, sentences = read_markdown(render_run(summary, "markdown", view))
    terminal = words(render_run(summary, "table", view))
    page = show(render_run(summary, "html", view))
    page.locator("details").evaluate_all("folds => folds.forEach(fold => fold.open = true)")
    text = words(page.inner_text("body")).lower()

    assert sentences and "Phases, per step" in tables
    for sentence in sentences:
        assert sentence in terminal
        for phrase in re.split(r"[,.:;](?: |$)", sentence):  # a card or a list parts what a line joins
            assert phrase.lower() in text, sentence
    for title, table in tables.items():
        assert all(words(" ".join(row)) in terminal for row in table[1:])
        if title.startswith("Costliest layers"):
            spreadsheet = csv.DictReader(io.StringIO(render_run(summary, "csv", view)))
            check_layers(page, table, {row["name"]: row for row in spreadsheet})
        else:
            on_page = page.get_by_role("region", name=title, exact=True).locator("table").evaluate(READ_TABLE)
            assert follow_ups_as_a_column([list(map(words, row)) for row in on_page]) == table
    assert "--top" not in text
