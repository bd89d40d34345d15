"""The rule for batches that are largely padding."""

from collections.abc import Iterator

from lightning_gpuprof.analysis.findings.evidence import busy_s, has_compiled_code
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.records import PASSES
from lightning_gpuprof.schema.summary import Finding, Summary
from lightning_gpuprof.units import percent, scaled

_NOTABLE_SHARE = 0.25
_PACKING = (
    "pack several into each row, with an attention that keeps them apart (TRL's packing=True and FlashAttention)."
)


def padding(summary: Summary, run: RankRun) -> Iterator[Finding]:
    """``padding``: the attention mask hides much of each batch."""
    share = summary.padding_share
    if share is None or share < _NOTABLE_SHARE:
        return
    rates = ""
    if summary.tokens_per_s and summary.unpadded_tokens_per_s:
        rates = f": of {scaled(summary.tokens_per_s)} tokens/s, {scaled(summary.unpadded_tokens_per_s)} are real"
    saves_s = _saves_s(summary, run, share)
    yield Finding("padding", f"Padding fills {percent(share)} of the batches{rates}. {_advice(run)}", saves_s=saves_s)


def _advice(run: RankRun) -> str:
    loads = [cycle.load for cycle in run.cycles] + [step.load for step in run.steps]
    lengths = {load.size / load.samples for load in loads if load and load.size and load.samples}
    if len(lengths) > 1:  # each batch is as long as its longest sample already
        return f"Batch samples of like length together, or {_PACKING}"
    shapes = " With compiled code, pad_to_multiple_of keeps the shapes few." if has_compiled_code(run) else ""
    return (
        'Pad each batch only to its longest sample (padding="longest" in the collator, not "max_length"), batch '
        f"samples of like length together, or {_PACKING}{shapes}"
    )


def _saves_s(summary: Summary, run: RankRun, share: float) -> float | None:
    """The time saved without padding. The passes shrink with the length of the rows, and attention with its square."""
    busy, phases_s = busy_s(summary), {phase: cost.time_per_step_s or 0 for phase, cost in summary.phases.items()}
    if not busy or not any(phases_s.values()):
        return None
    passes_s = busy * sum(phases_s[phase] for phase in PASSES) / sum(phases_s.values())
    flops = sum(step.flops for step in run.steps)
    attention_share = sum(step.attention_flops for step in run.steps) / flops if flops else 0
    return passes_s * (1 - (1 - share) * (1 - attention_share * share))
