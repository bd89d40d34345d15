"""The ``events`` timer, and the fall-back on it where CUPTI does not start."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_gpuprof import GPUProfiler, annotate
from lightning_gpuprof.errors import ProfilerWarning
from tests.support.gpu import gpu_trainer, matmul_s, profile_loop, spin
from tests.support.training import BATCH, HIDDEN, IN, MLP_FORWARD, OUT, Task, batches, finding_ids, flops, rows

pytestmark = pytest.mark.gpu

MS = 1e-3


class Spin(torch.autograd.Function):
    """One kernel of a given time in each pass."""

    @staticmethod
    def forward(context, x, forward_s, backward_s):
        context.backward_s = backward_s
        spin(forward_s)
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        spin(context.backward_s)
        return gradient, None, None


class SlowLinear(nn.Linear):
    def __init__(self, inputs, outputs, *times_s):
        super().__init__(inputs, outputs, bias=False)
        self.times_s = times_s

    def forward(self, x):
        return Spin.apply(super().forward(x), *self.times_s)


class SlowNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = SlowLinear(IN, HIDDEN, 1 * MS, 2 * MS)
        self.second = SlowLinear(HIDDEN, OUT, 3 * MS, 5 * MS)

    def forward(self, x):
        hidden = Spin.apply(self.first(x), 0.5 * MS, 0.25 * MS)
        with annotate("head"):
            return self.second(hidden)


class SlowUpdate(torch.optim.Optimizer):
    def step(self):
        spin(7 * MS)


@pytest.mark.simulated(no_cupti=1, instant_host=1)
def test_without_cupti_events_time_each_layer_and_we_say_why(cuda_log):
    model = SlowNet().cuda()
    optimizer = SlowUpdate(model.parameters(), {})
    x, gradient = torch.ones(BATCH, IN, device="cuda"), torch.ones(BATCH, OUT, device="cuda")

    def step():
        model(x).backward(gradient)
        optimizer.step()
        model.zero_grad()

    kineto_says_why = torch.__version__ < "2.15"
    with pytest.warns(ProfilerWarning, match="CUPTI_ERROR_NOT_INITIALIZED.*WSL" if kineto_says_why else "no kernels"):
        summary = profile_loop(model, step, warm_up=0, recorded=3)

    def times_s(row):
        return [row[phase]["time_s"] / 3 for phase in ("forward", "backward")]

    matmul = matmul_s(0)  # too small for their FLOPs to take a nanosecond
    first, second = [1 * MS + matmul, 2 * MS + matmul], [3 * MS + matmul, 5 * MS + 2 * matmul]
    forward_s, backward_s = 4.5 * MS + 2 * matmul, 7.25 * MS + 3 * matmul
    assert (summary["timer"], len(cuda_log.calls("cudaEventSynchronize"))) == ("events", 3)
    assert {"no-cupti", "event-times", "threads"} & finding_ids(summary) == {"no-cupti", "event-times"}
    assert summary["profiled_step_time_s"] == pytest.approx(forward_s + backward_s + 7 * MS)
    for name, expected in {"": [0.5 * MS, 0.25 * MS], "first": first, "second": second}.items():
        assert times_s(rows(summary)[name]) == pytest.approx(expected)
    assert times_s(summary["ranges"][0]) == pytest.approx(second)
    assert times_s(summary["phases"]) == pytest.approx([forward_s, backward_s])
    assert summary["phases"]["optimizer"]["time_s"] == pytest.approx(3 * 7 * MS)
    forward = summary["phases"]["forward"]
    assert forward["flops_per_s"] == pytest.approx(MLP_FORWARD / forward_s)
    assert (forward["kernels"], forward["counted_time_s"], summary["kernels"]) == (None, None, [])


@pytest.mark.simulated(no_cupti=1)
def test_the_kernels_timer_stands_back_where_there_is_no_cupti():
    profiler = GPUProfiler(steps=1, timer="kernels")
    training = gpu_trainer(profiler)
    with pytest.warns(ProfilerWarning, match="training goes on: timer='kernels' cannot work.*timer='auto'"):
        training.fit(Task(), batches(4))
    assert (training.global_step, profiler.result) == (4, None)


@pytest.mark.parametrize("timer", ["events", "nsight"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:.*neither nsys nor ncu")
def test_reused_counts_keep_the_gradients_apart_on_autograds_own_thread(reentrant, timer):
    model = nn.Sequential(nn.Linear(IN, IN), nn.Tanh()).cuda()
    x = torch.ones(BATCH, IN, device="cuda", requires_grad=True)

    def step():
        checkpoint(model, x * 2, use_reentrant=reentrant).sum().backward()

    summary = profile_loop(model, step, warm_up=0, recorded=4, timer=timer)
    matmul = 4 * 2 * BATCH * IN * IN
    assert flops(summary) == (matmul, 2 * matmul, matmul)
    assert summary["gradients"] == {"input_flops": matmul, "weight_flops": matmul, "unsplit_flops": 0}
    assert "threads" not in finding_ids(summary)
