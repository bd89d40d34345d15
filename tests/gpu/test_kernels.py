"""The ``kernels`` timer on a real GPU, against the raw trace, closed formulas and CUDA events."""

import json
from collections import Counter
from pathlib import Path
from statistics import median

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_gpuprof import GPUProfiler, profile
from lightning_gpuprof.cli.demo_training import train
from tests.support.training import Task, first_output, flops, rows, trainer

pytestmark = pytest.mark.gpu

DEVICE, TIMER = "cuda", "kernels"
PHASE = "[gpuprof] phase: "


def kernel_us_by_phase(path):
    """Each kernel of the step goes to the innermost phase that was open, on any thread, when it was launched."""
    events = [event for event in json.loads(path.read_text())["traceEvents"] if event.get("ph") == "X"]
    phases = [it for it in events if it["name"].startswith(PHASE) and not it["cat"].startswith("gpu_")]
    launches = {it["args"]["correlation"]: it["ts"] for it in events if it["cat"] in ("cuda_runtime", "cuda_driver")}
    start = min(it["ts"] for it in events if it["name"].startswith("[gpuprof] step") and "gpu_" not in it["cat"])
    times = Counter()
    for kernel in (event for event in events if event["cat"] == "kernel"):
        launched = launches.get(kernel["args"]["correlation"])
        if launched is None:
            times["unattributed"] += kernel["dur"]
            continue
        if launched < start:  # padding
            continue
        around = [phase for phase in phases if phase["ts"] <= launched <= phase["ts"] + phase["dur"]]
        name = min(around, key=lambda phase: phase["dur"])["name"].removeprefix(PHASE) if around else "other"
        times["other" if name in ("clip", "zero_grad") else name] += kernel["dur"]
    return times


def test_the_demos_kernel_times_are_those_of_its_trace():
    summary = train("out", timer="kernels", keep_trace=True).result.to_dict()
    traces = list(Path("out").rglob("*.trace.json"))
    assert len(traces) == len(summary["steps"]) > 0
    expected = sum(map(kernel_us_by_phase, traces), Counter())
    assert min(expected[phase] for phase in ("forward", "backward", "optimizer")) > 0
    for name, phase in summary["phases"].items():
        assert (phase["time_s"] or 0) * 1e6 == pytest.approx(expected[name], rel=1e-3, abs=1), name
    named = [row for row in summary["layers"] if row["name"] != "(between phases)"]
    placed = sum(row[part]["time_s"] for row in named for part in ("forward", "backward", "recompute", "other"))
    placed += summary["phases"]["optimizer"]["time_s"]
    assert placed * 1e6 >= 0.99 * sum(expected.values())


@pytest.fixture(params=["float32", "tf32", "bfloat16"])
def precision(request):
    if request.param != "float32" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip(f"this GPU has no {request.param}")
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = request.param == "tf32"
    yield request.param
    matmul.allow_tf32, cudnn.allow_tf32 = before


def counted(model, precision, *shapes):
    """The summary of one step after a warm-up, with gradients of every input."""
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model.to(DEVICE, dtype)
    inputs = [torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=True) for shape in shapes]
    with profile(model, steps=1, timer=TIMER) as prof:
        for _ in range(2):
            with prof.step():
                first_output(model(*inputs)).sum().backward()
    summary = prof.result.to_dict()
    assert not summary["uncounted"]
    assert all(summary["phases"][phase]["counted_time_s"] > 0 for phase in ("forward", "backward"))
    return summary


@pytest.mark.parametrize(
    ("layer", "shape", "positions"),
    [
        (lambda: nn.Conv1d(16, 32, 5, dilation=2), (4, 16, 40), 32),
        (lambda: nn.Conv2d(16, 32, 3, stride=2, padding=1, groups=2), (4, 16, 20, 20), 10 * 10),
        (lambda: nn.Conv2d(16, 16, 3, padding="same", groups=16), (4, 16, 20, 20), 20 * 20),
        (lambda: nn.Conv3d(8, 16, 3), (4, 8, 6, 6, 6), 4 * 4 * 4),
        (lambda: nn.ConvTranspose2d(16, 8, 4, stride=2, padding=1), (4, 16, 10, 10), 10 * 10),
    ],
)
def test_convolutions(precision, layer, shape, positions):
    model = layer()
    forward = 2 * shape[0] * positions * model.weight.numel()
    summary = counted(model, precision, shape)
    assert flops(summary) == (forward, 2 * forward, 0)
    assert summary["device"]["dtype_flops"] == {precision: 3 * forward}


@pytest.mark.filterwarnings("ignore:RNN module weights")
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.RNN(24, 32),
        lambda: nn.GRU(24, 32, 2, bidirectional=True),
        lambda: nn.LSTM(24, 32, 2),
        lambda: nn.LSTM(24, 32, 2, bidirectional=True, proj_size=16),
    ],
)
def test_recurrent_layers(precision, layer):
    model, length, batch = layer(), 6, 4
    sizes = {name: weight.numel() for name, weight in model.named_parameters() if name.startswith("weight")}
    summary = counted(model, precision, (length, batch, 24))
    forward = 2 * length * batch * sum(sizes.values())
    fused = any("_rnn" in entry["name"] for entry in summary["operators"])
    # Where torch falls back to plain products, the first state gets no gradient.
    spared = 0 if fused else 2 * batch * sum(size for name, size in sizes.items() if "_hh" in name)
    assert flops(summary) == (forward, 2 * forward - spared, 0)
    assert fused or precision == "bfloat16" or torch.version.hip


class Attention(nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.backend = backend
        self.register_buffer("anchor", torch.zeros(1))  # tells the profiler the device

    def forward(self, query, key, value):
        with sdpa_kernel(getattr(SDPBackend, self.backend)):
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)


@pytest.mark.filterwarnings("ignore:.*(kernel not used|runtime disabled|Expected query)")
@pytest.mark.parametrize("backend", ["MATH", "EFFICIENT_ATTENTION", "FLASH_ATTENTION", "CUDNN_ATTENTION"])
def test_attention_back_ends(precision, backend):
    shape = batch, heads, length, size = 2, 4, 128, 64
    model, dtype = Attention(backend), torch.bfloat16 if precision == "bfloat16" else torch.float32
    try:
        model(*[torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=True)] * 3)
    except RuntimeError as error:
        pytest.skip(f"{backend} does not run in {precision} here: {error}")
    forward = 2 * 2 * batch * heads * length * length * size
    assert flops(counted(model, precision, shape, shape, shape)) == (forward, 2 * forward, 0)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        # Tanh saves its output, so that even a recomputation that stops early runs both products.
        self.block = nn.Sequential(nn.Conv1d(16, 32, 1), nn.ReLU(), nn.Linear(64, 48), nn.Tanh())

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(precision, reentrant):
    layers = rows(counted(Checkpointed(reentrant), precision, (4, 16, 64)))
    for name, forward in (("block.0", 2 * 4 * 64 * 16 * 32), ("block.2", 2 * 4 * 32 * 64 * 48)):
        found = [layers[name][phase]["flops"] for phase in ("forward", "backward", "recompute")]
        assert found == [forward, 2 * forward, forward]


def test_a_large_linears_rate_agrees_with_cuda_events():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bfloat16")
    side, pairs = 8192, []
    model = nn.Linear(side, side, bias=False, device=DEVICE, dtype=torch.bfloat16)
    x = torch.randn(side, side, device=DEVICE, dtype=torch.bfloat16)
    with torch.no_grad(), profile(model, steps="5-9", timer=TIMER) as prof:
        for _ in range(10):
            with prof.step():
                # The very same launch is timed, as clocks sag under load. The GPU is kept busy while it is queued.
                torch.cuda._sleep(20_000_000)
                pairs.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
                pairs[-1][0].record()
                model(x)
                pairs[-1][1].record()
    torch.cuda.synchronize()
    rate = 2 * side**3 / (median(start.elapsed_time(end) for start, end in pairs[5:]) / 1e3)
    summary = prof.result.to_dict()
    cost = rows(summary)[""]["forward"]
    assert cost["flops"] == 5 * 2 * side**3
    assert cost["flops_per_s"] == pytest.approx(rate, rel=0.05)
    assert cost["flops_per_s"] <= summary["device"]["peak_flops_per_s"].get("bfloat16", float("inf"))


@pytest.mark.real_gpu("simulated kernels compute no values")
@pytest.mark.parametrize("mode", ["32-true", "16-mixed"])
def test_weights_are_bitwise_equal(mode, monkeypatch, request):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))

    def weights(*callbacks):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.Dropout(), nn.Linear(14, 4))
        task, data = Task(net), DataLoader(torch.randn(8 * 24, 3, 16, 16), batch_size=8)
        trainer(*callbacks, accelerator=DEVICE, precision=mode, deterministic=True).fit(task, data)
        return task.state_dict()

    profiler = GPUProfiler(steps="18-20", timer=TIMER)
    plain, profiled = weights(), weights(profiler)
    assert profiler.result.to_dict()["steps"] == [18, 19, 20]
    assert all(torch.equal(plain[name], profiled[name]) for name in plain)
