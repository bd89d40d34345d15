"""TRL's SFTTrainer with LoRA and dynamic padding, against a stopwatch, its batches and its own log."""

import itertools
import time
from statistics import fmean
from typing import NamedTuple

import pytest
import torch

from tests.support.training import finding_ids

WORDS = [f"w{number}" for number in range(30)]
BATCH, ACCUMULATION, STEPS, WARM_UP = 4, 2, 100, 10
# A batch's longest text, grouped by length from 400 words down to 12. Its others have a half, a quarter and an eighth.
LONGEST = [round(400 * 0.83**index) for index in range(20)] * (STEPS // 20)


class Batch(NamedTuple):
    started_s: float
    tokens: int
    unpadded_tokens: int


def build_tokenizer():
    import tokenizers
    import transformers

    vocabulary = {word: number for number, word in enumerate(["<pad>", "<eos>", "<unk>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
    )


def fine_tune(steps):
    """The summary, what each step was given, and the loss that the Trainer logged for each update."""
    trl, peft, datasets, transformers = map(pytest.importorskip, ["trl", "peft", "datasets", "transformers"])
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(True)
    from lightning_gpuprof import TransformersProfiler

    batches = []

    class InOrder(trl.SFTTrainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

        def training_step(self, model, inputs, *arguments):
            batches.append(Batch(time.perf_counter(), inputs["input_ids"].numel(), int(inputs["attention_mask"].sum())))
            return super().training_step(model, inputs, *arguments)

    torch.manual_seed(0)
    tokenizer, profiler = build_tokenizer(), TransformersProfiler(steps=steps)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    lengths = [max(2, longest >> row) for longest in LONGEST for row in range(BATCH)]
    texts = [" ".join(itertools.islice(itertools.cycle(WORDS), length)) for length in lengths]
    arguments = trl.SFTConfig(
        "trained",
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATION,
        num_train_epochs=1,
        learning_rate=0.03,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = InOrder(
        transformers.LlamaForCausalLM(config),
        arguments,
        train_dataset=datasets.Dataset.from_dict({"text": texts}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[profiler],
    )
    trainer.train()
    return profiler.result.to_dict(), batches, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("steps", ["40-41", "58-59"], ids=["long", "short"])
def test_the_figures_are_the_whole_runs_whichever_batches_are_recorded(steps):
    summary, batches, logged = fine_tune(steps)
    assert len(batches) == summary["history"]["steps"] == STEPS
    assert max(batch.tokens for batch in batches) > 20 * min(batch.tokens for batch in batches)

    # From the start of one step to that of the next, which for the step before the window holds our set-up.
    left_out = {*range(WARM_UP), summary["steps"][0] - 1, *summary["steps"]}
    timed = [pair for step, pair in enumerate(itertools.pairwise(batches)) if step not in left_out]
    seconds = sum(following.started_s - batch.started_s for batch, following in timed)
    tokens, unpadded = sum(batch.tokens for batch, _ in timed), sum(batch.unpadded_tokens for batch, _ in timed)
    assert summary["tokens_per_s"] == pytest.approx(tokens / seconds, rel=0.1)
    assert summary["unpadded_tokens_per_s"] == pytest.approx(unpadded / seconds, rel=0.1)
    assert summary["samples_per_s"] == pytest.approx(BATCH * len(timed) / seconds, rel=0.1)
    assert summary["padding_share"] == pytest.approx(1 - unpadded / tokens, abs=0.01)
    assert "padding" in finding_ids(summary)

    assert summary["steps_per_update"] == ACCUMULATION
    assert summary["update_time_s"] == pytest.approx(ACCUMULATION * seconds / len(timed), rel=0.1)
    tenth = len(logged) // 10
    first, last = fmean(logged[:tenth]), fmean(logged[-tenth:])
    assert last < 0.98 * first
    assert summary["loss"] == pytest.approx({"first": first, "last": last, "finite": True}, rel=0.002)
