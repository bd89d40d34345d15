"""Advice on the model's kernels, layers and memory, on made-up records whose every figure is known."""

import pytest
from msgspec import structs

from lightning_gpuprof.analysis.attribution.places import INDUCTOR
from lightning_gpuprof.analysis.totals.job import rank_total
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.summary import summarize
from lightning_gpuprof.schema.diagnosis import CompileEvent, Pattern
from lightning_gpuprof.schema.memory import Moment, Peak, Saving
from lightning_gpuprof.schema.records import FORMAT_VERSION, Cycle, Header, Layer, Load, Model, Period, Step, Work

MS, GB, TERA = 10**6, 10**9, 10**12
A100 = Header(FORMAT_VERSION, "run", "kernels", device="NVIDIA A100-SXM4-80GB", gpu=True)
T4 = structs.replace(A100, device="Tesla T4")
# 70% of the A100's data sheet.
FLOAT32, TF32, HALF, BANDWIDTH = (0.7 * peak for peak in (19.5e12, 156e12, 312e12, 2039e9))


def advice(*records, header=A100):
    run = RankRun.from_records([header, *records])
    return {one.id: one for one in summarize(run, [rank_total(run)]).findings if one.level == "advice"}


def matmuls(ms, flops=TERA, dtype="bfloat16"):
    return Work(flops, time_ns=ms * MS, counted_ns=ms * MS, kernels=1, dtype_flops={dtype: flops})


def plain(ms, **fields):
    return Work(time_ns=int(ms * MS), kernels=1, **fields)


def step(forward=None, recompute=None, number=0, **fields):
    """The GPU is never idle."""
    layers = {"forward": forward or {"net": matmuls(100)}} | ({"recompute": recompute} if recompute else {})
    busy_ns = sum(work.time_ns for rows in layers.values() for work in rows.values())
    return Step(number, wall_ns=busy_ns, busy_ns=busy_ns, layers=layers, **fields)


def test_half_precision_saves_the_matmuls_time_less_what_tensor_cores_take():
    layers = {"net": matmuls(60, dtype="float32"), "norm": plain(40)}
    finding = advice(step(layers))["fp32-products"]
    assert finding.saves_s == pytest.approx(0.060 - TERA / HALF)
    assert "They take 60.0 ms. In bfloat16, their 1.00 TFLOP take 4.58 ms at 70%" in finding.message
    assert "TF32" in finding.message


def test_thin_matmuls_save_only_their_arithmetic():
    finding = advice(step({"net": matmuls(100, TERA // 10, "float32")}))["fp32-products"]
    assert finding.saves_s == pytest.approx(TERA / 10 / FLOAT32 - TERA / 10 / HALF)
    assert advice(step({"net": matmuls(100, TERA // 100, "float32")})) == {}


@pytest.mark.parametrize("dtype", ["float32", "tf32"])
def test_a_gpu_without_bfloat16_and_tf32_is_told_to_scale_its_gradients(dtype):
    message = advice(step({"net": matmuls(100, dtype=dtype)}), header=T4)["fp32-products"].message
    assert "GradScaler" in message and "TF32" not in message


def test_no_advice_on_tensor_cores_without_evidence():
    assert advice(step({"net": matmuls(100, dtype="tf32")})) == {}
    for header in (Header(FORMAT_VERSION, "run", "cpu", device="CPU"), structs.replace(A100, device="Unheard of")):
        assert advice(step({"net": matmuls(100, dtype="float32")}), header=header) == {}


@pytest.mark.parametrize(("caller", "fires"), [("", True), ("peft", True), ("transformers", False)])
def test_float32_in_a_mixed_run_is_advice_unless_a_library_chose_it(caller, fires):
    model = Model({"block": Layer("Block", library=caller), "block.gate": Layer("Linear", library="torch")})
    found = advice(model, step({"block": matmuls(50, 10 * TERA), "block.gate": matmuls(60, dtype="float32")}))
    assert list(found) == ["fp32-products"] * fires
    assert not fires or found["fp32-products"].saves_s == pytest.approx(0.060 - TERA / HALF)


@pytest.mark.parametrize(
    ("dtype", "moved_bytes", "aligned_s"),
    [("bfloat16", GB, TERA / HALF), ("tf32", GB, TERA / TF32), ("bfloat16", 20 * GB, 20 * GB / BANDWIDTH)],
)
def test_aligned_matmuls_are_bound_by_their_own_dtype_or_by_memory(dtype, moved_bytes, aligned_s):
    pattern = Pattern("unaligned", "net", 30 * MS, TERA, size=50257, moved_bytes=moved_bytes, dtype=dtype)
    finding = advice(step(patterns=[pattern]))["unaligned-shapes"]
    assert finding.saves_s == pytest.approx(0.030 - aligned_s, rel=1e-3) and "50,304" in finding.message


def test_unaligned_matmuls_that_are_fast_anyway_get_no_advice():
    assert advice(step(patterns=[Pattern("unaligned", "net", 5 * MS, TERA, size=50257, dtype="bfloat16")])) == {}


@pytest.mark.parametrize(
    ("attention", "supports_sdpa", "way"),
    [
        (Layer("Attention", definition="net.py:3"), None, "Call F.scaled_dot_product_attention"),
        (Layer("LlamaAttention", library="transformers"), True, 'attn_implementation="sdpa"'),
        (Layer("BloomAttention", library="transformers"), False, None),
        (Layer("WindowAttention", library="torchvision"), None, None),
        (Layer("MultiheadAttention", library="torch", source="net.py:9"), None, "need_weights=False"),
        (Layer("MultiheadAttention", library="torch"), None, None),
    ],
)
def test_unfused_attention_names_the_switch_that_its_user_has(attention, supports_sdpa, way):
    model = Model({"": Layer("Model", supports_sdpa=supports_sdpa), "net": attention})
    found = advice(model, step(patterns=[Pattern("attention", "net", 30 * MS, TERA, size=512, dtype="bfloat16")]))
    assert list(found) == ["unfused-attention"] * bool(way)
    for finding in found.values():
        assert way in finding.message and finding.saves_s == pytest.approx(0.030 - TERA / HALF)


def test_channels_last_is_advised_for_the_tensors_axes_and_not_beside_group_norm():
    volumes = [Pattern("layout", "net", 10 * MS, count=4, size=5)]
    finding = advice(step(patterns=volumes))["layout-conversions"]
    assert "torch.channels_last_3d" in finding.message and finding.saves_s == pytest.approx(0.010)
    assert advice(step(patterns=volumes, operators={"forward": {"aten::group_norm": plain(1)}})) == {}


LAYERS = Model({"": Layer("Net"), "big": Layer("Conv2d"), "thin": Layer("Linear")} | dict.fromkeys("ab", Layer("Norm")))
LOSS = [Pattern("operator", row, 90 * MS, operator="aten::cdist") for row in ("", "(outside modules)")]


def test_slow_layers_are_named_with_no_saving():
    finding = advice(LAYERS, step({"big": matmuls(70), "a": plain(10), "b": plain(20)}))["slow-layers"]
    assert finding.message.startswith("2 Norm layers, led by b, take 30% of the model's time for none of its FLOPs")
    assert finding.saves_s is None


@pytest.mark.parametrize(("row", "layer"), [("", ""), ("(outside modules)", None)])
@pytest.mark.parametrize("fused", [{}, {"forward": {"big.0 | big.1": plain(1)}}], ids=["eager", "compiled"])
def test_a_slow_loss_is_named_with_its_operators(row, layer, fused):
    made = step({"big": matmuls(2), row: plain(98, uncounted=1)}, patterns=LOSS, fused=fused)
    finding = advice(LAYERS, made)["slow-layers"]
    assert "98% of the model's time, above all in aten::cdist." in finding.message and finding.layer == layer


@pytest.mark.parametrize(
    "made",
    [
        step({"big": matmuls(80), "a": plain(20)}),
        step({"big": matmuls(60), "thin": matmuls(40, TERA // 100)}),
        step({"big": matmuls(60), "": plain(40)}),
        step({"big": matmuls(60), "a": plain(40, uncounted=1)}),
        step({"big": matmuls(40), "a": plain(60)}, compiled=["a"]),
        step({"big": matmuls(9), "(outside modules)": plain(91)}, operators={"forward": {INDUCTOR: plain(91)}}),
        step({"(outside modules)": plain(100)}),
    ],
    ids=["norms", "adapters", "an ordinary loss", "hidden matmuls", "compiled", "compiled loss", "no layers"],
)
def test_layers_that_are_not_called_slow(made):
    assert advice(LAYERS, made) == {}


def test_a_layer_whose_weights_go_through_an_unknown_kernel_is_not_called_slow():
    model = Model({"quantized": Layer("QuantLinear", param_bytes=GB), "big": Layer("Linear")})
    assert advice(model, step({"big": matmuls(10), "quantized": plain(90, uncounted=1)})) == {}


@pytest.mark.parametrize(
    ("usual", "disturbed"),
    [
        ({"big": plain(0.1), "a": plain(0.2)}, {"a": plain(9)}),
        ({"big": matmuls(60), "thin": matmuls(40)}, {"thin": structs.replace(matmuls(40), time_ns=400 * MS)}),
        ({"big": matmuls(40), "": matmuls(60)}, {"": matmuls(900)}),
    ],
    ids=["a model too fast for advice", "a layer of matmuls", "a loss of matmuls"],
)
def test_time_that_does_not_recur_makes_no_layer_slow(usual, disturbed):
    steps = [step(usual | disturbed, number=0), step(usual | disturbed, number=1)]
    assert "slow-layers" in advice(LAYERS, *steps)
    assert "slow-layers" not in advice(LAYERS, *steps, step(usual, number=2))


def test_one_disturbed_step_or_call_makes_no_layer_slow():
    steps = [step({"big": matmuls(50), "a": plain(ms)}, number=number) for number, ms in enumerate([1, 200, 1])]
    assert "slow-layers" not in advice(LAYERS, *steps)
    equal = {f"blocks.{index}": plain(40 if index == 7 else 0.1) for index in range(60)}
    assert advice(Model(dict.fromkeys(equal, Layer("Norm"))), step({"stem": matmuls(50), **equal})) == {}


def test_a_late_layer_in_no_optimizer_is_spared_only_the_gradient_of_its_weight():
    def linear(name, **fields):
        return Layer("Linear", 8, 8, grad_bytes=32, trainable={"weight": f"{name}.weight"}, **fields)

    made = step(layer_calls={"first": 1, "late": 1})
    made.layers["backward"] = {"late": structs.replace(matmuls(40), weight_grad_flops=TERA // 2)}
    model = Model({"first": linear("first"), "late": linear("late", unoptimized_params=8)})
    assert advice(model, made)["unused-gradients"].saves_s == pytest.approx(0.020)


def memory(gb, savings=()):
    peak = Peak(Moment("backward", None, {"other": gb * GB}), savings=list(savings), capacity_bytes=85 * GB)
    return {"peak": peak, "peak_bytes": {"backward": gb * GB}}


def checkpointed(kept_gb, **fields):
    """A peak of 11 GB. Recomputation takes 25 ms, and leaves `kept_gb` for backward."""
    return step(recompute={"net.0": plain(25, net_bytes=kept_gb * GB)}, **memory(11), **fields)


def of_library(library):
    return Model({"net": Layer("Model", library=library), "net.0": Layer("Linear", library="torch")})


@pytest.mark.parametrize(
    ("library", "switch"),
    [("", "torch.utils.checkpoint"), ("transformers", "gradient_checkpointing=False"), ("timm", "set_grad_check")],
)
def test_needless_checkpointing_saves_the_recomputation(library, switch):
    finding = advice(of_library(library), checkpointed(20))["needless-checkpointing"]
    assert finding.saves_s == pytest.approx(0.025)
    assert "at most about 31.0 GB" in finding.message and switch in finding.message


def test_checkpointing_that_may_be_needed_or_has_no_switch_gets_no_advice():
    assert advice(checkpointed(50)) == {}
    assert advice(checkpointed(20, compiled=["net"])) == {}
    assert advice(of_library("reversible"), checkpointed(20)) == {}


@pytest.mark.parametrize(("other_size", "fires"), [(100, True), (200, False)])
def test_checkpointing_may_be_needed_for_longer_batches_than_the_recorded_one(other_size, fires):
    others = Cycle(0, 1, 125 * MS, load=Load(size=other_size))
    assert ("needless-checkpointing" in advice(others, checkpointed(20, load=Load(size=100)))) == fires


def test_the_cheapest_way_down_is_the_first_of_the_list():
    savings = [Saving(["fused-optimizer"], 2 * GB), Saving(["checkpointing"], 30 * GB, ["layers.*"])]
    message = advice(step(**memory(80, savings)))["memory-tight"].message
    assert "The cheapest way down is a fused optimizer: about 2.00 GB less." in message
    assert "use checkpointing layers.*: about 30.0 GB less. Checkpointed blocks run their forward twice." in message


@pytest.mark.parametrize(("compiled_in", "fires"), [(2, False), (18, True)])
def test_a_few_shapes_that_were_compiled_early_need_no_mending(compiled_in, fires):
    periods = [Period(index, 1, {"steps": 100 * MS}) for index in range(20)]
    periods[compiled_in] = Period(compiled_in, 1, {"compilation": 100 * MS}, unusual_steps={"compilation": 1})
    event = CompileEvent("recompile", "tensor 'x' size mismatch at index 1", "forward", count=3)
    assert ("recompiles" in advice(*periods, step(compile_events=[event]))) == fires


@pytest.mark.parametrize("at_limit", [False, True])
def test_a_librarys_own_guard_is_advice_only_at_the_limit(at_limit):
    event = CompileEvent("recompile", "self.layer_idx == 0", "forward", count=7, at_limit=at_limit, in_library=True)
    found = advice(step(compile_events=[event]))
    assert ["recompile_limit" in finding.message for finding in found.values()] == [True] * at_limit
