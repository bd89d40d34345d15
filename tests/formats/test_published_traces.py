"""Real GPU traces, against figures that other tools worked out."""

import functools
import gzip
import json
from types import SimpleNamespace

import pytest
from torch.autograd import DeviceType

from lightning_gpuprof import load
from lightning_gpuprof.analysis.attribution.steps import reduce_trace
from lightning_gpuprof.capture.timers.live_trace import TraceReader
from lightning_gpuprof.formats.kineto.event_names import mark_name
from lightning_gpuprof.schema.records import total
from lightning_gpuprof.schema.trace import Kind
from tests.support.reference import keys_of, shared, shared_json
from tests.support.training import finding_ids

EXPECTED = "traces/expected.json"
MLP = "h100_mlp_adam_train.json.gz"
CHECKPOINTED = "mi300x_resnet18_ddp_checkpointed_train.json.gz"
GROUPS = {
    "backward": ("backward", "recompute"),
    "optimizer": ("optimizer",),
    "other": ("data", "transfer", "forward", "other"),
}


@functools.cache
def summary_of(name):
    return load(shared(f"traces/{name}")).to_dict()


def raw(name):
    return json.loads(gzip.decompress(shared(f"traces/{name}").read_bytes()))


def edited(name, keep, tmp_path):
    trace = raw(name)
    trace["traceEvents"] = [event for event in trace["traceEvents"] if keep(event)]
    (tmp_path / "edited.json").write_text(json.dumps(trace))
    return load(tmp_path / "edited.json").to_dict()


def microseconds(value):
    return pytest.approx(value / 1e6, abs=1e-8)


@pytest.mark.parametrize("name", [name for name in keys_of(EXPECTED) if ".sqlite" not in name])
def test_kernels_times_and_flops(name):
    expected = shared_json(EXPECTED)[name]
    summary = summary_of(name)
    phases = summary["phases"]

    assert summary["timer"] == "kernels"
    assert sum(cost["kernels"] for cost in phases.values()) == expected["kernel_count"]
    earlier, earlier_collectives = (expected[key]["no_launch_record"] for key in ("kernels_by_pass", "nccl_by_pass"))
    assert phases["unattributed"]["kernels"] == earlier["count"]
    assert phases["unattributed"]["time_s"] == microseconds(earlier["time_us"])
    assert phases["communication"]["kernels"] == expected["nccl"]["count"] - earlier_collectives["count"]
    assert phases["communication"]["time_s"] == microseconds(
        expected["nccl"]["time_us"] - earlier_collectives["time_us"]
    )
    for group, names in GROUPS.items():
        whole, collectives = expected["kernels_by_pass"][group], expected["nccl_by_pass"][group]
        assert sum(phases[name]["kernels"] for name in names) == whole["count"] - collectives["count"]
        assert sum(phases[name]["time_s"] for name in names) == microseconds(whole["time_us"] - collectives["time_us"])
        counted = sum(op["kernel_time_us"] for op in expected["counted_ops"].get(group, {}).values())
        assert sum(phases[name]["counted_time_s"] for name in names) == microseconds(counted)
    if expected["flops_by_pass"] is None:
        assert [phases[name][key] for name in ("forward", "backward") for key in ("flops", "flops_per_s")] == [None] * 4
        assert "no-shapes" in finding_ids(summary)
    else:
        assert phases["forward"]["flops"] == expected["flops_by_pass"]["other"]
        assert phases["backward"]["flops"] + phases["recompute"]["flops"] == expected["flops_by_pass"]["backward"]
        assert phases["forward"]["flops_per_s"] == pytest.approx(
            phases["forward"]["flops"] / phases["forward"]["time_s"]
        )
    for phase in ("forward", "backward", "recompute", "other"):
        assert sum(row[phase]["kernels"] for row in summary["layers"]) == phases[phase]["kernels"]
    copied = sum(copy["time_s"] for copy in summary["copies"])
    assert copied == microseconds(expected["memcpy"]["time_us"] + expected["memset"]["time_us"])


def test_each_layers_forward_and_backward_kernels():
    layers = {row["name"].rpartition(".")[2]: row for row in summary_of(MLP)["layers"]}
    for name, expected in shared_json("traces/expected_layers.json")[MLP].items():
        for phase in ("forward", "backward"):
            assert layers[name][phase]["time_s"] == microseconds(expected[f"{phase}_us"])


def test_share_of_peak_uses_the_dtype_and_needs_a_known_device():
    forward = summary_of(MLP)["phases"]["forward"]
    assert forward["peak_share"] == pytest.approx(forward["flops_per_s"] / 60e12)  # float32 on an H100 NVL
    unknown = "mi250_one_linear_train.json.gz"
    assert summary_of(unknown)["phases"]["forward"]["peak_share"] is None
    assert summary_of(unknown)["steps"] == [1]
    forward = load(shared(f"traces/{unknown}"), peak_tflops=2).to_dict()["phases"]["forward"]
    assert forward["peak_share"] == pytest.approx(forward["flops_per_s"] / 2e12)


@pytest.mark.parametrize("modules", [True, False])
def test_recomputation_is_found_with_and_without_module_events(modules, tmp_path):
    summary = edited(CHECKPOINTED, lambda event: modules or event.get("cat") != "python_function", tmp_path)
    again = shared_json(EXPECTED)[CHECKPOINTED]["counted_ops"]["backward"]["aten::convolution"]
    assert summary["phases"]["recompute"]["flops"] == again["flops"]
    assert summary["phases"]["recompute"]["counted_time_s"] == microseconds(again["kernel_time_us"])
    convolutions = [row for row in summary["layers"] if row["type"] == "Conv2d"]
    assert len(convolutions) == (20 if modules else 0)
    for row in convolutions[1:]:
        assert row["backward"]["flops"] == 2 * row["forward"]["flops"] == 2 * row["recompute"]["flops"]


def test_graph_replays_are_listed_not_zero():
    summary = summary_of("a100_recsys_cuda_graphs_train.json.gz")
    assert [row["op"] for row in summary["uncounted"]] == ["(CUDA graph)"]  # embedding look-ups hold no matmul
    assert not summary["phases"]["forward"]["complete"]


def test_pointwise_and_reduction_kernels_make_no_lower_bound():
    compiled = summary_of("mi300x_compiled_block_inference.json.gz")
    assert compiled["phases"]["forward"]["complete"] and not compiled["uncounted"]
    assert len([row for row in compiled["operators"] if row["name"].startswith("triton_")]) == 4


def test_a_gpu_trace_without_kernels_never_shows_gpu_time(tmp_path):
    summary = edited(MLP, lambda event: event.get("cat") != "kernel", tmp_path)
    forward = summary["phases"]["forward"]
    assert (summary["timer"], forward["flops_per_s"], forward["kernels"]) == ("cpu", None, None)
    assert forward["flops"] == shared_json(EXPECTED)[MLP]["flops_by_pass"]["other"]
    assert "host-time-only" in finding_ids(summary)


def test_a_step_without_kernels_stays_out_of_the_rates(tmp_path):
    events = raw(CHECKPOINTED)["traceEvents"]
    step = next(it for it in events if it["name"] == "ProfilerStep#16" and it["cat"] == "user_annotation")
    launches = [it for it in events if it.get("cat") == "cuda_runtime" and 0 <= it["ts"] - step["ts"] <= step["dur"]]
    lost = {launch["args"]["correlation"] for launch in launches}
    summary = edited(
        CHECKPOINTED, lambda it: it.get("cat") != "kernel" or it["args"]["correlation"] not in lost, tmp_path
    )
    assert summary["steps"] == [15, 17]
    assert (
        summary["phases"]["forward"]["flops"] == shared_json(EXPECTED)[CHECKPOINTED]["flops_by_pass"]["other"] // 3 * 2
    )
    assert "steps-without-kernels" in finding_ids(summary)


def as_live_event(event):
    """An event of a file as Kineto hands it over in memory, with our marks in place of the author's."""
    name, category, args = event["name"], event["cat"], event.get("args", {})
    if name.startswith("ProfilerStep#"):
        name = mark_name(Kind.STEP, "2")
    elif name.startswith("nn.Module: "):
        name = mark_name(Kind.LAYER, name.removeprefix("nn.Module: "))
    elif name.endswith(":67-67"):
        name = mark_name(Kind.PHASE, "forward")
    elif name.startswith("Optimizer.step#"):
        name = mark_name(Kind.PHASE, "optimizer")
    values = {
        "name": name,
        "start_ns": round(event["ts"] * 1000),
        "duration_ns": round(event["dur"] * 1000),
        "device_type": DeviceType.CUDA if category == "kernel" or category.startswith("gpu_") else DeviceType.CPU,
        "device_resource_id": event["tid"],
        "is_user_annotation": category.endswith("user_annotation"),
        "correlation_id": args.get("correlation", args.get("External id", 0)),
        "end_thread_id": 1,
        "sequence_nr": args.get("Sequence number", -1),
        "fwd_thread_id": args.get("Fwd thread id", 0),
        "shapes": args.get("Input Dims"),
        "dtypes": args.get("Input type"),
        "concrete_inputs": [None] * len(args.get("Input Dims", ())),
    }
    return SimpleNamespace(**{key: lambda value=value: value for key, value in values.items()})


def test_the_live_reader_joins_a_real_gpu_trace():
    events = [it for it in raw(MLP)["traceEvents"] if it["ph"] == "X" and it["cat"] != "Trace"]
    events = [it for it in events if it["cat"] != "python_function" or it["name"].startswith("nn.Module")]
    (step,), _ = reduce_trace(TraceReader(on_device=True).read(map(as_live_event, events)), host_time=False)

    expected = shared_json(EXPECTED)[MLP]
    phases = {phase: total(rows.values()) for phase, rows in step.layers.items()}
    assert total(phases.values()).kernels == expected["kernel_count"]
    for phase in ("backward", "optimizer"):
        assert phases[phase].time_ns == round(expected["kernels_by_pass"][phase]["time_us"] * 1000)
    assert phases["forward"].flops == expected["flops_by_pass"]["other"]
    for name, times in shared_json("traces/expected_layers.json")[MLP].items():
        assert step.layers["backward"][name].time_ns == round(times["backward_us"] * 1000)
    assert (
        sum(copies.count for copies in step.copies.values())
        == expected["memcpy"]["count"] + expected["memset"]["count"]
    )


def messages(summary):
    return {finding["id"]: finding["message"] for finding in summary["findings"]}


def test_a_trace_of_2021_has_its_backward():
    summary = summary_of("awkward/v100_resnet50_2021_train.json.gz")
    assert summary["phases"]["backward"]["time_s"] == microseconds(387_328)  # the kernels of autograd's thread
    assert sum(cost["time_s"] for cost in summary["phases"].values()) == microseconds(594_868)
    (convolutions,) = (row for row in summary["operators"] if row["name"] == "aten::cudnn_convolution_backward")
    assert (convolutions["phase"], convolutions["cost"]["flops"]) == ("backward", None)
    assert "has shapes" in messages(summary)["no-shapes"] and "record_shapes" not in messages(summary)["no-shapes"]


def test_a_trace_with_no_steps_that_waits_for_data_is_input_bound():
    name = "awkward/rtx2080ti_resnet_no_steps_train.json.gz"
    fetches = [event for event in raw(name)["traceEvents"] if event["name"].startswith("enumerate(")]
    _workers_starting, *waits_s = (event["dur"] / 1e6 for event in sorted(fetches, key=lambda event: event["ts"]))
    summary = summary_of(name)
    assert summary["profiled_step_time_s"] == pytest.approx(14.5, abs=0.05)
    first = summary["findings"][0]
    assert first["id"] == "input-bound" and 0.8 * sum(waits_s) < first["saves_s"] < sum(waits_s)


def test_the_work_of_steps_before_the_trace_is_in_no_step():
    summary, expected = summary_of(CHECKPOINTED), shared_json(EXPECTED)[CHECKPOINTED]
    assert summary["profiled_step_time_s"] == pytest.approx(18.9e-3, abs=0.1e-3)
    assert summary["timeline"]["duration_s"] == pytest.approx(18.9e-3, abs=0.1e-3)
    assert summary["phases"]["communication"]["time_per_step_s"] == pytest.approx(15.7e-3, abs=0.05e-3)
    assert summary["device"]["busy_s"] * 1e6 == pytest.approx(expected["gpu_busy_with_launch_us"], abs=0.1)
    assert {row["name"] for row in summary["collectives"]} == {"all_reduce", "broadcast"}


def test_earlier_work_may_run_among_the_first_steps_on_other_streams():
    name = "a100_recsys_cuda_graphs_train.json.gz"
    on_the_host = [event["dur"] for event in raw(name)["traceEvents"] if event["name"].startswith("ProfilerStep#")]
    assert summary_of(name)["profiled_step_time_s"] * 1e6 == pytest.approx(sum(on_the_host) / 5, rel=0.01)


def test_a_findings_share_is_of_the_step_time_beside_it():
    summary = summary_of(CHECKPOINTED)
    exposed_s, step_s = summary["exposed_communication_s"] / 3, summary["profiled_step_time_s"]
    assert 3 * step_s >= shared_json(EXPECTED)[CHECKPOINTED]["gpu_busy_with_launch_us"] / 1e6
    quoted = f"{exposed_s * 1e3:.1f} ms, {exposed_s / step_s:.0%} of a {step_s * 1e3:.1f} ms"
    assert quoted in messages(summary)["communication-bound"]


def test_what_a_trace_lacks_is_named_with_the_way_to_record_it():
    bare = summary_of("mi300x_compiled_block_inference.json.gz")
    said = messages(bare)
    assert bare["stage"] == "inference" and "no backward" in said["no-backward"]
    assert "with_stack=True" in said["no-layers"] and "profile_memory=True" in said["no-peak-memory"]
    assert "prof.step()" in said["no-steps"] and 'record_function("forward")' in said["forward-inferred"]
    assert not any("blocks one by one" in message for message in said.values())
    assert summary_of(MLP)["stage"] == "fit" and not {"no-layers", "no-backward"} & finding_ids(summary_of(MLP))
    assert "no-peak-memory" not in finding_ids(summary_of("h100_qwen05b_inference.json.gz"))
