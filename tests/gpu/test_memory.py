"""Memory figures against the allocator's own."""

import pytest
import torch
from torch import nn

from lightning_gpuprof import GPUProfiler, profile
from lightning_gpuprof.errors import ProfilerWarning
from tests.support.gpu import gpu_trainer, profile_loop
from tests.support.spies import installed
from tests.support.training import IN, SEES_SAVED, Task, batches, finding_ids, rows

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
    batch = x.nbytes if SEES_SAVED else 0  # allocations do not show that it is saved
    assert memory["saved_bytes"] == 2 * ACTIVATION + batch == pytest.approx(held + batch, rel=0.01)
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


class ScratchInBackward(Scratch):
    def forward(self, x):
        return AllocatesInBackward.apply(x, self.size)


class AllocatesInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x, size):
        context.size = size
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        torch.empty(context.size, dtype=torch.uint8, device=gradient.device)
        return gradient, None


@pytest.mark.parametrize("timer", ["kernels", "events"])
def test_running_out_of_memory_in_backward_under_lightning_names_the_layer_and_leaves_nothing(timer):
    too_much = 2 * torch.cuda.get_device_properties(0).total_memory
    task = Task(nn.Sequential(nn.Linear(IN, IN), ScratchInBackward(too_much), nn.Linear(IN, IN)))
    before = installed()
    with pytest.warns(ProfilerWarning, match=r"backward of layer net\.1"), pytest.raises(torch.OutOfMemoryError):
        gpu_trainer(GPUProfiler(steps=0, timer=timer)).fit(task, batches(2))
    assert installed() == before


@pytest.mark.simulated(memory_mib=256)
def test_a_full_device_fails_in_the_same_layer_as_without_us_and_the_next_run_is_whole():
    model = nn.Sequential(*(nn.Tanh() for _ in range(32)))
    model.register_buffer("anchor", torch.zeros(1, device="cuda"))  # tells the profiler the device
    x = torch.ones(ROWS, WIDTH, device="cuda", requires_grad=True)
    started = []
    for index, layer in enumerate(model):
        layer.register_forward_pre_hook(lambda *_, index=index: started.append(index))
    with pytest.raises(torch.OutOfMemoryError):
        model(x)
    with pytest.warns(ProfilerWarning, match=f"forward of layer {started[-1]}"), pytest.raises(torch.OutOfMemoryError):
        profile_loop(model, lambda: model(x), warm_up=0)
    summary = profile_loop(model, lambda: model(x[:8].clone()))
    assert (summary["timer"], summary["phases"]["forward"]["kernels"]) == ("kernels", len(model))
