"""torch.profiler traces from events that a test lays out. Times are microseconds."""

import json

from lightning_gpuprof import load


def event(category, name, start, end, thread=1, **args):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": 1,
        "tid": thread,
        "ts": start,
        "dur": end - start,
        "args": args,
    }


def kernel(launched, start, end, name="kernel"):
    """Launched in the microsecond before `launched`."""
    launch = event("cuda_runtime", "cudaLaunchKernel", launched - 1, launched, correlation=launched)
    return [launch, event("kernel", name, start, end, thread=7, correlation=launched)]


def item(start, end, **args):
    return [
        event("cpu_op", "aten::item", start, end),
        event("cpu_op", "aten::_local_scalar_dense", start, end, **args),
        event("cuda_runtime", "cudaStreamSynchronize", start, end),
    ]


def summary_of(events, step_us, steps=1):
    marks = [event("user_annotation", f"ProfilerStep#{n + 1}", n * step_us, (n + 1) * step_us) for n in range(steps)]
    with open("trace.json", "w") as file:
        json.dump({"traceEvents": [*marks, *events], "deviceProperties": [{"name": "NVIDIA A100-SXM4-40GB"}]}, file)
    return load("trace.json").to_dict()
