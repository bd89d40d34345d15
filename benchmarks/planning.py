"""What a whole plan costs, and whether its short cuts change its rows. Each round has a process of its own.

The time is the process's CPU time, with building the model and without imports. A plan traces five of a run of equal
blocks, at a few batch sizes, and derives the rest. Where blocks alternate, as Gemma's do between two kinds of
attention, it traces them all.
"""

import json
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import peft  # noqa: F401 (imports are not timed)
import torch
import transformers as tf
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.measure import Result, interleaved, json_from, paired
from lightning_gpuprof.planning import named_models, planner
from lightning_gpuprof.schema.plan import Question
from tests.support.plan_rows import errors_against_estimate

TOKENS, ROUNDS = 2048, 3
_LLAMA_3 = {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192, "use_cache": False}
CONFIGS = {
    "8B": tf.LlamaConfig(**_LLAMA_3, intermediate_size=14336),
    "70B": tf.LlamaConfig(
        **_LLAMA_3, hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64
    ),
}


def bare_s(size: str) -> float:
    """The CPU time of forward and backward on torch's own fake tensors. It runs twice, as the first also imports."""
    with FakeTensorMode():
        model, tokens = tf.LlamaForCausalLM(CONFIGS[size]), torch.zeros(1, TOKENS, dtype=torch.long)
        for _ in range(2):
            model.zero_grad()
            start = time.process_time()
            model(tokens, labels=tokens).loss.backward()
    return time.process_time() - start


def planned(size: str, device: str, checks: bool = False) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        CONFIGS[size].save_pretrained(folder)
        start = time.process_time()
        workload = named_models.workload_of(folder, tokens=TOKENS, shape=None, trust_remote_code=False)
    plans = planner.plan(workload, Question(devices=[device], gpus=[8]), lambda *_: None).plans
    figures = {
        "plan_s": time.process_time() - start,
        "bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }
    if checks:
        errors = [error for plan in plans for error in errors_against_estimate(workload, plan).values()]
        figures |= {"rows": len(plans), "error": max(map(abs, errors))}
    return figures


def run() -> Iterator[Result]:
    for device in ("L40S", "H100 80GB HBM3"):
        rounds = interleaved({size: partial(json_from, __name__, size, device) for size in CONFIGS}, ROUNDS, warm_up=0)
        small, large = ([each["plan_s"] for each in rounds[size]] for size in CONFIGS)
        bare = [each["bare_s"] for each in rounds["8B"]]
        yield paired(f"8B on 8 x {device}, three methods, over a bare fake step", small, bare, 12)
        yield paired("  the same for 70B, over 8B", large, small, 2.5)
        yield Result("  the peak of its process, GB", max(each["bytes"] for each in rounds["70B"]) / 1e9, 3)
    checked = json_from(__name__, "8B", "H100 80GB HBM3", "--check")
    detail = f"{checked['rows']} rows: peak, reserved memory, step time and rates"
    yield Result("8B: a row against its full estimate, largest error", checked["error"], 0.02, detail)


if __name__ == "__main__":
    bare = bare_s("8B")
    print(json.dumps({"bare_s": bare, **planned(sys.argv[1], sys.argv[2], checks="--check" in sys.argv)}))
