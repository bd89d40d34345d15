"""Finding out what is at a path, and reading it as one stream of records for each rank.

The readers of traces take longer to import than a small profile takes to report, so they load on use.
"""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats import saved_profile
from lightning_gpuprof.formats.files import kept_trace, read_start
from lightning_gpuprof.schema.records import Note, Record

_ACCEPTED = "Give a profile's folder, a torch.profiler trace or an Nsight Systems report."
_SEARCH_DEPTH = 4
_TRACE_SUFFIXES = tuple(f".json{packing}" for packing in ("", ".gz", ".xz", ".bz2"))


class _SavedRun(NamedTuple):
    files: list[Path]  # one for each rank
    timer: str
    notes: list[Note]  # on files that were passed over


def read_ranks(path: Path) -> Iterator[Iterable[Record]]:
    """The records of each rank at a path, starting with its header. Ranks come one at a time, in any order."""
    if not os.path.exists(path):
        raise InputError(f"{path} does not exist. {_ACCEPTED}")
    try:
        yield from _read_folder(path) if path.is_dir() else _read_file(path)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}.") from None


def _read_folder(folder: Path) -> Iterator[Iterable[Record]]:
    run = _newest_run(folder)
    if run is not None and run.timer != "nsight":
        yield from (chain(saved_profile.read_records(file), run.notes) for file in run.files)
        return
    from lightning_gpuprof.formats import nsys

    if run is not None:
        yield from (chain(records, run.notes) for records in nsys.read_with_captures(run.files, folder))
    elif captures := nsys.captures_in(folder):
        yield from nsys.read_captures(captures)
    elif traces := [file for file in sorted(folder.iterdir()) if file.name.endswith(_TRACE_SUFFIXES)]:
        yield from _read_traces(traces)
    else:
        raise InputError(f"{folder} contains no profile and no trace. Did the run reach its selected steps?")


def _read_traces(files: list[Path]) -> Iterator[Iterable[Record]]:
    """Each file is one rank's, except that ``keep_trace`` saves a file for each of a rank's steps."""
    kept: dict[int, dict[int, Path]] = {}  # by rank and step
    for file in files:
        if place := kept_trace(file):
            rank, step = place
            kept.setdefault(rank, {})[step] = file
        else:
            yield from _read_file(file)
    for steps in kept.values():
        yield chain.from_iterable(records for _, file in sorted(steps.items()) for records in _read_file(file))


def _read_file(path: Path) -> Iterator[Iterable[Record]]:
    start = read_start(path)
    if not start:
        raise InputError(f"{path} is empty. {_ACCEPTED}")
    if saved_profile.is_saved(start):
        yield saved_profile.read_records(path)
        return
    from lightning_gpuprof.formats import nsys, nsys_export
    from lightning_gpuprof.formats.kineto.reader import read_kineto

    if nsys_export.is_capture(start):
        yield from nsys.read_captures([path])
    elif start.startswith((b"{", b"[")):
        yield read_kineto(path)
    elif start.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise InputError(f"{path} is UTF-16 text, which no profiler writes. Save it as UTF-8.")
    else:
        raise InputError(f"{path} is not a file that we can read. {_ACCEPTED}")


def _newest_run(root: Path) -> _SavedRun | None:
    """The newest run at or below a folder, from however many nodes' folders.

    A file with no header that we can read is passed over: in silence if it is of an older run, and else with a note.
    """
    headers, errors = saved_profile.read_headers(saved_profile.rank_files(root) or _rank_files_below(root))
    if not headers:
        if damaged := [file for file in errors if file.parent == root or file.lstat().st_size]:
            raise errors[max(damaged, key=_modified_ns)]
        return None
    newest = max(headers.values(), key=lambda header: header.created_ns)
    files = [file for file, header in headers.items() if header.run == newest.run or file.parent == root]
    folders, written_ns = {file.parent for file in files}, min(map(_modified_ns, files))
    notes = []
    for file, error in errors.items():
        if file.parent in folders or _modified_ns(file) >= written_ns:
            if isinstance(error, saved_profile.NewerFormatError):
                raise error
            notes.append(Note("file-unread", f"A file of this run or of a later one is left out: {error}"))
    return _SavedRun(files, newest.timer, notes)


def _rank_files_below(root: Path) -> Iterator[Path]:
    for folder, children, _ in os.walk(root):
        if len(Path(folder).relative_to(root).parts) >= _SEARCH_DEPTH:
            children.clear()
        yield from saved_profile.rank_files(Path(folder))


def _modified_ns(file: Path) -> int:
    return file.lstat().st_mtime_ns  # a link may lead nowhere
