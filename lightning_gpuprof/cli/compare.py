"""``lightning-gpuprof compare``."""

import argparse
import os
from typing import Any

from lightning_gpuprof.analysis.side_by_side.gates import Verdict, judge, parse_gate
from lightning_gpuprof.analysis.side_by_side.ratios import SideBySide
from lightning_gpuprof.cli import output, streams
from lightning_gpuprof.comparison import named_summaries
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.reports import render_comparison


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "compare",
        help="put runs side by side, with ratios to a baseline",
        epilog="Example: lightning-gpuprof compare full=runs/a lora=runs/b --fail-above step_time_s=1.10",
    )
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="two or more runs, the baseline first; NAME=PATH names one"
    )
    output.add_flags(parser)
    parser.add_argument(
        "--baseline", metavar="NAME", help="default: the first run; without a gate, the first that fits its GPU"
    )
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
    summaries = named_summaries([_named(path) for path in arguments.paths])
    baseline = arguments.baseline
    if gates and baseline is None:  # a gate must not turn round on the day that its first run stops fitting
        baseline = next(iter(summaries))
    comparison = SideBySide(summaries, baseline)
    verdicts = list(judge(comparison, gates))
    failed = any(verdict.outcome == "failed" for verdict in verdicts)
    form = output.format_of(arguments)
    try:
        output.write(render_comparison(comparison, form, output.view_of(arguments)), arguments)
    except InputError as error:
        if not failed:
            raise
        streams.tell(str(error))  # the failed gate decides the exit code
    if form == "csv":  # it has no place for them
        for warning in comparison.warnings:
            streams.tell(warning.message, lead="Warning: ")
    if not failed:
        _refuse_unknown(verdicts)
    for verdict in verdicts:
        streams.tell(f"{verdict.message}.", lead=f"Gate {verdict.outcome}: ")
    return 1 if failed else 0


def _refuse_unknown(verdicts: list[Verdict]) -> None:
    unknown = dict.fromkeys(verdict.message for verdict in verdicts if verdict.outcome == "unknown")
    if unknown:
        raise InputError(f"cannot check --fail-above: {'; '.join(unknown)}. Gate on a figure that all the runs have.")


def _named(argument: str) -> tuple[str | None, str]:
    """A path wins over NAME=PATH, since sweeps make folders such as lr=0.1."""
    name, _, path = argument.partition("=")
    is_named = name and path and os.sep not in name and not os.path.exists(argument)
    return (name, path) if is_named else (None, argument)
