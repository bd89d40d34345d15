"""FLOP formulas of fused attention: torch's kernels, FlashAttention 2 and 3, xformers and ``flex_attention``.

`flops` is dense, and `skipped_flops` is what a causal mask or a sliding window spares the kernel. Backward counts
twice its forward. Positions refer to each operator's schema, as its library declares it.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from lightning_gpuprof.analysis.flops.formulas import Count, Formula, by_name
from lightning_gpuprof.schema.trace import Call

_FROM_START, _FROM_END = 1, 2  # the memory-efficient kernel's `custom_mask_type`


class _Sequences(NamedTuple):
    heads: int  # the query's, of all sequences; key and value may have fewer
    queries: int
    keys: int


class _Window(NamedTuple):
    """How many keys before and after its own a query sees; None for all."""

    before: int | None
    after: int | None
    from_end: bool  # the last query's own key is the last key; else the first one's is the first


@dataclass(frozen=True, kw_only=True)
class _Attention:
    """The formula of one attention operator. Most fields are the position of an argument, or None if it has none."""

    query: int = 0  # key and value follow it
    backward: bool = False
    heads_first: bool = True  # (batch, heads, sequence, size); else (batch, sequence, heads, size)
    causal: int | None = None
    window: int | None = None  # the keys before; those after follow it
    mask_type: tuple[int, int] | None = None  # the memory-efficient kernel's mask type and window
    offsets: int | None = None  # of packed queries; those of the keys follow it
    longest: int | None = None  # the longest packed query sequence; that of the keys follows it
    by_value: tuple[int, ...] = ()  # tensors whose values say which keys count, as with a paged cache
    block_mask: bool = False  # a mask that may skip any blocks, by its values
    float8: "_Attention | None" = None  # an overload with scales among its arguments

    def __call__(self, call: Call) -> Count | None:
        if self.float8 is not None and str(_at(call.dtypes, self.query)).startswith("float8"):
            return self.float8(call)
        sequences = self._sequences(call)
        if sequences is None:
            return None
        query, _, value = inputs = call.shapes[self.query : self.query + 3]
        per_pair = 2 * sequences.heads * (query[-1] + value[-1]) * (2 if self.backward else 1)
        flops = per_pair * sequences.queries * sequences.keys
        return Count(
            flops,
            output_elements=sum(map(prod, inputs)) if self.backward else prod(query[:-1]) * value[-1],
            operand=self.query,
            input_grad_flops=flops if self.backward else 0,
            skipped_flops=flops - per_pair * _pairs(sequences, self._window(call)),
            upper_bound=self.block_mask,
        )

    def _sequences(self, call: Call) -> _Sequences | None:
        query, key, _ = call.shapes[self.query : self.query + 3]
        if any(_at(call.shapes, position) for position in self.by_value):
            return None
        offsets = _at(call.shapes, self.offsets)
        if offsets and offsets[0] > 1:
            return self._packed(call, count=offsets[0] - 1)
        if len(query) != 4:
            return None
        sequence, heads = (2, 1) if self.heads_first else (1, 2)
        return _Sequences(query[0] * query[heads], query[sequence], key[sequence])

    def _packed(self, call: Call, count: int) -> _Sequences | None:
        """The lengths of packed sequences. Shapes tell them only if there is one, or all are as long as the longest."""
        query, key = call.shapes[self.query : self.query + 2]
        if len(query) < 3 or self.longest is None:  # nested tensors have no shape
            return None
        queries, keys, heads = query[-3], key[-3], query[-2]
        longest_query, longest_key = _at(call.scalars, self.longest) or 0, _at(call.scalars, self.longest + 1) or 0
        if count == 1 or (queries, keys) == (count * longest_query, count * longest_key):
            return _Sequences(count * heads, queries // count, keys // count)
        return None

    def _window(self, call: Call) -> _Window:
        if self.mask_type is not None:
            mask, size = (_at(call.scalars, position) for position in self.mask_type)
            if mask not in (_FROM_START, _FROM_END):
                return _Window(None, None, from_end=False)
            return _Window(size - 1 if size and size > 0 else None, 0, from_end=mask == _FROM_END)
        causal = _at(call.scalars, self.causal)
        if self.window is None:
            return _Window(None, 0 if causal else None, from_end=False)
        before, after = (_limit(_at(call.scalars, position)) for position in (self.window, self.window + 1))
        return _Window(before, 0 if causal else after, from_end=True)


def _at(values: tuple[Any, ...], position: int | None) -> Any:
    """None for an argument that the operator, or this release of it, does not have."""
    return values[position] if position is not None and position < len(values) else None


def _limit(value: object) -> int | None:
    return value if isinstance(value, int) and value >= 0 else None


def _pairs(sequences: _Sequences, window: _Window) -> int:
    """How many pairs of a query and a key lie inside the window."""
    _, queries, keys = sequences
    shift = keys - queries if window.from_end else 0

    def triangle(rows: int) -> int:
        """The pairs in so many rows of 1, 2, 3 and more keys, each cut off at the last key."""
        rising = max(0, min(rows, keys))
        return rising * (rising + 1) // 2 + max(0, rows - keys) * keys

    def up_to(distance: int) -> int:
        """The pairs whose key is at most so far after the query's own."""
        return triangle(queries + shift + distance) - triangle(shift + distance)

    reached = queries * keys if window.after is None else up_to(window.after)
    return reached if window.before is None else reached - up_to(-window.before - 1)


_FORWARD, _BACKWARD = _Attention(), _Attention(query=1, backward=True)
_FLASH, _FLASH_BACKWARD = replace(_FORWARD, heads_first=False), replace(_BACKWARD, heads_first=False)
_TORCH_FLASH = replace(_FLASH, offsets=3, longest=5, causal=8)
_XFORMERS_BACKWARD = replace(_FLASH_BACKWARD, query=2, offsets=7, longest=9)

_TORCH: dict[str, Formula] = {
    "_scaled_dot_product_flash_attention": replace(_FORWARD, causal=4, float8=replace(_FORWARD, causal=7)),
    "_scaled_dot_product_flash_attention_backward": replace(_BACKWARD, causal=11),
    "_scaled_dot_product_flash_attention_for_cpu": replace(_FORWARD, causal=4),
    "_scaled_dot_product_flash_attention_for_cpu_backward": replace(_BACKWARD, causal=7),
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention": replace(_FORWARD, causal=6),
    "_scaled_dot_product_efficient_attention_backward": replace(_BACKWARD, causal=11),
    "_scaled_dot_product_cudnn_attention_backward": replace(_BACKWARD, causal=14),
    "_scaled_dot_product_fused_attention_overrideable": replace(_FORWARD, causal=5),
    "_scaled_dot_product_fused_attention_overrideable_backward": replace(_BACKWARD, causal=13),
    "_cudnn_attention_forward": replace(_FORWARD, offsets=4, longest=6, causal=10, by_value=(13, 14)),
    "_cudnn_attention_backward": replace(_BACKWARD, offsets=9, longest=11, causal=14),
    "_flash_attention_forward": replace(
        _TORCH_FLASH, window=11, by_value=(13, 15), float8=replace(_TORCH_FLASH, window=14, by_value=(16,))
    ),
    "_flash_attention_backward": replace(_FLASH_BACKWARD, offsets=6, longest=8, causal=11, window=15),
    "_efficient_attention_forward": replace(_FLASH, offsets=4, longest=6, mask_type=(9, 13), by_value=(12,)),
    "_efficient_attention_backward": replace(_FLASH_BACKWARD, offsets=6, longest=8, mask_type=(14, 18)),
}
_OTHERS: dict[str, Formula] = {
    # Nodes of a compiled graph. Uncompiled, flex_attention runs as plain matmuls.
    "higher_order::flex_attention": replace(_FORWARD, block_mask=True),
    "higher_order::flex_attention_backward": replace(_FORWARD, backward=True, block_mask=True),
    # flash_attn/flash_attn_interface.py
    "flash_attn::_flash_attn_forward": replace(_FLASH, causal=5, window=6),
    "flash_attn::_flash_attn_backward": replace(_FLASH_BACKWARD, causal=11, window=12),
    "flash_attn::_flash_attn_varlen_forward": replace(
        _FLASH, offsets=3, longest=5, causal=9, window=10, by_value=(15, 16, 17)
    ),
    "flash_attn::_flash_attn_varlen_backward": replace(_FLASH_BACKWARD, offsets=9, longest=11, causal=15, window=16),
    # hopper/flash_api.cpp and hopper/flash_attn_interface.py
    "flash_attn_3::fwd flash_attn_3::_flash_attn_forward": replace(
        _FLASH, offsets=7, longest=12, causal=24, window=25, by_value=(3, 5, 10, 11, 14, 16)
    ),
    "flash_attn_3::bwd": replace(_FLASH_BACKWARD, offsets=9, longest=13, causal=16, window=17, by_value=(11, 12)),
    "flash_attn_3::_flash_attn_backward": replace(
        _FLASH_BACKWARD, offsets=6, longest=10, causal=16, window=17, by_value=(8, 9)
    ),
    # xformers/ops/fmha/flash.py and flash3.py. Its CUTLASS back end calls torch's memory-efficient kernel.
    "xformers_flash::flash_fwd": replace(_FLASH, offsets=3, longest=6, causal=10, window=11, by_value=(5, 14)),
    "xformers_flash::flash_bwd": replace(_XFORMERS_BACKWARD, causal=13, window=14),
    "xformers_flash3::flash_fwd": replace(_FLASH, offsets=3, longest=7, causal=11, window=17, by_value=(5, 6, 15)),
    "xformers_flash3::flash_bwd": replace(_XFORMERS_BACKWARD, causal=12, window=13),
    "torchao::qscaled_dot_product": _FORWARD,
}

FORMULAS = by_name(_TORCH | _OTHERS)
