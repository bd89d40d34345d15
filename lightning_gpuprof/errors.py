"""The errors and the warning that users meet."""

import contextlib
import importlib
import sys
import warnings
from typing import Any


class InputError(ValueError):
    """A setting or file that we cannot use. The message names the cause and the fix."""


class UnknownOptionError(InputError, TypeError):
    """An option that does not exist. Also a TypeError, as for any unexpected keyword."""


class ProfilerWarning(UserWarning):
    """Profiling was reduced or given up; training goes on."""


def warn(message: str) -> None:
    """Warn without ever raising, even where warnings are turned into errors."""
    text = f"lightning-gpuprof: {message}"
    try:
        warnings.warn(text, ProfilerWarning, stacklevel=2)
    except ProfilerWarning:
        with contextlib.suppress(OSError):
            print(text, file=sys.stderr)


def imported(module: str, *, needed_for: str, package: str | None = None) -> Any:
    """Import an optional module, or raise an error that says to install `package`, by default of the same name."""
    package = package or module
    try:
        return importlib.import_module(module)
    except ImportError as error:
        if error.name == module:
            raise InputError(f"{needed_for} needs {package}. Run: pip install {package}") from None
        raise InputError(
            f"{needed_for} needs {package}, which fails to import ({error}). Run: pip install --upgrade {package}"
        ) from error
