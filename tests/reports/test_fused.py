"""Fused kernels in a run's report and in a comparison, from figures that the test chooses."""

import re
from pathlib import Path

import pytest

from lightning_gpuprof import compare, load
from lightning_gpuprof.cli import main
from tests.support.profiles import block_run, fused_run


@pytest.fixture
def runs():
    return block_run("eager", {"block.up": 10, "block.act": 6, "block.norm": 5, "head": 8}), fused_run()


def lines(capsys, *arguments):
    assert main([*arguments]) == 0
    return [re.split(r"\s{2,}", line.strip()) for line in capsys.readouterr().out.splitlines()]


def test_a_report_lists_what_each_kernel_serves_and_marks_the_times_that_it_lowers(runs, capsys):
    assert load("compiled").to_dict()["fused"] == [
        {"layers": ["block.act", "block.norm"], "phase": "forward", "time_s": 0.003},
        {"layers": ["block.norm", "head"], "phase": "forward", "time_s": 0.002},
    ]
    report = lines(capsys, "report", "compiled", "--depth", "2")
    assert ["block", "act, norm", "forward", "3.00 ms"] in report
    assert ["(root)", "block.norm, head", "forward", "2.00 ms"] in report
    times = {line[0]: line[2] for line in report if line[1:2] == ["Linear"]}
    assert times == {"block.up": "9.00 ms", "head": "4.00 ms+"}


@pytest.mark.parametrize(
    ("depth", "expected"),
    [
        ("1", ["block", "21.0 ms", "12.0 ms", "2.00 ms", "-9.00 ms to -7.00 ms"]),
        ("1", ["head", "8.00 ms", "4.00 ms", "2.00 ms", "-4.00 ms to -2.00 ms"]),
        ("2", ["block.up", "10.0 ms", "9.00 ms", "0", "-1.00 ms"]),
        ("2", ["block.norm", "5.00 ms", "0", "5.00 ms", "-5.00 ms to 0"]),
    ],
)
def test_a_comparison_bounds_each_layers_gain_without_splitting_a_kernel(runs, depth, expected, capsys):
    assert expected in lines(capsys, "compare", *runs, "--depth", depth)


def test_a_comparison_warns_of_fused_kernels_and_its_page_has_the_gains(runs):
    assert "fused" in {warning["id"] for warning in compare(runs).to_dict()["warnings"]}
    assert main(["compare", *runs, "--format", "html", "-o", "page.html"]) == 0
    assert "What compilation gained" in Path("page.html").read_text()
