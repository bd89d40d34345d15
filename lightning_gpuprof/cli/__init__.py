"""The command line. Each command is a module with ``add_parser`` and ``run``; only ``run`` may import torch."""

import argparse
import importlib
import sys
import traceback
from collections.abc import Sequence

from lightning_gpuprof.cli import streams
from lightning_gpuprof.errors import InputError

_COMMANDS = ("run", "demo", "report", "compare", "tune", "plan", "nsys", "ncu", "doctor")
_ERROR, _INTERRUPTED = 2, 130  # exit codes; 1 is kept for a failed gate


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code. Whatever goes wrong ends in one message."""
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (InputError, OSError) as error:
        streams.tell(str(error))
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        where = traceback.extract_tb(error.__traceback__)[-1]
        streams.tell(
            f"unexpected {error!r} at {where.filename}:{where.lineno}. "
            "Please report it, with the traceback that PYTHONDEVMODE=1 shows."
        )
    return _ERROR


def _run(argv: Sequence[str]) -> int:
    try:
        arguments = _parser([name for name in argv[:1] if name in _COMMANDS] or _COMMANDS).parse_args(argv)
        code: int = arguments.run(arguments)
        return code
    finally:
        streams.flush()


def _parser(names: Sequence[str]) -> argparse.ArgumentParser:
    """With these commands. Each takes time to import."""
    parser = argparse.ArgumentParser(
        prog="lightning-gpuprof",
        description="FLOPs, time, throughput and memory per layer, forward and backward apart.",
        epilog="Start with: lightning-gpuprof run -- python train.py, or with no script: lightning-gpuprof demo",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in names:
        command = importlib.import_module(f"{__name__}.{name}")
        command.add_parser(commands).set_defaults(run=command.run)
    return parser
