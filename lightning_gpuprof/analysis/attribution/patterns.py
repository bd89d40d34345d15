"""Work that has a faster alternative: attention made of separate operators, layout conversions, unaligned matmuls."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise

from lightning_gpuprof.analysis.attribution.kernel_names import converts_layout, is_unaligned
from lightning_gpuprof.analysis.attribution.matmuls import Matmul
from lightning_gpuprof.analysis.attribution.tally import Queued, StepTally
from lightning_gpuprof.schema.diagnosis import Pattern, summed_patterns

_FIRST_OPERAND = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::baddbmm": 1, "aten::_addmm_activation": 1}
_BATCHED = ("aten::bmm", "aten::baddbmm")
_SOFTMAX = re.compile(r"softmax|^aten::exp_?$", re.IGNORECASE)
_ALIGNMENT = {"float16": 8, "bfloat16": 8, "tf32": 4}  # 16 bytes, in elements
_SMALLEST_PADDED = 32  # a smaller size leaves most of a tensor core's tile empty, aligned or not


def patterns_of(step: StepTally) -> list[Pattern]:
    kernels = [queued for queued in step.queued if queued.activity.copy is None]
    return summed_patterns([*_layout_conversions(kernels), *_unaligned(kernels), *_unfused_attention(kernels)])


def _time_ns(queued: Queued) -> int:
    return queued.activity.end - queued.activity.start


def _layout_conversions(kernels: Sequence[Queued]) -> Iterator[Pattern]:
    for queued in kernels:
        if converts_layout(queued.activity.name):
            yield Pattern("layout", queued.place.layer, _time_ns(queued), count=1)


def _unaligned(kernels: Sequence[Queued]) -> Iterator[Pattern]:
    """Forward's shapes tell which sizes are the layer's own. Backward has the same ones, in other positions."""
    sizes: dict[str | None, set[int]] = {}
    in_matmuls = [(queued, queued.matmul) for queued in kernels if queued.matmul is not None]
    for queued, matmul in in_matmuls:
        if queued.place.phase == "forward" and (unaligned := _unaligned_sizes(matmul)):
            sizes.setdefault(queued.place.layer, set()).update(unaligned)
    counted: set[int] = set()
    for queued, matmul in in_matmuls:
        known = sizes.get(queued.place.layer)
        own = known.intersection(size for shape in _operands(matmul) for size in shape[-2:]) if known else ()
        if own or is_unaligned(queued.activity.name):
            flops = _flops_once(matmul, counted)
            yield Pattern("unaligned", queued.place.layer, _time_ns(queued), flops, count=1, size=max(own, default=0))


def _flops_once(matmul: Matmul | None, counted: set[int]) -> int:
    """A call may launch several kernels."""
    if matmul is None or id(matmul.work) in counted:
        return 0
    counted.add(id(matmul.work))
    return matmul.work.flops


def _operands(matmul: Matmul) -> tuple[tuple[int, ...], ...]:
    """The shapes of a plain matmul's two matrices; empty for any other operator, or if they are unknown."""
    call, first = matmul.span.call, _FIRST_OPERAND.get(matmul.span.name)
    operands = () if call is None or first is None else call.shapes[first : first + 2]
    return operands if len(operands) == 2 and all(len(shape) >= 2 for shape in operands) else ()


def _unaligned_sizes(matmul: Matmul) -> list[int]:
    """Of the inner size and the output's width. The number of rows is no contiguous axis, so it may be any."""
    alignment = _ALIGNMENT.get(next(iter(matmul.work.dtype_flops), ""))
    if alignment is None or not (operands := _operands(matmul)):
        return []
    return [size for size in operands[1][-2:] if size % alignment and size > _SMALLEST_PADDED]


def _unfused_attention(kernels: Sequence[Queued]) -> Iterator[Pattern]:
    """Two batched matmuls with a softmax between them, and the autograd nodes that those operators created."""
    passes = [queued for queued in kernels if queued.place.phase in ("forward", "recompute")]
    matmuls = [(index, queued.matmul) for index, queued in enumerate(passes) if queued.matmul is not None]
    node_ranges: list[tuple[int, int, str | None]] = []
    for (first, scores), (last, weighted) in pairwise(matmuls):
        if scores.span.name not in _BATCHED or weighted.span.name not in _BATCHED or scores.work is weighted.work:
            continue
        length = _score_length(scores, weighted)
        if length is None or not any(map(_is_softmax, passes[first + 1 : last])):
            continue
        layer, in_forward = scores.place.layer, scores.place.phase == "forward"
        time_ns = scores.work.time_ns + sum(map(_time_ns, passes[first + 1 : last])) + weighted.work.time_ns
        flops = scores.work.flops + weighted.work.flops
        yield Pattern("attention", layer, time_ns, flops, count=1 if in_forward else 0, size=length)
        if in_forward and 0 <= scores.span.number <= weighted.span.number:
            node_ranges.append((scores.span.number, weighted.span.number, layer))
    if node_ranges:
        yield from _attention_backward(kernels, sorted(node_ranges, key=lambda numbers: numbers[0]))


def _score_length(scores: Matmul, weighted: Matmul) -> int | None:
    """The shorter side of the matrix that one makes and the other takes. 0 without shapes; None if there is none."""
    made, taken = _operands(scores), _operands(weighted)
    if not made or not taken:
        return 0
    sides = sorted((made[0][-2], made[1][-1]))
    return sides[0] if any(sorted(shape[-2:]) == sides for shape in taken) else None


def _is_softmax(queued: Queued) -> bool:
    return bool(_SOFTMAX.search(queued.operator) or _SOFTMAX.search(queued.activity.name))


def _attention_backward(kernels: Sequence[Queued], node_ranges: list[tuple[int, int, str | None]]) -> Iterator[Pattern]:
    firsts = [first for first, _, _ in node_ranges]
    counted: set[int] = set()
    for queued in kernels:
        if queued.node is None or queued.place.phase != "backward":
            continue
        first, last, layer = node_ranges[max(0, bisect_right(firsts, queued.node) - 1)]
        if first <= queued.node <= last:
            yield Pattern("attention", layer, _time_ns(queued), _flops_once(queued.matmul, counted))
