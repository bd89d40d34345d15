"""The private parts of ``torch.cuda`` that ``capture/device.py`` needs: empty kernels, and resets of the peak."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_gpuprof.torch_internals import patches
from lightning_gpuprof.torch_internals.features import Feature, find

EMPTY_KERNELS = Feature(
    "torch.cuda:_sleep", without="CUPTI may lose the first kernels of a step, and what it costs afterwards is unknown"
)

PEAK_RESETS = Feature(
    reads=["_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"],
    without="The run's peak may read low where the script resets it",
)


@contextlib.contextmanager
def before_peak_resets(action: Callable[[], None]) -> Iterator[None]:
    """Call back before anyone resets the allocator's peak, by whichever public name."""

    def wrap(reset: Any) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            action()
            return reset(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for name in PEAK_RESETS.reads:
            if hasattr(torch._C, name):
                stack.enter_context(patches.wrapped(torch._C, name, wrap))
        yield


def launch_empty_kernels(count: int) -> None:
    """Launch kernels on the current device that do nothing, are no operators and allocate nothing."""
    if EMPTY_KERNELS.available():
        spin = find(EMPTY_KERNELS.needs[0])
        with EMPTY_KERNELS.attempted():
            for _ in range(count):
                spin(0)
