"""Comparing two traces: before and after a change."""

import pytest

from lightning_gpuprof import compare
from tests.support.pages import PHONE
from tests.support.profiles import command, estimated, saved, trace_of

BEFORE = [
    ("aten::mm", "sgemm", 1, 8),
    ("aten::mm", "sgemm", 10, 8),
    ("aten::relu", "clamp", 20, 1),
    ("c10d::allreduce_", "ncclDevKernel_AllReduce", 22, 5),
]
AFTER = [
    ("aten::mm", "bf16_gemm", 1, 4),
    ("aten::relu", "clamp", 5, 1),
    ("c10d::allreduce_", "ncclDevKernel_AllReduce", 6, 2),
]


@pytest.fixture
def traces():
    return trace_of("before.json", BEFORE, step_ms=30), trace_of("after.json", AFTER, step_ms=10)


def test_step_time_idle_time_and_communication(traces, capsys):
    before, after = compare(traces).to_dict()["runs"]
    expected = {"profiled_step_time_s": (30, 10), "idle_time_s": (30 - 22, 10 - 7), "communication_time_s": (5, 2)}
    for key, (old_ms, new_ms) in expected.items():
        assert (before["per_step"][key], after["per_step"][key]) == pytest.approx((old_ms / 1e3, new_ms / 1e3))
        assert after["ratio"][key] == pytest.approx(new_ms / old_ms)
    code, report, _ = command(capsys, "compare", *traces[::-1], "--fail-above", "idle_time_s=2")
    assert code == 1
    assert "GPU idle time 3.00 ms 8.00 ms 2.67x" in " ".join(report.split())


def test_operators_and_kernels_are_ranked_by_their_change(traces):
    comparison = compare(traces)
    result = comparison.to_dict()
    changes = {row["name"]: row["runs"][1]["difference"] for row in result["kernels"]}
    assert list(changes) == ["sgemm", "bf16_gemm", "ncclDevKernel_AllReduce", "clamp"]
    assert [change["time_s"] for change in changes.values()] == pytest.approx([-0.016, 0.004, -0.003, 0])
    assert [change["kernels"] for change in changes.values()] == [-2, 1, 0, 0]
    assert result["operators"][0]["name"] == "aten::mm"
    text = " ".join(str(comparison).split())
    assert "aten::mm -12.0 ms 16.0 ms 4.00 ms -1" in text
    assert "clamp" not in text


def test_changes_are_per_step_and_unknown_against_an_estimate():
    runs = saved("two", times_ms=[1, 1]), saved("five", times_ms=[1] * 5)
    assert {row["runs"][1]["difference"]["time_s"] for row in compare(runs).to_dict()["kernels"]} == {0}
    trace = trace_of("trace.json", AFTER, step_ms=10)
    operators = compare([trace, estimated("guess")]).to_dict()["operators"]
    assert {row["runs"][1]["difference"]["time_s"] for row in operators} == {None}


def test_the_page_shows_idle_time_and_the_changes(traces, show):
    page = show(compare(traces).to_html(), **PHONE)
    assert "30.0 ms" in page.locator("section", has_text="while profiled").inner_text()
    assert page.locator(".methods i.idle").count() >= 2
    kernels = page.locator("details[open]", has_text="kernels whose time changed most")
    assert kernels.locator("tbody tr").first.inner_text().split()[:3] == ["sgemm", "-16.0", "ms"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
