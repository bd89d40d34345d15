"""The files of an ncu run: its report, the report as a table, what was asked, and the callback's profiles."""

import os
import subprocess
from pathlib import Path

import msgspec

from lightning_gpuprof.analysis.totals.rank_run import Run
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats import saved_profile
from lightning_gpuprof.nsight.ncu.command import NcuRequest

REPORT, TABLE, REQUEST = "counters.ncu-rep", "counters.csv", "request.json"


def newest(folder: Path) -> Path:
    """The folder itself if it is a run's, or else the newest run inside it."""
    requests = list(folder.glob(REQUEST)) or list(folder.glob(f"*/{REQUEST}"))
    readable = [file for file in requests if file.is_file()]
    if not readable:
        raise InputError(f"{folder} contains no run of 'lightning-gpuprof ncu'.")
    return max(readable, key=lambda file: file.stat().st_mtime_ns).parent


def export(ncu: Path, report: Path, table: Path) -> None:
    """Have ncu print its report as a table, which we can read again where there is no ncu."""
    command = [str(ncu), "--import", str(report), "--csv", "--page", "raw", "--print-units", "base"]
    try:
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, env=os.environ | {"LC_ALL": "C"})
        if done.returncode:
            complaint = " ".join((done.stdout + done.stderr).decode(errors="replace").split())[-300:]
            raise InputError(f"ncu cannot read {report}: {complaint}")
        table.write_bytes(done.stdout)
    except OSError as error:
        raise InputError(f"cannot export {report}: {error}.") from None


def write_request(folder: Path, request: NcuRequest) -> None:
    (folder / REQUEST).write_bytes(msgspec.json.encode(request))


def read_request(folder: Path) -> NcuRequest:
    try:
        return msgspec.json.decode((folder / REQUEST).read_bytes(), type=NcuRequest)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {folder / REQUEST}: {error}.") from None


def read_runs(folder: Path, request: NcuRequest) -> list[Run]:
    """What the callback saved: a run for each stage and Trainer, and again for each pass of application replay."""
    files = [file for child in sorted(folder.iterdir()) if child.is_dir() for file in saved_profile.rank_files(child)]
    readable, _ = saved_profile.read_headers(files)
    runs = [Run.from_records(saved_profile.read_records(file)) for file in readable]
    runs = sorted((run for run in runs if run.tally.steps), key=lambda run: run.header.created_ns)
    if request.replay_mode == "application":
        return list({(run.header.name, run.header.stage, run.header.rank): run for run in runs}.values())
    return runs
