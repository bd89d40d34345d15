"""``lightning-gpuprof tune``."""

import argparse
from typing import Any

from lightning_gpuprof.cli import output, parsing, trials
from lightning_gpuprof.reports import render_tuning
from lightning_gpuprof.schema.trial import CHANGES


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser = parsing.add_command(
        commands,
        "tune",
        help="try speed-ups on a training script, and print the edits that pay",
        usage="%(prog)s [options] -- COMMAND...",
        description="Profile your script, and then start it several more times. Each of these trials trains briefly "
        "with one speed-up, measures the gain and checks that the loss stays the same. At the end you get the edits "
        "that are worth making. The script is not edited, and what it writes in a trial is thrown away.\n"
        f"The speed-ups are {', '.join(CHANGES)}.",
        examples=["-- python train.py", "--only bf16,compile -- python train.py"],
    )
    parsing.add_training_command(parser)
    parser.add_argument(
        "--only",
        type=_changes,
        action="extend",
        default=[],
        metavar="ID,ID",
        help="try just these speed-ups (default: those for which the profile gives a reason)",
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

    output.check_file(arguments)
    with trials.trials_of(arguments.command, "tune") as running:
        tuning = tune(running, arguments.train_steps, arguments.only)
    output.write(render_tuning(tuning, output.format_of(arguments)), arguments)
    return 0
