"""One rank's memory under full sharding, as ``fully_shard`` runs it with each repeated block as a unit.

The model keeps its full-size stand-ins, which take no memory in the log. What they would take while gathered, and the
buffers of the collectives, go into the log as each unit starts and ends.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import ceil
from typing import Any

import torch
from torch import nn

from lightning_gpuprof.capture.step.model_map import tensors_in
from lightning_gpuprof.estimation.allocator import Allocation
from lightning_gpuprof.estimation.step_log import StepLog
from lightning_gpuprof.torch_internals.fake.operators import in_backward


@dataclass(eq=False)
class _Unit:
    parameters: list[nn.Parameter]
    gathered: list[Allocation] = field(default_factory=list)  # each parameter in full
    prefetched: Allocation | None = None  # the output of its all-gather


class Sharding:
    """Attributes:
    shard_of: This rank's part of each parameter, by the parameter's id. The optimizer updates these.
    """

    def __init__(self, model: nn.Module, ranks: int, stored_bytes: dict[int, int], log: StepLog) -> None:
        self._ranks, self._stored_bytes, self._log = ranks, stored_bytes, log
        with log.paused():
            self.shard_of = {id(parameter): _shard(parameter, ranks) for parameter in model.parameters()}
        self._blocks = {block: _Unit(parameters) for block, parameters in _blocks(model).items()}
        in_blocks = {id(parameter) for unit in self._blocks.values() for parameter in unit.parameters}
        self._root = _Unit([parameter for parameter in model.parameters() if id(parameter) not in in_blocks])
        self._forward_order: list[_Unit] = []
        self._in_backward: _Unit | None = None
        self._last_gather: Allocation | None = None  # kept, so that the next all-gather overlaps its copy
        self._last_reduction: Allocation | None = None

    def shard_bytes(self, parameter: torch.Tensor) -> int:
        rows = len(parameter) if parameter.dim() else 1
        return self._stored_bytes[id(parameter)] * ceil(rows / self._ranks) // max(1, rows)

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """The root stays gathered until its backward ends."""
        with contextlib.ExitStack() as stack:
            for block, unit in self._blocks.items():
                stack.enter_context(block.register_forward_pre_hook(functools.partial(self._before_forward, unit)))
                stack.enter_context(block.register_forward_hook(functools.partial(self._after_forward, unit)))
            self._gather_in_forward(self._root)
            yield
        self._release(self._last_gather)

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        self._prefetch()
        yield
        self._reduce(self._in_backward)
        self._reduce(self._root)
        self._release(self._last_reduction)
        for unit in self._blocks.values():
            self._release(unit.prefetched)

    def _before_forward(self, unit: _Unit, *_: Any) -> None:
        if not in_backward():
            self._gather_in_forward(unit)

    def _after_forward(self, unit: _Unit, _module: nn.Module, _args: Any, output: Any) -> None:
        if in_backward():
            return
        self._reshard(unit)
        differentiable = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        self._forward_order.append(unit)
        for tensor in differentiable:
            tensor.register_hook(lambda _: self._before_backward(unit))

    def _before_backward(self, unit: _Unit) -> None:
        if unit is self._in_backward:
            return
        self._reduce(self._in_backward)
        self._in_backward = unit
        buffer, unit.prefetched = unit.prefetched or self._all_gather(unit), None
        self._copy_out(unit)
        self._release(buffer)
        if unit in self._forward_order:
            del self._forward_order[self._forward_order.index(unit) :]
        self._prefetch()

    def _prefetch(self) -> None:
        if self._forward_order and self._forward_order[-1].prefetched is None:
            self._forward_order[-1].prefetched = self._all_gather(self._forward_order[-1])

    def _gather_in_forward(self, unit: _Unit) -> None:
        buffer = self._all_gather(unit)
        self._release(self._last_gather)
        self._last_gather = buffer
        self._copy_out(unit)

    def _all_gather(self, unit: _Unit) -> Allocation:
        return self._log.allocate(self._ranks * sum(map(self.shard_bytes, unit.parameters)), "all-gather")

    def _copy_out(self, unit: _Unit) -> None:
        unit.gathered = [self._log.allocate(self._ranks * self.shard_bytes(each)) for each in unit.parameters]

    def _reshard(self, unit: _Unit) -> None:
        while unit.gathered:
            self._log.free(unit.gathered.pop())

    def _reduce(self, unit: _Unit | None) -> None:
        """Copy the unit's gradients into one buffer, of which this rank keeps its part."""
        if unit is None:
            return
        self._reshard(unit)
        trained = [parameter for parameter in unit.parameters if parameter.grad is not None]
        if not trained:
            return
        self._release(self._last_reduction)
        self._last_reduction = self._log.allocate(self._ranks * sum(map(self.shard_bytes, trained)))
        shards = [self.shard_of[id(parameter)] for parameter in trained]
        for parameter in trained:
            parameter.grad = None
        if all(shard.grad is not None for shard in shards):  # a block that ran twice adds to them
            return
        with self._log.on_stream("reduce-scatter"):
            flat = shards[0].new_empty(sum(shard.numel() for shard in shards))
        for shard, part in zip(shards, flat.split([shard.numel() for shard in shards]), strict=True):
            shard.grad = part.view(shard.shape) if part.dtype == shard.dtype else torch.empty_like(shard)

    def _release(self, buffer: Allocation | None) -> None:
        if buffer is not None:
            self._log.free(buffer)


def _shard(parameter: nn.Parameter, ranks: int) -> nn.Parameter:
    rows, *rest = parameter.shape or (1,)
    return nn.Parameter(parameter.detach().new_empty(ceil(rows / ranks), *rest), parameter.requires_grad)


def _blocks(model: nn.Module) -> dict[nn.Module, list[nn.Parameter]]:
    """The outermost repeated modules, each with the parameters that nothing outside it shares."""
    owners: dict[int, int] = {}
    for _, parameter in model.named_parameters(remove_duplicate=False):
        owners[id(parameter)] = owners.get(id(parameter), 0) + 1
    return {
        block: [parameter for parameter in block.parameters() if owners[id(parameter)] == 1]
        for block in _repeated(model)
    }


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    children = [child for child in module.children() if any(True for _ in child.parameters())]
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    for child in children:
        siblings = [other for other in children if type(other) is type(child)]
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if is_stack and not is_container and (len(siblings) > 1 or isinstance(module, nn.ModuleList)):
            yield child
        else:
            yield from _repeated(child)
