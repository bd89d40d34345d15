"""What all timers have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch

from lightning_gpuprof.capture.faults import CannotProfile
from lightning_gpuprof.capture.step.ranges import RangeMark
from lightning_gpuprof.schema.memory import KnownTensors
from lightning_gpuprof.schema.records import Note, Step

# Called as the model is first called. Steps with equal results should do the same work; None is like no other step.
KindOfStep = Callable[[], Hashable | None]
WeightGradients = dict[tuple[Hashable, int], tuple[int, int]]  # see `Trace.weight_gradients`
FindTensors = Callable[[], list[KnownTensors]]  # says which blocks of memory are the model's; slow, so called on demand


class Timer(ABC):
    """Measures the work inside the ranges of one step at a time. ``schema/timers.py`` says what each timer can measure.

    For each step the recorder calls `start`, then `enter` and `exit` for every range, then `stop`, and at last
    `reduce`.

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
        """Begin to measure. A step of the same kind as an earlier one may be light: see ``light_steps.py``."""

    @abstractmethod
    def enter(self, mark: RangeMark) -> Any:
        """A range opens on the calling thread. `exit` gets the result back."""

    @abstractmethod
    def exit(self, token: Any) -> None:
        """The range that `enter` gave this token for closes."""

    @abstractmethod
    def stop(self) -> None:
        """End the step, also after an error. Everything that `start` took is released."""

    @abstractmethod
    def reduce(self, weight_gradients: WeightGradients, find_tensors: FindTensors) -> Step | None:
        """Turn the stopped step into its record, and drop its raw events. None for a light step that did not repeat."""

    def forget_steps(self) -> None:  # noqa: B027
        """Record the next step of each kind in full."""

    def repeats_backward(self) -> bool:
        """Whether the backward that begins now repeats an earlier step's, so that its graph need not be read."""
        return False

    def save_trace(self, path: Path) -> None:
        """Write the stopped step in Chrome's format, or raise `CannotProfile` with the reason."""
        raise CannotProfile(f"the {self.name} timer records none. keep_trace needs the kernels or the cpu timer.")

    def layer_inputs(self, mark: RangeMark, args: tuple[Any, ...]) -> None:  # noqa: B027
        """A layer is about to run on these positional arguments."""

    def locate(self, tensor: torch.Tensor) -> tuple[int, int] | None:
        """The address and the bytes of a plain tensor's block, as this timer's traces have them; None if unknown."""
        return None

    def last_node(self) -> int | None:
        """The sequence number of the last autograd node that started in the stopped step."""
        return None

    def saves_to(self, folder: Path, rank: int) -> None:  # noqa: B027
        """Learn, before the first step, where the run's profile goes."""
