"""The callback that an unedited script's Hugging Face Trainer gets."""

from threading import get_ident
from types import FrameType
from typing import Any

from torch import nn

from lightning_gpuprof.capture.session import Session, guarded
from lightning_gpuprof.config import Options
from lightning_gpuprof.formats import run_status
from lightning_gpuprof.integrations import handover
from lightning_gpuprof.integrations.huggingface import TransformersProfiler
from lightning_gpuprof.integrations.script.models import Models


def callback_for(trainer: Any) -> TransformersProfiler | None:
    """None if the script has its own."""
    handover.take_over()
    if any(isinstance(callback, TransformersProfiler) for callback in trainer.callback_handler.callbacks):
        return None
    return _AddedProfiler(dirpath=run_status.default_dirpath())


class _AddedProfiler(TransformersProfiler):
    def _new_session(self, options: Options, model: nn.Module) -> tuple[Session, nn.Module]:
        models = Models(model)
        return _SearchingSession(options, models), models


class _SearchingSession(Session):
    """Adds each model that the first step or a recorded one calls, such as a teacher or a reference model."""

    def __init__(self, options: Options, models: Models) -> None:
        self._models, self._is_first_step = models, True
        super().__init__(options, options.stages[0])

    def _begin_recording(self) -> None:
        if self._is_first_step:  # too early to have seen them called
            self._models.include_all_in_sight()
        self._models.fix_names()
        super()._begin_recording()

    def _rest(self) -> None:
        self._is_first_step &= self.in_step or self.step == self._run.plan.first_step
        if not (self.in_step and (self._is_first_step or self.recorder is not None)):
            super()._rest()

    def calling(self, callee: Any, frame: FrameType) -> bool:
        if self.in_step and (self._is_first_step or self.recorder is not None) and get_ident() == self._thread:
            self._find_model(callee, frame)
        return super().calling(callee, frame)

    @guarded
    def _find_model(self, callee: Any, frame: FrameType) -> None:
        sighting = self._models.sighting_of(callee, frame) if isinstance(callee, nn.Module) else None
        if sighting is not None and self._models.include(sighting) and self.recorder is not None:
            self._models.fix_names()
            self.add_new_layers()
