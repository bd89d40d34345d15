"""What differs on AMD GPUs, on real traces and with a ROCm build's names."""

import ctypes
import gzip
import json
from collections import defaultdict

import pytest
import torch
from torch import nn

from lightning_gpuprof import estimate, load
from lightning_gpuprof.analysis.attribution.steps import reduce_trace
from lightning_gpuprof.capture.device import CudaInterface
from lightning_gpuprof.schema.trace import Activity, Kind, Span, Trace
from lightning_gpuprof.torch_internals.inductor import wrapper_code
from tests.support.reference import shared, shared_json

RESNET = "mi300x_resnet18_ddp_checkpointed_train.json.gz"


def edited(name, edit, tmp_path):
    trace = json.loads(gzip.decompress(shared(f"traces/{name}").read_bytes()))
    trace["traceEvents"] = [event for event in trace["traceEvents"] if event.get("cat") != "python_function"]
    for event in trace["traceEvents"]:
        edit(event)
    (tmp_path / "edited.json").write_text(json.dumps(trace))
    return load(tmp_path / "edited.json").to_dict()


@pytest.mark.parametrize("skew_us", [5, -40])
def test_kernels_keep_their_operators_where_the_two_clocks_differ(skew_us, tmp_path):
    def shift(event):
        if event.get("cat") == "cuda_runtime":
            event["ts"] += skew_us

    phases, expected = edited(RESNET, shift, tmp_path)["phases"], shared_json("traces/expected.json")[RESNET]
    backward_us = expected["kernels_by_pass"]["backward"]["time_us"] - expected["nccl_by_pass"]["backward"]["time_us"]
    assert phases["backward"]["time_s"] + phases["recompute"]["time_s"] == pytest.approx(backward_us / 1e6)
    counted_us = sum(operator["kernel_time_us"] for operator in expected["counted_ops"]["other"].values())
    assert phases["forward"]["counted_time_s"] == pytest.approx(counted_us / 1e6)


def test_a_launch_that_names_no_operator_belongs_where_it_starts():
    spans = [
        Span(Kind.STEP, "0", 0, 100, 0),
        Span(Kind.PHASE, "forward", 1, 99),
        Span(Kind.LAYER, "a", 10, 20),
        Span(Kind.LAUNCH, "hipLaunchKernel", 18, 23, 1),
        Span(Kind.LAYER, "b", 21, 30),
        Span(Kind.LAUNCH, "hipLaunchKernel", 28, 33, 2),
    ]
    kernels = [Activity("first", 40, 41, 1), Activity("second", 50, 60, 2)]
    (step,), _ = reduce_trace(Trace({0: spans}, kernels, marked=True), host_time=False)
    assert {row: work.time_ns for row, work in step.layers["forward"].items()} == {"a": 1, "b": 10}


def test_a_traces_float32_convolutions_are_rated_against_float32(tmp_path):
    def as_float32(event):
        if types := event.get("args", {}).get("Input type"):
            types[:] = [name.replace("c10::BFloat16", "float") for name in types]

    assert edited(RESNET, as_float32, tmp_path)["device"]["peak_flops_per_s"] == {"float32": 163.4e12}


@pytest.mark.parametrize(("hip", "allowed"), [(None, {"convolution"}), ("7.0", set())])
def test_a_live_convolution_may_use_tf32_only_under_cuda(hip, allowed, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    assert CudaInterface(torch.device("cuda", 0)).tf32_allowed() == allowed


@pytest.mark.parametrize(("device", "dtype"), [("H100 SXM", "tf32"), ("MI300X", "float32")])
def test_a_predicted_convolution_does_likewise(device, dtype):
    model = nn.Conv2d(8, 8, 3)
    summary = estimate(model, lambda: model(torch.ones(2, 8, 16, 16)).sum(), device=device).to_dict()
    assert list(summary["device"]["dtype_flops"]) == [dtype]


def test_copies_are_not_called_pinned_where_the_trace_does_not_tell():
    profile = load(shared("traces/mi250_one_linear_train.json.gz"))
    summary = profile.to_dict()
    assert [(row["direction"], row["count"], row["pageable"]) for row in summary["copies"]] == [("to_device", 2, None)]
    assert "copy" in {stall["cause"] for stall in summary["stalls"]}
    assert "none pageable" not in " ".join(str(profile).split())
    assert {row["pageable"] for row in load(shared(f"traces/{RESNET}")).to_dict()["copies"]} == {0}  # on the device


def test_the_nodes_of_a_graph_are_counted_with_hips_functions(monkeypatch):
    looked_up = defaultdict(object)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(ctypes, "CDLL", lambda name: looked_up)
    wrapper_code._runtime_functions.__wrapped__()
    assert list(looked_up) == ["hipStreamGetCaptureInfo_v2", "hipGraphGetNodes"]
