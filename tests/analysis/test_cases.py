"""Fine-tuning cases whose true FLOPs come from closed formulas."""

import pytest

from tests.support.cases import CASE_BY_NAME, build, case_of
from tests.support.training import finding_ids, profile_step, rows, where_known

PASSES = ("forward", "backward", "recompute")


@pytest.mark.parametrize("name", CASE_BY_NAME)
def test_case_is_exact_for_each_layer_and_pass(name):
    case = case_of(name)
    summary = profile_step(*build(case))
    layers = {name.replace(".m.", "."): row for name, row in rows(summary).items()}  # the cases leave Ckpt out

    assert {phase: summary["phases"][phase]["flops"] for phase in PASSES} == case["flops"]
    for layer, expected in case["layers"].items():
        assert {phase: layers[f"net.{layer}"][phase]["flops"] for phase in PASSES} == expected, layer
    for phase in PASSES:
        assert sum(row[phase]["flops"] for row in layers.values()) == case["flops"][phase]
        assert sum(row[phase]["time_s"] for row in layers.values()) == pytest.approx(summary["phases"][phase]["time_s"])
    assert summary["uncounted"] == []
    assert sum(row["trainable_params"] for row in layers.values()) == case["trainable_params"]
    saved = summary["memory"]["saved_bytes"]
    assert saved == where_known(case["saved_bytes"], rel=0.05 if "ckpt" in name else 0.02)
    assert sum(row["saved_bytes"] or 0 for row in layers.values()) == (saved or 0)
    assert ("no-saved-bytes" in finding_ids(summary)) == (saved is None)
