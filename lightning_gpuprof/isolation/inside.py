"""The script's side: what each Python of an isolated program does as it starts, and how it ends."""

import os

from lightning_gpuprof.isolation import children, layout, native_files, remote_files, trackers
from lightning_gpuprof.isolation.ending import wait_to_be_killed
from lightning_gpuprof.isolation.python_files import FileFunctions
from lightning_gpuprof.isolation.view import FileView

__all__ = ["enter", "wait_to_be_killed"]


def enter() -> None:
    """From here on, this process changes no file of the user's and reports to no tracker."""
    folder = os.environ[layout.VARIABLE]
    files = FileFunctions(FileView(folder))
    files.install()
    native_files.install(files)
    children._prepare_children(files, folder)
    remote_files._guard_remote_files(folder)
    trackers.install()
