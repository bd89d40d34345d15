"""The command line. Each command is a module with ``add_parser`` and ``run``; only ``run`` may import torch."""

import argparse
import os
import sys
from collections.abc import Sequence

from lightning_gpuprof.cli import compare, demo, doctor, ncu, nsys, report
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.reports.text.cells import printable

_COMMANDS = (demo, report, compare, nsys, ncu, doctor)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="lightning-gpuprof",
        description="FLOPs, time, throughput and memory per layer, forward and backward apart.",
        epilog="Start with: lightning-gpuprof demo",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_parser(commands).set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        code: int = arguments.run(arguments)
        sys.stdout.flush()
    except InputError as error:
        print(f"lightning-gpuprof: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as head, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return code
