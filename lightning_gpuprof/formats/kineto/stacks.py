"""The user's lines in a trace that was recorded with ``with_stack=True``."""

import functools
import re
import sys
from collections.abc import Hashable

from lightning_gpuprof.analysis.attribution import intervals
from lightning_gpuprof.analysis.attribution.intervals import Labelled
from lightning_gpuprof.analysis.attribution.syncs import is_sync, source_name
from lightning_gpuprof.schema.diagnosis import Caller
from lightning_gpuprof.schema.trace import Kind, Span, Trace

_FRAME = re.compile(r"([^<].*?|<ipython-input.*?>)\((\d+)\): ")
_INSTALLED = re.compile(r"(site|dist)-packages/|lib/python\d|torchinductor_")
# Kineto cuts the folders of sys.path off, so only its name tells an installed package from one of the user's.
_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "torchvision", "torchaudio", "torchmetrics", "torchao", "triton", "numpy", "einops", "tqdm"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "lightning_gpuprof"),
    *("transformers", "accelerate", "peft", "trl", "diffusers", "timm", "deepspeed", "apex", "bitsandbytes"),
    "typing_extensions",
}


@functools.lru_cache(maxsize=16384)
def users_source(frame: str) -> str | None:
    """``train.py:12`` for ``train.py(12): main``; None for a library's frame, or a built-in function."""
    match = _FRAME.match(frame)
    if match is None or _INSTALLED.search(match[1]) or match[1].partition("/")[0].removesuffix(".py") in _LIBRARIES:
        return None
    return f"{match[1]}:{match[2]}"


class UserFrames:
    """Collects the times in which the user's functions ran, to name the source of synchronisations and long gaps."""

    def __init__(self) -> None:
        self._threads: dict[Hashable, list[Labelled[str]]] = {}

    def add(self, thread: Hashable, start: int, end: int, source: str) -> None:
        self._threads.setdefault(thread, []).append((start, end, source))

    def add_stack(self, thread: Hashable, start: int, end: int, stack: str) -> None:
        """An older trace gives each operator its stack, the innermost frame first."""
        if source := next(filter(None, map(users_source, re.split(r";|\r?\n", stack))), None):
            self.add(thread, start, end, source)

    def add_to(self, trace: Trace) -> None:
        for thread, frames in self._threads.items():
            spans, running = trace.threads.get(thread, []), intervals.innermost(frames)
            syncs = [span for span in spans if span.kind is Kind.LAUNCH and is_sync(span.name)]
            for sync in syncs:
                if (source := intervals.label_at(running, sync.start)) is not None:
                    spans.append(Span(Kind.SOURCE, source_name(Caller(source)), sync.end, sync.end))
        of_the_loop = max(self._threads, key=lambda thread: len(trace.threads.get(thread, ())), default=None)
        running = intervals.innermost(self._threads.get(of_the_loop, ()))
        trace.callers = [(start, end, Caller(source, library=None)) for start, end, source in running]
