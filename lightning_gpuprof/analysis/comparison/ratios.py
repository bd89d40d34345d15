"""Several runs side by side: each one's figures for a step, and their ratios to the baseline's."""

from collections.abc import Callable, Mapping

from msgspec import Struct

from lightning_gpuprof.analysis.comparison.alignment import align
from lightning_gpuprof.analysis.comparison.differences import (
    ComparedLayer,
    ComparedOperator,
    Figures,
    LayerTable,
    absent_layer,
    compare_layers,
    compare_operators,
)
from lightning_gpuprof.analysis.comparison.loss_curves import LossCurve, LossPoint
from lightning_gpuprof.analysis.comparison.mismatches import (
    MethodTrials,
    Mismatch,
    batches_differ,
    mismatches,
    short_run,
)
from lightning_gpuprof.analysis.totals.rollup import FusedRows, add_costs, own_rows, per_step, shared_times
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.garbage_collector import garbage_collection_paused
from lightning_gpuprof.schema.records import FORMAT_VERSION, PASSES
from lightning_gpuprof.schema.summary import LayerRow, Loss, Memory, Summary
from lightning_gpuprof.schema.timers import measures_of

Spreads = dict[str, tuple[float, float]]  # the lowest and the highest value within a run, by key
RollUp = Callable[[list[LayerRow]], list[LayerRow]]
FusedRowsOf = Callable[[Summary], FusedRows]

_TIMED = (*PASSES, "optimizer", "communication")
_RATED = ("forward", "backward")
_GRADIENTS = ("input", "weight", "unsplit")
_MEMORY = tuple(key for key in Memory.__struct_fields__ if key.endswith("_bytes"))
OF_ALL_RANKS = {
    "job_samples_per_s": "samples_per_s",
    "job_tokens_per_s": "tokens_per_s",
}  # each with its key for a rank
_STEP_RATES = ("samples_per_s", "tokens_per_s", "unpadded_tokens_per_s", "mfu", *OF_ALL_RANKS)
_OF_THE_SUMMARY = ("unpadded_tokens_per_s", "padding_share", "steps_per_update", "update_time_s", "idle_share")
_TIME_OF_RATE = dict.fromkeys(_STEP_RATES, "step_time_s")
_TIME_OF_RATE |= {f"{phase}_flops_per_s": f"{phase}_time_s" for phase in _RATED}
_FLOPS = (*(f"{phase}_flops" for phase in (*PASSES, "total")), *(f"{kind}_grad_flops" for kind in _GRADIENTS))
# The figures that grow with the batch, and so have no fair ratio between runs whose batches differ.
OF_ONE_BATCH = (
    *_FLOPS,
    *(f"{part}_time_s" for part in (*_TIMED, "step", "profiled_step", "idle")),
    "saved_bytes",
)
# Every figure of a run, in the order of JSON and CSV. To add one, list it here and work it out in `_figures`.
KEYS = (
    "trainable_params",
    *_FLOPS,
    *(f"{phase}_time_s" for phase in (*PASSES, "optimizer", "step")),
    *(f"{phase}_flops_per_s" for phase in _RATED),
    "samples_per_s",
    *_MEMORY,
    *("tokens_per_s", "mfu", "profiled_step_time_s", "communication_time_s", "idle_time_s"),
    *_OF_THE_SUMMARY,
    *OF_ALL_RANKS,
    *("batch_size", "tokens_per_step", "highest_bytes", "capacity_share"),
)


class ComparedRun(Struct):
    """One run's figures for a step, and their ratios to the baseline's. Both are by the keys in `KEYS`."""

    name: str
    timer: str
    device: str | None
    precision: str | None
    steps: list[int]
    per_step: Figures
    ratio: Figures
    within_spread: list[str]  # keys whose spread within the run overlaps the baseline's
    lower_bounds: list[str]  # keys that miss work with no FLOP formula, or some of the saved tensors
    unequal_batch: list[str]  # keys that depend on the batch, where that is not the baseline's
    fits: bool | None = None
    loss: Loss | None = None
    gpus: int = 1
    nodes: int | None = None  # only a prediction tells
    loss_curve: list[LossPoint] = []

    @property
    def diverged(self) -> bool:
        return self.loss is not None and not self.loss.finite

    @property
    def drawback(self) -> str:
        """What rules the run out, however fast or small it is. Empty if nothing does."""
        if self.fits is False:
            return "does not fit"
        return "loss not finite" if self.diverged else ""


class FailedRun(Struct):
    """A method whose trial gave no summary."""

    name: str
    reason: str


class ComparisonResult(Struct):
    """What a comparison's ``to_dict()`` returns."""

    format_version: int
    baseline: str
    runs: list[ComparedRun]
    failed: list[FailedRun]
    warnings: list[Mismatch]
    layers: list[ComparedLayer]
    operators: list[ComparedOperator]
    kernels: list[ComparedOperator]


def _own_fused_rows(summary: Summary) -> FusedRows:
    return shared_times(summary, lambda name: name).lower_bounds


class RunComparison:
    """Named summaries, in the order given. The baseline is the one named, or else the first that may fit its GPU.

    Attributes:
        runs: Each run's figures, with their ratios.
        others: The indices of all runs but the baseline.
        aligned: The summaries, with the same name for a layer in each.
        failed: The methods whose trials gave no summary.
    """

    @garbage_collection_paused()
    def __init__(
        self, summaries: Mapping[str, Summary], baseline: str | None = None, trials: MethodTrials | None = None
    ) -> None:
        self.summaries = list(summaries.values())
        self.baseline_index = _baseline_index(summaries, baseline)
        self.others = [index for index in range(len(summaries)) if index != self.baseline_index]
        self.baseline_summary = self.summaries[self.baseline_index]
        self.loss_curves = list(map(LossCurve, self.summaries))
        self.runs = [
            _compare_run(name, summary, self.baseline_summary, curve)
            for (name, summary), curve in zip(summaries.items(), self.loss_curves, strict=True)
        ]
        self.baseline = self.runs[self.baseline_index]
        self.baseline.within_spread = []
        self.trials = trials
        self.failed = [FailedRun(name, reason) for name, reason in trials.failures.items()] if trials else []
        self.warnings = [short_run(trials)] if trials else []
        self.warnings += mismatches(summaries)
        self.aligned = align(self.summaries)
        self._absent = [absent_layer(run.layers) for run in self.aligned]
        steps = [len(run.steps) for run in self.summaries]
        operators = [own_rows(run, run.operators) for run in self.summaries]
        kernels = [own_rows(run, run.kernels) for run in self.summaries]
        self.operators = compare_operators(operators, steps, self.baseline_index)
        self.kernels = compare_operators(kernels, steps, self.baseline_index)

    def layers(self, roll_up: RollUp = list, fused_rows: FusedRowsOf = _own_fused_rows) -> list[ComparedLayer]:
        """Each layer's figures in each run.

        `roll_up` folds a run's rows, as by depth. `fused_rows` finds the folded rows whose time is a lower bound.
        """
        tables = [
            LayerTable(
                {row.name: row for row in roll_up(run.layers)},
                len(run.steps),
                fused_rows(run),
                absent,
                run.partial_sizes,
            )
            for run, absent in zip(self.aligned, self._absent, strict=True)
        ]
        return compare_layers(tables, self.baseline_index)

    def result(self, layers: list[ComparedLayer]) -> ComparisonResult:
        """The comparison as plain data, with these rows from `layers`."""
        return ComparisonResult(
            format_version=FORMAT_VERSION,
            baseline=self.baseline.name,
            runs=self.runs,
            failed=self.failed,
            warnings=self.warnings,
            layers=layers,
            operators=self.operators,
            kernels=self.kernels,
        )


def _baseline_index(summaries: Mapping[str, Summary], name: str | None) -> int:
    if name is None:
        return next((index for index, run in enumerate(summaries.values()) if run.memory.fits is not False), 0)
    if name not in summaries:
        raise InputError(f"the baseline {name!r} is none of the runs. Choose from: {', '.join(summaries)}.")
    return list(summaries).index(name)


def _compare_run(name: str, summary: Summary, baseline: Summary, curve: LossCurve) -> ComparedRun:
    ours, theirs = _figures(summary), _figures(baseline)
    ratio = {key: _ratio(value, theirs[key]) for key, value in ours.items()}
    lower_bounds = _lower_bound_keys(summary)
    return ComparedRun(
        name=name,
        timer=summary.timer,
        device=summary.device.name,
        precision=summary.precision,
        steps=summary.steps,
        per_step=ours,
        ratio=ratio,
        within_spread=[key for key in _overlapping(_spreads(summary), _spreads(baseline)) if ratio[key]],
        lower_bounds=[key for key in KEYS if ours[key] and key in lower_bounds],
        unequal_batch=[key for key in _unequal_batch_keys(summary, baseline) if ours[key]],
        fits=summary.memory.fits,
        loss=summary.loss,
        gpus=summary.job.world_size,
        nodes=summary.job.nodes,
        loss_curve=curve.points,
    )


def _unequal_batch_keys(summary: Summary, baseline: Summary) -> list[str]:
    """The keys that have no fair ratio, as the batch is not the baseline's.

    The update time is judged apart, as four steps of 4 samples make the same update as one step of 16.
    """
    keys = list(OF_ONE_BATCH) if batches_differ(summary, baseline) else []
    return [*keys, "update_time_s"] if batches_differ(summary, baseline, per_update=True) else keys


def _ratio(value: float | None, base: float | None) -> float | None:
    return value / base if base and value is not None else None


def _overlapping(ours: Spreads, theirs: Spreads) -> list[str]:
    """The keys whose ranges overlap, so that their ratio may be noise."""
    shared = [key for key in ours if key in theirs]
    return [key for key in shared if ours[key][0] <= theirs[key][1] and theirs[key][0] <= ours[key][1]]


def _lower_bound_keys(summary: Summary) -> set[str]:
    """The keys that miss work with no FLOP formula, or some of the saved tensors."""
    keys = set(summary.partial_sizes)
    for phase in PASSES:
        if not summary.phases[phase].complete:
            keys |= {f"{phase}_flops", f"{phase}_flops_per_s", "total_flops"}
    if not (summary.phases["forward"].complete and summary.phases["backward"].complete):
        keys.add("mfu")
    if not summary.phases["backward"].complete:
        keys |= {f"{kind}_grad_flops" for kind in _GRADIENTS}
    return keys


def _figures(summary: Summary) -> Figures:
    """The run's value for each of `KEYS`."""
    steps, phases = len(summary.steps), summary.phases
    passes = [phases[phase] for phase in PASSES]
    knows_flops = all(cost.flops is not None for cost in passes)
    values: Figures = {
        "trainable_params": summary.trainable_params,
        "total_flops": per_step(add_costs(passes).flops, steps) if knows_flops else None,
        "step_time_s": summary.step_time_s,
        "samples_per_s": summary.samples_per_s,
        "tokens_per_s": summary.tokens_per_s,
        "mfu": summary.mfu,
        "profiled_step_time_s": summary.profiled_step_time_s,
        "idle_time_s": _idle_time_s(summary),
        "batch_size": summary.batch_size,
        "tokens_per_step": summary.tokens_per_step,
        "highest_bytes": summary.memory.highest_bytes,
        "capacity_share": _ratio(summary.memory.highest_bytes, summary.memory.capacity_bytes),
    }
    values |= {key: getattr(summary, key) for key in _OF_THE_SUMMARY}
    values |= {key: getattr(summary.job, rate) for key, rate in OF_ALL_RANKS.items()}
    if summary.update_time_s is None:  # as in a trace, which does not tell whether it accumulates
        values["steps_per_update"] = None
    values |= {f"{phase}_flops": per_step(phases[phase].flops, steps) for phase in PASSES}
    values |= {f"{phase}_time_s": phases[phase].time_per_step_s for phase in _TIMED}
    values |= {f"{phase}_flops_per_s": phases[phase].flops_per_s for phase in _RATED}
    values |= {key: getattr(summary.memory, key) for key in _MEMORY}
    values |= {f"{kind}_grad_flops": per_step(flops, steps) for kind, flops in _gradient_flops(summary).items()}
    return {key: values[key] for key in KEYS}


def _gradient_flops(summary: Summary) -> dict[str, int | None]:
    """Where no gradient is told apart, as in compiled code, those of inputs and of weights are unknown, not 0."""
    flops = {kind: getattr(summary.gradients, f"{kind}_flops", None) for kind in _GRADIENTS}
    if flops["unsplit"] and not flops["input"] and not flops["weight"]:
        flops["input"] = flops["weight"] = None
    return flops


def _idle_time_s(summary: Summary) -> float | None:
    """The part of a recorded step in which the device ran nothing."""
    if summary.profiled_step_time_s is None or summary.device.busy_s is None:
        return None
    return max(0.0, summary.profiled_step_time_s - summary.device.busy_s / len(summary.steps))


def _spreads(summary: Summary) -> Spreads:
    """The lowest and highest value within the run, for times and for the rates that follow from them.

    The step time is a mean of many steps, so it is judged by stretches of them where the run has a history.
    """
    if not measures_of(summary.timer).ran:
        return {}
    spreads = {f"{phase}_time_s": spread for phase in _TIMED if (spread := summary.phases[phase].time_range_s)}
    if of_the_step := summary.history.step_time_spread_s if summary.history else summary.step_time_range_s:
        low, high = spreads["step_time_s"] = of_the_step
        spreads["update_time_s"] = (low * summary.steps_per_update, high * summary.steps_per_update)
    figures = _figures(summary)
    for rate, time in _TIME_OF_RATE.items():
        work = (figures[rate] or 0) * (figures[time] or 0)
        if work and time in spreads and spreads[time][0]:
            spreads[rate] = (work / spreads[time][1], work / spreads[time][0])
    return spreads
