"""Peak memory against IBM's fine-tuning runs on one and two A100s, from foundation-model-stack/fms-acceleration.

The runs used transformers 4.48 and FSDP 1. Where those held other tensors than today's releases do, so do these models.

They are full fine-tuning, LoRA and QLoRA of Santacoder, Mistral-7B, Mixtral-8x7B and Llama-2-70B, with checkpointing.
The differences were found by studying the same rows, so this is no blind test, although no constant is fitted:

- The loss copied the logits to shift them, which takes 14 bytes for each logit, not 12.
- Under reentrant checkpointing, FSDP 1 kept each frozen block's input and its gradient to the end of backward. That
  doubles the checkpoints, to 10.7 GB for the 70B model. It still does so in torch 2.14.
- TRL left a quantized model's norms in float32 in the baseline runs on one GPU, so the checkpoints are in float32.
- Mixtral's experts were linear layers, which bitsandbytes quantized.
- Santacoder kept its keys and values and took its loss in bfloat16, and accelerate converted outputs to float32.

Without these, Mistral-7B is predicted too low: LoRA by 4% on one GPU and 9% on two, and QLoRA by 7% and 12%. Full
fine-tuning peaks in the optimizer, and is within 0.1% either way.

The one run that ran out of memory but is predicted to fit is QLoRA of Llama-2-70B at batch 4 on two GPUs. It is so
near the limit that fragmentation decides, and FSDP 1 allocates in another order than ``fully_shard``. LoRA on two GPUs
is 3% to 5% too high, by the size of one gathered block: probably FSDP 1 prefetched none.
"""

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import peft
import torch
import transformers as tf
from torch import nn
from torch.nn import functional

from benchmarks.measure import Result, quiet
from benchmarks.prediction.errors import mean_error
from benchmarks.prediction.measured_runs import DATA, rows
from lightning_gpuprof import estimate
from lightning_gpuprof.estimation.model_structure import repeated_blocks

_DEVICE = "A100-SXM4-80GB"
_ADAPTED = ["q_proj", "k_proj", "v_proj", "o_proj", "c_attn"]
_CONFIGS = {
    "bigcode/gpt_bigcode-santacoder": "santacoder",
    "mistralai/Mistral-7B-v0.1": "mistral-7b",
    "mistralai/Mixtral-8x7B-Instruct-v0.1": "mixtral-8x7b",
    "NousResearch/Llama-2-70b-hf": "llama-2-70b",
}


class Run(NamedTuple):
    model: str
    method: str
    has_float32_norms: bool  # as TRL leaves them where it prepares a quantized model itself
    gpus: int
    shape: tuple[int, int]
    autocast: bool

    @property
    def name(self) -> str:
        norms = " with float32 norms" if self.has_float32_norms else ""
        return f"{self.model} {self.method}{norms}, {self.gpus} x {self.shape[0]}"


def runs() -> Iterator[tuple[Run, int | None]]:
    """Each with its peak, or None if it ran out of memory."""
    for row in rows("multi_gpu/fms-acceleration/a100_80gb.csv"):
        gpus = int(row["gpus"])
        run = Run(
            model=_CONFIGS[row["model"]],
            method=row["method"],
            has_float32_norms=row["framework_config"] == "baseline-peft-bnb" and gpus == 1,
            gpus=gpus,
            shape=(int(row["batch_per_gpu"]), int(row["seq_len"])),
            autocast=row["bf16_autocast"] == "True",
        )
        yield run, int(row["peak_allocated_bytes"]) if row["finished"] == "True" else None


class _SeparateExperts(nn.Module):
    """Mixtral's experts as linear layers, which bitsandbytes quantizes. Today they are stacked, and it does not."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.gate = nn.Linear(config.hidden_size, config.num_local_experts, bias=False)
        mlp = tf.models.mistral.modeling_mistral.MistralMLP
        self.experts = nn.ModuleList(mlp(config) for _ in range(config.num_local_experts))
        self.per_token = config.num_experts_per_tok

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        tokens = hidden.flatten(0, 1)
        shares, chosen = self.gate(tokens).softmax(-1, torch.float32).topk(self.per_token)
        shares = (shares / shares.sum(-1, keepdim=True)).to(hidden.dtype)
        total = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            token, rank = torch.where(chosen == index)
            total.index_add_(0, token, (expert(tokens[token]) * shares[token, rank, None]).to(total.dtype))
        return total.view_as(hidden)


def _build(run: Run) -> nn.Module:
    figures = json.loads((DATA / "multi_gpu" / "models" / f"{run.model}.json").read_text())
    config = tf.AutoConfig.for_model(**figures, use_cache=False, bos_token_id=0, eos_token_id=0)
    config.sliding_window = None  # flash-attn needs no mask for it
    with torch.device("meta"):
        model = tf.AutoModelForCausalLM.from_config(config)
        for layer in model.model.layers if config.model_type == "mixtral" else ():
            layer.mlp = _SeparateExperts(config)
        model.bfloat16().train().gradient_checkpointing_enable({"use_reentrant": True})
        for name, module in model.named_modules():
            if run.has_float32_norms and name.endswith("norm"):
                module.float()
        if run.method != "full":
            peft.get_peft_model(model, peft.LoraConfig(r=16, lora_dropout=0.1, target_modules=_ADAPTED))
    return model


def _loss(model: Any, run: Run) -> torch.Tensor:
    """The logits are shifted, and so copied, where today the labels are."""
    tokens, cache = torch.zeros(run.shape, dtype=torch.long), []
    with contextlib.ExitStack() as stack:
        # Santacoder kept its keys and values in spite of checkpointing, as views of these layers' outputs.
        for block in model.transformer.h if run.model == "santacoder" else ():
            stack.enter_context(block.attn.c_attn.register_forward_hook(lambda *call: cache.append(call[-1])))
        hidden = model.base_model(input_ids=tokens).last_hidden_state
    logits = model.lm_head(hidden)
    scores = logits if run.model == "santacoder" else logits.float()
    loss = functional.cross_entropy(scores[:, :-1].contiguous().flatten(0, 1), tokens[:, 1:].flatten())
    if run.autocast:
        logits.float()  # accelerate converts a model's outputs
    return loss


def _hold_recomputed_inputs(model: nn.Module) -> None:
    """FSDP 1 hooks the input of a frozen block, which keeps that input and its gradient until backward ends."""
    held: list[torch.Tensor] = []

    def hold(_block: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if torch.is_grad_enabled():  # under reentrant checkpointing, only as the block runs again
            inputs[0].register_hook(held.append)
            held.append(inputs[0])

    def release_after_backward(_embedding: nn.Module, _inputs: Any, output: torch.Tensor) -> None:
        output.register_hook(lambda _gradient: held.clear())

    for block in repeated_blocks(model):
        block.register_forward_pre_hook(hold)
    model.get_input_embeddings().register_forward_hook(release_after_backward)


@functools.cache
def predicted_memory(run: Run) -> dict[str, Any]:
    with quiet():
        model = _build(run)
        if run.gpus > 1 and run.method != "full":
            _hold_recomputed_inputs(model)
        quantize = "nf4" if run.method == "qlora" else None
        step, precision = functools.partial(_loss, model, run), "bf16-mixed" if run.autocast else None
        profile = estimate(
            model, step, torch.optim.AdamW, precision, device=_DEVICE, shards=run.gpus, quantize=quantize
        )
    return profile.to_dict()["memory"]


def results() -> Iterator[Result]:
    peaks = dict(runs())  # on two GPUs the two ways to set up QLoRA are one run, measured twice
    for gpus in (1, 2):
        errors = {
            run.name: predicted_memory(run)["peak_bytes"] / peak - 1
            for run, peak in peaks.items()
            if run.gpus == gpus and peak is not None
        }
        yield mean_error(f"fine-tuning, {gpus} x A100: peak memory", errors, 0.03)
    wrong = [run.name for run, peak in peaks.items() if predicted_memory(run)["fits"] != (peak is not None)]
    yield Result(f"  of {len(peaks)} runs, those where `fits` is wrong", len(wrong), 0, "; ".join(wrong))
