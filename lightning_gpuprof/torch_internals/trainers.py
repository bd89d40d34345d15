"""What Lightning, Fabric, Accelerate and Hugging Face do not tell their callbacks, or keep under private names."""

import contextlib
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from lightning_gpuprof.garbage_collector import instances_of
from lightning_gpuprof.torch_internals import compiled_code, patches

_FABRIC_PACKAGES = ("lightning.fabric", "lightning_fabric")

OnAction = Callable[[str], None]
_for_good = contextlib.ExitStack()


@contextlib.contextmanager
def lightning_actions_seen(profiler: Any, started: OnAction, stopping: OnAction) -> Iterator[None]:
    """Show each action that Lightning reports to ``trainer.profiler``, which stays the object that it is."""

    def wrap_start(start: Any) -> Callable[..., None]:
        def call(self: Any, action_name: str) -> None:
            start(self, action_name)
            if self is profiler:
                started(action_name)

        return call

    def wrap_stop(stop: Any) -> Callable[..., None]:
        def call(self: Any, action_name: str) -> None:
            if self is profiler:
                stopping(action_name)
            stop(self, action_name)

        return call

    def wrap_profile(profile: Any) -> Callable[..., Any]:
        @contextlib.contextmanager
        def call(self: Any, action_name: str) -> Iterator[Any]:
            with profile(self, action_name) as value, contextlib.ExitStack() as stack:
                if self is profiler:
                    started(action_name)
                    stack.callback(stopping, action_name)
                yield value

        return call

    kind = type(profiler)
    with contextlib.ExitStack() as stack:
        stack.enter_context(compiled_code.absent(patches.method_wrapped(kind, "start", wrap_start)))
        stack.enter_context(compiled_code.absent(patches.method_wrapped(kind, "stop", wrap_stop)))
        if kind.profile.__qualname__ != "Profiler.profile":  # the user's own need not call those two
            stack.enter_context(compiled_code.absent(patches.method_wrapped(kind, "profile", wrap_profile)))
        yield


def combined_loader(trainer: Any, stage: str) -> Any:
    """The ``CombinedLoader`` that a stage of a Lightning Trainer fetches from; None if it does not show."""
    return getattr(getattr(trainer, f"{stage}_loop", None), "_combined_loader", None)


def route_lightning_set_up(package: Any, around: Callable[..., None]) -> None:
    """For good: have ``around(choose, connector, **arguments)`` choose each Trainer's devices and precision."""
    patches.route(package, "trainer.connectors.accelerator_connector._AcceleratorConnector.__init__", around)


def route_lightning_runs(package: Any, around: Callable[..., Any]) -> None:
    """For good: have ``around(run, trainer, module, ...)`` run each stage. No ``on_exception`` hook is inside it."""
    patches.route(package, "Trainer._run", around)


def own_precision_plugin(strategy: Any) -> Any:
    """The precision plugin that a Lightning strategy was made with, if any. Its property would make one up."""
    return getattr(strategy, "_precision_plugin", None)


def further_batches(trainer: Any, count: int) -> list[Any]:
    """The next training batches of a Lightning Trainer, as they would go to the device. This ends its workers."""
    fetcher, module = trainer.fit_loop._data_fetcher, trainer.lightning_module
    fetched = itertools.islice(iter(fetcher.__next__, None), count)  # `iter(fetcher)` would begin a new epoch
    batches = [module._on_before_batch_transfer(batch) for batch, *_ in fetched]
    fetcher.teardown()
    return batches


def calling_object(kind: type) -> Any:
    """The nearest object of this class whose method has led to the current call; None if there is none."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def add_to_transformers_runs(callback_for: Callable[[Any], Any]) -> None:
    """For good: give each ``Trainer.train`` the callback that `callback_for` makes for its Trainer, if any."""

    def wrap(train: Any) -> Callable[..., Any]:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            callback = callback_for(self)
            if callback is None:
                return train(self, *args, **kwargs)
            self.add_callback(callback)
            try:
                return train(self, *args, **kwargs)
            finally:
                self.remove_callback(callback)

        return call

    _for_good.enter_context(patches.wrapped(sys.modules["transformers.trainer"].Trainer, "train", wrap))


def method_wrapped(trainer: Any, name: str, around: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Have ``around(method, trainer, *args, **kwargs)`` make one Trainer's calls of a method, if it has that."""
    watched = id(trainer)

    def wrap(method: Any) -> Callable[..., Any]:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if id(self) != watched:
                return method(self, *args, **kwargs)
            return around(method, self, *args, **kwargs)

        return call

    kind = type(trainer)
    return patches.method_wrapped(kind, name, wrap) if hasattr(kind, name) else contextlib.nullcontext()


def epoch_method(trainer: Any) -> str:
    """The widest method of a Hugging Face Trainer that is called after ``on_train_begin``."""
    return "_run_epoch" if hasattr(trainer, "_run_epoch") else "training_step"


def checkpointing_arguments(arguments: Any) -> list[str]:
    """The fields of a TrainingArguments that turn checkpointing on. Once it is made, it has both names."""
    return [name for name in ("activation_checkpointing", "gradient_checkpointing") if vars(arguments).get(name)]


def supports_sdpa(module: nn.Module) -> bool | None:
    """Whether a Hugging Face model takes ``attn_implementation="sdpa"``; None for any other module."""
    flag = getattr(type(module), "_supports_sdpa", None)
    return flag if isinstance(flag, bool) else None


def replace_flash_attention(config: Any) -> bool:
    """Have a config that names FlashAttention name torch's fused attention. Returns whether it did."""
    names_it = "flash" in str(getattr(config, "_attn_implementation", ""))
    if names_it:
        config._attn_implementation = "sdpa"
    return names_it


def owners_of(model: nn.Module) -> tuple[list[Any], list[Any]]:
    """The Fabrics with loggers, and the Accelerators, that have set a model up.

    A model refers to neither, so all live objects are searched. That takes long, and is done once for both.
    """
    fabric_types = _loaded("Fabric", *(f"{package}.fabric" for package in _FABRIC_PACKAGES))
    wrapper_types = _loaded("_FabricModule", *(f"{package}.wrappers" for package in _FABRIC_PACKAGES))
    has_accelerator = "accelerate.state" in sys.modules and sys.modules["accelerate.state"].is_initialized()
    accelerator_types = _loaded("Accelerator", "accelerate.accelerator") if has_accelerator else ()
    found = instances_of(*fabric_types, *wrapper_types, *accelerator_types)
    fabrics = [owner for owner in found if isinstance(owner, fabric_types) and owner.loggers]
    wrappers = [owner for owner in found if isinstance(owner, wrapper_types)] if fabrics else []
    strategies = [getattr(wrapper, "_strategy", None) for wrapper in _sharing_parameters(wrappers, model)]
    accelerators = [owner for owner in found if isinstance(owner, accelerator_types)]
    return (
        [fabric for fabric in fabrics if fabric.strategy in strategies],
        [owner for owner in accelerators if _sharing_parameters(getattr(owner, "_models", ()), model)],
    )


def _loaded(name: str, *modules: str) -> tuple[type[Any], ...]:
    """The class of this name in each module that somebody has imported."""
    return tuple(kind for module in modules if (kind := getattr(sys.modules.get(module), name, None)))


def _sharing_parameters(modules: Iterable[nn.Module], model: nn.Module) -> list[nn.Module]:
    own = set(map(id, model.parameters()))
    return [module for module in modules if not own.isdisjoint(map(id, module.parameters()))]


def before_end_of_training(accelerator: Any, action: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """While inside, call `action` before this Accelerator's ``end_training``, which closes its trackers."""
    watched = weakref.ref(accelerator)

    def wrap(end_training: Any) -> Callable[[Any], None]:
        def call(self: Any) -> None:
            if self is watched():
                action()
            end_training(self)

        return call

    return patches.method_wrapped(type(accelerator), "end_training", wrap)
