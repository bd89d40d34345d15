"""One rank's predicted peak against DDP, FSDP and ``fully_shard``, under a fake process group."""

from functools import partial

import pytest
import torch
import transformers as tf

from lightning_gpuprof import estimate
from tests.support.memory_cases import FUSED, Case, text
from tests.support.parallel_cases import alone, ddp, flat_fsdp, fully_shard, hybrid, predicted_peak, real_peak

pytestmark = pytest.mark.gpu


def llama(checkpointing=False, frozen=False):
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4, "num_attention_heads": 8}
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**sizes, vocab_size=8000, use_cache=False))
    if checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not frozen or "q_proj" in name)
    return model


@pytest.mark.simulated()
def test_peaks_are_within_three_percent():
    mixed, short = Case(llama, text, 4, FUSED, "bf16-mixed"), Case(llama, partial(text, length=128), 1)
    jobs = [
        (mixed, alone, 3),
        (short._replace(optimizer=torch.optim.Adafactor, precision="bf16-mixed"), alone, 1),
        (mixed, ddp, 2),
        (mixed, fully_shard, 2),
        (short, fully_shard, 1),
        (mixed._replace(make=partial(llama, checkpointing=True, frozen=True)), fully_shard, 1),
        (mixed, flat_fsdp, 2),
        (mixed, hybrid, 1),
    ]
    for job in jobs:
        assert predicted_peak(*job) == pytest.approx(real_peak(*job), rel=0.03), job


@pytest.mark.simulated()
def test_a_lightning_module_peaks_as_under_its_trainer():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(16)))

        def training_step(self, batch, index):
            return self.layers(batch).sum()

        def configure_optimizers(self):
            return FUSED(self.parameters())

    task, batch = Task(), torch.zeros(2048, 2048)  # as many bytes are saved as the gradients take
    device = torch.cuda.get_device_name()
    memory = estimate(task, lambda: task.training_step(batch, 0), task.configure_optimizers, device=device).to_dict()[
        "memory"
    ]
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    lightning.Trainer(accelerator="gpu", devices=1, max_epochs=1, **quiet).fit(
        task, torch.utils.data.DataLoader([batch] * 3, batch_size=None)
    )
    assert memory["peak_bytes"] == pytest.approx(torch.cuda.max_memory_allocated(), rel=0.03)
    assert memory["at_peak"]["bytes"]["gradients"] == 4 * 16 * (2048 + 1) * 2048
