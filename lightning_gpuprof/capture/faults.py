"""What the user is told when profiling stops early."""

import traceback
from pathlib import Path

from lightning_gpuprof.errors import InputError, warn


class CannotProfile(Exception):
    """Profiling cannot go on, for a reason that is no bug of ours."""

    @classmethod
    def beside(cls, profiler: str = "another torch profiler") -> "CannotProfile":
        """The error for another profiler that is active."""
        return cls(f"{profiler} is active, and two profilers at once crash the process. Switch one of them off.")


def warn_stopped(error: Exception, folder: Path | None = None) -> None:
    """Warn that profiling has stopped. `folder` is where the run is saved."""
    warn(f"profiling is off for the rest of this run, and training goes on: {reason_for(error, folder)}")


def reason_for(error: Exception, folder: Path | None = None) -> str:
    """Put an error into words. Only a bug of ours gets its traceback."""
    if isinstance(error, CannotProfile | InputError):
        return str(error)
    if isinstance(error, OSError) and folder is not None:
        return f"cannot write to {folder} ({error.strerror or error}). Free some space, or set dirpath."
    return f"it failed with {error!r}.\n" + "".join(traceback.format_exception(error)).rstrip()
