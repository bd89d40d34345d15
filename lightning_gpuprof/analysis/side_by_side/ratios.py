"""Runs side by side: their figures per step, ratios to the baseline, and what makes them hard to compare."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec import Struct

from lightning_gpuprof.analysis.side_by_side.alignment import align
from lightning_gpuprof.analysis.totals.rollup import add_costs, per_step
from lightning_gpuprof.schema.records import FORMAT_VERSION, PASSES
from lightning_gpuprof.schema.summary import LayerRow, Summary

Figures = dict[str, float | None]

_TIMED = (*PASSES, "optimizer")
_RATED = ("forward", "backward")
_GRADIENTS = ("input", "weight", "unsplit")
_MEMORY = ("saved_bytes", "param_bytes", "grad_bytes", "optimizer_bytes", "peak_bytes")
_LAYER_SIZES = ("saved_bytes", "grad_bytes", "optimizer_bytes", "trainable_params")
KEYS = (
    "trainable_params",
    *(f"{phase}_flops" for phase in (*PASSES, "total")),
    *(f"{kind}_grad_flops" for kind in _GRADIENTS),
    *(f"{phase}_time_s" for phase in (*_TIMED, "step")),
    *(f"{phase}_flops_per_s" for phase in _RATED),
    "samples_per_s",
    *_MEMORY,
)
LAYER_KEYS = (*(f"{phase}_{field}" for field in ("flops", "time_s") for phase in PASSES), *_LAYER_SIZES)


class ComparedRun(Struct):
    name: str
    timer: str
    device: str | None
    precision: str | None
    steps: list[int]
    per_step: Figures
    ratio: Figures
    within_spread: list[str]  # keys whose range over the steps overlaps the baseline's
    lower_bounds: list[str]  # keys that miss work with no FLOP formula


class LayerInRun(Struct, gc=False):
    per_step: Figures
    difference: Figures  # from the baseline


class ComparedLayer(Struct):
    name: str
    type: str | None
    runs: list[LayerInRun]


class Mismatch(Struct):
    id: str
    message: str


class Compared(Struct):
    """What a comparison's ``to_dict()`` returns."""

    format_version: int
    baseline: str
    runs: list[ComparedRun]
    warnings: list[Mismatch]
    layers: list[ComparedLayer]


class SideBySide:
    """Named summaries, the baseline first."""

    def __init__(self, summaries: Mapping[str, Summary]) -> None:
        self.summaries = list(summaries.values())
        self.runs = [_compare_run(name, summary, self.summaries[0]) for name, summary in summaries.items()]
        self.runs[0].within_spread = []
        self.warnings = list(_mismatches(summaries))
        # A trace without modules has all its work in one row, which meets nothing in the other runs.
        self.aligned = align([it.layers if any(row.type for row in it.layers) else [] for it in self.summaries])

    def layers(self, roll_up: Callable[[list[LayerRow]], list[LayerRow]] = list) -> list[ComparedLayer]:
        tables = [{row.name: row for row in roll_up(rows)} for rows in self.aligned]
        absent = [_absent(rows) for rows in self.aligned]
        layers = []
        for name in dict.fromkeys(name for table in tables for name in table):
            figures = [
                _layer_figures(table[name], len(summary.steps)) if name in table else nothing
                for table, summary, nothing in zip(tables, self.summaries, absent, strict=True)
            ]
            kind = next(table[name].type for table in tables if name in table)
            runs = [LayerInRun(it, {key: _minus(it[key], figures[0][key]) for key in it}) for it in figures]
            layers.append(ComparedLayer(name, kind, runs))
        return layers

    def result(self, roll_up: Callable[[list[LayerRow]], list[LayerRow]] = list) -> Compared:
        return Compared(FORMAT_VERSION, self.runs[0].name, self.runs, self.warnings, self.layers(roll_up))


def _compare_run(name: str, summary: Summary, baseline: Summary) -> ComparedRun:
    ours, theirs = _figures(summary), _figures(baseline)
    ratio = {key: value / base if (base := theirs[key]) and value is not None else None for key, value in ours.items()}
    spreads, others = _spreads(summary), _spreads(baseline)
    close = [
        key
        for key, (low, high) in spreads.items()
        if ratio[key] and key in others and low <= others[key][1] and others[key][0] <= high
    ]
    partly = [phase for phase in PASSES if not summary.phases[phase].complete]
    stems = (*(f"{phase}_flops" for phase in partly), *(["total_flops"] if partly else []))
    bounds = [
        key for key in KEYS if ours[key] and (key.startswith(stems) or ("backward" in partly and "_grad_f" in key))
    ]
    return ComparedRun(
        name, summary.timer, summary.device.name, summary.precision, summary.steps, ours, ratio, close, bounds
    )


def _figures(summary: Summary) -> Figures:
    steps, phases = len(summary.steps), summary.phases
    passes = [phases[phase] for phase in PASSES]
    values: Figures = {
        "trainable_params": summary.trainable_params,
        "total_flops": per_step(add_costs(passes).flops, steps) if all(it.flops is not None for it in passes) else None,
        "step_time_s": summary.step_time_s,
        "samples_per_s": summary.samples_per_s,
    }
    values |= {f"{phase}_flops": per_step(phases[phase].flops, steps) for phase in PASSES}
    values |= {f"{phase}_time_s": phases[phase].time_per_step_s for phase in _TIMED}
    values |= {f"{phase}_flops_per_s": phases[phase].flops_per_s for phase in _RATED}
    values |= {key: getattr(summary.memory, key) for key in _MEMORY}
    for kind in _GRADIENTS:
        values[f"{kind}_grad_flops"] = per_step(getattr(summary.gradients, f"{kind}_flops", None), steps)
    return {key: values[key] for key in KEYS}


def _spreads(summary: Summary) -> dict[str, tuple[float, float]]:
    """The lowest and highest value over the steps, for times and for the rates that follow from them."""
    spreads = {f"{phase}_time_s": spread for phase in _TIMED if (spread := summary.phases[phase].time_range_s)}
    if summary.step_time_range_s:
        spreads["step_time_s"] = summary.step_time_range_s
    figures = _figures(summary)
    for rate, time in (("samples_per_s", "step_time_s"), *((f"{it}_flops_per_s", f"{it}_time_s") for it in _RATED)):
        work = (figures[rate] or 0) * (figures[time] or 0)
        if work and time in spreads and spreads[time][0]:
            spreads[rate] = (work / spreads[time][1], work / spreads[time][0])
    return spreads


def _layer_figures(row: LayerRow, steps: int) -> Figures:
    totals = [getattr(getattr(row, phase), field) for field in ("flops", "time_s") for phase in PASSES]
    values = [*(per_step(value, steps) for value in totals), *(getattr(row, size) for size in _LAYER_SIZES)]
    return dict(zip(LAYER_KEYS, values, strict=True))


def _absent(rows: Sequence[LayerRow]) -> Figures:
    """A layer that a run lacks costs it nothing, in whatever that run measured."""
    measured = [_layer_figures(row, 1) for row in rows]
    return {key: 0 if any(figures[key] is not None for figures in measured) else None for key in LAYER_KEYS}


def _minus(value: float | None, base: float | None) -> float | None:
    return None if value is None or base is None else value - base


_SETTINGS: tuple[tuple[str, Callable[[Summary], object], str], ...] = (
    ("device", lambda it: it.timer != "none" and it.device.name, "Times and rates compare the hardware too."),
    ("timer", lambda it: it.timer, "Their times do not measure the same thing; compare FLOPs and memory."),
    ("precision", lambda it: it.precision, "That alone changes times and memory."),
    (
        "input shape",
        lambda it: ", ".join("x".join(map(str, shape)) or "scalar" for shape in it.input_shapes),
        "Their steps do different amounts of work; compare samples per second.",
    ),
    ("stage", lambda it: it.stage, "Only fit has a backward pass."),
    ("number of ranks", lambda it: it.job.world_size, "The figures are those of one rank."),
)
_CAVEATS = {
    "partial": "Ended inside the selected steps",
    "no-update": "No optimizer update was recorded, so its time and state are missing",
    "compiled": "Layer detail ends at torch.compile, so the rows below a compiled region are empty",
    "host-time-only": "Times are the host's, though the work ran on a GPU",
}


def _mismatches(summaries: Mapping[str, Summary]) -> Iterator[Mismatch]:
    for what, read, consequence in _SETTINGS:
        groups: dict[object, list[str]] = {}
        for name, summary in summaries.items():
            if value := read(summary):  # unknown is no difference
                groups.setdefault(value, []).append(name)
        if len(groups) > 1:
            values = "; ".join(f"{value} ({', '.join(names)})" for value, names in groups.items())
            if what == "timer" and len(groups) == 2 and "none" in groups:
                consequence = "An estimate has no times."
            yield Mismatch(what.replace(" ", "-"), f"The runs differ in {what}: {values}. {consequence}")
    for key, message in _CAVEATS.items():
        if names := [name for name, it in summaries.items() if any(finding.id == key for finding in it.findings)]:
            yield Mismatch(key, f"{message}: {', '.join(names)}.")
