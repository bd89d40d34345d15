"""A report's page in Chromium: its load, and a sort of all its layers, over a bare HTML table of the same rows."""

import csv
import io
import shutil
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from html import escape
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from benchmarks.interfaces.reports import SIZES, saved_profile
from benchmarks.measure import Result, interleaved, paired, show
from lightning_gpuprof import load
from lightning_gpuprof.reports import render_run
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.result import summary_of

ROUNDS, COLUMNS = 3, 8  # as many as one tab of our table has
_PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
_SORT = "document.querySelector('thead tr:last-child th:nth-child(3) button:is(#tree *, #bare *)').click()"
_BARE = """<!doctype html><table id="bare">
<thead><tr><th><th><th><button onclick="sort()">time</button><tbody>{}</table>
<script>function sort() {{
  const body = document.querySelector("tbody"), size = (row) => Number(row.cells[4].textContent);
  body.append(...[...body.rows].sort((one, other) => size(other) - size(one)));
}}</script>"""


def bare_page(profile: Path) -> str:
    _, *rows = csv.reader(io.StringIO(render_run(summary_of(load(profile)), "csv", View())))
    return _BARE.format("".join("<tr>" + "".join(f"<td>{escape(cell)}" for cell in row[:COLUMNS]) for row in rows))


def load_and_sort_s(browser: Browser, file: Path) -> tuple[float, float]:
    page = browser.new_page(viewport={"width": 1280, "height": 800})

    def until_painted_s(action: partial) -> float:
        start = time.perf_counter()
        action()
        page.evaluate(_PAINTED)
        return time.perf_counter() - start

    load_s = until_painted_s(partial(page.goto, file.as_uri()))
    until_painted_s(partial(page.evaluate, "document.querySelector('#views [value=flat]')?.click()"))
    until_painted_s(partial(page.evaluate, "document.querySelector('#tree')?.scrollIntoView()"))
    sort_s = until_painted_s(partial(page.evaluate, _SORT))
    page.close()
    return load_s, sort_s


def run() -> Iterator[Result]:
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        print("The page is not timed: that needs Chromium.")
        return
    for layers in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            profile = saved_profile(folder, layers)
            files = {"ours": profile.with_name("report.html"), "bare": Path(folder, "bare.html")}
            files["bare"].write_text(bare_page(profile))
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=chromium)
                times = interleaved({key: partial(load_and_sort_s, browser, it) for key, it in files.items()}, ROUNDS)
        for index, action in enumerate(("load", "sort")):
            ours, bare = ([each[index] for each in times[key]] for key in files)
            yield paired(f"a page's {action}, {layers:,} layers / a bare table's", ours, bare, None)


if __name__ == "__main__":
    show(run())
