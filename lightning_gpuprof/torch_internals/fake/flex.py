"""``flex_attention`` in a fake run. It stands for the compiled kernel, which keeps no matrix of scores."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import flex_attention

from lightning_gpuprof.torch_internals import patches
from lightning_gpuprof.torch_internals.fake.operators import unobserved

FLEX_ATTENTION = "flex_attention"
_OPERATOR = getattr(flex_attention, "flex_attention_hop", None)
_RETURNS_MAXIMA = hasattr(flex_attention, "AuxOutput")


@contextlib.contextmanager
def allowed_on_cpu() -> Iterator[None]:
    """torch refuses its backward on a CPU, and traces it with Dynamo even when it is called eagerly."""
    replacements = {
        "_validate_device": lambda *tensors: None,
        "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG": True,
        "setup_compilation_env": contextlib.nullcontext,
        "_set_compilation_env": contextlib.nullcontext,
        "_temp_remove_metadata_torch_function_mode": functools.partial(contextlib.nullcontext, None),
    }
    with contextlib.ExitStack() as stack:
        for name, replacement in replacements.items():
            if hasattr(flex_attention, name):
                stack.enter_context(patches.replaced(flex_attention, name, replacement))
        yield


def is_flex_attention(func: Any) -> bool:
    return func is _OPERATOR


def as_fused_attention(query: Any, key: Any, value: Any, _score_mod: Any, block_mask: Any, *_: Any) -> Any:
    """The operator's results. A mask with no more blocks than a causal one counts as causal, others as dense."""
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    if query.dtype != torch.float32 and query.shape[-1] == value.shape[-1]:
        attend = torch.ops.aten._scaled_dot_product_flash_attention
        output, logsumexp, *_ = attend(query, key, value, is_causal=_is_causal(block_mask))
    else:
        output, logsumexp, *_ = attend(query, key, value, None, True, is_causal=_is_causal(block_mask))
    logsumexp = logsumexp[..., : query.shape[2]]
    return (output, logsumexp, logsumexp) if _RETURNS_MAXIMA else (output, logsumexp)


def _is_causal(block_mask: Any) -> bool:
    tables: list[Any] = [table for table in block_mask if table is None or isinstance(table, torch.Tensor)]
    partial_counts, indices, full_counts = tables[:3]
    if type(partial_counts) is not torch.Tensor or indices.shape[-1] == 1:  # unknown, or a single block
        return False
    with unobserved():
        counts = partial_counts if full_counts is None else partial_counts + full_counts
        return bool((counts <= torch.arange(1, counts.shape[-1] + 1, device="cpu")).all())
