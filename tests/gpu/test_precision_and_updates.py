"""Autocast, the gradient scaler, FP8 and grouped matmuls, and each implementation of an optimizer."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_gpuprof import GPUProfiler
from tests.support.gpu import gpu_trainer, of_passes, profile_loop
from tests.support.training import Task, flops, rows

pytestmark = pytest.mark.gpu

BATCH, WIDTH = 128, 256
MATMUL = 2 * BATCH * WIDTH * WIDTH
WEIGHT_BYTES = 2 * (WIDTH + 1) * WIDTH * 4


def network():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)).cuda()


def needs_capability(*capability):
    if torch.cuda.get_device_capability() < capability:
        pytest.skip(f"needs compute capability {capability}")


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", "bfloat16"), ("16-mixed", "float16")])
def test_autocast_counts_in_the_dtype_that_ran_and_keeps_float32_weights(precision, dtype):
    needs_capability(8, 0)
    profiler, data = GPUProfiler(steps=1), DataLoader([torch.ones(BATCH, WIDTH)] * 3, batch_size=None)
    gpu_trainer(profiler, precision=precision, gradient_clip_val=1.0).fit(Task(network()), data)
    summary = profiler.result.to_dict()
    assert (flops(summary), summary["uncounted"]) == ((2 * MATMUL, 3 * MATMUL, 0), [])
    assert summary["device"]["dtype_flops"] == {dtype: 5 * MATMUL}
    assert summary["memory"]["param_bytes"] == summary["memory"]["grad_bytes"] == WEIGHT_BYTES
    assert rows(summary)["net.2"]["forward"]["kernels"] >= 3  # the casts of its weight and bias are its own


@pytest.mark.parametrize("fused", [False, True])
def test_the_gradient_scaler_adds_nothing_to_the_layers(fused):
    model, x = network(), torch.ones(BATCH, WIDTH, device="cuda")

    def summary_with(scaler):
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)

        def step():
            with torch.autocast("cuda", torch.float16):
                loss = model(x).mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        return profile_loop(model, step)

    plain, scaled = (summary_with(torch.amp.GradScaler(init_scale=2.0, enabled=on)) for on in (False, True))
    assert (flops(scaled), scaled["uncounted"]) == ((2 * MATMUL, 3 * MATMUL, 0), [])
    for name in "012":
        assert of_passes(rows(scaled)[name], "kernels") == of_passes(rows(plain)[name], "kernels")
    phases = {entry["name"]: entry["phase"] for entry in scaled["operators"]}
    assert phases["aten::_amp_foreach_non_finite_check_and_unscale_"] in ("optimizer", "other")
    assert phases["aten::_amp_update_scale_"] in ("optimizer", "other")
    assert scaled["phases"]["optimizer"]["kernels"] >= plain["phases"]["optimizer"]["kernels"] > 0


def kernels_of(action):
    """How many torch's own profiler sees."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recording:
        action()
        torch.cuda.synchronize()
    on_device = [event for event in recording.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return len([event for event in on_device if not event.name.startswith(("Memcpy", "Memset", "Optimizer"))])


@pytest.mark.parametrize("implementation", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_an_update_has_its_own_kernels_state_and_peak(implementation):
    model, x = network(), torch.ones(BATCH, WIDTH, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), **implementation)

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        torch.cuda.reset_peak_memory_stats()
        optimizer.step()

    summary = profile_loop(model, step)
    update = summary["phases"]["optimizer"]
    assert update["peak_bytes"] == torch.cuda.max_memory_allocated()
    assert (update["kernels"], update["flops"]) == (kernels_of(optimizer.step), 0)
    assert summary["memory"]["optimizer_bytes"] == pytest.approx(2 * WEIGHT_BYTES, abs=4 * 4)  # and four step counts


class Float8Linear(nn.Linear):
    def forward(self, x):
        scale, dtype = torch.ones((), device=x.device), torch.float8_e4m3fn
        return torch._scaled_mm(x.to(dtype), self.weight.to(dtype).t(), scale, scale, out_dtype=torch.bfloat16)


def test_an_fp8_matmul_is_held_against_the_fp8_peak():
    needs_capability(8, 9)
    model, x = Float8Linear(WIDTH, WIDTH).cuda(), torch.ones(BATCH, WIDTH, device="cuda")
    with torch.no_grad():
        summary = profile_loop(model, lambda: model(x))
    ((dtype, counted),) = summary["device"]["dtype_flops"].items()
    forward, peak = summary["phases"]["forward"], summary["device"]["peak_flops_per_s"][dtype]
    assert (dtype.startswith("float8"), counted, forward["flops"]) == (True, MATMUL, MATMUL)
    assert forward["peak_share"] == pytest.approx(MATMUL / forward["time_s"] / peak)


class Experts(nn.Module):
    COUNT = 4

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(self.COUNT, WIDTH, WIDTH, dtype=torch.bfloat16))
        rows_each = BATCH // self.COUNT
        self.register_buffer("ends", torch.arange(rows_each, BATCH + 1, rows_each, dtype=torch.int32))

    def forward(self, x):
        return torch._grouped_mm(x, self.weight.transpose(1, 2), self.ends)


@pytest.mark.skipif(not hasattr(torch, "_grouped_mm"), reason="this torch has no grouped matmul")
def test_a_grouped_matmul_counts_each_row_once():
    needs_capability(9, 0)
    model = Experts().cuda()
    x = torch.ones(BATCH, WIDTH, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    summary = profile_loop(model, lambda: model(x).backward(x.detach()))
    assert of_passes(rows(summary)[""], "flops") == [MATMUL, 2 * MATMUL, 0]
    assert min(of_passes(rows(summary)[""], "counted_time_s")[:2]) > 0
