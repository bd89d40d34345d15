"""The names and categories of our NVTX ranges, which `capture` writes and the readers of nsys and ncu read back."""

import re
from pathlib import Path

from lightning_gpuprof.schema.trace import Kind

DOMAIN = "lightning_gpuprof"
WORKER_DOMAIN = "lightning_gpuprof.workers"
WINDOW = "window"  # a start/end range around each run of selected steps
ROOT = "(root)"
# A layer or a user's range may be called "forward" too, so the category says what a range is.
CATEGORIES = {Kind.STEP: 1, Kind.PHASE: 2, Kind.LAYER: 3, Kind.LAYER_BACKWARD: 4, Kind.RANGE: 5, Kind.OVERHEAD: 6}
CATEGORIES |= {Kind.GRAPH: 9, Kind.GRAPH_LAUNCH: 10, Kind.SOURCE: 11}
PROFILE = 7  # a mark before each step, which names the saved profile
BACKWARD_RANGE = 8  # a user's range, around the backward of what ran in it
PREFIXES = {Kind.LAYER: "fwd ", Kind.LAYER_BACKWARD: "bwd "}
OPERATORS_VARIABLE = "LIGHTNING_GPUPROF_OPERATOR_RANGES"  # set to 1, it asks for a range around each operator
AWAITS_REPORT = "awaits-nsight"  # the id of a note that holds until the kernels are joined

_KINDS = {category: kind for kind, category in CATEGORIES.items()} | {BACKWARD_RANGE: Kind.RANGE}


def range_name(kind: Kind, name: str) -> str:
    """The name of one of our ranges. It leaves a step's number to the payload, as nvtx keeps every name for ever."""
    if kind is Kind.STEP:
        return "step"
    return PREFIXES[kind] + (name or ROOT) if kind in PREFIXES else name


def read_range(category: int | None, text: str) -> tuple[Kind, str] | None:
    """The kind and the name of a range in our domain; None if it says nothing about the work."""
    kind = _KINDS.get(category or 0)
    if kind is None:
        return None
    name = text.removeprefix(PREFIXES.get(kind, ""))
    return kind, "" if kind in PREFIXES and name == ROOT else name


def profile_mark(folder: Path, rank: int) -> str:
    """The text of the mark that ties a report's steps to the profile that has their FLOPs."""
    return f"rank {rank} saves in {folder}".encode(errors="replace").decode()


def read_profile_mark(text: str) -> tuple[Path, int] | None:
    """The folder and the rank that `profile_mark` wrote; None for any other text."""
    match = re.fullmatch(r"rank (\d{1,9}) saves in ([^\0]+)", text)
    return (Path(match[2]), int(match[1])) if match else None
