"""What a kernel's name tells about its work."""

import functools
import re

_COLLECTIVE = re.compile(r"nccl|rccl|msccl|nvshmem|(multimem|one_shot|two_shot)_all_", re.IGNORECASE)
_TF32 = re.compile(r"tf32|s1688gemm|s16816gemm_f32|_xf32|_MX_", re.IGNORECASE)


@functools.lru_cache(maxsize=4096)
def is_collective(kernel: str) -> bool:
    return _COLLECTIVE.search(kernel) is not None


@functools.lru_cache(maxsize=4096)
def is_tf32(kernel: str) -> bool:
    return _TF32.search(kernel) is not None
