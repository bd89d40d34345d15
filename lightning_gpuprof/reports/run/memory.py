"""The section on peak memory: what is alive at the peak, and the ways to lower it."""

from collections.abc import Iterator

from lightning_gpuprof.reports.document import Columns, Table, Text, cells_of
from lightning_gpuprof.reports.view import View, layer_name
from lightning_gpuprof.schema.memory import (
    KIND_LABELS,
    GpuMemory,
    LiveTensor,
    describe_cost,
    describe_kinds,
    describe_place,
    describe_ways,
    listed_savings,
)
from lightning_gpuprof.schema.summary import Memory, Summary
from lightning_gpuprof.units import UNKNOWN, gibibytes, scaled

_ROWS = 3
WAYS_DOWN = "Ways down, the cheapest first"


def peak(summary: Summary, view: View) -> Text | None:
    """The section as text. None where it is unknown what the peak holds."""
    memory = summary.memory
    if memory.at_peak is None:
        return None
    lines = [f"{level(memory)}.", f"Alive then: {describe_kinds(memory.at_peak.bytes)}.", *asides(memory)]
    if ways := ways_down(memory):
        lines += [f"{WAYS_DOWN}:", *ways]
    return Text(lines, "Peak memory")


def level(memory: Memory) -> str:
    """The peak and its place, such as ``2.00 GB allocated in the backward of head; 2.10 GB reserved``."""
    place = "" if memory.at_peak is None else f" {describe_place(memory.at_peak)}"
    reserved = "" if memory.reserved_bytes is None else f"; {scaled(memory.reserved_bytes, 'B')} reserved"
    where = f" on {len(memory.gpus)} GPUs" if memory.gpus else ""
    return f"{scaled(memory.peak_bytes, 'B')} allocated{where}{place}{reserved}"


def asides(memory: Memory) -> Iterator[str]:
    """Sentences on how to read the sizes at the peak."""
    sizes = memory.at_peak.bytes if memory.at_peak else {}
    if untold := [name for kind, name in KIND_LABELS.items() if kind in sizes and sizes[kind] is None]:
        yield f"Other includes what this trace does not tell apart: {', '.join(untold)}."
    if sizes.get("graphs"):
        yield "The pools count whole, and hold the graphs' saved tensors, gradients and temporaries."
    if memory.peaks_outside_recording:
        yield (
            f"This is the peak of the recorded steps. The run reached {scaled(memory.run_peak_bytes, 'B')} elsewhere, "
            "as warm-up, an evaluation, a longer batch or a leak can make it do."
        )
    if memory.gpus:
        yield f"Each GPU at its own peak: {'; '.join(map(_gpu_level, memory.gpus))}."
    levels = {"allocated": memory.peak_bytes, "reserved": memory.reserved_bytes, "usable": memory.capacity_bytes}
    binary = ", ".join(f"{gibibytes(size)} {name}" for name, size in levels.items() if size)
    yield f"Sizes are decimal. In the binary units of nvidia-smi and torch's errors: {binary}."


def _gpu_level(gpu: GpuMemory) -> str:
    capacity = "" if gpu.capacity_bytes is None else f" of {scaled(gpu.capacity_bytes, 'B')}"
    return f"GPU {gpu.index}, {scaled(gpu.peak_bytes, 'B')}{capacity}"


def ways_down(memory: Memory) -> list[str]:
    """A sentence for each way to lower the peak, with what it frees and what it costs."""
    return [
        f"With {describe_ways(saving)}, about {scaled(saving.bytes, 'B')} less. {describe_cost(saving)}"
        for saving in listed_savings(memory.savings)
    ]


def largest_tensors(summary: Summary, view: View) -> Table:
    """The table of the largest tensors that are alive at the peak."""
    labels = View().labels(summary.layers)
    columns: Columns[LiveTensor] = {
        "layer": lambda tensor: layer_name(tensor.layer, labels),
        "kind": lambda tensor: KIND_LABELS.get(tensor.kind, tensor.kind),
        "allocated by": lambda tensor: tensor.operator or UNKNOWN,
        "size": lambda tensor: scaled(tensor.bytes, "B"),
    }
    tensors = summary.memory.largest
    shown = view.first(tensors, default=_ROWS)
    return Table(
        "Largest tensors at the peak",
        list(columns),
        cells_of(columns, shown),
        text_columns=3,
        optional=["allocated by"],
        hidden=len(tensors) - len(shown),
    )
