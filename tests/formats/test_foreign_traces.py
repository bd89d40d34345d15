"""Traces that torch.profiler and Lightning write here, and small built ones with GPU rows."""

import json
import re

import pytest
import torch
from lightning.pytorch.profilers import PyTorchProfiler

from lightning_gpuprof import compare, load
from tests.support.training import (
    BATCH,
    IN,
    MLP_BACKWARD,
    MLP_FORWARD,
    Task,
    batches,
    finding_ids,
    flops,
    mlp,
    rows,
    trainer,
)


def event(category, name, ts, dur, tid=1, **args):
    return {"ph": "X", "cat": category, "name": name, "pid": 7, "tid": tid, "ts": ts, "dur": dur, "args": args}


def kernel(name, launched, start, dur, tid=1):
    launch = event("cuda_runtime", "cudaLaunchKernel", launched, 1, tid, correlation=launched)
    return [launch, event("kernel", name, start, dur, 99, correlation=launched)]


def summary_of(events, tmp_path):
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    return load(tmp_path / "trace.json").to_dict()


def test_a_closure_is_not_the_optimizers_work(tmp_path):
    with torch.profiler.profile(record_shapes=True, with_stack=True) as recording:
        trainer().fit(Task(), batches(2))
    recording.export_chrome_trace("trace.json")
    summary = load("trace.json").to_dict()
    assert summary["timer"] == "cpu"
    assert flops(summary) == (2 * MLP_FORWARD, 2 * MLP_BACKWARD, 0)
    assert summary["phases"]["optimizer"]["flops"] == 0
    assert rows(summary)["Sequential_0.Linear_1"]["backward"]["flops"] == 2 * 2 * 2 * BATCH * 16 * 2
    assert {"no-steps", "forward-inferred"} <= finding_ids(summary)


def test_lightnings_pytorch_profiler_trace(tmp_path):
    trainer(profiler=PyTorchProfiler(tmp_path / "traces", record_shapes=True)).fit(Task(), batches(8))
    summary = load(tmp_path / "traces").to_dict()
    steps = len(summary["steps"])
    assert flops(summary) == (steps * MLP_FORWARD, steps * MLP_BACKWARD, 0)
    assert rows(summary)["net.0"]["type"] == "Linear"
    # Lightning's steps begin after a forward, so the first backward belongs to one that was not recorded.
    assert rows(summary)["net.0"]["backward"]["flops"] == (steps - 1) * 2 * BATCH * IN * 16


def test_create_graph_is_not_recomputation():
    model, x = mlp(), torch.randn(BATCH, IN, requires_grad=True)
    with torch.profiler.profile(record_shapes=True) as recording:
        (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        gradient.square().sum().backward()
    recording.export_chrome_trace("trace.json")
    assert load("trace.json").to_dict()["phases"]["recompute"]["time_s"] == 0


def test_every_kernel_is_in_exactly_one_phase(tmp_path):
    summary = summary_of(
        [
            event("user_annotation", "Forward", 0, 100),
            event("cpu_op", "aten::mm", 10, 10, **{"Input Dims": [[2, 3], [3, 4]], "Sequence number": 5}),
            *kernel("gemm", 12, 20, 40),
            *kernel("decode", 14, 20, 3, tid=3),
            event("cpu_op", "aten::add", 110, 10),
            *kernel("metric", 112, 120, 5),
            event("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 200, 50, 2, **{"Sequence number": 5}),
            event("cpu_op", "aten::mm", 210, 10, 2, **{"Input Dims": [[3, 2], [2, 4]]}),
            *kernel("gemm", 212, 220, 60, tid=2),
            *kernel("ncclDevKernel_AllReduce", 230, 260, 50, tid=2),
            event("kernel", "early", 1, 7, 99, correlation=1),
        ],
        tmp_path,
    )
    times = {name: round(cost["time_s"] * 1e6) for name, cost in summary["phases"].items() if cost["time_s"]}
    assert times == {"forward": 40, "backward": 60, "communication": 50, "other": 8, "unattributed": 7}
    assert summary["exposed_communication_s"] == pytest.approx(30e-6)
    assert rows(summary)["(background threads)"]["other"]["kernels"] == 1
    assert summary["phases"]["forward"]["flops_per_s"] == pytest.approx(48 / 40e-6)


def test_peak_saved_and_net_memory_are_apart(tmp_path):
    def allocation(ts, size, total):
        args = {"Bytes": size, "Total Allocated": total, "Device Type": 1}
        return {"ph": "i", "cat": "cpu_instant_event", "name": "[memory]", "pid": 7, "tid": 1, "ts": ts, "args": args}

    summary = summary_of(
        [
            event("python_function", "nn.Module: Big_0", 0, 100),
            event("cpu_op", "aten::relu", 1, 90, **{"Sequence number": 1}),
            *kernel("relu", 2, 5, 1),
            allocation(10, 900, 1900),
            allocation(20, 100, 2000),
            allocation(30, -900, 1100),
            event("cpu_op", "autograd::engine::evaluate_function: ReluBackward0", 200, 50, **{"Sequence number": 1}),
            allocation(210, -100, 1000),
        ],
        tmp_path,
    )
    assert [summary["phases"][phase]["peak_bytes"] for phase in ("forward", "backward")] == [2000, 1100]
    assert [rows(summary)["Big_0"][phase]["net_bytes"] for phase in ("forward", "backward")] == [100, -100]
    assert (summary["memory"]["peak_bytes"], summary["memory"]["saved_bytes"]) == (2000, None)


def test_a_folder_of_ranks_is_merged(tmp_path):
    for rank, duration in enumerate((10, 30)):
        events = [
            event("cpu_op", "aten::mm", 0, 9, **{"Input Dims": [[2, 3], [3, 4]]}),
            *kernel("gemm", 2, 5, duration),
        ]
        trace = {"traceEvents": events, "distributedInfo": {"rank": rank, "world_size": 2}}
        (tmp_path / f"worker{rank}.json").write_text(json.dumps(trace))
    job = load(tmp_path).to_dict()["job"]
    assert job == {
        "world_size": 2,
        "ranks": [0, 1],
        "flops": 96,
        "flops_per_s": pytest.approx(96 / 30e-6),
        "slowest_rank": 1,
        "samples_per_s": None,
        "tokens_per_s": None,
        "straggler": None,
        "nodes": None,
    }
    assert load(tmp_path, rank=1).to_dict()["phases"]["forward"]["time_s"] == pytest.approx(30e-6)


def test_a_profiled_step_lasts_until_the_device_has_done_its_work(tmp_path):
    events = []
    for step in range(3):  # the host takes 10 us for a step, and the device 100
        events += [event("user_annotation", f"ProfilerStep#{step}", 10 * step, 10)]
        events += [event("cpu_op", "aten::relu", 10 * step + 1, 5), *kernel("relu", 10 * step + 2, 5 + 100 * step, 100)]
    assert summary_of(events, tmp_path)["profiled_step_time_s"] == pytest.approx((5 + 3 * 100) / 3 * 1e-6)


def test_only_what_was_queued_before_the_first_step_stays_out_of_the_steps(tmp_path):
    events = [
        event("kernel", "ncclDevKernel_AllReduce", 0, 300, 99, correlation=900),
        event("gpu_memcpy", "Memcpy HtoD (Pageable -> Device)", 300, 5, 99, correlation=901),
        event("kernel", "ncclDevKernel_AllReduce", 505, 40, 99, correlation=902),  # the last step's, with a lost launch
    ]
    for step in range(2):
        events += [event("user_annotation", f"ProfilerStep#{step}", 10 * step, 10)]
        events += [event("cpu_op", "aten::mm", 10 * step + 1, 5), *kernel("gemm", 10 * step + 2, 305 + 100 * step, 100)]
    summary = summary_of(events, tmp_path)
    times = {name: round(cost["time_s"] * 1e6) for name, cost in summary["phases"].items() if cost["time_s"]}
    assert times == {"forward": 200, "communication": 40, "unattributed": 300}
    assert summary["profiled_step_time_s"] == pytest.approx((100 + 140) / 2 * 1e-6)
    assert summary["exposed_communication_s"] == pytest.approx(40e-6)
    assert [copies["direction"] for copies in summary["copies"]] == ["unattributed"]
    (file,) = tmp_path.glob("*.json")
    report = " ".join(str(load(file)).split())
    assert re.search(r"forward 100 us \S+ 83% .* communication 20.0 us \S+ 17% ", report)  # of 120 us
    assert "300 us in all" in report and "unattributed 150 us" not in report
    kernels = compare({"one": file, "other": file}).to_dict()["kernels"]
    assert sum(row["runs"][0]["per_step"]["time_s"] for row in kernels) == pytest.approx(120e-6)


@pytest.mark.parametrize("optimizer", ["torch's", "by hand"])
def test_with_no_forward_range_what_follows_backward_is_not_forward(optimizer):
    model = mlp()
    sgd = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = iter(batches(2))
    with torch.profiler.profile(record_shapes=True) as recording:
        for batch in loader:
            model(batch.to(torch.float32, copy=True)).sum().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if optimizer == "torch's":
                sgd.step()
            else:
                with torch.no_grad():
                    for parameter in model.parameters():
                        parameter.sub_(parameter.grad)
    recording.export_chrome_trace("trace.json")
    summary = load("trace.json").to_dict()
    phases = operators_by_phase(summary)
    assert phases["forward"] <= {"addmm", "linear", "relu_", "sum"}
    assert phases["transfer"] == {"to"} and {"linalg_vector_norm", "ones_like"} <= phases["other"]
    assert ("add_" if optimizer == "torch's" else "sub_") in phases["optimizer"]
    assert flops(summary) == (2 * MLP_FORWARD, 2 * MLP_BACKWARD, 0)


def operators_by_phase(summary):
    phases = {}
    for row in summary["operators"]:
        phases.setdefault(row["phase"], set()).add(row["name"].removeprefix("aten::"))
    return phases


@pytest.mark.parametrize("with_stack", [False, True])
def test_a_loops_chores_are_not_forward(with_stack):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    sgd, average = torch.optim.SGD(model.parameters(), lr=0.1), torch.zeros_like(model[0].weight)
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=1)
    with torch.profiler.profile(record_shapes=True, with_stack=with_stack, schedule=schedule) as recording:
        for _ in range(3):
            output = model(torch.randn(BATCH, IN).flip(0))  # augmentation
            loss = output.sum()
            output.argmax(1).eq(0).any()  # a metric
            scaler.scale(loss).backward()
            scaler.unscale_(sgd)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            with torch.no_grad():
                model[0].weight.grad @ model[0].weight.grad.T  # a statistic of the gradient
            scaler.step(sgd)
            scaler.update()
            average.lerp_(model[0].weight.detach(), 0.1)
            loss.exp()  # for the log; backward never runs its node
            sgd.zero_grad()
            recording.step()
    recording.export_chrome_trace("trace.json")
    summary = load("trace.json").to_dict()
    phases = operators_by_phase(summary)
    assert phases["forward"] - {"linear"} == {"addmm", "relu_", "sum", "mul"}
    assert {"_amp_foreach_non_finite_check_and_unscale_", "_amp_update_scale_"} <= phases["optimizer"]
    assert {"randn", "flip", "argmax", "eq", "linalg_vector_norm", "mm", "lerp_", "exp"} <= phases["other"]
    assert flops(summary) == (2 * MLP_FORWARD, 2 * MLP_BACKWARD, 0)


def test_between_two_passes_of_modules_a_matmul_without_gradients_is_not_forward():
    model, criterion, batch = mlp(), torch.nn.L1Loss(), torch.randn(BATCH, IN)
    with torch.profiler.profile(record_shapes=True, with_stack=True) as recording:
        for _ in range(2):
            output = model(batch)
            criterion(output, torch.zeros_like(output)).backward()
            with torch.no_grad():
                model[0].weight.grad @ model[0].weight.grad.T  # as in Muon or Shampoo
    recording.export_chrome_trace("trace.json")
    assert flops(load("trace.json").to_dict()) == (2 * MLP_FORWARD, 2 * MLP_BACKWARD, 0)


def one_after_another(*names):
    events = []
    for index, name in enumerate(names):
        events += [event("cpu_op", name, 10 * index, 8), *kernel(f"kernel_{index}", 10 * index + 2, 10 * index + 5, 1)]
    return events


def test_a_gradient_scaler_is_the_optimizers_work_but_no_update(tmp_path):
    scaler = ("aten::_amp_foreach_non_finite_check_and_unscale_", "aten::_amp_update_scale_")
    names = ("aten::embedding", "mylib::rope", "aten::mm", "mylib::unknown", scaler[0], "aten::_fused_adam_", scaler[1])
    summary = summary_of(one_after_another(*names), tmp_path)
    assert operators_by_phase(summary) == {
        "forward": {"embedding", "mylib::rope", "mm"},
        "other": {"mylib::unknown"},
        "optimizer": {"_amp_foreach_non_finite_check_and_unscale_", "_fused_adam_", "_amp_update_scale_"},
    }
    assert summary["stage"] == "fit" and "several-updates" not in finding_ids(summary)


def test_inference_is_forward_but_for_what_lies_outside_its_modules(tmp_path):
    events = one_after_another("aten::to", "aten::gelu", "aten::argmax")
    assert operators_by_phase(summary_of(events, tmp_path)) == {"other": {"to"}, "forward": {"gelu", "argmax"}}
    events.append(event("python_function", "nn.Module: GELU_0", 9, 10))
    assert operators_by_phase(summary_of(events, tmp_path)) == {"other": {"to", "argmax"}, "forward": {"gelu"}}


@pytest.mark.parametrize(
    ("name", "inside", "phase"),
    [
        ("vllm::cross_device_reduce_1stage<half, 8>", "mylib::op", "communication"),
        ("twoshotAllReduceKernel", "mylib::op", "communication"),
        ("void dpsk::ep::internode::dispatch<false, 8>(int4*)", "mylib::op", "communication"),
        ("ep::intranode::combine<__nv_bfloat16, 8>", "mylib::op", "communication"),
        ("ep::internode::cached_notify<false>", "mylib::op", "communication"),
        ("EpDispatchIntraNodeKernel", "mylib::op", "communication"),
        ("kuserbuffers_pushsend(int*)", "mylib::op", "communication"),
        ("sweep::stepCombineKernel", "mylib::op", "forward"),
        ("a_vendors_kernel", "c10d::allreduce_", "communication"),
        ("triton_poi_fused_all_gather_into_tensor_0", "mylib::op", "forward"),
        ("at::native::reduce_kernel", "aten::sum", "forward"),
        ("small_reduce_kernel", "aten::sum", "forward"),
    ],
)
def test_collectives_are_known_by_name_or_by_who_launched_them(tmp_path, name, inside, phase):
    events = [event("cpu_op", "aten::empty", 0, 1), event("cpu_op", inside, 2, 8), *kernel(name, 3, 5, 10)]
    summary = summary_of(events, tmp_path)
    assert summary["phases"][phase]["kernels"] == 1
    assert summary["exposed_communication_s"] == pytest.approx(10e-6 if phase == "communication" else 0)


@pytest.mark.parametrize(("category", "name"), [("user_annotation", "range"), ("python_function", "nn.Module: Block")])
def test_ranges_nested_past_the_limit_are_refused(tmp_path, category, name):
    def nested(depth):
        ranges = [event(category, f"{name}_{level}", level, 2 * (depth - level) + 2) for level in range(depth)]
        return [*ranges, event("cpu_op", "aten::relu", depth, 1)]

    assert summary_of(nested(999), tmp_path)["phases"]["forward"]["time_s"] == pytest.approx(1e-6)
    with pytest.raises(ValueError, match="deeper than the limit of 1,000"):
        summary_of(nested(20_000), tmp_path)


def test_kernels_alone_do_not_tell_training_from_inference(tmp_path):
    summary = summary_of(kernel("gemm", 2, 5, 10), tmp_path)
    (note,) = (finding for finding in summary["findings"] if finding["id"] == "no-backward")
    assert summary["stage"] == "fit" and "ProfilerActivity.CPU" in note["message"]
    assert summary["phases"]["other"]["time_s"] == pytest.approx(10e-6)
    assert {summary["phases"][phase][key] for phase in ("forward", "backward") for key in ("time_s", "flops")} == {None}
