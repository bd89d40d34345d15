"""Saved profiles with figures that a test chooses, and the command line."""

import json
from pathlib import Path

from lightning_gpuprof.cli import main
from lightning_gpuprof.formats.saved_profile import Writer
from lightning_gpuprof.schema.compiled import join_layers
from lightning_gpuprof.schema.records import Cycle, Header, Layer, Model, Step, Work

MS = 1_000_000
GIGA = 10**9
H100 = "NVIDIA H100 80GB HBM3"
BLOCK = {"": "Net", "block": "Block", "block.up": "Linear", "block.act": "GELU", "block.norm": "Norm", "head": "Linear"}
AWKWARD = [
    "</script><script>ran=1</script>",
    "<img src=x onerror='ran=1'>",
    '"><b id="injected">',
    "<!--<script>",
    "=1+1",
    "a|b *c* [d](e) {{ 7*7 }}",
    "\x1b[2Jline\nbreak",
]


def saved(
    folder,
    layers=("a", "b"),
    *,
    times_ms=(10, 12),
    cycles_ms=(30, 31, 32),
    scale=1,
    passes=("forward", "backward"),
    shape=(4, 8),
    uncounted=0,
    **header,
):
    """In each step, layer i (from 1) has i GFLOP forward and twice that backward, i MB moved and i kB saved.

    `layers` are names, or map names to types. `times_ms` holds each step's time for one layer and pass.
    """
    types = layers if isinstance(layers, dict) else dict.fromkeys(layers, "Linear")
    settings = {"name": Path(folder).name, "timer": "kernels", "device": H100, "gpu": True, "precision": "bf16-mixed"}
    writer = Writer(Path(folder), Header(1, **settings | header))
    writer.write(Model({name: Layer(kind, 10, 10, 40, 40, 80) for name, kind in types.items()}))
    for number, time_ms in enumerate(times_ms):
        step = Step(number, timed=time_ms is not None, updates=1, samples=shape[0], input_shapes=[list(shape)])
        step.layer_calls = dict.fromkeys(types, 1)
        step.saved_bytes = {name: 1000 * index for index, name in enumerate(types, 1)}
        for phase in passes:
            step.layers[phase] = {}
            for index, name in enumerate(types, 1):
                flops, time_ns = scale * index * GIGA * (2 if phase == "backward" else 1), int((time_ms or 0) * MS)
                work = Work(
                    flops, time_ns, counted_ns=time_ns, kernels=1, moved_bytes=index * 10**6, uncounted=uncounted
                )
                work.dtype_flops = {"bfloat16": flops}
                step.layers[phase][name] = work
        step.kernels = {"forward": {name: Work(time_ns=MS, kernels=1) for name in list(types)[:20]}}
        writer.write(step)
    writer.write(*(Cycle(100 + index, 1, int(time * MS)) for index, time in enumerate(cycles_ms)))
    return str(folder)


def estimated(folder, layers=("a", "b"), **options):
    return saved(folder, layers, times_ms=[None], cycles_ms=[], timer="none", device=None, gpu=False, **options)


def block_run(name, forward_ms, fused_ms=()):
    """One step of the model `BLOCK`. `fused_ms` has the layers that each fused kernel serves, with its time."""
    writer = Writer(Path(name), Header(1, name=name, timer="kernels", gpu=True))
    step = Step(0, layer_calls=dict.fromkeys(BLOCK, 1))
    step.layers["forward"] = {layer: Work(time_ns=time * MS, kernels=1) for layer, time in forward_ms.items()}
    step.fused["forward"] = {join_layers(layers): Work(time_ns=time * MS) for layers, time in fused_ms}
    writer.write(Model({layer: Layer(kind) for layer, kind in BLOCK.items()}), step)
    return name


def fused_run():
    fused = [(["block.act", "block.norm"], 3), (["block.norm", "head"], 2)]
    return block_run("compiled", {"": 2, "block": 3, "block.up": 9, "head": 4}, fused)


def trace_of(path, kernels, step_ms):
    """A torch.profiler trace of one step. Each of `kernels` is (operator, kernel, start, duration), in milliseconds."""

    def event(category, name, start, duration, **args):
        where = {"pid": 0, "tid": 7} if category == "kernel" else {"pid": 1, "tid": 1}
        return {
            "ph": "X",
            "cat": category,
            "name": name,
            "ts": start * 1000,
            "dur": duration * 1000,
            "args": args,
        } | where

    events = [event("user_annotation", "ProfilerStep#1", 0, step_ms)]
    for index, (operator, kernel, start, duration) in enumerate(kernels, 1):
        events.append(event("cpu_op", operator, start - 0.03, 0.03))
        events.append(event("cuda_runtime", "cudaLaunchKernel", start - 0.02, 0.01, correlation=index))
        events.append(event("kernel", kernel, start, duration, correlation=index))
    Path(path).write_text(json.dumps({"traceEvents": events}))
    return str(path)


def command(capsys, *arguments):
    """The exit code, standard output and standard error."""
    capsys.readouterr()
    code = main([str(argument) for argument in arguments])
    return code, *capsys.readouterr()
