"""Long gaps in traces: their places, and what of them recurs."""

import pytest

from lightning_gpuprof import load
from tests.support.built_traces import event, item, kernel, summary_of
from tests.support.planted import advice_in
from tests.support.reference import shared

STEP = 40_000


def findings(summary):
    return {finding["id"]: finding for finding in summary["findings"]}


def in_layer(name, launched, end):
    module = event("python_function", f"nn.Module: {name}", launched - 5, launched + 5)
    shapes = {"Input Dims": [[64, 64], [64, 64]], "Input type": ["c10::Half"] * 2}
    return [module, event("cpu_op", "aten::mm", launched - 2, launched + 2, **shapes), *kernel(launched, launched, end)]


def steps_with(gaps_us, during=lambda start, end: []):
    """In each step the GPU works, idles for its gap while the host does something, and works until the step ends."""
    events = []
    for index, gap_us in enumerate(gaps_us):
        start = index * STEP
        idle_from, idle_until = start + 10_000, start + 10_000 + gap_us
        events += in_layer("Encoder_0", start + 10, idle_from) + during(idle_from, idle_until - 10)
        events += in_layer("Decoder_0", idle_until, start + STEP)
    return summary_of(events, STEP, steps=len(gaps_us))


def test_a_gap_with_no_stack_lies_between_two_layers():
    summary = steps_with([20_000] * 3)
    longest = summary["stalls"][0]
    assert (longest["layer"], longest["between"]) == ("Decoder_0", ["Encoder_0", "Decoder_0"])
    assert summary["timeline"]["gaps"][-1]["between"] == longest["between"]
    (finding,) = advice_in(summary)
    assert (finding["id"], finding["saves_s"]) == ("host-work", pytest.approx(0.02, rel=1e-3))
    assert "between Encoder_0 and Decoder_0" in finding["message"]


def test_two_slow_functions_in_one_gap_each_get_their_time():
    def functions(start, end):
        return [
            event("python_function", "metrics.py(7): bleu", start, start + 15_000),
            event("python_function", "plots.py(3): draw", start + 15_000, end),
        ]

    summary = steps_with([20_000] * 3, functions)
    idle_s = {row["source"]: row["idle_s"] / 3 for row in summary["stalls"] if row["source"]}
    assert idle_s == pytest.approx({"metrics.py:7": 0.015, "plots.py:3": 0.005}, rel=0.01)
    assert findings(summary)["host-work"]["source"] == "metrics.py:7"


def test_torchs_own_many_operators_are_no_host_work():
    def views(start, end):
        return [event("cpu_op", "aten::view", time, time + 60) for time in range(start, end - 100, 100)]

    assert advice_in(steps_with([20_000] * 3, views)) == []


@pytest.mark.parametrize("gaps_us", [(25_000, 200, 200), (200, 25_000, 200), (200, 25_000)])
def test_a_gap_in_one_step_is_a_note_and_no_advice(gaps_us):
    summary = steps_with(gaps_us)
    assert advice_in(summary) == []
    assert findings(summary)["one-off"]["message"].startswith("25.")


@pytest.mark.parametrize("gaps_us", [(25_000, 25_000, *[200] * 8), (25_000, 12_000, *[200] * 4)])
def test_a_warm_up_of_several_steps_is_one_off_too(gaps_us):
    summary = steps_with(gaps_us)
    assert advice_in(summary) == [] and "one-off" in findings(summary)


@pytest.mark.parametrize(("gaps_us", "saves_s"), [((13_300, 200, 200), 0), ((3000, 3000, 13_300), 0.003)])
def test_a_synchronisation_saves_what_recurs(gaps_us, saves_s):
    events = []
    for index, gap_us in enumerate(gaps_us):
        start = index * STEP
        events += [*kernel(start + 1, start + 1, start + 20_000), *item(start + 1000, start + 20_000)]
        events += kernel(start + 20_000 + gap_us, start + 20_000 + gap_us, start + STEP)
    finding = findings(summary_of(events, STEP, steps=3)).get("host-sync", {"saves_s": 0})
    assert finding["saves_s"] == pytest.approx(saves_s, rel=1e-3)


@pytest.mark.parametrize(("steps", "ids"), [(1, []), (3, ["host-work"])])
def test_a_long_call_of_the_runtime_is_set_up_unless_it_recurs(steps, ids):
    summary = steps_with([20_000] * steps, lambda start, end: [event("cuda_runtime", "cudaFree", start, end)])
    assert [finding["id"] for finding in advice_in(summary)] == ids
    assert all("empty_cache" in finding["message"] for finding in advice_in(summary))


@pytest.mark.parametrize(("waits_us", "ids"), [((36_000, 100, 100), []), ((100, 36_000, 100), ["input-bound"])])
def test_only_the_first_wait_for_data_is_a_loader_starting(waits_us, ids):
    """Workers that set the pace deliver in bursts."""
    events = []
    for index, wait_us in enumerate(waits_us):
        start = index * STEP
        events.append(event("user_annotation", "enumerate(DataLoader)#Iter.__next__", start, start + wait_us))
        events += kernel(start + wait_us + 2, start + wait_us + 2, start + STEP)
    assert [finding["id"] for finding in advice_in(summary_of(events, STEP, steps=3))] == ids


def test_a_cold_start_is_left_out_of_a_real_traces_savings():
    """The first addmm takes the host 0.995 s, and the kernels take 0.369 s."""
    summary = load(shared("traces/awkward/cold_start_linear_train.json.gz")).to_dict()
    found = findings(summary)
    assert "host-work" not in found and "cudaFree" in found["one-off"]["message"]
    assert 0.5 < found["launch-bound"]["saves_s"] <= summary["profiled_step_time_s"] - 0.995 - 0.369


@pytest.mark.parametrize("name", ["a100_recsys_cuda_graphs_train.json.gz", "a100_resnet50_ddp_noshapes_train.json.gz"])
def test_each_long_gap_of_a_real_trace_has_a_place(name):
    gaps = load(shared(f"traces/{name}")).to_dict()["timeline"]["gaps"]
    long = [gap for gap in gaps if gap["cause"] == "other" and gap["duration_s"] > 1e-3]
    assert long and all(gap["between"] for gap in long)
