"""Opening an Nsight Systems report, and asking it for what it may not have."""

import contextlib
import sqlite3
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats.files import read_blocks, read_start
from lightning_gpuprof.formats.nsight_executables import find_tool

_SQLITE, _REPORT = b"SQLite format 3\0", b"NVIDIA Tegra Profiler Report"
_OWN_TABLES = ("StringIds", "NVTX_EVENTS", "ANALYSIS_DETAILS", "META_DATA_EXPORT", "CUPTI_ACTIVITY_KIND_KERNEL")


def is_capture(start: bytes) -> bool:
    return start.startswith((_SQLITE, _REPORT))


class Database:
    """nsys leaves out tables that have no rows, and older releases lack some columns."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self.tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def rows(self, table: str, columns: str) -> Iterable[Any]:
        """The columns named in `columns`. A missing table has no rows, and a missing column is None."""
        if table not in self.tables:
            return ()
        present = {row[1] for row in self._connection.execute(f"PRAGMA table_info({table})")}
        chosen = ", ".join(f'"{name}"' if name in present else "NULL" for name in columns.split())
        return self._connection.execute(f"SELECT {chosen} FROM {table}")


@contextlib.contextmanager
def open_capture(path: Path) -> Iterator[Database]:
    """Read-only, and nothing is written beside it: what must be unpacked or exported goes to a temporary folder."""
    with contextlib.ExitStack() as stack:
        file, is_report = path, read_start(path).startswith(_REPORT)
        try:
            with path.open("rb") as raw:
                packed = not is_capture(raw.read(len(_REPORT)))
            if packed or is_report:
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if packed:
                file = scratch / ("unpacked.nsys-rep" if is_report else "unpacked.sqlite")
                with file.open("wb") as unpacked:
                    unpacked.writelines(read_blocks(path))
            if is_report:
                file = _export(file, scratch / "exported.sqlite", path)
        except OSError as error:
            raise InputError(f"cannot unpack {path}: {error.strerror}. Set TMPDIR to a folder with room.") from None
        try:
            connection = sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro&immutable=1", uri=True)
            stack.callback(connection.close)
            connection.text_factory = lambda text: text.decode(errors="replace")
            database = Database(connection)
            if database.tables.isdisjoint(_OWN_TABLES):
                raise InputError(f"{path} is an SQLite database, but no export of Nsight Systems.")
            yield database
        except InputError:
            raise
        except (sqlite3.Error, TypeError, ValueError, AttributeError) as error:  # any column can hold any type
            raise InputError(f"{path} is cut off or damaged ({error}). Export or copy it again.") from None


def _export(report: Path, target: Path, shown: Path) -> Path:
    nsys = find_tool("nsys")
    if nsys is None:
        raise InputError(
            f"only nsys can read {shown}, and it is not on PATH. Install Nsight Systems, or run "
            "'nsys export --type sqlite' on the file where it was recorded and give the .sqlite file."
        )
    if report.suffix not in (".nsys-rep", ".qdrep"):  # nsys goes by the suffix
        link = target.with_name("linked.nsys-rep")
        link.symlink_to(report.absolute())
        report = link
    command = [str(nsys), "export", "--type=sqlite", f"--output={target}", str(report.absolute())]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, text=True, errors="replace")
    if done.returncode or not target.exists():
        said = " ".join((done.stderr or done.stdout).split())[-300:]
        raise InputError(
            f"nsys could not export {shown}: {said} It may be cut off, or from a newer nsys than {nsys}, "
            "in which case export it with that one."
        )
    return target
