"""Writing to standard output and standard error, either of which may be closed, full or no longer read."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.reports.text.cells import printable


def write(text: str, *, as_file: bool = False) -> None:
    """Write to standard output at once. With `as_file`, in UTF-8 whatever the locale.

    Raises:
        InputError: If the text is lost. A reader that has had enough, such as ``head``, is no error.
    """
    stdout = sys.stdout
    if stdout is None:
        raise InputError("cannot write to standard output: it is closed.")
    if stdout.isatty():
        text = "\n".join(map(printable, text.split("\n")))
    encoding = "utf-8" if as_file else stdout.encoding or "utf-8"
    encoded = text.encode(encoding, "backslashreplace")
    with _output_errors():
        if as_file and hasattr(stdout, "buffer"):
            _write_all(stdout, encoded)
        else:
            stdout.write(encoded.decode(encoding))
        stdout.flush()


def _write_all(stream: TextIO, content: bytes) -> None:
    """Under ``python -u`` a write may take only a part, and only the next one reports a full disk."""
    rest = memoryview(content)
    while rest:
        rest = rest[stream.buffer.write(rest) :]


def tell(message: str, lead: str = "lightning-gpuprof: ", end: str = "\n") -> None:
    """Print one line on standard error, if that can be written."""
    with _message_errors():
        if sys.stderr is not None:
            print(lead + printable(message), end=end, file=sys.stderr, flush=True)


def flush() -> None:
    """Write out what others have printed, such as argparse's help."""
    with _message_errors():
        if sys.stderr is not None:
            sys.stderr.flush()
    with _output_errors():
        if sys.stdout is not None:
            sys.stdout.flush()


@contextlib.contextmanager
def _output_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        _discard(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            raise InputError(f"cannot write to standard output: {error.strerror}.") from None


@contextlib.contextmanager
def _message_errors() -> Iterator[None]:
    try:
        yield
    except OSError:
        _discard(sys.stderr)


def _discard(stream: TextIO) -> None:
    """Python flushes the stream once more as it exits, and would replace our exit code if that failed."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
