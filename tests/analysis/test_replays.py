"""Sharing out a CUDA graph's kernels, on made-up traces."""

import pytest

from lightning_gpuprof.analysis.attribution.steps import reduce_trace
from lightning_gpuprof.schema.compiled import HiddenCall, Launch, replay_name
from lightning_gpuprof.schema.trace import Activity, Call, Kind, Span, Trace

MM = Call("aten::mm", ((2, 3), (3, 5)), ("float16", "float16"), (None, None))
FLOPS = 2 * 2 * 3 * 5
CAPTURED = [
    Launch("forward", ("a",), (HiddenCall("forward", "a", MM),), activities=2),
    Launch("forward", ("b",), kernel="triton_poi_0", activities=1),
    Launch("forward", ("c",), (HiddenCall("forward", "c", MM),), activities=1),
]


def step_of(*kernels):
    """The nth kernel takes 10 to the n nanoseconds."""
    spans = [
        Span(Kind.STEP, "0", 0, 100, 0),
        Span(Kind.PHASE, "forward", 1, 99),
        Span(Kind.LAYER, "", 2, 98),
        Span(Kind.OPERATOR, "CompiledFunction", 3, 97),
        Span(Kind.GRAPH, "", 4, 96),
        Span(Kind.GRAPH_REPLAY, replay_name(CAPTURED), 5, 95),
        Span(Kind.LAUNCH, "cudaGraphLaunch", 6, 7, 1),
    ]
    activities = [Activity(name, 10**n, 2 * 10**n, 1) for n, name in enumerate(kernels)]
    (step,), _ = reduce_trace(Trace({0: spans}, activities[::-1], marked=True), host_time=False)
    return step


def replayed(*kernels):
    step = step_of(*kernels)
    assert step.uncounted_ns == {}
    return {row: (work.flops, work.time_ns) for row, work in step.layers["forward"].items()}, step.unsplit_replays


def test_each_launch_gets_as_many_kernels_as_it_captured():
    assert replayed("gemm", "reduce", "triton_poi_0", "gemm") == (
        {"a": (FLOPS, 11), "b": (0, 100), "c": (FLOPS, 1000)},
        [],
    )


@pytest.mark.parametrize(
    "kernels",
    [
        ("gemm", "triton_poi_0", "gemm"),
        ("gemm", "triton_poi_0", "reduce", "gemm"),
        ("gemm", "reduce", "triton_poi_1", "gemm"),
    ],
    ids=["one is lost", "another order", "another name"],
)
def test_any_doubt_leaves_the_whole_graph_in_one_row(kernels):
    assert replayed(*kernels) == ({"": (2 * FLOPS, int("1" * len(kernels)))}, [""])


@pytest.mark.parametrize(
    ("kernels", "losses"),
    [((), ["replay"]), (("gemm", "reduce"), ["replay"]), (("gemm", "reduce", "triton_", "gemm"), [])],
    ids=["all are lost", "some are lost", "another name"],
)
def test_a_replay_that_lacks_kernels_is_a_loss(kernels, losses):
    assert step_of(*kernels).losses == losses


def test_a_launch_that_a_graph_captures_has_no_kernel_to_lose():
    calls = [("cudaStreamBeginCapture", 10), ("cudaStreamEndCapture", 30), ("cudaLaunchKernel", 40)]
    main = [Span(Kind.STEP, "0", 0, 100, 0), *(Span(Kind.LAUNCH, name, time, time + 1, time) for name, time in calls)]
    autograd = [Span(Kind.LAUNCH, "cudaLaunchKernel", 20, 21, 20)]
    (step,), _ = reduce_trace(Trace({0: main, 1: autograd}), host_time=False)
    assert step.lost_kernels == 1
