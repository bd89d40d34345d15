"""A loop that knows nothing of us, on a GPU: backward has a thread of its own there, and the host runs ahead."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support import scripts
from tests.support.gpu import matmul_s, spin
from tests.support.scripts import BATCH, IN, MATMUL
from tests.support.training import flops, rows
from tests.support.watching import watched

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]


def test_both_models_get_their_flops_and_kernels():
    with watched(steps="3-8") as loop:
        scripts.plain("cuda")
    summary = loop.result.to_dict()
    assert flops(summary) == (6 * 2 * MATMUL, 6 * MATMUL, 0)
    assert rows(summary)["teacher.linear"]["forward"]["counted_time_s"] == pytest.approx(6 * matmul_s(MATMUL), rel=0.01)


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_on_autograds_thread_begins_no_step(reentrant):
    class Checkpointed(scripts.Regression):
        def forward(self, x):
            return checkpoint(self.linear, x, use_reentrant=reentrant)

    model, x = Checkpointed().cuda(), torch.ones(BATCH, IN, device="cuda", requires_grad=True)
    with watched(steps="2-4") as loop:
        for _ in range(6):
            model(x).sum().backward()
    assert flops(loop.result.to_dict())[:2] == (3 * MATMUL, 3 * 2 * MATMUL)


def test_waiting_for_the_loss_is_no_data_wait():
    model, x = scripts.Regression().cuda(), torch.ones(BATCH, IN, device="cuda")
    optimizer = torch.optim.SGD(model.parameters())
    with watched(steps=3) as loop:
        for _ in range(30):
            loss = model(x).sum()
            spin(0.05)
            loss.backward()
            optimizer.step()
            loss.item()
    summary = loop.result.to_dict()
    assert summary["step_time_s"] >= 0.05
    assert summary["data_wait_s"] < summary["step_time_s"] / 2
