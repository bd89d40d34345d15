"""Each layer's time against the durations that the simulated GPU gives its kernels, copies and streams."""

import pytest
import torch
from torch import nn

from tests.support.gpu import CUDNN_GRAPH_S, KERNEL_S, matmul_s, of_passes, profile_loop, spin
from tests.support.training import rows

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("simulation")]

SIDE = 4096
MATMUL = 2 * SIDE**3


def training_step(model, x):
    def step():
        output = model(x)
        output.backward(output.detach())
        model.zero_grad()

    return step


@pytest.mark.parametrize("timer", ["kernels", "events"])
def test_matmuls_and_elementwise_kernels(timer, simulation):
    if timer == "events":
        simulation(instant_host=1)
    model = nn.Sequential(nn.Linear(SIDE, SIDE, bias=False), nn.GELU(), nn.Linear(SIDE, SIDE, bias=False))
    model.to("cuda", torch.bfloat16)
    x = torch.ones(SIDE, SIDE, device="cuda", dtype=torch.bfloat16)
    summary = profile_loop(model, training_step(model, x), timer=timer)
    layers, matmul = rows(summary), matmul_s(MATMUL)
    expected = {"0": [matmul, matmul, 0], "1": [KERNEL_S, KERNEL_S, 0], "2": [matmul, 2 * matmul, 0]}
    for name, times_s in expected.items():
        assert of_passes(layers[name], "time_s") == pytest.approx(times_s, rel=0.002), name
    cost, peak = layers["2"]["backward"], summary["device"]["peak_flops_per_s"]["bfloat16"]
    assert cost["flops_per_s"] == pytest.approx(MATMUL / matmul, rel=0.002)
    assert cost["peak_share"] == pytest.approx(MATMUL / matmul / peak, rel=0.002)


def test_a_convolution_is_one_cudnn_graph_and_each_gradient_another():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.Conv2d(8, 8, 3, bias=False)).cuda()
    layers = rows(profile_loop(model, training_step(model, torch.ones(2, 3, 16, 16, device="cuda"))))
    for name, graphs in {"0": [1, 1, 0], "1": [1, 2, 0]}.items():
        assert of_passes(layers[name], "kernels") == graphs
        assert of_passes(layers[name], "time_s") == pytest.approx([CUDNN_GRAPH_S * n for n in graphs], rel=0.002)


class TwoStreams(nn.Linear):
    """Runs one kernel on each of two streams, which start together."""

    def forward(self, seconds):
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        spin(seconds)  # the host gets ahead
        side.wait_stream(main)
        with torch.cuda.stream(side):
            spin(seconds)
        spin(seconds)


def test_kernels_that_overlap_count_in_full_for_their_layer_and_once_as_busy_time():
    model, seconds = TwoStreams(1, 1).cuda(), 0.25
    summary = profile_loop(model, lambda: model(seconds), warm_up=0)
    assert summary["phases"]["forward"]["time_s"] == pytest.approx(3 * seconds, rel=0.002)
    assert summary["device"]["busy_s"] == pytest.approx(2 * seconds, rel=0.002)


def test_work_queued_before_the_step_is_not_the_steps():
    model, x = nn.PReLU().cuda(), torch.ones(4, device="cuda")
    delays_s = iter([0.05, KERNEL_S])

    def step():
        model(x)
        spin(next(delays_s))

    assert profile_loop(model, step)["device"]["busy_s"] == pytest.approx(2 * KERNEL_S, rel=0.01)


@pytest.mark.parametrize("pinned", [False, True])
def test_a_copy_has_its_time_and_is_in_no_layers_time(pinned):
    model, batch = nn.PReLU().cuda(), torch.ones(250_000, pin_memory=pinned)
    summary = profile_loop(model, lambda: model(batch.to("cuda", non_blocking=True)))
    (copies,) = summary["copies"]
    assert (copies["count"], copies["pageable"]) == (1, 0 if pinned else 1)
    assert copies["time_s"] == pytest.approx(1e-6 + batch.nbytes / 25e9, rel=0.002)
    assert summary["phases"]["forward"]["time_s"] == pytest.approx(KERNEL_S, rel=0.01)
