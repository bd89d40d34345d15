"""The callback that we add to the Hugging Face Trainer of an unedited script."""

from threading import get_ident
from types import FrameType
from typing import Any

from torch import nn

from lightning_gpuprof.capture.session import Session
from lightning_gpuprof.config import Options
from lightning_gpuprof.integrations import handover
from lightning_gpuprof.integrations.huggingface import TransformersProfiler
from lightning_gpuprof.integrations.unedited.models import ScriptModels
from lightning_gpuprof.launcher import run_status


def callback_for(trainer: Any) -> TransformersProfiler | None:
    """Our callback for this Trainer, or None if the script has added one itself."""
    handover.take_over()
    if any(isinstance(callback, TransformersProfiler) for callback in trainer.callback_handler.callbacks):
        return None
    return _AddedProfiler(dirpath=run_status.default_dirpath())


class _AddedProfiler(TransformersProfiler):
    """Differs from the public callback in that it also finds the models beside the Trainer's own."""

    def _new_session(self, options: Options, model: nn.Module) -> tuple[Session, nn.Module]:
        models = ScriptModels(model)
        return _ModelFindingSession(options, models), models


class _ModelFindingSession(Session):
    """Adds to the layer tree each model that the first step or a recorded one calls, such as a teacher."""

    def __init__(self, options: Options, models: ScriptModels) -> None:
        self._models, self._is_first_step = models, True
        super().__init__(options, options.stages[0])

    def _begin_recording(self) -> None:
        if self._is_first_step:  # too early to have seen them called
            self._models.include_all_in_scope()
        self._models.freeze_names()
        super()._begin_recording()

    def begin_step(self) -> None:
        super().begin_step()
        if self._is_first_step or self.recorder is not None:
            self.observer.tell_calls()

    def end_step(self, *args: Any, **kwargs: Any) -> None:
        self._is_first_step = self.observer.tells_calls = False
        super().end_step(*args, **kwargs)

    def calling(self, callee: Any, frame: FrameType) -> bool:
        if not isinstance(callee, nn.Module) or not self.in_step or get_ident() != self.observer.thread:
            return True
        seen = self._models.whole_model_of(callee, frame)
        if seen is not None and self._models.include([seen]) and self.recorder is not None:
            self._models.freeze_names()
            self.recording.add_new_layers()
        return seen is not None
