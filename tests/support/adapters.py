"""One description of a job, and a function to train it in each kind of loop. They return the summary, if any."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_gpuprof import GPUProfiler, profile
from tests.support.training import trainer
from tests.support.watching import watched


@dataclass
class Job:
    """A batch is a dict of tensors. Periods are in batches, and are multiples of the accumulation."""

    model: nn.Module
    batches: Iterable
    loss: Callable = lambda model, batch, index: model(batch["x"]).square().mean()
    optimizer: Callable = lambda parameters: torch.optim.SGD(parameters, lr=1e-3)
    accumulation: int = 1
    epochs: int = 1
    device: str = "cpu"
    scaler: torch.amp.GradScaler | None = None
    held_out: Iterable | None = None
    held_out_loss: Callable = lambda model, batch: model(batch["x"]).square().mean()
    evaluate_every: int | None = None
    save_every: int | None = None

    def on_device(self, batch):
        return {name: value.to(self.device) for name, value in batch.items()}


def as_dicts(rows):
    return [{"x": row} for row in rows]


def summary_of(profiler):
    return None if profiler is None else profiler.result.to_dict()


def _plain_loop(job, step):
    model, scaler = job.model, job.scaler
    optimizer = job.optimizer(model.parameters())
    for index, batch in enumerate(batch for _ in range(job.epochs) for batch in job.batches):
        with step():
            loss = job.loss(model, job.on_device(batch), index)
            if job.accumulation > 1:
                loss = loss / job.accumulation
            (scaler.scale(loss) if scaler else loss).backward()
            del loss
            if (index + 1) % job.accumulation == 0:
                if scaler:
                    scaler.step(optimizer)
                    scaler.update()
                else:
                    optimizer.step()
                optimizer.zero_grad()
        if job.evaluate_every and (index + 1) % job.evaluate_every == 0:
            model.eval()
            with torch.no_grad():
                for held_out in job.held_out:
                    job.held_out_loss(model, job.on_device(held_out))
            model.train()
        if job.save_every and (index + 1) % job.save_every == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "checkpoint.pt")


def under_profile(job, profiled=True, **options):
    job.model.to(job.device)
    with profile(job.model, **options) if profiled else contextlib.nullcontext() as profiler:
        _plain_loop(job, profiler.step if profiled else contextlib.nullcontext)
    return summary_of(profiler)


def under_run(job, profiled=True, **options):
    job.model.to(job.device)
    with watched(**options) if profiled else contextlib.nullcontext() as profiler:
        _plain_loop(job, contextlib.nullcontext)
    return summary_of(profiler)


def accelerate_under_run(job, profiled=True, **options):
    """Its loader fetches one batch ahead, and its optimizer is told to step after every batch."""
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)
    with watched(**options) if profiled else contextlib.nullcontext() as profiler:
        accelerator = accelerate.Accelerator(cpu=job.device == "cpu", gradient_accumulation_steps=job.accumulation)
        model, optimizer, batches = accelerator.prepare(job.model, job.optimizer(job.model.parameters()), job.batches)
        for index, batch in enumerate(batch for _ in range(job.epochs) for batch in batches):
            with accelerator.accumulate(model):
                accelerator.backward(job.loss(model, batch, index))
                optimizer.step()
                optimizer.zero_grad()
    return summary_of(profiler)


def in_lightning(job, profiled=True, **options):
    indices = itertools.count()

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.model

        def training_step(self, batch, batch_idx):
            return job.loss(self.model, batch, next(indices))

        def validation_step(self, batch, batch_idx):
            job.held_out_loss(self.model, batch)

        def configure_optimizers(self):
            return job.optimizer(self.parameters())

    profiler = GPUProfiler(**options) if profiled else None
    callbacks = [profiler] if profiled else []
    if job.save_every:
        callbacks.append(ModelCheckpoint("saved", every_n_train_steps=job.save_every // job.accumulation))
    trainer(
        *callbacks,
        accelerator=job.device,
        accumulate_grad_batches=job.accumulation,
        max_epochs=job.epochs,
        enable_checkpointing=bool(job.save_every),
        plugins=job.scaler and MixedPrecision("16-mixed", job.device, job.scaler),
        **{"val_check_interval": job.evaluate_every} if job.evaluate_every else {"limit_val_batches": 0},
    ).fit(Task(), job.batches, job.held_out)
    return summary_of(profiler)


def in_transformers(job, profiled=True, **options):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(True)
    from lightning_gpuprof import TransformersProfiler

    indices = itertools.count()

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(job.batches)

        def get_eval_dataloader(self, eval_dataset=None):
            return self.accelerator.prepare(job.held_out)

        def compute_loss(self, model, inputs, **_):
            return job.loss(model, inputs, next(indices))

        def prediction_step(self, model, inputs, *_, **__):
            with torch.no_grad():
                return job.held_out_loss(model, inputs), None, None

    arguments = transformers.TrainingArguments(
        "trained",
        num_train_epochs=job.epochs,
        gradient_accumulation_steps=job.accumulation,
        use_cpu=job.device == "cpu",
        eval_strategy="steps" if job.evaluate_every else "no",
        eval_steps=(job.evaluate_every or 0) // job.accumulation,
        save_strategy="steps" if job.save_every else "no",
        save_steps=(job.save_every or 0) // job.accumulation,
        logging_strategy="no",
        logging_nan_inf_filter=False,
        max_grad_norm=0,
        report_to=[],
        disable_tqdm=True,
    )
    profiler = TransformersProfiler(**options) if profiled else None
    fit = Trainer(
        job.model.to(job.device),
        arguments,
        train_dataset=job.batches.dataset,
        eval_dataset=job.held_out and job.held_out.dataset,
        optimizers=(job.optimizer(job.model.parameters()), None),
        callbacks=[profiler] if profiled else [],
    )
    fit.model_accepts_loss_kwargs = False  # or it takes the loss for one that is divided already
    fit.train()
    return summary_of(profiler)


ADAPTERS = [in_lightning, in_transformers, under_profile, under_run]
