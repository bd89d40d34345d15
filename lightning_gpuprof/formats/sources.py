"""Finding out what a path holds, and reading it as one stream of records for each rank."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats import saved_profile
from lightning_gpuprof.formats.files import read_start
from lightning_gpuprof.formats.kineto.reader import read_kineto
from lightning_gpuprof.formats.nsys import reader as nsys
from lightning_gpuprof.formats.nsys.database import is_capture
from lightning_gpuprof.schema.records import Record

_ACCEPTED = "Give a profile's folder, a torch.profiler trace or an Nsight Systems report."
_SEARCH_DEPTH = 4
_TRACE_SUFFIXES = tuple(f".json{packing}" for packing in ("", ".gz", ".xz", ".bz2"))


def read_ranks(path: Path) -> Iterator[Iterable[Record]]:
    """Each stream starts with its header. Ranks are read one at a time, in any order."""
    if not os.path.exists(path):
        raise InputError(f"{path} does not exist. {_ACCEPTED}")
    if not path.is_dir():
        yield from _read_file(path)
    elif files := _newest_run(path):
        if saved_profile.read_header(files[0]).timer == "nsight":
            yield from nsys.read_with_captures(files, path)
        else:
            yield from map(saved_profile.read_records, files)
    elif captures := nsys.captures_in(path):
        yield from nsys.read_captures(captures)
    elif traces := [file for file in sorted(path.iterdir()) if file.name.endswith(_TRACE_SUFFIXES)]:
        for file in traces:
            yield from _read_file(file)
    else:
        raise InputError(f"{path} holds no profile and no trace. Did the run reach its selected steps?")


def _read_file(path: Path) -> Iterator[Iterable[Record]]:
    start = read_start(path)
    if not start:
        raise InputError(f"{path} is empty. {_ACCEPTED}")
    if saved_profile.is_saved(start):
        yield saved_profile.read_records(path)
    elif is_capture(start):
        yield from nsys.read_captures([path])
    elif start.startswith((b"{", b"[")):
        yield read_kineto(path)
    elif start.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise InputError(f"{path} is UTF-16 text, which no profiler writes. Save it as UTF-8.")
    else:
        raise InputError(f"{path} is not a file that we can read. {_ACCEPTED}")


def _newest_run(root: Path) -> list[Path]:
    """The ranks' files of the newest run at or below a folder, from however many nodes' folders."""
    if own := saved_profile.rank_files(root):
        return own
    runs: dict[str, list[Path]] = {}
    created: dict[str, int] = {}
    for folder, children, _ in os.walk(root):
        if len(Path(folder).relative_to(root).parts) >= _SEARCH_DEPTH:
            children.clear()
        if files := [file for file in saved_profile.rank_files(Path(folder)) if file.stat().st_size]:
            header = saved_profile.read_header(files[0])
            runs.setdefault(header.run, []).extend(files)
            created[header.run] = header.created_ns
    return runs[max(created, key=created.__getitem__)] if runs else []
