"""``lightning-gpuprof doctor``."""

import argparse
import textwrap
from typing import Any

from lightning_gpuprof.cli import streams
from lightning_gpuprof.reports.text.cells import printable
from lightning_gpuprof.reports.text.terminal import prose_columns


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "doctor",
        help="check the GPU, CUPTI, nsys and ncu on this machine, and say how to fix what fails",
        epilog="It changes no setting, and exits with 0 whatever it finds.",
    )
    return parser


def run(arguments: argparse.Namespace) -> int:
    from lightning_gpuprof.cli.doctor.checks import PROBLEM, checks

    problems = []
    for check in checks():
        _say(f"{check.name:<14}{check.status:<9}", check.found)
        for fix in check.fixes:
            _say(f"{'':<14}{'fix':<9}", fix)
        if check.status == PROBLEM:
            problems.append(check.name)
    streams.write(f"\nProblems with: {', '.join(problems)}.\n" if problems else "\nNo problem found.\n")
    return 0


def _say(lead: str, text: str) -> None:
    """At once, so that a slow check shows where it is."""
    indent = " " * len(lead)
    lines = textwrap.fill(
        printable(text), prose_columns(), initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False
    )
    streams.write(f"{lines}\n")
