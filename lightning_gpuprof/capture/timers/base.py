"""What a timer does: it watches one step at a time, and reduces it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch

from lightning_gpuprof.capture.faults import CannotProfile
from lightning_gpuprof.capture.step.ranges import RangeMark
from lightning_gpuprof.schema.memory import KnownTensors
from lightning_gpuprof.schema.records import Note, Step

KindOfStep = Callable[[], Hashable | None]  # asked as the model is first called; None if it may repeat no other step
WeightGradients = dict[tuple[Hashable, int], tuple[int, int]]  # see `Trace.weight_gradients`
FindTensors = Callable[[], list[KnownTensors]]  # says which blocks of memory are the model's; slow, so called on demand


class Timer(ABC):
    """Measures the work inside a step's ranges. ``schema/timers.py`` says what each can measure.

    Attributes:
        notes: For the report, such as why this timer was chosen.
        needs_backward_ranges: Whether each layer's backward must open a range, as the timer sees no autograd nodes.
        sees_allocations: Whether its traces hold the device's allocations.
    """

    name: str
    needs_backward_ranges = False
    sees_allocations = False
    notes: tuple[Note, ...] = ()

    @abstractmethod
    def start(self, step: int, kind_of_step: KindOfStep | None = None) -> None:
        """A step of the same kind as an earlier one of its window may be recorded lightly: see ``light_steps.py``."""

    @abstractmethod
    def enter(self, mark: RangeMark) -> Any:
        """A range opens on the calling thread. `exit` gets the result back."""

    @abstractmethod
    def exit(self, token: Any) -> None: ...

    @abstractmethod
    def stop(self) -> None:
        """End the step, also after an error. Everything that `start` took is released."""

    @abstractmethod
    def reduce(self, weight_gradients: WeightGradients, find_tensors: FindTensors) -> Step | None:
        """The stopped step; None for a light one that did not repeat the earlier one. Its raw events are dropped."""

    def forget_steps(self) -> None:  # noqa: B027
        """No later step is to repeat one of those so far."""

    def repeats_backward(self) -> bool:
        """Whether the backward that begins now is an earlier step's, whose graph has been read."""
        return False

    def save_trace(self, path: Path) -> None:
        """Write the stopped step in Chrome's format, or raise `CannotProfile` with the reason."""
        raise CannotProfile(f"the {self.name} timer records none. keep_trace needs the kernels or the cpu timer.")

    def layer_inputs(self, mark: RangeMark, args: tuple[Any, ...]) -> None:  # noqa: B027
        """A layer is about to run on these positional arguments."""

    def locate(self, tensor: torch.Tensor) -> tuple[int, int] | None:
        """The address under which its trace has a plain tensor's block, and the block's bytes."""
        return None

    def last_node(self) -> int | None:
        """The sequence number of the last autograd node that started in the stopped step."""
        return None

    def saves_to(self, folder: Path, rank: int) -> None:  # noqa: B027
        """Before the first step: where the run's profile goes."""
