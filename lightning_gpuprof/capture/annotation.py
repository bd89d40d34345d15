"""`annotate`, with which users name a part of their step."""

from contextlib import ContextDecorator
from typing import Any

from torch.compiler import is_compiling

from lightning_gpuprof.capture import observer
from lightning_gpuprof.capture.step import ranges
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.schema.records import encodable
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals import dynamo


class annotate(ContextDecorator):
    """Name a part of the step, as ``with annotate("generator"):`` or as a decorator.

    It becomes an NVTX range and an entry in the profile's ``ranges``, with the cost of all that ran inside it and of
    that work's backward. Inside a compiled region it does nothing.

    Args:
        name: Keep it the same from step to step, so that its calls add up.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise InputError(f'annotate takes a name, not {name!r}: write annotate("generator").')
        self._name = name if is_compiling() else encodable(name)
        self._opened: list[Any] = []  # a recorder and its range, or else None and whether NVTX got a range

    def _recreate_cm(self) -> "annotate":
        return annotate(self._name)  # a decorated function may run on several threads

    def __enter__(self) -> "annotate":
        if is_compiling():
            return self
        if recorder := observer.active():
            self._opened.append((recorder, recorder.guard(recorder.open, Kind.RANGE, self._name)))
        else:
            listening = ranges.tool_is_listening()
            if listening:
                ranges.domain().push_range(ranges.mark_of(Kind.RANGE, self._name).attributes)
            self._opened.append((None, listening))
        return self

    def __exit__(self, *_: object) -> None:
        if is_compiling() or not self._opened:
            return
        recorder, entry = self._opened.pop()
        if recorder is not None:
            recorder.guard(recorder.close, entry)
        elif entry:
            ranges.domain().pop_range()


dynamo.never_compile([annotate.__enter__, annotate.__exit__])
