"""One call of an operator that has a FLOP formula, and what the operators inside it say about its real work."""

from lightning_gpuprof.analysis.attribution.places import Place
from lightning_gpuprof.analysis.attribution.tally import StepTally
from lightning_gpuprof.analysis.flops import registry
from lightning_gpuprof.analysis.flops.formulas import Count
from lightning_gpuprof.schema.records import Work
from lightning_gpuprof.schema.trace import Call, Span

_SAVING = frozenset({"aten::detach", "detach"})
_SAVING_UNDER_A_MODE = ("detach", "aten::detach", "aten::detach")  # older releases have no event for the mode itself
# Tangents follow the primal, and vmap stacks the results of an operator that it runs sample by sample.
_REPEATING = frozenset({"aten::_fw_primal", "aten::stack"})
_SPARSE = frozenset(f"aten::{name}" for name in ("_nnz", "_indices", "_values", "crow_indices", "ccol_indices"))


class Matmul:
    """One call of a matmul, a convolution or another operator with a formula, with all that ran inside it."""

    __slots__ = (
        "count",
        "innermost",
        "kept",
        "missing",
        "place",
        "ran",
        "saving",
        "skippable",
        "span",
        "step",
        "tf32",
        "work",
    )

    def __init__(self, span: Span, place: Place, step: StepTally) -> None:
        self.place, self.step, self.work = place, step, Work()
        self.tf32 = False
        self.innermost = [span]  # the calls with a formula that handed their work to no other
        self.kept = 0  # how many of them are known to have done work of their own
        self._restart(span)

    def saw_matmul(self, span: Span) -> None:
        """Take note of an operator with a formula inside this one."""
        if len(self.innermost) > self.kept and span.start < self.innermost[-1].end:
            self.innermost.pop()
        self.innermost.append(span)
        if span.name == self.span.name:
            self._restart(span)
        else:
            self.ran = True

    def _restart(self, span: Span) -> None:
        """Count `span` instead: under autocast or tensor parallelism, the inner call of a name is the real one."""
        self.span = span
        self.ran = self.missing = False
        self.skippable = False  # checkpointing may have recorded the call without running it
        self.saving: tuple[str, ...] = ()  # the latest operators with which it saved its inputs
        self.count: Count | None = None
        self.work.counted_ns = 0
        try:
            if span.call is None:
                raise registry.MissingInputsError
            self.count = registry.count(span.call)
        except registry.MissingInputsError:
            self.missing = True

    def saw(self, name: str) -> None:
        """Take note of an operator inside this one."""
        if name == "PythonDispatchMode":  # where selective checkpointing answers from its cache
            self.skippable = True
        elif name in _SPARSE:  # its shapes are those of the dense matrix
            self.count = None
        elif name in _SAVING:
            self.saving = (*self.saving[-2:], name)
            self.skippable |= self.saving == _SAVING_UNDER_A_MODE
        else:
            self.ran = True
            if name in _REPEATING:
                self.kept = len(self.innermost)

    def _as_executed(self, call: Call, count: Count) -> list[tuple[Call, Count]]:
        """Under vmap and forward-mode AD, a call shows one sample or the primal, and those inside it the real work."""
        spans = self.innermost if self.kept else [span for span in self.innermost[-1:] if span is not self.span]
        try:
            inner = [(span.call, own) for span in spans if span.call and (own := registry.count(span.call))]
        except registry.MissingInputsError:
            inner = []
        whole = sum(own.flops for _, own in inner)
        return inner if whole > count.flops > 0 and not whole % count.flops else [(call, count)]

    def settle(self, tf32: frozenset[str] | None) -> None:
        """Fill in `work`, once all of the call has been seen."""
        work, count, call = self.work, self.count, self.span.call
        if count is None or call is None:
            if self.missing:
                work.unknown = 1
            else:
                work.uncounted, work.counted_ns = 1, 0
            return
        parts = self._as_executed(call, count)
        for call, count in parts:
            work.flops += count.flops
            work.moved_bytes += registry.moved_bytes(call, count)
            if self.place.phase == "backward":
                work.input_grad_flops += count.input_grad_flops
                work.weight_grad_flops += count.weight_grad_flops
        dtype = (call.dtypes[count.operand] if call.dtypes else None) or "unknown"
        if dtype == "float32":
            if tf32 is None:  # torch's default, unless a kernel's name says otherwise
                allowed = count.convolution or self.tf32
            else:
                allowed = ("convolution" if count.convolution else "matmul") in tf32
            dtype = "tf32" if allowed else dtype
        work.dtype_flops = {dtype: work.flops}
