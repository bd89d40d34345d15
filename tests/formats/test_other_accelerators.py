"""Traces of other devices than NVIDIA's and AMD's: they are read, or have host times and no rates."""

import pytest

from tests.formats import test_published_traces as published
from tests.formats.test_foreign_traces import event, summary_of
from tests.support.training import finding_ids

MM = event("cpu_op", "aten::mm", 0, 10, **{"Input Dims": [[2, 3], [3, 4]]})
MM_FLOPS = 2 * 2 * 3 * 4


def test_every_event_of_an_mtia_is_a_kernel_or_a_copy():
    summary = published.summary_of("awkward/mtia_train.json.gz")
    phases, copies = summary["phases"].values(), summary["copies"]
    assert (summary["device"]["name"], summary["timer"]) == ("MTIA", "kernels")
    assert sum(cost["kernels"] for cost in phases) + sum(copy["count"] for copy in copies) == 25_814
    assert sum(work["time_s"] for work in (*phases, *copies)) == pytest.approx(7.734519, abs=1e-6)
    assert summary["phases"]["unattributed"]["kernels"] == 0
    assert not any(row["name"].startswith("hccl:") for row in summary["ranges"])


@pytest.mark.parametrize(("runtime", "device"), [("xpu", "XPU"), ("privateuse1", "accelerator")])
def test_kernels_belong_to_the_launches_of_any_runtime(runtime, device, tmp_path):
    events = [
        MM,
        event(f"{runtime}_runtime", "urEnqueueKernelLaunch", 2, 4, correlation=1),
        event(f"{runtime}_driver", "zeCommandListAppendLaunchKernel", 3, 1, correlation=2),
        event("kernel", "gemm_kernel", 20, 40, 99, correlation=1),
        event(f"{runtime}_runtime", "urEnqueueUSMMemcpy", 12, 4, correlation=3),
        event("gpu_memcpy", "Memcpy M2D (MEMORY(Unknown) -> DEVICE)", 60, 5, 99, correlation=3, bytes=64),
    ]
    summary = summary_of(events, tmp_path)
    assert summary["device"]["name"] == device
    assert summary["phases"]["forward"]["flops_per_s"] == pytest.approx(MM_FLOPS / 40e-6)
    assert [(copy["direction"], copy["pageable"]) for copy in summary["copies"]] == [("to_device", 1)]
    assert not {"unattributed", "kernels-missing"} & finding_ids(summary)


@pytest.mark.parametrize(
    ("signs", "device"),
    [
        ([event("xpu_runtime", "urEnqueueKernelLaunch", 2, 4, correlation=1)], "XPU"),
        ([event("hpu_op", "gemm", 2, 4), event("kernel", "GEMM", 20, 40, 99)], "HPU"),
        ([{"ph": "s", "cat": "async_npu", "name": "torch_to_npu", "ts": "2.5"}], "NPU"),
        ([event("cpu_op", "aten::_mps_convolution", 20, 5)], "MPS"),
        ([{"ph": "i", "name": "[memory]", "ts": 2, "args": {"Bytes": 8, "Device Type": 20}}], "accelerator"),
        ([event("cpu_op", "aten::cudnn_batch_norm", 20, 5)], None),  # a GPU, recorded without its activity
    ],
)
def test_the_hosts_time_gives_no_rate_of_a_device(signs, device, tmp_path):
    summary = summary_of([MM, *signs], tmp_path)
    assert (summary["device"]["name"], summary["device"]["gpu"], summary["timer"]) == (device, True, "cpu")
    assert summary["phases"]["forward"]["flops_per_s"] is None and summary["job"]["flops_per_s"] is None
    assert "host-time-only" in finding_ids(summary)
