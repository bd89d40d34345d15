"""Generated models: whatever ran, each report agrees with itself."""

import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_gpuprof import profile
from lightning_gpuprof.analysis.totals.rollup import by_depth, by_type
from lightning_gpuprof.schema.summary import LAYER_COSTS
from tests.support.training import finding_ids, rows

WIDTH, STEPS = 16, 2


class Attention(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.qkv, self.causal = nn.Linear(WIDTH, 3 * WIDTH), causal

    def forward(self, x):
        return F.scaled_dot_product_attention(*self.qkv(x)[:, None].chunk(3, -1), is_causal=self.causal)[:, 0]


class Around(nn.Module):
    def __init__(self, call, inner):
        super().__init__()
        self.call, self.inner = call, inner

    def forward(self, x):
        return self.call(self.inner, x)


class InNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy() * 2)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


LEAVES = (
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    lambda: nn.LayerNorm(WIDTH),
    nn.GELU,
    lambda: Attention(causal=True),
    lambda: Attention(causal=False).requires_grad_(False),
    lambda: Around(lambda conv, x: conv(x.mT).mT, nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=2)),
    lambda: Around(lambda norm, x: norm(x.mT).mT, nn.BatchNorm1d(WIDTH)),
    lambda: Around(lambda _, x: InNumpy.apply(x), nn.Identity()),
)
CALLS = (
    lambda inner, x: x + inner(x),
    lambda inner, x: inner(inner(x)),
    lambda inner, x: checkpoint(inner, x, use_reentrant=False),
)
models = st.recursive(
    st.sampled_from(LEAVES).map(lambda make: make()),
    lambda parts: (
        st.lists(parts, min_size=2, max_size=4).map(lambda chosen: nn.Sequential(*chosen))
        | st.builds(Around, st.sampled_from(CALLS), parts)
    ),
    max_leaves=8,
)


def profiled(body, peak_tflops):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), body, nn.Linear(WIDTH, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    with profile(model, steps=range(1, 1 + STEPS), peak_tflops=peak_tflops) as profiler:
        for _ in range(2 + STEPS):
            with profiler.step():
                model(torch.randn(2, 8, WIDTH)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    return profiler.result


def total(costs, key):
    return sum(cost[key] or 0 for cost in costs)


def share_in(text):
    return 0 if text in ("none", "<0.1%") else float(text.rstrip("%")) / 100


def check_rows_add_up(summary):
    for phase in LAYER_COSTS:
        whole, layers = summary["phases"][phase], [row[phase] for row in summary["layers"]]
        operators = [row["cost"] for row in summary["operators"] if row["phase"] == phase]
        for key in ("flops", "executed_flops", "time_s"):
            assert total(layers, key) == pytest.approx(whole[key] or 0) == total(operators, key)
        assert whole["complete"] == all(cost["complete"] for cost in layers)
        assert all((cost["executed_flops"] or 0) <= (cost["flops"] or 0) for cost in layers)
    assert sum(summary["gradients"].values()) == summary["phases"]["backward"]["flops"]
    assert sum(summary["device"]["dtype_flops"].values()) == total(summary["phases"].values(), "flops")
    assert bool(summary["uncounted"]) == (not all(cost["complete"] for cost in summary["phases"].values()))
    for size in ("param_bytes", "grad_bytes", "optimizer_bytes", "buffer_bytes", "saved_bytes"):
        assert total(summary["layers"], size) == (summary["memory"][size] or 0)


def check_folded_rows_add_up(summary):
    for folded in (by_depth(summary.layers, 1), by_depth(summary.layers, 2), by_type(summary.layers)):
        for phase in LAYER_COSTS:
            for key in ("flops", "executed_flops", "time_s"):
                parts = sum(getattr(getattr(row, phase), key) or 0 for row in folded)
                assert parts == pytest.approx(getattr(summary.phases[phase], key) or 0)


def check_shares_add_up(summary, text):
    table = [line.split() for line in text[text.index("Phases, per step") :].splitlines()]
    heading = next(cells for cells in table if cells[:1] == ["phase"])
    # A time is a number and its unit, so each cell after it stands one further right than its heading.
    shares = [cells[heading.index("share") + 1] for cells in table[:14] if cells and cells[0] in summary["phases"]]
    assert sum(map(share_in, shares)) == pytest.approx(1, abs=0.005 * len(shares))


def check_findings_quote_their_rows(summary):
    said = {finding["id"]: finding["message"] for finding in summary["findings"]}
    layers, passes = rows(summary), ("forward", "backward", "recompute")
    if found := re.match(r"(\S+) \(\w+\) takes (\S+) of the model's time for (\S+) of", said.get("slow-layers", "")):
        for key, quoted in zip(("time_s", "flops"), found.groups()[1:], strict=True):
            own, whole = (
                total([costs[phase] for phase in passes], key) for costs in (layers[found[1]], summary["phases"])
            )
            assert share_in(quoted) == pytest.approx(own / whole, abs=0.006)
        assert not any(name.startswith(f"{found[1]}.") and row["calls"] for name, row in layers.items())


def check_shares_of_peak(summary, peak_tflops):
    costs = [*summary["phases"].values(), *(row[phase] for row in summary["layers"] for phase in LAYER_COSTS)]
    rated = [cost for cost in costs + [row["cost"] for row in summary["operators"]] if cost["peak_share"]]
    for cost in rated:
        assert cost["peak_share"] == pytest.approx(cost["executed_flops"] / cost["time_s"] / (peak_tflops * 1e12))
    assert ("above-peak" in finding_ids(summary)) == any(cost["peak_share"] > 1 for cost in rated)


@settings(max_examples=30)
@given(models, st.sampled_from([1e-6, 1.0]))
def test_a_report_adds_up(body, peak_tflops):
    result = profiled(body, peak_tflops)
    summary = result.to_dict()
    check_rows_add_up(summary)
    check_folded_rows_add_up(result._summary)
    check_shares_add_up(summary, str(result))
    check_findings_quote_their_rows(summary)
    check_shares_of_peak(summary, peak_tflops)
