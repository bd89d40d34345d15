"""Sets a trial up in each of the script's Pythons, after it has imported torch and before the profiler attaches."""

import os
import random
import sys

import torch

from lightning_gpuprof.capture import stopping
from lightning_gpuprof.integrations.trial.changes import SPEEDUPS
from lightning_gpuprof.integrations.trial.measuring import MeasuredTrial
from lightning_gpuprof.integrations.trial.script_watch import ScriptWatch
from lightning_gpuprof.launcher import run_status
from lightning_gpuprof.torch_internals import imports


def attach() -> None:
    """Apply what the launcher has requested, and make the session report to the trial in place of the user."""
    request = run_status.trial_request()
    _seed(int(os.environ.get("RANK") or 0))
    script = ScriptWatch(notes_checkpoints=request.proposes)
    for proposal in request.changes:
        SPEEDUPS[proposal.id].apply(proposal, script)
    trial = stopping.trial = MeasuredTrial(request, script)
    if request.method is not None:
        from lightning_gpuprof.integrations.trial.method import TrialMethod

        trial.method = TrialMethod(request.method, request.later_methods)


def _seed(seed: int) -> None:
    """Make the trials of a script that sets no seed start alike. A script's own seeds come later, and prevail."""
    random.seed(seed)
    torch.manual_seed(seed)
    imports.when_imported("numpy.random", lambda: sys.modules["numpy.random"].seed(seed))
