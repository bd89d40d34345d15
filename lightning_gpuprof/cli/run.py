"""``lightning-gpuprof run``: starts a command with our ``sitecustomize``, which profiles it from inside."""

import argparse
import shlex
import tempfile
from pathlib import Path
from typing import Any

from lightning_gpuprof import config
from lightning_gpuprof.cli import parsing, streams
from lightning_gpuprof.formats import saved_profile
from lightning_gpuprof.launcher import run_program, run_status

_WHAT_IS_TRAINING = (
    "Training is a Lightning or Hugging Face Trainer, or a loop that calls a torch.nn.Module and then backward(). "
    "Its Python must get our PYTHONPATH (no -E, -I or -S). For inference, use lightning_gpuprof.profile."
)
_OTHER_NODES = (
    "If it trained on other nodes and printed no report, start us there: srun lightning-gpuprof run -- python train.py"
)


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser = parsing.add_command(
        commands,
        "run",
        help="profile a training script without editing it",
        usage="%(prog)s [options] -- COMMAND...",
        description="Run your training command, profile a few of its steps, and print where the time and the memory "
        "go and what to change. The report is printed when the training ends; add --stop if you do not want to wait.\n"
        "It works with Lightning, the Hugging Face Trainer, Accelerate, Fabric and plain PyTorch loops, also under "
        "torchrun. Give the callback's other options in a variable, as in LIGHTNING_GPUPROF='{keep_trace: true}'.",
        examples=["--stop -- python train.py", "--steps 10-12 -- torchrun --nproc-per-node 4 train.py"],
    )
    parsing.add_training_command(parser)
    parsing.add_profile_flags(parser)
    parser.add_argument(
        "--stop", action="store_true", help="end the training as soon as the report can be made, and exit with 0"
    )
    return parser


def run(arguments: argparse.Namespace) -> int:
    program = arguments.command
    run_program.check_program(program, "run")
    keys = run_program.option_keys(steps=arguments.steps, dirpath=arguments.dirpath)
    variables = run_program.switched_on(keys)
    default_dirpath = Path("gpuprof").absolute()
    dirpath = Path(keys.get("dirpath") or default_dirpath)
    earlier_runs = _runs_in(dirpath)
    with tempfile.TemporaryDirectory(prefix="lightning-gpuprof-", ignore_cleanup_errors=True) as name:
        status = Path(name)
        variables |= run_status.variables(status, default_dirpath, variables[config.VARIABLE], stops=arguments.stop)
        code = run_program.run_directly(program, variables)
        if run_status.was_stopped(status):
            streams.tell("stopped the program, as its figures are in.")
            code = 0
        # A process on another node cannot reach the status, but it may save on a disk that we share.
        runs = run_status.runs(status) or sorted(_runs_in(dirpath) - earlier_runs)
        _say_what_is_missing(runs, run_status.fault(status), code)
    return code


def _runs_in(dirpath: Path) -> set[Path]:
    try:
        return {folder for folder in dirpath.iterdir() if folder.is_dir() and saved_profile.rank_files(folder)}
    except OSError:
        return set()


def _say_what_is_missing(runs: list[Path], fault: str | None, code: int) -> None:
    """The program prints its own report. If it did not get that far, say why, or where the saved steps are."""
    if not runs and fault:
        streams.tell(f"saw no training: {fault}. Install lightning-gpuprof for that Python.")
    elif not runs and code != 0:
        streams.tell(f"saw no training on this node before the program ended with code {code}.")
    elif not runs:
        streams.tell(f"saw no training on this node. {_WHAT_IS_TRAINING} {_OTHER_NODES}")
    for folder in runs:
        if folder.is_dir() and not (folder / "report.html").exists():
            streams.tell(
                f"the steps so far are saved. See them with: lightning-gpuprof report {shlex.quote(str(folder))}"
            )
