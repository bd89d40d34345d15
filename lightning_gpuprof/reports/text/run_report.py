"""The report of one run: the answer first, then phases, layers and what else there is to know. All per step."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import TypeVar

from lightning_gpuprof.analysis.totals.rollup import add_costs
from lightning_gpuprof.reports.text.cells import TIMERS, more_rows
from lightning_gpuprof.reports.text.document import Document, Table, Text
from lightning_gpuprof.reports.view import View, fitting_depth, has_cost, label, pass_flops, pass_time
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Cost, LayerRow, NamedCost, PhaseCost, RangeRow, Summary
from lightning_gpuprof.selection import format_numbers
from lightning_gpuprof.units import UNKNOWN, percent, scaled, seconds

_LAYER_ROWS = 12
_OTHER_ROWS = 6
_LONG_NAME = 22
_TERMS = {
    "spread": "Spread: slowest minus fastest step.",
    "products\nFLOP/s": "Products: only the operators that have FLOPs.",
    "host\nwall": "Host wall: elapsed on the CPU, waits included.",
}
_T = TypeVar("_T")


def run_document(summary: Summary, view: View) -> Document:
    report = RunReport(summary, view)
    advice, notes = ([it.message for it in summary.findings if it.level == level] for level in ("advice", "note"))
    blocks: Document = [
        Text(list(report.headline()), report.title()),
        Text(advice, "Findings", bullets=True),
        report.phases(),
        Text(list(report.details())),
        report.layers(),
        report.ranges(),
        *report.operators_and_kernels(),
        report.uncounted(),
        Text(notes, "Notes", bullets=True),
    ]
    return [block for block in blocks if (block.rows if isinstance(block, Table) else block.lines)]


class RunReport:
    """The parts of the report. The HTML page shows some of them too."""

    def __init__(self, summary: Summary, view: View, name_length: int = 64) -> None:
        self._name_length = name_length
        self._summary, self._view = summary, view
        self._timed = summary.phases["forward"].time_s is not None
        self._peak = bool(summary.device.peak_flops_per_s)

    def _each(self, value: float | None) -> float | None:
        return None if value is None else value / len(self._summary.steps)

    def flops(self, cost: Cost, unit: str = "") -> str:
        each = cost.flops_per_step if isinstance(cost, PhaseCost) else self._each(cost.flops)
        return scaled(each, unit) + ("+" if cost.flops and not cost.complete else "")

    def rate(self, cost: Cost, unit: str = "") -> str:
        return scaled(cost.flops_per_s, unit) + ("" if cost.complete else "+") if cost.flops_per_s else UNKNOWN

    def time(self, cost: Cost) -> str:
        return seconds(self._each(cost.time_s))

    def _top(self, items: list[_T], fits: int) -> tuple[list[_T], int]:
        count = fits if self._view.top is None else self._view.top or len(items)
        return items[:count], max(0, len(items) - count)

    def title(self) -> str:
        return f"{self._summary.name}: {', '.join(self.facts())}"

    def facts(self) -> list[str]:
        summary = self._summary
        steps = f"step{'s' * (len(summary.steps) > 1)} {format_numbers(summary.steps)}"
        parts = [
            summary.stage,
            "estimate" if summary.timer == "none" else steps + (" (partial)" if summary.partial else ""),
            f"rank {summary.rank} of {summary.job.world_size}" if summary.job.world_size > 1 else None,
            summary.device.name,
            summary.precision,
        ]
        return list(filter(None, parts))

    def headline(self) -> Iterator[str]:
        summary = self._summary
        profiled = summary.profiled_step_time_s
        if summary.step_time_s and summary.step_time_range_s:
            low, high = summary.step_time_range_s
            parts = [f"Step time  {seconds(summary.step_time_s)} unprofiled ({seconds(low)} to {seconds(high)})"]
            if summary.samples_per_s:
                parts.append(f"{scaled(summary.samples_per_s)} samples/s")
            if profiled:
                parts.append(f"profiled {seconds(profiled)} ({profiled / summary.step_time_s:.2f}x)")
            yield ", ".join(parts)
        elif summary.timer != "none":
            yield "Step time  " + (f"{seconds(profiled)} while profiled; unprofiled " if profiled else "") + "unknown"
        for phase in PASSES:
            cost = summary.phases[phase]
            if phase == "forward" or cost.flops != 0 or cost.time_s:
                yield f"{phase.capitalize():<10} {self._throughput(cost)}"
        if len(summary.job.ranks) > 1:
            job = summary.job
            rate = f"{scaled(job.flops_per_s, 'FLOP/s')} over" if job.flops_per_s else "Rate unknown,"
            slowest = "" if job.slowest_rank is None else f"; the slowest is rank {job.slowest_rank}"
            yield f"Job        {rate} {len(job.ranks)} ranks{slowest}"
        yield f"Timer      {summary.timer}: {TIMERS.get(summary.timer, 'unknown')}. A multiply-add is 2 FLOPs."

    def _throughput(self, cost: Cost) -> str:
        work = "FLOPs unknown" if cost.flops is None else self.flops(cost, "FLOP")
        if cost.time_s is None:
            return work
        if not cost.flops_per_s:
            return f"{work}, {self.time(cost)}"
        share = f", {percent(cost.peak_share)} of peak" if cost.peak_share is not None else ""
        return f"{self.rate(cost, 'FLOP/s')}: {work} in {self.time(cost)}{share}"

    def phases(self) -> Table:
        summary = self._summary
        whole = sum(cost.time_per_step_s or 0 for cost in summary.phases.values())
        columns: dict[str, list[str]] = {}
        for name, cost in summary.phases.items():
            if not (cost.time_s or cost.flops or cost.wall_s or (cost.flops is None and name in PASSES)):
                continue
            spread, each = cost.time_range_s, cost.time_per_step_s
            products = (
                cost.flops / cost.counted_time_s if cost.flops and cost.counted_time_s and cost.flops_per_s else None
            )
            cells = {
                "phase": name,
                "time": seconds(each),
                "spread": percent((spread[1] - spread[0]) / each if spread and each and summary.steps[1:] else None),
                "share": percent(each / whole if each is not None and whole else None),
                "FLOPs": self.flops(cost),
                "FLOP/s": self.rate(cost),
                "products\nFLOP/s": scaled(products),
                "of\npeak": percent(cost.peak_share),
                "kernels": scaled(self._each(cost.kernels)) if summary.device.gpu else UNKNOWN,
                "host\nwall": seconds(self._each(cost.wall_s)),
                "peak\nmemory": scaled(cost.peak_bytes, "B"),
            }
            for heading, cell in cells.items():
                columns.setdefault(heading, []).append(cell)
        shown = {heading: cells for heading, cells in columns.items() if set(cells) != {UNKNOWN}}
        rows = [list(row) for row in zip(*shown.values(), strict=True)]
        terms = " ".join(meaning for heading, meaning in _TERMS.items() if heading in shown)
        return Table("Phases, per step", list(shown), rows, footer=terms)

    def memory(self) -> dict[str, str]:
        memory = self._summary.memory
        sizes = {
            "saved for backward": memory.saved_bytes,
            "parameters": memory.param_bytes,
            "gradients": memory.grad_bytes,
            "optimizer state": memory.optimizer_bytes,
            "peak": memory.peak_bytes,
        }
        return {name: scaled(size, "B") for name, size in sizes.items() if size is not None}

    def details(self, memory: bool = True) -> Iterator[str]:
        summary, device = self._summary, self._summary.device
        if memory and (known := [f"{name} {size}" for name, size in self.memory().items()]):
            yield f"Memory: {', '.join(known)}"
        if self._peak and self._timed:
            peaks = [f"{dtype} {scaled(rate, 'FLOP/s')}" for dtype, rate in device.peak_flops_per_s.items()]
            line = f"Dense peak: {', '.join(peaks)}"
            if summary.step_time_s and device.peak_flops_per_s.keys() == device.dtype_flops.keys():
                ideal = sum(flops / device.peak_flops_per_s[dtype] for dtype, flops in device.dtype_flops.items())
                line += f"; the whole step reaches {percent(ideal / len(summary.steps) / summary.step_time_s)} of it"
            yield line
        if summary.phases["communication"].time_s and summary.exposed_communication_s is not None:
            yield f"Communication not hidden behind compute: {seconds(self._each(summary.exposed_communication_s))}"
        if loading := data_loading(summary):
            yield loading
        copies = [f"{copy.direction.replace('_', ' ')} {seconds(self._each(copy.time_s))}" for copy in summary.copies]
        if copies:
            yield f"Copies, in no phase's time: {', '.join(copies)}"

    def layers(self) -> Table:
        summary, view = self._summary, self._view
        if not any(row.type for row in summary.layers):
            return Table("", [], [])
        asked = view.depth is not None
        if not asked:
            view = replace(view, depth=fitting_depth(summary.layers, _LAYER_ROWS))
        rows = sorted(filter(has_cost, view.rows(summary.layers)), key=lambda row: (-pass_time(row), -pass_flops(row)))
        rows, hidden = self._top(rows, len(rows) if asked else _LAYER_ROWS)
        whole = sum(map(pass_time, summary.layers))
        columns = self._pass_columns()
        if whole:
            columns["share\nof time"] = lambda row: percent(pass_time(row) / whole)
        if summary.memory.saved_bytes:
            columns["saved\nbytes"] = lambda row: scaled(row.saved_bytes)
        prefix = "" if view.by_type else _shared_prefix(rows)
        names: dict[str, Callable[[LayerRow], str]] = {
            "type" if view.by_type else "layer": lambda row: label(row).removeprefix(prefix)
        }
        if not view.by_type and "recomp.\ntime" not in columns:
            names["type"] = lambda row: row.type or ""
        place = f"at depth {view.depth}" + (f" in {prefix[:-1]}" if prefix else "")
        return Table(
            "Layers by type, per step" if view.by_type else f"Costliest layers {place}, per step",
            [*names, *columns],
            [[cell(row) for cell in (*names.values(), *columns.values())] for row in rows],
            text_columns=len(names),
            footer=more_rows(hidden, "The report command takes --top 0, --depth N and --by type."),
        )

    def _pass_columns(self) -> "dict[str, Callable[..., str]]":
        columns: dict[str, Callable[..., str]] = {}
        for phase, short in zip(PASSES, ("fwd", "bwd", "recomp."), strict=True):
            cost = self._summary.phases[phase]
            if phase != "forward" and not (cost.time_s or cost.flops):
                continue
            cells = {"time": self.time, "FLOPs": self.flops, "FLOP/s": self.rate}
            counted = any(getattr(row, phase).flops for row in self._summary.layers)
            wanted = ["FLOPs"] if not self._timed else list(cells) if counted and phase != "recompute" else ["time"]
            for name in wanted:
                columns[f"{short}\n{name}"] = lambda row, phase=phase, cell=cells[name]: cell(getattr(row, phase))
        return columns

    def ranges(self) -> Table:
        def cost(row: RangeRow) -> Cost:
            return add_costs([row.forward, row.backward, row.recompute, row.other])

        ranked = sorted(self._summary.ranges, key=lambda row: -(cost(row).time_s or 0))
        rows, hidden = self._top(ranked, _OTHER_ROWS)
        columns = self._pass_columns()
        if any(row.other.time_s for row in rows):
            columns["other\ntime"] = lambda row: self.time(row.other)
        cells = [[row.name, scaled(self._each(row.calls)), *(cell(row) for cell in columns.values())] for row in rows]
        return Table("Ranges, per step", ["range", "calls", *columns], cells, footer=more_rows(hidden))

    def operators_and_kernels(self) -> Iterator[Table]:
        """Left out of a live run's short report, where the layers say more."""
        summary = self._summary
        if summary.trainable_params is not None and self._view.top is None:
            return

        def table(what: str, items: list[NamedCost], columns: dict[str, Callable[[Cost], str]]) -> Table:
            rows, hidden = self._top(items, _OTHER_ROWS)
            cells = [
                [short_name(row.name, self._name_length), row.phase, *(cell(row.cost) for cell in columns.values())]
                for row in rows
            ]
            return Table(f"Costliest {what}s, per step", [what, "phase", *columns], cells, 2, more_rows(hidden))

        work: dict[str, Callable[[Cost], str]] = {"time": self.time} if self._timed else {}
        if any(row.cost.flops for row in summary.operators):
            work |= {"FLOPs": self.flops, "FLOP/s": self.rate} if self._timed else {"FLOPs": self.flops}
        yield table("operator", summary.operators, work)
        launches = {"time": self.time, "launches": lambda cost: scaled(self._each(cost.kernels))}
        yield table("kernel", summary.kernels, launches)

    def uncounted(self) -> Table:
        rows, hidden = self._top(self._summary.uncounted, _OTHER_ROWS)
        cells = [[row.op, seconds(self._each(row.time_s))] for row in rows]
        return Table(
            "Uncounted: work with no FLOP formula, per step", ["operator", "time"], cells, footer=more_rows(hidden)
        )


def _shared_prefix(rows: list[LayerRow]) -> str:
    """What long names all start with, to be said once. Each keeps its last two parts."""
    names = [row.name for row in rows if row.type is not None]
    if max(map(len, names), default=0) <= _LONG_NAME:
        return ""
    levels = zip(*(name.split(".")[:-2] for name in names), strict=False)
    return "".join(f"{parts[0]}." for parts in takewhile(lambda parts: len(set(parts)) == 1, levels))


def short_name(name: str, length: int = 64) -> str:
    """A C++ kernel's name without its boilerplate and its tail of template arguments."""
    name = re.sub(r"^void |at::native::|\(anonymous namespace\)::", "", name)
    return name if len(name) <= length else f"{name[: length - 2]}.."


def data_loading(summary: Summary) -> str | None:
    """The loop's wait beside the workers' time, and how batches reached the device."""
    parts = []
    if workers := summary.workers:
        each, wait = workers.time_s / workers.batches, summary.phases["data"].wall_s
        if wait is not None:
            parts.append(f"the loop waited {seconds(wait / len(summary.steps))} a step")
        parts.append(
            f"{workers.count} worker{'s' * (workers.count > 1)} spent {seconds(each)} on each batch beside the loop, "
            f"enough for one every {seconds(each / workers.count)}"
        )
    for copy in summary.copies:
        if copy.direction == "to_device" and copy.time_s:
            source = f"{copy.pageable} of {copy.count} from pageable memory" if copy.pageable else "none pageable"
            parts.append(
                f"copies to the device: {source}, {percent(copy.overlapped_s / copy.time_s)} overlapped with kernels"
            )
    return f"Data: {'; '.join(parts)}" if parts else None
