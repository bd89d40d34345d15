"""Profiles saved in format 1 must open, whole, for good. Never record the fixtures again.

`two_ranks` is steps 4 and 5 of the tests' `mlp` under DDP on a CPU, and `estimate` is that model with AdamW.
`every_field` has invented figures, for the fields that only a GPU fills.
`accumulating` is from the last release of that format: 4 sequences of 5 tokens, two batches to an update, simulated.
"""

import json
import shutil
from itertools import zip_longest
from statistics import fmean

import msgspec
import pytest

from lightning_gpuprof import compare, load
from lightning_gpuprof.formats.saved_profile import read_records
from tests.support.profiles import command
from tests.support.reference import ROOT
from tests.support.training import BATCH, HIDDEN, IN, MLP_BACKWARD, MLP_FORWARD, OUT, finding_ids, flops, rows

FIXTURES = ROOT / "tests/fixtures/format1"
PARAM_BYTES = 4 * ((IN + 1) * HIDDEN + (HIDDEN + 1) * OUT)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def holds(read, written):
    if isinstance(written, dict):
        return all(key in read and holds(read[key], value) for key, value in written.items())
    if isinstance(written, list):  # a record that is saved as an array gains its new fields at the end
        return len(read) >= len(written) and all(holds(*pair) for pair in zip_longest(read, written))
    return read == written


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/*.jsonl")), ids=lambda path: path.parent.name)
def test_no_field_is_lost_on_reading(path):
    for record, line in zip(read_records(path), lines_of(path), strict=True):
        assert holds(msgspec.to_builtins(record), line)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_real_run_of_two_ranks(rank):
    summary = load(FIXTURES / "two_ranks", rank=rank).to_dict()
    assert (summary["steps"], summary["partial"], summary["timer"]) == ([4, 5], False, "cpu")
    assert flops(summary) == (2 * MLP_FORWARD, 2 * MLP_BACKWARD, 0)
    assert rows(summary)["net.0"]["backward"]["flops"] == 2 * 2 * BATCH * IN * HIDDEN
    assert summary["ranges"][0]["backward"]["flops"] == 2 * MLP_BACKWARD
    assert (summary["job"]["ranks"], summary["job"]["flops"]) == ([0, 1], 4 * (MLP_FORWARD + MLP_BACKWARD))
    assert summary["memory"]["saved_bytes"] == 4 * BATCH * (IN + HIDDEN) + 8  # and Lightning's divisor of the loss
    assert summary["memory"]["optimizer_bytes"] == PARAM_BYTES
    lines = lines_of(FIXTURES / f"two_ranks/rank{rank}.jsonl")
    backward = [work["time_ns"] for it in lines if it["record"] == "step" for work in it["layers"]["backward"].values()]
    assert summary["phases"]["backward"]["time_s"] == pytest.approx(sum(backward) / 1e9)
    assert summary["step_time_s"] == pytest.approx(fmean(it["time_ns"] for it in lines if "first_step" in it) / 1e9)


def test_an_estimate():
    summary = load(FIXTURES / "estimate").to_dict()
    assert flops(summary) == (MLP_FORWARD, MLP_BACKWARD, 0)
    assert (summary["memory"]["grad_bytes"], summary["phases"]["forward"]["time_s"]) == (PARAM_BYTES, None)
    assert compare([FIXTURES / "two_ranks", FIXTURES / "estimate"]).to_dict()["runs"][1]["ratio"]["backward_flops"] == 1


def test_the_fields_of_a_gpu():
    summary = load(FIXTURES / "every_field").to_dict()
    backward = summary["phases"]["backward"]
    assert (backward["flops"], backward["kernels"], backward["net_bytes"]) == (2 * 10**9, 3, -512)
    assert backward["peak_share"] == pytest.approx(2e9 / 2e-3 / 100e12)
    assert (summary["memory"]["peak_bytes"], summary["step_time_s"], summary["partial"]) == (4096, 0.008, True)
    assert summary["profiled_step_time_s"] == 0.0095
    assert summary["uncounted"] == [{"op": "mylib::op", "time_s": 0.0005}]
    assert (summary["copies"][0]["pageable"], summary["workers"]["count"]) == (1, 2)
    assert {"invented", "steps-without-kernels", "kernels-missing", "compiled"} <= finding_ids(summary)


@pytest.mark.parametrize("form", ["table", "json", "csv", "markdown", "html"])
@pytest.mark.parametrize("name", ["two_ranks", "estimate", "every_field"])
def test_every_rendering(capsys, name, form):
    code, output, errors = command(capsys, "report", FIXTURES / name, "--format", form)
    assert (code, errors) == (0, "")
    assert "Linear" in output


def test_a_later_field_is_passed_over_and_a_later_format_is_named(capsys, tmp_path):
    file = shutil.copytree(FIXTURES / "estimate", tmp_path / "copy") / "rank0.jsonl"
    lines = [{**line, "later": 1} for line in lines_of(file)]
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert load(file).to_dict() == load(FIXTURES / "estimate").to_dict()
    file.write_text(json.dumps({**lines[0], "format_version": 3}) + "\n")
    code, _, errors = command(capsys, "report", file)
    assert code == 2 and "reads format version 3" in errors


def test_a_run_that_accumulates_has_its_rates_and_no_history():
    summary = load(FIXTURES / "accumulating").to_dict()
    cycles = [line for line in lines_of(FIXTURES / "accumulating/rank0.jsonl") if line["record"] == "cycle"]
    step_s = fmean(cycle["time_ns"] for cycle in cycles) / 2 / 1e9
    rates = [summary[key] for key in ("step_time_s", "update_time_s", "samples_per_s", "tokens_per_s")]
    assert rates == pytest.approx([step_s, 2 * step_s, 4 / step_s, 4 * 5 / step_s])
    assert (summary["history"], summary["loss"], summary["memory"]["run_peak_bytes"]) == (None, None, None)
    assert summary["memory"]["peak_bytes"] > 0
