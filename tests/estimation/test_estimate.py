"""Estimates against closed formulas and against real runs of the same step."""

import contextlib
import copy
import json
import random
import resource
import sys
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from lightning_gpuprof import annotate, compare, estimate, load, profile
from lightning_gpuprof.errors import InputError
from tests.support.cases import CASES, build, case_of
from tests.support.forks import exit_codes
from tests.support.reference import keys_of
from tests.support.training import (
    BATCH,
    HIDDEN,
    IN,
    MLP_BACKWARD,
    MLP_FORWARD,
    OUT,
    SEES_SAVED,
    finding_ids,
    first_output,
    flops,
    mlp,
    rows,
    where_known,
)

PASSES = ("forward", "backward", "recompute")
MLP_PARAMETERS = (IN + 1) * HIDDEN + (HIDDEN + 1) * OUT
MLP_SAVED = 4 * BATCH * (IN + HIDDEN)  # the input of each product
# Before torch 2.10 saved bytes come from the step's allocations, and such a batch is none of them.
MLP_SAVED_OF_AN_OLDER_BATCH = MLP_SAVED if SEES_SAVED else MLP_SAVED - 4 * BATCH * IN


def flops_by_layer(summary):
    return {name: [row[phase]["flops"] for phase in PASSES] for name, row in rows(summary).items() if row["type"]}


def estimate_mlp(model=None, **options):
    model = mlp() if model is None else model
    return estimate(model, lambda: model(torch.randn(BATCH, IN)).sum(), **options)


@pytest.mark.parametrize("name", keys_of(CASES))
def test_case_is_exact_for_each_layer_and_pass(name):
    case = case_of(name)
    with torch.device("meta"):
        model, data = build(case)
    summary = estimate(model, lambda: first_output(model(data)).sum()).to_dict()

    layers = {name.replace(".m.", "."): counts for name, counts in flops_by_layer(summary).items()}
    assert flops(summary) == tuple(case["flops"][phase] for phase in PASSES)
    for layer, expected in case["layers"].items():
        assert layers[layer] == [expected[phase] for phase in PASSES], layer
    saved = summary["memory"]["saved_bytes"]
    if SEES_SAVED:
        assert saved == pytest.approx(case["saved_bytes"], rel=0.02)
    elif name in ("convT_g4/full", "depthwise/full"):  # they save the batch alone, which allocations do not show
        assert saved is None
    elif "llama" not in name:  # an older torch runs its grouped heads unfused on a CPU
        assert saved == pytest.approx(case["saved_bytes"], rel=0.1)
    assert summary["trainable_params"] == case["trainable_params"]


SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 96, "vocab_size": 99}
TOKENS = torch.arange(3, 67).view(2, 32)
PADDED = (torch.arange(32) < torch.tensor([[32], [20]])).long()
SEQUENCES = torch.ones(2, 8, 16)


def llama():
    return tf.LlamaForCausalLM(tf.LlamaConfig(**SMALL, num_key_value_heads=2, use_cache=False))


def checkpointed_lora(reentrant):
    model = llama()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM", lora_dropout=0.1))


def t5():
    config = tf.T5Config(d_model=32, d_kv=8, d_ff=64, num_layers=1, vocab_size=99, decoder_start_token_id=0)
    return tf.T5ForConditionalGeneration(config)


def text_loss(model, mask=PADDED):
    return model(TOKENS, attention_mask=mask, labels=TOKENS).loss


def masked_loss(model):
    keep = PADDED[:, -8:].bool()
    return model(model(SEQUENCES).repeat(1, 1, 4)[keep]).sum() + model(SEQUENCES).masked_select(keep[..., None]).norm()


def ctc_loss(model):
    scores = model(SEQUENCES).float().log_softmax(-1).transpose(0, 1)
    return nn.functional.ctc_loss(scores, TOKENS[:, :3], torch.tensor([8, 8]), torch.tensor([3, 2]))


def selective_loss(model):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.addmm.default else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    return checkpoint(model, SEQUENCES, use_reentrant=False, context_fn=contexts).sum()


MODELS = {
    "gpt2": (lambda: tf.GPT2LMHeadModel(tf.GPT2Config(n_layer=1, n_embd=32, n_head=4, vocab_size=99)), text_loss),
    "bert": (lambda: tf.BertForMaskedLM(tf.BertConfig(**SMALL)), text_loss),
    "t5": (t5, text_loss),
    "opt, which draws a number for each layer": (
        lambda: tf.OPTForCausalLM(tf.OPTConfig(**SMALL, ffn_dim=8)),
        text_loss,
    ),
    "vit": (
        lambda: tf.ViTForImageClassification(tf.ViTConfig(**SMALL, image_size=16, patch_size=4)),
        lambda model: model(torch.ones(2, 3, 16, 16), labels=torch.tensor([0, 1])).loss,
    ),
    "llama, whose mask of ones is dropped": (llama, partial(text_loss, mask=torch.ones_like(TOKENS))),
    "lora, reentrant": (partial(checkpointed_lora, True), text_loss),
    "lora, not reentrant": (partial(checkpointed_lora, False), text_loss),
    "experts": (lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**SMALL, num_key_value_heads=2)), text_loss),
    "lstm": (lambda: nn.LSTM(16, 40, 2, bidirectional=True), lambda model: model(SEQUENCES)[0].sum()),
    "packed gru": (
        lambda: nn.GRU(16, 8),
        lambda model: model(nn.utils.rnn.pack_padded_sequence(SEQUENCES, [8, 3], batch_first=True))[0].data.sum(),
    ),
    "bilinear": (lambda: nn.Bilinear(16, 16, 4), lambda model: model(SEQUENCES, SEQUENCES).sum()),
    "masked positions": (lambda: nn.Linear(16, 4), masked_loss),
    "ctc": (lambda: nn.Linear(16, 70), ctc_loss),
    "sampling grid": (
        lambda: nn.Linear(16, 3),
        lambda model: nn.functional.affine_grid(model(SEQUENCES[:, :2]), [2, 1, 4, 5], align_corners=False).sum(),
    ),
    "selective checkpoint": (lambda: nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0), selective_loss),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("precision", [None, "bf16-mixed"])
@pytest.mark.parametrize("name", MODELS)
def test_estimate_agrees_with_a_real_step(name, precision):
    if precision and name == "lstm" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("this CPU has no LSTM in bfloat16")
    if name == "experts" and not hasattr(torch.nn.functional, "grouped_mm"):
        pytest.skip("with this torch, transformers loops over the experts that were chosen")
    make, loss_of = MODELS[name]
    model = make()
    estimated = estimate(model, partial(loss_of, model), torch.optim.AdamW, precision).to_dict()

    optimizer = torch.optim.AdamW(model.parameters())
    with profile(model, steps=0) as profiler, profiler.step():
        with torch.autocast("cpu", torch.bfloat16, enabled=precision is not None):
            loss = loss_of(model)
        loss.backward()
        optimizer.step()
    real = profiler.result.to_dict()

    assert flops(real)[0] > 0
    assert flops_by_layer(estimated) == flops_by_layer(real)
    for size in ("param_bytes", "grad_bytes", "optimizer_bytes"):
        assert estimated["memory"][size] == real["memory"][size]
    assert real["memory"]["saved_bytes"] == where_known(estimated["memory"]["saved_bytes"], rel=0.02)
    fused = any("flash_attention" in entry["name"] for entry in real["operators"])
    unfused = name in ("gpt2", "bert", "t5") or ("llama" in name and not fused)  # an older torch, with grouped heads
    assert ("unfused-attention" in finding_ids(estimated)) == unfused


def estimate_llama_7b():
    """A fork's peak of resident memory starts at what it holds, so the rise of that peak is the estimate's own."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with torch.device("meta"):
        model = tf.LlamaForCausalLM(tf.LlamaConfig(use_cache=False))
    tokens = torch.zeros(1, 2048, dtype=torch.long)
    summary = estimate(model, lambda: model(tokens, labels=tokens).loss, torch.optim.AdamW, "bf16-mixed").to_dict()
    rise = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    Path("7b.json").write_text(json.dumps([summary, rise * (1024 if sys.platform == "linux" else 1)]))


def test_llama_7b_matches_the_closed_formula_in_little_memory():
    assert exit_codes(estimate_llama_7b) == [0], Path("stderr0").read_text()
    summary, added_bytes = json.loads(Path("7b.json").read_text())

    tokens, layers, width, inner, vocabulary = 2048, 32, 4096, 11008, 32000
    weights = layers * (4 * width * width + 3 * width * inner) + width * vocabulary
    forward = 2 * tokens * weights + layers * 4 * tokens * tokens * width
    parameters = weights + width * vocabulary + (2 * layers + 1) * width
    assert flops(summary) == (forward, 2 * forward, 0)
    assert summary["memory"]["param_bytes"] == summary["memory"]["grad_bytes"] == 4 * parameters
    assert summary["memory"]["optimizer_bytes"] == pytest.approx(8 * parameters, rel=1e-6)
    assert 0 < added_bytes < 2e9


def test_it_shows_no_times_and_says_what_it_assumed():
    result = estimate_mlp(optimizer=torch.optim.AdamW)
    summary = result.to_dict()

    assert (summary["timer"], summary["step_time_s"], summary["memory"]["fits"]) == ("none", None, None)
    costs = [*summary["phases"].values(), *(row[phase] for row in summary["layers"] for phase in PASSES)]
    assert {cost.get(key) for cost in costs for key in ("time_s", "flops_per_s", "counted_time_s", "wall_s")} == {None}
    assert finding_ids(summary) - {"saved-bytes-partly"} == {"estimate"}
    assert "AdamW" in str(result)


@pytest.mark.parametrize(
    ("optimizer", "state_bytes"),
    [
        (torch.optim.AdamW, 8 * MLP_PARAMETERS + 4 * 4),  # two moments, and a counter for each tensor
        (partial(torch.optim.AdamW, fused=True), 8 * MLP_PARAMETERS + 4 * 4),
        (lambda parameters: torch.optim.SGD(parameters, momentum=0.9, foreach=True), 4 * MLP_PARAMETERS),
        (torch.optim.SGD, 0),
        (None, None),
    ],
)
def test_optimizer_state(optimizer, state_bytes):
    assert estimate_mlp(optimizer=optimizer).to_dict()["memory"]["optimizer_bytes"] == state_bytes


@pytest.mark.parametrize(("precision", "size"), [("bf16-true", 2), ("16-true", 2), (32, 4), ("64-true", 8)])
def test_true_precisions_convert_weights_and_inputs(precision, size):
    model, data = mlp(), torch.randn(BATCH, IN)
    memory = estimate(model, lambda: model(data).sum(), precision=precision).to_dict()["memory"]

    assert memory["param_bytes"] == memory["grad_bytes"] == size * MLP_PARAMETERS
    assert memory["saved_bytes"] == MLP_SAVED_OF_AN_OLDER_BATCH * size // 4
    assert model[0].weight.dtype == data.dtype == torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("model_device", ["cpu", "meta"])
@pytest.mark.parametrize("source", ["cpu", "meta", "made on meta", "moved to meta", "moved to cuda", "made on cuda"])
def test_inputs_may_be_anywhere(model_device, source):
    model, real, meta = mlp().to(model_device), torch.randn(BATCH, IN), torch.randn(BATCH, IN, device="meta")
    data = {
        "cpu": lambda: real,
        "meta": lambda: meta,
        "made on meta": lambda: torch.randn(BATCH, IN, device="meta"),
        "moved to meta": lambda: real.to(torch.device("meta")),
        "moved to cuda": lambda: real.cuda().to("cuda"),
        "made on cuda": lambda: torch.randn(BATCH, IN, device="cuda"),
    }[source]
    summary = estimate(model, lambda: model(data()).sum()).to_dict()

    assert flops(summary) == (MLP_FORWARD, MLP_BACKWARD, 0)
    assert summary["memory"]["saved_bytes"] == (MLP_SAVED if "made" in source else MLP_SAVED_OF_AN_OLDER_BATCH)


def test_a_huge_input_is_not_allocated():
    model, batch = mlp(), 2**40
    summary = estimate(model, lambda: model(torch.randn(batch, IN)).sum()).to_dict()
    assert summary["memory"]["saved_bytes"] == MLP_SAVED * batch // BATCH


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.norm, self.drop = nn.LSTM(4, 4), nn.BatchNorm1d(4, momentum=None), nn.Dropout()
        self.seen, self.history, self.last = torch.zeros(()), [], None

    def forward(self, x):
        self.seen.add_(random.random())
        result = torch.zeros(x.shape)
        result += self.drop(self.rnn(self.norm(x))[0]) + torch.randn(4)
        self.history.append(result)
        self.last = result
        return result


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_the_generators_come_back_unchanged(fails):
    model, teacher, data = Stateful(), nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True)
    model.norm.bias.requires_grad_(False)
    grad = model.norm.weight.grad = torch.ones(4)
    weight, before = model.norm.weight, copy.deepcopy(model)
    parameters, generators = list(model.parameters()), (torch.get_rng_state(), random.getstate())

    def step():
        loss = (model(data) - teacher(data)).sum() + weight.norm()
        return None if fails else loss

    with pytest.raises(InputError) if fails else contextlib.nullcontext():
        estimate(model, step, torch.optim.AdamW)

    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    assert all(now is then for now, then in zip(model.parameters(), parameters, strict=True))
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert weight.grad is grad and grad.tolist() == [1] * 4 and not model.norm.bias.requires_grad
    assert model.rnn.weight_ih_l0.grad is data.grad is teacher.weight.grad is None
    assert (model.seen.item(), model.history, model.last) == (0, [], None)
    assert torch.equal(model.eval().rnn(data)[0], before.eval().rnn(data)[0])
    assert not nn.modules.module._global_forward_hooks


def test_it_works_without_gradients_outside_and_on_a_compiled_model():
    with torch.inference_mode():
        summary = estimate_mlp(torch.compile(mlp(), fullgraph=True)).to_dict()
    assert flops(summary) == (MLP_FORWARD, MLP_BACKWARD, 0)
    assert rows(summary)["0"]["forward"]["flops"] == 2 * BATCH * IN * HIDDEN


def test_sparse_gradients_are_noted():
    model = nn.Embedding(99, 4, sparse=True)
    assert "sparse" in finding_ids(estimate(model, lambda: model(TOKENS).sum()).to_dict())


def test_a_frozen_model_has_no_backward():
    summary = estimate_mlp(mlp().requires_grad_(False).eval(), optimizer=torch.optim.AdamW).to_dict()
    assert flops(summary) == (MLP_FORWARD, 0, 0)
    assert summary["memory"]["saved_bytes"] == where_known(0)
    assert {"no-backward", "eval-mode"} <= finding_ids(summary)


def test_ranges_and_uncounted_work_are_listed():
    model = mlp()

    def step():
        with annotate("inverse"):
            return torch.linalg.inv(model(torch.randn(BATCH, IN))[:2]).sum()

    summary = estimate(model, step).to_dict()
    assert summary["ranges"][0]["backward"]["flops"] == MLP_BACKWARD + 2 * 2 * 2**3  # and two 2x2 products
    assert {"op": "aten::linalg_inv", "time_s": None} in summary["uncounted"]


def test_a_value_that_is_only_looked_at_is_guessed_and_noted():
    model = mlp()

    def step():
        loss = model(torch.randn(BATCH, IN)).sum()
        if loss.isnan():
            raise RuntimeError("diverged")
        print(f"{loss:.2f} {loss.item()}")
        return loss

    summary = estimate(model, step).to_dict()
    assert flops(summary) == (MLP_FORWARD, MLP_BACKWARD, 0)
    assert "guessed-values" in finding_ids(summary)


def until_converged(output):
    while not output.sum() < 1e-3:
        pass


@pytest.mark.parametrize(
    ("loss_of", "message"),
    [
        (lambda output: output[output > 0].sum(), "needs the values of a tensor in aten::index"),
        (lambda output: output[: int(output.argmax())].sum(), "needs the values"),
        (until_converged, "needs the values"),
        (lambda output: output, r"must return the loss.*shape \(4, 2\)"),
        (lambda output: {"loss": output.sum()}, "must return the loss.*dict"),
        (lambda output: output @ output, "failed on fake tensors: RuntimeError"),
    ],
)
def test_a_step_that_cannot_be_estimated_is_explained(loss_of, message, capfd):
    model = mlp()
    with pytest.raises(InputError, match=message):
        estimate(model, lambda: loss_of(model(torch.randn(BATCH, IN))))
    assert capfd.readouterr().err == ""
    assert flops(estimate_mlp(model).to_dict())[0] == MLP_FORWARD


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model": "llama"}, "takes the model first"),
        ({"model": nn.LazyLinear(2)}, "no shape yet"),
        ({"step": lambda batch: 0}, "step must take no argument"),
        ({"step": torch.ones(())}, "step must take no argument"),
        ({"optimizer": torch.optim.SGD(mlp().parameters())}, "optimizer must be a class"),
        ({"optimizer": list}, "not one torch optimizer"),
        ({"precision": "fp8"}, "precision='fp8' is not valid. Choose from 32-true"),
    ],
)
def test_wrong_arguments(given, message):
    with pytest.raises(InputError, match=message):
        estimate(**{"model": mlp(), "step": lambda: torch.ones(()), **given})


def test_it_refuses_to_start_beside_another_profiler():
    with torch.profiler.profile(), pytest.raises(InputError, match="another one is active"):
        estimate_mlp()


def test_it_is_saved_only_on_request_and_can_be_compared(tmp_path):
    full = estimate_mlp()
    assert full.path is None and not list(tmp_path.iterdir())

    model = mlp()
    model[0].requires_grad_(False)
    head = estimate_mlp(model, name="head", dirpath="out")
    assert load("out").to_dict() == head.to_dict()
    ratio = compare({"full": full, "head": head.path}).to_dict()["runs"][1]["ratio"]
    assert ratio["backward_flops"] == pytest.approx(2 * BATCH * HIDDEN * OUT / MLP_BACKWARD)
    assert ratio["backward_time_s"] is None
