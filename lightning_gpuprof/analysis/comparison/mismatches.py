"""What makes runs hard to compare: batches and settings that differ, and figures that a run lacks."""

from collections.abc import Callable, Iterator, Mapping
from math import isclose
from typing import NamedTuple

from msgspec import Struct

from lightning_gpuprof.schema.records import CUPTI_IN_STEP_TIME
from lightning_gpuprof.schema.summary import Summary
from lightning_gpuprof.schema.timers import measures_of
from lightning_gpuprof.units import percent, plural, scaled

LIKE_TOKENS_WITHIN = 0.1  # sequences vary in length, and two runs may draw different ones

LIKE_PADDING_WITHIN = 0.05  # of the tokens
_LIKE_WORK_RATIO = 1.25  # adapters add less than this to forward's FLOPs
# The notes of a run that also matter in a comparison, by their ids.
_CAVEATS = {
    "partial": "Ended inside the selected steps",
    "no-update": "No optimizer update was recorded, so its time and state are missing",
    "compiled": "A compiled region is one row, so the rows below it are empty",
    "cuda-graphs": "A CUDA graph is one row, so the rows below it are empty",
    "fused": "Fused kernels are timed in a layer above those that they serve, so compare these layers together",
    CUPTI_IN_STEP_TIME: "The step time and its rates are of steps with CUPTI attached, which slows each launch",
    "host-time-only": "Times are the host's, though the work ran on a GPU",
}


class Mismatch(Struct):
    """A warning in a comparison."""

    id: str
    message: str


class MethodTrials(NamedTuple):
    """Says that the runs are short trials of one script, each with another way to fine-tune."""

    steps: int  # of each trial
    failures: dict[str, str]  # a method's name -> a sentence on why its trial failed, hung or ran out of memory


class _RunSetting(NamedTuple):
    """A setting that gets a warning where the runs differ in it."""

    name: str
    read: Callable[[Summary], object]  # None or empty where it is unknown, which is no difference
    consequence: str


def _timed_device(summary: Summary) -> str | None:
    return summary.device.name if measures_of(summary.timer).times else None


def _input_shapes(summary: Summary) -> str:
    return ", ".join("x".join(map(str, shape)) or "scalar" for shape in summary.input_shapes)


_SETTINGS = (
    _RunSetting("device", _timed_device, "Times and rates compare the hardware too."),
    _RunSetting("timer", lambda run: run.timer, "Their times do not measure the same thing; compare FLOPs and memory."),
    _RunSetting("precision", lambda run: run.precision, "That alone can change times and memory."),
    _RunSetting("input shape", _input_shapes, "Their steps may do different amounts of work."),
    _RunSetting("stage", lambda run: run.stage, "Their steps do different kinds of work."),
    _RunSetting("number of ranks", lambda run: run.job.world_size, "A figure is one rank's, unless it says all ranks."),
)


def mismatches(summaries: Mapping[str, Summary]) -> Iterator[Mismatch]:
    """The warnings for these named runs, starting with what rules a run out."""
    if names := [name for name, run in summaries.items() if run.memory.fits is False]:
        yield Mismatch(
            "does-not-fit",
            f"The GPU has too little memory for: {', '.join(names)}. Such a run cannot train as it is, so its speed "
            "is no reason to choose it.",
        )
    if names := [name for name, run in summaries.items() if run.loss and not run.loss.finite]:
        yield Mismatch(
            "loss-not-finite",
            f"The loss was NaN or infinite in: {', '.join(names)}. Such a run may have learnt nothing, so its speed "
            "and memory are no reason to choose it.",
        )
    yield from _unknown_batches(summaries)
    yield from _padding(summaries)
    for setting in _SETTINGS:
        names_by_value: dict[object, list[str]] = {}
        for name, summary in summaries.items():
            if value := setting.read(summary):
                names_by_value.setdefault(value, []).append(name)
        if len(names_by_value) > 1:
            yield _difference(setting, names_by_value)
    for key, message in _CAVEATS.items():
        names = [name for name, run in summaries.items() if any(finding.id == key for finding in run.findings)]
        if names:
            yield Mismatch(key, f"{message}: {', '.join(names)}.")


def short_run(trials: MethodTrials) -> Mismatch:
    """The warning of every comparison of methods."""
    return Mismatch(
        "short-run",
        f"A short run of {plural(trials.steps, 'step')} at the script's one learning rate names no winner, as adapters "
        "and heads usually want a higher one than full fine-tuning. The speed and memory carry over to a long run; the "
        "loss curves only show whether each method learns.",
    )


def _unknown_batches(summaries: Mapping[str, Summary]) -> Iterator[Mismatch]:
    """A trace does not tell its batch, so only its FLOPs can show that it may be another."""
    forward = {name: (run.phases["forward"].flops or 0, len(run.steps)) for name, run in summaries.items()}
    flops = {name: total / steps for name, (total, steps) in forward.items() if total}
    unknown = [name for name in flops if summaries[name].batch_size is None]
    if unknown and max(flops.values()) > _LIKE_WORK_RATIO * min(flops.values()):
        values = "; ".join(f"{scaled(value)} ({name})" for name, value in flops.items())
        yield Mismatch(
            "unknown-batch",
            f"The runs differ in the forward FLOPs that could be counted: {values}. The batch is unknown in: "
            f"{', '.join(unknown)}. If the batches differ, the shorter step need not be the faster run.",
        )


def _padding(summaries: Mapping[str, Summary]) -> Iterator[Mismatch]:
    shares = {name: run.padding_share for name, run in summaries.items() if run.tokens_per_s and run.history}
    padded = [share or 0 for share in shares.values()]
    if padded and max(padded) - min(padded) > LIKE_PADDING_WITHIN:
        values = "; ".join(
            f"{'no mask' if share is None else percent(share)} ({name})" for name, share in shares.items()
        )
        yield Mismatch(
            "padding",
            f"The runs differ in padding: {values}. Tokens/s, FLOP/s and MFU count padding as work; compare tokens/s "
            "without it, or samples/s.",
        )


def _difference(setting: _RunSetting, names_by_value: dict[object, list[str]]) -> Mismatch:
    values = "; ".join(f"{value} ({', '.join(names)})" for value, names in names_by_value.items())
    consequence = setting.consequence
    if setting.name == "timer" and len([timer for timer in names_by_value if measures_of(str(timer)).times]) == 1:
        consequence = "An estimate with no device has no times."
    elif setting.name == "timer" and any(measures_of(str(timer)).predicts for timer in names_by_value):
        consequence = "A prediction is no measurement: a difference within its error means nothing."
    return Mismatch(setting.name.replace(" ", "-"), f"The runs differ in {setting.name}: {values}. {consequence}")


def batches_differ(one: Summary, other: Summary, *, per_update: bool = False) -> bool:
    """Whether two runs' steps take different batches, so that a ratio of their times says nothing of their speed.

    Batches differ in their samples, or in their tokens without padding. What a run does not tell is no difference. With
    `per_update`, whole updates are compared.
    """
    ours, theirs = (run.steps_per_update if per_update else 1 for run in (one, other))
    if one.batch_size and other.batch_size and ours * one.batch_size != theirs * other.batch_size:
        return True
    tokens = ours * _unpadded_tokens(one), theirs * _unpadded_tokens(other)
    return all(tokens) and not isclose(*tokens, rel_tol=LIKE_TOKENS_WITHIN)


def is_like_for_like(one: Summary, other: Summary) -> bool:
    """Whether nothing in their device, precision or batch is known to set the times of their layers apart."""
    settings = ((one.device.name, other.device.name), (one.precision, other.precision))
    return all(None in pair or pair[0] == pair[1] for pair in settings) and not batches_differ(one, other)


def _unpadded_tokens(run: Summary) -> float:
    return (run.tokens_per_step or 0) * (1 - (run.padding_share or 0))
