"""The ``plan`` command, on a local config."""

import csv
import io
import json
import sys
from pathlib import Path

import pytest

from lightning_gpuprof import load
from lightning_gpuprof.cli import main
from lightning_gpuprof.planning import named_models
from lightning_gpuprof.planning.progress import shown_progress
from tests.support.plans import answer, plan

WIDTH, INNER, LAYERS, VOCABULARY = 2048, 8192, 2, 32000
LLAMA = {"model_type": "llama", "hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS}
LLAMA |= {"num_attention_heads": 16, "vocab_size": VOCABULARY}
KEYS = {"method", "checkpointing", "device", "gpus", "sharding", "precision", "batch", "accumulate", "fits"}
KEYS |= {"peak_bytes", "reserved_bytes", "step_time_s", "exposed_communication_s", "samples_per_s", "tokens_per_s"}
KEYS |= {"hours", "cost"}


@pytest.fixture
def command(capsys):
    Path("config.json").write_text(json.dumps(LLAMA))

    def run(line):
        try:
            code = main(["plan", *line.split()])
        except SystemExit as error:
            code = error.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def asked(monkeypatch):
    """What the planner, or a script, was asked. Both print, and answer at once."""
    calls = []

    def answering(subject, question, progress=None):
        print("a library's chatter")
        calls.append((subject, question))
        return answer(plan("lora", 0.5), plan("full", peak=160))

    monkeypatch.setattr("lightning_gpuprof.planning.planner.plan", answering)
    monkeypatch.setattr("lightning_gpuprof.cli.plan.answer_for", answering)
    monkeypatch.setattr(named_models, "workload_of", lambda name, **settings: (name, settings))
    return calls


def test_a_llama_on_one_four_and_eight_gpus(command):
    flags = "--device L40S --gpus 1,4,8 --tokens 2048 --total-tokens 1e9 --price 0.9"
    code, out, err = command(f"config.json {flags} --format json --save 2 --dirpath saved")
    result = json.loads(out)
    plans, rates = result["plans"], [each["tokens_per_s"] for each in result["plans"]]
    assert code == 0 and set(plans[0]) >= KEYS and rates == sorted(rates, reverse=True)
    assert result["params"] == LAYERS * (4 * WIDTH**2 + 3 * WIDTH * INNER + 2 * WIDTH) + (2 * VOCABULARY + 1) * WIDTH
    assert {(each["method"], each["gpus"]) for each in plans} == {
        (method, gpus) for method in ("full", "lora", "qlora") for gpus in (1, 4, 8)
    }
    for each in plans:
        assert each["tokens_per_s"] == pytest.approx(each["gpus"] * each["batch"] * 2048 / each["step_time_s"])
        assert each["cost"] == pytest.approx(0.9 * each["gpus"] * 1e9 / each["tokens_per_s"] / 3600)
    assert load("saved").to_dict()["step_time_s"] == pytest.approx(plans[1]["step_time_s"], rel=0.02)
    *progress, saved = err.splitlines()
    assert 1 <= len(progress) <= 4 and "lightning-gpuprof report" in saved


def test_it_exits_with_0_where_nothing_fits(command):
    Path("config.json").write_text(json.dumps(LLAMA | {"vocab_size": 10**6}))
    code, out, _ = command("config.json --device T4 --tokens 16 --methods full+checkpointing")
    assert code == 0 and out.startswith("No way that was tried fits") and "--methods qlora" in out


@pytest.mark.parametrize(
    ("form", "start"),
    [("table", "The fastest"), ("markdown", "- The fastest"), ("csv", "number,"), ("json", "{"), ("html", "<!doctype")],
)
def test_standard_output_holds_only_the_report(command, asked, form, start):
    code, out, err = command(f"m --device L40S --format {form}")
    assert code == 0 and out.startswith(start) and "lora" in out and "chatter" in err


def test_a_file_takes_its_format_from_its_suffix(command, asked):
    Path("plans.csv").write_text("old")
    assert command("m --device L40S -o plans.csv --force")[:2] == (0, "")
    assert [row["fits"] for row in csv.DictReader(io.StringIO(Path("plans.csv").read_text()))] == ["True", "False"]


def test_flags_stand_on_either_side_of_the_model(command, asked):
    before = "--device L4 --gpus 2 --input 3x64x64 --methods lora,head --gpus-per-node 4 --trust-remote-code"
    after = "--device l40s --device L4 --gpus 8 --total-samples 1e6 --node-gb-per-s 5 --global-batch 64"
    assert command(f"{before} timm:resnet18 {after} --precision 16-mixed")[0] == 0
    [(subject, question)] = asked
    assert subject == ("timm:resnet18", {"tokens": None, "shape": (3, 64, 64), "trust_remote_code": True})
    assert (question.devices, question.gpus, question.methods) == (
        ["NVIDIA L4", "NVIDIA L40S"],
        [2, 8],
        ["lora", "head"],
    )
    assert question.links == {"gpus_per_node": 4, "node_gb_per_s": 5}
    assert (question.total_samples, question.global_batch, question.precision) == (1e6, 64, "16-mixed")


def test_a_command_keeps_its_own_flags(command, asked):
    assert command(f"--device L4 -- {sys.executable} train.py --device cpu -- -o x")[0] == 0
    [(words, question)] = asked
    assert words[1:] == ["train.py", "--device", "cpu", "--", "-o", "x"] and question.devices == ["NVIDIA L4"]


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("m", "--device L40S"),
        ("--device L4", "either a model or a training command"),
        ("--device L4 --", "either a model or a training command"),
        ("m --device L4 -- sh train.sh", "either a model or a training command"),
        ("--device L4 python train.py", "put -- before a command"),
        ("m --device rtx 4090", "quote a name with spaces"),
        ("--device L4 -- train.py", "Write: -- python train.py"),
        ("--device L4 --tokens 8 -- sh train.sh", "--tokens is for a model's name"),
        ("m --device abacus", ", L40S, "),
        *(
            (f"m --device L4 {flags}", fix)
            for flags, fix in {
                "--gpus 1,0": "such as 1,4,8",
                "--gpus 1,,2": "such as 1,4,8",
                "--tokens 2k": "a whole number",
                "--input 3,224,224": "such as 3x224x224",
                "--input 3x8x8 --tokens 8": "not allowed with",
                "--input 3x8x8 --total-tokens 1e9": "--total-samples",
                "--total-tokens 1B": "such as 0.9 or 1e9",
                "--total-samples inf": "above 0",
                "--total-samples 1 --total-tokens 1": "not allowed with",
                "--price -1": "above 0",
                "--price nan": "above 0",
                "--methods lora,prefix": "qlora[:RANK]",
                "--precision bf17": "bf16-mixed",
                "--global-batch 0": "1 or more",
                "--global-batch 6 --gpus 4": "a multiple of 4",
                "--gpus-per-node 2.5": "a whole number",
                "--node-gb-per-s 0": "above 0",
                "--network-gb-per-s fast": "above 0",
                "--format pdf": "markdown",
                "--top -1": "0 or more",
                "--save 0": "1 or more",
                "--dirpath out": "Add --save 1",
                "--save 1 --dirpath config.json/out": "Choose another --dirpath",
                "-o config.json": "pass --force",
                "-o nowhere/plan.html": "no folder nowhere",
                "-o . --force": "it is a folder",
                "--depth 2": "unrecognized arguments",
            }.items()
        ),
    ],
)
def test_a_bad_flag_fails_before_any_work_with_the_fix(command, asked, line, fix):
    code, out, err = command(line)
    assert (code, out, asked) == (2, "", []) and fix in err.splitlines()[-1]


def test_progress_on_a_terminal_is_one_line_that_is_gone_at_the_end(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with shown_progress() as progress:
        progress(0, 2, "a\nb")
        progress(1, 2, "c" * 200)
    _, first, second, last = capsys.readouterr().err.split("\r\x1b[K")
    assert first == r"Planning, 0 of 2 done: a\nb" and len(second) < 100 and last == ""


def test_a_torch_without_fake_tensors_gets_one_message(command, monkeypatch):
    monkeypatch.delattr("torch._subclasses.fake_tensor.FakeTensor")
    code, out, err = command("config.json --device L40S")
    assert (code, out) == (2, "") and "FakeTensor, a private API" in err and "Traceback" not in err
