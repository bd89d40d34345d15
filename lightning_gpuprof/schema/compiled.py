"""What our marks say about the launches of a compiled graph.

A range's name is all that reaches a trace, so `capture.step.compiled_graphs` writes a `Launch` into the name, and
`analysis.attribution.compiled` reads it back.
"""

import base64
import functools
from collections.abc import Sequence
from itertools import takewhile
from urllib.parse import quote, unquote

import msgspec
from msgspec import Struct

from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.trace import Call

REPLAY = "CUDAGraph::replay"  # the operator, with no formula, that stands for the unknown work of a CUDA graph
_BETWEEN_LAYERS = " | "
_BEFORE_DETAILS = " || "


class HiddenCall(Struct, frozen=True, array_like=True):
    """An operator whose work a kernel does, although no trace shows the operator."""

    phase: str
    layer: str
    call: Call


class Launch(Struct, frozen=True, array_like=True):
    """One statement of a compiled graph that does work: a generated kernel, or a call into a library."""

    phase: str
    layers: tuple[str, ...]  # all that it serves
    hidden: tuple[HiddenCall, ...] = ()
    kernel: str = ""  # in a CUDA graph: its name, if Inductor generated it
    activities: int | None = None  # in a CUDA graph: the kernels and copies that it added, if known


def common_ancestor(layers: Sequence[str]) -> str:
    """The innermost layer that is, or holds, each of these."""
    levels = map(set, zip(*(layer.split(".") for layer in layers), strict=False))
    return ".".join(names.pop() for names in takewhile(lambda names: len(names) == 1, levels))


def join_layers(layers: Sequence[str]) -> str:
    """One name for several layers, which `split_layers` takes apart again."""
    return _BETWEEN_LAYERS.join(quote(layer, safe=" ()") for layer in layers)


def split_layers(text: str) -> tuple[str, ...]:
    return tuple(map(unquote, text.split(_BETWEEN_LAYERS)))


def launch_name(launch: Launch, *, details: bool) -> str:
    """The name of a launch's range, such as ``forward for a.norm | a.act``. `details` adds its hidden calls."""
    name = f"{launch.phase} for {join_layers(launch.layers)}"
    return name + _BEFORE_DETAILS + replay_name([launch]) if details and launch.hidden else name


@functools.lru_cache(maxsize=16384)
def read_launch(name: str) -> Launch | None:
    """The launch that `launch_name` wrote; None for any other name."""
    plain, _, details = name.partition(_BEFORE_DETAILS)
    if details:
        return next(iter(read_replay(details)), None)
    phase, _, layers = plain.partition(" for ")
    return Launch(phase, split_layers(layers)) if phase in PASSES else None


def replay_name(launches: Sequence[Launch]) -> str:
    """The name of a CUDA graph's range, with all its launches. It is in base64, as old Kineto does not escape JSON."""
    return base64.b64encode(msgspec.msgpack.encode(launches)).decode()


@functools.lru_cache(maxsize=256)
def read_replay(name: str) -> tuple[Launch, ...]:
    """The launches that `replay_name` wrote; none for any other name."""
    try:
        return msgspec.msgpack.decode(base64.b64decode(name), type=tuple[Launch, ...])
    except ValueError:
        return ()
