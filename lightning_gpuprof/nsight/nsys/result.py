"""After nsys has run: joining its kernels into the saved profiles."""

import os
import tempfile
from pathlib import Path

from lightning_gpuprof.formats import saved_profile
from lightning_gpuprof.formats.sources import read_ranks
from lightning_gpuprof.schema.records import Header, Step


def runs_in(folder: Path) -> list[Path]:
    """The profiles that the program saved, one for each fit, test and so on, oldest first."""
    started = {}
    for run in filter(Path.is_dir, folder.iterdir()):
        if files := saved_profile.rank_files(run):
            started[run] = min(file.stat().st_mtime for file in files)
    return sorted(started, key=started.__getitem__)


def keep_kernels(run: Path) -> None:
    """Save the joined steps in the profile, so that it can be shared without the report and its environment."""
    with tempfile.TemporaryDirectory(dir=run) as scratch:
        for stream in read_ranks(run):
            header, *records = stream
            if isinstance(header, Header) and any(isinstance(record, Step) and record.timed for record in records):
                saved_profile.Writer(Path(scratch), header).write(*records)
        for file in Path(scratch).iterdir():
            os.replace(file, run / file.name)
