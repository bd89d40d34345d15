"""What a reader must know about the rows of compiled code."""

from collections.abc import Iterator, Sequence

from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.summary import Summary

_NAMES_SHOWN = 3
_FOR_A_LIVE_RUN = (
    "For a row for each layer, use the default back end, Inductor, and start the profiler before the model's first "
    "call, or call torch.compiler.reset() as it starts. Otherwise compile blocks one by one."
)
_FOR_A_TRACE = "Profile the run with GPUProfiler or profile() to get a row for each layer."


def on_compiled_code(summary: Summary, run: RankRun) -> Iterator[tuple[str, str]]:
    summed = run.tally.sum
    if summed.compiled:
        remedy = _FOR_A_LIVE_RUN if run.model.layers else _FOR_A_TRACE
        yield "compiled", f"A compiled region is one row here: {_listed(summed.compiled)}. {remedy}"
    if any(entry.time_s for entry in summary.fused):
        yield (
            "fused",
            "A compiled kernel that serves several layers is timed in the layer that holds them all. The times of "
            "those layers themselves are lower bounds, and their rates upper bounds.",
        )
    if summed.unsplit_replays:
        if run.measures.kernels and run.measures.operators:
            cause = "its kernels could not be matched with the launches that it captured"
        else:
            cause = "only the kernels timer sees into a replay"
        yield (
            "cuda-graphs",
            f"The FLOPs and time of a whole CUDA graph are in the row of {_listed(summed.unsplit_replays)}, "
            f"as {cause}. For a row for each layer, profile once without CUDA graphs: they run the same kernels.",
        )


def _listed(rows: Sequence[str]) -> str:
    names = ", ".join(name or "(root)" for name in rows[:_NAMES_SHOWN])
    return names + (" and others" if len(rows) > _NAMES_SHOWN else "")
