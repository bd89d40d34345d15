"""Running real nsys, and writing rows in its schema."""

import contextlib
import os
import sqlite3
import subprocess
import sys

from lightning_gpuprof.formats.nsight_executables import find_tool
from tests.support.reference import python_path, require

KERNEL, RUNTIME = "CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_RUNTIME"


def nsys():
    path = find_tool("nsys")
    require(path, "nsys")
    return str(path)


def run_script(folder, source, *prefix, **variables):
    """Run `source` as a script in `folder`, after the words of `prefix`."""
    (folder / "train.py").write_text(source)
    environment = {key: value for key, value in os.environ.items() if key != "LIGHTNING_GPUPROF"}
    environment |= {"PYTHONPATH": python_path(), "OMP_NUM_THREADS": "1", **variables}
    command = [*prefix, sys.executable, "train.py"]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=400)


def launch(folder, source, *options, **variables):
    nsys()
    prefix = [sys.executable, "-m", "lightning_gpuprof", "nsys", "--dirpath", "out", *options, "--"]
    return run_script(folder, source, *prefix, **variables)


def query(path, sql, *values):
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(sql, values).fetchall()


def ranges(path):
    """(name, start, end, thread, payload) of each push/pop range, in order of time."""
    return query(
        path,
        "SELECT coalesce(text, value), start, end, globalTid, int64Value FROM NVTX_EVENTS "
        "LEFT JOIN StringIds ON id = textId WHERE eventType = 59 ORDER BY start",
    )


def export_every_table(report, target):
    command = [
        nsys(),
        "export",
        "--type=sqlite",
        "--lazy=false",
        "--force-overwrite=true",
        f"--output={target}",
        report,
    ]
    subprocess.run(command, check=True, capture_output=True)


def add_kernels(path, launches):
    """Add a kernel for each (thread, time of launch, duration) to an export that has every table."""
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:

        def insert(table, **values):
            required = {row[1]: 0 for row in connection.execute(f"PRAGMA table_info({table})") if row[3]}
            row = required | values
            connection.execute(
                f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", [*row.values()]
            )

        call, name = 10**6, 10**6 + 1
        insert("StringIds", id=call, value="cudaLaunchKernel_v7000")
        insert("StringIds", id=name, value="gemm")
        for number, (thread, time, duration) in enumerate(launches, 1):
            insert(RUNTIME, start=time, end=time + 1, globalTid=thread, correlationId=number, nameId=call)
            keys = {"correlationId": number, "globalPid": thread >> 24 << 24, "shortName": name, "demangledName": name}
            insert(KERNEL, start=time + 2, end=time + 2 + duration, **keys)


class Capture:
    """A made-up export. As in a real one, a table exists only once it has a row."""

    def __init__(self, path="made.sqlite"):
        self.path, self._strings, self._correlation = path, 0, 0
        self.pid = 7  # of the process that the next rows belong to
        self.add("ANALYSIS_DETAILS", duration=10**9, startTime=10**12)

    def add(self, table, **values):
        query(self.path, f"CREATE TABLE IF NOT EXISTS {table} ({', '.join(values)})")
        query(self.path, f"INSERT INTO {table} VALUES ({', '.join('?' * len(values))})", *values.values())

    def string(self, text):
        self._strings += 1
        self.add("StringIds", id=self._strings, value=text)
        return self._strings

    def range(self, text, start, end, thread=1, kind=59):
        self.add("NVTX_EVENTS", start=start, end=end, eventType=kind, text=text, globalTid=self.pid << 24 | thread)

    def launch(self, time, *durations, thread=1, call="cudaLaunchKernel_v7000", table=KERNEL, **columns):
        self._correlation += 1
        key = {"correlationId": self._correlation}
        self.add(RUNTIME, start=time, end=time + 1, globalTid=self.pid << 24 | thread, nameId=self.string(call), **key)
        for duration in durations:
            keys = {"globalPid": self.pid << 24, "shortName": self.string("kernel"), **key}
            self.add(table, start=time + 5, end=time + 5 + duration, **keys, **columns)
