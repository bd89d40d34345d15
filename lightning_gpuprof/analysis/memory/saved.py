"""Saved bytes by the lifetimes of blocks, for a step whose autograd graph could not be read."""

from collections import Counter

from lightning_gpuprof.analysis.attribution.places import OUTSIDE
from lightning_gpuprof.analysis.memory.compiled import CompiledLayers
from lightning_gpuprof.analysis.memory.lifetimes import AllocationHistory, LiveBytes


def saved_by_lifetime(history: AllocationHistory, layers: CompiledLayers) -> dict[str, int] | None:
    """What forward's operators allocate and backward frees, when it is most, by the layer that allocated it.

    FSDP's gathered weights can live as long, but no operator allocates them. None if there is no such block, as the
    graph may still hold older ones.
    """
    saved = [
        (LiveBytes(block.born, block.died, block.size), block.origin)
        for block in history.blocks
        if block.origin is not None and block.origin.operator is not None
        if block.is_from("forward") and history.dies_in(block, "backward", "recompute")
    ]
    totals = history.summed(stretch for stretch, _ in saved)
    fullest = totals.index(max(totals))
    sizes: Counter[str] = Counter()
    for stretch, origin in saved:
        if stretch.start <= fullest < stretch.end:
            layer = layers.of(origin)
            sizes[OUTSIDE if layer is None else layer] += stretch.size
    return dict(sizes) or None
