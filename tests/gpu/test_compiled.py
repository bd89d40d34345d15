"""Layer rows inside torch.compile, with Triton's kernels and CUDA graphs."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.checkpoint import checkpoint

from lightning_gpuprof.torch_internals.inductor import wrapper_code
from tests.support.compiled import (
    MATMUL,
    MODELS,
    PASSES,
    ROWS,
    WIDTH,
    Block,
    Stack,
    check_layers,
    flops_by_layer,
    profiled,
    seconds,
    stack_flops,
    summed,
)
from tests.support.training import finding_ids, flops, rows

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def blocks(count=2):
    """Each block has one kernel that serves two layers, in each pass."""
    return Stack(*(Block(nn.Sequential(nn.Tanh(), nn.Sigmoid())) for _ in range(count))).cuda()


def loss(size=ROWS):
    return summed(torch.ones(size, WIDTH, device="cuda"))


def fused(summary):
    return {(entry["phase"], *entry["layers"]): entry["time_s"] for entry in summary["fused"]}


def check_blocks(summary, kernels=True):
    layers = rows(summary)
    assert flops_by_layer(summary) == stack_flops(2)
    assert summary["uncounted"] == []
    for phase in ("forward", "backward"):
        for between in ("blocks.0.between", "blocks.1.between"):
            assert fused(summary)[phase, f"{between}.0", f"{between}.1"] == layers[between][phase]["time_s"]
            assert layers[f"{between}.0"][phase]["time_s"] == 0
    assert len(summary["fused"]) == 4
    if kernels:
        eager = rows(profiled(blocks(), loss()))  # a real cuBLAS may take several kernels for a product
        for phase in ("forward", "backward"):
            assert layers["blocks.1.up"][phase]["kernels"] == eager["blocks.1.up"][phase]["kernels"] > 0
        assert layers["blocks.1.up"]["forward"]["counted_time_s"] == layers["blocks.1.up"]["forward"]["time_s"] > 0


@pytest.mark.parametrize("build", MODELS)
def test_each_layer_has_the_flops_of_its_formula(build):
    with torch._inductor.config.patch(shape_padding=False):  # Inductor pads a matmul if its own timing favours that
        check_layers(build, "cuda")


@pytest.mark.parametrize("timer", ["kernels", "events"])
def test_a_kernel_of_several_layers_goes_to_their_common_ancestor(timer):
    model = blocks()
    check_blocks(profiled(model, loss(), torch.compile(model), timer=timer), kernels=timer == "kernels")


def test_autocast_counts_each_layer_in_its_precision():
    model = Stack().cuda()
    compiled = torch.autocast("cuda", torch.bfloat16)(torch.compile(model))
    summary = profiled(model, loss(), compiled)
    assert flops_by_layer(summary) == stack_flops(0)
    assert summary["device"]["dtype_flops"] == {"bfloat16": 2 * MATMUL}


@pytest.mark.parametrize("warm_up", [0, 1, 3], ids=["not yet captured", "captured in the step", "captured before"])
def test_a_cuda_graph_is_split_like_the_launches_that_it_captured(warm_up):
    model = blocks()
    summary = profiled(model, loss(), torch.compile(model, mode="reduce-overhead"), warm_up=warm_up)
    check_blocks(summary)
    assert not {"cuda-graphs", "kernels-missing"} & finding_ids(summary)


@pytest.mark.parametrize("doubt", ["no node counts", "other node counts", "events"])
def test_a_cuda_graph_in_doubt_is_one_row_with_its_true_flops(doubt, monkeypatch):
    if doubt != "events":
        counted = wrapper_code._captured_nodes
        monkeypatch.setattr(
            wrapper_code, "_captured_nodes", lambda: None if doubt == "no node counts" else 2 * counted()
        )
    model = blocks()
    compiled = torch.compile(model, mode="reduce-overhead")
    summary = profiled(model, loss(), compiled, warm_up=3, timer="events" if doubt == "events" else "kernels")
    assert flops_by_layer(summary) == {"": (5 * MATMUL, 9 * MATMUL)}
    assert {name for name, row in rows(summary).items() if row["type"] and seconds(row)} == {""}
    assert summary["fused"] == summary["uncounted"] == []
    assert "cuda-graphs" in finding_ids(summary)


@pytest.mark.parametrize("mode", ["max-autotune-no-cudagraphs", "max-autotune"])
def test_template_matmuls_have_the_flops_of_each_steps_shapes(mode):
    model = Stack().cuda()
    compiled = torch.compile(model, mode=mode, dynamic=True)
    only_templates = {"max_autotune_gemm_backends": "TRITON"}
    if hasattr(torch._inductor.config.test_configs, "max_mm_configs"):  # it only saves time
        only_templates["test_configs.max_mm_configs"] = 1
    with torch._inductor.config.patch(only_templates):
        summaries = {size: profiled(model, loss(size), compiled, warm_up=3) for size in (ROWS, 3 * ROWS)}
    for size, summary in summaries.items():
        assert flops_by_layer(summary) == stack_flops(0, matmul=2 * size * WIDTH * WIDTH)
        assert any(kernel["name"].startswith("triton_tem_") for kernel in summary["kernels"])
        assert rows(summary)["head"]["forward"]["counted_time_s"] > 0
        assert flops(summary)[2] == 0
        assert summary["uncounted"] == []


def test_fsdps_wrapper_inside_compiled_code_leaves_the_rows_as_they_are(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = FullyShardedDataParallel(
            Stack(Block(), Block()).cuda(), auto_wrap_policy=ModuleWrapPolicy({Block}), use_orig_params=True
        )
        summary = profiled(torch.compile(model), loss())
    finally:
        torch.distributed.destroy_process_group()
    assert flops_by_layer(summary) == stack_flops(2)


class Attention(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.dropout = dropout

    def forward(self, x):
        heads = x.view(1, 1, ROWS, WIDTH)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=self.dropout).view_as(x)


@pytest.mark.parametrize(
    ("mode", "dropout", "graph_safe"),
    [("reduce-overhead", 0.0, True), ("reduce-overhead", 0.1, True), ("default", 0.1, False)],
)
def test_checkpointed_attention_counts_inside_the_operator_that_repeats_its_randomness(mode, dropout, graph_safe):
    """The compiler wraps a random operator that runs again. Up to torch 2.12, attention is one without dropout too."""
    settings = {"graphsafe_rng_functionalization": graph_safe}
    if not hasattr(torch._functorch.config, "graphsafe_rng_functionalization"):
        pytest.skip("this torch has no random operators for CUDA graphs")
    model = Stack(Block(Attention(dropout)), call=partial(checkpoint, use_reentrant=False)).cuda()
    with torch._functorch.config.patch(settings):
        summary = profiled(model, loss(), torch.compile(model, mode=mode), warm_up=3)
    forward = 2 * 2 * ROWS * ROWS * WIDTH  # the scores, and their product with the values
    assert flops_by_layer(summary, PASSES)["blocks.0.between"] == (forward, 2 * forward, forward)
    assert summary["uncounted"] == []
