"""Jobs that between them use every private name of torch. Each gives its model, and its summary if there is one.

They import our package as they run, so that it meets torch as it is by then.
"""

import contextlib
import functools
import warnings

import torch
import torch._functorch.config
import torch._inductor.config
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_gpuprof.errors import InputError, ProfilerWarning
from tests.support.training import SEES_SAVED

_CAUSE = "private API"
ROWS, WIDTH, STEPS, RECORDED = 4, 8, 6, 2
MATMUL, WEIGHT_BYTES, BATCH_BYTES = 2 * ROWS * WIDTH * WIDTH, 4 * WIDTH * WIDTH, 4 * ROWS * WIDTH
BLOCK_BYTES = 512  # the least that CUDA's allocator hands out


class Net(nn.Module):
    """With no bias, Inductor generates no kernel for it, and compiles it quickly."""

    def __init__(self, checkpointed=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.checkpointed = checkpointed

    def forward(self, x):
        x = self.first(x)
        return checkpoint(self.second, x, use_reentrant=False) if self.checkpointed else self.second(x)


def _train(model, call, how, device="cpu", workers=0):
    from lightning_gpuprof.config import Options
    from lightning_gpuprof.integrations.plain_loop import profile
    from lightning_gpuprof.integrations.unedited.session import ScriptSession

    samples = torch.randn(STEPS * ROWS, WIDTH, generator=torch.Generator().manual_seed(1))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    with contextlib.ExitStack() as stack:
        if how == "run":
            profiler, step = ScriptSession(Options().updated({"steps": RECORDED})), contextlib.nullcontext
            stack.callback(profiler.conclude)
        else:
            profiler = stack.enter_context(profile(model, RECORDED, enabled=how == "profile", trace_workers=True))
            step = profiler.step
        for batch in DataLoader(samples, ROWS, num_workers=workers):
            with step():
                loss = call(batch.to(device)).sum()
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                loss.item()
    return model, profiler.result and profiler.result.to_dict()


def eager(how):
    model = Net(checkpointed=True)
    return _train(model, model, how)


def with_a_worker(how):
    model = Net()
    return _train(model, model, how, workers=1)


def compiled(how):
    """Dynamo compiles one layer, and one more that is compiled in place."""
    torch.compiler.reset()
    model = Net()
    model.first = torch.compile(model.first, backend="eager")
    model.second.compile(backend="eager")
    return _train(model, model, how)


def with_inductor(how):
    torch.compiler.reset()
    model = Net()
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        return _train(model, torch.compile(model), how)


def data_parallel(how):
    """On each of two ranks. Both get the same batches, so their mean gradient is one rank's."""
    model = Net()
    return _train(model, nn.parallel.DistributedDataParallel(model), how)


def on_a_gpu(how):
    model = Net().cuda()
    return _train(model, model, how, device="cuda")


def estimated(how):
    from lightning_gpuprof.estimation.api import estimate

    model, x = Net(), torch.ones(ROWS, WIDTH)
    if how is None:
        return model, None
    optimizer = functools.partial(torch.optim.SGD, momentum=0.9)
    return model, estimate(model, lambda: model(x).sum(), optimizer, device="L40S").to_dict()


def check(job, how, plain_weights):
    """The weights are the plain run's. Each figure is right, or unknown with a note, or all are with one message."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model, summary = job(how)
        except InputError as error:
            assert job is estimated and _CAUSE in str(error)
            return
    assert weights_of(model) == plain_weights
    told = [str(warning.message) for warning in caught if warning.category is ProfilerWarning]
    if summary is None:
        assert len(told) == 1 and _CAUSE in told[0] and "Traceback" not in told[0], told
        return
    assert not told, told
    has_note = any(_CAUSE in finding["message"] for finding in summary["findings"])
    notes = {finding["id"]: finding["message"] for finding in summary["findings"]}
    is_unsplit = job is with_inductor and ("compiled" in notes or "not split by layer" in str(summary["findings"]))
    has_blocks_for_saved = not SEES_SAVED and "saved-bytes-partly" in notes
    expected = _figures_by_formula()
    for (layer, key), value in _figures_of(summary).items():
        counts_in_the_model = is_unsplit and layer and not value and key in ("forward", "backward")
        is_unknown = value is None and (has_note or not SEES_SAVED)
        is_in_blocks = key == "saved_bytes" and has_blocks_for_saved and value in (BLOCK_BYTES, 2 * BLOCK_BYTES)
        assert value == expected[layer, key] or is_unknown or is_in_blocks or counts_in_the_model, (layer, key, value)
    return summary


def weights_of(model):
    return [parameter.tolist() for parameter in model.parameters()]


def _figures_by_formula():
    """The first layer needs no gradient of its input. Each keeps its input, or its checkpoint does."""
    sizes = {"trainable_params": WIDTH * WIDTH, "grad_bytes": WEIGHT_BYTES, "optimizer_bytes": WEIGHT_BYTES}
    figures = {("", "forward"): 2 * MATMUL, ("", "backward"): 3 * MATMUL, ("", "saved_bytes"): 2 * BATCH_BYTES}
    for layer, products in (("first", 1), ("second", 2)):
        of_layer = sizes | {"forward": MATMUL, "backward": products * MATMUL}
        figures |= {(layer, key): value for key, value in of_layer.items()}
    return figures


def _figures_of(summary):
    rows = {row["name"]: row for row in summary["layers"]}
    figures = {("", phase): summary["phases"][phase]["flops"] for phase in ("forward", "backward")}
    figures["", "saved_bytes"] = summary["memory"]["saved_bytes"]
    for layer in ("first", "second"):
        figures |= {(layer, key): rows[layer][key] for key in ("trainable_params", "grad_bytes", "optimizer_bytes")}
        figures |= {(layer, phase): rows[layer][phase]["flops"] for phase in ("forward", "backward")}
    return figures
