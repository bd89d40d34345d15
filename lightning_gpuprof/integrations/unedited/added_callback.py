"""The callback that an unedited script's Hugging Face Trainer gets."""

import threading
import weakref
from types import FrameType
from typing import Any

from torch import nn

from lightning_gpuprof.capture.faults import warn_stopped
from lightning_gpuprof.formats import run_status
from lightning_gpuprof.integrations import handover
from lightning_gpuprof.integrations.huggingface import TransformersProfiler
from lightning_gpuprof.integrations.step_counter import StepCounter
from lightning_gpuprof.integrations.unedited import models
from lightning_gpuprof.torch_internals.loop_events import Listener, LoopEvents


def callback_for(trainer: Any) -> TransformersProfiler | None:
    """None if the script has its own."""
    handover.take_over()
    if any(isinstance(callback, TransformersProfiler) for callback in trainer.callback_handler.callbacks):
        return None
    return _AddedProfiler(dirpath=run_status.default_dirpath())


class _ModelSearch(Listener):
    """Adds each model that is called to `found`, such as a teacher or a reference model."""

    def __init__(self, found: models.Models) -> None:
        self.events = LoopEvents(self)
        self.found = found
        self._thread = threading.get_ident()

    def calling(self, callee: Any, args: tuple[Any, ...] | None, frame: FrameType) -> None:
        try:
            is_of_the_trainer = threading.get_ident() == self._thread
            if is_of_the_trainer and isinstance(callee, nn.Module) and not self.found.holds(callee):
                self.found.include(models.sight(callee, frame))
        except Exception as error:
            self.events.remove()
            warn_stopped(error)


class _AddedProfiler(TransformersProfiler):
    """Finds the other models during the first batch."""

    _search: _ModelSearch | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_search": None}

    def _root_for(self, model: nn.Module) -> nn.Module:
        found = models.Models()
        found.include(models.Sighting("model", weakref.ref(model)))
        self._search = _ModelSearch(found)
        self._watching.callback(self._end_search)
        return found

    def _begin_step(self, loop: StepCounter) -> None:
        if self._search is not None and loop.records_step:  # too early to have seen them called
            try:
                self._search.found.include_all_in_sight()
            except Exception as error:
                self._finish(error)
                warn_stopped(error)
            self._end_search()
        elif self._search is not None:
            self._search.events.install()
        loop.begin_step()

    def _end_step(self, loop: StepCounter) -> None:
        self._end_search()
        loop.end_step()

    def _end_search(self) -> None:
        search, self._search = self._search, None
        if search is not None:
            search.events.remove()
