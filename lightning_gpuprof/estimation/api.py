"""`estimate` and `largest_batch`: a training step on fake tensors, analysed like a live one."""

import functools
import os
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from lightning_gpuprof.analysis.totals.job import rank_total
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.analysis.totals.summary import summarize
from lightning_gpuprof.capture.observer import is_recording
from lightning_gpuprof.capture.recording import new_run_name, versions
from lightning_gpuprof.capture.step.model_map import class_name
from lightning_gpuprof.config import Options
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.estimation.batch_search import largest_fitting
from lightning_gpuprof.estimation.clock import machine_of, step_time_range_s
from lightning_gpuprof.estimation.events import MemoryLog
from lightning_gpuprof.estimation.job import PredictedJob
from lightning_gpuprof.estimation.request import EstimateRequest, checked_request, takes
from lightning_gpuprof.formats.saved_profile import Writer
from lightning_gpuprof.result import Profile
from lightning_gpuprof.schema.records import FORMAT_VERSION, Header
from lightning_gpuprof.torch_internals import fake, other_profilers


def estimate(
    model: torch.nn.Module,
    step: Callable[[], Any],
    optimizer: Callable[..., Any] | None = None,
    precision: str | int | None = None,
    *,
    device: str | Mapping[str, Any] | None = None,
    accumulate: int = 1,
    shards: int = 1,
    replicas: int = 1,
    zero: int = 3,
    links: Mapping[str, float] | None = None,
    quantize: str | None = None,
    name: str | None = None,
    dirpath: str | os.PathLike[str] | None = None,
) -> Profile:
    """The FLOPs, memory and predicted time of a training step for each layer and pass, with no GPU and no weights.

    Example::

        with torch.device("meta"):
            model = LlamaForCausalLM(config)
        tokens = torch.zeros(1, 2048, dtype=torch.long)
        step = lambda: model(tokens, labels=tokens).loss
        print(estimate(model, step, torch.optim.AdamW, "bf16-mixed", device="L40S"))

    Args:
        model: On any device, the meta device too. It is left as it was.
        step: Takes no argument, runs forward and returns the loss. It may call a LightningModule's ``training_step``.
        optimizer: A class such as ``torch.optim.AdamW``, a function from the trainable parameters to an optimizer, or
            a LightningModule's ``configure_optimizers``.
        precision: As in Lightning, such as ``"bf16-mixed"`` or ``"bf16-true"``. By default, the model's own dtypes.
        device: The GPU to predict for: its name, such as ``"rtx 4090"``, or a mapping of its figures. Without one,
            the operators are the CPU's and there are no times.
        accumulate: The batches in one update. The step time is the update's, divided by this.
        shards: The number of ranks that split the training state. The figures are one rank's; ``job`` has the job's.
        replicas: Copies of that group of ranks, which average their gradients. DDP on 8 GPUs is ``replicas=8``.
        zero: What the shards split: 1 the optimizer's state, 2 the gradients too, 3 the weights too, as FSDP does.
        links: Any of ``gpus_per_node``, ``node_gb_per_s`` and ``network_gb_per_s``, in place of the device's usual
            ones. A rate is the bus bandwidth of a large all-reduce, as nccl-tests prints it.
        quantize: ``"nf4"`` or ``"int8"``, to store frozen linear layers but the output head as bitsandbytes does.
        name: The label in reports and comparisons. By default, the model's class.
        dirpath: Also save the estimate, in a folder of its own inside this one, for ``report`` and ``compare``.

    Raises:
        ValueError: If an argument is wrong, or the step's shapes depend on the values of weights.
    """
    counts = {"accumulate": accumulate, "shards": shards, "replicas": replicas, "zero": zero}
    request = checked_request(model, optimizer, precision, device=device, quantize=quantize, links=links, **counts)
    if not takes(step, 0) or step is model:
        raise InputError("estimate: step must take no argument and return the loss, as in lambda: model(x).sum().")
    options = Options().updated({"name": name, "dirpath": dirpath})
    with on_fake_tensors(device):
        return profile_of(request, step, options)


def profile_of(request: EstimateRequest, step: Callable[[], Any], options: Options) -> Profile:
    """Estimate a step, and save the profile if the options name a folder. Call it inside `on_fake_tensors`."""
    from lightning_gpuprof.estimation.predicted_profile import record

    job, records = record(request, step)
    header = _header(request, job, options.name or class_name(request.model))
    folder = options.dirpath and options.dirpath / header.run
    if folder is not None:
        try:
            Writer(folder, header).write(*records)
        except OSError as error:
            raise InputError(f"cannot write to {folder} ({error.strerror or error}). Set another dirpath.") from None
    run = RankRun.from_records([header, *records])
    return Profile(summarize(run, [rank_total(run)]), folder)


def largest_batch(
    model: torch.nn.Module,
    step: Callable[[int], Any],
    optimizer: Callable[..., Any] | None = None,
    precision: str | int | None = None,
    *,
    device: str | Mapping[str, Any],
    accumulate: int = 1,
    shards: int = 1,
    replicas: int = 1,
    zero: int = 3,
    links: Mapping[str, float] | None = None,
    quantize: str | None = None,
) -> int:
    """The largest batch size whose step is predicted to fit a GPU; 0 if none does.

    Example::

        def step(size):
            tokens = torch.zeros(size, 2048, dtype=torch.long)
            return model(tokens, labels=tokens).loss

        largest_batch(model, step, torch.optim.AdamW, "bf16-mixed", device="L40S")

    Args:
        step: Takes the batch size, runs forward and returns the loss.

    The other arguments are those of `estimate`.
    """
    counts = {"accumulate": accumulate, "shards": shards, "replicas": replicas, "zero": zero}
    request = checked_request(model, optimizer, precision, device=device, quantize=quantize, links=links, **counts)
    if request.capacity_bytes is None:
        raise InputError("largest_batch needs a device, such as device='L40S'.")
    if not takes(step, 1) or step is model:
        raise InputError(
            "largest_batch: step must take the batch size and return the loss, as in "
            "lambda size: model(torch.zeros(size, 3, 224, 224)).sum()."
        )
    sizes = []

    def log_at(size: int) -> MemoryLog:
        sizes.append(size)
        with on_fake_tensors(device):
            from lightning_gpuprof.estimation.fake_step import traced_job

            return traced_job(request, functools.partial(step, size)).memory_log

    try:
        return largest_fitting(log_at, request.capacity_bytes)
    except InputError:
        if sizes[-1] == 1:  # two samples do not fit, and the step refuses one, as BatchNorm does
            return 0
        raise


def on_fake_tensors(device: str | Mapping[str, Any] | None) -> AbstractContextManager[None]:
    """Inside, a failure that comes from a change in torch's private APIs is reported as such."""
    return fake.explained(functools.partial(_estimates_a_known_model, device))


def _estimates_a_known_model(device: str | Mapping[str, Any] | None) -> bool:
    """Estimate a tiny model, to tell whether a failure was torch's or that of the user's step."""
    from lightning_gpuprof.estimation.predicted_profile import record

    if is_recording() or other_profilers.any_is_active():  # the check needs the profiler, so the error stands
        return True
    model = torch.nn.Linear(2, 2, device="meta")
    request = checked_request(model, torch.optim.SGD, None, device=device)
    return bool(record(request, lambda: model(torch.ones(2, 2)).sum()))


def _header(request: EstimateRequest, job: PredictedJob, name: str) -> Header:
    """The first record of the estimate's profile, which says what it was predicted for."""
    header = Header(
        FORMAT_VERSION,
        name=name,
        timer="none",
        world_size=request.parallelism.ranks,
        run=new_run_name("estimate"),
        created_ns=time.time_ns(),
        precision=request.precision,
        versions=versions(),
    )
    if (gpu := request.gpu) is not None:
        header.timer, header.gpu, header.device = "predicted", True, gpu.name
        header.peak_flops_per_s, header.peak_bytes_per_s = gpu.peaks.flops_per_s, gpu.peaks.bytes_per_s
    if (machine := machine_of(request)) is not None:
        header.nodes = machine.links.nodes(header.world_size)
        header.step_time_range_s = step_time_range_s(job.steps, machine, header.world_size)
    return header
