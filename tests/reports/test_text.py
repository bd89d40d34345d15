import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_gpuprof import GPUProfiler, compare, load
from lightning_gpuprof.errors import ProfilerWarning
from lightning_gpuprof.reports.text.cells import printable, width
from lightning_gpuprof.units import scaled, seconds
from tests.support.profiles import AWKWARD, GIGA, command, estimated, saved, trace_of
from tests.support.reference import shared
from tests.support.training import Task, batches, trainer

PASSES = ("forward", "backward", "recompute")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (scaled(999_499), "999 k"),
        (scaled(999_500), "1.00 M"),
        (scaled(-1500, "B"), "-1.50 kB"),
        (scaled(None), "-"),
        (seconds(0.00099951), "1.00 ms"),
        (seconds(75), "75.0 s"),
    ],
)
def test_numbers_have_three_digits(text, expected):
    assert text == expected


def test_the_table_shows_figures_per_step():
    lines = [line.split() for line in str(load(saved("run"))).splitlines()]
    # 3 GFLOP in two layers of 11 ms
    assert ["Forward", "136", "GFLOP/s:", "3.00", "GFLOP", "in", "22.0", "ms,"] in [line[:8] for line in lines]
    assert ["b", "Linear", "11.0", "ms", "2.00", "G", "182", "G", "11.0", "ms", "4.00", "G"] in [
        it[:12] for it in lines
    ]


@pytest.mark.parametrize("name", ["x" * 300, "層" * 120, "🙂e\u0301" * 50, "a.b" * 40, "\x1b" * 60], ids=range(5))
@pytest.mark.parametrize("flags", [[], ["--top", 0, "--depth", 99], ["--by", "type"]])
@pytest.mark.parametrize("passes", [PASSES[:2], PASSES])
def test_the_table_fits_100_columns(capsys, name, flags, passes):
    layers = {f"{name}{index}": name for index in range(3)}
    run = saved("run", layers, name=name, device=name, passes=passes, scale=123, uncounted=1)
    code, table, _ = command(capsys, "report", run, *flags)
    assert code == 0
    assert max(map(width, table.splitlines())) <= 100
    assert "738 G+" in table


@pytest.mark.parametrize("trace", ["h100_mlp_adam_train", "mi300x_resnet18_ddp_checkpointed_train"])
def test_a_real_trace_fits_100_columns(capsys, trace):
    table = command(capsys, "report", shared(f"traces/{trace}.json.gz"), "--top", 0, "--depth", 9)[1]
    assert "Costliest kernels" in table
    assert max(map(width, table.splitlines())) <= 100


def test_a_prefix_of_all_long_names_is_said_once():
    table = str(load(saved("run", [f"net.base_model.model.layers.{index}" for index in range(3)])))
    assert "in net.base_model.model, per step" in table
    assert "\nlayers.2 " in table


def test_an_estimate_shows_no_times(capsys):
    table = command(capsys, "report", estimated("run"))[1]
    assert "6.00 GFLOP" in table
    assert " ms" not in table
    assert "FLOP/s" not in table


def test_csv_has_every_layer_per_step_and_leaves_unknowns_empty(capsys):
    timed, untimed = (
        list(csv.DictReader(io.StringIO(command(capsys, "report", run, "--format", "csv")[1])))
        for run in (saved("run"), estimated("guess"))
    )
    assert [(row["name"], int(row["backward_flops"])) for row in timed] == [("a", 2 * GIGA), ("b", 4 * GIGA)]
    assert float(timed[0]["forward_time_s"]) == pytest.approx(0.011)
    assert untimed[0]["forward_time_s"] == ""


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("verb", ["report", "compare"])
def test_names_stay_text(capsys, name, verb):
    runs = [saved("a", {name: name}, name=name), saved("b", {name: name}, scale=2)][: 1 + (verb == "compare")]

    def output(form):
        return command(capsys, verb, *runs, "--depth", 9, "--format", form)[1]

    assert json.loads(output("json"))["layers"][0]["name"] == name
    assert list(csv.reader(io.StringIO(output("csv"))))[1][0] == ("'" * name.startswith("=") + printable(name))
    assert printable(name) in output("table")
    assert "\x1b" not in output("table") + output("csv")
    markdown = output("markdown")
    assert not any(active in markdown for active in ("<", "\x1b", "a|b", "*c*", "[d]"))
    for block in markdown.split("\n\n"):
        if block.startswith("|"):
            assert len({line.replace("\\|", "").count("|") for line in block.splitlines()}) == 1


def test_the_suffix_picks_the_format_and_no_file_is_replaced_unasked(capsys):
    run = saved("run")
    assert command(capsys, "report", run, "-o", "out.html") == (0, "", "")
    assert Path("out.html").read_text(encoding="utf-8").startswith("<!doctype html>")
    code, _, message = command(capsys, "report", run, "-o", "out.html", "--format", "json")
    assert (code, "--force" in message) == (2, True)
    assert command(capsys, "report", run, "-o", "out.html", "--format", "json", "--force")[0] == 0
    assert json.loads(Path("out.html").read_text()) == load(run).to_dict()


def test_file_formats_are_utf8_in_any_locale():
    arguments = [sys.executable, "-m", "lightning_gpuprof", "report", saved("run", name="🙂"), "--format", "json"]
    output = subprocess.run(arguments, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout
    assert json.loads(output)["name"] == "🙂"


def test_the_callback_writes_the_page_beside_the_profile(capsys):
    profiler = GPUProfiler(steps=1, dirpath="out")
    trainer(profiler, limit_val_batches=0).fit(Task(), batches(3))
    page = profiler.result.path / "report.html"
    assert page.read_text(encoding="utf-8") == load("out").to_html()
    assert str(page) in capsys.readouterr().out


def test_a_page_that_cannot_be_written_costs_only_a_warning(capsys):
    class Obstructing(Task):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                (next(Path("out").iterdir()) / "report.html").mkdir()

    profiler = GPUProfiler(steps=1, dirpath="out")
    with pytest.warns(ProfilerWarning, match="cannot write .*report.html"):
        trainer(profiler, limit_val_batches=0).fit(Obstructing(), batches(3))
    assert str(profiler.result) in capsys.readouterr().out


LLAMA = [f"model.layers.{index}.{norm}_layernorm" for index in range(12) for norm in ("input", "post_attention")]


@pytest.mark.parametrize("columns", [40, 60, 80, 100, 200])
@pytest.mark.parametrize("verb", ["report", "compare"])
def test_tables_follow_columns_and_no_two_layers_look_alike(capsys, monkeypatch, verb, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    layers = [*LLAMA, "lm_head"]
    runs = [saved("a", layers, passes=PASSES)]
    if verb == "compare":
        runs.append(saved("b", layers, scale=2))
    report = command(capsys, verb, *runs, "--depth", 9)[1]
    assert max(map(width, report.splitlines())) <= columns
    last_table = report.rpartition("---\n")[2].partition("\n\n")[0].partition("Ranked by")[0]
    shown = [line.split()[0] for line in last_table.splitlines() if not line.startswith(" ")]
    assert len(set(shown)) == len(shown) == len(layers)
    if columns == 200:
        assert set(shown) == set(layers)


def test_a_shortened_name_differs_from_those_that_have_no_row(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "90")
    report = command(capsys, "report", saved("a", ["a.b.c.d", *LLAMA]), "--depth", 9, "--top", 2)[1]
    table = report.partition("Costliest layers")[2].partition("\n\n")[0]
    shown = [line.split()[0] for line in table.splitlines() if "norm " in line]
    assert len(shown) == 2
    assert all("11." in name for name in shown)


def test_runs_with_long_names_stay_distinct_in_the_table_of_differences():
    runs = {f"{'x' * 60}-rank{rank}-{'y' * 60}": saved(f"r{rank}", scale=rank) for rank in (1, 2, 4)}
    rows = str(compare(runs)).rpartition("---\n")[2].splitlines()
    second, third = (row.split()[1] for row in rows if row.startswith("a "))
    assert "rank2" in second and "rank4" in third


def test_long_kernel_names_are_whole_in_json_and_distinct_in_the_terminal():
    kernels = [f"gemm<{'Tile<128, 64>, ' * 20}{last}>" for last in ("float", "half")]
    profile = load(trace_of("trace.json", [("aten::mm", name, 1 + index, 1) for index, name in enumerate(kernels)], 4))
    assert [row["name"] for row in profile.to_dict()["kernels"]] == kernels
    lines = [line for line in str(profile).splitlines() if line.startswith("gemm<")]
    assert "float>" in lines[0] and "half>" in lines[1]
