"""Methods in the Trainer of an unedited script. ``tests/test_examples.py`` has the whole command, on MobileNetV2."""

import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

from lightning_gpuprof import GPUProfiler, load
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.schema.trial import Request
from lightning_gpuprof.tuning.trials import try_methods
from tests.support import scripts
from tests.support.forked_trials import ForkedTrials

BATCH, TOKENS, WIDTH, INNER, LAYERS, VOCABULARY, RANK = 2, 8, 16, 24, 3, 40, 4


def summaries(train, *methods, steps=4):
    with ForkedTrials(train) as trials:
        tried = try_methods(trials, list(methods), steps)
        return {name: load(folder).to_dict() for name, folder in tried.profiles.items()}, tried.failures


def flops(summary):
    return [
        summary["phases"][phase]["flops"] // len(summary["steps"]) for phase in ("forward", "backward", "recompute")
    ]


def llama():
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes))


def train_llama(**given):
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=BATCH, use_cpu=True, gradient_checkpointing=True, learning_rate=0.01
    )
    data = [{"input_ids": torch.arange(TOKENS), "labels": torch.arange(TOKENS)}] * 100
    transformers.Trainer(args=arguments, train_dataset=data, **given).train()


def test_a_llama_has_the_flops_of_the_closed_formula():
    runs, failures = summaries(lambda: train_llama(model=llama()), "full", "head", f"lora:{RANK}", "full+checkpointing")
    per_weight = 2 * BATCH * TOKENS
    linears = per_weight * LAYERS * (4 * WIDTH * WIDTH + 3 * WIDTH * INNER)
    attention, head = LAYERS * 4 * BATCH * TOKENS * TOKENS * WIDTH, per_weight * WIDTH * VOCABULARY
    adapters = per_weight * LAYERS * RANK * (4 * 2 * WIDTH + 3 * (WIDTH + INNER))
    forward = linears + attention + head
    first_inputs = per_weight * 3 * WIDTH * (WIDTH + RANK)  # the embedding is frozen, so they need no gradient
    assert not failures
    assert flops(runs["full"]) == [forward, 2 * forward, 0]
    assert flops(runs["head"]) == [forward, head, 0]
    assert flops(runs["lora:4"]) == [forward + adapters, forward + attention + 2 * adapters - first_inputs, 0]
    # Recomputation stops once it has all that backward needs, which leaves out each block's last projection.
    assert flops(runs["full+checkpointing"])[2] == linears + attention - per_weight * LAYERS * INNER * WIDTH
    assert len({run["history"]["steps"] for run in runs.values()}) == 1


def with_own_optimizer():
    model = llama()
    train_llama(model=model, optimizers=(torch.optim.AdamW(model.lm_head.parameters(), lr=0.01), None))


@pytest.mark.parametrize("train", [with_own_optimizer, lambda: train_llama(model_init=llama)])
def test_adapters_learn_however_the_trainer_gets_its_model_and_optimizer(train):
    runs, failures = summaries(train, "qlora", "lora:4", steps=6)
    assert "4 bits" in failures["qlora"]
    assert runs["lora:4"]["trainable_params"] == LAYERS * RANK * (4 * 2 * WIDTH + 3 * (WIDTH + INNER))
    assert runs["lora:4"]["loss"]["last"] < runs["lora:4"]["loss"]["first"]


class Task(lightning.LightningModule):
    """It builds its model late, and optimizes only its head."""

    def configure_model(self):
        self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 2)

    def training_step(self, batch):
        return self.head(self.body(batch)).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.head.parameters())
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1), "interval": "step"}
        ]


def fit(task):
    trainer = lightning.Trainer(accelerator="cpu", enable_progress_bar=False)
    trainer.fit(task, DataLoader(torch.randn(400, 8), 4, shuffle=True))


def test_each_method_gets_the_same_start_and_an_optimizer_for_all_that_it_trains():
    runs, _ = summaries(lambda: fit(Task()), "full", "lora:2")
    head = 8 * 2 + 2
    assert [run["trainable_params"] for run in runs.values()] == [8 * 8 + 8 + head, 2 * (8 + 8) + head]
    for run in runs.values():  # Adam has two moments for each weight, and a count for each of the four tensors
        assert run["memory"]["optimizer_bytes"] == 4 * (2 * run["trainable_params"] + 4)
    assert runs["full"]["loss"]["first"] == runs["lora:2"]["loss"]["first"]


@pytest.mark.parametrize(("name", "width"), [("teacher", 16), ("slow_copy", 8)])
def test_a_frozen_network_beside_the_model_stays_frozen(name, width):
    class Distilling(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.student = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
            self.student[0].requires_grad_(False)
            self.add_module(name, nn.Sequential(nn.Linear(8, width), nn.Linear(width, 2)).requires_grad_(False))

        def training_step(self, batch):
            return (self.student(batch) - self.get_submodule(name)(batch)).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.student.parameters())

    def train():
        lightning.Trainer(accelerator="cpu", fast_dev_run=True).fit(Distilling(), DataLoader(torch.randn(4, 8), 4))
        fit(Distilling())

    runs, _ = summaries(train, "full", "lora:2")
    head = 8 * 2 + 2
    assert [run["trainable_params"] for run in runs.values()] == [8 * 8 + 8 + head, 2 * (8 + 8) + head]
    assert runs["full"]["history"]["steps"] == 4  # and the single one of the fast_dev_run is passed over


def test_a_script_that_undoes_the_method_is_not_compared():
    class Thawing(Task):
        def on_train_start(self):
            self.requires_grad_(True)

    runs, failures = summaries(lambda: fit(Thawing()), "head", "full")
    assert list(runs) == ["full"] and "unfroze" in failures["head"]


@pytest.mark.parametrize("method", ["last:1", "full+checkpointing"])
def test_a_model_without_blocks_is_refused_in_the_first_trial(method):
    with ForkedTrials(lambda: fit(Task())) as trials:
        with pytest.raises(InputError, match="needs repeated blocks"):
            try_methods(trials, ["full", "head", method], 4)
        assert trials.progress.lines[1:] == ["trial 1 of 3, full"]


@pytest.mark.parametrize("steps", [4, None])
def test_a_plain_loop_is_shown_the_way_in_python(steps):
    with pytest.raises(InputError, match=r"needs a Lightning or Hugging Face Trainer.*lightning_gpuprof\.profile"):
        summaries(scripts.plain, "full", "lora", steps=steps)


def test_a_rank_that_has_not_made_its_trainer_counts_each_step_once():
    """As under ddp_spawn, where the Trainer arrives pickled."""
    trainer = lightning.Trainer(accelerator="cpu", enable_progress_bar=False, logger=False, callbacks=[GPUProfiler()])
    with ForkedTrials(lambda: trainer.fit(Task(), DataLoader(torch.randn(400, 8), 4))) as trials:
        assert trials.run("", Request(steps=6)).ranks[0].steps == 6
