"""What a Hugging Face model tells of itself only in private."""

from torch import nn


def supports_sdpa(module: nn.Module) -> bool | None:
    """Whether a Hugging Face model takes ``attn_implementation="sdpa"``; None for any other module."""
    flag = getattr(type(module), "_supports_sdpa", None)
    return flag if isinstance(flag, bool) else None
