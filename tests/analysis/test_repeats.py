"""Reducing a light step by an earlier step's operators, on made-up traces."""

from lightning_gpuprof.analysis.attribution.repeats import Cut, template_of
from lightning_gpuprof.analysis.attribution.steps import reduce_trace, steps_of
from lightning_gpuprof.analysis.attribution.sweep import attribute
from lightning_gpuprof.schema.trace import Activity, Call, Kind, Span, Trace

SCORES = Call("aten::bmm", ((1, 8, 4), (1, 4, 8)), ("float16", "float16"))
WEIGHTED = Call("aten::bmm", ((1, 8, 8), (1, 8, 4)), ("float16", "float16"))
FLOPS = 2 * 8 * 4 * 8  # of either
FORWARD, BACKWARD = (10, 50), (60, 90)


def attention_step(first_node, kernel_ns, light=()):
    """Unfused attention under autocast, where each matmul holds a second call. Every kernel takes `kernel_ns`."""
    operators = [
        *(Span(Kind.OPERATOR, "aten::bmm", 11 + inner, 19 - inner, first_node, call=SCORES) for inner in (0, 1)),
        Span(Kind.OPERATOR, "aten::softmax", 21, 29, first_node + 1),
        *(Span(Kind.OPERATOR, "aten::bmm", 31 + inner, 39 - inner, first_node + 2, call=WEIGHTED) for inner in (0, 1)),
        Span(Kind.NODE, "BmmBackward0", 70, 80),
        Span(Kind.OPERATOR, "BmmBackward0", 71, 79, first_node + 2, forward_thread=1),
        Span(Kind.OPERATOR, "aten::bmm", 72, 78, call=WEIGHTED),
    ]
    launch_times = (15, 25, 35, 75)
    spans = [
        Span(Kind.STEP, "", 0, 100, number=0),
        Span(Kind.PHASE, "forward", 5, 55),
        Span(Kind.LAYER, "attention", *FORWARD),
        Span(Kind.PHASE, "backward", *BACKWARD),
        *(span for span in operators if not any(start <= span.start < end for start, end in light)),
        *(Span(Kind.LAUNCH, "cudaLaunchKernel", time, time + 1, number=time) for time in launch_times),
    ]
    kernels = [Activity("kernel", time + 1, time + 1 + kernel_ns, correlation=time) for time in launch_times]
    return Trace({1: spans}, kernels, marked=True, records_operators=True)


def template():
    sweep = attribute(attention_step(first_node=100, kernel_ns=2), host_time=False)
    return template_of(sweep, *steps_of(sweep), [FORWARD, BACKWARD])


def figures(step):
    rows = [step.layers[phase]["attention"] for phase in ("forward", "backward")]
    (attention,) = (pattern for pattern in step.patterns if pattern.kind == "attention")
    return [(work.flops, work.time_ns) for work in (*rows, attention)]


def test_a_light_step_has_the_templates_flops_and_its_own_times():
    light = [FORWARD, BACKWARD]
    step = template().reduce(attention_step(200, kernel_ns=5, light=light), light, cut=None)
    assert figures(step) == [(2 * FLOPS, 15), (FLOPS, 5), (3 * FLOPS, 20)]


def test_a_backward_after_a_cut_finds_its_forward_and_the_template_can_be_used_again():
    earlier = template()
    for first_node, kernel_ns in ((200, 5), (300, 7)):
        cut = Cut(time=FORWARD[1], node=103, node_shift=first_node - 100)
        step = earlier.reduce(attention_step(first_node, kernel_ns, light=[FORWARD]), [FORWARD], cut)
        assert figures(step) == [(2 * FLOPS, 3 * kernel_ns), (FLOPS, kernel_ns), (3 * FLOPS, 4 * kernel_ns)]
        assert [step] == reduce_trace(attention_step(first_node, kernel_ns), host_time=False)[0]


def test_a_step_with_a_counted_operator_around_the_model_is_no_template():
    trace = attention_step(first_node=100, kernel_ns=2)
    trace.threads[1].append(Span(Kind.OPERATOR, "aten::bmm", FORWARD[0] - 1, FORWARD[1] + 1, call=SCORES))
    sweep = attribute(trace, host_time=False)
    assert template_of(sweep, *steps_of(sweep), [FORWARD, BACKWARD]) is None
