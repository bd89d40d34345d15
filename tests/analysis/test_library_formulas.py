"""Attention's skipped work, and other libraries' operators.

Arguments are placed by name. Their order is that of the installed torch's schema, or of the library's source.
"""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_gpuprof.analysis.flops import attention, formulas, registry
from lightning_gpuprof.schema.trace import Call

_FLASH_3 = (
    "q k v k_new v_new qv out cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q seqused_k max_seqlen_q max_seqlen_k "
    "page_table kv_batch_idx leftpad_k rotary_cos rotary_sin seqlens_rotary q_descale k_descale v_descale "
    "softmax_scale causal window_size_left window_size_right attention_chunk softcap"
)
SIGNATURES = {
    "flash_attn::_flash_attn_forward": "q k v dropout_p softmax_scale causal window_size_left window_size_right",
    "flash_attn::_flash_attn_backward": (
        "dout q k v out softmax_lse dq dk dv dropout_p softmax_scale causal window_size_left window_size_right softcap"
    ),
    "flash_attn::_flash_attn_varlen_forward": (
        "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p softmax_scale causal window_size_left "
        "window_size_right softcap alibi_slopes return_softmax block_table leftpad_k seqused_k"
    ),
    "flash_attn::_flash_attn_varlen_backward": (
        "dout q k v out softmax_lse dq dk dv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p "
        "softmax_scale causal window_size_left window_size_right softcap"
    ),
    "flash_attn_3::fwd": _FLASH_3,
    "flash_attn_3::_flash_attn_forward": _FLASH_3,
    "flash_attn_3::bwd": (
        "dout q k v out softmax_lse dq dk dv cu_seqlens_q cu_seqlens_k seqused_q seqused_k max_seqlen_q max_seqlen_k "
        "softmax_scale is_causal window_size_left window_size_right softcap"
    ),
    "flash_attn_3::_flash_attn_backward": (
        "dout q k v out softmax_lse cu_seqlens_q cu_seqlens_k seqused_q seqused_k max_seqlen_q max_seqlen_k dq dk dv "
        "softmax_scale is_causal window_size_left window_size_right softcap"
    ),
    "xformers_flash::flash_fwd": (
        "query key value cu_seqlens_q cu_seqlens_k seqused_k max_seqlen_q max_seqlen_k p softmax_scale is_causal "
        "window_left window_right return_softmax block_tables"
    ),
    "xformers_flash::flash_bwd": (
        "grads_share_storage grad query key value out lse cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k p "
        "softmax_scale is_causal window_left window_right rng_state"
    ),
    "xformers_flash3::flash_fwd": (
        "query key value cu_seqlens_q cu_seqlens_k seqused_k leftpad_k max_seqlen_q max_seqlen_k p softmax_scale "
        "is_causal descale_q descale_k descale_v block_table use_kvsplit window_left window_right"
    ),
    "xformers_flash3::flash_bwd": (
        "grads_share_storage dout query key value out softmax_lse cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k "
        "softmax_scale is_causal window_left window_right"
    ),
}
SYNONYMS = {
    "q": "query",
    "k": "key",
    "v": "value",
    "causal": "is_causal",
    "window_left": "window_size_left",
    "window_right": "window_size_right",
    "cum_seq_q": "cu_seqlens_q",
    "cum_seq_k": "cu_seqlens_k",
    "max_q": "max_seqlen_q",
    "max_k": "max_seqlen_k",
}
BATCH, HEADS, KEY_SIZE, VALUE_SIZE = 3, 6, 16, 8


def arguments_of(name):
    if name in SIGNATURES:
        return [SYNONYMS.get(argument, argument) for argument in SIGNATURES[name].split()]
    found = [schema for schema in torch._C._jit_get_schemas_for_operator(name) if not schema.overload_name]
    return [SYNONYMS.get(argument.name, argument.name) for schema in found for argument in schema.arguments]


def count(name, *values, dtype="bfloat16"):
    """Tensors are given as tuples, their shapes."""
    shapes = tuple(value if isinstance(value, tuple) else () for value in values)
    scalars = tuple(None if isinstance(value, tuple) else value for value in values)
    return registry.count(Call(name, shapes, tuple(dtype if shape else None for shape in shapes), scalars))


def attend(name, queries, keys, packed=False, **given):
    sizes = {"query": (HEADS, queries, KEY_SIZE), "key": (2, keys, KEY_SIZE), "value": (2, keys, VALUE_SIZE)}
    for argument, (heads, length, size) in sizes.items():
        if packed:
            given[argument] = (BATCH * length, heads, size)
        elif "scaled_dot_product" in name or "cudnn" in name:
            given[argument] = (BATCH, heads, length, size)
        else:
            given[argument] = (BATCH, length, heads, size)
    if packed:
        given = {"max_seqlen_q": queries, "max_seqlen_k": keys, "cu_seqlens_q": (BATCH + 1,)} | given
    return count(name, *map(given.get, arguments_of(name)))


def flops_of(name, mask):
    passes = 2 if name.endswith(("backward", "bwd")) else 1
    return passes * 2 * BATCH * HEADS * int(mask.sum()) * (KEY_SIZE + VALUE_SIZE)


def having(*arguments):
    return [name for name in attention.FORMULAS if set(arguments) <= set(arguments_of(name))]


lengths = st.integers(1, 9)


@pytest.mark.parametrize("name", having("window_size_left"))
@settings(max_examples=15)
@given(lengths, lengths, st.booleans(), st.integers(-1, 9), st.integers(-1, 9))
def test_flash_attention_aligns_its_window_with_the_last_key(name, queries, keys, causal, left, right):
    dense = mask = torch.ones(queries, keys)
    if causal or right >= 0:
        mask = mask.tril(keys - queries + (0 if causal else right))
    if left >= 0:
        mask = mask.triu(keys - queries - left)
    options = {"is_causal": causal, "window_size_left": left, "window_size_right": right}
    for packed in {False, "cu_seqlens_q" in arguments_of(name)}:
        found = attend(name, queries, keys, packed, **options)
        assert (found.flops, found.flops - found.skipped_flops) == (flops_of(name, dense), flops_of(name, mask))


@pytest.mark.parametrize("name", sorted(set(having("is_causal")) - set(having("window_size_left"))))
@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (3, 7), (7, 3)])
def test_torchs_causal_mask_starts_at_the_first_key(name, queries, keys):
    found = attend(name, queries, keys, is_causal=True)
    assert found.flops - found.skipped_flops == flops_of(name, torch.ones(queries, keys).tril())
    assert attend(name, queries, keys, is_causal=False).skipped_flops == 0


@pytest.mark.parametrize("name", having("custom_mask_type"))
@pytest.mark.parametrize(("mask_type", "diagonal"), [(1, 0), (2, 4)])
def test_the_memory_efficient_kernels_masks(name, mask_type, diagonal):
    found = attend(name, 3, 7, custom_mask_type=mask_type, window_size=2)
    assert found.flops - found.skipped_flops == flops_of(name, torch.ones(3, 7).tril(diagonal).triu(diagonal - 1))


@pytest.mark.parametrize("name", having("cu_seqlens_q", "window_size_left"))
def test_sequences_of_unequal_or_unseen_lengths_are_uncounted(name):
    assert attend(name, 4, 4, packed=True, max_seqlen_q=6, max_seqlen_k=6) is None
    if "seqused_k" in arguments_of(name):
        assert attend(name, 4, 4, packed=True, seqused_k=(BATCH,)) is None


def test_compiled_flex_attention_is_an_upper_bound():
    inputs = (BATCH, HEADS, 5, KEY_SIZE), (BATCH, HEADS, 7, KEY_SIZE), (BATCH, HEADS, 7, VALUE_SIZE)
    for name in ("higher_order::flex_attention", "higher_order::flex_attention_backward"):
        found = count(name, *inputs)
        assert (found.flops, found.upper_bound) == (flops_of(name, torch.ones(5, 7)), True)


M, K, N = 6, 128, 64
PACKED = (N * K // 2, 1)
MATMULS = {
    "bitsandbytes::gemm_4bit": ((2, M // 2, K), PACKED, [N, K], (N * K // 64,), 64),
    "bitsandbytes::gemv_4bit": ((M, K), PACKED, [N, K], (N * K // 64,), (16,), 64),
    "bitsandbytes::int8_linear_matmul": ((M, K), (N, K)),
    "bitsandbytes::int8_scaled_mm": ((M, K), (N, K), (M,), (N,)),
    "bitsandbytes::int8_mixed_scaled_mm": ((M, K), (M, K), (N, K), (M,), (N,)),
    "ao::blockwise_fp8_gemm": ((M, K), (M, 1), (N, K), (1, 1), 128),
    "torchao::emulated_blockwise_scaled_grouped_mm": ((M, K), (2, K, N)),
    "torchao::float8_linear_cpu": ((M, K), (M,), (N // 32, 1, K, 32)),
    "torchao::da8w4_linear_cpu": ((M, K), (M,), (M,), (N // 32, 1, K, 16)),
}


@pytest.mark.parametrize("name", formulas.LIBRARY_FORMULAS)
def test_quantised_matmuls(name):
    assert count(name, *MATMULS.get(name, ((M, K), (K, N)))).flops == 2 * M * K * N
