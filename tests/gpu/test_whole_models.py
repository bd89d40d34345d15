"""The demo and a pretrained language model under the callback: each layer's FLOPs, and the allocator's own peak."""

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_gpuprof import GPUProfiler
from lightning_gpuprof.cli import demo_training as demo
from tests.support.gpu import gpu_trainer, of_passes
from tests.support.reference import require
from tests.support.training import finding_ids, rows

pytestmark = [pytest.mark.gpu, pytest.mark.simulated()]


def layer_flops(summary):
    """FLOPs in each pass of one step, for the layers that have any."""
    steps = len(summary["steps"])
    by_layer = {name: [total / steps for total in of_passes(row, "flops")] for name, row in rows(summary).items()}
    return {name: passes for name, passes in by_layer.items() if any(passes)}


def demo_flops(shape):
    """A weight is used once for each output position. The images need no gradient."""
    expected = {}

    def count(name, layer, output):
        forward = 2 * layer.weight.numel() * output.numel() // len(layer.weight)
        expected[name] = [forward, 2 * forward if expected else forward, 0]

    with torch.device("meta"):
        model = demo.MobileNetDemo()
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.register_forward_hook(lambda layer, _, output, name=name: count(name, layer, output))
        model.head(model.blocks(model.stem(torch.empty(shape))))
    return expected


def test_the_demo():
    summary = demo.train("out").result.to_dict()
    assert (summary["timer"], summary["uncounted"]) == ("kernels", [])
    assert layer_flops(summary) == demo_flops(summary["input_shapes"][0])
    assert summary["memory"]["peak_bytes"] == torch.cuda.max_memory_allocated()
    assert not finding_ids(summary) & {"input-bound", "copy-bound", "short-run"}
    assert [copies["pageable"] for copies in summary["copies"]] == [0] * len(summary["copies"])


class LanguageModel(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()
        self.peaks_bytes = {}

    def on_train_batch_start(self, batch, batch_idx):
        torch.cuda.reset_peak_memory_stats()

    def training_step(self, batch, batch_idx):
        return self.model(input_ids=batch, labels=batch).loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.peaks_bytes[batch_idx] = torch.cuda.max_memory_allocated()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def pretrained_gpt2():
    from transformers import AutoModelForCausalLM

    try:
        return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    except OSError as error:
        require(False, f"distilbert/distilgpt2 from the Hugging Face Hub ({error})")


def gpt2_flops(config, batch, length, checkpointed):
    width, tokens = config.n_embd, batch * length
    block = {
        "attn.c_attn": 2 * tokens * width * 3 * width,
        "attn": 2 * 2 * tokens * length * width,
        "attn.c_proj": 2 * tokens * width * width,
        "mlp.c_fc": 2 * tokens * width * 4 * width,
        "mlp.c_proj": 2 * tokens * 4 * width * width,
    }
    head = 2 * tokens * width * config.vocab_size
    expected = {"model.lm_head": [head, 2 * head, 0]}
    for index in range(config.n_layer):
        for name, forward in block.items():
            expected[f"model.transformer.h.{index}.{name}"] = [forward, 2 * forward, forward if checkpointed else 0]
    return expected


@pytest.mark.parametrize("checkpointed", [False, True])
def test_fine_tuning_distilgpt2(checkpointed):
    batch, length = 8, 256
    model = pretrained_gpt2()
    if checkpointed:
        model.gradient_checkpointing_enable()
    task, profiler = LanguageModel(model), GPUProfiler(steps="2-3")
    data = DataLoader(torch.randint(model.config.vocab_size, (6 * batch, length)), batch_size=batch)
    gpu_trainer(profiler, precision="bf16-mixed").fit(task, data)

    summary = profiler.result.to_dict()
    memory, weight_bytes = summary["memory"], 4 * model.num_parameters()
    assert (summary["timer"], summary["uncounted"]) == ("kernels", [])
    assert layer_flops(summary) == gpt2_flops(model.config, batch, length, checkpointed)
    assert memory["peak_bytes"] == max(task.peaks_bytes[step] for step in summary["steps"])
    assert memory["param_bytes"] == memory["grad_bytes"] == weight_bytes
    assert memory["optimizer_bytes"] == pytest.approx(2 * weight_bytes, rel=1e-5)  # and a step count for each tensor
