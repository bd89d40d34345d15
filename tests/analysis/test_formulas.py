"""Our FLOPs against counts that share nothing with our formulas.

On tensors of ones, each multiply-add adds 1 to some output, so the sum of the outputs is their number.
"""

from math import prod

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_gpuprof import profile, register_flops
from lightning_gpuprof.analysis.flops import attention, formulas, registry
from lightning_gpuprof.errors import InputError, ProfilerWarning
from lightning_gpuprof.schema.trace import Call
from tests.support.one_step import summary_of
from tests.support.training import flops, rows

TORCHS_ATTENTION = {name: formula for name, formula in attention.FORMULAS.items() if name.startswith("aten::")}
FORMULAS = formulas.FORMULAS | TORCHS_ATTENTION

size = st.integers(2, 5)
few = settings(max_examples=25)


def measured(function, *inputs):
    summary = summary_of(function, *inputs)
    assert not summary["uncounted"]
    return flops(summary)[:2]


def ones(*shapes):
    return [torch.ones(shape, dtype=torch.float64) for shape in shapes]


def by_ones(function, *shapes):
    return 2 * round(function(*ones(*shapes)).sum().item())


def tensors(shapes, needs_grad):
    return [torch.randn(shape, requires_grad=wanted) for shape, wanted in zip(shapes, needs_grad, strict=True)]


def biased(operator, shape):
    return lambda a, b: operator(a.new_zeros(shape), a, b)


def products(b, c, m, k, n):
    return {
        "mm": (torch.mm, (m, k), (k, n)),
        "bmm": (torch.bmm, (b, m, k), (b, k, n)),
        "addmm": (biased(torch.addmm, n), (m, k), (k, n)),
        "addmm_": (biased(torch.Tensor.addmm_, (m, n)), (m, k), (k, n)),
        "baddbmm": (biased(torch.baddbmm, (1, n)), (b, m, k), (b, k, n)),
        "addbmm": (biased(torch.addbmm, (m, n)), (b, m, k), (b, k, n)),
        "linear": (lambda x, w: F.linear(x, w, x.new_zeros(n)), (b, c, m, k), (n, k)),
        "linear of a vector": (F.linear, (k,), (n, k)),
        "matmul, broadcast": (torch.matmul, (b, 1, m, k), (c, k, n)),
        "matmul, matrix first": (torch.matmul, (m, k), (b, k, n)),
        "tensordot": (torch.tensordot, (m, b, k), (b, k, n)),
        "einsum, heads": (lambda x, y: torch.einsum("bmck,bnck->bcmn", x, y), (b, m, c, k), (b, n, c, k)),
        "einsum, two sums": (lambda x, y: torch.einsum("bmck,ckn->nmb", x, y), (b, m, c, k), (c, k, n)),
    }


@pytest.mark.parametrize("name", products(*range(5)))
@settings(max_examples=8)
@given(st.tuples(*[size] * 5), st.tuples(st.booleans(), st.booleans()))
def test_products(name, sizes, needs_grad):
    function, *shapes = products(*sizes)[name]
    forward = by_ones(function, *shapes)
    assert measured(function, *tensors(shapes, needs_grad)) == (forward, forward * sum(needs_grad))


@settings(max_examples=5)
@given(st.integers(0, 4), st.integers(0, 4))
def test_products_with_vectors_or_nothing(m, k):
    for function, *shapes in [
        (torch.mv, (m, k), (k,)),
        (torch.dot, (k,), (k,)),
        (torch.vdot, (k,), (k,)),
        (torch.mm, (m, k), (k, 3)),
        (biased(torch.addmv, m), (m, k), (k,)),
        (biased(torch.addr, (m, k)), (m,), (k,)),
    ]:
        assert measured(function, *ones(*shapes)) == (by_ones(function, *shapes), 0)


@st.composite
def convolutions(draw):
    axes, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    kernel, stride, dilation, padding, side = (
        draw(st.tuples(*[st.integers(*bounds)] * axes)) for bounds in ((1, 3), (1, 3), (1, 2), (0, 2), (5, 8))
    )
    inputs, outputs = (groups * draw(st.integers(1, 3)) for _ in range(2))
    batch = draw(st.sampled_from([(), (1,), (3,)]))
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    return (*batch, inputs, *side), outputs, kernel, padding, options, draw(st.tuples(st.booleans(), st.booleans()))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=60)
@given(convolutions(), st.sampled_from(["zeros", "same", "valid", "circular"]), st.booleans())
def test_convolutions(case, mode, bias):
    data, outputs, kernel, padding, options, needs_grad = case
    axes = len(kernel)
    if mode in ("same", "valid"):
        padding, mode, options = mode, "zeros", options | {"stride": 1}
    make = getattr(nn, f"Conv{axes}d")
    # Padding with copies of the ones makes the padded taps count.
    counter = make(data[-axes - 1], outputs, kernel, padding=padding, padding_mode="replicate", bias=False, **options)
    nn.init.ones_(counter.double().weight)
    forward = by_ones(counter, data)
    layer = make(data[-axes - 1], outputs, kernel, padding=padding, padding_mode=mode, bias=bias, **options)
    layer.weight.requires_grad_(needs_grad[1])
    assert measured(layer, torch.randn(data, requires_grad=needs_grad[0])) == (forward, forward * sum(needs_grad))


@settings(max_examples=40)
@given(convolutions(), st.booleans())
def test_transposed_convolutions(case, longer):
    data, outputs, kernel, padding, options, needs_grad = case
    convolve = getattr(F, f"conv_transpose{len(kernel)}d")
    weight = (data[-len(kernel) - 1], outputs // options["groups"], *kernel)
    forward = by_ones(lambda x, w: convolve(x, w, **options), data, weight)  # padding only crops the result
    options |= {"padding": padding, "output_padding": [(step - 1) * longer for step in options["stride"]]}
    inputs = tensors((data, weight), needs_grad)
    summary = summary_of(lambda x, w: convolve(x, w, **options), *inputs)
    assert flops(summary)[:2] == (forward, forward * sum(needs_grad))
    elements = sum(it.numel() for it in (*inputs, convolve(*inputs, **options)))
    assert summary["phases"]["forward"]["moved_bytes"] == 4 * elements


def attention_by_ones(batch, heads, queries, keys, key_size, value_size):
    scores = by_ones(torch.matmul, (batch, heads, queries, key_size), (batch, heads, key_size, keys))
    return scores, by_ones(torch.matmul, (batch, heads, queries, keys), (batch, heads, keys, value_size))


@settings(max_examples=40)
@given(st.tuples(*[size] * 6), st.integers(1, 3), st.booleans(), st.booleans(), st.tuples(*[st.booleans()] * 3))
def test_attention(sizes, sharing, fused, causal, needs_grad):
    batch, heads, queries, keys, key_size, value_size = sizes
    value_size = key_size if fused else value_size  # the CPU's fused kernel needs that
    shapes = [(batch, heads * sharing, queries, key_size), *((batch, heads, keys, it) for it in (key_size, value_size))]
    scores, mixing = attention_by_ones(batch, heads * sharing, queries, keys, key_size, value_size)
    query, key, value = needs_grad
    unfused = scores * (query + key) + mixing * ((query or key) + value)

    def attend(*inputs):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION if fused else SDPBackend.MATH):
            return F.scaled_dot_product_attention(*inputs, is_causal=causal, enable_gqa=True)

    assume(not fused or sharing == 1 or torch.__version__ >= "2.9")
    backward = 2 * (scores + mixing) * any(needs_grad) if fused else unfused
    assert measured(attend, *tensors(shapes, needs_grad)) == (scores + mixing, backward)


def test_the_transformers_fast_path_counts_as_the_slow_one():
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).eval().requires_grad_(False)
    expected = 2 * 3 * 5 * (4 * 8 * 8 + 2 * 8 * 12) + sum(attention_by_ones(3, 2, 5, 5, 4, 4))
    assert measured(layer, torch.randn(3, 5, 8)) == (expected, 0)


def per_token(rnn, kind="weight"):
    """Each token meets each entry of each weight matrix once."""
    return 2 * sum(weight.numel() for name, weight in rnn.named_parameters() if name.startswith(kind))


@st.composite
def recurrent_layers(draw):
    kind, hidden = draw(st.sampled_from([nn.RNN, nn.GRU, nn.LSTM, nn.LSTM])), draw(size)
    options = {name: draw(st.booleans()) for name in ("bias", "batch_first", "bidirectional")}
    if kind is nn.LSTM:
        options["proj_size"] = draw(st.sampled_from([0, hidden - 1]))
    return kind(draw(size), hidden, draw(st.integers(1, 3)), **options)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@settings(max_examples=40)
@given(recurrent_layers(), size, size, st.booleans(), st.booleans())
def test_recurrent_layers(rnn, batch, length, input_grad, one_dnn):
    data = torch.randn((batch, length) if rnn.batch_first else (length, batch)).unsqueeze(2)
    data = data.repeat(1, 1, rnn.input_size).requires_grad_(input_grad)
    forward = batch * length * per_token(rnn)
    one_dnn &= torch.backends.mkldnn.is_available()
    before, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, one_dnn
    try:
        found = measured(rnn, data)
    finally:
        torch.backends.mkldnn.enabled = before
    # Unfused, the first state and perhaps the input get no gradient.
    spared = batch * per_token(rnn, "weight_hh") + batch * length * per_token(rnn, "weight_ih_l0") * (not input_grad)
    fused = one_dnn and isinstance(rnn, nn.LSTM) and not rnn.proj_size
    assert found == (forward, 2 * forward - (0 if fused else spared))


@few
@given(recurrent_layers(), st.lists(size, min_size=1, max_size=3))
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_packed_sequences_count_their_real_tokens(rnn, lengths):
    packed = nn.utils.rnn.pack_sequence([torch.randn(it, rnn.input_size) for it in lengths], enforce_sorted=False)
    assert measured(lambda: rnn.requires_grad_(False)(packed)[0].data) == (sum(lengths) * per_token(rnn), 0)


# Operators that need a GPU or a compiler. Arguments are placed by name, in the order of the installed torch's schema.


def schemas(name):
    found = torch._C._jit_get_schemas_for_operator(name if "::" in name else f"aten::{name}")
    return {schema.overload_name: schema for schema in found}


def count(name, dtype="bfloat16", overload="", **given):
    """Tensors are given as tuples, their shapes; anything else is a scalar. Names that the schema lacks are unused."""
    if overload not in schemas(name):
        pytest.skip(f"this torch has no {name}")
    schema = schemas(name)[overload]
    values = [given.get(argument.name) for argument in schema.arguments]
    shapes = tuple(value if isinstance(value, tuple) else () for value in values)
    scalars = tuple(None if isinstance(value, tuple) else value for value in values)
    return registry.count(Call(schema.name, shapes, tuple(dtype if it else None for it in shapes), scalars))


def named(*words):
    return [name for name in FORMULAS if any(word in name for word in words)]


def test_every_formula_is_of_a_real_operator():
    absent = {name for name in FORMULAS if not schemas(name)}
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        absent -= {"mkl::_mkl_linear", "mkldnn::_linear_pointwise"}
    assert not absent or torch.__version__ < "2.14"  # older releases lack the newest


@pytest.mark.parametrize("name", named("conv"))
@settings(max_examples=10)
@given(convolutions(), st.booleans())
def test_convolution_schemas(name, case, transposed):
    data, outputs, kernel, padding, options, needs_grad = case
    axes = len(kernel)
    general = any(argument.name == "transposed" for schema in schemas(name).values() for argument in schema.arguments)
    transposed = transposed if general else "transpose" in name
    data, groups = (2, *data[-axes - 1 :]), options["groups"]
    extra = [step - 1 for step in options["stride"]] if transposed else [0] * axes
    if transposed:
        weight, convolve = (data[1], outputs // groups, *kernel), getattr(F, f"conv_transpose{axes}d")
        forward = by_ones(lambda x, w: convolve(x, w, **options), data, weight)
        output = convolve(*ones(data, weight), padding=padding, output_padding=extra, **options)
    else:
        weight = (outputs, data[1] // groups, *kernel)
        padded = (*data[:2], *(side + 2 * pad for side, pad in zip(data[2:], padding, strict=True)))
        output = getattr(F, f"conv{axes}d")(*ones(padded, weight), **options)
        forward = 2 * round(output.sum().item())
    lists = {"stride": options["stride"], "dilation": options["dilation"], "padding": padding, "kernel_size": kernel}
    found = count(
        name,
        **{key: list(value) for key, value in lists.items()},
        self=data,
        input=data,
        weight=weight,
        grad_output=tuple(output.shape),
        groups=groups,
        transposed=transposed,
        output_padding=extra,
        output_mask=[*needs_grad, True],
    )
    if "backward" in name:
        assert (found.input_grad_flops, found.weight_grad_flops) == tuple(forward * it for it in needs_grad)
        assert found.flops == forward * sum(needs_grad)
    else:
        assert (found.flops, found.output_elements) == (forward, output.numel())


@pytest.mark.parametrize("name", named("attention"))
def test_attention_schemas(name):
    batch, heads, shared_heads, queries, keys, key_size, value_size = 2, 6, 3, 5, 7, 16, 8
    shapes = {
        "query": (batch, heads, queries, key_size),
        "key": (batch, shared_heads, keys, key_size),
        "value": (batch, shared_heads, keys, value_size),
    }
    shapes |= dict.fromkeys(("out", "grad_out", "grad_out_"), (batch, heads, queries, value_size))
    if name.startswith(("aten::_flash", "aten::_efficient")):  # these take the sequence before the heads
        shapes = {key: (b, s, h, d) for key, (b, h, s, d) in shapes.items()}
    shapes |= dict.fromkeys(("bias", "attn_bias", "attn_mask"), (batch, heads, queries, keys))
    forward = sum(attention_by_ones(batch, heads, queries, keys, key_size, value_size))
    assert count(name, is_causal=True, **shapes).flops == forward * (2 if "backward" in name else 1)


@pytest.mark.parametrize("name", named("::_flash_att", "::_efficient_att", "::_cudnn_att"))
def test_attention_over_packed_sequences_is_unknown(name):
    packed = (1, 12, 4, 8) if "efficient" in name else (12, 4, 8)
    offsets = dict.fromkeys(("cum_seq_q", "cum_seq_k", "cu_seqlens_q", "cu_seqlens_k"), (4,))
    assert count(name, query=packed, key=packed, value=packed, **offsets) is None


@pytest.mark.parametrize("name", named("cudnn_rnn", "miopen_rnn"))
@few
@given(recurrent_layers(), st.sampled_from([(3, 7), (11,)]))
def test_recurrent_schemas(name, rnn, tokens):
    assume(not rnn.proj_size or "cudnn" in name)
    options = {key: getattr(rnn, key) for key in ("hidden_size", "proj_size", "num_layers", "bidirectional")}
    options |= {"batch_first": not rnn.bidirectional, "train": not rnn.bidirectional, "dropout": 0.5}
    mode = {"RNN_TANH": 1, "LSTM": 2, "GRU": 3}[rnn.mode]  # as in cudnnRNNMode_t and miopenRNNMode_t
    found = count(name, input=(*tokens, rnn.input_size), mode=mode, weight_stride0=4, **options)
    assert found.flops == prod(tokens) * per_token(rnn) * (2 if "backward" in name else 1)


M, K, N, GROUPS = 3, 64, 16, 5
PLAIN = {"self": (M, K), "mat2": (K, N)}
QUANTISED = {"self": (M, K), "mat2": (N, K // 2), "qGroupSize": 32, "qScaleAndZeros": (K // 32, N, 2)}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("_int_mm", PLAIN),
        ("_scaled_mm", PLAIN | {"scale_a": (M, 1), "scale_b": (1, N), "bias": (N,)}),
        ("_scaled_mm", {"self": (M, K // 2), "mat2": (K // 2, N), "dtype": "float4_e2m1fn_x2"}),
        ("_scaled_mm_v2", PLAIN),
        ("_addmm_activation", {"self": (N,), "mat1": (M, K), "mat2": (K, N)}),
        ("_weight_int8pack_mm", {"self": (M, K), "mat2": (N, K), "scales": (N,)}),
        ("_weight_int4pack_mm", QUANTISED | {"mat2": (N // 8, K // 32, 32, 1)}),
        ("_weight_int4pack_mm_for_cpu", QUANTISED),
        ("mkldnn_linear", {"self": (M, K), "weight": (N, K), "bias": (N,)}),
        ("mkl::_mkl_linear", {"X": (M, K), "MKL_W": (9999, 1), "ORI_W": (N, K), "batch_size": M}),
        ("mkldnn::_linear_pointwise", {"X": (M, K), "W": (N, K), "B": (N,)}),
        ("mkldnn::_linear_pointwise", {"X": (M, K), "other": (M, N), "W": (N, K), "overload": "binary"}),
        ("inductor::_mm_plus_mm", {"a": (M, 24), "b": (24, N), "c": (M, K - 24), "d": (K - 24, N), "out": (M, N)}),
    ],
)
def test_product_schemas(name, arguments):
    assert count(name, **arguments).flops == by_ones(torch.mm, (M, K), (K, N))


@pytest.mark.parametrize("name", named("grouped_mm"))
def test_grouped_product_schemas(name):
    parts = (1, 2, 3, 4, 5)  # of the axis that the offsets split
    whole = sum(parts)
    for left, right, pieces in [
        ((GROUPS, M, K), (GROUPS, K, N), [((M, K), (K, N))] * GROUPS),
        ((whole, K), (GROUPS, K, N), [((part, K), (K, N)) for part in parts]),
        ((GROUPS, M, K), (K, whole), [((M, K), (K, part)) for part in parts]),
        ((M, whole), (whole, N), [((M, part), (part, N)) for part in parts]),
    ]:
        found = count(name, self=left, mat2=right, offs=(GROUPS,))
        assert found.flops == sum(by_ones(torch.mm, *piece) for piece in pieces)


# Work with no formula


def assert_uncounted(summary, operator=""):
    assert any(operator in entry["op"] for entry in summary["uncounted"]), summary["operators"]
    assert rows(summary)["layer"]["forward"]["flops"] is None


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["to_sparse", "to_sparse_csr", "to_sparse_csc"])
@pytest.mark.parametrize(
    "product",
    [torch.mm, torch.matmul, torch.sparse.mm, lambda s, d: d @ s, lambda s, d: F.linear(d, s), lambda s, d: s @ d[0]],
)
def test_a_sparse_product_is_never_counted_as_dense(layout, product):
    sparse, dense = getattr(torch.eye(6), layout)(), torch.randn(6, 6, requires_grad=True)
    try:
        product(sparse, dense).sum().backward()
    except (RuntimeError, NotImplementedError):
        pytest.skip("torch has no such product")
    summary = summary_of(product, sparse, dense)
    assert_uncounted(summary)
    assert rows(summary)["layer"]["backward"]["flops"] is None


@pytest.mark.parametrize("function", [torch.fft.rfft, torch.linalg.inv, lambda x: torch.cdist(x, x, p=1)])
def test_other_heavy_arithmetic_is_listed(function):
    assert_uncounted(summary_of(function, torch.eye(4)))


@torch.library.custom_op("formulas_test::product", mutates_args=())
def product(a: torch.Tensor, b: torch.Tensor, repeats: int) -> torch.Tensor:
    return torch.from_numpy(a.detach().numpy() @ b.detach().numpy())


@torch.library.custom_op("formulas_test::product_backward", mutates_args=())
def product_backward(grad: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return grad @ b.T


product.register_autograd(
    lambda ctx, grad: (product_backward(grad, *ctx.saved_tensors), None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


@pytest.fixture
def custom(monkeypatch):
    monkeypatch.setattr(registry, "_formulas", dict(registry._formulas))
    return lambda: summary_of(lambda a, b: product(a, b, 7), *tensors([(2, 3), (3, 5)], [True, False]))


def test_an_unregistered_operator_is_listed_and_the_products_inside_one_count(custom):
    summary = custom()
    assert_uncounted(summary, "formulas_test::product")
    assert rows(summary)["layer"]["backward"]["flops"] == 2 * 2 * 5 * 3


@pytest.mark.parametrize(
    "operator",
    [
        "formulas_test::product",
        "formulas_test::product.default",
        "formulas_test.product",
        "torch.ops.formulas_test.product",
        torch.ops.formulas_test.product,
        torch.ops.formulas_test.product.default,
        product,
    ],
    ids=str,
)
def test_registered_operators_count_in_both_passes(custom, operator):
    calls = []
    register_flops(operator, lambda call: calls.append(call) or call.scalars[2] * prod(call.shapes[0]))
    register_flops("formulas_test::product_backward", lambda call: 1000 * prod(call.shapes[0]))
    summary = custom()
    assert flops(summary) == (7 * 2 * 3, 1000 * 2 * 5, 0) and not summary["uncounted"]
    assert (calls[0].shapes, calls[0].dtypes) == (((2, 3), (3, 5), ()), ("float32", "float32", None))


@pytest.mark.parametrize("operator", ["Twice", Twice])
def test_a_registered_autograd_function(custom, operator):
    register_flops(operator, lambda call: prod(call.shapes[0]))
    register_flops("TwiceBackward", lambda call: 3 * prod(call.shapes[0]))
    assert measured(Twice.apply, torch.ones(4, 5, requires_grad=True)) == (20, 60)


@pytest.mark.parametrize("result", [lambda call: 1 / 0, lambda call: "9", lambda call: -1, lambda call: float("nan")])
def test_a_failing_formula_warns_once_and_counts_nothing(custom, result):
    register_flops("formulas_test::product", result)
    with pytest.warns(ProfilerWarning, match="formula for formulas_test::product failed"):
        assert_uncounted(custom(), "formulas_test::product")
    assert_uncounted(custom(), "formulas_test::product")


@torch.library.custom_op("formulas_test::hidden", mutates_args=())
def hidden(a: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(a.numpy() @ a.numpy())


def test_an_unregistered_operator_of_tensors_alone_is_listed_and_left_as_it_was():
    """torch has a short cut for these, which its profiler does not see."""
    before = torch.ops.formulas_test.hidden.default._op
    assert_uncounted(summary_of(hidden, torch.eye(3)), "formulas_test::hidden")
    assert torch.ops.formulas_test.hidden.default._op is before


def test_a_formula_may_decline(custom):
    register_flops("formulas_test::product", lambda call: None)
    assert_uncounted(custom(), "formulas_test::product")


@pytest.mark.parametrize("arguments", [(3, len), ("", len), (torch.mm, len), (nn.Linear, len), ("a::b", 5)])
def test_bad_registrations(arguments):
    with pytest.raises(InputError, match="register_flops"):
        register_flops(*arguments)


def _dual(layer, x):
    with forward_ad.dual_level():
        return layer(forward_ad.make_dual(x, x))


@pytest.mark.filterwarnings("ignore:.*(performance drop|torch.jit.script)")
@pytest.mark.parametrize(
    ("work", "times"),
    [
        (lambda layer, x: torch.vmap(layer)(x.expand(7, M, K)), 7),
        (lambda layer, x: torch.vmap(lambda it: F.linear(x, it, layer.bias))(layer.weight.expand(5, N, K)), 5),
        # The product, and one for each factor's tangent; torch multiplies by a tangent of zeros too.
        (lambda layer, x: torch.func.jvp(layer, (x,), (x,)), 3),
        (_dual, 3),
    ],
    ids=["vmap", "ensemble", "jvp", "forward_ad"],
)
def test_transforms_count_what_really_ran(work, times):
    layer = nn.Linear(K, N)
    with profile(layer, steps=0) as prof, prof.step():
        work(layer, torch.ones(M, K))
    assert flops(prof.result.to_dict())[0] == times * 2 * M * K * N


@pytest.mark.filterwarnings("ignore:.*performance drop")
def test_attention_that_vmap_runs_sample_by_sample():
    with profile(nn.Identity(), steps=0) as prof, prof.step():
        torch.vmap(lambda it: F.scaled_dot_product_attention(it, it, it))(torch.ones(3, 1, 2, 4, 8))
    assert flops(prof.result.to_dict())[0] == 3 * 2 * 2 * 2 * 4 * 4 * 8
