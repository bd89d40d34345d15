"""Layer rows inside torch.compile, with the CPU's Inductor."""

import sys

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import lightning_gpuprof
from lightning_gpuprof import GPUProfiler, profile
from tests.support.compiled import (
    MATMUL,
    MODELS,
    ROWS,
    WIDTH,
    Block,
    Stack,
    calls_by_layer,
    check_layers,
    flops_by_layer,
    linear,
    llama_with_lora,
    profiled,
    stack_flops,
    summed,
)
from tests.support.training import SEES_SAVED, Task, finding_ids, rows, trainer

INPUTS = torch.ones(ROWS, WIDTH)
LOSS = summed(INPUTS)


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()
    counters.clear()


@pytest.mark.parametrize("build", MODELS)
def test_each_layer_has_the_flops_of_its_formula(build, tmp_path):
    summary = check_layers(build, "cpu")
    assert "compiled" not in finding_ids(summary)
    if SEES_SAVED:
        assert rows(summary)[""]["saved_bytes"] == 0 < summary["memory"]["saved_bytes"]
    if build is llama_with_lora:
        file = next(tmp_path.rglob("rank0.jsonl"))
        assert '"tokens":64' in file.read_text()


@pytest.mark.parametrize("spelling", ["in place", "wrapped"])
def test_blocks_that_share_a_graph_each_get_their_own_rows(spelling):
    model = Stack(Block(), Block(), Block())
    for index, block in enumerate(model.blocks):
        if spelling == "in place":
            block.compile()
        else:
            model.blocks[index] = torch.compile(block)
    summary = profiled(model, LOSS)
    assert counters["stats"]["unique_graphs"] == 2  # the first block's input needs no gradient
    assert flops_by_layer(summary) == stack_flops(3)
    assert calls_by_layer(summary) == dict.fromkeys(["", "blocks.0", "blocks.1", "blocks.2", *stack_flops(3)], 1)
    if SEES_SAVED:  # as in eager mode, each layer keeps its input
        saved = {name: row["saved_bytes"] for name, row in rows(summary).items() if row["saved_bytes"]}
        assert saved == dict.fromkeys(stack_flops(3), INPUTS.nbytes)


def test_a_compiled_lightning_module_has_the_rows_of_an_eager_one():
    profiler = GPUProfiler(steps=1, dirpath="out")
    trainer(profiler, limit_val_batches=0).fit(torch.compile(Task(Stack(Block()))), DataLoader([INPUTS] * 2, None))
    summary = profiler.result.to_dict()
    assert flops_by_layer(summary) == stack_flops(1, prefix="net.")
    assert calls_by_layer(summary) == dict.fromkeys(["net", "net.blocks.0", *stack_flops(1, prefix="net.")], 1)
    assert "compiled" not in finding_ids(summary)


def graph_break(hidden):
    torch._dynamo.graph_break()
    return hidden


def test_layers_that_run_eagerly_after_a_graph_break_keep_their_rows():
    model = Stack(Block(graph_break), Block(graph_break))
    tracer = sys.gettrace()
    summary = profiled(model, LOSS, torch.compile(model))
    assert sys.gettrace() is tracer
    assert "compiling" not in finding_ids(summary)
    if tracer is None:  # a debugger's or coverage's is left in place
        assert flops_by_layer(summary) == stack_flops(2)
        assert calls_by_layer(summary) == dict.fromkeys(["", "blocks.0", "blocks.1", *stack_flops(2)], 1)


def test_a_step_that_compiles_has_its_rows_too():
    model = Stack(Block())
    summary = profiled(model, LOSS, torch.compile(model), warm_up=0)
    assert flops_by_layer(summary) == stack_flops(1)
    assert "compiling" in finding_ids(summary)


def test_dynamic_shapes_count_the_rows_of_each_step():
    model, sizes = Stack(Block()), [8, 16, 24, 40]
    compiled = torch.compile(model, dynamic=True)
    with profile(model, steps="1-3", dirpath="out") as prof:
        for size in sizes:
            with prof.step():
                compiled(torch.ones(size, WIDTH)).sum().backward()
    assert flops_by_layer(prof.result.to_dict()) == stack_flops(1, matmul=2 * sum(sizes[1:]) * WIDTH * WIDTH)


@pytest.mark.parametrize("where", ["inside", "around", "around, reentrant"])
def test_checkpointing_is_recomputation_of_each_layer(where):
    reentrant = where.endswith("reentrant")
    model = Stack(Block(), call=lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    (model if where == "inside" else model.blocks[0]).compile()
    summary = profiled(model, summed(INPUTS.clone().requires_grad_()))
    assert flops_by_layer(summary) == dict.fromkeys(stack_flops(1), (MATMUL, 2 * MATMUL))
    again = ["blocks.0.up", "blocks.0.down"]  # eager mode stops before the last, but a compiled graph does not
    assert flops_by_layer(summary, ["recompute"]) == dict.fromkeys(again, (MATMUL,))
    assert set(calls_by_layer(summary).values()) == {1}


class Residual(nn.Module):
    """Inductor rewrites each sum of a matmul as an ``addmm``, with the metadata of the sum."""

    def __init__(self):
        super().__init__()
        self.first, self.left, self.right, self.shared = linear(), linear(), linear(), linear()

    def forward(self, x):
        x = self.first(x)
        return self.shared(self.shared(self.left(x) + self.right(x)))


def test_a_matmul_that_is_merged_with_a_sum_stays_with_its_layer():
    model = Residual()
    summary = profiled(model, LOSS, torch.compile(model))
    once = (MATMUL, 2 * MATMUL)
    expected = {"first": (MATMUL, MATMUL), "left": once, "right": once, "shared": (2 * MATMUL, 4 * MATMUL)}
    assert flops_by_layer(summary) == expected
    assert "aten::addmm" in {operator["name"] for operator in summary["operators"]}
    assert rows(summary)["shared"]["calls"] == 2


def test_a_thin_matmul_that_becomes_a_kernel_keeps_its_flops():
    model = nn.Sequential(nn.Linear(1, WIDTH, bias=False), nn.Identity())
    summary = profiled(model, summed(torch.ones(ROWS, 1)), torch.compile(model))
    assert flops_by_layer(summary) == {"0": (2 * ROWS * WIDTH, 2 * ROWS * WIDTH)}
    assert calls_by_layer(summary) == {"": 1, "0": 1, "1": 1}


def test_any_name_of_a_layer_survives_and_a_kept_trace_has_the_same_rows(tmp_path):
    names = ["a | b", "100%7C", "größe-1"]
    model = nn.Sequential()
    for name in names:
        model.add_module(name, linear())
    summary = profiled(model, LOSS, torch.compile(model), keep_trace=True)
    expected = {name: (MATMUL, MATMUL if name == names[0] else 2 * MATMUL) for name in names}
    assert flops_by_layer(summary) == expected
    (trace,) = tmp_path.rglob("*.trace.json")
    assert flops_by_layer(lightning_gpuprof.load(trace).to_dict()) == expected


def test_a_tool_sees_nested_layer_ranges_in_both_passes(tool):
    model = Stack(Block())
    profiled(model, LOSS, torch.compile(model))
    (forward,), backwards = tool.named("fwd blocks.0.down"), tool.named("bwd blocks.0.down")
    assert forward["inside"][:3] == ("step", "forward", "fwd (root)")
    assert forward["inside"][-1] == "fwd blocks.0"
    # Inductor may put another layer's kernel between those of the two gradients.
    assert {(*part["inside"][:2], part["inside"][-1]) for part in backwards} == {("step", "backward", "bwd blocks.0")}
    assert tool.balanced


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("order", ["compile(ddp)", "ddp(compile)", "fsdp(blocks)", "compile(fsdp)"])
def test_ddp_and_fsdp_around_compiled_code_leave_the_rows_as_they_are(order, monkeypatch):
    model = Stack(Block(), Block())
    bucket_mb = 3 * WIDTH * WIDTH * 4 / 2**20  # so that DDP cuts the graph
    monkeypatch.setattr(torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 1)
    if order == "compile(ddp)":
        call = torch.compile(DistributedDataParallel(model, bucket_cap_mb=bucket_mb))
    elif order == "ddp(compile)":
        call = DistributedDataParallel(torch.compile(model), bucket_cap_mb=bucket_mb)
    elif not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run fully_shard on a CPU")
    else:
        mesh = init_device_mesh("cpu", (1,))
        for block in model.blocks:
            if order == "fsdp(blocks)":
                block.compile()
            fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh)
        call = model if order == "fsdp(blocks)" else torch.compile(model)
    summary = profiled(model, LOSS, call, warm_up=2)
    assert counters["aot_autograd"]["total"] > 1
    if order != "compile(fsdp)" or sys.gettrace() is None:  # FSDP's hooks are graph breaks
        assert flops_by_layer(summary) == stack_flops(2)
        assert calls_by_layer(summary) == dict.fromkeys(["", "blocks.0", "blocks.1", *stack_flops(2)], 1)
