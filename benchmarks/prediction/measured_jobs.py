"""Language models that others trained on several GPUs, each rebuilt with transformers and peft.

LLM Foundry's rows are a sample of seven models at three lengths. Runs that are compiled or offloaded are left out, as
are fsdp_qlora's Yi and fms-acceleration's second set of QLoRA runs.
"""

import itertools
import json
from collections.abc import Iterator
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import peft
import torch
import transformers as tf
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from benchmarks.measure import quiet
from benchmarks.prediction.measured_runs import DATA, cached, rows
from lightning_gpuprof.estimation.fake_step import traced_job
from lightning_gpuprof.estimation.job import JobStep
from lightning_gpuprof.estimation.request import checked_request

A100_40, A100_80, H100 = "NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3"
_FOUNDRY_NETWORK = 0.9 * 1600 / 8  # GB/s of bus bandwidth, from the Gb/s that its page states
_FMS_MODELS = {"santacoder": "santacoder", "Mistral": "mistral-7b", "Mixtral": "mixtral-8x7b", "70b": "llama-2-70b"}
_ANSWER_AI_GPUS = {
    "RTX 3090": "NVIDIA GeForce RTX 3090",
    "RTX 4090": "NVIDIA GeForce RTX 4090",
    "A5000 24GB": "NVIDIA RTX A5000",
    "A6000 Ada 48GB": "NVIDIA RTX 6000 Ada Generation",
    "A100 40GB SMX": A100_40,
    "H100 80GB SXM": H100,
}


class MeasuredJob(NamedTuple):
    source: str
    model: str
    gpu: str
    gpus: int
    batch: int  # of one GPU
    tokens: int
    step_s: float  # of one batch
    precision: str | None = "bf16-mixed"
    dtype: torch.dtype = torch.float32  # of the weights; peft makes its adapters float32
    zero: int = 3  # 0 is DDP
    accumulate: int = 1
    checkpointing: str = "none"  # or "full", "reentrant", "selective layer" or "selective op"
    method: str = "full"
    adapters: tuple[int, tuple[str, ...] | str] | None = None  # their rank and their layers
    node_gb_per_s: float | None = None
    network_gb_per_s: float | None = None

    @property
    def name(self) -> str:
        zero = "" if self.zero == 3 else f", ZeRO {self.zero}"
        checkpointing = "" if self.checkpointing == "none" else f", {self.checkpointing} checkpointing"
        gpus = f"{self.gpus} {self.gpu.removeprefix('NVIDIA ')}"
        return f"{self.model} {self.method}, {self.batch} x {self.tokens}{checkpointing}{zero} on {gpus}"

    @property
    def links(self) -> dict[str, float]:
        rates = {"node_gb_per_s": self.node_gb_per_s, "network_gb_per_s": self.network_gb_per_s}
        return {key: rate for key, rate in rates.items() if rate}


def all_jobs() -> list[MeasuredJob]:
    return [*llm_foundry(), *fms_acceleration(), *fsdp_qlora(), *torchtitan(), *ultrascale()]


def llm_foundry() -> Iterator[MeasuredJob]:
    """A sample: seven of its nine models, and three of its eight lengths."""
    for row in rows("multi_gpu/llm-foundry/mpt_fsdp.csv"):
        if row["model"] in ("mpt-350m", "mpt-760m") or row["seq_len"] not in ("512", "2048", "8192"):
            continue
        accumulate = int(row["grad_accum"])
        yield MeasuredJob(
            "LLM Foundry",
            row["model"],
            {"a100_40gb": A100_40, "a100_80gb": A100_80, "h100_80gb": H100}[row["gpu"]],
            *(int(row[key]) for key in ("gpus", "micro_batch", "seq_len")),
            float(row["step_s"]) / accumulate,
            accumulate=accumulate,
            checkpointing="full" if row["checkpointing"] == "True" else "none",
            network_gb_per_s=_FOUNDRY_NETWORK if row["gpu"].startswith("a100") else None,
        )


def fms_acceleration() -> Iterator[MeasuredJob]:
    for row in rows("multi_gpu/fms-acceleration/a100_80gb.csv"):
        if row["finished"] == "True" and row["framework_config"] != "baseline-peft-bnb":  # it upcasts on one GPU
            model = next(name for part, name in _FMS_MODELS.items() if part in row["model"])
            yield MeasuredJob(
                "fms-acceleration",
                model,
                A100_80,
                *(int(row[key]) for key in ("gpus", "batch_per_gpu", "seq_len")),
                float(row["step_s"]),
                precision="bf16-mixed" if row["bf16_autocast"] == "True" else None,
                dtype=torch.bfloat16,
                checkpointing="reentrant",
                method=row["method"],
                adapters=(16, tuple(row["target_modules"].split())) if row["lora_r"] else None,
            )


def fsdp_qlora() -> Iterator[MeasuredJob]:
    for row in rows("multi_gpu/fsdp-qlora/runs.csv"):
        if row["model"].startswith("llama") and "True" not in (row["cpu_offload"], row["activation_offload"]):
            gpus, batch = int(row["gpus"]), int(row["batch_per_gpu"])
            yield MeasuredJob(
                "fsdp_qlora",
                row["model"],
                _ANSWER_AI_GPUS[row["gpu"]],
                gpus,
                batch,
                int(row["seq_len"]),
                float(row["time_s"]) / ceil(int(row["samples"]) / (gpus * batch)),
                precision="bf16-true",
                zero=3 if row["sharding"] == "FULL_SHARD" else 0,
                checkpointing="reentrant",
                method=row["method"],
                adapters=(64, "all-linear"),
            )


def torchtitan() -> Iterator[MeasuredJob]:
    for row in rows("multi_gpu/torchtitan/fsdp2.csv"):
        if row["compile"] == "False":
            batch, tokens = int(row["batch_per_gpu"]), int(row["seq_len"])
            yield MeasuredJob(
                "torchtitan",
                row["model"],
                A100_80 if "A100" in row["gpu"] else "NVIDIA H100 96GB HBM2e",
                int(row["gpus"]),
                batch,
                tokens,
                batch * tokens / float(row["tokens_per_s_per_gpu"]),
                checkpointing=row["checkpointing"],
                network_gb_per_s=None if "A100" in row["gpu"] else 0.9 * 400,
            )


def ultrascale() -> Iterator[MeasuredJob]:
    """The network's rate is what that cluster's all-reduce reached on as many nodes."""
    measured = rows("multi_gpu/ultrascale/collectives_256mb.csv")
    network = {row["gpus"]: float(row["bandwidth_gb_s"]) for row in measured if row["op"] == "AllReduce"}
    for row in rows("multi_gpu/ultrascale/data_parallel.csv"):
        batch, tokens = int(row["micro_batch"]), int(row["seq_len"])
        yield MeasuredJob(
            "Ultra-Scale Playbook",
            row["model"],
            H100,
            int(row["gpus"]),
            batch,
            tokens,
            batch * tokens / float(row["tokens_per_s_per_gpu"]),
            zero=int(row["zero"]),
            accumulate=int(row["grad_accum"]),
            network_gb_per_s=network[row["gpus"]],
        )


def steps_of(job: MeasuredJob) -> list[JobStep]:
    return cached(f"{job.source}, {job.name}, {job.accumulate} to an update", partial(_traced, job))


def _traced(job: MeasuredJob) -> list[JobStep]:
    tokens = torch.zeros(job.batch, job.tokens, dtype=torch.long)
    parallelism = {"shards": job.gpus, "zero": job.zero} if job.zero else {"replicas": job.gpus}
    quantize = "nf4" if job.method == "qlora" else None
    with quiet():
        model = _model(job)
        options = {"device": job.gpu, "quantize": quantize, "accumulate": job.accumulate, **parallelism}
        request = checked_request(model, torch.optim.AdamW, job.precision, **options)
        return traced_job(request, lambda: model(input_ids=tokens, labels=tokens).loss).steps


def _model(job: MeasuredJob) -> torch.nn.Module:
    config = json.loads((DATA / f"multi_gpu/models/{job.model}.json").read_text()) | {"use_cache": False}
    if config["model_type"] == "gpt2":
        config["n_positions"] = job.tokens
    if config["model_type"] == "mistral":  # flash-attn ran it without a dense mask
        config["sliding_window"] = None
    with torch.device("meta"):
        model = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(**config), dtype=job.dtype)
        _checkpoint(model, job.checkpointing)
        if job.adapters:
            rank, layers = job.adapters
            model = peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_dropout=0.1, target_modules=layers))
    return model.train()


def _checkpoint(model: Any, kind: str) -> None:
    if kind == "none":
        return
    options = {"context_fn": _keeping_attention_and_half_the_matmuls} if kind == "selective op" else {}
    model.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant", **options})
    for layer in model.model.layers[::2] if kind == "selective layer" else ():
        layer.gradient_checkpointing = False


def _keeping_attention_and_half_the_matmuls() -> Any:
    turns = {is_recompute: itertools.cycle((True, False)) for is_recompute in (False, True)}

    def policy(context: Any, operator: Any, *_: Any, **__: Any) -> CheckpointPolicy:
        is_matmul = operator is torch.ops.aten.mm.default
        keeps = next(turns[context.is_recompute]) if is_matmul else "scaled_dot_product" in str(operator)
        return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)
