"""Watching what the loop does between a recorded step and the next, as that can keep the GPU waiting too."""

import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Iterable
from types import FrameType

from lightning_gpuprof.capture import observer
from lightning_gpuprof.capture.user_code import FrameCopy, Sampler, caller_in, caller_unless_ours, frames_from
from lightning_gpuprof.schema.diagnosis import BETWEEN_STEPS, OUR_WORK, Caller, Idle, StallSite
from lightning_gpuprof.schema.records import BetweenSteps
from lightning_gpuprof.torch_internals import sync_calls


class BetweenStepsWatch:
    """Samples the calling thread's stack, and counts its synchronisations, from a step's end until `stop`."""

    def __init__(self, step: int) -> None:
        self._step, self._thread = step, threading.get_ident()
        self._syncs: Counter[Caller] = Counter()
        with contextlib.ExitStack() as stack:
            stack.enter_context(sync_calls.reported_to(self._note_sync))
            self._sampler = Sampler(_sampled_caller)
            self._listening = stack.pop_all()

    def _note_sync(self) -> None:
        frame = sys._getframe()
        if threading.get_ident() == self._thread and not _is_observed(frames_from(frame)):
            self._syncs[caller_in(frames_from(frame))] += 1

    def stop(self) -> BetweenSteps:
        """Return the time and the synchronisations of each of the user's lines."""
        times: Counter[Caller] = Counter()
        with self._listening:
            for since, until, caller in self._sampler.stop():
                times[caller] += until - since
        times.pop(OUR_WORK, None)
        work = [Idle(_site("other", caller), host_ns=time_ns) for caller, time_ns in times.items()]
        syncs = [Idle(_site("sync", caller), count=count) for caller, count in self._syncs.items()]
        return BetweenSteps(self._step, [*work, *syncs])


def _is_observed(stack: Iterable[FrameType | FrameCopy]) -> bool:
    """Whether a stack is in a fetch or a save. Those run in the observer's wrappers, and have their own figures."""
    return any(frame.f_globals is vars(observer) for frame in stack)


def _sampled_caller(stack: list[FrameCopy]) -> Caller:
    return OUR_WORK if _is_observed(stack) else caller_unless_ours(stack)


def _site(cause: str, caller: Caller) -> StallSite:
    return StallSite(
        cause,
        BETWEEN_STEPS,
        source=caller.source,
        library=caller.library or "",
        function=caller.function,
        is_host_work=cause == "other",
    )
