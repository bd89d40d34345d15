"""Carrying out ``lightning-gpuprof ncu``: a run, or showing a finished one."""

import argparse
import re
import shlex
import sys
import tempfile
from pathlib import Path

import msgspec

from lightning_gpuprof.cli import output
from lightning_gpuprof.config import Options
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats.nsight_executables import find_tool
from lightning_gpuprof.nsight import launch
from lightning_gpuprof.nsight.messages import explain
from lightning_gpuprof.nsight.ncu import command as ncu_command
from lightning_gpuprof.nsight.ncu import report as ncu_report
from lightning_gpuprof.nsight.ncu import result as ncu_result
from lightning_gpuprof.nsight.ncu.command import Request
from lightning_gpuprof.nsight.ncu.result import REPORT, REQUEST, TABLE
from lightning_gpuprof.nsight.query import ask
from lightning_gpuprof.reports.text.cells import printable

_HELP_TIMEOUT_S = 60


def run(arguments: argparse.Namespace) -> int:
    program = arguments.command[arguments.command[:1] == ["--"] :]
    if arguments.show is not None:
        if program or arguments.phase or arguments.layer or arguments.range or arguments.steps:
            raise InputError("--show shows a finished run as it was measured. Give it no command and no selection.")
        return _show(arguments.show.expanduser(), arguments)
    if arguments.format != "table":
        raise InputError("--format goes with --show: during a run, standard output is the program's.")
    launch.check_program(program, "ncu")
    request = _request(arguments, program)
    folder = launch.fresh_folder(arguments.dirpath, "ncu")
    variables = launch.environment(folder, arguments.steps, ranks=_rank(arguments.rank))
    ncu = _find_ncu()
    offered = ask([ncu, "--help"], _HELP_TIMEOUT_S)
    if offered.failure:
        raise InputError(f"{ncu} --help {offered.failure}. Run 'lightning-gpuprof doctor'.")
    command = ncu_command.build(ncu, offered.output, request, folder / REPORT, program)
    if request.replay_mode == "application" and arguments.replay_mode is None:
        _tell(
            "this may be a job on several GPUs, so ncu will run the whole program several times (application replay), "
            "which cannot hang on NCCL. Keep the run short. If it uses one GPU, pass --replay-mode kernel."
        )
    print(launch.shell_line(command, variables))
    if arguments.dry_run:
        return 0
    launch.create(folder)
    (folder / REQUEST).write_bytes(msgspec.json.encode(request))
    finished = launch.run(command, variables)
    for explanation in explain(finished.output):
        _tell(explanation)
    failed = re.search(r"==ERROR== The application returned an error code \((\d+)\)", finished.output)
    code = (int(failed[1]) % 256 if failed and finished.code else 0) or finished.code
    try:
        print()
        _show(folder, arguments)
        print(f"\nSee it again with: lightning-gpuprof ncu --show {shlex.quote(str(folder))}")
        _tell(f"{REPORT} opens in ncu-ui. It may hold your command line and environment: share it with care.")
    except InputError as error:
        if not code:
            raise
        _tell(str(error))
    return code


def _request(arguments: argparse.Namespace, program: list[str]) -> Request:
    try:
        extra = shlex.split(arguments.ncu_args)
    except ValueError as error:
        raise InputError(f"--ncu-args={arguments.ncu_args!r} is not valid: {error}.") from None
    phases, layers, ranges = (tuple(dict.fromkeys(it)) for it in (arguments.phase, arguments.layer, arguments.range))
    replay_mode = arguments.replay_mode or ncu_command.choose_replay_mode(program)
    return Request(phases, layers, ranges, replay_mode, arguments.clock_control, tuple(extra))


def _rank(given: str | None) -> int:
    """Ranks that are all measured wait for each other inside ncu, and their counters cannot be told apart."""
    own = Options().with_environment()
    if given is not None and not given.isdecimal():
        raise InputError(f"--rank {given!r} is not valid. Give one rank, such as 0.")
    rank = int(given) if given is not None else own.ranks[0][0] if own.ranks else 0
    if own.ranks not in (None, ((rank, rank),)):
        raise InputError("ncu measures one rank. Remove 'ranks' from LIGHTNING_GPUPROF, and use --rank.")
    return rank


def _find_ncu() -> Path:
    ncu = find_tool("ncu")
    if ncu is None:
        raise InputError("ncu is not on PATH, nor in the usual install folders. Install NVIDIA Nsight Compute.")
    return ncu


def _show(path: Path, arguments: argparse.Namespace) -> int:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the folder of an ncu run, or an .ncu-rep file.")
    if path.name in (REPORT, TABLE) and (path.parent / REQUEST).exists():
        path = path.parent
    with tempfile.TemporaryDirectory() as scratch:
        if path.is_dir():
            folder = _newest_run(path)
            request = ncu_result.read_request(folder)
            runs, report, table = ncu_result.read_runs(folder, request), folder / REPORT, folder / TABLE
        else:
            request, runs, report, table = Request(), [], path, Path(scratch, TABLE)
        if report.exists() and not table.exists():
            ncu_result.export(_find_ncu(), report, table)
        counters = ncu_result.join(table, request, runs, report.name) if table.exists() else None
    if counters is None or not counters.phases:
        unknown = " ".join(ncu_result.unknown_layers(request, runs))
        reached = "Check that the model is on the GPU, and the names in the selection."
        unreached = "No selected step was recorded either: the program stopped before one, or has no Trainer."
        hint = (unknown or (reached if runs else unreached)) if path.is_dir() else "Was it made with range replay?"
        raise InputError(f"ncu measured no kernel in {path}. {hint}")
    output.write(ncu_report.render(counters, arguments.format, arguments.top), arguments)
    return 0


def _newest_run(folder: Path) -> Path:
    found = list(folder.glob(REQUEST)) or list(folder.glob(f"*/{REQUEST}"))
    if not found:
        raise InputError(f"{folder} holds no run of 'lightning-gpuprof ncu'.")
    return max(found, key=lambda file: file.stat().st_mtime_ns).parent


def _tell(message: str) -> None:
    print(f"lightning-gpuprof: {printable(message)}", file=sys.stderr)
