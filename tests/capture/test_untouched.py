"""Training goes on unchanged: beside us, beside other profilers, and through our faults."""

import errno
import os
import signal
import subprocess
import sys
import warnings

import pytest
import torch
from lightning.pytorch.profilers import SimpleProfiler
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_gpuprof import GPUProfiler, load
from lightning_gpuprof.errors import ProfilerWarning
from tests.support.reference import python_path
from tests.support.spies import installed
from tests.support.training import IN, Task, batches, finding_ids, trainer


def state_after(task, loader, *callbacks, **options):
    torch.manual_seed(0)
    task = task()
    trainer(*callbacks, **options).fit(task, loader)
    return [*task.state_dict().values(), *(p.grad for p in task.parameters()), torch.get_rng_state()]


def assert_same(first, second):
    assert len(first) == len(second)
    assert all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


class Busy(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(IN, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Dropout())
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.tail = nn.Sequential(nn.Linear(16, 16), nn.Dropout())

    def forward(self, x):
        x = checkpoint(self.encoder, self.stem(x)[None], use_reentrant=False)
        return checkpoint(self.tail, x, use_reentrant=True).square()


@pytest.mark.parametrize("listening", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"precision": "bf16-mixed"}, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}]
)
def test_weights_gradients_and_random_state_are_bitwise_equal(options, listening, request):
    if listening:
        request.getfixturevalue("tool")
    profiler = GPUProfiler(steps="1-5")
    run = (lambda: Task(Busy()), batches(8))
    assert_same(state_after(*run, **options), state_after(*run, profiler, **options))
    assert profiler.result.to_dict()["steps"] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("name", ["resnet18", "densenet121"])
def test_stock_models_with_in_place_activations(name, tool):
    torchvision = pytest.importorskip("torchvision")
    images = torch.utils.data.DataLoader(torch.randn(4, 3, 32, 32), 2)
    run = (lambda: Task(torchvision.models.get_model(name)), images)
    assert_same(state_after(*run), state_after(*run, GPUProfiler(steps="0-1")))
    assert tool.balanced


def test_the_users_simple_profiler_keeps_its_counts():
    def counts(*callbacks):
        simple = SimpleProfiler()
        trainer(*callbacks, profiler=simple).fit(Task(), batches(8))
        return {name: len(times) for name, times in simple.recorded_durations.items() if "GPUProfiler" not in name}

    assert counts() == counts(GPUProfiler(steps="2-4"))


def run_script(body):
    head = "from lightning_gpuprof import GPUProfiler\nfrom tests.support.training import *\n"
    environment = {**os.environ, "PYTHONPATH": python_path()}
    return subprocess.run([sys.executable, "-c", head + body], capture_output=True, text=True, env=environment)


def test_no_log_noise():
    run = run_script(
        "import os, sys\n"
        "class Loud(Task):\n"
        "    def on_train_start(self): os.write(2, b'begin\\n')\n"
        "    def training_step(self, *args):\n"
        "        os.write(2, b'mine\\n')\n"
        "        return super().training_step(*args)\n"
        "trainer(GPUProfiler(steps='1-2', keep_trace=True), limit_val_batches=0).fit(Loud(), batches(4))\n"
    )
    lines = run.stderr.partition("begin\n")[2].splitlines()
    assert [line for line in lines if "max_epochs" not in line] == ["mine"] * 4


def test_a_killed_job_leaves_every_finished_step(tmp_path):
    run = run_script(
        "import os\n"
        "class Doomed(Task):\n"
        "    def training_step(self, batch, batch_idx):\n"
        "        if batch_idx == 6: os.kill(os.getpid(), 9)\n"
        "        return super().training_step(batch, batch_idx)\n"
        "trainer(GPUProfiler(steps='3-9', dirpath='out')).fit(Doomed(), batches())\n"
    )
    assert run.returncode == -signal.SIGKILL
    (file,) = tmp_path.glob("out/*/rank0.jsonl")
    file.write_bytes(file.read_bytes() + b'{"record":"step","step":6,"lay')  # as if killed in mid-write
    summary = load("out").to_dict()
    assert (summary["steps"], summary["partial"]) == ([3, 4, 5], True)


def test_stands_back_for_lightnings_pytorch_profiler():
    profiler = GPUProfiler(steps="1-6")
    with pytest.warns(ProfilerWarning, match="PyTorchProfiler is active"):
        run = trainer(profiler, profiler="pytorch")
        run.fit(Task(), batches(8))
    assert (run.global_step, profiler.result) == (8, None)


@pytest.mark.parametrize("wait", [0, 100])
def test_stands_back_for_a_torch_profiler_even_while_it_waits(wait):
    profiler, run = GPUProfiler(steps="1-2"), None
    schedule = torch.profiler.schedule(wait=wait, warmup=1, active=1)
    with torch.profiler.profile(schedule=schedule), pytest.warns(ProfilerWarning, match="another torch profiler"):
        run = trainer(profiler)
        run.fit(Task(), batches(4))
    assert (run.global_step, profiler.result) == (4, None)


def test_gives_way_to_a_profiler_that_starts_inside_a_step():
    class Own(Task):
        def training_step(self, batch, batch_idx):
            if batch_idx != 3:
                return super().training_step(batch, batch_idx)
            with torch.profiler.profile() as own:
                loss = super().training_step(batch, batch_idx)
            self.operators = {event.name for event in own.events()}
            return loss

    before, profiler, task = installed(), GPUProfiler(steps="2-5"), Own()
    with pytest.warns(ProfilerWarning, match="another torch profiler"):
        trainer(profiler).fit(task, batches(8))
    assert "aten::addmm" in task.operators
    assert profiler.result.to_dict()["steps"] == [2]
    assert installed() == before


def failing_from(call, original, error):
    calls = iter(range(10**9))

    def sometimes(*args, **kwargs):
        if next(calls) >= call:
            raise error
        return original(*args, **kwargs)

    return sometimes


@pytest.mark.parametrize(
    ("target", "call", "error"),
    [
        ("formats.saved_profile.Writer.__init__", 0, OSError(errno.EROFS, "Read-only file system")),
        ("formats.saved_profile.Writer.write", 4, OSError(errno.ENOSPC, "No space left on device")),
        ("capture.step.recorder.StepRecorder.enter_module", 6, RuntimeError("ours")),
        ("capture.step.recorder.StepRecorder.exit_module", 6, RuntimeError("ours")),
        ("capture.step.autograd_graph.weight_gradients", 1, RuntimeError("ours")),
        ("capture.timers.kernels.KinetoTimer.start", 1, RuntimeError("ours")),
        ("capture.timers.light_steps.attribute", 1, RuntimeError("ours")),
        ("capture.history.RunHistory.add_step", 0, RuntimeError("ours")),
        ("integrations.lightning._TrainerStage._plan", 0, RuntimeError("ours")),
        ("integrations.final_report.summarize", 0, RuntimeError("ours")),
    ],
)
def test_a_fault_of_ours_warns_once_and_training_finishes(target, call, error, tool, monkeypatch):
    import pkgutil

    expected = state_after(Task, batches(12))
    name = f"lightning_gpuprof.{target}"
    monkeypatch.setattr(name, failing_from(call, pkgutil.resolve_name(name), error))
    before = installed()
    with pytest.warns(ProfilerWarning) as caught:
        assert_same(expected, state_after(Task, batches(12), GPUProfiler(steps="2-4,8", trace_workers=True)))
    (warning,) = [it for it in caught if it.category is ProfilerWarning]
    assert (getattr(error, "strerror", None) or "ours") in str(warning.message)
    assert installed() == before
    assert tool.balanced


def test_our_warning_does_not_kill_training_where_warnings_are_errors(capsys):
    run = trainer(GPUProfiler(steps=100))
    with warnings.catch_warnings():
        warnings.simplefilter("error", ProfilerWarning)
        run.fit(Task(), batches(2))
    assert "nothing was recorded" in capsys.readouterr().err


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_out_of_memory_names_the_layer_and_keeps_the_finished_steps(phase):
    class Hungry(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, fails):
            ctx.fails = fails
            if fails and phase == "forward":
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 80 GiB")
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            if ctx.fails:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 80 GiB")
            return grad, None

    class Layer(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return Hungry.apply(x, self.calls == 4)

    profiler = GPUProfiler(steps="1-5")
    with pytest.raises(torch.OutOfMemoryError), pytest.warns(ProfilerWarning, match=f"the {phase} of layer net.1"):
        trainer(profiler).fit(Task(nn.Sequential(nn.Linear(IN, 4), Layer(), nn.Linear(4, 4))), batches())
    summary = profiler.result.to_dict()
    assert summary["steps"] == [1, 2]
    assert "out-of-memory" in finding_ids(summary)
