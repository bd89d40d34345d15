"""``lightning-gpuprof report``."""

import argparse
from typing import Any

from lightning_gpuprof.cli import output
from lightning_gpuprof.reports import render_run
from lightning_gpuprof.result import depth_of, load, summary_of


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "report",
        help="show a saved profile, a torch.profiler trace or an Nsight Systems report",
        epilog="Example: lightning-gpuprof report lightning_logs/version_0/gpuprof --by type",
    )
    parser.add_argument("path", metavar="PATH", help="a file, a folder of ranks, or a folder of runs (the newest)")
    output.add_flags(parser)
    parser.add_argument("--rank", type=int, metavar="R", help="the rank to show in detail; default: the lowest")
    parser.add_argument("--peak-tflops", metavar="X", help="the peak behind utilisation figures")
    return parser


def run(arguments: argparse.Namespace) -> int:
    profile = load(arguments.path, rank=arguments.rank, peak_tflops=arguments.peak_tflops)
    form = output.format_of(arguments)
    view = output.view_of(arguments, default_depth=None if form == "csv" else depth_of(profile))
    output.write(render_run(summary_of(profile), form, view), arguments)
    return 0
