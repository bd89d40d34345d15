"""Peak memory under CUDA graphs, whose replays allocate nothing."""

import gc

import pytest
import torch
from torch import nn

from lightning_gpuprof import profile
from tests.support.gpu import profile_loop
from tests.support.training import finding_ids

pytestmark = pytest.mark.gpu

ROWS, WIDTH, BLOCKS = 8192, 1024, 4
ACTIVATION = ROWS * WIDTH * 4
SAVED = BLOCKS * ACTIVATION  # the output of each tanh


@pytest.fixture
def pools():
    """Gives the size of the pools that this test has made, and the part of it that torch counts as allocated."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    older = {(0, 0), *(segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot())}  # cuBLAS keeps some

    def sizes():
        new = [segment for segment in torch.cuda.memory_snapshot() if segment["segment_pool_id"] not in older]
        return sum(segment["total_size"] for segment in new), sum(segment["allocated_size"] for segment in new)

    return sizes


def network():
    model = nn.Sequential(*(layer for _ in range(BLOCKS) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))).cuda()
    return model, torch.ones(ROWS, WIDTH, device="cuda"), torch.optim.SGD(model.parameters(), momentum=0.9)


def training(forward, x, optimizer):
    def step():
        optimizer.zero_grad()
        forward(x).sum().backward()
        optimizer.step()

    return step


def reduce_overhead(model, x, optimizer):
    return training(torch.compile(model, mode="reduce-overhead"), x, optimizer)


def graphed_callable(model, x, optimizer):
    return training(torch.cuda.make_graphed_callables(model, (x,)), x, optimizer)


def whole_step(model, x, optimizer):
    step, graph, side = training(model, x, optimizer), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    return lambda: graph.replay()


def check_figures_agree(summary):
    memory = summary["memory"]
    assert memory["peak_bytes"] == sum(memory["at_peak"]["bytes"].values()) <= memory["reserved_bytes"]
    assert memory["peak_bytes"] == max(phase["peak_bytes"] or 0 for phase in summary["phases"].values())
    assert memory["at_peak"]["bytes"]["parameters"] == memory["param_bytes"]
    assert "kernels-missing" not in finding_ids(summary)


@pytest.mark.parametrize("graphed", [reduce_overhead, graphed_callable, whole_step])
def test_the_peak_holds_the_pool_that_a_replay_uses(graphed, pools):
    model, x, optimizer = network()
    step = graphed(model, x, optimizer)
    with profile(model, steps="4-5") as profiler:
        for _ in range(6):
            torch.cuda.reset_peak_memory_stats()
            with profiler.step():
                step()
    summary, (size, allocated) = profiler.result.to_dict(), pools()
    memory = summary["memory"]
    assert memory["peak_bytes"] == torch.cuda.max_memory_allocated() + size - allocated
    assert memory["at_peak"]["bytes"]["graphs"] == size > SAVED
    check_figures_agree(summary)
    assert "CUDA graphs' pools" in str(profiler.result) and 'class="pools"' in profiler.result.to_html()


@pytest.mark.parametrize("graphed", [graphed_callable, whole_step])
def test_a_pool_counts_from_its_capture_in_a_recorded_step(graphed, pools):
    model, x, optimizer = network()
    steps = []

    def capture_and_replay():
        steps.append(graphed(model, x, optimizer))
        steps[0]()

    summary = profile_loop(model, capture_and_replay, warm_up=0)
    timeline = summary["memory"]["timeline"]
    assert (timeline[0]["bytes"]["graphs"], timeline[-1]["bytes"]["graphs"]) == (0, pools()[0])
    check_figures_agree(summary)


def test_the_pool_of_a_deleted_graph_and_a_users_own_pool_count_by_their_tensors(pools):
    model, x, optimizer = network()
    own = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(own):
        torch.empty_like(x)
    whole_step(model, x, optimizer)
    optimizer.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    assert pools()[0] > SAVED + ACTIVATION
    memory = profile_loop(model, training(model, x, optimizer))["memory"]
    assert memory["peak_bytes"] == torch.cuda.max_memory_allocated() and "graphs" not in memory["at_peak"]["bytes"]


@pytest.mark.simulated()
def test_a_graph_that_the_garbage_collector_does_not_list_counts(pools):
    model, x, optimizer = network()
    step = whole_step(model, x, optimizer)
    gc.freeze()
    assert profile_loop(model, step)["memory"]["at_peak"]["bytes"]["graphs"] == pools()[0]
