"""The command line. The way in is `main`.

Each command is a module that is listed in `_COMMANDS`, with the functions ``add_parser`` and ``run``. Importing such a
module must not import torch, so what needs it is imported inside ``run``, as `demo_training` is, or runs in a process
of its own, as `doctor_probe` does. The commands share `parsing` (flags and help), `output` (where a report goes),
`streams` (writing safely), `trials` (``tune`` and ``compare --methods``) and `nsight_errors` (``nsys`` and ``ncu``).
"""

import argparse
import importlib
import sys
import traceback
from collections.abc import Sequence

from lightning_gpuprof.cli import parsing, streams
from lightning_gpuprof.errors import InputError

_COMMANDS = ("run", "report", "tune", "plan", "compare", "nsys", "ncu", "demo", "doctor")
_DESCRIPTION = (
    "Find out why a PyTorch training job is slow, and make it faster, without editing the script. Profile its time, "
    "FLOPs and memory layer by layer, try speed-ups on it, compare fine-tuning methods, or predict what fits a GPU "
    "that you do not have yet.\n"
    "For a command's own flags, run: lightning-gpuprof COMMAND --help"
)
_EXAMPLES = (
    "demo",
    "run -- python train.py",
    "tune -- python train.py",
    "plan meta-llama/Llama-3.1-8B --device L40S --tokens 2048",
    "compare --methods full,lora -- python train.py",
)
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
    """A parser with just these commands. Each takes time to import, so only the one that is asked for is loaded."""
    parser = argparse.ArgumentParser(
        prog="lightning-gpuprof",
        **parsing.help_texts(_DESCRIPTION, _EXAMPLES),
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in names:
        command = importlib.import_module(f"{__name__}.{name}")
        command.add_parser(commands).set_defaults(run=command.run)
    return parser
