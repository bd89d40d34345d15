"""Which ways to train are tried, how each is predicted, and how they rank.

A variant is a method with or without checkpointing. Each variant is tried on every device, count of GPUs and sharding,
and each such combination is a `_Candidate`. Choosing its batch makes it a `Plan`.
"""

import contextlib
import itertools
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import isqrt
from typing import Any, NamedTuple

from torch import nn

from lightning_gpuprof import methods
from lightning_gpuprof.analysis.flops.known_gpus import Gpu, find_gpu
from lightning_gpuprof.config import Options
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.estimation import allocator, batch_search
from lightning_gpuprof.estimation.api import on_fake_tensors, profile_of
from lightning_gpuprof.estimation.clock import Machine, machine_of, mean_step_time, step_time_range_s
from lightning_gpuprof.estimation.events import MemoryLog
from lightning_gpuprof.estimation.job import PredictedJob
from lightning_gpuprof.estimation.model_structure import repeated_blocks
from lightning_gpuprof.estimation.quantization import quantized_layers
from lightning_gpuprof.estimation.request import (
    EstimateRequest,
    capacity_bytes,
    checked_precision,
    checked_request,
    links_of,
)
from lightning_gpuprof.garbage_collector import full_collections_put_off
from lightning_gpuprof.methods import Method
from lightning_gpuprof.methods.parts import head_of
from lightning_gpuprof.planning.progress import Progress
from lightning_gpuprof.planning.recipes import recipe_of
from lightning_gpuprof.planning.tracer import TraceCache, Tracer
from lightning_gpuprof.planning.workload import ScriptSettings, Workload
from lightning_gpuprof.schema.plan import AS_WRITTEN, SHARDINGS, Answer, Plan, Question, Recipe
from lightning_gpuprof.schema.records import MOST_RANKS, Note
from lightning_gpuprof.units import percent

_USUAL_METHODS = (Method("full"), Method("lora"), Method("qlora"))
_LITTLE_STATE = 0.05  # where a smaller share of the parameters trains, ZeRO 1 and 2 have next to nothing to split


def plan(workload: Workload, question: Question, progress: Progress) -> Answer:
    """Predict each way to train the workload that the question allows, and rank them."""
    check(question)
    planner = _Planner(workload, question, progress)
    with on_fake_tensors(question.devices[0]), full_collections_put_off():
        plans = sorted(planner.plans(), key=_rank)
    if question.save is not None and question.save > len(plans):
        raise InputError(f"--save {question.save} names no plan: there are {len(plans)}.")
    model = workload.model
    return Answer(
        model=workload.name,
        params=_count(model.parameters()),
        sample=_sample_text(workload, planner.tokens),
        trainer=workload.script.trainer if workload.script else None,
        script_precision=workload.script.precision if workload.script else None,
        blocks=list(
            dict.fromkeys(f"{type(each).__module__}.{type(each).__qualname__}" for each in repeated_blocks(model))
        ),
        plans=plans,
        recipes=planner.recipes,
        notes=[*workload.notes, *planner.notes],
        saved=None if question.save is None else planner.save(plans[question.save - 1]),
    )


def check(question: Question) -> None:
    """Refuse a question that no model could answer."""
    for device in question.devices:
        links_of(find_gpu(device), question.links)
    for name in question.methods:
        methods.parse(name)
    if question.precision is not None:
        checked_precision(question.precision)
    for gpus in question.gpus:
        _check_count(gpus, question.global_batch)


class _Variant(NamedTuple):
    """A method, with or without checkpointing."""

    method: Method  # without checkpointing
    checkpointing: bool
    is_asked_for: bool  # if so, its failure is an error; otherwise it is left out with a note

    @property
    def name(self) -> str:
        return str(replace(self.method, checkpointing=self.checkpointing))


@dataclass(frozen=True)
class _Candidate:
    """One way to train, whose batch is still to be chosen. `labels` has the fields of `Plan` that describe it."""

    tracer: Tracer
    request: EstimateRequest
    machine: Machine
    capacity_bytes: int
    labels: dict[str, Any]

    def largest(self) -> Plan:
        """The plan with the largest batch that fits, and no accumulation."""

        def log_at(batch: int) -> MemoryLog:
            return self._job(self._allowed_batch(batch), 1).memory_log

        batch = batch_search.largest_fitting(log_at, self.capacity_bytes)
        return self._plan(batch, 1, fits=True) if batch else self._plan(self._allowed_batch(1), 1, fits=False)

    def with_batch(self, batch: int, accumulate: int) -> Plan:
        return self._plan(batch, accumulate, fits=self._fits(batch, accumulate))

    def dividing(self, samples: int) -> Plan:
        """The plan with the largest batch that fits and accumulates to so many samples on each GPU."""
        if self._fits(samples, 1):
            return self._plan(samples, 1, fits=True)
        batches = _divisors(samples)
        between = batches[1:-1]
        if fitting := bisect_left(between, True, key=lambda batch: not self._fits(batch, samples // batch)):
            batch = between[fitting - 1]
            return self._plan(batch, samples // batch, fits=True)
        smallest = next(batch for batch in batches if batch >= self._allowed_batch(1))
        return self.with_batch(smallest, samples // smallest)

    def _job(self, batch: int, accumulate: int) -> PredictedJob:
        parallelism = replace(self.request.parallelism, accumulate=accumulate)
        return self.tracer.job(replace(self.request, parallelism=parallelism), batch)

    def _allowed_batch(self, batch: int) -> int:
        """The same batch size, but two in place of one if the step refuses a single sample, as BatchNorm does."""
        if batch == 1:
            try:
                self._job(1, 1)
            except InputError:
                return 2
        return batch

    def _fits(self, batch: int, accumulate: int) -> bool:
        return batch_search.fits_safely(self._job(batch, accumulate).memory_log, self.capacity_bytes)

    def _plan(self, batch: int, accumulate: int, fits: bool) -> Plan:
        job, ranks = self._job(batch, accumulate), self.request.parallelism.ranks
        memory = allocator.replay(*job.memory_log, self.capacity_bytes)
        plan = Plan(
            **self.labels,
            trainable_params=self.tracer.trained_params,
            batch=batch,
            accumulate=accumulate,
            fits=fits,
            peak_bytes=memory.peak_bytes,
            reserved_bytes=memory.reserved_bytes,
            capacity_bytes=self.capacity_bytes,
        )
        if plan.fits:
            plan.step_time_s, plan.exposed_communication_s = mean = mean_step_time(job.steps, self.machine)
            plan.step_time_range_s = step_time_range_s(job.steps, self.machine, ranks)
            plan.samples_per_s = batch * ranks / mean.step_s
            plan.tokens_per_s = self.tracer.tokens and self.tracer.tokens * plan.samples_per_s
        return plan


class _Planner:
    """Goes through the candidates for one question. It applies each method to the model in turn, and undoes it.

    Attributes:
        notes: The notes so far, as an ordered set.
        recipes: What each variant did to the model, by the variant's name.
        tokens: The tokens of one sample; None for a model that takes none.
    """

    def __init__(self, workload: Workload, question: Question, progress: Progress) -> None:
        self.notes: dict[Note, None] = {}
        self.recipes: dict[str, Recipe] = {}
        self.tokens: float | None = None
        self._workload, self._question, self._progress = workload, question, progress
        self._model, self._script = workload.model, workload.script
        self._devices = list({gpu.name: gpu for gpu in map(find_gpu, question.devices)}.values())
        self._gpu_counts = list(dict.fromkeys(question.gpus)) or [self._script.gpus if self._script else 1]
        for gpus in self._gpu_counts:
            _check_count(gpus, question.global_batch)
        self._cache = TraceCache()
        self._variants = self._chosen_variants()

    def _chosen_variants(self) -> list[_Variant]:
        """Each method with and without checkpointing, unless its name asks for it."""
        own_checkpointing = methods.is_checkpointed(self._model)
        asked = [methods.parse(name) for name in self._question.methods]
        variants: dict[tuple[Method, bool], bool] = {}  # whether each is asked for
        for index, method in enumerate(asked or self._usual_methods()):
            plain, checkpointing = Method(method.kind, method.number), method.checkpointing or own_checkpointing
            variants[plain, checkpointing] = bool(asked) or index == 0
            if not method.checkpointing:
                variants.setdefault((plain, not checkpointing), False)
        return [_Variant(*key, is_asked_for) for key, is_asked_for in variants.items()]

    def _usual_methods(self) -> tuple[Method, ...]:
        """The methods to try where none are named. A script that freezes most of its model has chosen its method."""
        share = _trainable_share(self._model)
        if self._script is None or share == 1:
            return _USUAL_METHODS
        if self._script.unfreezes:
            return (Method(AS_WRITTEN), *_USUAL_METHODS)
        return (Method(AS_WRITTEN), *_USUAL_METHODS[1:]) if share > 0.5 else (Method(AS_WRITTEN),)

    def plans(self) -> Iterator[Plan]:
        """The plans of all variants, unranked."""
        chosen = dict.fromkeys(variant.method for variant in self._variants)
        for method in chosen:  # fail before the slow work if the model lacks the parts for a method
            if method.kind != AS_WRITTEN:
                methods.check_parts(method, self._model)
        for method in chosen:
            variants = [variant for variant in self._variants if variant.method == method]
            is_asked_for = any(variant.is_asked_for for variant in variants)
            with self._noting_failure(str(method), is_asked_for), self._applied(method):
                if method.quantize:
                    self._check_quantized(method)
                yield from self._plans_of(variants[0])
                for variant in variants[1:]:
                    saves_nothing = variant.checkpointing and _trains_only_the_head(self._model)
                    if variant.is_asked_for or not saves_nothing:
                        with self._noting_failure(variant.name, variant.is_asked_for):
                            yield from self._plans_of(variant)

    def _check_quantized(self, method: Method) -> None:
        """Refuse a method that would quantize nothing, and note one that quantizes less than half of the weights."""
        share = _count(layer.weight for layer in quantized_layers(self._model)) / _count(self._model.parameters())
        if not share:
            raise InputError(f"{method} finds no linear layer to quantize, outside the head. Use lora.")
        if share < 0.5:
            message = (
                f"{method} packs only {percent(share)} of the weights in 4 bits, as bitsandbytes takes only the linear "
                "layers outside the head, and no fused experts."
            )
            self.notes[Note("little-quantized", message)] = None

    @contextlib.contextmanager
    def _noting_failure(self, name: str, is_asked_for: bool) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if is_asked_for:
                raise
            self.notes[Note("not-planned", f"{name} is left out: {error}")] = None

    def _applied(self, method: Method) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if method.kind == AS_WRITTEN else methods.applied(method, self._model)

    def _plans_of(self, variant: _Variant) -> list[Plan]:
        """The plans of one variant on every device, count of GPUs and sharding. Its method must be applied."""
        plans, machines = [], list(itertools.product(self._devices, self._gpu_counts))
        first_part, parts = self._variants.index(variant) * len(machines), len(self._variants) * len(machines)
        with methods.checkpointing(self._model, variant.checkpointing):
            tracer = Tracer(self._model, self._workload.step, self._cache)
            for done, (gpu, gpus) in enumerate(machines, first_part):
                self._progress(done, parts, f"{variant.name} on {gpus} x {gpu.name}")
                with _frozen_in_half(self._model, self._halves_frozen(variant.method, gpu)):
                    for sharding in self._shardings(gpus):
                        plans += self._with_batches(self._candidate(tracer, variant, gpu, gpus, sharding))
                self._check_traced(variant.method, tracer)
            has_unused_weights = tracer.trained_params < _count(_trainable(self._model))
            self.recipes[variant.name] = recipe_of(variant.method, self._model, has_unused_weights)
        known = {note.id for note in self.notes}
        self.notes |= dict.fromkeys(note for note in tracer.notes if note.id not in known)
        self.tokens = tracer.tokens
        for each in plans:
            self._add_hours_and_cost(each)
            each.as_written = variant == self._variants[0] and self._has_scripts_settings(each)
        return plans

    def _check_traced(self, method: Method, tracer: Tracer) -> None:
        """Raise the errors that only show once a step has been traced."""
        name = self._workload.name
        if self._question.total_tokens and not tracer.tokens:
            raise InputError(f"--total-tokens does not apply, as {name} takes no tokens. Use --total-samples.")
        own = (each for path, each in self._model.named_parameters() if each.requires_grad and ".lora_" not in path)
        if method.has_adapters and tracer.trained_params <= _count(own):
            raise InputError(f"the adapters of {method} get no gradient, as backward does not reach them in {name}.")

    def _has_scripts_settings(self, plan: Plan) -> bool:
        """Whether this plan is the script as it is. On several GPUs none is, as the script's sharding is not known."""
        script = self._script
        if script is None or script.gpus > 1 or self._question.methods:
            return False
        own = (script.gpus, script.batch, script.accumulate, script.precision)
        return (plan.gpus, plan.batch, plan.accumulate, plan.precision) == own

    def _shardings(self, gpus: int) -> tuple[str, ...]:
        """The shardings that are worth trying on so many GPUs."""
        if gpus == 1:
            return SHARDINGS[:1]
        if any(_has_sparse_gradient(module) for module in self._model.modules()):
            return ("ddp",)
        return ("ddp", "fsdp") if _trainable_share(self._model) < _LITTLE_STATE else SHARDINGS[1:]

    def _candidate(self, tracer: Tracer, variant: _Variant, gpu: Gpu, gpus: int, sharding: str) -> _Candidate:
        precision = self._precision(variant.method, gpu)
        request = self._request(variant.method, precision, gpu.name, gpus, sharding, accumulate=1)
        machine = machine_of(request)
        assert machine is not None
        if gpus == max(self._gpu_counts) and machine.links.bounds(gpus):
            self.notes[Note("links", f"{gpus} x {gpu.name}: {machine.links.described(gpus, as_flags=True)}")] = None
        if precision.startswith("bf16") and not gpu.peaks.for_dtype("bfloat16"):
            message = f"The {gpu.name} has no bfloat16 units, so {precision} is slow on it. Try --precision 16-mixed."
            self.notes[Note("no-bfloat16", message)] = None
        labels = {
            "method": str(variant.method),
            "checkpointing": variant.checkpointing,
            "device": gpu.name,
            "gpus": gpus,
            "nodes": machine.links.nodes(gpus),
            "sharding": sharding,
            "precision": precision,
            "frozen_in_half": self._halves_frozen(variant.method, gpu),
        }
        return _Candidate(tracer, request, machine, capacity_bytes(gpu, gpus), labels)

    def _request(
        self, method: Method, precision: str, device: str, gpus: int, sharding: str, accumulate: int
    ) -> EstimateRequest:
        """What to estimate for a candidate. Its method must be applied."""
        script = self._script
        request = checked_request(
            self._model,
            self._workload.optimizer,
            precision,
            device=device,
            quantize=method.quantize,
            links=self._question.links,
            accumulate=accumulate,
            **_parallelism_keywords(sharding, gpus),
        )
        parallelism = replace(request.parallelism, master_weights=_uses_deepspeed(sharding, script))
        return replace(request, parallelism=parallelism, held_bytes=script.callback_bytes if script else 0)

    def _precision(self, method: Method, gpu: Gpu) -> str:
        """The user's or the script's precision. Otherwise mixed, but true under adapters, where few weights train."""
        if given := self._question.precision or (self._script and self._script.precision):
            return checked_precision(given)
        if not gpu.peaks.for_dtype("bfloat16"):
            return "16-mixed"
        return "bf16-true" if method.has_adapters else "bf16-mixed"

    def _halves_frozen(self, method: Method, gpu: Gpu) -> bool:
        """Whether frozen weights are stored in float16, because we chose 16-mixed for a GPU without bfloat16.

        16-true would do that too, but adapters do not train in float16.
        """
        is_our_choice = self._script is None and self._question.precision is None
        return is_our_choice and method.has_adapters and self._precision(method, gpu) == "16-mixed"

    def _with_batches(self, candidate: _Candidate) -> list[Plan]:
        """Choose the candidate's batch: by the global batch, by the script's, or else the largest that fits.

        A script's own batch is listed even if it does not fit, beside a smaller one that accumulates to the same
        update.
        """
        if self._question.global_batch is not None:
            return [candidate.dividing(self._question.global_batch // candidate.request.parallelism.ranks)]
        if self._script is None:
            return [candidate.largest()]
        own = candidate.with_batch(self._script.batch, self._script.accumulate)
        if own.fits or own.batch == 1:
            return [own]
        smaller = candidate.dividing(own.batch * own.accumulate)
        return [own, smaller] if smaller.fits else [own]

    def _add_hours_and_cost(self, plan: Plan) -> None:
        question = self._question
        if question.total_tokens and plan.tokens_per_s:
            plan.hours = question.total_tokens / plan.tokens_per_s / 3600
        elif question.total_samples and plan.samples_per_s:
            plan.hours = question.total_samples / plan.samples_per_s / 3600
        if plan.hours is not None and question.price is not None:
            plan.cost = plan.hours * plan.gpus * question.price

    def save(self, plan: Plan) -> str:
        """Save a plan as a full estimate, and return its folder."""
        by_labels = {(str(variant.method), variant.checkpointing): variant for variant in self._variants}
        variant = by_labels[plan.method, plan.checkpointing]
        name = variant.name if plan.gpus == 1 else f"{variant.name}, {plan.sharding} on {plan.gpus}"
        options = Options().updated({"name": name, "dirpath": self._question.dirpath})
        with (
            self._applied(variant.method),
            methods.checkpointing(self._model, plan.checkpointing),
            _frozen_in_half(self._model, plan.frozen_in_half),
            on_fake_tensors(plan.device),
        ):
            request = self._request(
                variant.method, plan.precision, plan.device, plan.gpus, plan.sharding, plan.accumulate
            )
            return str(profile_of(request, lambda: self._workload.step(plan.batch), options).path)


def _parallelism_keywords(sharding: str, gpus: int) -> dict[str, int]:
    """The keywords of `estimate` for one of `schema.plan.SHARDINGS`."""
    stages = {"zero1": 1, "zero2": 2, "fsdp": 3}
    return {"shards": gpus, "zero": stages[sharding]} if sharding in stages else {"replicas": gpus}


def _uses_deepspeed(sharding: str, script: ScriptSettings | None) -> bool:
    """Whether the code that a report prints for this sharding trains with DeepSpeed."""
    is_of_transformers = script is not None and script.trainer == "transformers"  # whose Trainer has no other ZeRO-1
    return sharding == "zero2" or (sharding == "zero1" and is_of_transformers)


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def _check_count(gpus: int, global_batch: int | None) -> None:
    if not 1 <= gpus <= MOST_RANKS:
        raise InputError(f"--gpus {gpus} is not valid. Give whole numbers from 1 to {MOST_RANKS:,}.")
    if global_batch is not None and global_batch % gpus:
        raise InputError(f"--global-batch {global_batch} does not divide among {gpus} GPUs. Give a multiple of {gpus}.")


def _sample_text(workload: Workload, tokens: float | None) -> str:
    """Describe a sample. A script's is named by its main input, but the rates count a decoder's tokens too."""
    counted = f"{tokens or 0:,.0f} tokens"
    if workload.script and tokens and workload.sample.endswith(" tokens") and workload.sample != counted:
        return f"{counted}, over all inputs"
    return workload.sample


def _rank(plan: Plan) -> tuple[float, ...]:
    """The key that sorts the fastest plan first and, of those that do not fit, the nearest to fitting."""
    lacking_bytes = 0 if plan.fits else plan.reserved_bytes - plan.capacity_bytes
    return -(plan.samples_per_s or 0), lacking_bytes, SHARDINGS.index(plan.sharding), plan.checkpointing


@contextlib.contextmanager
def _frozen_in_half(model: nn.Module, is_wanted: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for weight in model.parameters() if is_wanted else ():
            if not weight.requires_grad and weight.dim() > 1 and weight.is_floating_point():
                stack.callback(setattr, weight, "data", weight.data)
                weight.data = weight.data.half()
        yield


def _has_sparse_gradient(module: nn.Module) -> bool:
    """Whether it is an embedding with a sparse gradient, which cannot be sharded."""
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse and module.weight.requires_grad


def _trainable(model: nn.Module) -> Iterator[nn.Parameter]:
    return (parameter for parameter in model.parameters() if parameter.requires_grad)


def _count(parameters: Iterator[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _trainable_share(model: nn.Module) -> float:
    return _count(_trainable(model)) / max(1, _count(model.parameters()))


def _trains_only_the_head(model: nn.Module) -> bool:
    """If only the head trains, backward reaches no block, and checkpointing has nothing to save."""
    in_head = {parameter for layer in head_of(model) for parameter in layer.parameters()}
    looked_up = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}  # as a tied head is
    return set(_trainable(model)) <= in_head - looked_up
