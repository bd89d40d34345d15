"""Training runs that others measured on real GPUs, each with the model and the step that it ran.

peft's reserved memory is taken without the 0.48 GB of data that its benchmark keeps on the GPU. The QLoRA steps are in
float32 and hold their logits during backward, as their recorded memory shows.

Left out are four of peft's methods that cannot be set up without weights, timm's models that have since changed, and
NeuSight's A100 and AMD rows, whose times include much ``cudaMalloc``.
"""

import csv
import dataclasses
import json
import os
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import peft
import timm
import torch
import transformers as tf
from torch import nn

from benchmarks.measure import quiet
from lightning_gpuprof.estimation.events import MemoryLog
from lightning_gpuprof.estimation.fake_step import traced_job
from lightning_gpuprof.estimation.request import checked_request
from tests.support.reference import SHARED

T = TypeVar("T")
DATA = SHARED / "measured"
TF32 = frozenset({"convolution"})  # torch's default, which all these runs kept
_TIMM_EVERY = {"nchw": 6, "nhwc": 36}  # the rows are sorted by speed, so a regular sample covers all sizes
_NEED_VALUES = ("BOFT", "FROD", "SHIRA", "WAVEFT")  # these methods cannot be set up on the meta device
_IMAGE_CACHE_BYTES = 480_000_000  # the prompt embeddings and latents that peft's benchmark keeps on the GPU
# width, inner width, layers, heads, key heads, vocabulary, whether the head is tied
_QWEN = {
    "0.5B": (896, 4864, 24, 14, 2, 151936, True),
    "1.5B": (1536, 8960, 28, 12, 2, 151936, True),
    "3B": (2048, 11008, 36, 16, 2, 151936, True),
    "7B": (3584, 18944, 28, 28, 4, 152064, False),
}


class Setup(NamedTuple):
    model: nn.Module
    step: Callable[[], torch.Tensor]
    optimizer: Any = None
    precision: str | None = None
    quantize: str | None = None


class MeasuredRun(NamedTuple):
    name: str
    gpu: str
    build: Callable[[], Setup | None]  # None if today's libraries do not give the model that was measured
    is_fitted: bool = False  # constants are fitted to it, so it never counts as a check
    step_s: float | None = None
    reserved_bytes: int | None = None  # without what the benchmark kept on the GPU beside the step
    peak_bytes: int | None = None


def rows(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader((DATA / name).read_text().splitlines()))


def cached(name: str, trace: Callable[[], T]) -> T:
    """Set GPUPROF_BENCH_CACHE to a folder to keep the fake steps, while only the time model changes."""
    folder = os.environ.get("GPUPROF_BENCH_CACHE")
    if not folder:
        return trace()
    path = Path(folder, f"{name}.pickle")
    if not path.exists():
        path.write_bytes(pickle.dumps(trace()))
    return pickle.loads(path.read_bytes())


def log_of(run: MeasuredRun) -> MemoryLog | None:
    return cached(f"{run.name} on {run.gpu}", partial(_traced, run))


def _traced(run: MeasuredRun) -> MemoryLog | None:
    with quiet():
        if (setup := run.build()) is None:
            return None
        options = {"device": run.gpu, "quantize": setup.quantize}
        request = checked_request(setup.model.train(), setup.optimizer, setup.precision, **options)
        return traced_job(request, setup.step).memory_log


def image_generation_runs() -> Iterator[MeasuredRun]:
    configs = json.loads((DATA / "peft/imagegen_configs.json").read_text())
    for index, row in enumerate(rows("peft/imagegen.csv")):
        yield MeasuredRun(
            row["name"].replace("--flux2-klein", "").removesuffix("-default"),
            row["gpu"],
            partial(_flux, configs[row["name"]]["peft_config"]),
            is_fitted=index % 2 == 1,
            step_s=float(row["step_ms"]) / 1e3,
            reserved_bytes=int(row["max_reserved_bytes"]) - _IMAGE_CACHE_BYTES,
        )


class _ClippingAdamW(torch.optim.AdamW):
    def step(self) -> None:
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0, foreach=True)
        super().step()


def _flux(adapter: dict[str, Any] | None) -> Setup | None:
    if adapter and adapter["peft_type"] in _NEED_VALUES:
        return None
    from diffusers import Flux2Transformer2DModel

    with torch.device("meta"):
        model = Flux2Transformer2DModel(**json.loads((DATA / "peft/flux2-klein-4b.config.json").read_text()))
    model.bfloat16().enable_gradient_checkpointing()
    if adapter:
        model = _adapted(model, adapter)
    inputs = {
        "hidden_states": torch.empty(2, 1024, 128, dtype=torch.bfloat16),
        "encoder_hidden_states": torch.empty(2, 512, 7680, dtype=torch.bfloat16),
        "timestep": torch.zeros(2),
        "img_ids": torch.zeros(2, 1024, 4),
        "txt_ids": torch.zeros(2, 512, 4),
    }
    return Setup(model, lambda: model(**inputs).sample.float().square().mean(), _ClippingAdamW)


def _adapted(model: nn.Module, adapter: dict[str, Any]) -> nn.Module:
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[adapter["peft_type"]]
    known = {field.name for field in dataclasses.fields(config_class) if field.init}
    config = config_class(**{key: value for key, value in adapter.items() if key in known})
    with torch.device("meta"):
        return peft.get_peft_model(model, config)


def qlora_runs() -> Iterator[MeasuredRun]:
    for row in rows("canifinetune/rtx4080.csv"):
        if row["method"] == "qlora":
            size, checkpointing = row["model"].split("-")[1], row["checkpointing"] == "True"
            yield MeasuredRun(
                f"Qwen {size}, {row['batch']} x {row['seq']}{', checkpointing' if checkpointing else ''}",
                row["gpu"],
                partial(_qwen, size, (int(row["batch"]), int(row["seq"])), int(row["rank"]), checkpointing),
                peak_bytes=int(float(row["peak_allocated_gib"]) * 2**30),
            )


def _qwen(size: str, shape: tuple[int, int], rank: int, checkpointing: bool) -> Setup:
    """In float32, as prepare_model_for_kbit_training leaves it. Paged optimizers keep their state outside torch."""
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    figures = dict(zip((*names, "vocab_size", "tie_word_embeddings"), _QWEN[size], strict=True))
    with torch.device("meta"):
        model = tf.Qwen2ForCausalLM(tf.Qwen2Config(**figures, use_cache=False))
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=targets))
    tokens, held = torch.zeros(shape, dtype=torch.long), []

    def step() -> torch.Tensor:
        held.append(model(input_ids=tokens, labels=tokens))  # the logits were alive during backward
        return held[0].loss

    return Setup(model, step, torch.optim.SGD, quantize="nf4")


def neusight_runs() -> Iterator[MeasuredRun]:
    for row in rows("neusight/end_to_end.csv"):
        is_noisy = "A100" in row["device"] or "AMD" in row["device"]  # their times include much cudaMalloc
        if row["mode"] == "train" and not is_noisy and not row["model"].startswith("switch"):
            yield MeasuredRun(
                f"{row['model']}, {row['batch']} x {row['seq']}",
                row["device"],
                partial(_language_model, row["model"], (int(row["batch"]), int(row["seq"]))),
                step_s=float(row["total_ms"]) / 1e3,
            )


def _language_model(name: str, shape: tuple[int, int]) -> Setup:
    config = tf.AutoConfig.for_model(**json.loads((DATA / f"neusight/model_configs/{name}.json").read_text()))
    head = tf.AutoModelForMaskedLM if name.startswith("bert") else tf.AutoModelForCausalLM
    with torch.device("meta"):
        model = head.from_config(config, attn_implementation="eager", dtype=torch.float32)
    tokens = torch.ones(shape, dtype=torch.long)
    return Setup(model, lambda: model(input_ids=tokens, labels=tokens).loss)


def timm_runs() -> Iterator[MeasuredRun]:
    for layout, every in _TIMM_EVERY.items():
        for index, row in enumerate(rows(f"timm/benchmark-train-amp-{layout}-pt112-cu113-rtx3090.csv")[::every]):
            yield MeasuredRun(
                f"{row['model']}, {layout}",
                "NVIDIA GeForce RTX 3090",
                partial(_vision_model, row, layout),
                is_fitted=index % 2 == 1,
                step_s=float(row["train_step_time"]) / 1e3,
            )


def _vision_model(row: dict[str, str], layout: str) -> Setup | None:
    timm.layers.set_fused_attn(False)
    memory_format = torch.channels_last if layout == "nhwc" else torch.contiguous_format
    try:
        with torch.device("meta"):
            model = timm.create_model(row["model"]).to(memory_format=memory_format)
    except (RuntimeError, NotImplementedError):  # a name that timm has dropped, or set-up code that needs values
        return None
    millions = sum(parameter.numel() for parameter in model.parameters()) / 1e6
    if abs(millions - float(row["param_count"])) > 0.02:
        return None
    batch, side = int(row["train_batch_size"]), int(row["train_img_size"])
    images = torch.empty(batch, 3, side, side, device="meta", memory_format=memory_format)

    def step() -> torch.Tensor:
        output = model(images)
        scores = output[0] if isinstance(output, tuple) else output
        return nn.functional.cross_entropy(scores, torch.zeros(batch, dtype=torch.long))

    return Setup(model, step, partial(torch.optim.SGD, lr=1e-4, momentum=0.9, nesterov=True), "16-mixed")
