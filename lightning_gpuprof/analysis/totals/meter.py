"""From saved work to the costs of a summary."""

from lightning_gpuprof.analysis.flops.known_gpus import Peaks, peaks_of
from lightning_gpuprof.analysis.totals.rank_run import RankRun, known_flops
from lightning_gpuprof.schema.records import Work
from lightning_gpuprof.schema.summary import Cost


def executed_by_dtype(work: Work) -> dict[str, int]:
    return {dtype: flops - work.skipped_flops.get(dtype, 0) for dtype, flops in work.dtype_flops.items()}


class CostCalculator:
    """Turns one run's work into costs, and leaves unknown what its timer cannot tell."""

    def __init__(self, run: RankRun) -> None:
        header, measures, summed = run.header, run.measures, run.tally.sum
        self.peaks = peaks_of(header.device, header.peak_tflops)
        if header.peak_flops_per_s is not None and not header.peak_tflops:
            self.peaks = Peaks(header.peak_flops_per_s, header.peak_bytes_per_s)
        self.timed = bool(run.timed.steps)
        self.gives_rates = run.gives_rates
        has_operator_times = any(work.counted_ns for rows in summed.operators.values() for work in rows.values())
        self._times_operators = (self.timed and measures.operators) or has_operator_times
        self._counts_kernels = self.timed and (measures.kernels or not header.gpu)
        self._sees_allocations = bool(summed.peak_bytes)
        self._nothing = self._cost(Work())

    def cost(self, work: Work | None) -> Cost:
        return self._nothing if work is None else self._cost(work)

    def seconds(self, time_ns: int | None) -> float | None:
        return time_ns / 1e9 if time_ns is not None and self.timed else None

    def ideal_time_s(self, work: Work) -> float | None:
        """How long the executed FLOPs take with each dtype at its peak."""
        return self.peaks.ideal_time_s(executed_by_dtype(work))

    def _cost(self, work: Work) -> Cost:
        flops, time_s = known_flops(work), self.seconds(work.time_ns)
        rate = share = None
        if flops is not None and time_s and self.gives_rates:
            rate = flops / time_s
            ideal_s = self.ideal_time_s(work)
            share = ideal_s / time_s if ideal_s else None
        knows_bytes = flops == 0 or (flops is not None and work.moved_bytes > 0)
        return Cost(
            flops=flops,
            executed_flops=None if flops is None else flops - sum(work.skipped_flops.values()),
            time_s=time_s,
            flops_per_s=rate,
            counted_time_s=work.counted_ns / 1e9 if self._times_operators else None,
            kernels=work.kernels if self._counts_kernels else None,
            complete=not (work.uncounted or work.unknown),
            peak_share=share,
            moved_bytes=work.moved_bytes if knows_bytes else None,
            net_bytes=work.net_bytes if self._sees_allocations else None,
            bound=max(work.bound_ns, key=work.bound_ns.__getitem__) if work.bound_ns else None,
        )
