"""Keeping custom operators in sight of torch's profiler."""

import contextlib
from collections.abc import Iterator

from lightning_gpuprof.torch_internals import patches
from lightning_gpuprof.torch_internals.features import Feature, find

DEFINITIONS = Feature("torch._library.custom_ops:OPDEFS", without="Custom operators may be missing from the figures")


@contextlib.contextmanager
def dispatched() -> Iterator[None]:
    """Send ``torch.library.custom_op`` operators through the C++ dispatcher, which is where calls are recorded.

    Recent releases call them by a short cut that leaves no event: their work would pass for 0 FLOPs.
    """
    definitions = list(find(DEFINITIONS.needs[0]).values()) if DEFINITIONS.available() else []
    with contextlib.ExitStack() as stack:
        for definition in definitions:
            overload = getattr(definition, "_opoverload", None)
            if overload is not None and getattr(overload, "_pyobj_dispatcher", None) is not None:
                stack.enter_context(patches.replaced(overload, "_op", overload._cpp_dispatch_handle))
        yield
