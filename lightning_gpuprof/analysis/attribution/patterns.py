"""Work that may have a faster alternative: unfused attention, layout conversions, unaligned matmuls, slow operators."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

from lightning_gpuprof.analysis.attribution.kernel_names import (
    converts_layout,
    is_float32_matmul,
    is_tf32,
    is_unaligned,
)
from lightning_gpuprof.analysis.attribution.matmuls import Matmul
from lightning_gpuprof.analysis.attribution.sweep_state import QueuedWork, StepAccumulator
from lightning_gpuprof.schema.diagnosis import Pattern, summed_patterns

_FIRST_OPERAND = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::baddbmm": 1, "aten::_addmm_activation": 1}
_BATCHED = ("aten::bmm", "aten::baddbmm")
_SOFTMAX = re.compile(r"softmax|^aten::exp_?$", re.IGNORECASE)
# torch's own attention, where it falls back on separate operators, and capped scores, which it cannot compute.
_NOT_FOR_SDPA = re.compile(r"scaled_dot_product|_safe_softmax|^aten::tanh")
_ALIGNMENT = {"float16": 8, "bfloat16": 8, "tf32": 4}  # 16 bytes, in elements
_SMALLEST_PADDED = 32  # a smaller size leaves most of a tensor core's tile empty, aligned or not
_SLOW_SHARE = 0.02  # of the passes' time: a layer that has less outside matmuls gets no operators
_OPERATORS_KEPT = 3


def patterns_of(step: StepAccumulator) -> list[Pattern]:
    """The step's patterns, summed by kind and layer. `analysis.findings` decides which are worth advice."""
    kernels = [queued for queued in step.queued if queued.activity.copy is None]
    of_kernels = [*_layout_conversions(kernels), *_unaligned(kernels), *_unfused_attention(kernels)]
    return summed_patterns([*of_kernels, *_slow_operators(step)])


def _slow_operators(step: StepAccumulator) -> Iterator[Pattern]:
    """The slowest operators of each layer that spends much time outside matmuls.

    Only a few are kept, as a table of every layer's operators would outgrow the rest of a profile.
    """
    in_passes = [(place.row, operators) for place, operators in step.work_by_place.items() if place.is_pass]
    passes_ns, other_ns = 0, dict.fromkeys((row for row, _ in in_passes), 0)
    for row, operators in in_passes:
        for work in operators.values():
            passes_ns += work.time_ns
            other_ns[row] += work.time_ns - work.counted_ns
    slow = {row: Counter[str]() for row, time_ns in other_ns.items() if time_ns >= _SLOW_SHARE * passes_ns}
    for row, operators in in_passes:
        if row in slow:
            slow[row].update({operator: work.time_ns - work.counted_ns for operator, work in operators.items()})
    for row, times in slow.items():
        for operator, time_ns in (+times).most_common(_OPERATORS_KEPT):
            yield Pattern("operator", row, time_ns, operator=operator)


def _time_ns(queued: QueuedWork) -> int:
    return queued.activity.end - queued.activity.start


def _layout_conversions(kernels: Sequence[QueuedWork]) -> Iterator[Pattern]:
    for queued in kernels:
        if converts_layout(queued.activity.name):
            call = queued.matmul.span.call if queued.matmul else None
            axes = len(call.shapes[0]) if call and call.shapes else 0
            has_one_dimension = axes == 3 or queued.operator.endswith("1d")  # torch has no channels last for it
            if not has_one_dimension:
                yield Pattern("layout", queued.place.layer, _time_ns(queued), count=1, size=axes)


def _unaligned(kernels: Sequence[QueuedWork]) -> Iterator[Pattern]:
    """The kernels of matmuls whose sizes do not suit tensor cores.

    Forward's shapes tell which sizes are the layer's own, and backward has the same ones in other positions. Batched
    matmuls are left out: their sizes are those of the data, such as a sequence's length.
    """
    sizes: dict[str | None, set[int]] = {}
    in_matmuls = [
        (queued, queued.matmul) for queued in kernels if queued.matmul and queued.matmul.span.name not in _BATCHED
    ]
    for queued, matmul in in_matmuls:
        if queued.place.phase == "forward" and (unaligned := _unaligned_sizes(matmul, queued.activity.name)):
            sizes.setdefault(queued.place.layer, set()).update(unaligned)
    counted: set[int] = set()
    for queued, matmul in in_matmuls:
        known, operands = sizes.get(queued.place.layer), _operands(matmul)
        own = known.intersection(size for shape in operands for size in shape[-2:]) if known else ()
        if own or (not operands and is_unaligned(queued.activity.name)):
            pattern = _of_kernel("unaligned", queued.place.layer, queued, counted)
            pattern.count, pattern.size = 1, max(own, default=0)
            yield pattern


def _of_kernel(kind: str, layer: str | None, queued: QueuedWork, counted: set[int]) -> Pattern:
    """The pattern of one kernel. Only a call's first kernel gets its FLOPs; `counted` has the calls seen so far."""
    pattern, matmul = Pattern(kind, layer, _time_ns(queued)), queued.matmul
    if matmul is not None and id(matmul.work) not in counted:
        counted.add(id(matmul.work))
        pattern.flops, pattern.moved_bytes = matmul.work.flops, matmul.work.moved_bytes
        pattern.dtype = _known_dtype(matmul) or _dtype_by_name(queued.activity.name)
    return pattern


def _known_dtype(matmul: Matmul) -> str | None:
    return next((dtype for dtype in matmul.work.dtype_flops if dtype != "unknown"), None)


def _dtype_by_name(kernel: str) -> str:
    if is_float32_matmul(kernel):
        return "float32"
    return "tf32" if is_tf32(kernel) and "f16" not in kernel else "float16"


def _operands(matmul: Matmul) -> tuple[tuple[int, ...], ...]:
    """The shapes of a plain matmul's two matrices; empty for any other operator, or if they are unknown."""
    call, first = matmul.span.call, _FIRST_OPERAND.get(matmul.span.name)
    operands = () if call is None or first is None else call.shapes[first : first + 2]
    return operands if len(operands) == 2 and all(len(shape) >= 2 for shape in operands) else ()


def _unaligned_sizes(matmul: Matmul, kernel: str) -> list[int]:
    """Which of the inner size and the output's width are unaligned. The rows are not contiguous, so any number does."""
    dtype = _known_dtype(matmul) or (_dtype_by_name(kernel) if is_unaligned(kernel) else "")
    if dtype not in _ALIGNMENT or not (operands := _operands(matmul)):
        return []
    return [size for size in operands[1][-2:] if size % _ALIGNMENT[dtype] and size > _SMALLEST_PADDED]


def _unfused_attention(kernels: Sequence[QueuedWork]) -> Iterator[Pattern]:
    """Find attention that is two batched matmuls with a softmax between them, in forward and in backward."""
    passes = [queued for queued in kernels if queued.place.phase in ("forward", "recompute")]
    matmuls = [(index, queued.matmul) for index, queued in enumerate(passes) if queued.matmul is not None]
    node_ranges: list[tuple[int, int, str | None]] = []
    for (first, scores), (last, weighted) in pairwise(matmuls):
        if scores.span.name not in _BATCHED or weighted.span.name not in _BATCHED or scores.work is weighted.work:
            continue
        length, between = _score_length(scores, weighted), passes[first + 1 : last]
        if length is None or not any(map(_is_softmax, between)):
            continue
        if any(_NOT_FOR_SDPA.search(queued.operator) for queued in between):
            continue
        layer, in_forward = scores.place.layer, scores.place.phase == "forward"
        yield Pattern(
            "attention",
            layer,
            time_ns=scores.work.time_ns + sum(map(_time_ns, between)) + weighted.work.time_ns,
            flops=scores.work.flops + weighted.work.flops,
            count=1 if in_forward else 0,
            size=length,
            dtype=_known_dtype(weighted) or _dtype_by_name(passes[last].activity.name),
        )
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


def _is_softmax(queued: QueuedWork) -> bool:
    return bool(_SOFTMAX.search(queued.operator) or _SOFTMAX.search(queued.activity.name))


def _attention_backward(
    kernels: Sequence[QueuedWork], node_ranges: list[tuple[int, int, str | None]]
) -> Iterator[Pattern]:
    """The backward kernels of the nodes whose sequence numbers lie in one of the (first, last, layer) ranges."""
    firsts = [first for first, _, _ in node_ranges]
    counted: set[int] = set()
    for queued in kernels:
        if queued.node is None or queued.place.phase != "backward":
            continue
        first, last, layer = node_ranges[max(0, bisect_right(firsts, queued.node) - 1)]
        if first <= queued.node <= last:
            yield _of_kernel("attention", layer, queued, counted)
