"""The process that has the simulated GPU preloaded. It imports torch once, and forks for each run of tests.

It never starts CUDA or Kineto itself, so each fork is as good as a fresh interpreter, with settings of its own.
"""

import gc
import importlib
import os
import sys
import traceback
from multiprocessing.connection import Connection
from unittest import mock

import pytest
import torch
from _pytest.runner import runtestprotocol

SLOW_IMPORTS = ["torch._dynamo", "hypothesis", "jinja2", "lightning", "pytorch_lightning", "tests.support.gpu"]


class RunOnRequest:
    """A pytest plugin that runs the tests it is asked for, and answers with their reports."""

    def __init__(self, connection):
        self.connection = connection

    def pytest_runtestloop(self, session):
        items = {item.nodeid: item for item in session.items}
        while True:
            name, next_name = self.connection.recv()
            reports = runtestprotocol(items[name], log=False, nextitem=items.get(next_name))
            serialize = session.config.hook.pytest_report_to_serializable
            self.connection.send([serialize(config=session.config, report=report) for report in reports])
            if next_name is None:
                return True


def run_in_fork(connection, arguments, variables):
    """The fork's exit code."""
    if fork := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
    try:
        os.environ.update(variables)
        pytest.main(arguments, plugins=[RunOnRequest(connection)])
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(0)


def serve(connection):
    gc.disable()
    # Older torchmetrics imports transformers, which asks this. To answer, torch 2.6 counts the GPUs once and for all.
    with mock.patch.object(torch.accelerator, "current_accelerator", lambda *_, **__: torch.device("cuda")):
        for name in SLOW_IMPORTS:
            importlib.import_module(name)
    gc.freeze()  # or each fork's collections would walk, and so copy, all of torch
    gc.enable()
    while True:
        try:
            connection.send(run_in_fork(connection, *connection.recv()))
        except (EOFError, ConnectionError):
            return


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
    os._exit(0)  # tearing torch down takes a second
