"""The code that a plan prints, in a real Trainer under a fake process group, reaches the planned peak."""

import gc
import json
import sys
from functools import partial
from itertools import product
from pathlib import Path

import lightning
import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

from lightning_gpuprof.planning import planner
from lightning_gpuprof.planning.named_models import workload_of
from lightning_gpuprof.reports.plan.figures import method_name
from lightning_gpuprof.reports.plan.trainer_code import trainer_code
from lightning_gpuprof.schema.plan import Question
from tests.support.parallel_cases import RANKS, fake_group

pytestmark = pytest.mark.gpu
TOKENS = 256
LLAMA = {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 8, "vocab_size": 8000}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Task(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def on_train_start(self):
        if isinstance(self.trainer.model, DistributedDataParallel):  # a fake group's all-reduce gives no result
            self.trainer.model.register_comm_hook(None, noop_hook)

    def training_step(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def llama():
    return workload_of("config.json", tokens=TOKENS)


def real_peak(code):
    torch._C._cuda_clearCublasWorkspaces()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    floor, model = torch.cuda.memory_allocated(), llama().model.to_empty(device="cpu")
    names = {"model": model, "module": Task(model)}
    with fake_group():
        exec(code, names)
        loader = torch.utils.data.DataLoader(torch.ones(1000, TOKENS, dtype=torch.long), names["batch_size"])
        names["trainer"].fit(names["module"], loader)
    names.clear()
    sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks.clear()
    return torch.cuda.max_memory_allocated() - floor


@pytest.mark.simulated(devices=RANKS)
def test_the_printed_arguments_reach_the_planned_peak(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")  # so Lightning starts no other process
    monkeypatch.setattr(lightning.pytorch, "Trainer", partial(lightning.Trainer, max_steps=3, **QUIET))
    Path("config.json").write_text(json.dumps(LLAMA))
    methods = ["full", "lora+checkpointing"]
    question = Question(devices=[torch.cuda.get_device_name()], gpus=[1, RANKS], methods=methods, global_batch=8)
    answer = planner.plan(llama(), question, lambda *_: None)
    plans = {(method_name(plan), plan.sharding): plan for plan in answer.plans}
    for case in [*product(methods, ("none", "ddp", "fsdp")), ("full", "zero1")]:
        code = "\n".join(trainer_code(answer, plans[case]).lines)
        assert plans[case].peak_bytes == pytest.approx(real_peak(code), rel=0.03), case
