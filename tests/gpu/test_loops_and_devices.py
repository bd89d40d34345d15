"""Fabric and the Hugging Face Trainer on a GPU, a model on the second GPU, and one on both."""

import lightning
import pytest
import torch
from torch import nn

from lightning_gpuprof import GPUProfiler, TransformersProfiler, profile
from tests.support.gpu import gpu_trainer, of_passes, profile_loop
from tests.support.training import BATCH, IN, MLP_BACKWARD, MLP_FORWARD, Task, batches, finding_ids, flops, mlp, rows

pytestmark = pytest.mark.gpu

MLP_STEP = (MLP_FORWARD, MLP_BACKWARD, 0)


def check_mlp_step(summary, prefix=""):
    assert (summary["timer"], flops(summary)) == ("kernels", MLP_STEP)
    for name in "012":
        forward, backward, _ = of_passes(rows(summary)[prefix + name], "time_s")
        assert min(forward, backward) > 0, name
    assert summary["phases"]["unattributed"]["kernels"] == 0


def test_fabric():
    fabric = lightning.Fabric(accelerator="cuda", devices=1, precision="16-mixed")
    model = mlp()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))
    with profile(model, steps=2) as profiler:
        for batch in fabric.setup_dataloaders(batches(4)):
            with profiler.step():
                fabric.backward(model(batch).sum())
                optimizer.step()
                optimizer.zero_grad()
    summary = profiler.result.to_dict()
    check_mlp_step(summary)
    assert summary["device"]["dtype_flops"] == {"float16": sum(MLP_STEP)}


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        return {"loss": self.net(x).sum()}


def train_with_transformers():
    import transformers

    quiet = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments("trained", per_device_train_batch_size=BATCH, max_steps=4, **quiet)
    profiler, data = TransformersProfiler(steps=2), [{"x": torch.ones(IN)}] * 8 * BATCH
    transformers.Trainer(WithLoss(), arguments, train_dataset=data, callbacks=[profiler]).train()
    return profiler.result.to_dict()


@pytest.mark.simulated()
def test_the_hugging_face_trainer():
    summary = train_with_transformers()
    check_mlp_step(summary, "net.")
    assert summary["phases"]["optimizer"]["kernels"] > 0


def check_counted_or_unknown(summary, replicas):
    """The replicas run on threads of their own. Their work may be out of sight, but is never a complete 0."""
    forward = summary["phases"]["forward"]
    if forward["flops"] != replicas * MLP_FORWARD:
        assert forward["flops"] is None
        assert any("DataParallel" in finding["message"] for finding in summary["findings"])
    assert summary["phases"]["backward"]["flops"] in (None, replicas * MLP_BACKWARD)


@pytest.mark.simulated(devices=2)
@pytest.mark.filterwarnings("ignore:Was asked to gather")
def test_the_hugging_face_trainer_with_two_gpus_in_one_process():
    check_counted_or_unknown(train_with_transformers(), replicas=2)


@pytest.mark.simulated(devices=2)
def test_data_parallel_in_a_plain_loop():
    model, x = nn.DataParallel(mlp().cuda()), torch.ones(2 * BATCH, IN, device="cuda")
    check_counted_or_unknown(profile_loop(model, lambda: model(x).sum().backward()), replicas=2)


@pytest.mark.simulated(devices=2)
@pytest.mark.parametrize("timer", ["kernels", "events"])
def test_a_model_on_the_second_gpu_without_set_device(timer, cuda_log):
    model, x = mlp().to("cuda:1"), torch.ones(BATCH, IN, device="cuda:1")
    summary = profile_loop(model, lambda: model(x).sum().backward(), timer=timer)
    assert cuda_log.devices("cudaProfilerStart", "cudaProfilerStop") == [1, 1]
    assert set(cuda_log.devices("cudaDeviceSynchronize")) <= {1}
    assert (torch.cuda.current_device(), torch.cuda.memory_reserved(0)) == (0, 0)
    assert (summary["timer"], flops(summary)) == (timer, MLP_STEP)
    if timer == "kernels":
        check_mlp_step(summary)
        assert summary["memory"]["peak_bytes"] == torch.cuda.max_memory_allocated(1)


@pytest.mark.simulated(devices=2)
def test_lightning_on_the_second_gpu(cuda_log):
    profiler = GPUProfiler(steps=2)
    gpu_trainer(profiler, devices=[1]).fit(Task(), batches(4))
    summary = profiler.result.to_dict()
    check_mlp_step(summary, "net.")
    assert summary["memory"]["peak_bytes"] == torch.cuda.max_memory_allocated(1)
    assert cuda_log.devices("cudaProfilerStart", "cudaProfilerStop") == [1, 1]
    assert "threads" not in finding_ids(summary)
