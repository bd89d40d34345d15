"""Jobs that may crash or need several ranks, in forks of the test's process, which spares importing torch again."""

import datetime
import multiprocessing
import os
import warnings
from pathlib import Path

import torch

LIMIT_S = 300  # only there to turn a hang into a failure

# The first backward pass starts a thread for each GPU, and no fork can run backward after that. torch.compile makes
# torch believe in a GPU where there is none, so the first pass must come before any test compiles.
if torch.cuda.device_count() == 0:
    torch.ones((), requires_grad=True).backward()


def exit_codes(*jobs):
    """Runs the functions side by side. Job N's standard error goes to the file stderrN."""

    def logged(number, job):
        os.dup2(os.open(f"stderr{number}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        torch.set_num_threads(1)
        job()

    processes = [multiprocessing.get_context("fork").Process(target=logged, args=job) for job in enumerate(jobs)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking beside pytest's threads
        for process in processes:
            process.start()
    for process in processes:
        process.join(LIMIT_S)
        process.kill()
    return [process.exitcode for process in processes]


def on_two_ranks(job):
    """Calls ``job(rank)`` in a gloo group on the loopback interface, whose store lives in rank 0."""
    port = multiprocessing.get_context("fork").SimpleQueue()

    def rank_main(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        limit = datetime.timedelta(seconds=LIMIT_S)
        if rank == 0:
            store = torch.distributed.TCPStore("127.0.0.1", 0, 2, True, limit, wait_for_workers=False, use_libuv=False)
            port.put(store.port)
        else:
            store = torch.distributed.TCPStore("127.0.0.1", port.get(), 2, False, limit)
        torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=limit)
        job(rank)

    return exit_codes(lambda: rank_main(0), lambda: rank_main(1))


def stderr_of(number):
    return Path(f"stderr{number}").read_text()
