"""Building the ncu command: what to select, and how to replay it."""

import re
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats.nvtx_names import DOMAIN, ROOT
from lightning_gpuprof.nsight.ncu.metrics import metrics_argument

PHASES = ("data", "transfer", "forward", "backward", "clip", "optimizer", "zero_grad")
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


def _is_within(layer: str, ancestor: str) -> bool:
    return ancestor in ("", ROOT) or f"{layer}.".startswith(f"{ancestor}.")


def filters(request: NcuRequest) -> list[str]:
    """NVTX expressions, any of which lets a kernel through. A closing slash means a push/pop range."""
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
    """Hex escapes pass both ncu's own syntax and its regular expressions unharmed."""
    return re.sub(r"[^\w \x80-\U0010ffff]", lambda match: f"\\x{ord(match[0]):02x}", name)


def build(ncu: Path, help_text: str, request: NcuRequest, report: Path, program: Sequence[str]) -> list[str]:
    """An unknown flag is fatal to ncu, so the newer ones are looked up in its help."""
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
