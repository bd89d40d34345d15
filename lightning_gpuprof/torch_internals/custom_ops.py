"""Keeping custom operators in sight of torch's profiler. This uses private parts of torch, where they exist."""

import contextlib
import sys
from collections.abc import Iterator

from lightning_gpuprof.torch_internals import private


@contextlib.contextmanager
def dispatched() -> Iterator[None]:
    """Send ``torch.library.custom_op`` operators through the C++ dispatcher, which is where calls are recorded.

    Recent releases call them by a short cut that leaves no event: their work would pass for 0 FLOPs.
    """
    definitions = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})
    with contextlib.ExitStack() as stack:
        for definition in list(definitions.values()):
            overload = getattr(definition, "_opoverload", None)
            if overload is not None and getattr(overload, "_pyobj_dispatcher", None) is not None:
                stack.enter_context(private.replaced(overload, "_op", overload._cpp_dispatch_handle))
        yield
