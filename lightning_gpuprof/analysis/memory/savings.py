"""What a change would do to the peak: the step's memory again, without the blocks that the change does away with."""

from collections.abc import Iterator
from operator import add, sub

from lightning_gpuprof.analysis.memory.checkpointing import checkpoint_plans
from lightning_gpuprof.analysis.memory.lifetimes import AllocationHistory, BlockKinds, LiveBytes
from lightning_gpuprof.schema.memory import LOSS_CHUNKS, Saving

_WORTHWHILE_SHARE = 0.02  # of the peak: what each of several changes must add
_LOG_SOFTMAX = frozenset({"aten::cross_entropy_loss", "aten::log_softmax", "aten::_log_softmax"})
_LOGITS_SHARE = 0.45  # of the log-probabilities' bytes: logits may have half their precision
_QUANTIZED_ITEM_BYTES = 1 + 4 / 256  # with a float32 scale for each block
_FEWEST_QUANTIZED = 4096  # elements: 8-bit optimizers leave smaller tensors as they are


def savings(history: AllocationHistory, kinds: BlockKinds) -> list[Saving]:
    """Each way down and each combination that frees more than its parts, the cheapest first."""
    levels, peak = history.levels, max(history.levels)
    temporaries = list(_foreach_temporaries(history, kinds))
    state = list(_unquantized_state(kinds))
    blocks, checkpointed = _best_checkpointing(history, kinds)
    ways = {  # in order of what they cost
        "fused-optimizer": temporaries,
        "chunked-loss": list(_logits(history)),
        "checkpointing": checkpointed,
        "8-bit-optimizer": state and state + temporaries,
    }
    cuts: dict[tuple[str, ...], list[int]] = {(): [0] * len(levels)}
    for way, stretches in ways.items():
        if stretches:
            cut = history.summed(stretches)
            others = [chosen for chosen in cuts if way != "8-bit-optimizer" or "fused-optimizer" not in chosen]
            cuts |= {(*chosen, way): list(map(add, cuts[chosen], cut)) for chosen in others}
    freed = {chosen: peak - max(map(sub, levels, cut)) for chosen, cut in cuts.items()}
    found = []
    for chosen, size in freed.items():
        fewer = [freed[tuple(way for way in chosen if way != left_out)] for left_out in chosen]
        if chosen and size - max(fewer) >= _WORTHWHILE_SHARE * peak:
            found.append(Saving(list(chosen), size, blocks if "checkpointing" in chosen else []))
    return found


def _foreach_temporaries(history: AllocationHistory, kinds: BlockKinds) -> Iterator[LiveBytes]:
    """A foreach optimizer takes each step of its formula for all parameters at once. A fused one needs no buffers."""
    for block in history.blocks:
        origin = block.origin
        is_foreach = origin is not None and (origin.operator or "").startswith("aten::_foreach_")
        if is_foreach and block.is_from("optimizer") and block.died < history.never and block not in kinds.claims:
            yield LiveBytes(block.born, block.died, block.size)


def _unquantized_state(kinds: BlockKinds) -> Iterator[LiveBytes]:
    for block, (stretch, held) in kinds.claims.items():
        if block.kind == "optimizer" and held is not None and held.item_bytes > 1:
            elements = stretch.size // held.item_bytes
            if elements >= _FEWEST_QUANTIZED:
                yield stretch._replace(size=stretch.size - round(elements * _QUANTIZED_ITEM_BYTES))


def _logits(history: AllocationHistory) -> Iterator[LiveBytes]:
    """The tensors as large as the logits, from the head's matmul to that of its backward. Each shrinks to a chunk."""
    made = [(block, block.origin) for block in history.blocks if block.origin is not None]
    losses = [block for block, origin in made if origin.operator in _LOG_SOFTMAX and block.is_from("forward")]
    least = _LOGITS_SHARE * max((block.size for block in losses), default=0)
    large_losses = {block for block in losses if block.size >= least}
    pending: list[LiveBytes] = []
    has_loss = False
    for block, origin in made if losses else ():
        is_large = block.size >= least
        if origin.in_matmul and has_loss and block.is_from("backward"):
            yield from pending
            pending, has_loss = [], False
            continue
        if origin.in_matmul and is_large and not has_loss:
            pending = []
        if is_large and (pending or (origin.in_matmul and block.is_from("forward"))):
            pending.append(LiveBytes(block.born, block.died, block.size - block.size // LOSS_CHUNKS))
            has_loss = has_loss or block in large_losses


def _best_checkpointing(history: AllocationHistory, kinds: BlockKinds) -> tuple[list[str], list[LiveBytes]]:
    """Judged by the highest memory during the passes, as the update's may hide what a plan gains."""
    moments = [moment for moment, event in enumerate(history.events[:1] + history.events) if event.place.is_pass]

    def highest(plan: tuple[list[str], list[LiveBytes]]) -> int:
        levels: list[int] = list(map(sub, history.levels, history.summed(plan[1])))
        return max(map(levels.__getitem__, moments))

    return min(checkpoint_plans(history, kinds), key=highest, default=([], []))
