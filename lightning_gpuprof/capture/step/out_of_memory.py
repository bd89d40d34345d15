"""Where a recorded step ran out of memory."""

import traceback

from lightning_gpuprof.capture.step.recorder import Recorder
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.torch_internals import module_calls


def note_on(error: BaseException | None, recorder: Recorder) -> Note | None:
    """For the error that ended a stopped step; None if it is of another kind."""
    if error is None or "out of memory" not in str(error).lower():
        return None
    layer, phase = _running_layer(error, recorder)
    where = "outside every layer" if layer is None else f"in the {phase} of layer {layer or '(root)'}"
    return Note("out-of-memory", f"Step {recorder.step} ran out of memory {where}.")


def _running_layer(error: BaseException, recorder: Recorder) -> tuple[str | None, str]:
    """The layer and the pass in which the error arose."""
    called = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if mark := recorder.model.marks.get(id(module_calls.called_in(frame))):
            called = mark.name
    if not recorder.backward.failed:
        return called, "forward"
    if called is not None:
        return called, "recompute"
    return recorder.last_backward_layer(), "backward"
