"""Writing the log of a fake step: its operators, the memory that it allocates and frees, and where its blocks run.

The dispatch mode calls `StepLog.ran` after each operator. A result with a new storage is an allocation, and a weak
reference to that storage logs the free. `block_hooks` adds the block boundaries and the finished gradients.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from lightning_gpuprof.estimation.events import (
    PASS_IDS,
    UPDATE_IDS,
    Allocation,
    BlockBoundary,
    Free,
    GradientReady,
    LogEvent,
    TraceMarker,
)
from lightning_gpuprof.schema.fake_call import Operation
from lightning_gpuprof.torch_internals.fake.dispatch_mode import in_backward
from lightning_gpuprof.torch_internals.fake.values import StorageMap
from lightning_gpuprof.torch_internals.kineto import record_function
from lightning_gpuprof.torch_internals.tensors import base_of, tensors_in

MARK = "fake events from "  # followed by its number, this names the profiler range of a `TraceMarker`
# In backward torch does these in place, but not under a dispatch mode such as ours.
_IN_PLACE_IN_BACKWARD = frozenset(
    f"aten::{name}" for name in ("add", "scatter", "scatter_add", "index_put", "index_add", "masked_scatter")
)


@dataclass
class _LoggedStorage:
    """What the log knows of one tensor storage."""

    allocation: Allocation
    is_resident: bool = False
    parts_read: set[tuple[int, int]] | None = None  # of an input: the offset and the bytes of each view that was read


class StepLog:
    """Collects the events of a fake step. With `marks`, it ties them to the trace that a profiler is recording.

    Attributes:
        residents: The allocations that are older than the step, such as weights and inputs.
    """

    def __init__(self, marks: bool) -> None:
        self.residents: list[Allocation] = []
        self.events: list[LogEvent] = []
        self._storages: StorageMap[_LoggedStorage] = StorageMap(self._freed)
        self._identities = itertools.count(PASS_IDS)
        self._marks = itertools.count() if marks else None
        self._overwritten: tuple[_LoggedStorage, _LoggedStorage] | None = (
            None  # the last operator's first input, and its result
        )
        self._paused = False
        self._has_read_weights = False  # until it has, a tensor that the step creates counts as its batch

    def take_events(self) -> list[LogEvent]:
        """Return the events so far, and start a new list.

        Consecutive frees are sorted, so that equal steps give equal logs: autocast's cache frees in no fixed order.
        """
        events: list[LogEvent] = []
        for are_frees, group in itertools.groupby(self.events, key=lambda event: type(event) is Free):
            row = list(group)
            events += sorted(row, key=attrgetter("identity")) if are_frees else row
        self.events = []
        return events

    def begin_update(self) -> None:
        """Start a separate log for the optimizer's step."""
        self.residents, self.events = [], []
        self._identities = itertools.count(UPDATE_IDS)

    def add(self, event: LogEvent) -> None:
        self.mark()
        self.events.append(event)

    def mark(self) -> None:
        """Put a marker both into the log and into the profiler's trace, if one is being recorded."""
        if self._marks is not None:
            self.events.append(mark := TraceMarker(next(self._marks)))
            with record_function(f"{MARK}{mark.number}"):
                pass

    def keep(self, tensor: torch.Tensor) -> None:
        """From now on, the tensor's memory is neither allocated nor freed in this log."""
        storage = self._storages.get(tensor) or _LoggedStorage(Allocation(next(self._identities), 0))
        storage.is_resident = True
        self._storages.set(tensor, storage)

    def add_resident(self, tensor: torch.Tensor, size: int) -> int:
        """Log a weight or a buffer as older than the step, and return the identity of its allocation."""
        is_half = tensor.dtype in (torch.bfloat16, torch.float16) and size == 2 * tensor.numel()
        storage = self._storages.get(tensor) or self._resident(size, first_size=2 * size if is_half else 0)
        self._storages.set(tensor, storage)
        return storage.allocation.identity

    def add_held(self, size: int) -> None:
        """Log memory that is older than the step, and that the step never reads."""
        self._resident(size)

    def add_state(self, tensors: Iterable[torch.Tensor]) -> None:
        """Log an optimizer's state, which the first step allocates at this point and later steps find in place."""
        self.mark()
        for tensor in tensors:
            if tensor.layout is torch.strided and tensor.dim() and self._storages.get(tensor) is None:
                self._storages.set(tensor, _LoggedStorage(self._allocate(tensor.untyped_storage().nbytes(), once=True)))

    def locate(self, tensor: torch.Tensor) -> tuple[int, int] | None:
        """The identity and the size of a tensor's allocation; None if it takes no memory."""
        storage = self._storages.get(tensor) if tensor.layout is torch.strided else None
        return (storage.allocation.identity, storage.allocation.size) if storage and storage.allocation.size else None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def close(self) -> None:
        """The step is over: what is freed from now on is no part of it."""
        self._storages.clear()
        self._paused = True

    def ran(self, operation: Operation, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        """Log an operator, after the allocations of its results."""
        if self._paused:
            return
        self.mark()
        self._overwritten = None
        if operation.on_host:
            self.events.append(operation)
            return
        for tensor in inputs:
            self._note_input(tensor)
        is_input = not inputs and not self._has_read_weights
        for tensor in outputs:
            if tensor.layout is torch.strided and self._storages.get(tensor) is None:
                allocation = self._allocate(tensor.untyped_storage().nbytes(), is_input=is_input)
                self._storages.set(tensor, _LoggedStorage(allocation))
        self.events.append(operation)
        if operation.name in _IN_PLACE_IN_BACKWARD and in_backward() and not torch.is_grad_enabled():
            self._note_overwriting(inputs[0], outputs[0])

    def _note_input(self, tensor: torch.Tensor) -> None:
        """Log a tensor that the step did not make as resident.

        Only the parts that are read count, since the rest of a dataset need not be on the device.
        """
        storage = self._storages.get(tensor)
        if storage is None:
            if tensor.layout is not torch.strided or not tensor.dim():
                return
            storage = self._resident(0, is_input=not isinstance(tensor, torch.nn.Parameter))
            storage.parts_read = set()
            self._storages.set(tensor, storage)
        self._has_read_weights |= storage.is_resident and not storage.allocation.is_input
        if storage.parts_read is not None:
            storage.parts_read.add((int(tensor.storage_offset()), tensor.numel() * tensor.element_size()))
            read_bytes = sum(size for _, size in storage.parts_read)
            storage.allocation.size = min(read_bytes, tensor.untyped_storage().nbytes())

    def _note_overwriting(self, source: torch.Tensor, result: torch.Tensor) -> None:
        """Remember that the result could reuse the source's memory, as it does if the source is freed next."""
        old, new = self._storages.get(source), self._storages.get(result)
        if old and new and base_of(source) is None and old.allocation.size == new.allocation.size:
            self._overwritten = (old, new)

    def _freed(self, storage: _LoggedStorage) -> None:
        if storage.is_resident:
            return
        if self._overwritten is not None and storage is self._overwritten[0]:
            result = self._overwritten[1]  # nothing else needed the input, so the result takes its memory
            result.allocation.size = 0
            result.allocation, self._overwritten = storage.allocation, None
        else:
            self.add(Free(storage.allocation.identity))

    def _resident(self, size: int, is_input: bool = False, first_size: int = 0) -> _LoggedStorage:
        self.residents.append(Allocation(next(self._identities), size, is_input=is_input, first_size=first_size))
        return _LoggedStorage(self.residents[-1], is_resident=True)

    def _allocate(self, size: int, once: bool = False, is_input: bool = False) -> Allocation:
        allocation = Allocation(next(self._identities), size, once=once, is_input=is_input)
        self.events.append(allocation)
        return allocation


@contextlib.contextmanager
def block_hooks(log: StepLog, blocks: Sequence[nn.Module], weights: Sequence[nn.Parameter]) -> Iterator[None]:
    """Inside, hooks log where each block starts and ends in both passes, and where each gradient is complete."""
    with contextlib.ExitStack() as stack:
        for index, block in enumerate(blocks):
            before = functools.partial(_before_forward, log, index)
            stack.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(block.register_forward_hook(functools.partial(_after_forward, log, index)))
        for index, weight in enumerate(weights):
            if weight.requires_grad:
                stack.enter_context(weight.register_post_accumulate_grad_hook(functools.partial(_ready, log, index)))
        yield


def _before_forward(log: StepLog, block: int, _module: nn.Module, args: Any, kwargs: Any) -> None:
    """Log a block's start, and arrange to log the end of its backward, when all its inputs have their gradients.

    Under reentrant checkpointing this hook also runs in backward, and is the only sign that the block starts there.
    """
    log.add(BlockBoundary(block, starts=True))
    if not in_backward():
        inputs = _computed((args, kwargs))
        ends = _on_call(len(inputs), log, BlockBoundary(block, starts=False))
        for tensor in inputs:
            tensor.register_hook(ends)


def _after_forward(log: StepLog, block: int, _module: nn.Module, _args: Any, output: Any) -> None:
    """Log a block's end, and arrange to log the start of its backward, at the autograd node of any of its outputs.

    A node's hooks run after those of its tensor, so the block that took this output has ended by then. That may be the
    same block, if it runs twice in a row.
    """
    if not in_backward():
        log.add(BlockBoundary(block, starts=False))
        starts = _on_call(1, log, BlockBoundary(block, starts=True))
        for tensor in _computed(output):
            tensor.grad_fn.register_prehook(starts)


def _computed(values: Any) -> list[Any]:
    return [tensor for tensor in tensors_in(values) if tensor.grad_fn is not None]


def _on_call(number: int, log: StepLog, boundary: BlockBoundary) -> Callable[[Any], None]:
    """Make a hook that logs the boundary when it is called for the `number`-th time."""
    calls = itertools.count(1)

    def hook(_gradients: Any) -> None:
        if next(calls) == number:
            log.add(boundary)

    return hook


def _ready(log: StepLog, index: int, weight: torch.Tensor) -> None:
    allocation = None if weight.grad is None else log.locate(weight.grad)
    log.add(GradientReady(index, allocation[0] if allocation else None))
