"""Following a loop in this process, as ``lightning-gpuprof run`` does in a script's."""

import contextlib

from lightning_gpuprof.config import Options
from lightning_gpuprof.integrations import handover
from lightning_gpuprof.integrations.unedited.session import ScriptSession


@contextlib.contextmanager
def watched(**options):
    loop = ScriptSession(Options().updated(options))
    handover.offer(loop.step_aside)
    try:
        yield loop
    finally:
        loop.conclude()
        handover.take_over()
