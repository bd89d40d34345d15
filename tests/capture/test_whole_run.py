"""The figures that come from every step of a run, in each kind of loop."""

import gc
import itertools
import json
import math
import os
import signal
import warnings
import weakref
from pathlib import Path
from statistics import fmean

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_gpuprof import profile
from tests.support.adapters import (
    ADAPTERS,
    Job,
    accelerate_under_run,
    as_dicts,
    in_lightning,
    under_profile,
    under_run,
)
from tests.support.fake_clock import PAUSE_S, clock  # noqa: F401
from tests.support.forks import exit_codes
from tests.support.profiles import command
from tests.support.training import BATCH, IN, finding_ids, mlp
from tests.support.watching import watched

# ruff: noqa: F811

each_adapter = pytest.mark.parametrize("train", ADAPTERS)
and_accelerate = pytest.mark.parametrize("train", [*ADAPTERS, accelerate_under_run])
WHOLE_RUN_FINDINGS = {"slowing-down", "memory-growth", "loss-not-finite", "slow-evaluation", "slow-checkpoints"}
WARM_UP = 10


def rows(steps):
    return as_dicts(torch.randn(steps * BATCH, IN, generator=torch.Generator().manual_seed(1)))


def loader(steps):
    return DataLoader(rows(steps), BATCH)


def paced(clock, seconds=0.01, each_step=lambda index: None):
    def loss(model, batch, index):
        each_step(index)
        output = model(batch["x"])
        clock.step(seconds)
        return output.square().mean()

    return loss


# Batches of varying length

WIDTH, VOCABULARY, TEXTS = 8, 16, 2
PEAK_TFLOPS = 1e-3
LENGTHS = [round(256 * 0.9**index) for index in range(30)] * 4  # grouped by length, from 256 down to 12
LONG, SHORT = "60-62", "87-89"


class Attention(nn.Module):
    def __init__(self, kind="sdpa"):
        super().__init__()
        self.kind, self.embedding, self.qkv = kind, nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, input_ids, attention_mask=None):
        query, key, value = self.qkv(self.embedding(input_ids))[:, None].chunk(3, -1)
        if self.kind == "sdpa":
            return nn.functional.scaled_dot_product_attention(query, key, value)
        return (query @ key.mT).softmax(-1) @ value


def flops_at(length):
    """Backward takes twice what forward does. Attention has 40% of it at the least length, and 93% at the greatest."""
    return 3 * TEXTS * (2 * length * WIDTH * 3 * WIDTH + 4 * length**2 * WIDTH)


def seconds_at(length):
    return 0.002 + 1e-4 * length


def on_texts(clock):
    def loss(model, batch, index):
        output = model(**batch)
        clock.step(seconds_at(batch["input_ids"].shape[1]))
        return output.square().mean()

    return loss


def texts(**columns):
    """A row for each text, whose columns are functions of its length."""
    columns["input_ids"] = lambda length: torch.arange(length) % VOCABULARY
    return [{name: make(length) for name, make in columns.items()} for length in LENGTHS for _ in range(TEXTS)]


def per_second(work_at, summary):
    """What a stopwatch gives for the steps after warm-up that were not recorded."""
    lengths = [length for step, length in enumerate(LENGTHS) if step >= WARM_UP and step not in summary["steps"]]
    return sum(map(work_at, lengths)) / sum(map(seconds_at, lengths))


def assert_rates_agree(summary):
    assert summary["tokens_per_s"] == pytest.approx(per_second(lambda length: TEXTS * length, summary), rel=0.03)
    assert summary["mfu"] == pytest.approx(per_second(flops_at, summary) / (PEAK_TFLOPS * 1e12), rel=0.1)
    assert summary["hfu"] == pytest.approx(summary["mfu"], rel=0.01)


@pytest.mark.parametrize(("kind", "steps"), [("sdpa", LONG), ("sdpa", SHORT), ("eager", SHORT)])
@each_adapter
def test_the_rates_of_varying_lengths_do_not_depend_on_the_window(clock, train, kind, steps):
    job = Job(Attention(kind), DataLoader(texts(), TEXTS), on_texts(clock))
    summary = train(job, steps=steps, peak_tflops=PEAK_TFLOPS)
    assert_rates_agree(summary)
    assert (summary["padding_share"], summary["unpadded_tokens_per_s"]) == (None, None)
    assert not finding_ids(summary) & WHOLE_RUN_FINDINGS


@pytest.mark.parametrize(("kind", "steps"), [("sdpa", SHORT), ("eager", LONG), ("eager", 89)])
@pytest.mark.parametrize("train", [in_lightning, under_profile, under_run])
def test_the_same_with_no_loader(clock, train, kind, steps):
    job = Job(Attention(kind), iter(list(DataLoader(texts(), TEXTS))), on_texts(clock))
    assert_rates_agree(train(job, steps=steps, peak_tflops=PEAK_TFLOPS))


def kept_of(length):
    """Long texts are mostly padding, and short ones have none."""
    return min(length, 20)


@pytest.mark.parametrize(("steps", "dtype"), [(LONG, torch.long), (SHORT, torch.bool)])
@and_accelerate
def test_padding_is_that_of_all_steps(clock, train, steps, dtype):
    data = texts(attention_mask=lambda length: (torch.arange(length) < kept_of(length)).to(dtype))
    summary = train(Job(Attention(), DataLoader(data, TEXTS), on_texts(clock)), steps=steps)
    padded, unpadded = (TEXTS * per_second(count, summary) for count in (int, kept_of))
    assert summary["tokens_per_s"] == pytest.approx(padded, rel=0.03)
    assert summary["unpadded_tokens_per_s"] == pytest.approx(unpadded, rel=0.1)
    assert summary["padding_share"] == pytest.approx(1 - unpadded / padded, abs=0.03)
    assert "padding" in finding_ids(summary)


def test_a_mask_that_hides_nothing_is_no_padding(clock):
    data = texts(attention_mask=lambda length: torch.ones(length, dtype=torch.long))
    summary = under_run(Job(Attention(), DataLoader(data, TEXTS), on_texts(clock)))
    assert (summary["padding_share"], summary["unpadded_tokens_per_s"]) == (0, pytest.approx(summary["tokens_per_s"]))
    assert "padding" not in finding_ids(summary)


# Accumulation


@pytest.mark.parametrize("accumulation", [1, 4])
@and_accelerate
def test_an_update_is_timed_beside_a_batch(clock, train, accumulation):
    job = Job(mlp(), clock.loader(rows(80), BATCH, 0.005), paced(clock), accumulation=accumulation)
    summary = train(job)
    assert summary["steps_per_update"] == accumulation
    times = [summary[key] for key in ("data_wait_s", "step_time_s", "update_time_s")]
    assert times == pytest.approx([0.005, 0.015, accumulation * 0.015], rel=0.02)
    assert not finding_ids(summary) & WHOLE_RUN_FINDINGS


def without_a_loader(train):
    def train_on_a_list(job, **options):
        job.batches = list(job.batches)
        return train(job, **options)

    return pytest.param(train_on_a_list, id=f"{train.__name__}_without_a_loader")


@pytest.mark.parametrize(
    "train", [*ADAPTERS, accelerate_under_run, without_a_loader(under_profile), without_a_loader(under_run)]
)
def test_the_default_window_holds_an_update_whose_optimizer_has_its_state(train):
    summary = train(Job(mlp(), loader(80), optimizer=torch.optim.Adam, accumulation=16))
    assert len(summary["steps"]) <= 6
    assert any(step % 16 == 15 and step > 16 for step in summary["steps"]), summary["steps"]
    assert summary["memory"]["optimizer_bytes"] >= 2 * summary["memory"]["param_bytes"]
    assert summary["phases"]["optimizer"]["time_s"] > 0
    assert (summary["steps_per_update"], summary["partial"]) == (16, False)


# The loss

LOSSES = [3 + 5 * 0.95**index + index % 2 for index in range(80)]


def with_values(values, each_step=lambda index: None):
    def loss(model, batch, index):
        each_step(index)
        return 0 * model(batch["x"]).float().sum() + values[index]

    return loss


def assert_loss_is(summary, values):
    tenth = len(values) // 10
    first, last = (pytest.approx(fmean(part), rel=1e-4) for part in (values[:tenth], values[-tenth:]))
    assert summary["loss"] == {"first": first, "last": last, "finite": True}
    assert "loss-not-finite" not in finding_ids(summary)


def skip_where_the_division_is_hidden(train, accumulation):
    if accumulation > 1 and not train.__name__.startswith("in_") and torch.__version__ < "2.10":
        pytest.skip("this torch does not show what a plain loop divided its loss by")


@pytest.mark.parametrize("accumulation", [1, 4])
@and_accelerate
def test_the_loss_is_a_batchs_own(train, accumulation):
    skip_where_the_division_is_hidden(train, accumulation)
    summary = train(Job(mlp(), loader(80), with_values(LOSSES), accumulation=accumulation))
    assert_loss_is(summary, LOSSES)
    points = summary["history"]["points"]
    stretches = itertools.pairwise([*(point["step"] for point in points), 80])
    assert [point["loss"] for point in points] == pytest.approx([fmean(LOSSES[a:b]) for a, b in stretches], rel=1e-4)


@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("train", [in_lightning, under_profile, under_run])
def test_a_gradient_scalers_factor_is_no_part_of_the_loss(train, accumulation):
    skip_where_the_division_is_hidden(train, accumulation)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=8)
    summary = train(Job(mlp(), loader(80), with_values(LOSSES), accumulation=accumulation, scaler=scaler))
    assert scaler.get_scale() > 1024
    assert_loss_is(summary, LOSSES)


@pytest.mark.parametrize("train", [under_profile, under_run])
def test_a_division_that_is_not_for_accumulation_is_part_of_the_loss(train):
    summed = with_values([BATCH * value for value in LOSSES])
    assert_loss_is(train(Job(mlp(), loader(80), lambda *arguments: summed(*arguments) / BATCH)), LOSSES)


@pytest.mark.parametrize(("train", "bad"), [*zip(ADAPTERS, [math.nan, math.inf, -math.inf, math.nan], strict=True)])
def test_a_loss_that_stops_being_finite_is_said_once_while_the_job_runs(clock, train, bad):
    said_by_step = []

    def each_step(index):
        clock.step(1)
        said_by_step.append(len(said))

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "(?s).*loss")
        summary = train(Job(mlp(), loader(80), with_values(LOSSES[:30] + [bad] * 50, each_step)))
    assert (said_by_step[30], said_by_step[-1], len(said)) == (0, 1, 1)
    assert "30" in str(said[0].message)
    assert summary["loss"] == {"first": pytest.approx(fmean(LOSSES[:8])), "last": None, "finite": False}
    assert "loss-not-finite" in finding_ids(summary)
    json.dumps(summary, allow_nan=False)


@pytest.mark.filterwarnings("ignore:.*loss")
def test_one_bad_loss_among_thousands_is_seen():
    values = [math.nan if index == 1234 else 1.0 for index in range(2000)]
    summary = under_run(Job(mlp(), loader(100), with_values(values), epochs=20))
    assert summary["loss"] == {"first": 1, "last": 1, "finite": False}
    assert summary["history"]["steps"] == 2000
    steps = [point["step"] for point in summary["history"]["points"]]
    assert steps == sorted(set(steps)) and steps[0] == 0 and 100 <= len(steps) <= 500


# Where the time went


class SlowToSave:
    def __init__(self, clock):
        self.clock = clock

    def __deepcopy__(self, _):
        return self

    def __reduce__(self):
        self.clock.spend(3, "checkpoints")
        return int, ()


@each_adapter
def test_all_wall_time_is_put_down_to_what_took_it(clock, train):
    def slow_backend(graph, _):
        clock.spend(PAUSE_S, "compilation")
        return graph

    def held_out_loss(model, batch):
        output = model(batch["x"])
        clock.spend(0.7, "evaluation")
        return output.mean()

    torch.compiler.reset()
    scaled = torch.compile(lambda x, name: x * len(name), backend=slow_backend)
    job = Job(
        mlp(),
        clock.loader(rows(200), BATCH, 0.005),
        paced(clock, each_step=lambda index: scaled(torch.ones(1), "early" if index < 70 else "later on")),
        lambda parameters: torch.optim.SGD([{"params": parameters, "extra": SlowToSave(clock)}]),
        accumulation=2,
        held_out=clock.loader(rows(3), BATCH, 0.1, "evaluation"),
        held_out_loss=held_out_loss,
        evaluate_every=40,
        save_every=50,
    )
    summary = train(job)
    history, truth = summary["history"], clock.spent_s
    assert truth["evaluation"] > 11 and truth["checkpoints"] > 11 and truth["compilation"] == 2 * PAUSE_S
    assert (history["steps"], history["wall_s"]) == (200, pytest.approx(truth.total(), abs=0.01))
    assert sum(history["spent_s"].values()) == pytest.approx(history["wall_s"])
    activities = ("steps", "data", "evaluation", "checkpoints", "compilation", "profiler", "other")
    # A step that compiles or is recorded may count under that name with its wait for data.
    assert history["spent_s"] == pytest.approx({name: truth[name] for name in activities}, abs=0.1)
    assert (summary["step_time_s"], summary["data_wait_s"]) == pytest.approx((0.015, 0.005), rel=0.02)
    assert finding_ids(summary) & WHOLE_RUN_FINDINGS == {"slow-evaluation", "slow-checkpoints"}


@pytest.mark.parametrize("train", [under_profile, under_run])
def test_a_run_that_slows_down_long_after_the_window(clock, train):
    def seconds(index):
        return 0.01 * (1 + max(0, index - 200) / 100)

    summary = train(Job(mlp(), loader(400), paced(clock, 0, lambda index: clock.spend(seconds(index)))))
    assert summary["step_time_s"] == pytest.approx(fmean(map(seconds, range(WARM_UP, 400))), rel=0.02)
    assert summary["history"]["points"][-1]["step_time_s"] == pytest.approx(seconds(399), rel=0.05)
    assert finding_ids(summary) & WHOLE_RUN_FINDINGS == {"slowing-down"}


def reported(capsys):
    code, output, errors = command(capsys, "report", "out", "--format", "json")
    assert code == 0, errors
    return json.loads(output)


def assert_has_most_of_its_history(summary):
    """Of 150 steps of a second each."""
    assert 90 <= summary["history"]["steps"] <= 150
    assert sum(summary["history"]["spent_s"].values()) == pytest.approx(summary["history"]["wall_s"])
    assert summary["step_time_s"] == pytest.approx(1)
    assert summary["loss"]["finite"] and len(summary["steps"]) == 3


@each_adapter
def test_a_job_that_still_runs_opens_with_its_history(clock, capsys, train):
    opened = []

    def each_step(index):
        if index == 150:
            opened.append(reported(capsys))

    train(Job(mlp(), loader(160), paced(clock, 1, each_step)), dirpath="out")
    assert_has_most_of_its_history(*opened)


@each_adapter
def test_a_job_that_was_killed_opens_with_its_history(clock, capsys, train):
    def each_step(index):
        if index == 150:
            os.kill(os.getpid(), signal.SIGKILL)

    job = Job(mlp(), loader(160), paced(clock, 1, each_step))
    assert exit_codes(lambda: train(job, dirpath="out")) == [-signal.SIGKILL], Path("stderr0").read_text()
    assert_has_most_of_its_history(reported(capsys))
    assert command(capsys, "report", "out", "-o", "page.html")[0] == 0


# Samples. Each takes a millisecond, however it reaches the model.

SIZES = [2, 9, 3, 7, 12] * 12
SAMPLES = sum(SIZES)


def in_uneven_batches():
    ends = list(itertools.accumulate(SIZES))
    return [list(range(end - size, end)) for size, end in zip(SIZES, ends, strict=True)]


def numbered(shape, count=SAMPLES):
    return [{"x": torch.ones(shape(index)), "number": torch.tensor(index)} for index in range(count)]


def joined(chosen):
    return {"x": torch.cat([row["x"] for row in chosen]), "number": torch.stack([row["number"] for row in chosen])}


def packed(chosen):
    batch = joined(chosen)
    return {"x": batch["x"][None], "number": batch["number"][None]}


def short_last_batch():
    return Job(mlp(), DataLoader(numbered(lambda _: IN, 33), 8), epochs=12)


def custom_batch_sampler():
    return Job(mlp(), DataLoader(numbered(lambda _: IN), batch_sampler=in_uneven_batches()))


def joined_graphs():
    return Job(mlp(), DataLoader(numbered(lambda index: (20 + index % 11, IN)), 6, collate_fn=joined))


def packed_rows():
    return Job(mlp(), DataLoader(numbered(lambda index: (20 + index % 11, IN)), 6, collate_fn=packed))


def five_crops():
    return Job(
        mlp(), DataLoader(numbered(lambda _: (5, IN)), 6), lambda model, batch, _: model(batch["x"].flatten(0, 1))
    )


def time_first():
    def collate(chosen):
        batch = default_collate(chosen)
        return batch | {"x": batch["x"].transpose(0, 1)}

    return Job(mlp(), DataLoader(numbered(lambda _: (25, IN)), 6, collate_fn=collate))


def by_the_sample(clock, job):
    def loss(model, batch, index, inner=job.loss):
        value = inner(model, batch, index).mean()
        clock.step(0.001 * batch["number"].numel())
        return value

    job.loss = loss
    return job


@pytest.mark.parametrize(
    "make_job", [short_last_batch, custom_batch_sampler, joined_graphs, packed_rows, five_crops, time_first]
)
@and_accelerate
def test_samples_are_what_the_loader_calls_a_batch(clock, train, make_job):
    assert train(by_the_sample(clock, make_job()))["samples_per_s"] == pytest.approx(1000, rel=0.005)


@pytest.mark.parametrize("train", [in_lightning, under_profile, under_run])
def test_a_batch_that_is_trained_on_in_parts_has_all_its_samples(clock, train):
    def in_parts(model, batch, index):
        *earlier, last = batch["x"].chunk(4)
        for part in earlier:
            model(part).sum().backward()
        return model(last)

    job = by_the_sample(clock, Job(mlp(), DataLoader(numbered(lambda _: IN, 640), 16), in_parts))
    summary = train(job)
    assert (summary["step_time_s"], summary["samples_per_s"]) == pytest.approx((0.016, 1000))


@each_adapter
def test_batches_that_a_dataset_has_joined_are_counted_right_or_not_at_all(clock, train):
    batches = list(joined_graphs().batches)
    job = by_the_sample(clock, Job(mlp(), DataLoader(batches, batch_size=None)))
    assert train(job)["samples_per_s"] in (None, pytest.approx(1000))


class Recurrent(nn.Module):
    """It takes ids whose batch is on this axis, and turns them as its LSTM wants them."""

    def __init__(self, batch_axis, batch_first):
        super().__init__()
        self.turns = batch_first != (batch_axis == 0)
        self.embedding, self.lstm = nn.Embedding(VOCABULARY, WIDTH), nn.LSTM(WIDTH, WIDTH, batch_first=batch_first)

    def forward(self, ids):
        return self.lstm(self.embedding(ids.T if self.turns else ids))[0]


def six_sequences(batch_axis):
    batches = (torch.ones(6, 4 + index % 5, dtype=torch.long) for index in range(30))
    return [{"x": ids.movedim(0, batch_axis)} for ids in batches]


@pytest.mark.parametrize("batch_axis", [0, 1], ids=["ids batch first", "ids sequence first"])
@pytest.mark.parametrize(
    ("train", "has_loader", "batch_first"),
    [
        (under_profile, False, False),
        (under_profile, False, True),
        (under_profile, True, False),
        (under_run, False, False),
        (in_lightning, True, False),
    ],
)
def test_with_no_sampler_a_sequence_layer_tells_the_batch_axis(clock, train, has_loader, batch_first, batch_axis):
    batches = DataLoader(six_sequences(batch_axis), batch_size=None) if has_loader else six_sequences(batch_axis)
    summary = train(Job(Recurrent(batch_axis, batch_first), batches, paced(clock, 0.006)))
    assert (summary["batch_size"], summary["samples_per_s"]) == (6, pytest.approx(1000))


def test_the_batch_axis_of_a_compiled_sequence_first_model_is_unknown(clock):
    encoder = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.TransformerEncoderLayer(WIDTH, 1, WIDTH))
    batches = [{"x": torch.ones(9, 6, dtype=torch.long)}] * 30
    summary = under_profile(Job(torch.compile(encoder, backend="eager"), batches, paced(clock)))
    assert summary["samples_per_s"] is None and "no-samples" in finding_ids(summary)


class OnImages(nn.Conv2d):
    def forward(self, images):
        return super().forward(torch.stack(images) if isinstance(images, list) else images)


@pytest.mark.parametrize("has_loader", [False, True])
@pytest.mark.parametrize(("channels", "count"), [(3, 5), (1, 5), (3, None)], ids=["colour", "grey", "one at a time"])
def test_the_channels_of_images_are_not_taken_for_samples(clock, channels, count, has_loader):
    image = torch.ones(channels, 4, 4)
    batches = [image if count is None else [image] * count] * 30
    model = OnImages(channels, 2, 1)
    with profile(model) as prof:
        for batch in DataLoader(batches, batch_size=None) if has_loader else batches:
            with prof.step():
                model(batch).sum().backward()
                clock.step(0.01)
    summary = prof.result.to_dict()
    assert summary["step_time_s"] == pytest.approx(0.01)
    assert summary["samples_per_s"] is summary["batch_size"] is None and "no-samples" in finding_ids(summary)


# What watching leaves alone


class Marker:
    pass


@each_adapter
def test_no_batch_and_no_graph_lives_longer_than_without_us(train):
    def alive_at_each_step(profiled):
        references, alive = [], []

        def loss(model, batch, index):
            alive.append({(step, name) for step, name, reference in references if reference() is not None})
            output = model(**batch)
            output.grad_fn.metadata["marker"] = marker = Marker()
            references.extend((index, name, weakref.ref(item)) for name, item in (batch | {"graph": marker}).items())
            return output.mean()

        data = [{"input_ids": torch.arange(9), "attention_mask": torch.ones(9, dtype=torch.long)}] * 40 * TEXTS
        train(Job(Attention(), DataLoader(data, TEXTS), loss, accumulation=2), profiled)
        return alive

    gc.disable()
    try:
        ours, plain = alive_at_each_step(True), alive_at_each_step(False)
    finally:
        gc.enable()
    assert [with_us - without for with_us, without in zip(ours, plain, strict=True)] == [set()] * 40


@each_adapter
def test_nothing_is_compiled_again(train):
    def graphs_of(profiled):
        def backend(graph, _):
            graphs.append(graph.code)
            return graph

        torch.compiler.reset()
        graphs, model = [], mlp()
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        job = Job(
            model,
            loader(40),
            lambda _, batch, index: compiled(batch["x"][: 2 if index == 25 else None]).sum(),
            accumulation=2,
            held_out=loader(2),
            held_out_loss=lambda _, batch: compiled(batch["x"]).sum(),
            evaluate_every=10,
        )
        train(job, profiled, steps="4-5", every=12)
        return graphs

    assert graphs_of(True) == graphs_of(False) != []


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@each_adapter
def test_the_weights_are_the_same_bit_for_bit(train):
    def weights(profiled):
        model = nn.Sequential(nn.BatchNorm1d(IN), nn.Dropout(), mlp())
        job = Job(model, DataLoader(rows(20), BATCH, shuffle=True), optimizer=torch.optim.AdamW, epochs=3)
        job.accumulation, job.held_out, job.evaluate_every, job.save_every = 2, loader(2), 10, 20
        train(job, profiled)
        return [*model.state_dict().values(), torch.get_rng_state()]

    assert all(map(torch.equal, weights(True), weights(False)))


def test_the_update_is_known_though_every_cycle_holds_a_window(clock):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with profile(model, steps="2-3", every=10) as profiler:
        for index in range(48):
            with profiler.step():
                model(torch.ones(BATCH, IN)).sum().backward()
                if index % 16 == 15:
                    optimizer.step()
    assert profiler.result.to_dict()["steps_per_update"] == 16


def test_the_flops_of_a_frozen_start_are_not_taken_for_the_runs(clock):
    model = nn.Sequential(*(nn.Linear(IN, IN) for _ in range(12))).requires_grad_(False)
    model[-1].requires_grad_()
    optimizer = torch.optim.SGD(model.parameters())
    with profile(model, peak_tflops=1) as profiler:
        for index in range(200):
            if index == 20:
                model.requires_grad_()
            with profiler.step():
                model(torch.ones(BATCH, IN)).sum().backward()
                clock.step(0.01 if index < 20 else 0.03)
                optimizer.step()
    summary = profiler.result.to_dict()
    assert (summary["mfu"], summary["samples_per_s"]) == (None, pytest.approx(BATCH / summary["step_time_s"]))
    assert finding_ids(summary) & {"work-differs", "slowing-down"} == {"work-differs"}


def test_a_sweep_of_wider_models_does_not_slow_down(clock):
    with watched(peak_tflops=1) as loop:
        for width in (8, 32, 128):
            model = nn.Linear(IN, width)
            optimizer = torch.optim.SGD(model.parameters())
            for _ in range(60):
                model(torch.ones(BATCH, IN)).sum().backward()
                clock.step(width / 1000)
                optimizer.step()
    summary = loop.result.to_dict()
    assert (summary["history"]["steps"], summary["mfu"]) == (180, None)
    assert finding_ids(summary) & {"work-differs", "slowing-down"} == {"work-differs"}


def test_the_file_grows_with_the_logarithm_of_the_run(clock):
    model, x = nn.Linear(1, 1), torch.ones(1, 1)
    with profile(model, stages="predict") as profiler:
        for _ in range(20_000):
            with profiler.step():
                clock.step(0.001)
                model(x)
    lines = (profiler.result.path / "rank0.jsonl").read_text().splitlines()
    assert len(lines) < 2 * 1.1 * (500 + 250 * math.log(20_000 / 500))  # periods and cycles
    summary = profiler.result.to_dict()
    assert (summary["history"]["steps"], summary["step_time_s"]) == (20_000, pytest.approx(0.001))
