"""The whole of a save is a checkpoint's time, once, and none of it is a step's."""

import contextlib
import importlib
import sys

import pytest
import torch
import torch.distributed.checkpoint

from lightning_gpuprof import profile
from lightning_gpuprof.torch_internals import optimizer_calls
from lightning_gpuprof.torch_internals.features import find
from tests.support.fake_clock import clock  # noqa: F401
from tests.support.spies import installed
from tests.support.training import batches, mlp
from tests.support.watching import watched

STEPS, STEPS_PER_SAVE, STEP_S, GATHERING_S = 30, 10, 0.1, 3.0


def slowed(model, gather):
    model.register_state_dict_pre_hook(lambda *_: gather())
    return model


def llama(gather):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes)
    return slowed(transformers.LlamaForCausalLM(config), gather)


def of_transformers(gather):
    model = llama(gather)
    return lambda: model.save_pretrained("saved")


def of_peft(gather):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(llama(gather), peft.LoraConfig(target_modules=["q_proj"]))
    return lambda: model.save_pretrained("saved")


def accelerates_state(gather):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    accelerator.prepare(slowed(mlp(), gather))
    return lambda: accelerator.save_state("saved")


def accelerates_model(gather):
    accelerator, model = pytest.importorskip("accelerate").Accelerator(cpu=True), slowed(mlp(), gather)
    return lambda: accelerator.save_model(model, "saved")


def of_safetensors(gather):
    safetensors, model = pytest.importorskip("safetensors.torch"), slowed(mlp(), gather)
    return lambda: safetensors.save_model(model, "saved")


def imported_by_name(gather):
    class Weights(dict):
        def items(self):
            gather()
            return super().items()

    save_file = pytest.importorskip("safetensors.torch").save_file
    return lambda: save_file(Weights(weight=torch.ones(2)), "saved")


def distributed(gather):
    model = slowed(mlp(), gather)
    return lambda: torch.distributed.checkpoint.save({"model": model}, checkpoint_id="saved")


SAVERS = [of_transformers, of_peft, accelerates_state, accelerates_model, of_safetensors, imported_by_name, distributed]


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an existing checkpoint")
@pytest.mark.parametrize("profiler", ["profile", "run"])
@pytest.mark.parametrize("saver", SAVERS)
def test_gathering_the_weights_is_part_of_the_checkpoint(saver, profiler, clock):  # noqa: F811
    save, model = saver(lambda: clock.spend(GATHERING_S, "checkpoints")), mlp()
    optimizer, before = torch.optim.SGD(model.parameters()), installed()
    with watched(steps=3) if profiler == "run" else profile(model, 3) as prof:
        for index, batch in enumerate(batches(STEPS)):
            with contextlib.nullcontext() if profiler == "run" else prof.step():
                loss = model(batch).sum()
                clock.step(STEP_S)
                loss.backward()
                optimizer.step()
            if index % STEPS_PER_SAVE == STEPS_PER_SAVE // 2:
                save()
    summary = prof.result.to_dict()
    assert clock.spent_s["checkpoints"] >= STEPS // STEPS_PER_SAVE * GATHERING_S
    assert summary["history"]["spent_s"]["checkpoints"] == pytest.approx(clock.spent_s["checkpoints"])
    assert summary["step_time_s"] == pytest.approx(STEP_S)
    assert installed() == before


@pytest.mark.parametrize("name", [name for name in optimizer_calls._SAVERS if ":_" not in name])
def test_each_public_saver_exists_and_is_put_back(name):
    pytest.importorskip(name.partition(":")[0])
    original = find(name)
    with optimizer_calls.saves_wrapped(lambda _save: lambda: "ours"):
        assert find(name)() == "ours"
    assert find(name) is original


def test_a_module_that_imports_a_saver_meanwhile_gets_the_original(tmp_path, monkeypatch):
    original = pytest.importorskip("safetensors.torch").save_file
    (tmp_path / "late_importer.py").write_text("from safetensors.torch import save_file as write")
    monkeypatch.syspath_prepend(tmp_path)
    with optimizer_calls.saves_wrapped(lambda _save: lambda: "ours"):
        module = importlib.import_module("late_importer")
        assert module.write() == "ours"
    del sys.modules["late_importer"]
    assert module.write is original
