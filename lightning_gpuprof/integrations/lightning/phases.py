"""The phases of a recorded step, from the actions that Lightning reports to its own profiler."""

import contextlib
from collections.abc import Callable
from typing import Any

from lightning_gpuprof.capture.session import Session
from lightning_gpuprof.capture.step.ranges import Entry
from lightning_gpuprof.formats.kineto.event_names import lightning_phase
from lightning_gpuprof.torch_internals import trainers


class PhaseWatch:
    """Follows ``trainer.profiler``, as no callback hook brackets the data wait or the transfer.

    Args:
        fetch_started: Called as Lightning asks for a batch, where a step begins.
        step_ended: Called after the module's own batch-end hook, where averaged weights are updated.
    """

    def __init__(self, session: Session, fetch_started: Callable[[], None], step_ended: Callable[[], None]) -> None:
        self._session = session
        self._fetch_started, self._step_ended = fetch_started, step_ended
        self._installed: contextlib.ExitStack | None = None
        self._open: dict[str, Entry | None] = {}

    @property
    def is_installed(self) -> bool:
        return self._installed is not None

    def install(self, profiler: Any) -> None:
        """It costs a fifth of a small step, so it is for recorded steps alone. Safe to repeat."""
        if self._installed is None:
            self._installed = contextlib.ExitStack()
            try:
                self._installed.enter_context(trainers.lightning_actions_seen(profiler, self._started, self._stopping))
            except Exception as error:
                self._session.give_up(error)

    def remove(self) -> None:
        installed, self._installed = self._installed, None
        self._open.clear()
        if installed is not None:
            installed.close()

    def _started(self, action: str) -> None:
        phase = lightning_phase(action)
        if phase is None or action in self._open or not self.is_installed:
            return
        if phase == "data":
            self._fetch_started()
        self._open[action] = self._session.open_phase(phase)

    def _stopping(self, action: str) -> None:
        if action in self._open:
            self._session.close_phase(self._open.pop(action))
        elif action.endswith("_batch_end") and action.startswith("[LightningModule]"):
            self._step_ended()
