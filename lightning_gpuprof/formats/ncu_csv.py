"""The output of ``ncu --import REPORT --csv --page raw --print-units base``."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats.files import read_blocks

_ROW = re.compile(r'^(?="(?:ID|\d*)",")', re.MULTILINE)
# domain:name:payload type:payload:colour type:colour:message type:message. A name may hold colons itself.
_RANGE = re.compile(r"(?:\d+:)?([^:]*):(.*?):\w+:[^:]*:(?:none:none|\w+:0x[0-9a-fA-F]+):\w+:.*", re.DOTALL)
_SCALED_UNIT = re.compile(r"[KMGT](byte|inst)")


class MeasuredKernel(NamedTuple):
    name: str
    process: str
    stack: tuple[tuple[str, str], ...]  # the (domain, name) of each push/pop range, outermost first in each domain
    spans: tuple[tuple[str, str], ...]  # the same of each start/end range
    counters: dict[str, float]  # only those that were measured


def read_kernels(path: Path) -> Iterator[MeasuredKernel]:
    """ncu leaves quotes in range names unescaped, so this is not quite CSV, and the csv module would shift columns."""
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
    """With process-wide ranges, the stacks of all threads follow each other, each after its thread's id."""
    entries = re.split(r'""\s+(?:\d+\s+)?""', cell.partition('""')[2])
    return tuple((match[1], match[2]) for match in map(_RANGE.fullmatch, entries) if match)


def _number(cell: str) -> float | None:
    try:
        number = float(cell.replace(",", ""))
    except ValueError:  # n/a, or empty
        return None
    return number if math.isfinite(number) else None
