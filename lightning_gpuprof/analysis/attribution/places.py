"""Where attribution books work: by step, place and operator."""

from lightning_gpuprof.analysis.flops import registry
from lightning_gpuprof.analysis.flops.formulas import Count
from lightning_gpuprof.schema.records import PASSES, Work
from lightning_gpuprof.schema.trace import Call, Span

OUTSIDE = "(outside modules)"
ACCUMULATION = "(gradient accumulation)"
_OTHER_ROWS = {
    "clip": "(gradient clipping)",
    "zero_grad": "(zero_grad)",
    "background": "(background threads)",
    "overhead": "(compilation and profiling)",
    "": "(between phases)",
}


class Place:
    """A point in the nesting of phases, layers and ranges. There is one object for each distinct place."""

    __slots__ = ("cells", "is_pass", "layer", "mark", "phase", "ranges", "row")

    def __init__(self, mark: str, layer: str | None, ranges: tuple[str, ...]) -> None:
        self.mark, self.layer, self.ranges = mark, layer, ranges
        self.phase = "other" if mark in _OTHER_ROWS else mark
        self.is_pass = mark in PASSES
        self.row = layer if layer is not None else OUTSIDE if self.is_pass else _OTHER_ROWS.get(mark, f"({mark})")
        self.cells: dict[tuple[int, str], Work] = {}

    def cell(self, step: int, operator: str) -> Work:
        work = self.cells.get((step, operator))
        if work is None:
            work = self.cells[step, operator] = Work()
        return work


class Places(dict[tuple[str, str | None, tuple[str, ...]], Place]):
    def __missing__(self, key: tuple[str, str | None, tuple[str, ...]]) -> Place:
        place = self[key] = Place(*key)
        return place


class Product:
    """One call of an operator that has a formula, with all that ran inside it."""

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

    def __init__(self, span: Span, place: Place, step: int) -> None:
        self.place, self.step, self.work = place, step, Work()
        self.tf32 = False
        self.innermost = [span]  # the calls with a formula that handed their work to no other
        self.kept = 0  # how many of them are known to have done work of their own
        self._restart(span)

    def saw_product(self, span: Span) -> None:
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
            inner = [(span.call, it) for span in spans if span.call and (it := registry.count(span.call))]
        except registry.MissingInputsError:
            inner = []
        whole = sum(it.flops for _, it in inner)
        return inner if whole > count.flops > 0 and not whole % count.flops else [(call, count)]

    def settle(self, tf32: frozenset[str] | None) -> None:
        """Fill in `work`, once all of the call has been seen."""
        work, count, call = self.work, self.count, self.span.call
        if count is None or call is None:
            work.unknown, work.uncounted = int(self.missing), int(not self.missing)
            work.counted_ns *= self.missing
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


_SAVING = frozenset({"aten::detach", "detach"})
_SAVING_UNDER_A_MODE = ("detach", "aten::detach", "aten::detach")  # older releases have no event for the mode itself
# Tangents follow the primal, and vmap stacks the results of an operator that it runs sample by sample.
_REPEATING = frozenset({"aten::_fw_primal", "aten::stack"})
_SPARSE = frozenset(f"aten::{name}" for name in ("_nnz", "_indices", "_values", "crow_indices", "ccol_indices"))


class Opaque:
    """One call of an operator that may hide products, such as a custom operator with no formula."""

    __slots__ = ("has_products", "name", "own_ns", "place", "step", "time_ns")

    def __init__(self, name: str, place: Place, step: int) -> None:
        self.name, self.place, self.step = name, place, step
        self.has_products = False
        self.time_ns = 0
        self.own_ns = 0  # in kernels that it launched itself, not through torch's operators
