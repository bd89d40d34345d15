"""A workload from a model's name. Only its config is read, and it is built on the meta device."""

import dataclasses
import functools
from typing import Any

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.planning.named_models import configs, image_models, transformers_models
from lightning_gpuprof.planning.named_models.common import PLAN_A_SCRIPT, ModelRequest, first_line, quiet
from lightning_gpuprof.planning.workload import Workload


def workload_of(
    name: str, *, tokens: int | None = None, shape: tuple[int, ...] | None = None, trust_remote_code: bool = False
) -> Workload:
    """The model in float32 and in train mode. Its step makes its own inputs, so an estimate can fake large ones.

    Args:
        name: A Hugging Face id, folder or ``config.json``; ``timm:NAME``; or ``torchvision:NAME``.
        tokens: The length of a text. By default 2,048, or the model's limit if that is less.
        shape: Of one image, clip or recording. By default the model's own.
    """
    if tokens is not None and tokens < 1:
        raise InputError(f"--tokens must be 1 or more, not {tokens}.")
    if shape is not None and min(shape, default=0) < 1:
        raise InputError("--input must be sizes of 1 or more, such as 3x224x224.")
    with quiet():
        workload = _built(ModelRequest(name, tokens, shape, trust_remote_code))
    workload.model.float().train()
    return dataclasses.replace(workload, step=functools.partial(_step, workload))


def _built(wanted: ModelRequest) -> Workload:
    library, _, model_name = wanted.name.partition(":")
    if library == "torchvision":
        return image_models.of_torchvision(wanted, model_name)
    if library == "timm" and not model_name.startswith(image_models.TIMM_SOURCES):
        return image_models.of_timm(wanted, model_name, {})
    config = configs.read(model_name.partition(":")[2] if library == "timm" else wanted.name)
    if "architecture" in config and "model_type" not in config:
        return image_models.of_timm(wanted, str(config["architecture"]), config)
    if library == "timm":
        raise InputError(f"{wanted.name} is no model of timm's. Name it without timm:{model_name.partition(':')[0]}:.")
    if "_class_name" in config and "model_type" not in config:
        return image_models.of_diffusers(wanted, config)
    return transformers_models.of_transformers(wanted, config)


def _step(workload: Workload, batch: int) -> Any:
    """The user did not write this step, so its failure is explained in the terms of the command."""
    try:
        with quiet():
            return workload.step(batch)
    except Exception as error:
        raise InputError(
            f"{workload.name} fails on a batch of {batch} with samples of {workload.sample} ({first_line(error)}). "
            f"Try another size of sample or batch, or {PLAN_A_SCRIPT}"
        ) from error
