"""``lightning-gpuprof compare``."""

import argparse
import os
import sys
from typing import Any

from lightning_gpuprof.analysis.side_by_side.gates import judge, parse_gate
from lightning_gpuprof.cli import output
from lightning_gpuprof.comparison import compare_named
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.reports import render_comparison
from lightning_gpuprof.reports.text.cells import printable


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "compare",
        help="put runs side by side, with ratios to the first",
        epilog="Example: lightning-gpuprof compare full=runs/a lora=runs/b --fail-above step_time_s=1.10",
    )
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="two or more runs, the baseline first; NAME=PATH names one"
    )
    output.add_flags(parser)
    parser.add_argument(
        "--fail-above",
        action="append",
        default=[],
        metavar="KEY=RATIO",
        help="exit with 1 if a run's ratio to the baseline is higher, and with 2 if it is unknown; can be repeated",
    )
    return parser


def run(arguments: argparse.Namespace) -> int:
    gates = [parse_gate(text) for flag in arguments.fail_above for text in flag.split(",")]
    runs = compare_named([_named(path) for path in arguments.paths])._runs
    form = output.format_of(arguments)
    output.write(render_comparison(runs, form, output.view_of(arguments)), arguments)
    sys.stdout.flush()  # the verdicts come last in a log of both streams
    if form == "csv":  # it has no place for them
        for warning in runs.warnings:
            _say(f"Warning: {warning.message}")
    verdicts = list(judge(runs.runs, gates))
    unknown = "; ".join(dict.fromkeys(message for outcome, message in verdicts if outcome == "unknown"))
    failed = any(outcome == "failed" for outcome, _ in verdicts)
    if unknown and not failed:
        raise InputError(f"cannot check --fail-above: {unknown}. Gate on a figure that all the runs have.")
    for outcome, message in verdicts:
        _say(f"Gate {outcome}: {message}.")
    return int(failed)


def _named(argument: str) -> tuple[str | None, str]:
    """A path wins over NAME=PATH, since sweeps make folders such as lr=0.1."""
    name, _, path = argument.partition("=")
    named = name and path and os.sep not in name and not os.path.exists(argument)
    return (name, path) if named else (None, argument)


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr)
