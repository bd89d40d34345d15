"""Where the model's tensors lie on the device, so that the blocks of a trace can be told apart."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from lightning_gpuprof.capture.step.model_map import ModelMap, Owned
from lightning_gpuprof.capture.step.ranges import mark_of
from lightning_gpuprof.capture.timers.base import Timer
from lightning_gpuprof.schema.compiled import common_ancestor
from lightning_gpuprof.schema.memory import STEP_END, STEP_START, KnownTensor, KnownTensors
from lightning_gpuprof.schema.trace import Kind
from lightning_gpuprof.torch_internals import tensors
from lightning_gpuprof.torch_internals.tensors import ByteCounter, tensors_in

Locate = Callable[[torch.Tensor], tuple[int, int] | None]  # a plain tensor's block: its address and its bytes


class ModelBlocks:
    """Finds the blocks of a model's parameters, gradients and optimizer state, as they are at each call."""

    def __init__(self, model: ModelMap, locate: Locate) -> None:
        self._model, self._locate = model, locate

    def parameters(self) -> list[KnownTensor]:
        return self._held(self._model.weights())

    def gradients(self, parameters: Owned) -> list[KnownTensor]:
        return self._held((layer, grad) for layer, parameter in parameters if (grad := parameter.grad) is not None)

    def optimizer_state(self, optimizers: Iterable[Any]) -> list[KnownTensor]:
        layers = {id(parameter): layer for layer, parameter in self._model.owned_parameters()}
        return self._held(
            (layers.get(id(parameter)), tensor)
            for optimizer in optimizers
            for parameter, state in getattr(optimizer, "state", {}).items()
            for tensor in tensors_in(state)
        )

    def _held(self, by_layer: Iterable[tuple[str | None, Any]]) -> list[KnownTensor]:
        """A block that several layers share, such as a flat buffer, is their common ancestor's."""
        counter = ByteCounter()
        found: dict[int, KnownTensor] = {}
        whole: set[int] = set()
        for layer, tensor in by_layer:
            for part in tensors.local_tensors(tensor):
                if (block := self._locate(part)) is None:
                    continue
                address, capacity = block
                held, item_bytes = found.get(address), part.itemsize if part.is_floating_point() else 0
                if held is None and part.nbytes == capacity:  # as most do, it has its block to itself
                    found[address] = KnownTensor(address, capacity, layer, item_bytes)
                    whole.add(address)
                elif address not in whole and (size := counter.new_bytes(part)):
                    if held is None:
                        held = found[address] = KnownTensor(address, 0, layer, item_bytes)
                    elif held.layer is not None and layer is not None:
                        held.layer = common_ancestor((held.layer, layer))
                    held.bytes = min(held.bytes + size, capacity)
        return list(found.values())


class StepBlocks:
    """Collects one step's holdings, if its timer sees allocations. An empty range in the trace dates each."""

    def __init__(self, model: ModelMap, timer: Timer) -> None:
        self.locate = timer.locate if timer.sees_allocations else None
        self._blocks = None if self.locate is None else ModelBlocks(model, self.locate)
        self._timer = timer
        self._gradients: list[KnownTensors] = []
        self._graph_dates: list[str] = []
        self._state: list[KnownTensors] = []

    def before_step(self, model: ModelMap) -> None:
        if self._blocks is not None:
            self._gradients.append(
                KnownTensors("gradients", self._blocks.gradients(model.owned_parameters()), STEP_START)
            )

    def before_backward(self) -> None:
        if self._blocks is not None:
            self._graph_dates.append(self._date(f"saved {len(self._graph_dates)}"))

    def after_backward(self, parameters: Owned) -> None:
        if self._blocks is not None:
            date = self._date(f"gradients {len(self._gradients)}")
            self._gradients.append(KnownTensors("gradients", self._blocks.gradients(parameters), date))

    def _date(self, name: str) -> str:
        self._timer.exit(self._timer.enter(mark_of(Kind.NOTE, name)))
        return name

    def note_state(self, optimizers: Iterable[Any], when: str = STEP_END) -> None:
        """The parameters and the optimizers' state, in place of any that were noted before."""
        if self._blocks is not None:
            self._state = [
                KnownTensors("parameters", self._blocks.parameters(), when),
                KnownTensors("optimizer", self._blocks.optimizer_state(optimizers), when),
            ]

    def finish(self, saved_blocks: Callable[[], list[list[KnownTensor]]]) -> list[KnownTensors]:
        """`saved_blocks` gives what was saved at each backward call, or nothing if that is out of sight."""
        if self._blocks is None:
            return []
        return [
            *self._state,
            *self._gradients,
            *(KnownTensors("saved", held, date) for held, date in zip(saved_blocks(), self._graph_dates, strict=False)),
        ]
