"""``lightning-gpuprof tune``."""

import argparse
from typing import Any

from lightning_gpuprof.cli import output, trials
from lightning_gpuprof.reports import render_tuning
from lightning_gpuprof.schema.trial import CHANGES


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "tune",
        help="try speed-ups on a training script, measure each, and print the edits that paid",
        usage="%(prog)s [--only ID,ID] [--train-steps N] [--format F] [-o FILE] -- COMMAND...",
        description="Starts the script several times, trains briefly with one change, and checks the loss. "
        "It edits nothing, and what the script writes in a trial is thrown away.",
        epilog="Example: lightning-gpuprof tune -- python train.py",
    )
    add = parser.add_argument
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="the unchanged training command")
    add(
        "--only",
        type=_changes,
        action="extend",
        default=[],
        metavar="ID,ID",
        help=f"try just these, also where the profile gives no reason: {', '.join(CHANGES)}",
    )
    trials.add_length_flag(parser)
    output.add_file_flags(parser)
    return parser


def _changes(text: str) -> list[str]:
    names = [name.strip().lower().replace("_", "-") for name in text.strip(", ").split(",")]
    for name in names:
        if name not in CHANGES:
            raise argparse.ArgumentTypeError(f"{name!r} is no change. Choose from {', '.join(CHANGES)}")
    return names


def run(arguments: argparse.Namespace) -> int:
    from lightning_gpuprof.tuning.tuner import tune

    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    output.check_file(arguments)
    with trials.trials_of(command, "tune") as running:
        tuning = tune(running, arguments.train_steps, arguments.only)
    output.write(render_tuning(tuning, output.format_of(arguments)), arguments)
    return 0
