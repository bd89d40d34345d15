"""One call of an operator that has a FLOP formula, and what the operators inside it say about its real work.

A call's shapes are not always its work. Autocast, tensor subclasses and transforms hand the work on to other calls,
and a call on meta tensors, or one that checkpointing cuts short, does none.
"""

from typing import NamedTuple

from lightning_gpuprof.analysis.attribution.places import Place
from lightning_gpuprof.analysis.flops import registry
from lightning_gpuprof.analysis.flops.formulas import Count
from lightning_gpuprof.schema.records import Work
from lightning_gpuprof.schema.trace import Call, Span

STAND_IN = "stand-in"  # a range in which an estimate runs matmuls on meta tensors, in place of real ones

_MODE, _SUBCLASS = "PythonDispatchMode", "PythonSubclass"
_SAVING = frozenset({"aten::detach", "detach"})
_SAVING_UNDER_A_MODE = ("detach", "aten::detach", "aten::detach")  # older releases have no event for the mode itself
_CACHED_FAKE_RESULT = ["aten::empty_strided", "aten::detach"]  # all that those releases show of a repeated fake call
_META_RESULT = "aten::new_empty"  # meta kernels make their result so; real ones never do
_META_ARITHMETIC = "prims::"  # or they run a reference in Python
_NO_ARITHMETIC = frozenset(
    {*_SAVING, _MODE, _META_RESULT, "prim::device", "prim::layout"}
    | {f"aten::{name}" for name in ("empty", "empty_like", "empty_strided", "as_strided", "expand", "to", "transpose")}
)
_SPARSE = frozenset(
    f"aten::{name}"
    for name in (
        *("_nnz", "_indices", "_values", "crow_indices", "ccol_indices"),
        *("_cslt_sparse_mm", "_sparse_semi_structured_mm", "_sparse_semi_structured_addmm"),
    )
)


class _ExecutedCall(NamedTuple):
    """A call that did the work that its shapes show."""

    call: Call
    counted: Count

    @property
    def dtype(self) -> str:
        return registry.dtype_of(self.call, self.counted)


class _UncountedError(Exception):
    """The call's inputs do not reveal its work."""


class Matmul:
    """One call of a matmul, a convolution or another operator with a formula, with all that ran inside it.

    Attributes:
        work: Its time and FLOPs. The calls inside it share this object.
        launched: Whether it queued work on the device.
        tf32: Whether the name of one of its kernels shows TF32.
        cut_short: Whether checkpointing may have stopped in it, while it saved its inputs.
        gradients: As in `Trace.weight_gradients`, for a call that does not tell which gradient it computes.
    """

    __slots__ = (
        "_adds_tangents",
        "_inner",
        "_inside",
        "_is_stand_in",
        "cut_short",
        "gradients",
        "launched",
        "place",
        "span",
        "tf32",
        "work",
    )

    def __init__(self, span: Span, place: Place, work: Work, *, stands_in: bool = False) -> None:
        self.span, self.place, self.work = span, place, work
        self.launched = self.tf32 = self.cut_short = False
        self.gradients: tuple[int, int] | None = None
        self._is_stand_in = stands_in
        self._adds_tangents = False  # forward-mode AD: the calls inside it follow its own work
        self._inner: list[Matmul] = []  # the calls with a formula directly inside it
        self._inside: list[str] = []  # the other operators inside it, but outside those

    def open_inner(self, span: Span) -> "Matmul":
        """Take note of an operator inside this one that has a formula too, and return its call."""
        inner = Matmul(span, self.place, self.work, stands_in=self._is_stand_in)
        if not self._inner:
            self._adds_tangents = "aten::_fw_primal" in self._inside
        self._inner.append(inner)
        return inner

    def saw(self, name: str) -> None:
        """Take note of an operator inside this one that has no formula."""
        self._inside.append(name)

    def finish(self, tf32_allowed: frozenset[str] | None) -> None:
        """Fill in the FLOPs of `work`, once all of the call has been seen. `tf32_allowed` is `Trace.tf32`."""
        work, calls = self.work, self._all_calls()
        try:
            parts = self._countable_parts(calls)
        except registry.MissingInputsError:  # a matmul whose shapes were not recorded; its time is still a matmul's
            work.unknown = 1
            return
        except _UncountedError:  # no shapes could tell its work
            work.uncounted, parts = 1, []
        if not parts:
            work.counted_ns = 0  # or time with no FLOPs would lower the matmuls' rate
            return
        has_tf32_kernel = any(call.tf32 for call in calls)
        for part in parts:
            self._add(part, _arithmetic(part, tf32_allowed, has_tf32_kernel))
        if self.gradients is not None:
            weight_gradients, all_gradients = self.gradients
            work.weight_grad_flops = work.flops * weight_gradients // all_gradients
            work.input_grad_flops = work.flops - work.weight_grad_flops

    def _countable_parts(self, calls: list["Matmul"]) -> list[_ExecutedCall]:
        if any(not _SPARSE.isdisjoint(call._inside) for call in calls):  # its shapes are those of a dense matrix
            raise _UncountedError
        return self._executed(cut_short=self.cut_short)

    def _all_calls(self) -> list["Matmul"]:
        calls = [self]
        for call in calls:
            calls += call._inner
        return calls

    def _add(self, part: _ExecutedCall, dtype: str) -> None:
        work, count = self.work, part.counted
        work.flops += count.flops
        work.dtype_flops[dtype] = work.dtype_flops.get(dtype, 0) + count.flops
        work.moved_bytes += registry.moved_bytes(part.call, count)
        if count.skipped_flops:
            work.skipped_flops[dtype] = work.skipped_flops.get(dtype, 0) + count.skipped_flops
        if registry.is_attention(part.call):
            work.attention_flops += count.flops - count.skipped_flops
            if count.upper_bound:
                work.block_masked_flops += count.flops
        elif count.upper_bound:
            work.upper_bounds += 1
        if self.place.phase == "backward":
            work.input_grad_flops += count.input_grad_flops
            work.weight_grad_flops += count.weight_grad_flops

    def _executed(self, *, cut_short: bool = False) -> list[_ExecutedCall]:
        """The calls that did this one's work: itself, some inside it, or none."""
        if not self._inner:
            return [] if self._did_nothing(cut_short) else [self._own()]
        if self._adds_tangents:
            return [self._own(), *(part for call in self._inner for part in call._executed())]
        if self._hands_over():
            *earlier, last = self._inner
            parts = [part for call in earlier for part in call._executed()]
            # A subclass is reached only after the inputs are saved, so such a call was not cut short.
            reached_subclass = _SUBCLASS in self._inside
            return parts + last._executed(cut_short=cut_short and not reached_subclass)
        own = self._own()
        if registry.is_users_formula(self.span.name):
            return [own]
        try:
            parts = [part for call in self._inner for part in call._executed()]
        except (registry.MissingInputsError, _UncountedError):
            return [own]
        return parts if _tell_more(parts, own) else [own]

    def _own(self) -> _ExecutedCall:
        if self.span.call is None:
            raise registry.MissingInputsError
        count = registry.count(self.span.call)
        if count is None:
            raise _UncountedError
        return _ExecutedCall(self.span.call, count)

    def _hands_over(self) -> bool:
        """Whether it only dispatches, as under autocast or for a tensor subclass, so that its shapes mean nothing."""
        if any(call.span.name == self.span.name for call in self._inner):
            return True
        return _SUBCLASS in self._inside and not any(map(registry.hides_work, self._inside))

    def _did_nothing(self, cut_short: bool) -> bool:
        """Whether the call did no arithmetic: it ran on meta or fake tensors, or checkpointing skipped it."""
        if self.launched:
            return False
        only_saved_its_inputs = (_SAVING | {_MODE}).issuperset(self._inside)
        if self.place.phase == "recompute" and only_saved_its_inputs:
            return cut_short or self._came_from_the_cache()
        return self._may_be_meta() and self._looks_meta()

    def _came_from_the_cache(self) -> bool:
        """Whether selective checkpointing, which is a dispatch mode, handed back a result that it had kept."""
        inside = self._inside
        return _MODE in inside or _SAVING_UNDER_A_MODE in zip(inside, inside[1:], inside[2:], strict=False)

    def _looks_meta(self) -> bool:
        inside = self._inside
        if _NO_ARITHMETIC.issuperset(inside):
            is_fake = _MODE in inside or inside == _CACHED_FAKE_RESULT
            return is_fake or _META_RESULT in inside
        return any(name.startswith(_META_ARITHMETIC) for name in inside)

    def _may_be_meta(self) -> bool:
        """We know what a meta kernel looks like only for torch's own operators."""
        return self.span.name.startswith("aten::") and not self._is_stand_in


def _tell_more(parts: list[_ExecutedCall], own: _ExecutedCall) -> bool:
    """Whether the calls inside an operator say more about its work than its own shapes do.

    Under vmap, the outer call shows one sample. A grouped matmul that loops over its groups shows the rows in use.
    """
    flops = sum(part.counted.flops for part in parts)
    if not parts or own.counted.upper_bound or flops > own.counted.flops:
        return True
    is_emulated = own.dtype.startswith("float8")  # by the CPU, in a wider dtype
    return flops == own.counted.flops and any(part.dtype != own.dtype for part in parts) and not is_emulated


def _arithmetic(part: _ExecutedCall, tf32: frozenset[str] | None, named_tf32: bool) -> str:
    """The dtype whose peak rate applies to a call.

    A float32 call counts as TF32 if its kernel's name says so, or if torch's switches allow it. Where those are
    unknown, their default on CUDA holds, which allows it for convolutions.
    """
    if part.dtype != "float32":
        return part.dtype
    switches = {"convolution"} if tf32 is None else tf32
    allowed = ("convolution" if part.counted.convolution else "matmul") in switches
    return "tf32" if allowed or named_tf32 else "float32"
