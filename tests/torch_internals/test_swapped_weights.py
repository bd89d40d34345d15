"""Looking for compiled updates leaves the weights free to be swapped, and follows the optimizer's groups."""

import torch
from torch import nn

from lightning_gpuprof import profile
from lightning_gpuprof.torch_internals.optimizer_calls import CompiledUpdates
from tests.support.training import batches, mlp


def weights_after_swaps(enabled):
    model, doubled = mlp(), torch.compile(lambda x: 2 * x, backend="eager")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with profile(model, 3, enabled=enabled) as prof:
        for batch in batches(6):
            with prof.step():
                model(doubled(batch)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            for weight in model.parameters():
                torch.utils.swap_tensors(weight, nn.Parameter(weight.detach() / 2))
    return [weight.tolist() for weight in model.parameters()]


def test_weights_can_be_swapped_beside_a_compiled_function():
    assert weights_after_swaps(enabled=True) == weights_after_swaps(enabled=False)


def test_an_update_is_seen_after_a_swap_and_after_a_group_is_dropped():
    kept, dropped = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    optimizer, updates = torch.optim.SGD([{"params": [kept]}, {"params": [dropped]}]), CompiledUpdates()

    def stepped_in(function):
        kept.grad = torch.ones(2)
        updates.before_call(function)
        function()
        return updates.after_call()

    assert stepped_in(optimizer.step) == [optimizer]
    torch.utils.swap_tensors(kept, nn.Parameter(torch.zeros(2)))
    optimizer.param_groups.pop()
    assert stepped_in(optimizer.step) == [optimizer]
    assert stepped_in(optimizer.zero_grad) == []
