"""Following a loop in this process, as ``lightning-gpuprof run`` does in a script's."""

import contextlib

from lightning_gpuprof.config import Options
from lightning_gpuprof.integrations import handover
from lightning_gpuprof.integrations.unedited.watched_loop import WatchedLoop


@contextlib.contextmanager
def watched(**options):
    loop = WatchedLoop(Options().updated(options))
    loop.install()
    handover.offer(loop.give_way)
    try:
        yield loop
    finally:
        loop.finish()
        handover.take_over()
