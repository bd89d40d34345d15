"""What a change would do to the peak: the step's memory is replayed without the bytes that the change removes.

The changes are a fused optimizer, a loss in chunks, activation checkpointing and an 8-bit optimizer.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from operator import add, attrgetter, sub

from lightning_gpuprof.analysis.attribution.places import Place
from lightning_gpuprof.analysis.memory.lifetimes import AllocationHistory, BlockKinds, BlockLifetime, LiveBytes
from lightning_gpuprof.schema.memory import LOSS_CHUNKS, Saving

_NUMBER = re.compile(r"\d+(?=\.|$)")  # at the end of a part of a name, as in "layers.3.mlp" and "layer2.0"
_DEPTHS = range(3)
_STATISTICS_SHARE = 1 / 256  # of a call's largest tensor: one with less is not its output
_NOTABLE_SHARE = 0.02  # of what all blocks free: a family of blocks with less is left alone
_WORTHWHILE_SHARE = 0.02  # of the peak: what each of several changes must add
_LOG_SOFTMAX = frozenset({"aten::cross_entropy_loss", "aten::log_softmax", "aten::_log_softmax"})
_LOGITS_SHARE = 0.45  # of the log-probabilities' bytes: logits may have half their precision
_QUANTIZED_ITEM_BYTES = 1 + 4 / 256  # with a float32 scale for each block
_FEWEST_QUANTIZED = 4096  # elements: 8-bit optimizers leave smaller tensors as they are


def savings(history: AllocationHistory, kinds: BlockKinds) -> list[Saving]:
    """Each way to lower the peak, and each combination that frees more than its parts, the cheapest first."""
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
    for way, freed_bytes in ways.items():
        if freed_bytes:
            cut = history.summed(freed_bytes)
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
    """The buffers that a foreach optimizer needs for each term of its formula, and a fused one does not."""
    for block in history.blocks:
        origin = block.origin
        is_foreach = origin is not None and (origin.operator or "").startswith("aten::_foreach_")
        if is_foreach and block.is_from("optimizer") and block.died < history.never and block not in kinds.claims:
            yield LiveBytes(block.born, block.died, block.size)


def _unquantized_state(kinds: BlockKinds) -> Iterator[LiveBytes]:
    """The bytes by which an 8-bit optimizer would shrink each tensor of its state."""
    for block, (live, tensor) in kinds.claims.items():
        if block.kind == "optimizer" and tensor is not None and tensor.item_bytes > 1:
            elements = live.size // tensor.item_bytes
            if elements >= _FEWEST_QUANTIZED:
                yield live._replace(size=live.size - round(elements * _QUANTIZED_ITEM_BYTES))


def _logits(history: AllocationHistory) -> Iterator[LiveBytes]:
    """The bytes that a loss in chunks would free.

    Each tensor as large as the logits, from the head's matmul to that matmul's backward, shrinks to one chunk.
    """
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
    """The plan with the lowest peak in the passes. The update's peak is left out, as it may hide what a plan gains."""
    moments = [moment for moment, event in enumerate(history.events[:1] + history.events) if event.place.is_pass]

    def highest(plan: tuple[list[str], list[LiveBytes]]) -> int:
        levels: list[int] = list(map(sub, history.levels, history.summed(plan[1])))
        return max(map(levels.__getitem__, moments))

    return min(_checkpoint_plans(history, kinds), key=highest, default=([], []))


@dataclass
class _ModuleCall:
    """The moments that one of the model's numbered blocks, such as ``layers.3``, spends in one pass."""

    block: str | None
    forward: bool
    start: int
    end: int
    made: list[BlockLifetime] = field(default_factory=list)

    def output(self) -> BlockLifetime | None:
        """Its output, taken to be the youngest tensor that outlives it, other than a normalisation's statistics."""
        survivors = [tensor for tensor in self.made if tensor.died > self.end]
        least = _STATISTICS_SHARE * max((tensor.size for tensor in survivors), default=0)
        return next((tensor for tensor in reversed(survivors) if tensor.size >= least), None)


def _checkpoint_plans(history: AllocationHistory, kinds: BlockKinds) -> Iterator[tuple[list[str], list[LiveBytes]]]:
    """For each depth of numbered blocks, the patterns of their names and the bytes that checkpointing would free.

    A checkpointed block keeps its input and its output. All else that it saves is absent from the end of its forward
    until its backward begins.
    """
    runs = [(place, len(list(events))) for place, events in groupby(map(attrgetter("place"), history.events))]
    made_in_forward = [tensor for tensor in history.blocks if tensor.is_from("forward")]
    casts = _weight_casts(kinds)
    for depth in _DEPTHS:
        calls = _calls(runs, made_in_forward, depth)
        if not any(call.block for call in calls):
            return
        by_family: dict[str, list[LiveBytes]] = {}
        members: dict[str, set[str]] = {}
        for block, freed_bytes in _freed_by_calls(calls, kinds, casts):
            family = _NUMBER.sub("*", block)
            by_family.setdefault(family, []).extend(freed_bytes)
            members.setdefault(family, set()).add(block)
        sizes = Counter({family: sum(part.size for part in parts) for family, parts in by_family.items()})
        least = max(1, _NOTABLE_SHARE * sizes.total())
        if chosen := [family for family, size in sizes.items() if size >= least and len(members[family]) > 1]:
            yield chosen, [live for family in chosen for live in by_family[family]]


@lru_cache(maxsize=4096)
def _blocks_around(layer: str) -> list[str]:
    """The numbered blocks that a layer is in, the outermost first."""
    return [layer[: number.end()] for number in _NUMBER.finditer(layer)]


def _calls(runs: list[tuple[Place, int]], made_in_forward: list[BlockLifetime], depth: int) -> list[_ModuleCall]:
    """Split the step into calls of the blocks at this depth.

    `runs` are the places of the step's events, each with how many events it has in a row. Work between two blocks is a
    call of no block in forward. In backward it goes with the block before.
    """
    calls = [_ModuleCall(None, forward=False, start=0, end=0)]
    for place, events in runs:
        call, forward = calls[-1], place.phase == "forward"
        blocks = _blocks_around(place.layer or "")
        block = blocks[depth] if depth < len(blocks) else None
        if forward != call.forward or (block != call.block and (forward or block is not None)):
            call = _ModuleCall(block, forward, start=call.end + 1, end=call.end)
            calls.append(call)
        call.end += events
    starts = [call.start for call in calls]
    for tensor in made_in_forward:
        calls[bisect_right(starts, tensor.born) - 1].made.append(tensor)
    return calls


def _freed_by_calls(
    calls: list[_ModuleCall], kinds: BlockKinds, casts: set[BlockLifetime]
) -> Iterator[tuple[str, list[LiveBytes]]]:
    """For each forward call of a block, the bytes that checkpointing frees, less those of the input that it keeps."""
    starts = [call.start for call in calls]
    forward_ends = [call.start for call in calls if not call.forward]
    given: BlockLifetime | None = None  # the latest output, which is the next block's input
    for call in calls:
        if not call.forward:
            continue
        output = call.output()
        freed, last_use = [], 0
        for tensor in call.made if call.block else ():
            user = calls[bisect_right(starts, tensor.died) - 1]
            is_its_own = user.block == call.block and not user.forward and tensor.died <= user.end
            if tensor.kind == "saved" and tensor is not output and is_its_own:
                start = forward_ends[bisect_right(forward_ends, call.end)] if tensor in casts else call.end + 1
                freed.append(LiveBytes(start, user.start, kinds.claims[tensor].live.size))
                last_use = max(last_use, user.end)
        if call.block and freed:
            kept = [LiveBytes(given.died, last_use, -given.size)] if given and given.died < last_use else []
            yield call.block, freed + kept
        given = output or given


def _weight_casts(kinds: BlockKinds) -> set[BlockLifetime]:
    """Autocast's copies of trained weights, which it keeps until forward ends. Each has half its gradient's bytes."""
    gradients = {
        (claim.tensor.layer, claim.tensor.bytes)
        for block, claim in kinds.claims.items()
        if block.kind == "gradients" and claim.tensor is not None
    }
    return {
        block
        for block, claim in kinds.claims.items()
        if block.origin is not None and (block.origin.place.layer, 2 * claim.live.size) in gradients
    }
