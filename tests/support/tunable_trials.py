"""Tries each change in each loop of `tunable`, and prints what was proposed and seen, as JSON.

It runs in a process of its own, as no fork can use CUDA once its parent has.
"""

import functools
import json
import sys
from unittest import mock

import msgspec
import torch

# Asking torch for a GPU counts as using CUDA.
with mock.patch.multiple(torch.cuda, is_available=lambda: False, device_count=lambda: 1):
    import lightning  # noqa: F401
    import transformers.trainer  # noqa: F401

    from lightning_gpuprof.schema.trial import Request
    from tests.support import tunable
    from tests.support.forked_trials import ForkedTrials


def last_seen(outcome):
    assert outcome.failure is None, outcome.output
    return json.loads(outcome.output.rpartition("\nseen ")[2].partition("\n")[0])


def tried(loop):
    with ForkedTrials(functools.partial(tunable.main, loop)) as trials:
        profiled = trials.run("", Request(steps=5, records=True, proposes=True))
        found = {"as it is": {"seen": last_seen(profiled)}}
        for proposal in profiled.ranks[0].proposals:
            found[proposal.id] = msgspec.to_builtins(proposal)
            if not proposal.obstacle:
                outcome = trials.run("", Request(steps=3, changes=[proposal]))
                found[proposal.id] |= {"seen": last_seen(outcome), "flags": list(outcome.flags)}
        proposals = profiled.ranks[0].proposals
        together = trials.run("", Request(steps=3, changes=[each for each in proposals if not each.obstacle]))
    return found | {"together": {"seen": last_seen(together), "flags": list(together.flags)}}


if __name__ == "__main__":
    print(json.dumps({loop: tried(loop) for loop in sys.argv[1:]}))
