"""Host synchronisations and other stalls in live runs."""

import inspect
import time
import warnings

import pytest
import torch
from torch import nn

from lightning_gpuprof import GPUProfiler, load, profile
from tests.support.gpu import gpu_trainer, profile_loop, spin
from tests.support.training import Task, batches

pytestmark = pytest.mark.gpu

CALLS = {
    "item": lambda x: x.sum().item(),
    "branch": lambda x: 1 if x.sum() > 0 else 2,
    "cpu": lambda x: x.cpu(),
    "tolist": lambda x: x.tolist(),
    "nonzero": lambda x: torch.nonzero(x),
    "mask": lambda x: x[x > 0],
    "format": lambda x: f"{x.sum():.3f}",
    "new tensor": lambda x: torch.tensor([1.0], device=x.device),
    "device": lambda x: torch.cuda.synchronize(),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
    "event": lambda x: torch.cuda.current_stream().record_event().synchronize(),
}


class Calling(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        self.call(x)
        return x


def line_of(function, offset=0):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def syncs_in(summary):
    return {(row["layer"], row["source"]): row["count"] for row in summary["stalls"] if row["cause"] == "sync"}


def trained(*layers, **options):
    model, x = nn.Sequential(nn.Linear(8, 8), *layers).cuda(), torch.ones(4, 8, device="cuda")
    return profile_loop(model, lambda: model(x).sum().backward(), **options)


def test_each_kind_of_synchronisation_has_its_layer_and_line(tmp_path, capfd):
    summary = trained(*map(Calling, CALLS.values()), recorded=2, keep_trace=True, dirpath=tmp_path)
    expected = {(str(index), line_of(call)): 2 for index, call in enumerate(CALLS.values(), 1)}
    assert syncs_in(summary) == expected
    assert "ynchroniz" not in capfd.readouterr().err
    idle_s = sum(row["idle_s"] for row in summary["stalls"])
    assert idle_s + summary["device"]["busy_s"] == pytest.approx(2 * summary["profiled_step_time_s"])
    kept = load(next(tmp_path.rglob("*.trace.json"))).to_dict()
    assert syncs_in(kept) == dict.fromkeys(expected, 1)


def test_a_synchronisation_in_backward_has_the_layer_that_it_is_for():
    def hook(gradient):
        gradient.sum().item()

    def hooked(x):
        x.register_hook(hook)

    assert syncs_in(trained(Calling(hooked))) == {("0", line_of(hook, 1)): 1}


def test_a_synchronisation_is_blamed_for_the_work_that_it_keeps_from_overlapping(simulation):
    def waits_then_works(x):
        spin(0.5)
        x.sum().item()
        time.sleep(0.02)

    def overlaps(x):
        spin(0.5)
        time.sleep(0.02)

    (stall,) = [row for row in trained(Calling(waits_then_works), warm_up=0)["stalls"] if row["cause"] == "sync"]
    assert stall["idle_s"] >= 0.02
    assert syncs_in(trained(Calling(overlaps), warm_up=0)) == {}


def test_a_logged_value_has_the_line_that_logs_it():
    class Logging(Task):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.log("loss", loss.item())
            return loss

    profiler = GPUProfiler(steps=2)
    gpu_trainer(profiler).fit(Logging(), batches(4))
    summary = profiler.result.to_dict()
    assert line_of(Logging.training_step, 2) in {source for _, source in syncs_in(summary)}
    (finding,) = [finding for finding in summary["findings"] if finding["id"] == "host-sync"]
    assert finding["source"] == line_of(Logging.training_step, 2)


def test_the_users_warnings_are_as_without_us():
    def strict(x):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            x.sum().item()
        warnings.warn("the user's own", stacklevel=1)

    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        filters = list(warnings.filters)
        summary = trained(Calling(strict))
        assert warnings.filters == filters
    assert [str(warning.message) for warning in shown] == ["the user's own"] * 2
    assert syncs_in(summary) == {("1", line_of(strict, 3)): 1}
    assert torch.cuda.get_sync_debug_mode() == 0
    assert inspect.isbuiltin(torch._C._cuda_synchronize)


def test_the_users_own_debug_mode_goes_on_warning():
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing"):
            summary = trained(Calling(CALLS["item"]), warm_up=0)
        assert torch.cuda.get_sync_debug_mode() == 1
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert syncs_in(summary) == {("1", line_of(CALLS["item"])): 1}


def test_a_debug_mode_that_is_set_in_a_recorded_step_stays():
    seen = []

    def switches_on(_x):
        seen.append(torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("warn")

    try:
        trained(Calling(switches_on), warm_up=0)
        assert [*seen, torch.cuda.get_sync_debug_mode()] == [0, 1]
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_compiled_model_keeps_its_graphs_and_names_the_line():
    graphs = []

    def counting(graph, _inputs):
        graphs.append(graph)
        return graph

    def graphs_of(profiled_steps):
        torch.compiler.reset()
        graphs.clear()
        model, x = nn.Sequential(nn.Linear(8, 8), Calling(CALLS["cpu"]), nn.Linear(8, 8)).cuda(), torch.ones(8).cuda()
        model[1].call = torch.compiler.disable(CALLS["item"])
        compiled = torch.compile(lambda x: model[2](model[1].forward(model[0](x)).relu()), backend=counting)
        with profile(model, profiled_steps) as profiler:
            for _ in range(3):
                with profiler.step():
                    compiled(x).sum().backward()
        return len(graphs), profiler.result

    with pytest.warns(UserWarning, match="step"):
        unprofiled, _ = graphs_of(100)
    profiled, result = graphs_of(1)
    assert profiled == unprofiled
    assert [source for _, source in syncs_in(result.to_dict())] == [line_of(CALLS["item"])]


def test_layers_have_their_dtype_and_input_shapes():
    model, x = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.ReLU()).cuda(), torch.ones(4, 8, device="cuda")

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            model(x).sum().backward()

    rows = {row["name"]: (row["dtype"], row["input_shapes"]) for row in profile_loop(model, step)["layers"]}
    assert [rows[name] for name in "012"] == [("float32", [[4, 8]]), ("bfloat16", [[4, 8]]), ("bfloat16", [[4, 16]])]


def test_the_events_timer_sees_no_gaps():
    summary = trained(Calling(CALLS["item"]), timer="events")
    assert summary["stalls"] == [] and summary["timeline"] is None


def test_another_threads_call_that_outlasts_a_recorded_step_is_not_warned_of():
    """torch's warning comes only as such a call returns."""
    model, x = nn.Linear(8, 8).cuda(), torch.ones(4, 8, device="cuda")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "called a synchronizing")
        filters = list(warnings.filters)
        with profile(model, 1) as profiler:
            for step in range(4):
                with profiler.step():
                    if step == 2:
                        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
                    assert step < 3 or warnings.filters == filters
                    model(x).sum().backward()
