"""Answers of ``plan`` that are built by hand, with round figures."""

from lightning_gpuprof.schema.plan import Answer, Plan, Recipe

TOKENS, TOTAL_TOKENS, PRICE = 1000, 3.6e8, 2.0
GB = 10**9


def plan(name, step_time_s=None, *, gpus=1, batch=1, peak=20, **others):
    """One without a step time does not fit. Sizes are in GB, of a card of 48."""
    method, _, checkpointing = name.partition("+")
    figures = {
        "method": method,
        "checkpointing": bool(checkpointing),
        "device": "NVIDIA L40S",
        "gpus": gpus,
        "sharding": "none" if gpus == 1 else "ddp",
        "precision": "bf16-true" if "lora" in method else "bf16-mixed",
        "batch": batch,
        "accumulate": 1,
        "fits": step_time_s is not None,
        "peak_bytes": peak * GB,
        "reserved_bytes": (peak + 1) * GB,
        "capacity_bytes": 48 * GB,
        "trainable_params": 40 * 10**6 if "lora" in method else 8 * 10**9,
    }
    if step_time_s is not None:
        rate = gpus * batch / step_time_s
        hours = TOTAL_TOKENS / (rate * TOKENS) / 3600
        figures |= {"step_time_s": step_time_s, "exposed_communication_s": 0.0, "samples_per_s": rate}
        figures |= {"tokens_per_s": rate * TOKENS, "hours": hours, "cost": hours * gpus * PRICE}
    return Plan(**figures | others)


def answer(*plans, **others):
    names = {each.method + "+checkpointing" * each.checkpointing: each for each in plans}
    recipes = {
        name: Recipe(adapted=["q_proj"] * ("lora" in name), rank=16, blocks=["layers.*"], trained=[]) for name in names
    }
    ranked = sorted(plans, key=lambda each: -(each.samples_per_s or 0))
    return Answer(
        **{"model": "llama", "params": 8 * 10**9, "sample": "1,000 tokens", "recipes": recipes} | others, plans=ranked
    )
