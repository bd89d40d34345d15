"""The cause of each idle gap, and the findings that kernels' names and order give, in built and published traces."""

import functools

import pytest

from lightning_gpuprof import load
from tests.support.built_traces import event, item, kernel, summary_of
from tests.support.planted import advice_in
from tests.support.reference import keys_of, shared, shared_json

AWKWARD = ["awkward/v100_resnet50_2021_train.json.gz", "awkward/rtx2080ti_resnet_no_steps_train.json.gz"]


def idle_us(summary):
    return {row["cause"]: round(row["idle_s"] * 1e6) for row in summary["stalls"]}


def test_each_gap_has_the_cause_that_kept_the_host():
    summary = summary_of(
        [
            event("user_annotation", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 0, 3000),
            *kernel(3010, 3015, 3100),  # 15 us after the batch came
            event("cuda_runtime", "cudaMemcpyAsync", 3100, 3400, correlation=1),
            event("gpu_memcpy", "Memcpy HtoD (Pageable -> Device)", 3400, 3500, thread=7, correlation=1),
            event("user_annotation", "compile_inner (dynamo_timed)", 3500, 8500),
            event("cpu_op", "c10d::barrier", 8500, 9200),
            *kernel(9220, 9225, 9300),  # 25 us after the barrier
            *kernel(11295, 11300, 12000),  # 2 ms of something else
        ],
        step_us=12000,
    )
    assert idle_us(summary) == {
        "data": 3000,
        "launch": 40,
        "copy": 300,
        "compile": 5000,
        "communication": 700,
        "other": 2000,
    }
    longest = sorted(summary["timeline"]["gaps"], key=lambda gap: -gap["duration_s"])[:2]
    assert [(gap["cause"], gap["start_s"]) for gap in longest] == [("compile", 0.0035), ("data", 0)]


def test_a_synchronisation_is_blamed_for_no_more_than_the_lead_that_it_cost():
    """The host waits for 2 ms, and then needs 5 ms for the next launch. The restart is allowed 100 us."""
    summary = summary_of([*kernel(1, 1, 3000), *item(1000, 3000), *kernel(8000, 8000, 9000)], step_us=9000)
    assert idle_us(summary) == {"sync": 2100, "other": 2900, "launch": 1}
    saves_s = {finding["id"]: finding["saves_s"] for finding in advice_in(summary)}
    assert saves_s == pytest.approx({"host-sync": 2000e-6, "host-work": 5000e-6})


def test_one_cheap_synchronisation_in_a_step_is_listed_and_gets_no_advice():
    summary = summary_of([*kernel(1, 1, 99000), *item(1000, 99000), *kernel(99050, 99050, 100000)], step_us=100000)
    assert idle_us(summary) == {"sync": 50, "launch": 1}
    assert advice_in(summary) == []


@pytest.mark.parametrize(
    "stack",
    [
        [
            event("python_function", "train.py(3): <module>", 0, 9000),
            event("python_function", "my model/net.py(12): forward", 900, 3100),
            event("python_function", "torch/_tensor.py(1100): __format__", 950, 3050),
            event("python_function", "<built-in method item of Tensor object at 0x7f>", 990, 3010),
            *item(1000, 3000),
        ],
        item(
            1000,
            3000,
            **{"Call stack": "torch/tensor.py(9): __format__;my model/net.py(12): forward;train.py(3): <module>"},
        ),
    ],
    ids=["python functions", "call stack"],
)
def test_a_trace_with_stacks_names_the_users_innermost_frame(stack):
    summary = summary_of([*kernel(1, 1, 3000), *stack, *kernel(8000, 8000, 9000)], step_us=9000)
    assert [row["source"] for row in summary["stalls"] if row["cause"] == "sync"] == ["my model/net.py:12"]


def linear(outputs, dtype, name="gemm"):
    shapes = {"Input Dims": [[10001, 512], [512, outputs]], "Input type": [dtype] * 2} if outputs else {}
    return summary_of([event("cpu_op", "aten::mm", 0, 10, **shapes), *kernel(5, 5, 5000, name)], step_us=5000)


@pytest.mark.parametrize(
    ("outputs", "dtype", "name", "ids"),
    [
        (1001, "c10::Half", "gemm", ["unaligned-shapes"]),
        (1000, "c10::Half", "gemm", []),  # the number of rows is odd in all of these
        (10, "c10::Half", "gemm", []),
        (1001, "float", "gemm", ["fp32-products"]),
        (None, None, "cutlass_75_tensorop_f16_s1688gemm_f16_128x256_tn_align1", ["unaligned-shapes"]),
        (None, None, "cutlass_80_tensorop_s1688gemm_256x64_16x4_nn_align4", []),  # TF32
        (None, None, "cutlass_80_simt_sgemm_128x64_8x5_nn_align1", ["fp32-products"]),
        (
            None,
            None,
            "sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize32x32x8_stage3_warpsize1x2x1_ffma",
            ["fp32-products"],
        ),
        (None, None, "ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_stages_32x5_tn", []),
    ],
)
def test_a_matmuls_shapes_or_its_kernels_name_tell_what_slows_it(outputs, dtype, name, ids):
    assert [finding["id"] for finding in advice_in(linear(outputs, dtype, name))] == ids


@pytest.mark.parametrize(
    ("operator", "shapes", "name", "ids"),
    [
        ("aten::convolution", [[8, 64, 56, 56]], "nchwToNhwcKernel", ["layout-conversions"]),
        ("aten::convolution", [[8, 64, 3000]], "nchwToNhwcKernel", []),
        ("aten::bmm", [[96, 197, 64], [96, 64, 197]], "cutlass_80_tensorop_f16_s16816gemm_f16_tn_align1", []),
    ],
    ids=["images", "sequences have no channels last", "a sequence's length is no size to pad"],
)
def test_slow_kernels_are_advice_only_where_there_is_a_change_to_make(operator, shapes, name, ids):
    call = event("cpu_op", operator, 0, 10, **{"Input Dims": shapes, "Input type": ["c10::Half"] * len(shapes)})
    summary = summary_of([call, *kernel(5, 5, 5000, name)], step_us=5000)
    assert [finding["id"] for finding in advice_in(summary)] == ids


@functools.cache
def published(name):
    return load(shared(f"traces/{name}")).to_dict()


@pytest.mark.parametrize("name", [*keys_of("traces/expected.json"), *AWKWARD])
def test_stalls_and_busy_time_add_up_to_the_step(name):
    summary = published(name)
    step_s, timeline = summary["profiled_step_time_s"], summary["timeline"]
    idle_s = sum(row["idle_s"] for row in summary["stalls"])
    assert idle_s + summary["device"]["busy_s"] == pytest.approx(step_s * len(summary["steps"]))
    assert all(0 < finding["saves_s"] <= step_s for finding in advice_in(summary) if finding["saves_s"] is not None)
    parts, reached = sorted(timeline["device"] + timeline["gaps"], key=lambda part: part["start_s"]), 0
    for part in parts:
        assert part["start_s"] == pytest.approx(reached, abs=1e-12) and part.get("idle_s", 0) <= part["duration_s"]
        reached += part["duration_s"]
    assert reached == pytest.approx(timeline["duration_s"]) and len(parts) + len(timeline["host"]) < 400


def test_a_real_transformer_gets_its_four_faults():
    name = "a100_transformer_lm_train.sqlite.xz"
    summary, figures = published(name), shared_json("traces/expected.json")[name]
    found = {finding["id"]: finding["message"] for finding in advice_in(summary)}
    assert list(found) == ["fp32-products", "unfused-optimizer", "launch-bound", "unfused-attention"]
    idle_ms = summary["profiled_step_time_s"] * 1e3 - figures["gpu_busy_us"] / 1e3
    assert f"waits {idle_ms:.1f} ms for their launches" in found["launch-bound"]
    assert f"in {111 * 16:,} kernels" in found["unfused-optimizer"]  # 9 parameters in each of 12 layers, and 3 more
    assert "over 512 positions" in found["unfused-attention"]


def test_a_real_resnet_gets_its_layout_conversions():
    assert "layout-conversions" in {
        row["id"] for row in advice_in(published("a100_resnet50_ddp_noshapes_train.json.gz"))
    }


def test_a_layer_whose_kernels_are_unknown_is_not_called_slow():
    layer = event("python_function", "nn.Module: QuantizedLinear_0", 0, 100)
    events = [layer, event("cpu_op", "mine::gemm", 1, 10), *kernel(5, 5, 5000)]
    assert advice_in(summary_of(events, step_us=5000)) == []
