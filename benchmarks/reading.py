"""Reading traces: beside json.load and HolisticTraceAnalysis, and as they grow.

Each variant has a fresh process, and its imports are left out. The larger inputs repeat the trace 10 and 30 times.
"""

import gzip
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import ProcessUsage, Result, in_fresh_process, interleaved, megabytes, ratio
from tests.support.reference import SHARED

TRACE = SHARED / "traces/a100_recsys_8rank_train.json.gz"
PEERS = os.environ.get("PEERS_PYTHON")


def ours(path: Path) -> ProcessUsage:
    return in_fresh_process("from lightning_gpuprof import load", f"load({str(path)!r}).to_dict()")


def holistic(folder: str) -> ProcessUsage:
    return in_fresh_process(
        "from hta.trace_analysis import TraceAnalysis",
        f"analysis = TraceAnalysis(trace_dir={folder!r}, include_last_profiler_step=True)\n"
        "analysis.get_temporal_breakdown(visualize=False)\nanalysis.get_gpu_kernel_breakdown(visualize=False)",
        str(PEERS),
    )


def repeated(times: int, path: Path) -> int:
    """Write the trace so many times over, one after the other. Returns its unpacked size."""
    events = json.loads(gzip.decompress(TRACE.read_bytes()))["traceEvents"]
    timed = [event["ts"] for event in events if event["ph"] == "X"]
    period = max(timed) - min(timed) + 10**6
    with gzip.open(path, "wb", compresslevel=1) as file:
        for copy in range(times):
            for event in events:
                event["ts"] += period
                for key in {"correlation", "Sequence number"} & event.get("args", {}).keys():
                    event["args"][key] += 10**7
                if event["name"].startswith("ProfilerStep#"):
                    event["name"] = f"ProfilerStep#{int(event['name'].partition('#')[2]) + 100}"
            file.write(b"," if copy else b'{"traceEvents": [')
            file.write(json.dumps(events).replace(', "', ',\n   "').encode()[1:-1])
        file.write(b"]}")
        return file.tell()


def run() -> Iterator[Result]:
    if not TRACE.exists():
        print(f"skipped: needs {TRACE.name} (set GPUPROF_TEST_DATA)")
        return
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(TRACE, folder)
        variants = {
            "ours": lambda: ours(TRACE),
            "json": lambda: in_fresh_process("import gzip", f"json.load(gzip.open({str(TRACE)!r}))"),
        }
        usage = interleaved(variants | ({"holistic": lambda: holistic(folder)} if PEERS else {}), rounds=7)
        times = {name: [it.time_s for it in values] for name, values in usage.items()}
        peaks = {name: [it.peak_bytes for it in values] for name, values in usage.items()}
        yield ratio("load and summary / json.load", times["ours"], times["json"], 1.0)
        if PEERS:
            yield ratio("load and summary / HolisticTraceAnalysis, time", times["ours"], times["holistic"], 0.15)
            yield megabytes("load and summary / HolisticTraceAnalysis, memory", peaks["ours"], peaks["holistic"], 0.6)
        paths = {copies: Path(folder, f"{copies}.json.gz") for copies in (1, 10, 30)}
        sizes = {copies: repeated(copies, path) for copies, path in paths.items()}
        large = interleaved({str(copies): lambda path=path: ours(path) for copies, path in paths.items()}, 3, warm_up=0)
        for copies in (10, 30):
            each = [it.time_s / copies for it in large[str(copies)]]
            yield ratio(
                f"{copies} times the trace: time for each copy / once", each, [it.time_s for it in large["1"]], None
            )
            peak = [it.peak_bytes for it in large[str(copies)]]
            yield megabytes(f"{copies} times the trace: peak memory / unpacked size", peak, [sizes[copies]], 1.0)
