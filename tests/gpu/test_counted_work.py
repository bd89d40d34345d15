"""Hidden and skipped work under each of the GPU's timers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.gpu import profile_loop, spin
from tests.support.training import flops

pytestmark = pytest.mark.gpu

TIMERS = ["kernels", "events"]


class OwnKernel(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        out = torch.empty_like(x)
        spin(1e-4)
        return out

    @staticmethod
    def backward(context, gradient):
        return gradient.neg()


class InNumpy(OwnKernel):
    @staticmethod
    def forward(context, x):
        return torch.from_numpy(x.detach().cpu().numpy() * 2).to(x.device)


@pytest.mark.parametrize("timer", TIMERS)
@pytest.mark.parametrize("function", [OwnKernel, InNumpy])
def test_hidden_work_is_marked_under_every_timer(function, timer):
    layer, x = nn.Linear(8, 8).cuda(), torch.ones(4, 8, device="cuda")
    summary = profile_loop(layer, lambda: function.apply(layer(x)).sum().backward(), recorded=2, timer=timer)
    assert [entry["op"] for entry in summary["uncounted"]] == [function.__name__]
    assert [summary["phases"][phase]["complete"] for phase in ("forward", "backward")] == [False, True]
    assert flops(summary) == (2 * 2 * 4 * 8 * 8, 2 * 2 * 4 * 8 * 8, 0)


@pytest.mark.parametrize("timer", TIMERS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["flash", "memory-efficient"])
def test_causal_attention_executes_a_triangle(dtype, timer):
    x = torch.ones(1, 2, 128, 64, device="cuda", dtype=dtype, requires_grad=True)

    def step():
        torch.empty(4, 4, device="meta") @ torch.empty(4, 4, device="meta")
        F.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()

    phases = profile_loop(nn.Linear(1, 1).cuda(), step, timer=timer)["phases"]
    per_pair = 2 * 2 * (64 + 64)
    assert [phases[phase]["flops"] for phase in ("forward", "backward")] == [per_pair * 128**2, 2 * per_pair * 128**2]
    assert phases["backward"]["executed_flops"] == 2 * phases["forward"]["executed_flops"] == per_pair * 128 * 129
