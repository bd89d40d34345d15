"""What our marks say about the launches of a compiled graph, and how they write it into a range's name."""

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
    return _BETWEEN_LAYERS.join(quote(layer, safe=" ()") for layer in layers)


def split_layers(text: str) -> tuple[str, ...]:
    return tuple(map(unquote, text.split(_BETWEEN_LAYERS)))


def launch_name(launch: Launch, *, details: bool) -> str:
    """Such as ``forward for blocks.0.norm | blocks.0.act``. The details are the hidden calls."""
    name = f"{launch.phase} for {join_layers(launch.layers)}"
    return name + _BEFORE_DETAILS + replay_name([launch]) if details and launch.hidden else name


@functools.lru_cache(maxsize=16384)
def read_launch(name: str) -> Launch | None:
    """None for a name that `launch_name` did not write."""
    plain, _, details = name.partition(_BEFORE_DETAILS)
    if details:
        return next(iter(read_replay(details)), None)
    phase, _, layers = plain.partition(" for ")
    return Launch(phase, split_layers(layers)) if phase in PASSES else None


def replay_name(launches: Sequence[Launch]) -> str:
    """A CUDA graph's launches. Older releases of Kineto write names into JSON without escaping them."""
    return base64.b64encode(msgspec.msgpack.encode(launches)).decode()


@functools.lru_cache(maxsize=256)
def read_replay(name: str) -> tuple[Launch, ...]:
    try:
        return msgspec.msgpack.decode(base64.b64decode(name), type=tuple[Launch, ...])
    except ValueError:
        return ()
