"""From a rank's totals to the summary."""

from itertools import chain
from statistics import fmean, median

from msgspec import structs

from lightning_gpuprof.analysis.findings.notes import notes_for
from lightning_gpuprof.analysis.findings.rules import findings_for
from lightning_gpuprof.analysis.flops.devices import peaks_of
from lightning_gpuprof.analysis.totals.job import job_of
from lightning_gpuprof.analysis.totals.rank_run import RankTotal, Run, known_flops
from lightning_gpuprof.schema.records import FORMAT_VERSION, PASSES, PHASES, Work, WorkTable, total
from lightning_gpuprof.schema.summary import (
    CopyRow,
    Cost,
    Device,
    Gradients,
    LayerRow,
    Memory,
    NamedCost,
    PhaseCost,
    RangeRow,
    Summary,
    Uncounted,
    Workers,
)

_COLUMNS = (*PASSES, "other")
_WITH_UPDATES = ("optimizer", "communication", "other")  # phases that accumulating steps skip, wholly or in part
_OTHER_WALLS = ("clip", "zero_grad")


class _Meter:
    """Turns work into costs, leaving unknown what this run's timer cannot tell."""

    def __init__(self, run: Run) -> None:
        header = run.header
        self.peaks = peaks_of(header.device, header.peak_tflops)
        self.timed = bool(run.timed.steps)
        self.rates = self.timed and not (header.gpu and header.timer == "cpu")  # there, host time is only launching
        self._operators = (self.timed and header.timer in ("kernels", "cpu")) or any(
            work.counted_ns for rows in run.tally.sum.operators.values() for work in rows.values()
        )
        self._kernels = self.timed and (header.timer in ("kernels", "nsight") or not header.gpu)
        self._allocations = bool(run.tally.sum.peak_bytes)
        self._nothing = self._cost(Work())

    def cost(self, work: Work | None) -> Cost:
        return self._nothing if work is None else self._cost(work)

    def _cost(self, work: Work) -> Cost:
        flops = known_flops(work)
        time_s = work.time_ns / 1e9 if self.timed else None
        rate = share = None
        if flops is not None and time_s and self.rates:
            rate = flops / time_s
            ideal_s = self.peaks.ideal_time_s(work.dtype_flops)
            share = ideal_s / time_s if ideal_s else None
        return Cost(
            flops,
            time_s,
            rate,
            work.counted_ns / 1e9 if self._operators else None,
            work.kernels if self._kernels else None,
            not (work.uncounted or work.unknown),
            share,
            work.moved_bytes if flops is not None and (work.moved_bytes or not flops) else None,
            work.net_bytes if self._allocations else None,
        )

    def seconds(self, time_ns: int | None) -> float | None:
        return time_ns / 1e9 if time_ns is not None and self.timed else None


def summarize(run: Run, ranks: list[RankTotal]) -> Summary:
    header, tally, meter = run.header, run.tally, _Meter(run)
    summed = tally.sum
    works = {phase: run.phase(phase) for phase in PHASES}
    step_times = [cycle.time_ns / cycle.steps / 1e9 for cycle in run.cycles if cycle.steps]
    step_time = median(step_times) if step_times else None
    elapsed = [step.elapsed_ns / 1e9 for step in tally.steps if step.elapsed_ns is not None and meter.timed]
    dtype_flops = total(works.values()).dtype_flops
    layers = _layer_rows(run, meter)

    def over_layers(field: str) -> int | None:
        return sum(getattr(layer, field) for layer in run.model.layers.values()) if _knows(run, field) else None

    summary = Summary(
        format_version=FORMAT_VERSION,
        name=header.name,
        stage=header.stage,
        timer=header.timer,
        rank=header.rank,
        steps=[step.step for step in tally.steps],
        partial=run.progress.partial,
        step_time_s=step_time,
        step_time_range_s=(min(step_times), max(step_times)) if step_times else None,
        profiled_step_time_s=median(elapsed) if elapsed else None,
        samples_per_s=summed.samples / len(tally.steps) / step_time if summed.samples and step_time else None,
        precision=header.precision,
        input_shapes=summed.input_shapes,
        trainable_params=over_layers("trainable_params"),
        device=Device(
            header.device,
            header.gpu,
            {dtype: peak for dtype in dtype_flops if (peak := meter.peaks.for_dtype(dtype))},
            meter.peaks.bytes_per_s,
            dtype_flops,
            meter.seconds(summed.busy_ns),
        ),
        phases={phase: _phase_cost(run, meter, phase, work) for phase, work in works.items()},
        gradients=_gradients(works["backward"]),
        exposed_communication_s=meter.seconds(summed.exposed_communication_ns),
        copies=[
            CopyRow(name, it.count, it.time_ns / 1e9, it.bytes or None, it.pageable, it.overlapped_ns / 1e9)
            for name, it in summed.copies.items()
        ],
        workers=Workers(summed.workers, summed.worker_batches, (summed.worker_ns or 0) / 1e9)
        if summed.worker_batches
        else None,
        layers=layers,
        memory=Memory(
            None if summed.saved_bytes is None else sum(summed.saved_bytes.values()),
            over_layers("param_bytes"),
            over_layers("grad_bytes"),
            over_layers("optimizer_bytes"),
            max(summed.peak_bytes.values(), default=None),
        ),
        ranges=[_range_row(name, calls, summed.ranges, meter) for name, calls in summed.range_calls.items()],
        operators=_by_time(summed.operators, meter),
        kernels=_by_time(summed.kernels, meter, counted=False),
        uncounted=[
            Uncounted(name, meter.seconds(time_ns) if header.timer in ("kernels", "cpu") or time_ns else None)
            for name, time_ns in sorted(summed.uncounted_ns.items(), key=lambda item: -item[1])
        ],
        findings=[],
        job=job_of(ranks, header.world_size, meter.rates),
    )
    summary.findings = [*findings_for(summary, run), *notes_for(summary, run)]
    return summary


def steps_per_update(run: Run) -> float | None:
    """As configured, or else as seen in the unprofiled steps."""
    return run.progress.steps_per_update or (fmean(cycle.steps for cycle in run.cycles) if run.cycles else None)


def _phase_cost(run: Run, meter: _Meter, phase: str, work: Work) -> PhaseCost:
    cost = PhaseCost(*structs.astuple(meter.cost(work)))
    summed = run.tally.sum
    cycle, steps = steps_per_update(run), run.tally.steps
    updates = sum(step.updated for step in steps)
    if cost.flops is not None:
        covered = updates * cycle if phase == "optimizer" and updates and cycle and cycle > 1 else len(steps)
        cost.flops_per_step = cost.flops / covered
    cost.peak_bytes = summed.peak_bytes.get(phase)
    if run.header.timer != "none":
        walls = summed.phase_wall_ns
        if phase in walls:
            cost.wall_s = walls[phase] / 1e9
        elif phase == "other" and summed.wall_ns is not None and {"forward", "backward"} <= walls.keys():
            cost.wall_s = (summed.wall_ns - sum(ns for name, ns in walls.items() if name not in _OTHER_WALLS)) / 1e9
    if meter.timed:
        groups = {
            updated: [step.time_ns.get(phase, 0) / 1e9 for step in run.tally.steps if step.updated == updated]
            for updated in (True, False)
        }
        times = groups[True] + groups[False]
        cost.time_per_step_s, cost.time_range_s = fmean(times), (min(times), max(times))
        if phase in _WITH_UPDATES and cycle and cycle > 1:
            if groups[True] and (groups[False] or phase == "optimizer"):
                low, high, usual = (f(groups[False] or [0.0]) * (1 - 1 / cycle) for f in (min, max, fmean))
                cost.time_per_step_s = fmean(groups[True]) / cycle + usual
                cost.time_range_s = (min(groups[True]) / cycle + low, max(groups[True]) / cycle + high)
            elif phase == "optimizer":
                cost.time_per_step_s = cost.time_range_s = None
    return cost


def _knows(run: Run, field: str) -> bool:
    """Whether a size of the layers was measured. An estimate knows the optimizer's only if it was given one."""
    untrained = run.header.timer == "none" and not run.tally.sum.updates
    return run.model.measured and not (untrained and field == "optimizer_bytes")


def _gradients(backward: Work) -> Gradients | None:
    if known_flops(backward) is None:
        return None
    of_inputs, of_weights = backward.input_grad_flops, backward.weight_grad_flops
    return Gradients(of_inputs, of_weights, backward.flops - of_inputs - of_weights)


def _layer_rows(run: Run, meter: _Meter) -> list[LayerRow]:
    summed, modules = run.tally.sum, run.model.layers
    columns = [summed.layers.get(phase, {}) for phase in _COLUMNS]
    extra = sorted({*chain(*columns), *(summed.saved_bytes or ())} - modules.keys())
    rows = []
    for name in (*modules, *extra):
        layer = modules.get(name)
        sizes = [
            getattr(layer, field, 0) if _knows(run, field) else None
            for field in ("trainable_params", "param_bytes", "grad_bytes", "optimizer_bytes")
        ]
        forward, backward, recompute, other = (meter.cost(column.get(name)) for column in columns)
        saved = None if summed.saved_bytes is None else summed.saved_bytes.get(name, 0)
        kind, calls = layer.type if layer else None, summed.layer_calls.get(name, 0)
        rows.append(LayerRow(name, kind, calls, forward, backward, recompute, other, saved, *sizes))
    return rows


def _range_row(name: str, calls: int, table: WorkTable, meter: _Meter) -> RangeRow:
    forward, backward, recompute = (meter.cost(table.get(phase, {}).get(name)) for phase in PASSES)
    rest = total(rows[name] for phase, rows in table.items() if phase not in PASSES and name in rows)
    return RangeRow(name, calls, forward, backward, recompute, meter.cost(rest))


def _by_time(table: WorkTable, meter: _Meter, counted: bool = True) -> list[NamedCost]:
    entries = [(name, phase, work) for phase, rows in table.items() for name, work in rows.items()]
    entries.sort(key=lambda entry: (-entry[2].time_ns, -entry[2].flops))
    if counted:
        return [NamedCost(name, phase, meter.cost(work)) for name, phase, work in entries if work.time_ns or work.flops]
    return [NamedCost(name, phase, Cost(None, it.time_ns / 1e9, None, None, it.kernels)) for name, phase, it in entries]
