"""``lightning-gpuprof report``."""

import argparse
from typing import Any

from lightning_gpuprof.cli import output, parsing
from lightning_gpuprof.reports import render_run
from lightning_gpuprof.result import depth_of, load, summary_of


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser = parsing.add_command(
        commands,
        "report",
        help="show a saved profile, a torch.profiler trace or an Nsight Systems report",
        usage="%(prog)s [options] PATH",
        description="Show a saved profile again, or make the same report from a torch.profiler trace or an Nsight "
        "Systems report. This needs no GPU.",
        examples=["gpuprof", "gpuprof --by type", "trace.json -o report.html"],
    )
    add = parser.add_argument
    add("path", metavar="PATH", help="a file, one run's folder, or a folder of runs, of which the newest is shown")
    output.add_flags(parser)
    add("--rank", type=int, metavar="R", help="the rank to show in detail (default: the lowest)")
    add("--peak-tflops", metavar="X", help="the GPU's peak in TFLOP/s, for MFU (default: from our table of GPUs)")
    return parser


def run(arguments: argparse.Namespace) -> int:
    profile = load(arguments.path, rank=arguments.rank, peak_tflops=arguments.peak_tflops)
    form = output.format_of(arguments)
    view = output.view_of(arguments, default_depth=None if form == "csv" else depth_of(profile))
    output.write(render_run(summary_of(profile), form, view), arguments)
    return 0
