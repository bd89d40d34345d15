"""What we ask of ncu: which kernels, which hardware counters, and the FLOPs and bytes that those stand for."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats.nvtx_names import DOMAIN, ROOT

PHASES = ("data", "transfer", "forward", "backward", "clip", "optimizer", "zero_grad")

_TENSOR = "sm__ops_path_tensor_src_{}.sum"
_SCALAR = "sm__sass_thread_inst_executed_op_{}_pred_on.sum"
_DRAM = "dram__bytes.sum"
# Each chip has some of these. Their sparsity, realtime and per-instruction variants count the same work again.
_TENSOR_KINDS = (  # noqa: SIM905
    "fp64 tf32_dst_fp32 bf16_dst_fp32 fp16 fp16_dst_fp16 fp16_dst_fp32 fp16_bf16_tf32_dst_fp32 fp8 fp8_dst_fp16 "
    "fp8_dst_fp32 fp4_dst_fp32 fp4_fp6_dst_fp16 fp4_fp6_dst_fp32 fp4_fp6_fp8_dst_fp16 fp4_fp6_fp8_dst_fp32 int8 int4"
).split()
_TOTALS = {  # should a release list a total beside its parts
    "fp16": ("fp16_dst_fp16", "fp16_dst_fp32"),
    "fp8": ("fp8_dst_fp16", "fp8_dst_fp32"),
    "fp16_bf16_tf32_dst_fp32": ("fp16_dst_fp32", "bf16_dst_fp32", "tf32_dst_fp32"),
}
# FLOPs per instruction. Half-precision instructions, and those ending in 2, work on pairs.
_EVERYWHERE = {"fadd": 1, "fmul": 1, "ffma": 2, "dadd": 1, "dmul": 1, "dfma": 2, "hadd": 2, "hmul": 2, "hfma": 4}
_INSTRUCTIONS = _EVERYWHERE | {"fadd2": 2, "fmul2": 2, "ffma2": 4}
# A kernel that waits for another process never ends when it is replayed alone.
_NO_COLLECTIVES = r"regex:(?i)^(?!.*(nccl|msccl|nvshmem|(multimem|one_shot|two_shot)_all_|barrier_kernel))"
_NARROWING = re.compile(r"-[cks]|--(launch-|kernel-(id|name)(=|$)|nvtx-..clude|range-filter|(native|python)-..clude)")


class NcuRequest(Struct, frozen=True):
    """What was asked of ncu. It is saved beside the report, which cannot be set against our count without it."""

    phases: tuple[str, ...] = ()
    layers: tuple[str, ...] = ()
    ranges: tuple[str, ...] = ()
    replay_mode: str = "kernel"
    clock_control: str = "none"
    extra: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.ranges and (self.phases or self.layers):
            raise InputError("--range does not combine with --phase or --layer. Give one kind, or run twice.")
        if self.layers and not {"forward", "backward"}.issuperset(self.phases):
            raise InputError("layers run only in forward and backward: with --layer, give one of those as --phase.")
        if "" in self.ranges:
            raise InputError("--range needs the name of a range.")

    @property
    def narrowed(self) -> bool:
        """Whether the user's own flags leave out kernels that our count includes."""
        return any(map(_NARROWING.match, self.extra))

    def selects(self, mark: str, layer: str | None) -> bool:
        """Whether the filters let through all of a layer's work in a phase. They may let more through."""
        phase = "backward" if mark == "recompute" else mark
        if self.phases and phase not in self.phases:
            return False
        if not self.layers:
            return True
        return layer is not None and any(_is_within(layer, selected) for selected in self.layers)


def build(ncu: Path, help_text: str, request: NcuRequest, report: Path, program: Sequence[str]) -> list[str]:
    """Build the ncu command. An unknown flag is fatal to ncu, so the newer ones are looked up in its help."""
    flags = {
        "--export": str(report).replace("%", "%%"),
        "--target-processes": "all",
        "--profile-from-start": "off",
        "--replay-mode": request.replay_mode,
        "--clock-control": request.clock_control,
        "--kernel-name": _NO_COLLECTIVES,
        "--metrics": metrics_argument(),
    }
    newer = {"--config-file": "off"}
    if request.clock_control == "none":
        newer["--pipeline-boost-state"] = "dynamic"  # the default pins the tensor cores' boost
    if request.ranges:  # a range of the user's around backward is not pushed on autograd's thread
        newer["--nvtx-push-pop-scope"] = "process"
    flags |= {flag: value for flag, value in newer.items() if f"{flag} " in help_text}
    for word in request.extra:
        flag = {"-o": "--export", "-k": "--kernel-name"}.get(word[:2], word.partition("=")[0])
        if flag in flags:
            raise InputError(f"--ncu-args: we set {flag} ourselves. To change it, edit the command from --dry-run.")
    pairs = [*flags.items(), *(("--nvtx-include", expression) for expression in filters(request))]
    return [str(ncu), *request.extra, "--nvtx", *(word for pair in pairs for word in pair), *program]


def filters(request: NcuRequest) -> list[str]:
    """The NVTX expressions, any of which lets a kernel through. A closing slash means a push/pop range."""
    if request.ranges:  # in any domain, and of either kind
        return [f"regex:.*@^{_literal(name)}${end}" for name in request.ranges for end in ("/", "")]
    if not request.layers:  # autograd's thread has a backward range, but no step
        return [f"{DOMAIN}@{phase}/" for phase in request.phases or ("step", "backward")]
    # A layer's backward range is not nested in its parent's, so children are matched by name.
    trees = "|".join(".*" if name in ("", ROOT) else rf"{_literal(name)}(\x2e.*)?" for name in request.layers)
    # ncu ignores whatever follows a regular expression over several ranges, so there is at most one, and it is last.
    by_phases: dict[tuple[str, ...], list[str]] = {
        ("forward",): ["^forward$/*/^fwd ({})$"],
        ("backward",): ["^bwd ({})$/", "^backward$/*/^fwd ({})$"],
    }
    stacks = by_phases.get(request.phases, ["^(fwd|bwd) ({})$/"])
    return [f"regex:{DOMAIN}@{stack.format(trees)}" for stack in stacks]


def _literal(name: str) -> str:
    """Escape a name. Hex escapes pass both ncu's own syntax and its regular expressions unharmed."""
    return re.sub(r"[^\w \x80-\U0010ffff]", lambda match: f"\\x{ord(match[0]):02x}", name)


def _is_within(layer: str, ancestor: str) -> bool:
    return ancestor in ("", ROOT) or f"{layer}.".startswith(f"{ancestor}.")


def metrics_argument() -> str:
    """The counters as one expression, which ncu expands itself, as naming one that the chip lacks is an error."""
    tensor, scalar = (f"({'|'.join(names)})" for names in (_TENSOR_KINDS, _INSTRUCTIONS))
    names = "|".join(name.removesuffix(".sum") for name in (_DRAM, _TENSOR.format(tensor), _SCALAR.format(scalar)))
    return rf"regex:^({names})\.sum$"


def tensor_flops(counters: Mapping[str, float]) -> int | None:
    """The FLOPs on tensor cores; None if the kernel has no such counter."""
    present = [kind for kind in _TENSOR_KINDS if _TENSOR.format(kind) in counters]
    parts = {part for kind in present for part in _TOTALS.get(kind, ())}
    return round(sum(counters[_TENSOR.format(kind)] for kind in present if kind not in parts)) if present else None


def scalar_flops(counters: Mapping[str, float]) -> int | None:
    """The FLOPs of ordinary floating-point instructions; None if any of their counters is missing."""
    if any(_SCALAR.format(name) not in counters for name in _EVERYWHERE):
        return None
    return round(sum(flops * counters.get(_SCALAR.format(name), 0) for name, flops in _INSTRUCTIONS.items()))


def dram_bytes(counters: Mapping[str, float]) -> int | None:
    """The bytes read from and written to the GPU's memory; None if they were not counted."""
    for names in ((_DRAM,), ("dram__bytes_read.sum", "dram__bytes_write.sum")):  # ncu's own sections have the latter
        if all(name in counters for name in names):
            return round(sum(counters[name] for name in names))
    return None
