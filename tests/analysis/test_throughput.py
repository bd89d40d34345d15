"""The step time, the rates over it, and shares of peak, on made-up records."""

import pytest
from msgspec import structs

from lightning_gpuprof import Profile, compare
from lightning_gpuprof.analysis.totals.job import rank_total
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.rollup import add_costs
from lightning_gpuprof.analysis.totals.summary import summarize
from lightning_gpuprof.result import summary_of
from lightning_gpuprof.schema.records import Cycle, Header, Layer, Model, Progress, Step, Work
from tests.support import built_traces
from tests.support.built_traces import event, kernel
from tests.support.profiles import MS

TERA = 10**12
HEADER = Header(1, "run", "kernels", gpu=True, peak_tflops=100)


def work(teraflops, ms, skipped=0, **fields):
    flops = teraflops * TERA
    return Work(flops, ms * MS, dtype_flops={"bfloat16": flops}, skipped_flops={"bfloat16": skipped * TERA}, **fields)


def step(elapsed_ms=250, updates=1, **phases):
    layers = {phase: {"net": cost} for phase, cost in phases.items()}
    return Step(0, updates=updates, samples=8, tokens=4096, elapsed_ns=elapsed_ms * MS, busy_ns=180 * MS, layers=layers)


def profile_of(*records, header=HEADER):
    run = RankRun.from_records([header, *records])
    return Profile(summarize(run, [rank_total(run)]))


def notes(*records, **options):
    return {note["id"]: note["message"] for note in profile_of(*records, **options).to_dict()["findings"]}


STEP = step(forward=work(4, 50, skipped=1), backward=work(8, 100, skipped=2), recompute=work(2, 30))
CYCLES = Cycle(0, 3, 300 * MS, data_wait_ns=0), Cycle(3, 1, 500 * MS, data_wait_ns=400 * MS)


def test_every_rate_is_over_total_time_by_steps():
    summary = profile_of(STEP, STEP, structs.replace(STEP, elapsed_ns=400 * MS), *CYCLES).to_dict()
    keys = ("step_time_s", "data_wait_s", "profiled_step_time_s", "samples_per_s", "tokens_per_s", "mfu", "hfu")
    expected = (0.2, 0.1, 0.3, 8 / 0.2, 4096 / 0.2, (3 + 6) / 100 / 0.2, (3 + 6 + 2) / 100 / 0.2)
    assert [summary[key] for key in keys] == pytest.approx(expected)
    assert summary["step_time_range_s"] == pytest.approx([0.1, 0.5])


def test_the_optimizers_flops_are_spread_over_their_cycle():
    muon = step(forward=work(4, 50), optimizer=work(8, 100))
    summary = profile_of(muon, Cycle(0, 4, 800 * MS), Progress(False, steps_per_update=4)).to_dict()
    assert summary["hfu"] == pytest.approx((4 + 8 / 4) / 100 / 0.2)


def test_what_was_not_measured_is_unknown():
    no_cycles = profile_of(STEP).to_dict()
    assert [no_cycles[key] for key in ("step_time_s", "data_wait_s", "tokens_per_s", "mfu", "hfu")] == [None] * 5
    older = profile_of(Model({"net": Layer("Linear")}), structs.replace(STEP, tokens=None), Cycle(0, 1, MS)).to_dict()
    assert (older["data_wait_s"], older["tokens_per_s"], older["memory"]["buffer_bytes"]) == (None, None, None)
    assert profile_of(STEP, *CYCLES, header=structs.replace(HEADER, peak_tflops=None)).to_dict()["mfu"] is None
    assert profile_of(step(forward=work(4, 50), backward=Work(unknown=1)), *CYCLES).to_dict()["mfu"] is None


def test_buffers_add_up_over_the_layers():
    model = Model({"net": Layer("Int8", buffer_bytes=8448), "norm": Layer("Norm", buffer_bytes=8)})
    summary = profile_of(model, STEP).to_dict()
    assert (summary["memory"]["buffer_bytes"], summary["layers"][0]["buffer_bytes"]) == (8456, 8448)


def test_a_comparison_has_the_rates_and_the_idle_time():
    communicating = structs.replace(STEP, layers=STEP.layers | {"communication": {"(collectives)": work(0, 20)}})
    slow, fast = profile_of(communicating, *CYCLES), profile_of(STEP, Cycle(0, 1, 100 * MS))
    baseline, other = compare({"slow": slow, "fast": fast}).to_dict()["runs"]
    keys = ("profiled_step_time_s", "communication_time_s", "idle_time_s", "reserved_bytes")
    assert [baseline["per_step"][key] for key in keys] == pytest.approx([0.25, 0.02, 0.07, None])
    assert [other["ratio"][key] for key in ("tokens_per_s", "mfu", "communication_time_s")] == pytest.approx([2, 2, 0])


def test_a_share_above_the_peak_gets_its_reason():
    assert "above-peak" not in notes(step(forward=work(9, 50, skipped=5)))
    assert "180% of the peak" in notes(step(forward=work(9, 50)))["above-peak"]
    lossy = structs.replace(step(forward=work(9, 50)), lost_kernels=3)
    assert "some kernels have no record" in notes(lossy)["above-peak"]
    masked = notes(step(forward=work(9, 50, upper_bounds=1)))
    assert "offsets" in masked["above-peak"] and "Grouped matmuls" in masked["upper-bound"]


def test_the_reason_for_a_share_above_the_peak_is_one_of_that_layer():
    def reason(head, attention, header=HEADER):
        recorded = step()
        recorded.layers = {"forward": {"head": head, "attention": attention}}
        recorded.operators = {"forward": {"aten::scaled_dot_product_attention": attention}}
        return notes(recorded, header=header)["above-peak"].partition("Likely reason: ")[2]

    assert reason(work(6, 50), work(1, 50, attention_flops=TERA)) == "peak_tflops is too low for some dtype."
    assert reason(work(1, 50), work(6, 50, attention_flops=6 * TERA)).startswith("attention skips")
    predicted = Header(1, "run", "predicted", device="NVIDIA GeForce RTX 4090", gpu=True)
    assert reason(work(9, 50), work(1, 50), predicted) == "its predicted time is too short."


@pytest.mark.parametrize("head_teraflops", [4, 99])
def test_executed_flops_are_unknown_where_flex_attention_has_more_than_a_few_percent(head_teraflops):
    recorded = step()
    attention = work(1, 50, block_masked_flops=TERA)
    recorded.layers = {"forward": {"net.attention": attention, "net.head": work(head_teraflops, 1000)}}
    profile = profile_of(recorded, Cycle(0, 1, 2000 * MS))
    summary = profile.to_dict()
    costs = {row["name"]: row["forward"] for row in summary["layers"]} | {"phase": summary["phases"]["forward"]}
    figures = {name: (cost["flops"], cost["executed_flops"], cost["peak_share"]) for name, cost in costs.items()}
    assert figures["net.attention"] == (TERA, None, None)
    assert figures["net.head"] == pytest.approx((head_teraflops * TERA, head_teraflops * TERA, head_teraflops / 100))
    if head_teraflops == 99:
        assert figures["phase"] == pytest.approx((100 * TERA, 100 * TERA, 1 / 1.05))
        assert (summary["mfu"], summary["hfu"]) == pytest.approx((1 / 2, 1 / 2))
    else:
        assert (*figures["phase"], summary["mfu"], summary["hfu"]) == (5 * TERA, None, None, None, None)
    folded = add_costs([row.forward for row in summary_of(profile).layers])
    assert (folded.flops, folded.executed_flops, folded.peak_share) == ((head_teraflops + 1) * TERA, None, None)
    assert "which of them its mask skips" in notes(recorded)["upper-bound"]
    assert "flex_attention" in str(profile) and "flex_attention" in profile.to_html()


def test_flex_attention_in_a_trace_has_its_dense_flops_only():
    inputs = {"Input Dims": [[2, 4, 128, 64]] * 3, "Input type": ["c10::BFloat16"] * 3}
    events = [event("cpu_op", "higher_order::flex_attention", 10, 30, **inputs), *kernel(20, 30, 500)]
    (row,) = built_traces.summary_of(events, 1000)["operators"]
    assert (row["cost"]["flops"], row["cost"]["executed_flops"]) == (2 * 2 * (2 * 4) * 128 * 128 * 64, None)
