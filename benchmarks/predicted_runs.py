"""`estimate` against real runs on this machine's GPU, in bfloat16: memory, the step time and each layer's time.

Nothing was fitted to these runs. They last seconds and repeat one input, so they say little of the power limit.
"""

import gc
import tempfile
from collections.abc import Iterator
from functools import partial

import timm
import torch

from benchmarks.measure import NEEDS_A_REAL_GPU, has_real_gpu, quiet
from lightning_gpuprof import estimate, profile
from lightning_gpuprof.units import scaled, seconds
from tests.support import memory_cases
from tests.support.compiled import seconds as layer_seconds
from tests.support.memory_cases import FUSED, MOMENTUM, Case, images, on_meta, text
from tests.support.training import rows

LLAMA = partial(
    memory_cases.llama, 32000, num_hidden_layers=8, hidden_size=2048, num_attention_heads=16, intermediate_size=5632
)
CASES = {
    "Llama, 8 by 2,048 tokens": Case(LLAMA, partial(text, length=2048), 8, FUSED, "bf16-mixed"),
    "ViT-B/16, batch 128": Case(partial(timm.create_model, "vit_base_patch16_224"), images, 128, FUSED, "bf16-mixed"),
    "ResNet-50, batch 256": Case(partial(timm.create_model, "resnet50"), images, 256, MOMENTUM, "bf16-mixed"),
}
STEPS = 20


def predicted(case: Case) -> dict:
    model = on_meta(case)
    step = partial(case.loss, model, case.batch, "cpu")
    return estimate(model, step, case.optimizer, case.precision, device=torch.cuda.get_device_name()).to_dict()


def measured(case: Case) -> dict:
    gc.collect()
    torch.cuda.empty_cache()
    with torch.device("cuda"):
        model = case.make().train()
    optimizer = case.optimizer(model.parameters())
    with tempfile.TemporaryDirectory() as folder, profile(model, dirpath=folder) as profiler:
        for _ in range(STEPS):
            with profiler.step():
                with torch.autocast("cuda", torch.bfloat16):
                    loss = case.loss(model, case.batch, "cuda")
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    return profiler.result.to_dict()


def layer_error(prediction: dict, real: dict) -> float:
    """The sum of the layers' absolute errors, over the sum of their times."""
    ours, theirs = (
        {name: layer_seconds(row) / len(summary["steps"]) for name, row in rows(summary).items() if row["type"]}
        for summary in (prediction, real)
    )
    return sum(abs(ours[name] - time_s) for name, time_s in theirs.items()) / sum(theirs.values())


def run() -> Iterator[str]:
    if not has_real_gpu():
        yield NEEDS_A_REAL_GPU
        return
    for name, case in CASES.items():
        with quiet():
            prediction, real = predicted(case), measured(case)
        errors = [
            f"{what} {scaled(real['memory'][key], 'B')} {prediction['memory'][key] / real['memory'][key] - 1:+.1%}"
            for what, key in (("peak", "peak_bytes"), ("reserved", "reserved_bytes"))
        ]
        errors.append(f"step {seconds(real['step_time_s'])} {prediction['step_time_s'] / real['step_time_s'] - 1:+.1%}")
        yield f"{name}: {', '.join(errors)}, layers {layer_error(prediction, real):.0%}"
