"""Each rule, where it fires and where it stays quiet. Times are made up or come from recorded traces."""

import re
from collections import OrderedDict

import pytest
import torch
from msgspec import structs
from torch import nn

from lightning_gpuprof import estimate, load
from lightning_gpuprof.analysis.totals.build_summary import summarize
from lightning_gpuprof.analysis.totals.job import rank_total
from lightning_gpuprof.analysis.totals.rank_run import Run
from lightning_gpuprof.schema.records import FORMAT_VERSION, Cycle, Header, Layer, Model, Progress, Step, Work
from tests.support.cases import build, case_of, train_only
from tests.support.reference import shared, shared_json
from tests.support.training import profile_step

MS = 1_000_000
A100 = Header(FORMAT_VERSION, "run", "kernels", device="NVIDIA A100-SXM4-80GB", gpu=True)
CPU = Header(FORMAT_VERSION, "run", "cpu", device="CPU")


def advice_in(summary):
    return {finding["id"]: finding["message"] for finding in summary["findings"] if finding["level"] == "advice"}


def advice(*records, header=A100, unprofiled_ms=100):
    cycles = [Cycle(0, 1, unprofiled_ms * MS)] if unprofiled_ms else []
    run = Run.from_records([header, *cycles, *records])
    return {one.id: one.message for one in summarize(run, [rank_total(run)]).findings if one.level == "advice"}


def work(ms, flops=10**9, dtype="bfloat16", kernels=50, matmul_ms=None):
    counted_ms = ms if matmul_ms is None else matmul_ms
    return Work(flops, ms * MS, counted_ms * MS if flops else 0, kernels, dtype_flops={dtype: flops} if flops else {})


def step(busy_ms=95, wait_ms=0, wall_ms=100, gpu=True, forward=None, **fields):
    layers = {"forward": forward or {"net": work(busy_ms)}}
    busy_ns = busy_ms * MS if gpu else None
    return Step(0, wall_ns=wall_ms * MS, phase_wall_ns={"data": wait_ms * MS}, layers=layers, busy_ns=busy_ns, **fields)


def with_collectives(ms, exposed_ms, **fields):
    made = step(exposed_communication_ns=exposed_ms * MS, **fields)
    made.layers["communication"] = {"(communication)": work(ms, flops=0, kernels=2)}
    return made


def test_a_healthy_run_gets_no_advice():
    assert advice(step()) == {}


@pytest.mark.parametrize("header", [A100, CPU])
def test_input_bound(header):
    found = advice(step(busy_ms=35, wait_ms=60, gpu=header.gpu), header=header)
    assert list(found) == ["input-bound"]
    assert (
        "60.0 ms for data, 60% of a 100 ms profiled step" in found["input-bound"]
        and "num_workers" in found["input-bound"]
    )


def test_input_bound_when_the_workers_caught_up_during_profiling():
    slow = step(busy_ms=35, workers=2, worker_batches=1, worker_ns=190 * MS)
    assert "a batch every 95.0 ms" in advice(slow)["input-bound"]
    assert advice(structs.replace(slow, workers=8)) == {}


def test_a_wait_that_costs_nothing_is_not_input_bound():
    assert advice(step(busy_ms=35, wait_ms=10)) == {}
    assert advice(step(busy_ms=95, wait_ms=60, wall_ms=160)) == {}  # unprofiled, queued kernels cover it
    assert advice(step(busy_ms=35, wait_ms=2000, wall_ms=2100)) == {}  # workers starting up


def test_the_data_phases_own_operators_are_not_work_on_the_model():
    made = step(busy_ms=35, wait_ms=60, gpu=False)
    made.layers["data"] = {"(data)": work(60, flops=0)}
    assert "input-bound" in advice(made, header=CPU)


def tiny_kernels(busy_ms, **fields):
    return step(busy_ms, forward={"net": work(busy_ms, kernels=4000)}, **fields)


def test_launch_bound():
    message = advice(tiny_kernels(20))["launch-bound"]
    assert "20.0 ms of a 100 ms step, in 4,000 kernels that average 5.00 us" in message and "compile" in message
    assert advice(tiny_kernels(20), unprofiled_ms=None)["launch-bound"].startswith("Probably")


def test_not_launch_bound():
    assert advice(tiny_kernels(20), unprofiled_ms=22) == {}  # idle only while profiled
    assert advice(tiny_kernels(50), unprofiled_ms=None) == {}
    assert advice(step(busy_ms=20)) == {}  # long kernels
    assert list(advice(tiny_kernels(20, wait_ms=70))) == ["input-bound"]
    assert advice(tiny_kernels(20), header=structs.replace(A100, timer="events")) == {}
    assert advice(tiny_kernels(20, gpu=False), header=CPU) == {}


def test_communication_bound():
    assert "40.0 ms, 40%" in advice(with_collectives(50, exposed_ms=40))["communication-bound"]


@pytest.mark.parametrize(("unprofiled_ms", "saves_ms"), [(100, 40), (70, 70 - 55)])
def test_communication_saves_no_more_than_the_step_has_beside_compute(unprofiled_ms, saves_ms):
    run = Run.from_records(
        [A100, Cycle(0, 1, unprofiled_ms * MS), with_collectives(50, exposed_ms=40, busy_ms=55 + 40)]
    )
    (finding,) = (one for one in summarize(run, [rank_total(run)]).findings if one.id == "communication-bound")
    assert finding.saves_s == pytest.approx(saves_ms / 1e3)


def test_a_window_of_updates_alone_does_not_lower_what_communication_saves():
    update = with_collectives(40, exposed_ms=40, forward={"net": work(50)}, busy_ms=120, wall_ms=120, updates=1)
    update.layers["optimizer"] = {"(optimizer)": work(30, flops=0)}
    run = Run.from_records([A100, Cycle(0, 2, (50 + 120) * MS), update, Progress(False, steps_per_update=2)])
    (finding,) = (one for one in summarize(run, [rank_total(run)]).findings if one.id == "communication-bound")
    assert finding.saves_s == pytest.approx(0.040 / 2)


def test_hidden_or_rare_communication_is_not_a_bound():
    assert advice(with_collectives(50, exposed_ms=5)) == {}
    update_and_plain_step = with_collectives(50, exposed_ms=40, updates=1), step(exposed_communication_ns=0)
    assert "communication-bound" in advice(*update_and_plain_step, Progress(False, steps_per_update=2))
    assert advice(*update_and_plain_step, Progress(False, steps_per_update=16)) == {}


def test_the_largest_stall_comes_first():
    both = ["input-bound", "communication-bound"]
    assert list(advice(with_collectives(20, 20, busy_ms=40, wait_ms=50))) == both
    assert list(advice(with_collectives(50, 50, busy_ms=70, wait_ms=28))) == both[::-1]


def in_dtype(dtype, **fields):
    return step(forward={"net": work(95, dtype=dtype, **fields)})


def test_float32_matmuls():
    message = advice(in_dtype("float32"))["fp32-products"]
    assert "100% of the FLOPs" in message and "312 TFLOP/s in bfloat16" in message and "TF32" in message
    message = advice(in_dtype("float32"), header=structs.replace(A100, device="Tesla T4"))["fp32-products"]
    assert '"16-mixed"' in message and "TF32" not in message
    assert "fp32-products" in advice(in_dtype("tf32"), header=structs.replace(A100, device="Tesla T4"))  # it has none


def test_no_advice_on_tensor_cores_without_evidence():
    assert advice(in_dtype("tf32")) == {}
    assert advice(in_dtype("float32", matmul_ms=2)) == {}
    assert advice(in_dtype("float32"), header=CPU) == {}
    assert advice(in_dtype("float32"), header=structs.replace(A100, device="Unheard of", peak_tflops=100)) == {}


LAYERS = Model({"big": Layer("Conv2d"), "thin": Layer("Conv2d"), "a": Layer("Norm"), "b": Layer("Norm")})


def test_slow_layers():
    norms = {"big": work(70), "a": work(10, flops=0), "b": work(20, flops=0)}
    message = advice(LAYERS, step(forward=norms))["slow-layers"]
    assert message.startswith("2 Norm layers, led by b, take 30% of the model's time for none") and "fuse" in message
    message = advice(LAYERS, step(forward={"big": work(60, flops=98), "thin": work(40, flops=2)}))["slow-layers"]
    assert message.startswith("thin (Conv2d) takes 40% of the model's time for 2.0%") and "batches" in message


def test_layers_are_not_called_slow_without_evidence():
    assert advice(LAYERS, step(forward={"big": work(60, flops=80), "thin": work(40, flops=20)})) == {}
    assert advice(LAYERS, step(forward={"big": work(90), "a": work(10, flops=0)})) == {}
    assert advice(LAYERS, step(forward={"big": work(60), "a": Work(time_ns=40 * MS, uncounted=1)})) == {}
    host_only = structs.replace(A100, timer="cpu")
    assert advice(LAYERS, step(forward={"big": work(60), "a": work(40, flops=0)}, gpu=False), header=host_only) == {}


def estimated(model, data):
    return advice_in(estimate(model, lambda: model(data).sum()).to_dict())


def stack(*trainable):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(5)))
    train_only(model, lambda name: name.startswith(trainable))
    return model


def test_backward_depth_names_the_parameter_that_forces_it():
    # Of five matmuls, three are input gradients of layers 2 to 4; the frozen ones have two of them.
    message = estimated(stack("1", "4"), torch.ones(2, 8))["backward-depth"]
    assert "the last 4 of 5 layers, down to the trainable 1.weight: frozen layers take 40%" in message
    assert (
        "all 5 layers, down to the trainable 0.bias" in estimated(stack("0.bias"), torch.ones(2, 8))["backward-depth"]
    )


def test_backward_depth_blames_an_input_that_requires_a_gradient_where_that_costs_much():
    assert "the trainable 1.weight" in estimated(stack("1"), torch.ones(2, 8, requires_grad=True))["backward-depth"]
    assert "down to 0, whose input" in estimated(stack("4"), torch.ones(2, 8, requires_grad=True))["backward-depth"]


class Prompted(nn.Module):
    def __init__(self, *trainable):
        super().__init__()
        self.unused, self.own = nn.Linear(8, 8), nn.ParameterList([torch.ones(8)])
        self.body, self.early = stack(*trainable), not trainable

    def forward(self, x):
        self.unused(x)
        return self.body(x + self.own[0]) if self.early else self.body(x) * self.own[0]


def test_backward_depth_blames_a_containers_parameter_only_if_no_layer_explains_it():
    assert "the trainable own.0" in estimated(Prompted(), torch.ones(2, 8))["backward-depth"]
    assert "the trainable body.1.weight" in estimated(Prompted("1"), torch.ones(2, 8))["backward-depth"]


def test_backward_depth_explains_a_tied_head():
    case = case_of("llama/head_tied")
    message = advice_in(profile_step(*build(case)))["backward-depth"]
    factor = case["flops"]["backward"] / case["layers"]["lm_head"]["forward"]
    assert "net.lm_head.weight is tied to net.model.embed_tokens.weight" in message and f"{factor:.1f} times" in message


@pytest.mark.parametrize("trainable", [("",), ("4",), ("2", "3", "4")])
def test_backward_that_stops_at_the_frozen_part_gets_no_advice(trainable):
    assert estimated(stack(*trainable), torch.ones(2, 8)) == {}


@pytest.mark.parametrize(
    ("frozen", "training", "tracks", "fires"),
    [(True, True, True, True), (False, True, True, False), (True, False, True, False), (True, True, False, False)],
)
def test_frozen_batchnorm(frozen, training, tracks, fires):
    norm = nn.BatchNorm1d(8, track_running_stats=tracks).requires_grad_(not frozen).train(training)
    found = estimated(nn.Sequential(norm, nn.Linear(8, 2)), torch.ones(2, 8))
    assert list(found) == ["frozen-batchnorm"] * fires
    assert not fires or found["frozen-batchnorm"].startswith("Frozen BatchNorm1d 0 is in training mode")


def published(name):
    """A real trace's advice, and the figures that other tools worked out for it."""
    return advice_in(load(shared(f"traces/{name}")).to_dict()), shared_json("traces/expected.json")[name]


def test_a_real_perceptron_is_launch_bound_in_float32():
    found, figures = published("h100_mlp_adam_train.json.gz")
    kernels, kernel_us = figures["kernel_count"], figures["kernel_time_us"]
    assert f"the GPU works for {figures['gpu_busy_us'] / 1e3:.2f} ms" in found["launch-bound"]
    assert f"{kernels} kernels that average {kernel_us / kernels:.2f} us" in found["launch-bound"]
    assert found["fp32-products"].startswith("100% of the FLOPs run in float32")
    assert figures["nccl"]["count"] == 0 and "communication-bound" not in found


def test_a_real_job_is_communication_bound():
    found, figures = published("mi300x_resnet18_ddp_checkpointed_train.json.gz")
    # What no compute hides is the time in which any kernel ran, less that of the compute kernels.
    collectives_us, compute_us = figures["nccl"]["time_us"], figures["kernel_time_us"] - figures["nccl"]["time_us"]
    exposed_us = 3 * 1e3 * float(re.search(r"take ([\d.]+) ms", found["communication-bound"])[1])  # in three steps
    assert exposed_us == pytest.approx(figures["kernel_busy_us"] - compute_us, rel=0.05)
    assert exposed_us < collectives_us
    assert next(iter(found)) == "communication-bound" and "fp32-products" not in found  # it runs in bfloat16


def test_a_real_block_that_keeps_the_gpu_busy_in_bfloat16_gets_no_advice():
    found, figures = published("mi300x_compiled_block_inference.json.gz")
    assert figures["kernel_time_us"] / figures["kernel_count"] > 1000
    assert found == {}


def unprofiled(step_ms, wait_ms):
    return Cycle(0, 1, step_ms * MS, data_wait_ns=wait_ms * MS)


@pytest.mark.parametrize("header", [A100, CPU])
def test_input_bound_rests_on_the_wait_of_the_unprofiled_steps(header):
    # Four workers deliver four batches at once, and the profiled step found its batch waiting.
    bursts = [unprofiled(1, 0)] * 3 + [unprofiled(597, 596)]
    found = advice(*bursts, step(busy_ms=1, wall_ms=3, gpu=header.gpu), header=header, unprofiled_ms=None)
    assert "waits 149 ms for data, 99% of a 150 ms step" in found["input-bound"]
    slow_only_while_profiled = step(busy_ms=35, wait_ms=60, gpu=header.gpu)
    assert advice(unprofiled(100, 1), slow_only_while_profiled, header=header, unprofiled_ms=None) == {}


def test_on_a_cpu_a_slow_profiled_step_does_not_hide_the_wait():
    assert "input-bound" in advice(unprofiled(100, 40), step(busy_ms=95, gpu=False), header=CPU, unprofiled_ms=None)


def test_a_block_is_not_blamed_for_lacking_its_childrens_flops():
    model = Model({"attention": Layer("Attention"), "attention.qkv": Layer("Linear")})
    assert advice(model, step(forward={"attention": work(87, flops=0), "attention.qkv": work(13)})) == {}


@pytest.mark.parametrize("flops", [10**6, 0])
def test_one_slow_call_among_equal_layers_is_noise(flops):
    equal = {f"blocks.{index}": Work(flops, time_ns=MS // 10) for index in range(60)}
    equal["blocks.7"].time_ns = 40 * MS
    model = Model({"stem": Layer("Conv2d")} | dict.fromkeys(equal, Layer("Linear")))
    assert advice(model, step(forward={"stem": work(50, flops=10**7), **equal})) == {}


class SoftPrompted(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.body, self.head = nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8, bias=False)
        self.head.weight = self.embedding.weight
        self.requires_grad_(False)
        self.prompt = nn.Parameter(torch.ones(2, 8))

    def forward(self, ids):
        x = self.body(torch.cat([self.prompt, self.embedding(ids)]))
        return self.head(x @ x.T @ x)


def test_with_a_soft_prompt_all_of_backward_is_in_frozen_layers():
    message = estimated(SoftPrompted(), torch.arange(4))["backward-depth"]
    assert "the trainable prompt: frozen layers take 100%" in message
    assert "soft prompt" in message and "Train only later layers" not in message


def test_advice_on_adapters_names_their_option():
    model = nn.Sequential(OrderedDict(lora_A=nn.Linear(8, 8), base=stack()))
    assert "layers_to_transform" in estimated(model, torch.ones(2, 8))["backward-depth"]
