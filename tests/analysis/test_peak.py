"""The peak of built traces, whose every byte is known."""

import json

from lightning_gpuprof import load
from tests.support.training import finding_ids

MB = 10**6
RESIDENT, ACTIVATION, SCRATCH, GRADIENT = 500 * MB, 200 * MB, 100 * MB, 50 * MB
LAYER = "<b>Big_0"


def span(category, name, ts, dur, **args):
    return {"ph": "X", "cat": category, "name": name, "pid": 7, "tid": 1, "ts": ts, "dur": dur, "args": args}


def allocations(changes, resident=RESIDENT, device=0, addresses=True):
    """Each change is a time, a size and an address."""
    total = resident
    for ts, size, address in changes:
        total += size
        args = {"Bytes": size, "Total Allocated": total, "Total Reserved": 900 * MB}
        args |= {"Device Type": 1, "Device Id": device} | ({"Addr": address} if addresses else {})
        yield {"ph": "i", "name": "[memory]", "pid": 7, "tid": 1, "ts": ts, "args": args}


def step(tmp_path, *more, capacity=10_000 * MB, addresses=True):
    """Forward saves an activation. Backward needs scratch memory and leaves a gradient. The update needs nothing."""
    changes = [(10, ACTIVATION, 1), (210, GRADIENT, 2), (220, SCRATCH, 3), (230, -SCRATCH, 3), (240, -ACTIVATION, 1)]
    events = [
        span("python_function", f"nn.Module: {LAYER}", 0, 100),
        span("cpu_op", "aten::relu", 1, 90, **{"Sequence number": 1}),
        span("cpu_op", "autograd::engine::evaluate_function: ReluBackward0", 200, 50, **{"Sequence number": 1}),
        span("user_annotation", "Optimizer.step#AdamW.step", 300, 50),
        span("cpu_op", "aten::_fused_adamw_", 310, 10),
        *allocations(changes, addresses=addresses),
        *more,
    ]
    trace = {"deviceProperties": [{"id": 0, "totalGlobalMem": capacity}], "traceEvents": events}
    (tmp_path / "trace.json").write_text(json.dumps(trace))
    return load(tmp_path / "trace.json")


def test_a_phase_that_allocates_nothing_has_the_level_that_stood(tmp_path):
    phases = step(tmp_path).to_dict()["phases"]
    assert (phases["optimizer"]["peak_bytes"], phases["recompute"]["peak_bytes"]) == (RESIDENT + GRADIENT, None)


def test_kinds_follow_from_lifetimes_with_or_without_addresses(tmp_path):
    sizes = {"parameters": None, "gradients": GRADIENT, "optimizer": None, "saved": ACTIVATION}
    for addresses in (True, False):
        memory = step(tmp_path, addresses=addresses).to_dict()["memory"]
        assert memory["at_peak"] == {
            "phase": "backward",
            "layer": LAYER,
            "bytes": sizes | {"other": RESIDENT + SCRATCH},
        }
        assert memory["largest"][0] == {"bytes": ACTIVATION, "kind": "saved", "layer": LAYER, "operator": "aten::relu"}
        assert memory["reserved_bytes"] == 900 * MB


def test_a_second_gpu_counts_and_has_figures_of_its_own(tmp_path):
    memory = step(tmp_path, *allocations([(5, 5000 * MB, 9)], device=1)).to_dict()["memory"]
    peaks = [RESIDENT + ACTIVATION + SCRATCH + GRADIENT, RESIDENT + 5000 * MB]
    assert [gpu["peak_bytes"] for gpu in memory["gpus"]] == peaks and memory["peak_bytes"] == sum(peaks)
    assert (memory["reserved_bytes"], memory["capacity_bytes"], memory["fits"]) == (1800 * MB, None, None)


def test_the_finding_needs_a_nearly_full_gpu(tmp_path):
    assert "memory-tight" not in finding_ids(step(tmp_path).to_dict())
    assert "Memory peaks at 850 MB in the backward of" in str(step(tmp_path, capacity=1000 * MB))


def test_the_reports_show_the_peak_and_say_what_is_unknown(tmp_path):
    result = step(tmp_path)
    text, page = " ".join(str(result).split()), result.to_html()
    assert f"850 MB allocated in the backward of {LAYER}; 900 MB reserved" in text
    assert "other 600 MB, saved for backward 200 MB, gradients 50.0 MB" in text
    assert "does not tell apart: parameters, optimizer state" in text
    assert "Memory over the step" in page
    assert LAYER not in page
