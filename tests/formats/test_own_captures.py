"""Our captures from a real H100, against their raw events, closed formulas and NVIDIA's own report."""

import contextlib
import lzma
import shutil
import sqlite3
from collections import Counter
from pathlib import Path

import pytest

from lightning_gpuprof import load
from tests.gpu.test_kernels import kernel_us_by_phase
from tests.gpu.test_whole_models import demo_flops, layer_flops
from tests.support.reference import ROOT
from tests.support.training import MLP_BACKWARD, MLP_FORWARD, flops, rows

CAPTURES = ROOT / "tests/fixtures/h100"
DEMO_INPUT = (32, 3, 224, 224)
TRACES = sorted((CAPTURES / "demo").glob("*.trace.json.xz"))


def raw_kernel_us(trace):
    Path("trace.json").write_bytes(lzma.decompress(trace.read_bytes()))
    return kernel_us_by_phase(Path("trace.json"))


@pytest.mark.parametrize(
    ("source", "traces"), [(CAPTURES / "demo/rank0.jsonl.xz", TRACES), (TRACES[0], TRACES[:1])], ids=["saved", "trace"]
)
def test_the_demo(source, traces):
    summary, expected_us = load(source).to_dict(), sum(map(raw_kernel_us, traces), Counter())
    assert layer_flops(summary) == demo_flops(DEMO_INPUT)
    for phase in ("forward", "backward", "optimizer"):
        assert summary["phases"][phase]["time_s"] * 1e6 == pytest.approx(expected_us[phase], rel=1e-3)


def test_a_folder_of_kept_traces_has_each_ranks_steps():
    for trace in TRACES[:2]:
        shutil.copy(trace, trace.name)
    shutil.copy(TRACES[2], TRACES[2].name.replace("rank0", "rank1"))
    for rank, steps, traces in ((0, [10, 11], TRACES[:2]), (1, [12], TRACES[2:])):
        summary = load(".", rank=rank).to_dict()
        assert (summary["rank"], summary["steps"], summary["job"]["ranks"]) == (rank, steps, [0, 1])
        expected_us = sum(raw_kernel_us(trace)["forward"] for trace in traces)
        assert summary["phases"]["forward"]["time_s"] * 1e6 == pytest.approx(expected_us, rel=1e-3)
        Path("trace.json").unlink()


def test_the_nsys_export_joins_its_profile():
    shutil.copytree(CAPTURES / "nsys", ".", dirs_exist_ok=True)
    with contextlib.closing(sqlite3.connect("capture.sqlite")) as export:
        export.executescript(lzma.decompress(Path("capture.sql.xz").read_bytes()).decode())
    summary = load("capture.sqlite").to_dict()
    assert (summary["steps"], flops(summary)) == ([5, 6, 7], (3 * MLP_FORWARD, 3 * MLP_BACKWARD, 0))
    # As `nsys stats -r nvtx_kern_sum` gives them for the whole report.
    assert summary["phases"]["backward"]["time_s"] == pytest.approx(57376e-9)
    assert rows(summary)["net.2"]["backward"]["time_s"] == pytest.approx(28928e-9)
