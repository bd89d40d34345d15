"""Memory figures against the allocator's own."""

import pytest
import torch
from torch import nn

from lightning_gpuprof import profile
from lightning_gpuprof.errors import ProfilerWarning
from tests.support.training import finding_ids, rows

pytestmark = pytest.mark.gpu

ROWS, WIDTH = 4096, 1024
ACTIVATION = ROWS * WIDTH * 4


class Scratch(nn.Module):
    """Needs a large temporary, and keeps nothing of it."""

    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, x):
        torch.empty(self.size, dtype=torch.uint8, device=x.device)
        return x


def network(scratch_bytes):
    layers = [nn.Linear(WIDTH, WIDTH), nn.Tanh(), Scratch(scratch_bytes), nn.Linear(WIDTH, WIDTH), nn.Tanh()]
    return nn.Sequential(*layers).cuda()


def test_peak_saved_and_net_bytes_are_the_allocators():
    model, x = network(8 * ACTIVATION), torch.randn(ROWS, WIDTH, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    with profile(model, steps=2, timer="kernels") as prof:
        for _ in range(3):
            with prof.step():
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_allocated()
                loss = model(x).sum()
                held, forward_peak = torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                peak = torch.cuda.max_memory_allocated()
                del loss
    summary = prof.result.to_dict()
    memory, layers = summary["memory"], rows(summary)
    assert memory["peak_bytes"] == pytest.approx(peak, rel=0.01)
    assert summary["phases"]["forward"]["peak_bytes"] == pytest.approx(forward_peak, rel=0.01)
    assert memory["saved_bytes"] == 3 * ACTIVATION == pytest.approx(held + x.nbytes, rel=0.01)
    assert memory["param_bytes"] == memory["grad_bytes"] == 2 * (WIDTH + 1) * WIDTH * 4
    assert layers["0"]["forward"]["net_bytes"] == pytest.approx(ACTIVATION, rel=0.01)
    assert layers["2"]["forward"]["net_bytes"] == 0


def test_the_users_peak_statistics_are_not_reset():
    model, x = network(1), torch.randn(ROWS, WIDTH, device="cuda")
    torch.empty(32 * ACTIVATION, dtype=torch.uint8, device="cuda")
    earlier = torch.cuda.max_memory_allocated()
    with profile(model, steps=0, timer="kernels") as prof, prof.step():
        model(x).sum().backward()
    assert torch.cuda.max_memory_allocated() == earlier > prof.result.to_dict()["memory"]["peak_bytes"]


def test_running_out_of_memory_names_the_layer():
    model, x = network(1), torch.randn(ROWS, WIDTH, device="cuda")
    with (
        pytest.warns(ProfilerWarning, match="forward of layer 2"),
        pytest.raises(torch.OutOfMemoryError),
        profile(model, steps="0-2") as prof,
    ):
        for size in (1, 2 * torch.cuda.get_device_properties(0).total_memory):
            model[2].size = size
            with prof.step():
                model(x).sum().backward()
    summary = prof.result.to_dict()
    assert (summary["steps"], summary["partial"]) == ([0], True)
    assert "out-of-memory" in finding_ids(summary)
