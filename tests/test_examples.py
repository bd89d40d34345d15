"""Every example runs as a user would run it, at a small size."""

import json
import os
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from lightning_gpuprof import load
from lightning_gpuprof.cli import main
from lightning_gpuprof.schema.trial import Request
from tests.support.compiled import flops_by_layer
from tests.support.forked_trials import ForkedTrials
from tests.support.forks import exit_codes, stderr_of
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


def run_in_a_fork(script, *arguments):
    """As `run`, without the seconds that a new process takes to import the libraries."""

    def as_main():
        warnings.resetwarnings()
        warnings.showwarning = lambda message, *_: os.write(2, f"{message}\n".encode())
        sys.argv = [str(EXAMPLES / script), *map(str, arguments)]
        with open("stdout", "w") as sys.stdout:
            runpy.run_path(sys.argv[0], run_name="__main__")
        sys.stdout = sys.__stdout__

    if torch.cuda.device_count():  # a fork cannot be kept from a GPU that this process has seen
        return run(script, *arguments)
    assert exit_codes(as_main) == [0], stderr_of(0)
    assert "lightning-gpuprof:" not in stderr_of(0)
    return Path("stdout").read_text()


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
    ("command", "steps"),
    [
        (["fabric_loop.py"], [10, 11, 12]),
        (["lightning_cli/main.py"], [10, 11, 12]),
        (["hydra_config/main.py", "gpuprof.steps=5-7"], [5, 6, 7]),
    ],
)
def test_ways_to_switch_it_on(command, steps):
    assert "Costliest layers" in run_in_a_fork(*command)
    assert (load(".").to_dict()["steps"], per_step(".")[0]) == (steps, FORWARD)


def test_the_environment_switches_it_on():
    output = run("environment/train.py", LIGHTNING_GPUPROF=str(EXAMPLES / "environment/profile.yaml"))
    assert "Costliest layers" in output
    assert (load(".").to_dict()["steps"], per_step(".")[0]) == ([10, 11, 12], FORWARD)


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        (["lightning_cli/main.py", "fit", "-c", EXAMPLES / "lightning_cli/profile.yaml"], "--trainer.callbacks"),
        (["hydra_config/main.py"], "gpuprof"),
    ],
)
def test_one_line_switches_it_off(arguments, line, tmp_path):
    run_in_a_fork(*arguments, f"{line}.enabled=false")
    assert not list(tmp_path.rglob("gpuprof"))


def test_plain_loop():
    assert "Backward ran at" in run("plain_loop.py")
    assert [row["name"] for row in load(".").to_dict()["ranges"]] == ["loss"]


def test_huggingface_trainer():
    run_in_a_fork("huggingface_trainer.py")
    forward, backward, _ = per_step("outputs")
    assert backward == 2 * forward > 0


def test_pretrained_resnet():
    pytest.importorskip("timm")
    pretrained("timm/resnet18.a1_in1k")
    run("pretrained_resnet.py", "--batch-size", 1)
    assert per_step(".")[0] == pytest.approx(2 * 1.814e9, rel=0.002)  # torchvision lists 1.814 G multiply-adds


def mobilenet_convolutions(size):
    """Each one's inputs, outputs, kernel, groups and output size, by table 2 of the MobileNetV2 paper."""
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    width, size = 32, size // 2
    yield 3, width, 3, 1, size
    for expansion, outputs, blocks, stride in stages:
        for block in range(blocks):
            inner = width * expansion
            if expansion > 1:
                yield width, inner, 1, 1, size
            size //= 1 if block else stride
            yield inner, inner, 3, inner, size
            yield inner, outputs, 1, 1, size
            width = outputs
    yield width, 1280, 1, 1, size


def test_methods_on_mobilenet_have_the_flops_of_the_closed_formula(capfd, monkeypatch):
    pytest.importorskip("torchvision")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    batch, size, rank = 2, 64, 4
    flags = f"--methods full,head,lora:{rank}+checkpointing --train-steps 4 --format json --dirpath runs"
    script = [sys.executable, str(EXAMPLES / "train_mobilenet.py"), f"--batch-size={batch}", f"--image-size={size}"]
    assert main(["compare", *flags.split(), "--", *script]) == 0
    comparison = json.loads(capfd.readouterr().out)

    layers = list(mobilenet_convolutions(size))
    base = [
        2 * batch * side**2 * outputs * kernel**2 * inputs // groups for inputs, outputs, kernel, groups, side in layers
    ]
    dense = [layer for layer in layers if layer[3] == 1]  # a rank of 4 cannot be shared among the others' groups
    down = [2 * batch * side**2 * rank * kernel**2 * inputs for inputs, _, kernel, _, side in dense]
    adapters = sum(down) + sum(2 * batch * side**2 * rank * outputs for _, outputs, _, _, side in dense)
    head = 2 * batch * 1280 * 10
    forward = sum(base) + head
    # The images need no gradient.
    lora_backward = sum(base[1:]) + 2 * adapters - down[0] + 2 * head
    expected = {
        "full": [forward, 2 * forward - base[0], 0],
        "head": [forward, head, 0],
        "lora:4+checkpointing": [forward + adapters, lora_backward, sum(base) + adapters],
    }
    keys = ("forward_flops", "backward_flops", "recompute_flops")
    assert {run["name"]: [run["per_step"][key] for key in keys] for run in comparison["runs"]} == expected
    assert [len(run["loss_curve"]) for run in comparison["runs"]] == [4, 4, 4]
    assert "names no winner" in comparison["warnings"][0]["message"]
    assert os.listdir() == ["runs"] and "frozen-batchnorm" in finding_ids(load("runs/head").to_dict())


def test_the_script_to_tune_has_room_for_two_changes():
    with ForkedTrials(lambda: runpy.run_path(EXAMPLES / "slow_loader.py", run_name="__main__")) as trials:
        [profiled] = trials.run("", Request(steps=8, records=True, proposes=True)).ranks
    edits = {proposal.id: proposal.edit for proposal in profiled.proposals}
    assert "`num_workers=" in edits["workers"] and "without `checkpoint`" in edits["no-checkpointing"]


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
