"""What a kernel's name tells about its work."""

import functools
import re

_COLLECTIVE_LIBRARIES = (
    r"[hnrux]ccl|msccl|oneccl|\bccl::|(nv|roc)shmem",
    r"(?<![a-z])ep(::|dispatch|combine)|int(er|ra)node(_ll)?::|moe_?a2a",  # expert parallelism, such as DeepEP
    r"(multimem|one_shot|two_shot)_all_|symmetric_memory::",  # torch's own
    r"userbuffers_",  # Transformer Engine
    r"cross_device_reduce|quickreduce",  # vLLM
)
_COLLECTIVE_LIBRARY = re.compile("|".join(_COLLECTIVE_LIBRARIES), re.IGNORECASE)
_COLLECTIVE = re.compile(r"((?<![a-z])all|(?-i:All))_?(reduce|gather|to_?all)|reduce_?scatter", re.IGNORECASE)
# Inductor names a kernel after the operators around it, and others pack a collective's data or multiply beside it.
_BESIDE_A_COLLECTIVE = re.compile(r"^triton_|at::native|copy|gemm|matmul", re.IGNORECASE)
_LAYOUT = re.compile(r"nchwToNhwc|nhwcToNchw|ncdhwToNdhwc|ndhwcToNcdhw|^batched_transpose_\d", re.IGNORECASE)
_UNALIGNED = re.compile(r"tensorop\w*gemm\w*_align[12](?!\d)")  # CUTLASS's loads of one or two elements
_FLOAT32_MATMUL = re.compile(r"(?<![a-z0-9])(sgemm|scudnn)|f32f32_f32f32_f32\w*_ffma|^Cijk_\w+?_S_?B_(?!.*_MX_)")
_TF32 = re.compile(r"tf32|s1688gemm|s16816gemm_f32|_xf32|_MX_", re.IGNORECASE)


@functools.lru_cache(maxsize=4096)
def is_collective(kernel: str) -> bool:
    """Whether it is a collective's kernel, of NCCL, RCCL, DeepEP or a similar library."""
    if _COLLECTIVE_LIBRARY.search(kernel):
        return True
    return _COLLECTIVE.search(kernel) is not None and not _BESIDE_A_COLLECTIVE.search(kernel)


@functools.lru_cache(maxsize=4096)
def is_tf32(kernel: str) -> bool:
    return _TF32.search(kernel) is not None


@functools.lru_cache(maxsize=4096)
def converts_layout(kernel: str) -> bool:
    """Whether it is one of cuDNN's or MIOpen's transposes between channels first and channels last."""
    return _LAYOUT.search(kernel) is not None


@functools.lru_cache(maxsize=4096)
def is_unaligned(kernel: str) -> bool:
    """Whether it is one of the slower matmuls that CUTLASS has for unaligned sizes."""
    return _UNALIGNED.search(kernel) is not None


def is_float32_matmul(kernel: str) -> bool:
    """Whether it multiplies, or convolves, in plain float32."""
    return _FLOAT32_MATMUL.search(kernel) is not None and not is_tf32(kernel)
