"""Training as unedited scripts do it. Each function returns the trained model, and trains alike with or without us."""

import os

import torch
from torch import nn
from torch.utils.data import DataLoader

BATCH, IN, OUT, BATCHES = 4, 8, 16, 32
MATMUL = 2 * BATCH * IN * OUT  # a student's or a teacher's forward, and the student's backward


class Regression(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.linear = nn.Linear(IN, OUT)

    def forward(self, x):
        return self.linear(x)


def samples():
    return torch.randn(BATCHES * BATCH, IN, generator=torch.Generator().manual_seed(1))


def plain(device="cpu", wrap=lambda model: model, **loader_options):
    """With a teacher, two batches to an update, and an evaluation in mid-epoch."""
    teacher, student = Regression(seed=1).to(device).eval(), wrap(Regression().to(device))
    optimizer = torch.optim.AdamW(student.parameters())
    for index, x in enumerate(DataLoader(samples(), BATCH, **loader_options)):
        x = x.to(device)
        with torch.no_grad():
            target = teacher(x)
        (student(x) - target).square().mean().backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
        if index == 5:
            with torch.no_grad():
                for held_out in DataLoader(samples(), BATCH):
                    student(held_out.to(device))
    return student


def data_parallel():
    torch.distributed.init_process_group("gloo")
    model = plain(wrap=nn.parallel.DistributedDataParallel)
    torch.save(list(model.parameters()), f"weights{os.environ['RANK']}")
    torch.distributed.destroy_process_group()


def hugging_face(*callbacks, **options):
    """As `plain`."""
    import transformers

    class Distilling(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            with torch.no_grad():
                target = self.teacher(inputs["x"])
            loss = (model(inputs["x"]) - target).square().mean()
            return (loss, {}) if return_outputs else loss

    data = [{"x": x} for x in samples()]
    options = {"report_to": "none", "save_strategy": "no", "eval_strategy": "steps", "eval_steps": 3} | options
    arguments = transformers.TrainingArguments(
        "outputs",
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    trainer = Distilling(Regression(), arguments, train_dataset=data, eval_dataset=data, callbacks=list(callbacks))
    trainer.teacher = Regression(seed=1)
    trainer.train()
    return trainer


def lightning_fit(*callbacks):
    """As `plain`."""
    import lightning

    class Distilling(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.teacher, self.student = Regression(seed=1), Regression()

        def training_step(self, x, _index):
            with torch.no_grad():
                target = self.teacher(x)
            return (self.student(x) - target).square().mean()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.AdamW(self.student.parameters())

    task, loader = Distilling(), DataLoader(samples(), BATCH)
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=2,
        val_check_interval=6,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(task, loader, loader)
    return task.student
