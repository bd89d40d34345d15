"""``lightning-gpuprof compare``."""

import argparse
import os
import shutil
from typing import Any

from lightning_gpuprof.analysis.comparison.gates import GateVerdict, judge, parse_gate
from lightning_gpuprof.analysis.comparison.mismatches import MethodTrials
from lightning_gpuprof.analysis.comparison.ratios import RunComparison
from lightning_gpuprof.cli import output, streams, trials
from lightning_gpuprof.comparison import named_summaries, summaries_by_name
from lightning_gpuprof.config import Options
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.reports import render_comparison
from lightning_gpuprof.schema.method import parse
from lightning_gpuprof.schema.summary import Summary


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "compare",
        help="put runs side by side, or try fine-tuning methods on a script",
        usage="%(prog)s [options] PATH PATH...\n       %(prog)s [options] --methods M,M,... -- COMMAND...",
        epilog="Examples: lightning-gpuprof compare --methods full,head,lora -- python train.py, or "
        "lightning-gpuprof compare full=runs/a lora=runs/b --fail-above step_time_s=1.10",
    )
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="two or more runs, the baseline first; NAME=PATH names one"
    )
    parser.add_argument(
        "--methods",
        type=lambda text: text.strip(", ").split(","),
        action="extend",
        metavar="M,M,...",
        help="train COMMAND briefly with each: full, head, last:N, norm, bias, lora[:RANK], dora[:RANK] or "
        "qlora[:RANK], each with an optional +checkpointing",
    )
    trials.add_length_flag(parser)
    parser.add_argument("--dirpath", metavar="DIR", help="with --methods, keep each run's profile in DIR/METHOD")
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
    if arguments.methods:
        summaries, tried = _of_methods(arguments)
    elif arguments.train_steps or arguments.dirpath:
        raise InputError("--train-steps and --dirpath go with --methods M,M -- COMMAND. Saved runs need neither.")
    else:
        summaries, tried = named_summaries([_named(path) for path in arguments.paths]), None
    baseline = arguments.baseline
    if tried is not None and tried.failures and gates:
        name, reason = next(iter(tried.failures.items()))
        raise InputError(f"cannot check --fail-above, as the trial of {name} failed. {reason}")
    if tried is not None and baseline in tried.failures:
        baseline = None
    if gates and baseline is None:  # a gate must not turn round on the day that its first run stops fitting
        baseline = next(iter(summaries))
    comparison = RunComparison(summaries, baseline, tried)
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


def _of_methods(arguments: argparse.Namespace) -> tuple[dict[str, Summary], MethodTrials]:
    from lightning_gpuprof.tuning.trials import try_methods

    names = list(dict.fromkeys(str(parse(text)) for text in arguments.methods))
    if len(names) < 2:
        raise InputError(f"a comparison needs two or more methods, as in --methods full,lora, and got {names[0]}.")
    if arguments.baseline not in (None, *names):
        raise InputError(f"the baseline {arguments.baseline!r} is no listed method. Choose from: {', '.join(names)}.")
    dirpath = Options().updated({"dirpath": arguments.dirpath}).dirpath
    output.check_file(arguments)
    with trials.trials_of(arguments.paths, f"compare --methods {','.join(names)}") as running:
        tried = try_methods(running, names, arguments.train_steps)
        summaries = summaries_by_name(list(tried.profiles.items()))
        if dirpath is not None:
            for name, folder in tried.profiles.items():
                shutil.copytree(folder, dirpath / name, dirs_exist_ok=True)
    return summaries, MethodTrials(tried.steps, tried.failures)


def _refuse_unknown(verdicts: list[GateVerdict]) -> None:
    unknown = dict.fromkeys(verdict.message for verdict in verdicts if verdict.outcome == "unknown")
    if unknown:
        raise InputError(f"cannot check --fail-above: {'; '.join(unknown)}. Gate on a figure that all the runs have.")


def _named(argument: str) -> tuple[str | None, str]:
    """A path wins over NAME=PATH, since sweeps make folders such as lr=0.1."""
    name, _, path = argument.partition("=")
    is_named = name and path and os.sep not in name and not os.path.exists(argument)
    return (name, path) if is_named else (None, argument)
