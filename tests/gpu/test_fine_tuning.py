"""The main job: the callback on a LoRA Llama and on ResNet-50, with each layer's throughput in both passes."""

import copy

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_gpuprof import GPUProfiler
from tests.support import memory_cases
from tests.support.compiled import by_formula, flops_by_layer, llama_with_lora, profiled
from tests.support.gpu import gpu_trainer
from tests.support.training import Task, finding_ids, first_output, rows

pytestmark = pytest.mark.gpu


def lora_llama():
    return memory_cases.lora(), torch.randint(8000, (4, 512))


def resnet50():
    return pytest.importorskip("torchvision").models.resnet50(), torch.randn(16, 3, 224, 224)


@pytest.mark.parametrize("build", [lora_llama, resnet50])
def test_each_layer_has_its_throughput_in_both_passes(build):
    model, batch = build()
    task, profiler = Task(model.train()).cuda(), GPUProfiler()
    expected, _ = by_formula(model, lambda call: first_output(call(batch.cuda())))
    data = DataLoader([batch] * 16, batch_size=None)
    gpu_trainer(profiler, precision="bf16-mixed", limit_val_batches=0).fit(task, data)

    summary = profiler.result.to_dict()
    assert (summary["timer"], summary["steps"], summary["uncounted"]) == ("kernels", [10, 11, 12], [])
    assert not finding_ids(summary) & {"kernels-missing", "unattributed"}
    assert flops_by_layer(summary) == {f"net.{name}": (3 * fwd, 3 * bwd) for name, (fwd, bwd) in expected.items()}
    highest_rate = max(summary["device"]["peak_flops_per_s"].values(), default=float("inf"))
    for name in expected:
        for cost in (rows(summary)[f"net.{name}"][phase] for phase in ("forward", "backward")):
            if cost["flops"]:
                assert cost["flops_per_s"] == pytest.approx(cost["flops"] / cost["time_s"])
                assert cost["flops_per_s"] < highest_rate


@pytest.mark.real_gpu("simulated kernels compute no values")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_llama_has_eagers_flops_and_the_plain_runs_weights(mode, monkeypatch, request):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    start, loss = llama_with_lora("cuda")
    expected, _ = by_formula(start, loss)
    warm_up = 4

    def trainable():
        """A fresh model that updates itself in backward, and its compiled form."""
        torch.compiler.reset()
        model = copy.deepcopy(start)
        compiled = torch.compile(model, mode=mode)
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter.register_post_accumulate_grad_hook(descend)
        return model, compiled

    def descend(parameter):
        parameter.data.sub_(parameter.grad)

    ours, compiled = trainable()
    summary = profiled(ours, loss, compiled, warm_up=warm_up)
    plain, compiled = trainable()
    for _ in range(warm_up + 1):
        loss(compiled).backward()
        plain.zero_grad()

    assert flops_by_layer(summary) == expected
    assert all(map(torch.equal, ours.parameters(), plain.parameters()))
    assert not all(map(torch.equal, ours.parameters(), start.parameters()))
