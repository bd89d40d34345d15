"""Where attribution books work: by step, place and operator."""

from lightning_gpuprof.analysis import flops
from lightning_gpuprof.analysis.formulas import Count
from lightning_gpuprof.events import Span
from lightning_gpuprof.records import PASSES, Work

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

    __slots__ = ("count", "missing", "place", "ran", "saving", "skippable", "span", "step", "tf32", "work")

    def __init__(self, span: Span, place: Place, step: int) -> None:
        self.place, self.step, self.work = place, step, Work()
        self.tf32 = False
        self.restart(span)

    def restart(self, span: Span) -> None:
        """Count `span` instead: under autocast or tensor parallelism, the inner call of a name is the real one."""
        self.span = span
        self.ran = self.missing = False
        self.skippable = False  # checkpointing may have recorded the call without running it
        self.saving: tuple[str, ...] = ()  # the latest operators with which it saved its inputs
        self.count: Count | None = None
        self.work.counted_ns = 0
        try:
            if span.call is None:
                raise flops.MissingInputsError
            self.count = flops.count(span.call)
        except flops.MissingInputsError:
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

    def settle(self, tf32: frozenset[str] | None) -> None:
        """Fill in `work`, once all of the call has been seen."""
        work, count, call = self.work, self.count, self.span.call
        if count is None or call is None:
            work.unknown, work.uncounted = int(self.missing), int(not self.missing)
            work.counted_ns *= self.missing
            return
        work.flops = count.flops
        work.moved_bytes = flops.moved_bytes(call, count)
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
        work.dtype_flops = {dtype: count.flops}


_SAVING = frozenset({"aten::detach", "detach"})
_SAVING_UNDER_A_MODE = ("detach", "aten::detach", "aten::detach")  # older releases have no event for the mode itself
_SPARSE = frozenset(f"aten::{name}" for name in ("_nnz", "_indices", "_values", "crow_indices", "ccol_indices"))


class Opaque:
    """One call of an operator that may hide products, such as a custom operator with no formula."""

    __slots__ = ("has_products", "name", "own_ns", "place", "step", "time_ns")

    def __init__(self, name: str, place: Place, step: int) -> None:
        self.name, self.place, self.step = name, place, step
        self.has_products = False
        self.time_ns = 0
        self.own_ns = 0  # in kernels that it launched itself, not through torch's operators
