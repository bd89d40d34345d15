"""The table of a step's phases, and the lines below it: memory, peak rate, communication, data loading and copies."""

from typing import NamedTuple

from lightning_gpuprof.analysis.totals.rollup import own_phases
from lightning_gpuprof.reports.cell import BYTES, PerStep, cell, peak_share_cell
from lightning_gpuprof.reports.document import Columns, Table, Text, cells_of, known_columns
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import LAYER_SIZES, CopyRow, PhaseCost, Summary
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.units import UNKNOWN, percent, plural, scaled, seconds

_TERMS = {
    "spread": "Spread: slowest minus fastest step.",
    "share": "Share: of the phases' sum.",
    "matmul\nFLOP/s": "Matmul: only matmuls, convolutions and attention.",
    "host\nwall": "Host wall: elapsed on the CPU, waits included.",
}


class _Phase(NamedTuple):
    name: str
    cost: PhaseCost

    @property
    def took_place(self) -> bool:
        unknown_pass = self.cost.flops is None and self.name in PASSES
        return bool(self.cost.time_s or self.cost.flops or self.cost.wall_s or unknown_pass)


def phase_table(summary: Summary, view: View) -> Table:
    """The table of the phases that took place, with the columns that this run has figures for."""
    per_step, own = PerStep(summary), own_phases(summary)
    whole = sum(cost.time_per_step_s or 0 for cost in own.values())
    has_spread = len(summary.steps) > 1 and measures_of(summary.timer).ran
    columns: Columns[_Phase] = {
        "phase": lambda phase: phase.name,
        "time": lambda phase: seconds(phase.cost.time_per_step_s),
        "spread": lambda phase: _spread(phase.cost) if has_spread else UNKNOWN,
        "share": lambda phase: _share(phase.cost.time_per_step_s, whole),
        "FLOPs": lambda phase: per_step.flops(phase.cost),
        "FLOP/s": lambda phase: per_step.rate(phase.cost),
        "matmul\nFLOP/s": lambda phase: _matmul_rate(phase.cost),
        "of\npeak": lambda phase: peak_share_cell(phase.cost).text,
        "kernels": lambda phase: per_step.count(phase.cost.kernels) if summary.device.gpu else UNKNOWN,
        "host\nwall": lambda phase: per_step.seconds(phase.cost.wall_s),
        "peak\nmemory": lambda phase: scaled(phase.cost.peak_bytes, "B"),
    }
    shown = [phase for phase in map(_Phase._make, own.items()) if phase.took_place]
    columns = known_columns(columns, shown)
    terms = " ".join(meaning for heading, meaning in _TERMS.items() if heading in columns)
    if "unattributed" not in own:
        left_out = seconds(summary.phases["unattributed"].time_s)
        terms += f" Left out: unattributed kernels, {left_out} in all, which may be the work of earlier steps."
    if summary.steps_per_update > 1 and summary.phases["optimizer"].time_per_step_s:
        terms += f" An update's time and FLOPs are spread over its {summary.steps_per_update} steps."
    return Table("Phases, per step", list(columns), cells_of(columns, shown), footer=terms)


def _share(part: float | None, whole: float | None) -> str:
    return percent(part / whole) if part is not None and whole else UNKNOWN


def _spread(cost: PhaseCost) -> str:
    if cost.time_range_s is None:
        return UNKNOWN
    fastest, slowest = cost.time_range_s
    return _share(slowest - fastest, cost.time_per_step_s)


def _matmul_rate(cost: PhaseCost) -> str:
    """The FLOPs over the time of only those operators that have any."""
    if not (cost.flops and cost.counted_time_s and cost.flops_per_s):
        return UNKNOWN
    return scaled(cost.flops / cost.counted_time_s)


def details(summary: Summary, view: View) -> Text:
    """The lines below the table of phases."""
    return Text([line for line in (memory_line(summary), *time_details(summary)) if line])


def memory_line(summary: Summary) -> str | None:
    """The model's sizes and the peak, in one line."""
    sizes = ", ".join(f"{name} {size}" for name, size in memory_totals(summary).items())
    return f"Memory: {sizes}" if sizes else None


def memory_totals(summary: Summary) -> dict[str, str]:
    """The known sizes, by their labels."""
    memory = summary.memory
    sizes = {size.label.lower(): getattr(memory, size.key, None) for size in LAYER_SIZES}
    sizes |= {"peak": memory.peak_bytes, "reserved": memory.reserved_bytes}
    if memory.peaks_outside_recording:
        sizes["peak of the whole run"] = memory.run_peak_bytes
    partial = {size.label.lower() for size in LAYER_SIZES if size.key in summary.partial_sizes}
    return {
        name: cell(size, BYTES, is_lower_bound=name in partial).text for name, size in sizes.items() if size is not None
    }


def time_details(summary: Summary) -> list[str]:
    """The lines on peak rates, communication, data loading and copies that apply to this run."""
    describers = (_peak_rate, _time_at_peak, _executed_flops, _communication, _data_loading, _copies)
    return [line for describe in describers if (line := describe(summary))]


def _peak_rate(summary: Summary) -> str | None:
    peaks = summary.device.peak_flops_per_s
    if not peaks or summary.phases["forward"].time_s is None:
        return None
    return "Dense peak: " + ", ".join(f"{dtype} {scaled(rate, 'FLOP/s')}" for dtype, rate in peaks.items())


def _time_at_peak(summary: Summary) -> str | None:
    """How the shares of peak follow from the peaks, where it takes more than a division."""
    if len(set(summary.device.peak_flops_per_s.values())) < 2:
        return None
    sums = []
    for phase, cost in summary.phases.items():
        if cost.peak_share and cost.time_per_step_s and cost.flops and cost.flops_per_step:
            of_one_step = cost.flops_per_step / cost.flops
            work = (f"{scaled(flops * of_one_step, 'FLOP')} in {dtype}" for dtype, flops in cost.dtype_flops.items())
            sums.append(
                f"{phase}, with {' and '.join(work)}, would take {seconds(cost.peak_share * cost.time_per_step_s)}, "
                f"{peak_share_cell(cost).text} of its {seconds(cost.time_per_step_s)}"
            )
    return f"At these peaks, {'; '.join(sums)}." if sums else None


def _executed_flops(summary: Summary) -> str | None:
    per_step = PerStep(summary)
    fewer = [
        f"{phase} {per_step.count(cost.executed_flops)}"
        for phase, cost in summary.phases.items()
        if cost.executed_flops not in (None, cost.flops)
    ]
    if not fewer:
        return None
    return (
        f"Executed FLOPs, without the pairs that masked attention skips: {', '.join(fewer)}. Shares of peak use these."
    )


def _communication(summary: Summary) -> str | None:
    if not summary.phases["communication"].time_s or summary.exposed_communication_s is None:
        return None
    return f"Communication not hidden behind compute: {PerStep(summary).seconds(summary.exposed_communication_s)}"


def _data_loading(summary: Summary) -> str | None:
    """The loop's wait beside the workers' time, and how batches reached the device."""
    parts = []
    if workers := summary.workers:
        batch_s, wait_s = workers.time_s / workers.batches, summary.data_wait_s
        if wait_s is None:
            wait_s = PerStep(summary).value(summary.phases["data"].wall_s)
        if wait_s is not None:
            parts.append(f"the loop waited {seconds(wait_s)} a step")
        parts.append(
            f"{plural(workers.count, 'worker')} spent {seconds(batch_s)} on each batch beside the loop, "
            f"enough for one every {seconds(batch_s / workers.count)}"
        )
    for copy in summary.copies:
        if copy.direction == "to_device" and copy.time_s:
            overlap = percent(copy.overlapped_s / copy.time_s)
            parts.append(f"copies to the device: {_host_memory(copy)}, {overlap} overlapped with kernels")
    return f"Data: {'; '.join(parts)}" if parts else None


def _host_memory(copy: CopyRow) -> str:
    if copy.pageable is None:
        return "pinned or pageable (the trace does not tell)"
    return f"{copy.pageable} of {copy.count} from pageable memory" if copy.pageable else "none pageable"


def _copies(summary: Summary) -> str | None:
    per_step = PerStep(summary)
    copies = [f"{copy.direction.replace('_', ' ')} {per_step.seconds(copy.time_s)}" for copy in summary.copies]
    return f"Copies, in no phase's time: {', '.join(copies)}" if copies else None
