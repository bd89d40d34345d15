"""The files of an ncu run: its report, the report as a table, what was asked, and the callback's profiles."""

import math
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats import saved_profile
from lightning_gpuprof.formats.files import read_blocks
from lightning_gpuprof.nsight.ncu.command import NcuRequest

REPORT, TABLE, REQUEST = "counters.ncu-rep", "counters.csv", "request.json"

_ROW = re.compile(r'^(?="(?:ID|\d*)",")', re.MULTILINE)
# domain:name:payload type:payload:colour type:colour:message type:message. A name may hold colons itself.
_RANGE = re.compile(r"(?:\d+:)?([^:]*):(.*?):\w+:[^:]*:(?:none:none|\w+:0x[0-9a-fA-F]+):\w+:.*", re.DOTALL)
_SCALED_UNIT = re.compile(r"[KMGT](byte|inst)")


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


def read_runs(folder: Path, request: NcuRequest) -> list[RankRun]:
    """What the callback saved: a run for each stage and Trainer, and again for each pass of application replay."""
    files = [file for child in sorted(folder.iterdir()) if child.is_dir() for file in saved_profile.rank_files(child)]
    readable, _ = saved_profile.read_headers(files)
    runs = [RankRun.from_records(saved_profile.read_records(file)) for file in readable]
    runs = sorted((run for run in runs if run.steps), key=lambda run: run.header.created_ns)
    if request.replay_mode == "application":
        return list({(run.header.name, run.header.stage, run.header.rank): run for run in runs}.values())
    return runs


class MeasuredKernel(NamedTuple):
    """One row of ncu's table."""

    name: str
    process: str
    stack: tuple[tuple[str, str], ...]  # the (domain, name) of each push/pop range, outermost first in each domain
    spans: tuple[tuple[str, str], ...]  # the same of each start/end range
    counters: dict[str, float]  # only those that were measured


def read_kernels(path: Path) -> Iterator[MeasuredKernel]:
    """Read the table that `export` wrote.

    ncu leaves quotes in range names unescaped, so it is not quite CSV, and the csv module would shift columns.
    """
    rows = _ROW.split(b"".join(read_blocks(path)).decode(errors="replace"))[1:]
    if not rows:
        return
    header = _cells(rows[0])
    if len(rows) < 2 or not {"Process ID", "Kernel Name"} <= set(header) or "Metric Name" in header:
        raise InputError(f"{path} is not the raw page of an Nsight Compute report.")
    if any(map(_SCALED_UNIT.fullmatch, _cells(rows[1]))):
        raise InputError(f"{path} has scaled units. Export it with --print-units base.")
    stack, spans = (
        next((name for name in header if word in name), "") for word in ("Push/Pop_Range", "Start/Stop_Range")
    )
    loose = header.index(stack or "Kernel Name")
    for row in rows[2:]:
        cells = _cells(row)
        if len(cells) < len(header):
            raise InputError(f"{path} is cut off in kernel {cells[0][:20]}. Export it again.")
        end = loose + 1 + len(cells) - len(header)
        cells[loose:end] = ['","'.join(cells[loose:end])]
        named = dict(zip(header, cells, strict=True))
        metrics = {name: _number(cell) for name, cell in named.items() if "__" in name}
        yield MeasuredKernel(
            name=named["Kernel Name"],
            process=named["Process ID"],
            stack=_ranges(named.get(stack, "")),
            spans=_ranges(named.get(spans, "")),
            counters={name: value for name, value in metrics.items() if value is not None},
        )


def _cells(row: str) -> list[str]:
    return row[1 : row.rfind('"')].split('","')


def _ranges(cell: str) -> tuple[tuple[str, str], ...]:
    """The ranges in a cell. Process-wide, the stacks of all threads follow each other, each after its thread's id."""
    entries = re.split(r'""\s+(?:\d+\s+)?""', cell.partition('""')[2])
    return tuple((match[1], match[2]) for match in map(_RANGE.fullmatch, entries) if match)


def _number(cell: str) -> float | None:
    try:
        number = float(cell.replace(",", ""))
    except ValueError:  # n/a, or empty
        return None
    return number if math.isfinite(number) else None
