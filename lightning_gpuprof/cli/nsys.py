"""``lightning-gpuprof nsys``."""

import argparse
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lightning_gpuprof.cli import nsight_errors, parsing, streams
from lightning_gpuprof.config import Options
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats.nsight_executables import find_tool
from lightning_gpuprof.formats.nsys import captures_in
from lightning_gpuprof.formats.nvtx_names import OPERATORS_VARIABLE
from lightning_gpuprof.launcher import run_program
from lightning_gpuprof.nsight import nsys
from lightning_gpuprof.reports.text.cells import printable
from lightning_gpuprof.result import load, summary_of


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser = parsing.add_command(
        commands,
        "nsys",
        help="profile a training script under Nsight Systems",
        usage="%(prog)s [options] [flags of nsys] -- COMMAND...",
        description="Run your training command under Nsight Systems. You get its timeline, with a range for each "
        "phase and layer, and our usual report from its kernel times.\n"
        "Any other flag before '--' goes to 'nsys profile', and replaces the one that we would pass.",
        examples=["--steps 10-12 -- python train.py"],
        allow_abbrev=False,
    )
    parsing.add_profile_flags(parser)
    add = parser.add_argument
    add("--dry-run", action="store_true", help="print the nsys command, and run nothing")
    add("--memory", action="store_true", help="record GPU memory usage, for NVIDIA's viewer")
    add(
        "--operators", action="store_true", help="add a range with shapes for each operator, and count FLOPs from those"
    )
    add("--backtraces", action="store_true", help="record the Python backtrace of each CUDA call")
    add("--no-workers", action="store_true", help="do not trace DataLoader workers")
    parser.parse_known_args = _with_the_rest(parser.parse_known_args)  # type: ignore[method-assign]
    return parser


def _with_the_rest(parse: Callable[..., Any]) -> Callable[..., Any]:
    """Parse unknown flags into ``flags``, and what follows ``--`` into ``command``. argparse would mix them."""

    def parse_all(words: Sequence[str], namespace: Any = None) -> tuple[argparse.Namespace, list[str]]:
        end = words.index("--") if "--" in words else len(words)
        arguments, flags = parse(words[:end], namespace)
        arguments.flags, arguments.command = flags, list(words[end + 1 :])
        return arguments, []

    return parse_all


def run(arguments: argparse.Namespace) -> int:
    run_program.check_program(arguments.command, "nsys")
    folder = run_program.fresh_folder(arguments.dirpath, "nsys")
    variables = run_program.environment(folder, arguments.steps, trace_workers=not arguments.no_workers)
    if arguments.operators:
        variables[OPERATORS_VARIABLE] = "1"
    command = [*_nsys_command(arguments, folder), *arguments.command]
    streams.write(run_program.shell_line(command, variables) + "\n")
    if arguments.dry_run:
        return 0
    run_program.create(folder)
    finished = run_program.run(command, variables)
    nsight_errors.explain_errors(finished.output)
    with nsight_errors.keeping_failure(finished.code):
        _report(folder)
    return finished.code


def _nsys_command(arguments: argparse.Namespace, folder: Path) -> list[str]:
    """Build the command up to the program, and warn now of what this nsys or this machine cannot do."""
    executable = find_tool("nsys")
    if executable is None:
        raise InputError("nsys is not on PATH, nor in the usual install folders. Install NVIDIA Nsight Systems.")
    workers = Options(trace_workers=True).with_environment().trace_workers
    request = nsys.NsysRequest(
        workers=workers and not arguments.no_workers,
        memory=arguments.memory,
        backtraces=arguments.backtraces,
        flags=tuple(arguments.flags),
    )
    command, warnings = nsys.build(executable, folder, request)
    for warning in warnings:
        streams.tell(warning)
    return command


def _report(folder: Path) -> None:
    runs, captures = nsys.runs_in(folder), captures_in(folder)
    if not runs and not captures:
        raise InputError(
            "nothing was recorded. The program must train until the selected steps, with lightning-gpuprof "
            "installed for its Python."
        )
    for run_folder in runs:
        nsys.keep_kernels(run_folder)
    for path in runs or [folder]:
        profile = load(path)
        streams.write(f"\n{profile}\n")
        complaints = [finding.message for finding in summary_of(profile).findings if finding.id == "nsys-diagnostic"]
        nsight_errors.explain_errors("\n".join(complaints))
    streams.write(f"\nSee it again with: lightning-gpuprof report {printable(shlex.quote(str(folder)))}\n")
    if captures:
        streams.tell(
            "the .nsys-rep files there open in nsys-ui. They and the .sqlite files contain all your environment "
            "variables, secrets included. The profile's own folder contains none: share that one."
        )
    else:
        streams.tell("nsys wrote no report. If the model is not on the GPU, pass --capture-range=nvtx before '--'.")
