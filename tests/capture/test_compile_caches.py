"""What mapping a compiled graph leaves as it was, what it does to torch's caches, and where it cannot be done."""

import contextlib
import re
import secrets
import subprocess
import sys
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.codecache import compiled_fx_graph_hash
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.utils import run_and_get_code

from lightning_gpuprof import load, profile
from lightning_gpuprof.torch_internals.inductor import compilation, wrapper_code
from tests.support.compiled import MATMUL, ROWS, WIDTH, flops_by_layer, linear, profiled, summed
from tests.support.reference import ROOT
from tests.support.spies import installed
from tests.support.training import finding_ids

INPUTS = torch.ones(ROWS, WIDTH)
LOSS = summed(INPUTS)
ONE_ROW = {"": (2 * MATMUL, 3 * MATMUL)}


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()
    counters.clear()


@contextlib.contextmanager
def graph_caches_off():
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def two_layers(first, second):
    return nn.Sequential(OrderedDict({first: linear(), second: linear()}))


def rows_of_two_layers(first, second):
    return {first: (MATMUL, MATMUL), second: (MATMUL, 2 * MATMUL)}


def test_the_generated_code_and_the_weights_are_those_of_a_run_without_us():
    def train(enabled):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(), linear())
        compiled, optimizer = torch.compile(model), torch.optim.SGD(model.parameters(), lr=0.01)
        with profile(model, steps="1-2", enabled=enabled, dirpath="out") as prof:
            for _ in range(4):
                with prof.step():
                    compiled(torch.randn(ROWS, WIDTH)).sum().backward()
                    optimizer.step()
        return list(model.parameters())

    with graph_caches_off():
        (weights, code), (weights_beside_us, code_beside_us) = (run_and_get_code(train, on) for on in (False, True))
    assert len(code) == 2
    assert "cpp_fused" in code[0]
    running_number = re.compile(r"# AOT ID: .*")
    assert [running_number.sub("", text) for text in code_beside_us] == [running_number.sub("", text) for text in code]
    assert all(map(torch.equal, weights, weights_beside_us))
    assert flops_by_layer(load("out").to_dict()) == {"0": (2 * MATMUL, 2 * MATMUL), "3": (2 * MATMUL, 4 * MATMUL)}


FRESH_PROCESS = """
import sys, torch
from torch._dynamo.utils import counters
from tests.capture.test_compile_caches import LOSS, profiled, two_layers

model = two_layers(*sys.argv[1:])
profiled(model, LOSS, torch.compile(model))
print(counters["inductor"]["fxgraph_cache_miss"], counters["inductor"]["fxgraph_cache_hit"])
"""


def test_equal_maths_under_other_names_get_their_own_entries_which_a_second_process_finds(tmp_path):
    for names in (("a", "b"), (f"new{secrets.token_hex(4)}", "a")):
        torch.compiler.reset()
        counters.clear()
        model = two_layers(*names)
        assert flops_by_layer(profiled(model, LOSS, torch.compile(model))) == rows_of_two_layers(*names)
    assert counters["inductor"]["fxgraph_cache_miss"] == 2
    script = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{FRESH_PROCESS}"
    for run in ("cold", "warm"):  # both are fresh, as settings that earlier tests touched here are in torch's keys
        (folder := tmp_path / run).mkdir()
        done = subprocess.run([sys.executable, "-c", script, *names], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == "0 2"  # misses and hits, of the forward and the backward graph
    assert flops_by_layer(load(folder / "out").to_dict()) == rows_of_two_layers(*names)


def test_cache_keys_are_torchs_own_outside_a_run_and_steps_that_are_not_selected_call_graphs_directly():
    graph = torch.fx.symbolic_trace(lambda x: x + 1)

    def key():
        return compiled_fx_graph_hash(graph, [INPUTS], {}, [])[0]

    model, call = two_layers("a", "b"), CompiledFxGraph.__call__
    own_key, before = key(), installed()
    with profile(model, enabled=False):
        assert (key(), installed()) == (own_key, before)
    compiled, direct = torch.compile(model), []
    with profile(model, steps=1, dirpath="out") as prof:
        assert key() != own_key
        for _ in range(3):
            with prof.step():
                LOSS(compiled).backward()
                direct.append(CompiledFxGraph.__call__ is call)
    assert direct == [True, False, True]
    assert (key(), installed()) == (own_key, before)


def test_a_second_run_of_a_model_that_the_first_compiled_has_its_rows():
    model = two_layers("a", "b")
    compiled = torch.compile(model)
    profiled(model, LOSS, compiled)
    assert flops_by_layer(profiled(model, LOSS, compiled, warm_up=0)) == rows_of_two_layers("a", "b")


def fail(*_):
    raise AttributeError("moved")


@pytest.mark.parametrize(
    "cause", ["compiled before", "another back end", "a missing name", "no map", "no copy of the wrapper"]
)
def test_without_a_map_a_region_is_one_row_and_a_note_says_how_to_get_more(cause, monkeypatch):
    model = two_layers("a", "b")
    compiled = torch.compile(model, backend="aot_eager" if cause == "another back end" else "inductor")
    if cause == "compiled before":
        LOSS(compiled).backward()
    elif cause == "a missing name":
        monkeypatch.setattr(compilation.GRAPH_MAPS, "needs", ("torch._inductor.scheduler:Moved",))
    elif cause == "no map":
        monkeypatch.setattr(compilation, "build_map", fail)
    elif cause == "no copy of the wrapper":
        monkeypatch.setattr(wrapper_code, "InstrumentedWrapper", fail)
    with graph_caches_off() if cause == "no map" else contextlib.nullcontext():
        summary = profiled(model, LOSS, compiled)
    assert flops_by_layer(summary) == ONE_ROW
    (note,) = (finding["message"] for finding in summary["findings"] if finding["id"] == "compiled")
    assert "(root)" in note
    assert "before the model's first call" in note
    assert ("torch-internals" in finding_ids(summary)) == (cause not in ("compiled before", "another back end"))
