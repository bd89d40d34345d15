import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import torch
from torch import nn

from lightning_gpuprof import GPUProfiler, compare, load
from lightning_gpuprof.reports.text.cells import width
from lightning_gpuprof.schema.records import Period
from tests.support.cases import Ckpt, train_only
from tests.support.profiles import GIGA, command, estimated, saved
from tests.support.reference import shared
from tests.support.training import BATCH, HIDDEN, IN, MLP_BACKWARD, MLP_FORWARD, OUT, Task, batches, mlp, trainer


def run_of(net):
    profiler = GPUProfiler(steps="1-2", dirpath="out")
    trainer(profiler, limit_val_batches=0).fit(Task(net), batches(4))
    return profiler.result


def layers(comparison):
    return {layer["name"]: layer["runs"] for layer in comparison.to_dict()["layers"]}


def test_figures_are_per_step_and_ratios_are_to_the_first_run():
    result = compare({"one": saved("a"), "two": load(saved("b", scale=3, times_ms=[20] * 5, cycles_ms=[62]))}).to_dict()
    one, two = result["runs"]
    assert (result["baseline"], one["name"], two["name"]) == ("one", "one", "two")
    assert (one["per_step"]["forward_flops"], two["per_step"]["backward_flops"]) == (3 * GIGA, 18 * GIGA)
    assert two["ratio"]["forward_flops"] == two["ratio"]["total_flops"] == 3
    assert two["ratio"]["forward_time_s"] == pytest.approx(20 / 11)
    assert two["ratio"]["step_time_s"] == pytest.approx(2)
    assert two["ratio"]["samples_per_s"] == pytest.approx(0.5)
    assert two["ratio"]["saved_bytes"] == two["ratio"]["optimizer_bytes"] == two["ratio"]["trainable_params"] == 1
    assert (two["per_step"]["recompute_flops"], two["ratio"]["recompute_flops"]) == (0, None)
    assert (two["per_step"]["peak_bytes"], two["ratio"]["peak_bytes"]) == (None, None)
    assert result["warnings"] == []


def test_backward_is_split_into_input_and_weight_gradients():
    head_only = mlp()
    train_only(head_only, lambda name: name.startswith("2."))
    full, head = compare([run_of(mlp()), run_of(head_only)]).to_dict()["runs"]
    last = 2 * BATCH * HIDDEN * OUT
    assert (full["per_step"]["input_grad_flops"], full["per_step"]["weight_grad_flops"]) == (last, MLP_FORWARD)
    assert (head["per_step"]["input_grad_flops"], head["per_step"]["weight_grad_flops"]) == (0, last)
    assert head["ratio"]["backward_flops"] == last / MLP_BACKWARD


def test_gradients_that_are_not_told_apart_are_unknown():
    unsplit = compare([run_of(mlp()), saved("a")]).to_dict()["runs"][1]
    assert unsplit["per_step"]["unsplit_grad_flops"] == 2 * (1 + 2) * GIGA
    for key in ("input_grad_flops", "weight_grad_flops"):
        assert (unsplit["per_step"][key], unsplit["ratio"][key]) == (None, None)


@pytest.mark.parametrize("lora_first", [False, True])
def test_a_lora_layer_meets_its_base_layer(lora_first):
    import peft

    rank = 2
    runs = [run_of(mlp()), run_of(peft.get_peft_model(mlp(), peft.LoraConfig(r=rank, target_modules=["0"])))]
    rows = layers(compare(runs[::-1] if lora_first else runs))
    prefix, sign = ("net.base_model.model.", -1) if lora_first else ("net.", 1)
    assert rows[f"{prefix}0"][1]["difference"]["forward_flops"] == sign * 2 * BATCH * rank * (IN + HIDDEN)
    assert rows[f"{prefix}2"][1]["difference"]["forward_flops"] == 0
    assert not [name for name in rows if "lora" in name or "base_layer" in name]


def test_a_checkpointed_block_meets_the_plain_one():
    plain = nn.Sequential(nn.Linear(IN, IN), nn.Sequential(nn.Linear(IN, HIDDEN), nn.Tanh()))
    wrapped = nn.Sequential(plain[0], Ckpt(plain[1]))
    difference = layers(compare([run_of(plain), run_of(wrapped)]))["net.1.0"][1]["difference"]
    assert (difference["forward_flops"], difference["recompute_flops"]) == (0, 2 * BATCH * IN * HIDDEN)


def test_a_transformer_with_lora_aligns_layer_by_layer():
    import peft
    import transformers

    def names(model):
        return {name: type(module).__name__ for name, module in model.named_modules()}

    config = transformers.LlamaConfig(hidden_size=16, intermediate_size=16, num_hidden_layers=12, num_attention_heads=2)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
        plain = names(model)
        lora = names(peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")))
    rows = layers(compare([saved("a", plain), saved("b", lora)]))
    assert list(rows) == list(plain)
    for name in ("model.layers.11.self_attn.v_proj", "model.layers.3.mlp.up_proj", "lm_head"):
        inside = [index for index, it in enumerate(lora, 1) if f"{it}.".startswith(f"base_model.model.{name}.")]
        assert rows[name][1]["per_step"]["forward_flops"] == sum(inside) * GIGA


BLOCK = {"f.3": "Block", "f.3.conv": "Conv", "f.3.norm": "Norm", "f.4": "Block", "f.4.conv": "Conv", "head": "Linear"}


@pytest.mark.parametrize(
    "rename",
    [
        pytest.param(lambda name: name.replace("f.3", "f.3.m"), id="wrapper"),
        pytest.param(lambda name: name.replace("f.3", "f.3.conv"), id="wrapper named as a child"),
        pytest.param(lambda name: name.replace("f.4", "f.4._checkpoint_wrapped_module.x"), id="two wrappers"),
        pytest.param(lambda name: f"backbone.{name}", id="deeper root"),
        pytest.param(lambda name: name.replace("f.", "body.").replace("head", "fc"), id="other attributes"),
    ],
)
@pytest.mark.parametrize("reverse", [False, True])
def test_layers_meet_whatever_the_wrapper_is_called(rename, reverse):
    runs = [saved("a", BLOCK), saved("b", {rename(name): kind for name, kind in BLOCK.items()})]
    rows = layers(compare(runs[::-1] if reverse else runs))
    assert list(rows) == [rename(name) if reverse else name for name in BLOCK]
    assert {row[1]["difference"]["forward_flops"] for row in rows.values()} == {0}


def test_modules_of_traces_meet_though_their_numbers_shifted():
    plain = {"Net_0": "Net", "Net_0.Linear_0": "Linear", "Net_0.Linear_1": "Linear", "Net_0.Linear_2": "Linear"}
    lora = dict.fromkeys(["Net_0.Linear_0", "Net_0.Linear_0.Linear_1", "Net_0.Linear_2", "Net_0.Linear_3"], "Linear")
    rows = layers(compare([saved("a", plain), saved("b", {"Net_0": "Net", **lora})]))
    assert [row[1]["per_step"]["forward_flops"] / GIGA for row in rows.values()] == [1, 2 + 3, 4, 5]


def test_unrelated_models_keep_their_totals():
    count = 1500  # enough that trying every pair of subtrees would take minutes
    one = {f"a.b{index // 5}.c{index}.d{index}": f"T{index}" for index in range(count)}
    other = {f"w.x{index // 7}.y{index}.z{index}": f"T{index % 50}" for index in range(count)}
    rows = layers(compare([saved("a", one, times_ms=[1]), saved("b", other, times_ms=[1])])).values()
    for run in (0, 1):
        assert sum(row[run]["per_step"]["forward_flops"] for row in rows) == count * (count + 1) // 2 * GIGA


def test_a_layer_that_one_run_lacks_gets_a_row_and_renumbers_nothing():
    before = {"0": "Conv", "1": "Linear"}
    rows = layers(compare([saved("a", before), saved("b", {"0": "Conv", "1": "Dropout", "2": "Linear"})]))
    flops = {name: [run["per_step"]["forward_flops"] // GIGA for run in row] for name, row in rows.items()}
    assert flops == {"0": [1, 1], "1": [2, 3], "1 (added)": [0, 2]}


@pytest.mark.parametrize(("flags", "expected"), [(["--depth", 1], {"f": 15, "head": 6}), (["--by", "type"], None)])
def test_layers_roll_up_by_block_or_type(capsys, flags, expected):
    expected = expected or {"Block": 1 + 4, "Conv": 2 + 5, "Norm": 3, "Linear": 6}
    runs = saved("a", BLOCK), saved("b", {f"net.{name}": kind for name, kind in BLOCK.items()}, scale=2)
    result = json.loads(command(capsys, "compare", *runs, "--format", "json", *flags)[1])
    assert {it["name"]: it["runs"][1]["difference"]["forward_flops"] / GIGA for it in result["layers"]} == expected
    table = csv.DictReader(io.StringIO(command(capsys, "compare", *runs, "--format", "csv", *flags)[1]))
    assert {it["layer"]: int(it["forward_flops_difference"]) / GIGA for it in table if it["run"] == "b"} == expected


@pytest.mark.parametrize(
    ("change", "warning", "named"),
    [
        ({"device": "NVIDIA T4"}, "device", "NVIDIA T4 (b)"),
        ({"timer": "events"}, "timer", "events (b)"),
        ({"precision": "32-true"}, "precision", "32-true (b)"),
        ({"shape": (8, 8)}, "input-shape", "4x8 (a); 8x8 (b)"),
        ({"world_size": 2}, "number-of-ranks", "2 (b)"),
    ],
)
def test_runs_that_differ_are_warned_about(capsys, change, warning, named):
    comparison = compare([saved("a"), saved("b", **change)])
    (found,) = comparison.to_dict()["warnings"]
    assert found["id"] == warning
    for text in (
        " ".join(str(comparison).split()),
        comparison.to_html(),
        command(capsys, "compare", "a", "b", "--format", "csv")[2],
    ):
        assert named in text


def test_a_time_within_the_spread_is_marked():
    comparison = compare(
        [saved("a"), saved("near", times_ms=(11, 22), cycles_ms=[40]), saved("far", times_ms=(13, 14))]
    )
    marked = [run["within_spread"] for run in comparison.to_dict()["runs"]]
    assert ["forward_time_s" in keys for keys in marked] == [False, True, False]
    assert ["step_time_s" in keys for keys in marked] == [False, False, True]
    (line,) = (line for line in str(comparison).splitlines() if line.startswith("Forward time"))
    assert line.split()[2:] == ["22.0", "ms", "33.0", "ms", "~1.50x", "27.0", "ms", "1.23x"]


def followed(name, cycles_ms):
    """A run with a history."""
    saved(name, cycles_ms=cycles_ms)
    (path,) = Path(name).rglob("rank0.jsonl")
    period = Period(100, steps=len(cycles_ms), spent_ns={"steps": sum(cycles_ms) * 10**6})
    with path.open("ab") as file:
        file.write(msgspec.json.encode(period) + b"\n")
    return name


def test_the_step_time_is_judged_by_the_means_of_stretches():
    before, bursts, drifting = [35, 45] * 50, [2, 42] * 50, [20] * 60 + [44] * 40
    runs = [followed("before", before), followed("bursts", bursts), followed("drifting", drifting)]
    compared = compare([*runs, saved("no history", cycles_ms=bursts)]).to_dict()["runs"]
    for key in ("step_time_s", "update_time_s", "samples_per_s"):
        assert [key in run["within_spread"] for run in compared] == [False, False, True, True]
    summary = load("bursts").to_dict()
    assert summary["step_time_range_s"] == pytest.approx([0.002, 0.042])
    assert summary["history"]["step_time_spread_s"] == pytest.approx([0.022, 0.022])


def test_estimates_have_flops_and_no_times():
    comparison = compare([estimated("a"), estimated("b", scale=2)])
    run = comparison.to_dict()["runs"][1]
    assert run["ratio"]["backward_flops"] == 2
    assert run["per_step"]["forward_time_s"] is run["ratio"]["step_time_s"] is None
    assert "Forward time" not in str(comparison)
    mixed = compare([saved("c"), "b"]).to_dict()
    assert [warning["id"] for warning in mixed["warnings"]] == ["timer"]
    assert mixed["layers"][0]["runs"][1]["difference"]["forward_time_s"] is None


def test_lower_bounds_are_marked():
    comparison = compare([saved("a"), saved("b", uncounted=1)])
    assert ["total_flops" in run["lower_bounds"] for run in comparison.to_dict()["runs"]] == [False, True]
    assert "3.00 G+" in str(comparison)


def test_foreign_traces_keep_unknowns_unknown():
    names = ("h100_mlp_adam_train", "a100_resnet50_ddp_noshapes_train")
    comparison = compare([shared(f"traces/{name}.json.gz") for name in names])
    result = comparison.to_dict()
    assert [run["name"] for run in result["runs"]] == list(names)
    assert result["runs"][1]["per_step"]["total_flops"] is result["runs"][1]["ratio"]["forward_flops"] is None
    assert result["runs"][1]["ratio"]["forward_time_s"] > 1
    assert {value for layer in result["layers"] for value in layer["runs"][1]["difference"].values()} == {None}
    assert "differ in device" in comparison.to_html()


def test_runs_of_one_name_are_told_apart(capsys):
    def names(*arguments):
        return [it["name"] for it in json.loads(command(capsys, "compare", *arguments, "--format", "json")[1])["runs"]]

    runs = saved("logs/lr=0.1/run"), saved("logs/lr=0.2/run"), saved("lr=3")
    assert names(*runs) == ["lr=0.1", "lr=0.2", "lr=3"]
    assert names(runs[0], runs[0]) == ["run", "run (2)"]
    assert names(f"old={runs[0]}", f"new={runs[1]}") == ["old", "new"]
    assert names(saved("before", name="M/version_0"), saved("after", name="M/version_1")) == ["before", "after"]
    logged = [saved(f"logs/version_{number}/gpuprof", name=f"M/version_{number}") for number in (0, 1)]
    assert names(*logged) == ["M/version_0", "M/version_1"]
    assert names(saved("x", name="full"), saved("y", name="lora")) == ["full", "lora"]


@pytest.mark.parametrize("count", [2, 7, 20])
@pytest.mark.parametrize("stem", ["m", "last-blocks-", "x" * 150, "微調整" * 9], ids=len)
def test_the_table_fits_100_columns_and_loses_no_figure(count, stem):
    passes = ("forward", "backward", "recompute")
    runs = {f"{stem}{it}": saved(f"r{it}", [stem * 5], scale=101 + it, passes=passes) for it in range(count)}
    lines = str(compare(runs)).splitlines()
    assert max(map(width, lines)) <= 100
    forward = " ".join(line for line in lines if line.startswith("Forward FLOPs"))
    assert all(f"{101 + it} G" in forward for it in range(count))


def test_every_format_holds_the_same_figure(capsys):
    runs = saved("a"), saved("b", scale=2)
    output = {
        form: command(capsys, "compare", *runs, "--format", form)[1]
        for form in ("table", "json", "csv", "markdown", "html")
    }
    assert json.loads(output["json"]) == compare(runs).to_dict()
    assert [row["forward_flops_ratio"] for row in csv.DictReader(io.StringIO(output["csv"]))] == ["1.0", "2.0"]
    assert "| Forward FLOPs | 3.00 G | 6.00 G (2.00x) |" in output["markdown"]
    assert output["table"] == f"{compare(runs)}\n"
    assert "6.00 G" in output["html"]


@pytest.mark.parametrize(
    ("gates", "code", "said"),
    [
        (["forward_flops=2"], 0, "Gate passed: forward_flops of b is 2 times"),
        (["forward_flops=1.99"], 1, "Gate failed: forward_flops of b is 2 times that of a (limit 1.99)"),
        (["saved_bytes=1", "step_time_s=1.01"], 1, "within the spread"),
        (["recompute_flops=5"], 1, "up from 0"),
        (["optimizer_time_s=1"], 0, "0 in both"),
        (["peak_bytes=1.1"], 2, "peak_bytes is unknown for b"),
        (["peak_bytes=1.1,forward_flops=1"], 1, "peak_bytes is unknown for b"),
        (["step_time=1.1"], 2, "Did you mean step_time_s?"),
        *(([f"step_time_s{value}"], 2, "step_time_s=1.10") for value in ("", "=", "=nan", "=inf", "=-1", "=10%")),
    ],
)
def test_gates(capsys, gates, code, said):
    runs = saved("a"), saved("b", scale=2, cycles_ms=[32], passes=("forward", "backward", "recompute"))
    result = command(capsys, "compare", *runs, "--format", "json", *(f"--fail-above={gate}" for gate in gates))
    assert result[0] == code
    assert said in result[2]
    if code < 2:
        assert json.loads(result[1])["baseline"] == "a"


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ([], "two or more"),
        ("a", "two or more"),
        ({"x": "a", "y": None}, "'y' is None"),
        (["a", {}], "is a dict"),
        (["a", "missing"], "missing does not exist"),
    ],
)
def test_bad_input_is_named(runs, message):
    saved("a")
    with pytest.raises(ValueError, match=message):
        compare(runs)


@pytest.mark.parametrize(("form", "expected"), [("table", []), ("html", ["jinja2"])])
def test_the_commands_import_only_what_they_need(form, expected):
    script = f"""
import sys
from lightning_gpuprof.cli import main
assert main(["compare", "{saved("a")}", "a", "--format", "{form}"]) == main(["report", "a", "--format", "{form}"]) == 0
print([name for name in ("torch", "lightning", "jinja2") if name in sys.modules], file=sys.stderr)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr == f"{expected}\n"


def test_saved_bytes_that_are_a_lower_bound_are_marked(capsys):
    whole, partial = saved("whole"), saved("partial")
    with open("partial/rank0.jsonl", "a") as file:
        print(json.dumps({"record": "note", "id": "saved-bytes-partly", "message": "Some are missing."}), file=file)
    for form in ("table", "html"):
        marked, plain = (command(capsys, "report", run, "--format", form)[1] for run in (partial, whole))
        for size in ("3.00 kB+", "2.00 kB+"):  # of the model, and of its second layer
            assert size in marked and size not in plain
    comparison = compare([whole, partial])
    assert [run["lower_bounds"] for run in comparison.to_dict()["runs"]] == [[], ["saved_bytes"]]
    assert [run["lower_bounds"] for run in layers(comparison)["a"]] == [[], ["saved_bytes"]]
    assert "3.00 kB+" in str(comparison) and "Saved bytes with +" in " ".join(str(comparison).split())
