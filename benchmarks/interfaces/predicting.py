"""``estimate`` over one bare step on fake tensors, and the ``plan`` command over a process that runs such a step."""

import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import torch
import transformers as tf
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.measure import COMMAND, Result, interleaved, paired, show, wall_time_s
from lightning_gpuprof import estimate

TOKENS, ROUNDS = 1024, 3
CONFIGS = {
    "a 6-layer GPT-NeoX": tf.GPTNeoXConfig(
        num_hidden_layers=6, hidden_size=512, num_attention_heads=8, intermediate_size=2048, use_cache=False
    ),
    "Qwen2.5's 32B": tf.Qwen2Config(
        num_hidden_layers=64,
        hidden_size=5120,
        num_attention_heads=40,
        num_key_value_heads=8,
        intermediate_size=27648,
        use_cache=False,
    ),
}


def bare_step_s(config: tf.PretrainedConfig) -> float:
    with FakeTensorMode():
        model, tokens = tf.AutoModelForCausalLM.from_config(config), torch.zeros(1, TOKENS, dtype=torch.long)
        start = time.process_time()
        model(tokens, labels=tokens).loss.backward()
        torch.optim.AdamW(model.parameters()).step()
    return time.process_time() - start


def estimate_s(config: tf.PretrainedConfig) -> float:
    with torch.device("meta"):
        model = tf.AutoModelForCausalLM.from_config(config)
    tokens, start = torch.zeros(1, TOKENS, dtype=torch.long), time.process_time()
    str(estimate(model, lambda: model(tokens, labels=tokens).loss, torch.optim.AdamW, device="H100 80GB HBM3"))
    return time.process_time() - start


def run() -> Iterator[Result]:
    for name, config in CONFIGS.items():
        times = interleaved({"ours": partial(estimate_s, config), "bare": partial(bare_step_s, config)}, ROUNDS)
        yield paired(f"estimate, {name} / a bare fake step", times["ours"], times["bare"], None)
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            plan = (*COMMAND, "plan", folder, "--device", "H100 80GB HBM3", "--gpus", "8", "--tokens", str(TOKENS))
            commands = {"ours": plan, "bare": (sys.executable, "-m", __spec__.name, name)}
            times = interleaved({key: partial(wall_time_s, *it) for key, it in commands.items()}, ROUNDS, warm_up=0)
        yield paired(f"plan, {name} / a process with a bare fake step", times["ours"], times["bare"], None)


if __name__ == "__main__":
    bare_step_s(CONFIGS[sys.argv[1]]) if sys.argv[1:] else show(run())
