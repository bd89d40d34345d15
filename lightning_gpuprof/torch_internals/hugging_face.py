"""What a Hugging Face model tells of itself only in private."""

from typing import Any

from torch import nn


def supports_sdpa(module: nn.Module) -> bool | None:
    """Whether a Hugging Face model takes ``attn_implementation="sdpa"``; None for any other module."""
    flag = getattr(type(module), "_supports_sdpa", None)
    return flag if isinstance(flag, bool) else None


def replace_flash_attention(config: Any) -> bool:
    """Have a config that names FlashAttention name torch's fused attention. Returns whether it did."""
    names_it = "flash" in str(getattr(config, "_attn_implementation", ""))
    if names_it:
        config._attn_implementation = "sdpa"
    return names_it
