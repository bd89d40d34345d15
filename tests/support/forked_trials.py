"""The inside of a trial, in a fork of this process, which spares importing the libraries again. Nothing is isolated."""

import multiprocessing
import os
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.utils.checkpoint
from torch._dynamo.utils import compilation_time_metrics

from lightning_gpuprof import garbage_collector
from lightning_gpuprof.integrations.trial import attachment, measuring
from lightning_gpuprof.integrations.unedited import attachment as profiler
from lightning_gpuprof.launcher import run_program, run_status
from lightning_gpuprof.schema.trial import Failure
from lightning_gpuprof.tuning.trials import TrialOutcome, Trials
from tests.support.forks import LIMIT_S


class Quiet:
    def __init__(self):
        self.lines = []

    def announce(self, message):
        self.lines.append(message)

    def running(self, label, steps):
        pass

    def finished(self, label, outcome):
        self.lines.append(label)


class ForkedTrials(Trials):
    """Its command is a function."""

    def __init__(self, train):
        super().__init__([], Quiet())
        self._train = train

    def run(self, label, request, extra_patience_s=0):
        folder = Path(tempfile.mkdtemp(dir=self._profiles.name))
        process = multiprocessing.get_context("fork").Process(target=self._inside, args=(folder, request))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about forking beside pytest's threads
            process.start()
        process.join(LIMIT_S)
        process.kill()
        self.progress.finished(label, "")
        output = (folder / "output").read_text()
        [answer] = run_status.trial_outcomes(folder) or [Failure(output)]
        if isinstance(answer, Failure):
            return TrialOutcome(failure=answer, output=output)
        return TrialOutcome([answer], flags=run_status.flags(folder), profile=folder / "profiles", output=output)

    def _inside(self, folder, request):
        sys.stdout = sys.stderr = (folder / "output").open("w", buffering=1)
        warnings.simplefilter("ignore")
        os.chdir(folder)
        options = {"dirpath": str(folder / "profiles")}
        os.environ.update(run_program.switched_on(options) | run_status.trial_variables(folder, request))
        torch.set_num_threads(1)
        compilation_time_metrics.clear()  # what other tests have compiled is not this script's
        measuring.wait_to_be_killed = _end
        original = torch.utils.checkpoint.checkpoint
        garbage_collector.put_off_full_collections()
        attachment.attach()
        # A script imports these after the trial has begun.
        for name, module in list(sys.modules.items()):
            if name.startswith(("transformers.modeling", "tests.")) and vars(module).get("checkpoint") is original:
                module.checkpoint = torch.utils.checkpoint.checkpoint
        profiler.attach()
        self._train()


def _end():
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(0)
