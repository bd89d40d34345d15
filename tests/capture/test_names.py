"""Whatever a user calls a layer, a weight or a range, it is recorded once and comes back as text."""

import csv
import io

import pytest
import torch
from torch import nn

from lightning_gpuprof import annotate, load, profile
from lightning_gpuprof.cli import main
from tests.support.training import BATCH, IN, OUT

FORWARD = 2 * BATCH * IN * OUT


@pytest.mark.parametrize(
    ("name", "recorded", "shown"),
    [
        ("a\0b", r"a\x00b", r"a\x00b"),
        ("a\ud800b", r"a\ud800b", r"a\ud800b"),
        ("a\x1b[2J\x9b\tb", "a\x1b[2J\x9b\tb", r"a\x1b[2J\x9b\tb"),
        ('層: "100%41"', '層: "100%41"', '層: "100%41"'),
    ],
    ids=["NUL", "surrogate", "escape", "punctuation"],
)
def test_a_name_survives_capture_saving_and_every_format(name, recorded, shown, capsys):
    model = nn.ModuleDict({name: type(recorded, (nn.Linear,), {})(IN, OUT)})
    model[name].register_parameter(name, nn.Parameter(torch.ones(1)))
    with profile(model, steps=0, dirpath="out", keep_trace=True) as prof, prof.step():
        with annotate(name):
            loss = model[name](torch.ones(BATCH, IN)).sum()
        loss.backward()

    (trace,) = prof.result.path.glob("*.trace.json")
    for summary in (load("out").to_dict(), load(trace).to_dict()):
        layers = [row for row in summary["layers"] if row["name"].startswith(name[0])]
        assert [(row["name"], row["type"], row["forward"]["flops"]) for row in layers] == [
            (recorded, recorded, FORWARD)
        ]
        assert [(row["name"], row["forward"]["flops"]) for row in summary["ranges"]] == [(recorded, FORWARD)]
    for form in ("json", "html", "table", "markdown", "csv"):
        capsys.readouterr()
        assert main(["report", "out", "--format", form]) == 0
        output = capsys.readouterr().out
        assert form in ("json", "html") or output.replace("\n", "").isprintable()
    assert [row["type"] for row in csv.DictReader(io.StringIO(output)) if row["name"] == shown] == [shown]
