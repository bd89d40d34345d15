"""Which ways a plan tries, and that its short cuts give what a full estimate gives."""

import gc
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers as tf
from torch import nn

import lightning_gpuprof
from lightning_gpuprof import largest_batch
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.estimation import allocator
from lightning_gpuprof.estimation.fake_step import traced_job
from lightning_gpuprof.estimation.request import checked_request
from lightning_gpuprof.planning import planner
from lightning_gpuprof.planning.tracer import TraceCache, Tracer
from lightning_gpuprof.planning.workload import ScriptSettings, Workload
from lightning_gpuprof.schema.fake_call import Operation
from lightning_gpuprof.schema.plan import Question
from tests.support.plan_rows import errors_against_estimate

WIDTH, DEPTH, TOKENS = 4096, 9, 512


class Block(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, data):
        Block.calls += 1
        return data + self.down(self.up(self.norm(data)).relu())


class Chain(nn.Module):
    def __init__(self, depth=DEPTH):
        super().__init__()
        self.embedding = nn.Embedding(1000, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, 10)

    def features(self, data):
        for block in self.blocks:
            data = block(data)
        return data

    def forward(self, tokens):
        return self.head(self.features(self.embedding(tokens))).float().square().mean()


class Tapped(Chain):
    """The loss also takes the output of a block that a plan would skip."""

    def features(self, data):
        outputs = [data := block(data) for block in self.blocks]
        return outputs[-1] * outputs[4]


class Branched(Chain):
    def features(self, data):
        return sum([block(data) for block in self.blocks])


class Squared(Chain):
    """Each sample meets every other, as in a contrastive loss."""

    def features(self, data):
        pooled = super().features(data).mean(1)
        return (pooled @ pooled.T).softmax(-1) @ pooled


def workload_of(kind=Chain, **settings):
    with torch.device("meta"):
        model = kind()

    def step(size):
        return model(torch.zeros(size, TOKENS, dtype=torch.long, device="meta"))

    return Workload(name="chain", model=model, step=step, sample="512 tokens", **settings)


def answer(workload, device="L40S", **question):
    return planner.plan(workload, Question(devices=[device], **question), lambda *_: None)


@pytest.fixture(scope="module")
def on_four():
    workload = workload_of(partial(Chain, 7))
    return workload, answer(workload, "RTX 4090", gpus=[1, 4], methods=["full", "lora"], total_tokens=1e9, price=2.0)


def test_each_way_is_tried_once_and_ranked(on_four):
    plans = on_four[1].plans
    shardings = {"full": ("none", "ddp", "zero1", "zero2", "fsdp"), "lora": ("none", "ddp", "fsdp")}
    expected = [(name, on, each) for name, all_ in shardings.items() for each in all_ for on in (False, True)]
    assert sorted((plan.method, plan.checkpointing, plan.sharding) for plan in plans) == sorted(expected)
    rates = [plan.tokens_per_s or 0 for plan in plans]
    assert rates == sorted(rates, reverse=True) and [plan.fits for plan in plans] == [rate > 0 for rate in rates]
    # A weight, its gradient, two moments, the temporary of foreach and a place in DDP's bucket, each in float32.
    ddp = [plan.peak_bytes for plan in plans if (plan.method, plan.sharding) == ("full", "ddp")]
    assert min(ddp) >= 6 * 4 * on_four[1].params


def test_rates_hours_and_cost_are_the_whole_jobs(on_four):
    for plan in (plan for plan in on_four[1].plans if plan.fits):
        assert plan.tokens_per_s == pytest.approx(plan.gpus * plan.batch * TOKENS / plan.step_time_s)
        assert plan.hours == pytest.approx(1e9 / plan.tokens_per_s / 3600)
        assert plan.cost == pytest.approx(plan.hours * plan.gpus * 2.0)


def test_rows_agree_with_estimate_and_largest_batch(on_four):
    workload, found = on_four
    for plan in {(plan.method, plan.sharding): plan for plan in found.plans}.values():
        errors = errors_against_estimate(workload, plan)
        assert errors == pytest.approx(dict.fromkeys(errors, 0), abs=0.02), plan
    (plan,) = (
        each for each in found.plans if (each.method, each.checkpointing, each.sharding) == ("full", False, "fsdp")
    )
    options = {"device": plan.device, "shards": 4}
    assert plan.batch == largest_batch(workload.model, workload.step, workload.optimizer, plan.precision, **options)


def test_a_global_batch_is_kept_by_accumulation_and_a_plan_can_be_saved(tmp_path):
    workload = workload_of(partial(Chain, 2))
    found = answer(
        workload, "L4", gpus=[2], methods=["full+checkpointing"], global_batch=2400, save=2, dirpath=str(tmp_path)
    )
    assert all(plan.gpus * plan.batch * plan.accumulate == 2400 and plan.accumulate > 2 for plan in found.plans)
    saved = lightning_gpuprof.load(found.saved).to_dict()
    assert saved["steps_per_update"] == found.plans[1].accumulate
    assert saved["job"]["tokens_per_s"] == pytest.approx(found.plans[1].tokens_per_s, rel=0.02)
    assert saved["memory"]["peak_bytes"] == pytest.approx(found.plans[1].peak_bytes, rel=0.02)


def test_a_scripts_batch_that_does_not_fit_stands_beside_one_that_does():
    script = ScriptSettings(trainer="lightning", precision="32-true", batch=1024, accumulate=3, gpus=1)
    plans = answer(workload_of(partial(Chain, 2), script=script), "L4", methods=["full+checkpointing"]).plans
    assert [(plan.fits, plan.batch * plan.accumulate, plan.precision) for plan in plans] == [
        (True, 3072, "32-true"),
        (False, 3072, "32-true"),
    ]
    assert plans[1].batch == 1024 and plans[1].step_time_s is None


@pytest.mark.parametrize(
    ("trainer", "zero1_bytes"), [("lightning", 2 + 2 + 2 + 2 * 3 / 4), ("transformers", 2 + 2 + 2 + 4 * 4 / 4)]
)
def test_a_plan_on_deepspeed_counts_its_float32_copies(trainer, zero1_bytes, tmp_path):
    script = ScriptSettings(trainer=trainer, precision="bf16-true", batch=1, accumulate=1, gpus=4)
    workload = workload_of(partial(Chain, 4), script=script)
    found = answer(workload, methods=["full+checkpointing"])
    per_weight = {plan.sharding: plan.peak_bytes / found.params for plan in found.plans}
    # DeepSpeed's update holds the whole weight in 2 bytes, and a quarter of five float32 tensors: the master weight,
    # its gradient, two moments and the temporary of foreach. ZeRO-1 holds the whole gradient and its place in a bucket
    # too. It peaks before the temporary exists under DeepSpeed, and with two moments and the temporary in 2 bytes each
    # under Lightning, which uses torch's.
    assert per_weight["zero2"] == pytest.approx(2 + 4 * 5 / 4, rel=0.03)
    assert per_weight["zero1"] == pytest.approx(zero1_bytes, rel=0.03)
    number = [plan.sharding for plan in found.plans].index("zero2") + 1
    found = answer(workload, methods=["full+checkpointing"], save=number, dirpath=str(tmp_path))
    memory = lightning_gpuprof.load(found.saved).to_dict()["memory"]
    assert memory["optimizer_bytes"] == pytest.approx(4 * 2 / 4 * found.params, rel=0.01)
    assert memory["peak_bytes"] == pytest.approx(per_weight["zero2"] * found.params, rel=0.01)


def test_a_head_alone_is_not_tried_under_checkpointing():
    assert [plan.checkpointing for plan in answer(workload_of(partial(Chain, 2)), methods=["head"]).plans] == [False]


def test_a_plan_leaves_the_garbage_collector_as_it_found_it():
    frozen, thresholds = [], gc.get_threshold()
    gc.freeze()
    answer(workload_of(partial(Chain, 2)), methods=["head"], global_batch=2)
    assert gc.get_threshold() == thresholds
    assert not any(each is frozen for each in gc.get_objects())  # which leaves out the frozen objects


def test_a_recipe_tells_of_unused_weights_and_of_how_far_backward_goes():
    workload = workload_of(partial(Chain, 7))
    workload.model.spare = nn.Parameter(torch.empty(8, device="meta"))
    recipes = answer(workload, methods=["last:2+checkpointing", "full+checkpointing"], global_batch=2).recipes
    assert [(each.has_unused_weights, each.blocks_in_backward) for each in recipes.values()] == [(False, 2), (True, 7)]


def test_notes_say_where_4_bits_or_bfloat16_do_little():
    workload = workload_of(partial(Chain, 1))
    workload.model.embedding = nn.Embedding(24 * WIDTH, WIDTH, device="meta")  # three times the block's 8
    quantized, precision = answer(workload, "T4", methods=["qlora"], precision="bf16-true", global_batch=2).notes[:2]
    assert "packs only 25%" in quantized.message and "--precision 16-mixed" in precision.message


def test_a_method_that_cannot_apply_fails_before_any_step():
    with pytest.raises(InputError, match="Use last:2 or less"):
        answer(replace(workload_of(partial(Chain, 2)), step=pytest.fail), methods=["full", "last:3"])


def test_a_usual_method_that_cannot_apply_is_a_note_and_one_that_was_asked_for_an_error():
    model = nn.Sequential(nn.Linear(4096, 4096, device="meta"), nn.BatchNorm1d(4096, device="meta"))

    def step(size):
        return model(torch.empty(size, 4096, device="meta")).square().sum()

    workload = Workload(name="one layer", model=model, step=step, sample="4096")
    found = answer(workload, global_batch=64)
    assert {plan.method for plan in found.plans} == {"full"}
    assert any(note.message.startswith("lora is left out") for note in found.notes)
    with pytest.raises(InputError, match="lora finds no linear"):
        answer(workload, methods=["lora"])
    with pytest.raises(InputError, match="Use --total-samples"):
        answer(workload, global_batch=64, total_tokens=1e9)
    with pytest.raises(InputError, match="Use --total-samples"):  # also where the first method does not fit
        answer(replace(workload, step=lambda size: step(size * 2**20)), total_tokens=1e9)
    with pytest.raises(InputError, match="does not divide among 3 GPUs"):
        answer(workload, gpus=[3], global_batch=64)


def test_without_bfloat16_adapters_train_on_frozen_matrices_in_float16():
    workload = workload_of(partial(Chain, 2))
    found = answer(workload, "T4", methods=["lora"], global_batch=1)
    assert {(plan.precision, plan.frozen_in_half) for plan in found.plans} == {("16-mixed", True)}
    assert 2 * found.params < found.plans[0].peak_bytes < 3 * found.params
    assert {weight.dtype for weight in workload.model.parameters()} == {torch.float32}


def test_weights_that_backward_does_not_reach_do_not_count_as_trained():
    class Probed(Chain):
        def features(self, data):
            with torch.no_grad():
                features = super().features(data)
            return features * 2 if features.sum() > 0 else features

    found = answer(workload_of(partial(Probed, 2)), global_batch=4)
    assert {(plan.method, plan.trainable_params) for plan in found.plans} == {("full", 10 * (WIDTH + 1))}
    assert any("adapters of lora get no gradient" in note.message for note in found.notes)
    assert [note.id for note in found.notes].count("guessed-values") == 1


def test_a_sparse_embedding_is_never_sharded():
    workload = workload_of(partial(Chain, 2), optimizer=torch.optim.SGD)
    workload.model.embedding.sparse = True
    assert {plan.sharding for plan in answer(workload, gpus=[2], methods=["full"], global_batch=4).plans} == {"ddp"}


def outline(job):
    memory = allocator.replay(*job.memory_log, 2**50)
    operators = [(each.name, each.outputs) for each in job.memory_log.events if isinstance(each, Operation)]
    return memory.peak_bytes, memory.reserved_bytes, operators


def check_short_cuts(workload, size, **spread):
    request = checked_request(workload.model, workload.optimizer, "bf16-mixed", device="L40S", **spread)
    tracer = Tracer(workload.model, workload.step, TraceCache())
    Block.calls = 0
    *_, job = (tracer.job(request, each) for each in (2, 3, size))
    calls = Block.calls
    assert outline(job) == outline(traced_job(request, partial(workload.step, size)))
    return calls


def test_five_blocks_at_two_sizes_give_all_blocks_at_a_third():
    assert check_short_cuts(workload_of(), 11, shards=4, accumulate=2) == 5 * 2


@pytest.mark.parametrize("kind", [Tapped, Branched, Squared])
def test_steps_that_only_look_regular_give_the_same_as_a_full_trace(kind):
    check_short_cuts(workload_of(kind), 11, replicas=2)


def test_an_encoder_and_a_decoder_are_each_written_out():
    config = tf.T5Config(
        num_layers=8, num_decoder_layers=7, d_model=64, d_ff=64, vocab_size=99, decoder_start_token_id=0
    )
    with torch.device("meta"):
        model = tf.T5ForConditionalGeneration(config).train()

    def step(size):
        tokens = torch.zeros(size, 16, dtype=torch.long)
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    check_short_cuts(replace(workload_of(), model=model, step=step), 5, shards=2)
