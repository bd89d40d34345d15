"""Seeing what follows forward and backward: loss scaling, clipping, optimizer steps, ``zero_grad`` and checkpoints."""

import contextlib
import functools
import sys
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_gpuprof.garbage_collector import instances_of
from lightning_gpuprof.torch_internals import compiled_code, patches
from lightning_gpuprof.torch_internals.features import Feature, find

_Place = tuple[int, int]  # of a weight: the index of its group in an optimizer, and its own in that group

_OPTIMIZER = sys.modules[torch.optim.Optimizer.__module__]
_LOSS_SCALERS = (
    "torch.amp.grad_scaler:GradScaler.scale",
    "torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler.scale",
    "deepspeed.runtime.engine:DeepSpeedEngine.backward",
)
# Beside ``torch.save``. Each gathers and copies the weights first, which may take longer than writing them.
_SAVERS = (
    "torch.distributed.checkpoint:save",
    "torch.distributed.checkpoint:async_save",
    "transformers.modeling_utils:PreTrainedModel.save_pretrained",
    "peft.peft_model:PeftModel.save_pretrained",
    "diffusers.models.modeling_utils:ModelMixin.save_pretrained",
    "diffusers.pipelines.pipeline_utils:DiffusionPipeline.save_pretrained",
    "accelerate.accelerator:Accelerator.save_state",
    "accelerate.accelerator:Accelerator.save_model",
    "safetensors.torch:save_model",
    "safetensors.torch:save_file",
    # A script may have imported `save_file` by name already, so we also wrap what it calls in one release or another.
    "safetensors.torch:_flatten",
    "safetensors.torch:_flatten_as_ptr",
    "safetensors.torch:serialize_file",
)


@functools.cache
def _table_names() -> tuple[str, str]:
    """The names of torch's tables of global hooks before an optimizer's step and after it, found by their handles."""
    with (
        register_optimizer_step_pre_hook(lambda *_: None) as before,
        register_optimizer_step_post_hook(lambda *_: None) as after,
    ):
        names = {id(value): name for name, value in vars(_OPTIMIZER).items()}
        return names[id(before.hooks_dict_ref())], names[id(after.hooks_dict_ref())]


STEP_HOOKS = Feature(
    reads=["_version"], works=lambda: all(_table_names()), without="The optimizer's steps cannot be seen"
)
# Scripts import these by name, so we reach into the ``no_grad`` wrapper that each one is, and leave the name alone.
CLIPPING = Feature(
    *(
        f"torch.nn.utils:{name}.__closure__"
        for name in ("clip_grad_norm_", "clip_grad_value_", "get_total_norm", "clip_grads_with_norm_")
    ),
    without="Gradient clipping in a plain loop counts as between phases",
)


class _Hooks(ChainMap[Any, Any]):
    """Stands in for one of torch's tables: what the user registers goes into that, and our hooks follow.

    Ours could not come and go in the table itself, as a step that is going through it would raise.
    """

    def values(self) -> Any:
        theirs, ours = self.maps
        return [*theirs.values(), *ours.values()]


@functools.cache  # for good: the handle of a hook that the user registers meanwhile refers to it weakly
def _stand_in(table: str) -> _Hooks:
    return _Hooks(getattr(_OPTIMIZER, table), {})


@contextlib.contextmanager
def steps_hooked(hook: Callable[..., Any], *, after: bool) -> Iterator[None]:
    """While inside, call a global hook before or `after` each optimizer's step. Compiled code does not run it."""
    STEP_HOOKS.require()
    table = _table_names()[after]
    hooks = _stand_in(table)
    with patches.entry(hooks.maps[1], hook, hook), compiled_code.absent(patches.replaced(_OPTIMIZER, table, hooks)):
        yield


class CompiledUpdates:
    """Finds out whether a compiled function has stepped an optimizer, as no hook runs in there.

    It compares the version counters of a few weights before and after the call. It keeps only their places in the
    optimizer, as ``torch.utils.swap_tensors`` refuses a tensor that has a weak reference.
    """

    def __init__(self) -> None:
        self._watched: list[tuple[weakref.ref[Any], list[_Place]]] = []
        self._updates_by_function: dict[int, bool] = {}
        self._function = 0
        self._versions: list[list[int]] = []

    def before_call(self, function: Any) -> bool:
        """Read the counters, and return whether this function has stepped an optimizer before."""
        self._function = key = id(getattr(function, "__code__", type(function)))
        if key not in self._updates_by_function:
            self._updates_by_function[key] = False
            optimizers = instances_of(torch.optim.Optimizer)
            self._watched = [(weakref.ref(optimizer), _some_places(optimizer)) for optimizer in optimizers]
        self._versions = self._read_versions()
        return self._updates_by_function[key]

    def after_call(self) -> list[Any]:
        """Return the optimizers that have stepped since `before_call`."""
        if any(optimizer() is None for optimizer, _ in self._watched):  # look again: the next trial has its own
            self._updates_by_function.clear()
        readings = zip(self._watched, self._versions, self._read_versions(), strict=False)
        stepped = [optimizer() for (optimizer, _), before, after in readings if before != after]
        if stepped:
            self._updates_by_function[self._function] = True
        return [optimizer for optimizer in stepped if optimizer is not None]

    def _read_versions(self) -> list[list[int]]:
        return [_versions_at(optimizer(), places) for optimizer, places in self._watched]


def _some_places(optimizer: Any) -> list[_Place]:
    """The places of the first, a middle and the last trainable weight. Any one alone may get no gradient."""
    places = [
        (group_index, index)
        for group_index, group in enumerate(vars(optimizer).get("param_groups", ()))
        for index, weight in enumerate(group["params"])
        if weight.requires_grad
    ]
    return [places[0], places[len(places) // 2], places[-1]] if places else []


def _versions_at(optimizer: Any, places: list[_Place]) -> list[int]:
    """The version counters of the weights at these places, without those that are gone."""
    versions = []
    for group_index, index in places:
        try:
            versions.append(optimizer.param_groups[group_index]["params"][index]._version)
        except (AttributeError, LookupError, TypeError):
            continue
    return versions


@contextlib.contextmanager
def loss_scalers_wrapped(wrap: patches.Wrap) -> Iterator[None]:
    """While inside, wrap the methods that multiply a loss by a factor of their own before backward."""
    with contextlib.ExitStack() as stack:
        for name in _LOSS_SCALERS:
            stack.enter_context(_once_imported(name, functools.partial(_wrapped_for_eager_code, wrap)))
        yield


@contextlib.contextmanager
def saves_wrapped(wrap: patches.Wrap) -> Iterator[None]:
    """While inside, wrap the functions that write a checkpoint. One of them may call another.

    `_SAVERS` stay in while compiled code runs: to change a model's base class in each step would slow all its calls.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(compiled_code.absent(patches.function_wrapped(torch, "save", wrap)))
        for name in _SAVERS:
            stack.enter_context(_once_imported(name, functools.partial(_saver_wrapped, wrap)))
        yield


def _wrapped_for_eager_code(wrap: patches.Wrap, owner: Any, name: str) -> contextlib.AbstractContextManager[None]:
    return compiled_code.absent(patches.wrapped(owner, name, wrap))


def _saver_wrapped(wrap: patches.Wrap, owner: Any, name: str) -> contextlib.AbstractContextManager[Any]:
    if isinstance(owner, type):
        return patches.method_wrapped(owner, name, wrap)
    return patches.function_wrapped(owner, name, wrap)


def _once_imported(
    name: str, install: Callable[[Any, str], contextlib.AbstractContextManager[Any]]
) -> contextlib.AbstractContextManager[None]:
    """Enter ``install(owner, function's name)`` once its library is loaded, unless that has no such function."""
    module_name, _, path = name.partition(":")
    kind, _, function = path.rpartition(".")

    def patch(module: Any) -> contextlib.AbstractContextManager[None]:
        owner = getattr(module, kind, None) if kind else module
        if not hasattr(owner, function):
            return contextlib.nullcontext()
        return install(owner, function)

    return patches.once_imported(module_name, patch)


def zero_grad_wrapped(wrap: patches.Wrap) -> contextlib.AbstractContextManager[None]:
    return compiled_code.absent(patches.wrapped(torch.optim.Optimizer, "zero_grad", wrap))


@contextlib.contextmanager
def clipping_wrapped(wrap: patches.Wrap) -> Iterator[None]:
    """While inside, wrap torch's functions that clip gradients."""
    with contextlib.ExitStack() as stack:
        if CLIPPING.available():
            for closure in map(find, CLIPPING.needs):
                for cell in closure:
                    if callable(cell.cell_contents) and not isinstance(cell.cell_contents, type):
                        stack.enter_context(compiled_code.absent(patches.wrapped(cell, "cell_contents", wrap)))
        yield
