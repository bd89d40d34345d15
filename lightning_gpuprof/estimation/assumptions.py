"""The notes that tell the reader of an estimate what it took for granted."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from lightning_gpuprof import units
from lightning_gpuprof.analysis.flops.known_gpus import Gpu
from lightning_gpuprof.estimation.events import LogEvent
from lightning_gpuprof.estimation.fake_step import FakeStep
from lightning_gpuprof.estimation.job import PredictedJob
from lightning_gpuprof.estimation.kernels import PredictedKernel, kernels_of
from lightning_gpuprof.estimation.request import EstimateRequest, capacity_bytes
from lightning_gpuprof.estimation.timing import is_measured
from lightning_gpuprof.schema.fake_call import Operation
from lightning_gpuprof.schema.prediction import UNMEASURED_GPU_ERRORS
from lightning_gpuprof.schema.records import Note
from lightning_gpuprof.torch_internals import autograd
from lightning_gpuprof.torch_internals.fake import stand_ins

_NAMES_LISTED = 4
_SPLIT = {
    1: "the optimizer's state (ZeRO-1)",
    2: "the gradients and the optimizer's state (ZeRO-2)",
    3: "the weights, the gradients and the optimizer's state (FSDP), with each repeated block gathered in turn",
}


def assumptions(fake_step: FakeStep, job: PredictedJob, ran_backward: bool) -> Iterator[Note]:
    """All the notes of an estimate, the overview first."""
    request = fake_step.request
    yield _overview(fake_step)
    if request.gpu is not None:
        yield from _gpu_notes(fake_step, job, request.gpu)
    yield from _parallelism_notes(request)
    yield from _method_notes(fake_step)
    yield from notes_on_passes(fake_step, job.steps[-1].events)
    if not request.model.training:
        yield Note(
            "eval-mode", "The model is in eval mode, as from_pretrained leaves it. Call model.train() for training."
        )
    if not ran_backward:
        yield Note("no-backward", "The loss depends on no trainable parameter, so there is no backward.")
    if not autograd.can_read_saved():
        yield autograd.SAVED_TENSORS.note()


def notes_on_passes(fake_step: FakeStep, events: Sequence[LogEvent]) -> Iterator[Note]:
    """The notes that follow from the model's own code, and so hold for a plan too."""
    if fake_step.request.gpu is not None:
        yield from _kernel_notes(fake_step, events)
    yield from _model_notes(fake_step)
    yield from _operator_notes(fake_step)


def _overview(fake_step: FakeStep) -> Note:
    names = " and ".join(dict.fromkeys(type(optimizer).__name__ for optimizer in fake_step.optimizers))
    state = f"the state of {names}" if names else "no optimizer (optimizer= adds its state)"
    if fake_step.request.gpu is None:
        return Note(
            "estimate",
            f"Assumed: one eager step in steady state, the operators that torch picks on a CPU, and {state}. Nothing "
            "was computed, so times are unknown. device= predicts them, and whether the step fits a GPU.",
        )
    ranks = fake_step.request.parallelism.ranks
    outside = fake_step.request.gpu.memory_bytes - capacity_bytes(fake_step.request.gpu, ranks)
    return Note(
        "estimate",
        f"Assumed: eager steps in steady state that never wait for data, the operators that torch picks on this GPU, "
        f"{state}, and {units.scaled(outside, 'B')} for the CUDA context{' and NCCL' if ranks > 1 else ''}.",
    )


def _gpu_notes(fake_step: FakeStep, job: PredictedJob, gpu: Gpu) -> Iterator[Note]:
    identities = {weight.identity for weight in fake_step.weights}
    weights = sum(resident.size for resident in job.residents if resident.identity in identities)
    capacity = capacity_bytes(gpu, fake_step.request.parallelism.ranks)
    if weights > capacity:
        yield Note(
            "weights-do-not-fit",
            f"The weights alone take {units.scaled(weights, 'B')}, and the {gpu.name} has room for "
            f"{units.scaled(capacity, 'B')}. No batch size helps: try a 16-bit precision, quantize=, "
            "shards= or a larger device.",
        )
    if not is_measured(gpu):
        lowest, highest = UNMEASURED_GPU_ERRORS
        yield Note(
            "unmeasured-device",
            f"We have no measurements of the {gpu.name}, so it takes the efficiency of similar GPUs. On one GPU, "
            f"step times predicted that way have mean errors of {lowest:.0%} to {highest:.0%}.",
        )
    if gpu.unconfirmed:
        figures = ", ".join(gpu.unconfirmed)
        yield Note("unconfirmed-device", f"No source confirms these figures of the {gpu.name} in our table: {figures}.")
    uses_bfloat16 = any(kernel.dtype == "bfloat16" for _, kernel in _kernels(job.steps[-1].events))
    if uses_bfloat16 and not gpu.peaks.for_dtype("bfloat16"):
        yield Note("no-bfloat16", f"The {gpu.name} has no bfloat16 units, so these matmuls run at its float32 rate.")


def _kernels(events: Sequence[LogEvent]) -> list[tuple[str, PredictedKernel]]:
    """The kernels of these events, each with its operator's name."""
    operations = {event for event in events if isinstance(event, Operation)}
    return [(operation.name, kernel) for operation in operations for kernel in kernels_of(operation, frozenset())]


def _kernel_notes(fake_step: FakeStep, events: Sequence[LogEvent]) -> Iterator[Note]:
    if unknown := sorted({name for name, kernel in _kernels(events) if kernel.kind == "unknown"}):
        yield Note(
            "unpredicted-operators",
            f"We have no model of the time of {_listed(unknown)}. They count only with the bytes that they move, "
            "so the step will take longer.",
        )
    if "aten::_cudnn_rnn" in fake_step.operators.names:
        yield Note(
            "rnn-reserve",
            "The memory includes what cuDNN 9 keeps of a recurrent layer for backward. It leaves out the workspace "
            "that cuDNN takes while the layer runs, which can be several times the layer's output.",
        )


def _parallelism_notes(request: EstimateRequest) -> Iterator[Note]:
    parallelism = request.parallelism
    shards, replicas = parallelism.shards, parallelism.replicas
    if parallelism.ranks == 1:
        return
    if shards == 1:
        yield Note(
            "replicated", f"The figures are those of one of {replicas} ranks under DDP, with its default buckets."
        )
    else:
        groups = f", in each of {replicas} replicas" if replicas > 1 else ""
        message = f"The figures are those of one of {shards} ranks that split {_SPLIT[parallelism.zero]}{groups}."
        if request.gathers_in_half:
            message += " The shards are gathered in half precision, with no autocast."
        yield Note("sharded", message)
    if request.links is not None:
        yield Note("links", request.links.described(parallelism.ranks))


def _model_notes(fake_step: FakeStep) -> Iterator[Note]:
    conditions = fake_step.conditions
    if lines := [f"{Path(file).name}:{number}" for file, number in conditions.deciding_lines]:
        yield Note(
            "random-branches",
            f"Random draws decide what the step runs, as in LayerDrop ({_listed(lines)}). The figures are those of "
            "the worst case, so an average step is faster.",
        )
    if conditions.casts:
        yield Note(
            "cast-weights",
            f"The step casts {_listed(list(conditions.casts))}. The figures are those of later steps, which find "
            "the new dtype in place.",
        )
    if fake_step.retied:
        yield Note(
            "tied-weights",
            f"Building the model without memory untied {_listed(fake_step.retied)}. The figures are with the tie.",
        )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMES_LISTED]) + (" and others" if len(names) > _NAMES_LISTED else "")


def _method_notes(fake_step: FakeStep) -> Iterator[Note]:
    request = fake_step.request
    if any(getattr(optimizer, "is_paged", False) for optimizer in fake_step.optimizers):
        yield Note(
            "paged-optimizer",
            "The paged optimizer's state counts as on the GPU, where it stays while there is room. torch's own "
            "figures leave it out, and a step that lacks the room pages it out and runs slower.",
        )
    if fake_step.packed:
        formats = " or ".join(sorted({storage.name for storage in fake_step.formats.values()}))
        weights = request.model.named_parameters()
        stacked = any("expert" in name and weight.dim() == 3 for name, weight in weights)
        experts = " The experts are stacked in tensors that it does not quantize." if stacked else ""
        yield Note(
            "quantized",
            f"{len(fake_step.packed)} frozen linear layers are stored as {formats}, as bitsandbytes does, and each is "
            f"dequantised while it runs.{experts}",
        )
    elif request.quantize:
        yield Note(
            "nothing-quantized",
            f"quantize={request.quantize!r} changed nothing: the model has no frozen linear layer but its output head.",
        )


def _operator_notes(fake_step: FakeStep) -> Iterator[Note]:
    names, values = fake_step.operators.names, fake_step.operators.values
    if "aten::_safe_softmax" in names and fake_step.request.gpu is None:
        yield Note(
            "unfused-attention",
            "Attention ran unfused, as it does on a CPU with attention dropout. A GPU fuses it and saves less: "
            "device= follows a GPU's choice.",
        )
    if stand_ins.FLEX_ATTENTION in names:
        yield Note(
            "flex-attention",
            "flex_attention counts as its compiled kernel. Its time is that of causal attention if its block mask is "
            "at least that sparse, and else of dense attention.",
        )
    if values.used_routing or "aten::_grouped_mm" in names:
        yield Note("even-routing", "Routing depends on weights, so each expert is assumed to get as many tokens.")
    if values.guesses:
        plural = "s" if values.guesses > 1 else ""
        yield Note(
            "guessed-values",
            f"The step read {values.guesses} unknown value{plural} and got 0 or False. If it branches on one, the "
            "figures are those of that branch.",
        )
    if any(name.startswith("aten::_sparse_coo") for name in names):
        yield Note("sparse", "The size of a sparse tensor depends on its values, so sparse gradients count as empty.")
