"""Plain loops, Fabric and the Hugging Face Trainer."""

import pytest
import torch
from lightning import Fabric
from torch import nn
from torch.nn.utils import clip_grad_norm_

from lightning_gpuprof import annotate, profile
from tests.support.spies import installed
from tests.support.training import BATCH, HIDDEN, IN, MLP_BACKWARD, MLP_FORWARD, OUT, batches, flops, mlp, rows


def train(count=20, accumulate=1, **options):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with profile(model, **options) as prof:
        for index, batch in enumerate(batches(count)):
            with prof.step():
                model(batch).sum().backward()
                if (index + 1) % accumulate == 0:
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()
    return prof.result, list(model.parameters())


def test_phases_are_recognised_unprompted(tool):
    before = installed()
    result, weights = train(steps="3-4")
    summary = result.to_dict()

    assert flops(summary) == (2 * MLP_FORWARD, 2 * MLP_BACKWARD, 0)
    phases = [entry["name"] for entry in tool.ranges if entry["inside"] == ("step",) and entry["name"] != "profiler"]
    assert phases == ["forward", "backward", "clip", "optimizer", "zero_grad"] * 2
    parameters = 4 * (IN * HIDDEN + HIDDEN + HIDDEN * OUT + OUT)
    assert summary["memory"]["grad_bytes"] == parameters
    assert summary["memory"]["optimizer_bytes"] == 2 * parameters + 4 * 4  # Adam's moments, and a count for each tensor
    assert summary["step_time_s"] > 0
    assert summary["phases"]["data"]["wall_s"] is None
    assert all(map(torch.equal, weights, train(enabled=False)[1]))
    assert tool.balanced
    assert installed() == before


def test_clipping_is_recognised_when_imported_by_name():
    model = mlp()
    with profile(model, steps=0) as prof, prof.step():
        model(torch.ones(BATCH, IN)).sum().backward()
        clip_grad_norm_(model.parameters(), 1.0)
    assert rows(prof.result.to_dict())["(gradient clipping)"]["other"]["time_s"] > 0


def test_the_default_selection_waits_for_an_update():
    summary = train(count=64, accumulate=8)[0].to_dict()
    assert summary["steps"] == [10, 11, 12, 15]
    optimizer = summary["phases"]["optimizer"]
    assert optimizer["time_per_step_s"] == pytest.approx(optimizer["time_s"] / 8)


def test_first_step_keeps_the_numbers_of_a_resumed_loop():
    assert train(count=5, steps="102-103", first_step=100)[0].to_dict()["steps"] == [102, 103]


def test_a_second_forward_after_an_update_is_forward():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with profile(model, steps=0) as prof, prof.step():
        for name in ("critic", "generator"):
            optimizer.zero_grad()
            with annotate(name):
                model(torch.ones(BATCH, IN)).sum().backward()
            optimizer.step()
    summary = prof.result.to_dict()
    assert flops(summary) == (2 * MLP_FORWARD, 2 * MLP_BACKWARD, 0)
    assert [it["backward"]["flops"] for it in summary["ranges"]] == [MLP_BACKWARD] * 2


def test_inference_has_a_step_time():
    model = mlp()
    with profile(model, stages="predict") as prof, torch.inference_mode():
        for batch in batches():
            with prof.step():
                model(batch)
    summary = prof.result.to_dict()
    assert (summary["stage"], flops(summary)) == ("predict", (3 * MLP_FORWARD, 0, 0))
    assert summary["step_time_s"] > 0


def test_an_error_passes_through_and_a_caught_one_costs_only_its_step(tool):
    before, model = installed(), mlp()
    with pytest.raises(KeyboardInterrupt), profile(model, steps="1-9") as prof:
        for index, batch in enumerate(batches()):
            try:
                with prof.step():
                    model(batch[:, :3] if index == 2 else batch).sum().backward()
                    if index == 4:
                        raise KeyboardInterrupt
            except RuntimeError:
                continue
    assert (prof.result.to_dict()["steps"], prof.result.to_dict()["partial"]) == ([1, 3], True)
    assert tool.balanced
    assert installed() == before


def test_fabric():
    fabric, model = Fabric(accelerator="cpu", precision="bf16-mixed"), mlp()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    with profile(model, steps=1) as prof:
        for batch in batches(3):
            with prof.step():
                fabric.backward(model(batch).sum())
                optimizer.step()
    summary = prof.result.to_dict()
    assert flops(summary) == (MLP_FORWARD, MLP_BACKWARD, 0)
    assert [name for name, row in rows(summary).items() if row["type"]] == ["", "0", "1", "2"]
    assert summary["phases"]["optimizer"]["time_s"] > 0


class Regression(nn.Module):
    def __init__(self, fail_at=None):
        super().__init__()
        self.net, self.calls, self.fail_at = mlp(), 0, fail_at

    def forward(self, x, labels):
        self.calls += self.training
        if self.calls == self.fail_at:
            raise LookupError("the user's own")
        return {"loss": self.net(x).sum()}


def hugging_face(model, *callbacks, resume=None, **options):
    transformers = pytest.importorskip("transformers")
    data = [{"x": torch.full((IN,), index / 100), "labels": 0} for index in range(10 * BATCH)]
    options = {"save_strategy": "no", "num_train_epochs": 2, "gradient_accumulation_steps": 4} | options
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=BATCH, use_cpu=True, report_to="none", disable_tqdm=True, **options
    )
    run = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data, callbacks=list(callbacks))
    run.train(resume)
    return list(model.parameters())


def transformers_profiler(**options):
    pytest.importorskip("transformers")
    from lightning_gpuprof import TransformersProfiler

    return TransformersProfiler(**options)


def test_hugging_face_counts_batches_and_keeps_evaluation_out():
    profiler = transformers_profiler(steps="7-11")
    weights = hugging_face(Regression(), profiler, eval_strategy="steps", eval_steps=1)
    summary = profiler.result.to_dict()
    assert summary["steps"] == [7, 8, 9, 10, 11]
    assert flops(summary) == (5 * MLP_FORWARD, 5 * MLP_BACKWARD, 0)
    assert summary["memory"]["optimizer_bytes"] > 0
    assert all(map(torch.equal, weights, hugging_face(Regression())))


def test_hugging_face_resumes_with_its_step_numbers():
    hugging_face(Regression(), save_strategy="steps", save_steps=4)
    profiler, model = transformers_profiler(steps="0-100"), Regression()
    hugging_face(model, profiler, resume="out/checkpoint-4")  # one epoch of 10 batches, and one cycle of 4
    assert profiler.result.to_dict()["steps"] == list(range(14, 20))


def test_hugging_face_errors_close_everything(tool):
    before, profiler = installed(), transformers_profiler(steps="1-8")
    with pytest.raises(LookupError, match="the user's own"):
        hugging_face(Regression(fail_at=4), profiler)
    assert profiler.result.to_dict()["steps"] == [1, 2]
    assert tool.balanced
    assert installed() == before
