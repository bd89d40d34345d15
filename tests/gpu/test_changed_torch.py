"""The private names that only a GPU needs. A process that has used CUDA cannot fork, so each change is undone."""

import gc

import pytest

from lightning_gpuprof.torch_internals import cuda, kineto, sync_calls
from tests.support import feature_jobs as jobs
from tests.support.changed_torch import Uses

pytestmark = pytest.mark.gpu

FEATURE_OF = {
    "_sleep": cuda.EMPTY_KERNELS,
    "_cuda_get_sync_debug_mode": sync_calls.SYNC_REPORTS,
    "_cuda_set_sync_debug_mode": sync_calls.SYNC_REPORTS,
    "_cuda_synchronize": sync_calls.SYNC_REPORTS,
    "_ExtraFields_Allocation": kineto.EVENT_TREE,
    "experimental_event_tree": kineto.EVENT_TREE,
}


def test_each_name_is_gone_in_turn(simulation):
    simulation()
    weights = jobs.weights_of(jobs.on_a_gpu(None)[0])
    gc.collect()
    peak = jobs.check(jobs.on_a_gpu, "profile", weights)["memory"]["peak_bytes"]
    uses = Uses(FEATURE_OF)
    for name, feature in FEATURE_OF.items():
        gc.collect()
        with uses.renamed(name):
            summary = jobs.check(jobs.on_a_gpu, "profile", weights)
        assert feature.note().message in [finding["message"] for finding in summary["findings"]], name
        assert summary["memory"]["peak_bytes"] in (peak, None), name
