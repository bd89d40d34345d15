"""Takes a Hugging Face Trainer, or a subclass such as TRL's, to its first batch on the CPU, and plans it there."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator
from typing import Any, NoReturn

import torch

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.integrations.first_batch import ending, on_cpu
from lightning_gpuprof.integrations.first_batch.batches import FURTHER_BATCHES, FirstBatch, loader_sizes
from lightning_gpuprof.integrations.first_batch.workload import NoResults, ScriptOptimizer, plan_and_end, precision_of
from lightning_gpuprof.planning.workload import ScriptSettings
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.torch_internals import launchers, patches, trainers
from lightning_gpuprof.torch_internals.loaders import Feeds

# These arguments get their defaults: they need a GPU or other ranks, or they run the model.
_LEFT_OUT = {
    *("fsdp", "fsdp_config", "deepspeed", "ddp_backend", "parallelism_config", "use_liger_kernel"),
    *("eval_on_start", "enable_jit_checkpoint", "activation_offloading"),
}
_LEFT_OUT_CALLBACKS = ("transformers.trainer_callback", "lightning_gpuprof")
_MIXED_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed", "no": "32-true"}
_AS_SDPA = Note(
    "attention-as-sdpa", "FlashAttention is planned as torch's fused attention, which needs no GPU to follow."
)
_SAVINGS_LEFT_OUT = {
    "use_liger_kernel": Note("no-liger", "Liger's kernels are left out, so the script needs less memory than this."),
    "activation_offloading": Note(
        "no-offloading", "Offloading is left out, so the script needs less memory than this."
    ),
}


def prepare_models(modeling: Any) -> None:
    """Make models load on the CPU, and without FlashAttention."""
    patches.route(modeling, "PreTrainedModel.from_pretrained", _loaded_on_cpu)
    patches.route(modeling, "PreTrainedModel.__init__", _without_flash_attention)


def prepare_arguments(training_args: Any) -> None:
    """Make ``TrainingArguments`` that were written for GPUs work on one CPU."""
    patches.route(training_args, "is_torch_tf32_available", lambda _: True)
    patches.route(training_args, "TrainingArguments.__post_init__", _on_one_cpu)


def prepare_trainer(trainer: Any) -> None:
    """Make ``train`` plan at its first step, and skip any evaluation before it."""
    patches.route(trainer, "Trainer.train", _train)
    patches.route(trainer, "Trainer.evaluate", lambda *_args, **_kwargs: NoResults())


def _loaded_on_cpu(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("device_map") is not None:
        kwargs["device_map"] = "cpu"
    return load(*args, **kwargs)


def _without_flash_attention(build: Callable[..., None], model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    if trainers.replace_flash_attention(config):
        on_cpu.notes[_AS_SDPA] = None
    build(model, config, *args, **kwargs)


def _on_one_cpu(finish: Callable[[Any], None], arguments: Any) -> None:
    for field in dataclasses.fields(arguments):
        if field.name in _SAVINGS_LEFT_OUT and getattr(arguments, field.name):
            on_cpu.notes[_SAVINGS_LEFT_OUT[field.name]] = None
        if field.name in _LEFT_OUT:
            setattr(arguments, field.name, field.default)
    arguments.use_cpu = True
    finish(arguments)


def _train(train: Callable[..., Any], trainer: Any, *_args: Any, **kwargs: Any) -> None:
    callbacks = trainer.callback_handler.callbacks
    callbacks[:] = [each for each in callbacks if not _is_left_out(each)]
    trainer.accelerator.native_amp = False  # it would tie the model to one precision
    call = _TrainCall(makes_its_optimizer=trainer.optimizer is None)
    with (
        ending.expecting_first_batch(),
        call.feeds.indices_noted(),
        trainers.method_wrapped(trainer, "get_batch_samples", call.look_ahead),
        trainers.method_wrapped(trainer, "training_step", call.plan),
    ):
        train(trainer, trial=kwargs.get("trial"))  # without a checkpoint to resume from, which changes no shape


def _is_left_out(callback: Any) -> bool:
    """Whether a callback is a progress bar or our profiler, or the script's subclass of one."""
    kinds = [kind for kind in type(callback).__mro__ if kind.__name__ != "TrainerCallback"]
    return any(kind.__module__.startswith(_LEFT_OUT_CALLBACKS) for kind in kinds)


class _TrainCall:
    """One call of ``train``, up to its first step."""

    def __init__(self, makes_its_optimizer: bool) -> None:
        self.feeds = Feeds()
        self._makes_its_optimizer = makes_its_optimizer
        self._sizes: list[int] = []
        self._further: list[Any] = []

    def look_ahead(self, fetch: Callable[..., Any], trainer: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        """Run around the fetch of the first update's batches, to note their size and to fetch a few more."""
        batches, items = fetch(trainer, loader, *args, **kwargs)
        self._sizes = loader_sizes(self.feeds, [trainer.callback_handler.train_dataloader])
        self._further = list(itertools.islice(itertools.chain(batches[1:], loader), FURTHER_BATCHES))
        if isinstance(loader, Generator):
            loader.close()  # which ends its workers
        return batches, items

    def plan(self, step: Callable[..., Any], trainer: Any, _wrapped: Any, inputs: Any, *args: Any) -> NoReturn:
        """Run in place of the first ``training_step``."""
        model, precision = trainer.model, trainer.accelerator.mixed_precision
        model.train()
        batch, notes = FirstBatch(inputs, self._sizes).largest_with(self._further)
        script = ScriptSettings(
            trainer="transformers",
            precision=precision_of(model, _MIXED_PRECISIONS.get(precision, precision)),
            batch=batch.samples,
            accumulate=trainer.args.gradient_accumulation_steps,
            gpus=launchers.ranks() or 1,
        )
        make = functools.partial(_new_optimizer, trainer) if self._makes_its_optimizer else None
        optimizer = ScriptOptimizer(model, trainer.optimizer.optimizer, make)  # inside Accelerate's wrapper
        loss_of = functools.partial(_loss_of, trainer, lambda inputs: step(trainer, model, inputs, *args))
        plan_and_end(model, batch, loss_of, optimizer, script, notes)


def _new_optimizer(trainer: Any) -> Any:
    """Have the Trainer make another optimizer, and leave its own in place."""
    own, trainer.optimizer = trainer.optimizer, None
    try:
        trainer.create_optimizer()
        return trainer.optimizer
    finally:
        trainer.optimizer = own


def _loss_of(trainer: Any, run_step: Callable[[Any], Any], inputs: Any) -> Any:
    """Run the Trainer's ``training_step``, and return the loss that it would have run backward on."""
    from accelerate.utils import convert_to_fp32

    losses: list[torch.Tensor] = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(trainers.method_wrapped(trainer.accelerator, "backward", _keeping_in(losses)))
        if torch.is_autocast_enabled("cpu"):  # as Accelerate does under mixed precision
            stack.enter_context(trainer.model.register_forward_hook(lambda _, _inputs, output: convert_to_fp32(output)))
        run_step(inputs)
    if len(losses) != 1:
        raise InputError(
            f"plan needs a training_step that calls self.accelerator.backward once, and this one did {len(losses)} "
            f"times. {ending.IN_PYTHON}"
        )
    return losses.pop()


def _keeping_in(losses: list[torch.Tensor]) -> Callable[..., None]:
    return lambda _backward, _accelerator, loss, **_: losses.append(loss)
