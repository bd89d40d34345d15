"""The names and categories of our NVTX ranges."""

from lightning_gpuprof.events import Kind

DOMAIN = "lightning_gpuprof"
WORKER_DOMAIN = "lightning_gpuprof.workers"
WINDOW = "window"  # a start/end range around each run of selected steps
ROOT = "(root)"
# A layer or a user's range may be called "forward" too, so the category says what a range is.
CATEGORIES = {Kind.STEP: 1, Kind.PHASE: 2, Kind.LAYER: 3, Kind.LAYER_BACKWARD: 4, Kind.RANGE: 5, Kind.OVERHEAD: 6}
PREFIXES = {Kind.LAYER: "fwd ", Kind.LAYER_BACKWARD: "bwd "}


def range_name(kind: Kind, name: str) -> str:
    """A step's number goes in the payload: the nvtx package keeps every distinct name for ever."""
    if kind is Kind.STEP:
        return "step"
    return PREFIXES[kind] + (name or ROOT) if kind in PREFIXES else name
