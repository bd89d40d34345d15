"""``lightning-gpuprof ncu``: measures a command under Nsight Compute, or shows a finished run."""

import argparse
import re
import shlex
import tempfile
from pathlib import Path
from typing import Any

from lightning_gpuprof.cli import nsight_errors, output, parsing, streams
from lightning_gpuprof.config import Options
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats.nsight_executables import find_tool
from lightning_gpuprof.launcher import run_program
from lightning_gpuprof.nsight.ncu import command as ncu_command
from lightning_gpuprof.nsight.ncu import report as ncu_report
from lightning_gpuprof.nsight.ncu import run_folder
from lightning_gpuprof.nsight.ncu.command import PHASES, NcuRequest
from lightning_gpuprof.nsight.ncu.counters import Counters, join, unknown_layers
from lightning_gpuprof.nsight.ncu.run_folder import REPORT, REQUEST, TABLE
from lightning_gpuprof.nsight.query import ask
from lightning_gpuprof.reports.text.cells import printable

_HELP_TIMEOUT_S = 60


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser = parsing.add_command(
        commands,
        "ncu",
        help="read the GPU's own FLOP and byte counters under Nsight Compute",
        usage="%(prog)s [options] -- COMMAND...\n       %(prog)s --show PATH [--format F] [--top N]",
        description="Run your training command under Nsight Compute, and show the FLOPs and bytes that the GPU has "
        "counted for each layer, beside our own counts. ncu replays every kernel and is slow, so select one step, "
        "and a phase or a layer if you can.",
        examples=["--steps 10 --phase backward --layer model.fc -- python train.py", "--show gpuprof"],
    )
    parsing.add_training_command(parser)
    parsing.add_profile_flags(parser)
    add = parser.add_argument
    add("--dry-run", action="store_true", help="print the ncu command, and run nothing")
    add("--rank", metavar="R", help="the one rank to measure (default: 0)")
    add(
        "--replay-mode",
        choices=("kernel", "application"),
        default="kernel",
        help="'application' runs the whole program several times, so it writes its files again (default: kernel)",
    )
    add(
        "--clock-control",
        choices=("none", "base", "boost"),
        default="none",
        help="lock the GPU's clocks at this level (default: none)",
    )
    add("--ncu-args", default="", metavar="FLAGS", help="more flags for ncu, as in --ncu-args='--set full'")

    add = parser.add_argument_group("measuring only a part of the step; each can be repeated").add_argument
    add("--phase", action="append", default=[], choices=PHASES, metavar="P", help=f"one of {', '.join(PHASES)}")
    add("--layer", action="append", default=[], metavar="NAME", help="a layer and those inside it, named as in reports")
    add("--range", action="append", default=[], metavar="NAME", help="an NVTX or annotate() range of your own")

    add = parser.add_argument_group("the report").add_argument
    add("--show", type=Path, metavar="PATH", help="run nothing, and show a finished run's folder or any .ncu-rep file")
    add("--format", choices=("table", "json", "markdown"), default="table", help="the format for --show")
    add("--top", type=output.whole_number, metavar="N", help="show N layers; 0 shows all")
    return parser


def run(arguments: argparse.Namespace) -> int:
    program = arguments.command
    if arguments.show is None:
        return _measure(program, arguments)
    if program or arguments.phase or arguments.layer or arguments.range or arguments.steps:
        raise InputError("--show shows a finished run as it was measured. Give it no command and no selection.")
    _show(arguments.show.expanduser(), arguments)
    return 0


def _measure(program: list[str], arguments: argparse.Namespace) -> int:
    if arguments.format != "table":
        raise InputError("--format goes with --show: during a run, standard output is the program's.")
    run_program.check_program(program, "ncu")
    request = _request(arguments)
    folder = run_program.fresh_folder(arguments.dirpath, "ncu")
    variables = run_program.environment(folder, arguments.steps, ranks=_rank(arguments.rank))
    command = _ncu_command(request, folder, program)
    if request.replay_mode == "application":
        streams.tell(
            "--replay-mode application runs the whole program several times, and each run writes its checkpoints "
            "and logs again. Give it a scratch output folder."
        )
    streams.write(run_program.shell_line(command, variables) + "\n")
    if arguments.dry_run:
        return 0
    run_program.create(folder)
    run_folder.write_request(folder, request)
    finished = run_program.run(command, variables)
    nsight_errors.explain_errors(finished.output)
    with nsight_errors.keeping_failure(finished.code):
        streams.write("\n")
        _show(folder, arguments)
        streams.write(f"\nSee it again with: lightning-gpuprof ncu --show {printable(shlex.quote(str(folder)))}\n")
        streams.tell(f"{REPORT} opens in ncu-ui. It may contain your command line and environment: share it with care.")
    return _program_exit_code(finished)


def _ncu_command(request: NcuRequest, folder: Path, program: list[str]) -> list[str]:
    ncu = _find_ncu()
    help_text = ask([ncu, "--help"], _HELP_TIMEOUT_S)
    if help_text.failure:
        raise InputError(f"{ncu} --help {help_text.failure}. Run 'lightning-gpuprof doctor'.")
    return ncu_command.build(ncu, help_text.output, request, folder / REPORT, program)


def _program_exit_code(finished: run_program.Finished) -> int:
    """The program's own exit code. ncu exits with another, and names the program's in a message."""
    named = re.search(r"==ERROR== The application returned an error code \((\d+)\)", finished.output)
    if named and finished.code:
        return int(named[1]) % 256 or finished.code
    return finished.code


def _request(arguments: argparse.Namespace) -> NcuRequest:
    try:
        extra = shlex.split(arguments.ncu_args)
    except ValueError as error:
        raise InputError(f"--ncu-args={arguments.ncu_args!r} is not valid: {error}.") from None
    return NcuRequest(
        phases=tuple(dict.fromkeys(arguments.phase)),
        layers=tuple(dict.fromkeys(arguments.layer)),
        ranges=tuple(dict.fromkeys(arguments.range)),
        replay_mode=arguments.replay_mode,
        clock_control=arguments.clock_control,
        extra=tuple(extra),
    )


def _rank(given: str | None) -> int:
    """The one rank to measure. Several would wait for each other inside ncu, and their counters would be mixed up."""
    configured = Options().with_environment().ranks
    if given is None:
        rank = configured[0][0] if configured else 0
    elif given.isdecimal():
        rank = int(given)
    else:
        raise InputError(f"--rank {given!r} is not valid. Give one rank, such as 0.")
    if configured not in (None, ((rank, rank),)):
        raise InputError("ncu measures one rank. Remove 'ranks' from LIGHTNING_GPUPROF, and use --rank.")
    return rank


def _find_ncu() -> Path:
    ncu = find_tool("ncu")
    if ncu is None:
        raise InputError("ncu is not on PATH, nor in the usual install folders. Install NVIDIA Nsight Compute.")
    return ncu


def _show(path: Path, arguments: argparse.Namespace) -> None:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the folder of an ncu run, or an .ncu-rep file.")
    if path.name in (REPORT, TABLE) and (path.parent / REQUEST).exists():
        path = path.parent
    counters = _counters_of_run(path) if path.is_dir() else _counters_of_report(path)
    streams.write(ncu_report.render(counters, arguments.format, arguments.top), as_file=arguments.format != "table")


def _counters_of_run(path: Path) -> Counters:
    """The counters of the newest run in a folder."""
    folder = run_folder.newest(path)
    request = run_folder.read_request(folder)
    runs = run_folder.read_runs(folder, request)
    report, table = folder / REPORT, folder / TABLE
    if report.exists() and not table.exists():
        run_folder.export(_find_ncu(), report, table)
    if table.exists() and (counters := join(table, request, runs, REPORT)).phases:
        return counters
    if runs:
        hint = "Check that the model is on the GPU, and the names in the selection."
    else:
        hint = "No selected step was recorded either: the program stopped before one, or does not train."
    raise InputError(f"ncu measured no kernel in {path}. {' '.join(unknown_layers(request, runs)) or hint}")


def _counters_of_report(report: Path) -> Counters:
    """The counters of an .ncu-rep file that was made without us."""
    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch, TABLE)
        run_folder.export(_find_ncu(), report, table)
        counters = join(table, NcuRequest(), [], report.name)
    if not counters.phases:
        raise InputError(f"ncu measured no kernel in {report}. Was it made with range replay?")
    return counters
