"""A job of two ranks on the simulated GPU, as forks of a test's fresh process."""

import multiprocessing.connection
import os
import socket
from pathlib import Path

WORLD_SIZE = 2
BACKEND = "cpu:gloo,cuda:nccl"  # objects go through gloo, as the simulated kernels that size them compute nothing
_TIMEOUT_S = 240


def run_on_two_ranks(job):
    """Calls `job(rank)` on each, with the variables that a launcher sets. CUDA must not have started yet."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_run_rank, args=(job, rank, port)) for rank in range(WORLD_SIZE)]
    for process in ranks:
        process.start()
    try:
        running = {process.sentinel: process for process in ranks}
        while running:  # in the order in which they end, as a rank waits for ever for one that has died
            ended = multiprocessing.connection.wait(list(running), _TIMEOUT_S)
            assert ended, f"no rank ended within {_TIMEOUT_S} s"
            process = running.pop(ended[0])
            process.join()
            assert process.exitcode == 0, f"rank {ranks.index(process)} ended with code {process.exitcode}"
    finally:
        for process in ranks:
            process.kill()


def _run_rank(job, rank, port):
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": WORLD_SIZE, "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    variables["TMPDIR"] = Path.cwd()  # the simulated NCCL leaves its files there
    os.environ.update({name: str(value) for name, value in variables.items()})
    job(rank)
