"""`estimate`: one training step on fake tensors, recorded and analysed like a live one."""

import contextlib
import inspect
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch

from lightning_gpuprof.analysis.totals.build_summary import summarize
from lightning_gpuprof.analysis.totals.rank_run import Run
from lightning_gpuprof.capture.device import device_for
from lightning_gpuprof.capture.run_info import new_run_name, versions
from lightning_gpuprof.capture.step import autograd_graph, hooks
from lightning_gpuprof.capture.step.model_map import ModelMap, class_name
from lightning_gpuprof.capture.step.recorder import Recorder, StepFacts
from lightning_gpuprof.capture.timers.kernels import KinetoTimer
from lightning_gpuprof.config import Options
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.estimation.fake_run import NeedsValues, Simulation
from lightning_gpuprof.formats.saved_profile import Writer
from lightning_gpuprof.result import Profile
from lightning_gpuprof.schema.records import FORMAT_VERSION, Header, Note, Record, Step
from lightning_gpuprof.torch_internals import autograd, other_profilers

# Lightning's names: (the dtype of weights and inputs, autocast's dtype)
_PRECISIONS: dict[str, tuple[torch.dtype | None, torch.dtype | None]] = {
    "32-true": (None, None),
    "bf16-mixed": (None, torch.bfloat16),
    "16-mixed": (None, torch.float16),
    "bf16-true": (torch.bfloat16, None),
    "16-true": (torch.float16, None),
    "64-true": (torch.float64, None),
}
_SHORT_PRECISIONS = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed", "64": "64-true"}


def estimate(
    model: torch.nn.Module,
    step: Callable[[], torch.Tensor],
    optimizer: Callable[..., torch.optim.Optimizer] | None = None,
    precision: str | int | None = None,
    *,
    name: str | None = None,
    dirpath: str | os.PathLike[str] | None = None,
) -> Profile:
    """FLOPs and memory of one training step for each layer and pass, without a GPU and without allocating the model.

    Example::

        with torch.device("meta"):
            model = LlamaForCausalLM(config)
        tokens = torch.zeros(1, 2048, dtype=torch.long)
        print(estimate(model, lambda: model(tokens, labels=tokens).loss, torch.optim.AdamW, "bf16-mixed"))

    Args:
        model: On any device, the meta device too. It is left as it was.
        step: Takes no argument, runs forward and returns the loss.
        optimizer: A class such as ``torch.optim.AdamW``, or a function from the trainable parameters to an optimizer.
        precision: As in Lightning, such as ``"bf16-mixed"`` or ``"bf16-true"``. By default, the model's own dtypes.
        name: The label in reports and comparisons. By default, the model's class.
        dirpath: Also save the estimate, in a folder of its own inside this one, for ``report`` and ``compare``.

    Raises:
        ValueError: If an argument is wrong, or the step's shapes depend on the values of weights.
    """
    _check_arguments(model, step, optimizer)
    options = Options().updated({"name": name, "dirpath": dirpath})
    precision = _precision_name(precision)
    if hooks.is_installed() or other_profilers.any_is_active():
        raise InputError("estimate uses torch's profiler, and another one is active. Call it outside profiled steps.")
    records = _simulate(model, step, optimizer, *_PRECISIONS[precision or "32-true"])
    header = Header(
        FORMAT_VERSION,
        name=options.name or class_name(model),
        timer="none",
        run=new_run_name("estimate"),
        created_ns=time.time_ns(),
        precision=precision,
        versions=versions(),
    )
    folder = options.dirpath and options.dirpath / header.run
    if folder is not None:
        try:
            Writer(folder, header).write(*records)
        except OSError as error:
            raise InputError(f"cannot write to {folder} ({error.strerror or error}). Set another dirpath.") from None
    run = Run.from_records([header, *records])
    return Profile(summarize(run, [run.total()]), folder)


def _check_arguments(model: object, step: object, optimizer: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"estimate takes the model first, a torch.nn.Module, not {type(model).__name__}.")
    if not _takes(step, 0) or step is model:
        raise InputError("estimate: step must take no argument and return the loss, as in lambda: model(x).sum().")
    if optimizer is not None and not _takes(optimizer, 1):
        raise InputError(
            "estimate: optimizer must be a class such as torch.optim.AdamW, or a function of the parameters such as "
            f"lambda parameters: torch.optim.SGD(parameters, momentum=0.9), not this {type(optimizer).__name__}."
        )


def _takes(function: Any, arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except TypeError:
        return False
    except ValueError:  # it has no signature to go by
        pass
    return True


def _precision_name(given: str | int | None) -> str | None:
    name = None if given is None else _SHORT_PRECISIONS.get(str(given), str(given))
    if name is not None and name not in _PRECISIONS:
        raise InputError(f"precision={given!r} is not valid. Choose from {', '.join(_PRECISIONS)}.")
    return name


def _simulate(
    model: torch.nn.Module,
    step: Callable[[], torch.Tensor],
    make_optimizer: Callable[..., torch.optim.Optimizer] | None,
    dtype: torch.dtype | None,
    autocast: torch.dtype | None,
) -> list[Record]:
    simulation = Simulation(dtype)
    with _settings(dtype), simulation.running(model), _explained(simulation):
        layers = ModelMap(model)
        trainable = [parameter for parameter in layers.parameters if parameter.requires_grad]
        optimizers = [make_optimizer(trainable)] if make_optimizer is not None and trainable else []
        if not all(isinstance(optimizer, torch.optim.Optimizer) for optimizer in optimizers):
            raise InputError(f"estimate: optimizer gave a {type(optimizers[0]).__name__}, not one torch optimizer.")
        recorder = Recorder(0, layers, KinetoTimer(device_for(torch.device("cpu")), kernels=False), infer_forward=True)
        with hooks.installed(recorder), contextlib.ExitStack() as closing:
            closing.callback(recorder.stop)
            recorder.start_timer()
            recorder.begin()
            with torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext():
                loss = step()
            _backward(loss, layers.parameters)
            for optimizer in optimizers:
                optimizer.step()
        if recorder.error is not None:
            raise recorder.error
        described = layers.describe(optimizers, recorder.backward.grad_bytes)
    counted = _without_times(recorder.reduce(StepFacts()))
    if not recorder.backward.ran and autograd.can_read_saved():
        counted.saved_bytes = {}
    notes = _assumptions(model, optimizers, simulation, recorder)
    return [described, counted, *(Note(key, message) for key, message in notes)]


@contextlib.contextmanager
def _settings(dtype: torch.dtype | None) -> Iterator[None]:
    """Train eagerly whatever the caller has set, and leave the random generators where they were."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy")) is not None:
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype or torch.get_default_dtype())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        yield


@contextlib.contextmanager
def _explained(simulation: Simulation) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except NeedsValues as error:
        raise InputError(
            f"estimate: the step needs the values of a tensor in {error}, and they are unknown: they depend on "
            "weights, or on a meta or very large input. Give masks and lengths as real tensors, or use profile()."
        ) from error
    except Exception as error:
        guessed = ", after unknown values were read as 0 or False" if simulation.operators.guesses else ""
        raise InputError(
            f"estimate: the step failed on fake tensors{guessed}: {type(error).__name__}: {error}\n"
            "If it works on real tensors, measure it with profile() instead."
        ) from error


def _backward(loss: Any, parameters: list[Any]) -> None:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise InputError(f"estimate: step must return the loss, a tensor of one element, but it gave {found}.")
    if not loss.requires_grad:
        return
    ours = set(map(id, parameters))
    leaves = (getattr(node, "variable", None) for node in autograd_graph.nodes_behind([loss]))
    with contextlib.ExitStack() as stack:
        for leaf in leaves:
            if leaf is not None and id(leaf) not in ours:  # an input, or another model's weight
                stack.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None
        torch.autograd.backward(loss)  # `loss.backward()` would switch off the swapping of arguments


def _without_times(step: Step) -> Step:
    step.timed = False
    step.wall_ns = step.exposed_communication_ns = None
    step.phase_wall_ns = {}
    step.uncounted_ns = dict.fromkeys(step.uncounted_ns, 0)
    for rows in chain(step.layers.values(), step.ranges.values(), step.operators.values()):
        for work in rows.values():
            work.time_ns = work.counted_ns = 0
    return step


def _assumptions(
    model: torch.nn.Module, optimizers: list[Any], simulation: Simulation, recorder: Recorder
) -> Iterator[tuple[str, str]]:
    state = f"the state of {type(optimizers[0]).__name__}" if optimizers else "no optimizer (optimizer= adds its state)"
    yield (
        "estimate",
        f"Assumed: one eager step on one device, the operators that torch picks on a CPU, and {state}. Nothing was "
        "computed, so times and peak memory are unknown. Temporary tensors come on top of the bytes shown.",
    )
    if "aten::_safe_softmax" in simulation.operators.names:
        yield (
            "unfused-attention",
            "Attention ran unfused, as it does on a CPU with attention dropout. A GPU fuses it and saves less: set "
            "that dropout to 0 to come closer.",
        )
    if guesses := simulation.operators.guesses:
        yield (
            "guessed-values",
            f"The step read {guesses} unknown value{'s' * (guesses > 1)} and got 0 or False. If it branches on one, "
            "the figures are those of that branch.",
        )
    if any(name.startswith("aten::_sparse_coo") for name in simulation.operators.names):
        yield "sparse", "The size of a sparse tensor depends on its values, so sparse gradients count as empty."
    if not model.training:
        yield "eval-mode", "The model is in eval mode, as from_pretrained leaves it. Call model.train() for training."
    if not recorder.backward.ran:
        yield "no-backward", "The loss depends on no trainable parameter, so there is no backward."
    if not autograd.can_read_saved():
        yield (
            "no-saved-bytes",
            f"Saved bytes are unknown: torch {torch.__version__} does not show what the graph holds.",
        )
