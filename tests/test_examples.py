"""Every example runs as a user would run it, at a small size."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_gpuprof import load
from tests.support.compiled import flops_by_layer
from tests.support.reference import ROOT, require
from tests.support.training import finding_ids, flops

EXAMPLES = ROOT / "examples"
# The classifier of the loop and config examples: 784 -> 512 -> 10 at batch 128.
FORWARD = 2 * 128 * (784 * 512 + 512 * 10)


def run(script, *arguments, **variables):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **variables}
    command = [sys.executable, EXAMPLES / script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert "lightning-gpuprof:" not in done.stderr
    return done.stdout


def pretrained(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        found = hub.hf_hub_download(name, "model.safetensors")
    except Exception:
        found = None
    require(found, f"the pretrained model {name}")


def per_step(path):
    summary = load(path).to_dict()
    return [count // len(summary["steps"]) for count in flops(summary)]


@pytest.mark.parametrize(
    ("command", "variables", "steps"),
    [
        (["fabric_loop.py"], {}, [10, 11, 12]),
        (["lightning_cli/main.py"], {}, [10, 11, 12]),
        (["hydra_config/main.py", "gpuprof.steps=5-7"], {}, [5, 6, 7]),
        (["environment/train.py"], {"LIGHTNING_GPUPROF": str(EXAMPLES / "environment/profile.yaml")}, [10, 11, 12]),
    ],
)
def test_ways_to_switch_it_on(command, variables, steps):
    assert "Costliest layers" in run(*command, **variables)
    assert (load(".").to_dict()["steps"], per_step(".")[0]) == (steps, FORWARD)


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        (["lightning_cli/main.py", "fit", "-c", EXAMPLES / "lightning_cli/profile.yaml"], "--trainer.callbacks"),
        (["hydra_config/main.py"], "gpuprof"),
    ],
)
def test_one_line_switches_it_off(arguments, line, tmp_path):
    run(*arguments, f"{line}.enabled=false")
    assert not list(tmp_path.rglob("gpuprof"))


def test_plain_loop():
    assert "Backward ran at" in run("plain_loop.py")
    assert [row["name"] for row in load(".").to_dict()["ranges"]] == ["loss"]


def test_huggingface_trainer():
    run("huggingface_trainer.py")
    forward, backward, _ = per_step("outputs")
    assert backward == 2 * forward > 0


def test_pretrained_resnet():
    pytest.importorskip("timm")
    pretrained("timm/resnet18.a1_in1k")
    run("pretrained_resnet.py", "--batch-size", 1)
    assert per_step(".")[0] == pytest.approx(2 * 1.814e9, rel=0.002)  # torchvision lists 1.814 G multiply-adds


def test_seven_methods_on_mobilenet(tmp_path):
    pytest.importorskip("torchvision")
    output = run("compare_mobilenet.py", "--image-size", 64, "--steps", 4)
    assert "Comparison of 7 runs" in output
    backward = {path.name: per_step(path)[1] for path in (tmp_path / "gpuprof/mobilenet").iterdir() if path.is_dir()}
    assert backward["head-only"] == 2 * 2 * 1280 * 10
    assert backward["head-only"] < backward["last-blocks"] < backward["bias-only"] == backward["batchnorm-only"]
    assert backward["bias-only"] < backward["lora"] < backward["full"] == backward["checkpointing"]
    assert "frozen-batchnorm" in finding_ids(load("gpuprof/mobilenet/head-only").to_dict())


def test_three_methods_on_distilgpt2():
    pretrained("distilbert/distilgpt2")
    assert "Comparison of 3 runs" in run("compare_distilgpt2.py", "--tokens", 16, "--steps", 2)
    full, lora, both = (per_step(f"gpuprof/distilgpt2/{name}") for name in ("full", "lora", "lora-checkpointing"))
    assert full[1] == 2 * full[0] and lora[1] < 0.6 * full[1]
    assert full[2] == lora[2] == 0 < both[2] < both[0]


def test_compiled_model():
    output = run("compiled_model.py")
    assert "What compilation gained" in output
    (eager, compiled) = (flops_by_layer(load(folder).to_dict()) for folder in sorted(Path("gpuprof").iterdir()))
    assert eager == compiled
    assert compiled["1.up"] == (3 * 2 * 512 * 256 * 1024, 3 * 4 * 512 * 256 * 1024)
