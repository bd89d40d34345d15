"""``lightning-gpuprof run``."""

import argparse
import shlex
import tempfile
from pathlib import Path
from typing import Any

from lightning_gpuprof.cli import streams
from lightning_gpuprof.formats import run_status
from lightning_gpuprof.nsight import run_program

_NO_TRAINING = (
    "saw no training, so nothing was profiled. Training is a Lightning or Hugging Face Trainer, or a loop that calls a "
    "torch.nn.Module and then backward(). Its Python must get our PYTHONPATH (no -E, -I or -S). "
    "For inference, use lightning_gpuprof.profile."
)


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "run",
        help="profile a training script as it is",
        usage="%(prog)s [--steps S] [--dirpath DIR] -- COMMAND...",
        description="For Lightning, the Hugging Face Trainer, Accelerate, Fabric and plain loops, under torchrun too. "
        "Other options go in LIGHTNING_GPUPROF.",
        epilog="Example: lightning-gpuprof run --steps 10-12 -- python train.py",
    )
    add = parser.add_argument
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="the unchanged training command")
    add(
        "--steps",
        metavar="S",
        help='batches from 0, such as 12, 10-12 or "10-12,500-502"; default: three after warm-up',
    )
    add("--dirpath", metavar="DIR", help="where to save (default: gpuprof)")
    return parser


def run(arguments: argparse.Namespace) -> int:
    program = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    run_program.check_program(program, "run")
    variables = run_program.switched_on(run_program.option_keys(steps=arguments.steps, dirpath=arguments.dirpath))
    with tempfile.TemporaryDirectory(prefix="lightning-gpuprof-", ignore_cleanup_errors=True) as name:
        status = Path(name)
        variables |= run_status.prepare(status, default_dirpath=Path("gpuprof").absolute())
        code = run_program.run_directly(program, variables)
        _say_what_is_missing(status, code)
    return code


def _say_what_is_missing(status: Path, code: int) -> None:
    """The program prints its own report, if it gets that far."""
    runs = run_status.runs(status)
    if not runs and (fault := run_status.fault(status)):
        streams.tell(f"saw no training: {fault}. Install lightning-gpuprof for that Python.")
    elif not runs and code != 0:
        streams.tell(f"saw no training before the program ended with code {code}, so nothing was profiled.")
    elif not runs:
        streams.tell(_NO_TRAINING)
    for folder in runs:
        if folder.is_dir() and not (folder / "report.html").exists():
            streams.tell(
                f"the steps so far are saved. See them with: lightning-gpuprof report {shlex.quote(str(folder))}"
            )
