"""``lightning-gpuprof ncu``."""

import argparse
from pathlib import Path
from typing import Any

from lightning_gpuprof.cli import output
from lightning_gpuprof.nsight.ncu.command import PHASES


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "ncu",
        help="run a command under Nsight Compute, and set the GPU's own FLOP and byte counts beside ours",
        epilog="Example: lightning-gpuprof ncu --steps 10 --phase backward --layer model.fc -- python train.py",
    )
    add = parser.add_argument
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="the unchanged training command")
    add("--steps", metavar="S", help="such as 10 or 10-12; ncu is slow, so one is best")
    add("--dirpath", metavar="DIR", help="where to save (default: gpuprof)")
    add("--dry-run", action="store_true", help="print the command and stop")
    add("--phase", action="append", default=[], choices=PHASES, help="only this phase; repeatable")
    add("--layer", action="append", default=[], metavar="NAME", help="only this layer and those inside it; repeatable")
    add("--range", action="append", default=[], metavar="NAME", help="only this range of your own; repeatable")
    add("--rank", metavar="R", help="the one rank to measure (default: 0)")
    add(
        "--replay-mode",
        choices=("kernel", "application"),
        default="kernel",
        help="application runs the whole program several times, so it writes its files again (default: kernel)",
    )
    add("--clock-control", choices=("none", "base", "boost"), default="none", help="lock GPU clocks (default: none)")
    add("--ncu-args", default="", metavar="FLAGS", help="more flags for ncu: --ncu-args='--set full'")
    add("--show", type=Path, metavar="PATH", help="run nothing: show a finished run's folder, or any .ncu-rep")
    add("--format", choices=("table", "json", "markdown"), default="table", help="of --show")
    add("--top", type=output.whole_number, metavar="N", help="rows in the layer table; 0 shows all")
    return parser


def run(arguments: argparse.Namespace) -> int:
    from lightning_gpuprof.cli.ncu import measure

    return measure._carry_out(arguments)
