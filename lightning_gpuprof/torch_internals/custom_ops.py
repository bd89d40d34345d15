"""Keeping custom operators in sight of torch's profiler."""

import contextlib
from collections.abc import Iterator

import torch

from lightning_gpuprof.torch_internals import patches
from lightning_gpuprof.torch_internals.features import Feature, find

CUSTOM_OPERATORS = Feature(
    "torch._library.custom_ops:OPDEFS",
    reads=["_opoverload", "_op", "_cpp_dispatch_handle"],
    without="The FLOPs of custom operators are unknown, and missing from the totals",
)
_HAS_SHORT_CUT = torch.__version__ >= "2.14"


@contextlib.contextmanager
def custom_operators_recorded() -> Iterator[None]:
    """Send ``torch.library.custom_op`` operators through the C++ dispatcher, which is where calls are recorded.

    Recent releases call them by a short cut that leaves no event: their work would pass for 0 FLOPs.
    """
    with contextlib.ExitStack() as stack:
        if CUSTOM_OPERATORS.available():
            with CUSTOM_OPERATORS.attempted():
                for definition in list(find(CUSTOM_OPERATORS.needs[0]).values()):
                    overload = definition._opoverload
                    has_two_ways = _HAS_SHORT_CUT or hasattr(overload, "_cpp_dispatch_handle")
                    if has_two_ways and overload._op is not overload._cpp_dispatch_handle:
                        stack.enter_context(patches.replaced(overload, "_op", overload._cpp_dispatch_handle))
        yield
