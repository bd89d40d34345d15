"""Rules for torch.compile: functions that it compiles again and again, and graphs that it has to break.

Neither has a saving. The step time leaves out the steps that compile, and only the compiler knows what it would fuse.
The events come from Dynamo's own record, so those before the recorded steps count too.
"""

from collections.abc import Iterator

from lightning_gpuprof.analysis.findings.evidence import also_at
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.diagnosis import CompileEvent
from lightning_gpuprof.schema.summary import Finding

_REPEATS = 2  # one recompilation is how Dynamo learns that a size varies, or meets evaluation


def recompiles(run: RankRun) -> Iterator[Finding]:
    """``recompiles``: a function is compiled again and again, or has reached Dynamo's limit."""
    events = [event for event in run.summed.compile_events if event.kind == "recompile" and _needs_advice(event, run)]
    if not events:
        return
    worst = max(events, key=lambda event: (event.at_limit, event.count))
    how_often = "once" if worst.count == 1 else f"{worst.count} times"
    sentences = [
        f"torch.compile has compiled {worst.function}() again {how_often}, because this guard failed: {worst.reason}."
    ]
    if worst.at_limit:
        sentences.append("It has reached its limit, so new cases run uncompiled.")
    if _is_of_a_shape(worst):
        sentences.append("Pad to a few fixed shapes, or compile with dynamic=True.")
    elif worst.in_library:
        sentences.append(
            "That code is a library's: if the value has few cases, raise torch._dynamo.config.recompile_limit."
        )
    else:
        sentences.append("Keep that value constant, pass it as a tensor, or use it outside the compiled code.")
    yield Finding("recompiles", " ".join(sentences), layer=worst.layer, source=worst.source)


def _is_of_a_shape(event: CompileEvent) -> bool:
    return "size" in event.reason or "stride" in event.reason


def _needs_advice(event: CompileEvent, run: RankRun) -> bool:
    """A few shapes that were each compiled early on need none, as they are what the advice would lead to."""
    if event.at_limit:
        return True
    if event.count < _REPEATS:
        return False
    return _still_compiles(run) if _is_of_a_shape(event) else not event.in_library


def _still_compiles(run: RankRun) -> bool:
    """Whether a recorded step compiled, or one in the later half of the run."""
    later = run.periods[len(run.periods) // 2 :]
    return run.has_note("compiling") or any("compilation" in (period.unusual_steps or {}) for period in later)


def graph_breaks(run: RankRun) -> Iterator[Finding]:
    """``graph-breaks``: the user's code makes Dynamo split its graph."""
    breaks = [event for event in run.summed.compile_events if event.kind == "break" and not event.in_library]
    if not breaks:
        return
    first, *others = sorted(breaks, key=lambda event: (event.source is None, event.layer is None))
    places = f" in {len(breaks)} places, first" if others else ""
    message = (
        f"torch.compile breaks its graph{places} in {first.function}(): {first.reason.rstrip('.')}. Nothing is fused "
        "across a break. Move that call out of the compiled code; TORCH_LOGS=graph_breaks shows Dynamo's hints."
    )
    message += also_at([event.source for event in (first, *others)])
    yield Finding("graph-breaks", message, layer=first.layer, source=first.source)
