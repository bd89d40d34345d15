"""``lightning-gpuprof compare``: compares saved runs, or first makes a run for each fine-tuning method."""

import argparse
import os
import shutil
from typing import Any

from lightning_gpuprof.analysis.comparison.gates import GateVerdict, judge, parse_gate
from lightning_gpuprof.analysis.comparison.mismatches import MethodTrials
from lightning_gpuprof.analysis.comparison.ratios import RunComparison
from lightning_gpuprof.cli import output, parsing, streams, trials
from lightning_gpuprof.comparison import named_summaries, summaries_by_name
from lightning_gpuprof.config import Options
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.reports import render_comparison
from lightning_gpuprof.schema.method import parse
from lightning_gpuprof.schema.summary import Summary


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser = parsing.add_command(
        commands,
        "compare",
        help="compare saved runs, or try fine-tuning methods on a script",
        usage="%(prog)s [options] PATH PATH...\n       %(prog)s [options] --methods M,M,... -- COMMAND...",
        description="Show the speed, memory and loss of two or more runs side by side.\n"
        "With --methods, the runs are made first: your Lightning or Hugging Face Trainer script is trained briefly "
        "with each fine-tuning method. It is not edited, and what it writes is thrown away.",
        examples=[
            "--methods full,head,lora -- python train.py",
            "before=runs/a after=runs/b --fail-above step_time_s=1.10",
        ],
    )
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="two or more saved runs; write NAME=PATH to give one a name")
    add(
        "--baseline",
        metavar="NAME",
        help="the run that the others are compared with (default: the first that fits its GPU; with --fail-above, "
        "always the first)",
    )
    add(
        "--fail-above",
        action="append",
        default=[],
        metavar="KEY=RATIO",
        help="for CI: exit with 1 if a run's figure, such as step_time_s or peak_bytes, is over RATIO times the "
        "baseline's, and with 2 if it is unknown; can be repeated",
    )
    output.add_flags(parser)

    methods = parser.add_argument_group("trying methods on a script")
    methods.add_argument(
        "--methods",
        type=lambda text: text.strip(", ").split(","),
        action="extend",
        metavar="M,M,...",
        help=f"two or more of {parsing.METHODS}",
    )
    trials.add_length_flag(methods)
    methods.add_argument("--dirpath", metavar="DIR", help="keep each method's profile in DIR/METHOD")
    return parser


def run(arguments: argparse.Namespace) -> int:
    gates = [parse_gate(text) for flag in arguments.fail_above for text in flag.split(",")]
    if arguments.methods:
        summaries, tried = _run_methods(arguments)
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


def _run_methods(arguments: argparse.Namespace) -> tuple[dict[str, Summary], MethodTrials]:
    """Run a trial of each method. The words after ``--`` have been parsed as `paths`, and are the command."""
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
    """Split NAME=PATH. An existing path is never split, since sweeps make folders such as lr=0.1."""
    name, _, path = argument.partition("=")
    is_named = name and path and os.sep not in name and not os.path.exists(argument)
    return (name, path) if is_named else (None, argument)
