"""The rates of a model whose inputs vary in size, each by itself."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support.adapters import ADAPTERS, Job, under_profile
from tests.support.fake_clock import clock  # noqa: F401
from tests.support.training import finding_ids

# ruff: noqa: F811

WIDTH, ROWS, STEP_S, PEAK_TFLOPS, FRAMES = 8, 2, 0.01, 1e-3, 200
LENGTHS = [(120, 10), (32, 32), (200, 12), (16, 16), (24, 24), (40, 90), (150, 16), (9, 60), (100, 14), (20, 25)] * 9
SOURCE_FLOPS, TARGET_FLOPS = 3 * 2 * WIDTH * WIDTH, 3 * 2 * WIDTH * 20 * WIDTH  # for each token


class Tower(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(4, WIDTH), nn.Linear(WIDTH, outputs)

    def forward(self, ids):
        return self.linear(self.embedding(ids)).mean()


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Tower(WIDTH), Tower(20 * WIDTH)
        self.decoder.embedding = self.encoder.embedding

    def forward(self, source, target, attention_mask=None, decoder_attention_mask=None):
        return self.encoder(source) + self.decoder(target)


class Transcriber(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(WIDTH, 20 * WIDTH), Tower(20 * WIDTH)

    def forward(self, source, target):
        return self.encoder(source.requires_grad_()).mean() + self.decoder(target)


def ids(length):
    return torch.ones(length, dtype=torch.long)


def job(clock, model, forward=lambda model, batch: model(**batch), source=ids, **columns):
    def loss(model, batch, index):
        result = forward(model, batch)
        clock.step(STEP_S)
        return result

    pairs = [{"source": source(one), "target": ids(other), **columns} for one, other in LENGTHS for _ in range(ROWS)]
    return Job(model, DataLoader(pairs, ROWS), loss)


def assert_rates(summary, tokens_of, flops_of):
    steady = [lengths for step, lengths in enumerate(LENGTHS) if step >= 10 and step not in summary["steps"]]
    tokens, flops = (ROWS * sum(of(*pair) for pair in steady) / len(steady) / STEP_S for of in (tokens_of, flops_of))
    assert summary["tokens_per_s"] == pytest.approx(tokens, rel=0.05)
    assert summary["mfu"] == pytest.approx(flops / (PEAK_TFLOPS * 1e12), rel=0.05)


def translator_flops(source, target):
    return SOURCE_FLOPS * source + TARGET_FLOPS * target


@pytest.mark.parametrize("steps", ["10-12", "13-15"])
@pytest.mark.parametrize("train", ADAPTERS)
def test_a_source_and_a_target_have_each_their_own_cost(clock, train, steps):
    summary = train(job(clock, Translator()), steps=steps, peak_tflops=PEAK_TFLOPS)
    assert_rates(summary, int.__add__, translator_flops)


@pytest.mark.parametrize("train", ADAPTERS)
def test_every_call_of_a_pass_counts(clock, train):
    both = job(clock, Tower(WIDTH), lambda model, batch: model(batch["source"]) + model(batch["target"]))
    summary = train(both, steps="63-65", peak_tflops=PEAK_TFLOPS)
    assert_rates(summary, int.__add__, lambda query, document: SOURCE_FLOPS * (query + document))


def test_an_input_of_one_size_costs_the_same_beside_any_text(clock):
    sounds = job(clock, Transcriber(), source=lambda _: torch.ones(FRAMES, WIDTH))
    summary = under_profile(sounds, steps="12-14", peak_tflops=PEAK_TFLOPS)
    assert_rates(summary, lambda _, text: text, lambda _, text: TARGET_FLOPS * (FRAMES + text))


def test_one_recorded_step_cannot_tell_two_costs_apart(clock):
    summary = under_profile(job(clock, Translator()), steps=12, peak_tflops=PEAK_TFLOPS)
    assert summary["mfu"] is None and "work-differs" in finding_ids(summary)
    assert summary["tokens_per_s"] == pytest.approx(ROWS * sum(map(sum, LENGTHS)) / len(LENGTHS) / STEP_S, rel=0.05)


@pytest.mark.parametrize(
    ("masks", "share"), [({}, 6 / 40), ({"decoder_attention_mask": torch.arange(32) < 4}, 34 / 40)]
)
def test_padding_is_a_share_of_the_tokens_of_both_sides(masks, share):
    pair = {"source": ids(8), "target": ids(32), "attention_mask": torch.arange(8) < 2, **masks}
    summary = under_profile(Job(Translator(), DataLoader([pair] * 80, ROWS), lambda model, batch, _: model(**batch)))
    assert summary["padding_share"] == pytest.approx(share)
