"""What the ``nsys`` and ``ncu`` commands both do once the tool has ended."""

import contextlib
from collections.abc import Iterator

from lightning_gpuprof.cli import streams
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.nsight.tools import explain


def explain_errors(output: str) -> None:
    """Say what each known error in a tool's output means."""
    for explanation in explain(output):
        streams.tell(explanation)


@contextlib.contextmanager
def keeping_failure(exit_code: int) -> Iterator[None]:
    """If the program failed, a report that cannot be made is only a message: the exit code stays the program's."""
    try:
        yield
    except InputError as error:
        if exit_code == 0:
            raise
        streams.tell(str(error))
