"""Analysis only reads what it is given, so a trace or a record can be used again. And it keeps nothing."""

import copy
import gc
import sys

from lightning_gpuprof.analysis.attribution.places import OUTSIDE
from lightning_gpuprof.analysis.attribution.steps import reduce_trace, with_unknown_flops
from lightning_gpuprof.analysis.totals.job import rank_total
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.summary import summarize
from lightning_gpuprof.schema.records import Header, Layer, Model, Step, Work
from lightning_gpuprof.schema.trace import Activity, Call, Kind, Span, Trace


def test_reducing_a_trace_leaves_it_as_it_was():
    call = Call("aten::mm", ((2, 3), (3, 4)))
    out_of_order = [
        Span(Kind.OPERATOR, "aten::mm", 42, 48, call=call),
        Span(Kind.OPERATOR, "MmBackward0", 41, 49, number=7, forward_thread=1),
        Span(Kind.NODE, "MmBackward0", 40, 50),
        Span(Kind.OPERATOR, "aten::mm", 10, 20, number=7, call=call),
        Span(Kind.LAYER, "linear", 5, 25),
        Span(Kind.RANGE, "optimizer.step()", 0, 100),  # with a closure
    ]
    trace = Trace({1: out_of_order})
    before = copy.deepcopy(trace)
    (step,), _ = first = reduce_trace(trace, host_time=True)
    assert trace == before
    assert reduce_trace(trace, host_time=True) == first
    assert [step.layers[phase]["linear"].flops for phase in ("forward", "backward")] == [2 * 2 * 3 * 4] * 2
    assert step.phase_wall_ns == {"optimizer": 50}


def test_a_reduction_lets_go_of_its_trace():
    call = Call("aten::mm", ((2, 3), (3, 4)))
    spans = [
        Span(Kind.STEP, "", 0, 100, number=0),
        Span(Kind.OPERATOR, "aten::mm", 10, 20, number=7, call=call),
        Span(Kind.LAUNCH, "cudaLaunchKernel", 12, 14, number=1),
        Span(Kind.ALLOCATION, "", 15, 15, number=512),
        Span(Kind.LAUNCH, "cudaStreamSynchronize", 22, 42, number=2),
    ]
    trace = Trace({1: spans}, [Activity("gemm", 30, 40, correlation=1)], marked=True, allocated_at_start=0)

    def references():
        gc.collect()
        return [sys.getrefcount(event) for event in (*spans, *trace.activities)]

    before = references()
    (step,), _ = reduce_trace(trace, host_time=False)
    assert step.kernels and references() == before


def test_totals_leave_the_records_as_they_were():
    step = Step(0, layers={"forward": {OUTSIDE: Work(flops=8)}}, compiled=[OUTSIDE], saved_bytes={OUTSIDE: 4})
    records = [Header(1, "run", "cpu"), Model({"": Layer("Net")}), step, step]
    before = copy.deepcopy(records)
    run = RankRun.from_records(records)
    (root,) = summarize(run, [rank_total(run)]).layers
    assert (root.forward.flops, root.saved_bytes) == (16, 4)
    assert with_unknown_flops(step).layers["forward"][OUTSIDE].unknown
    assert records == before
