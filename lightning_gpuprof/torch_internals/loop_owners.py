"""Finding the Fabric or the Accelerator behind a model, which holds no reference to either."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from lightning_gpuprof.garbage_collector import instances_of
from lightning_gpuprof.torch_internals import patches

_FABRIC_PACKAGES = ("lightning.fabric", "lightning_fabric")


def owners_of(model: nn.Module) -> tuple[list[Any], list[Any]]:
    """Its Fabrics that have loggers, and its Accelerators. A search takes long, so there is at most one for both."""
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
    watched = weakref.ref(accelerator)

    def wrap(end_training: Any) -> Callable[[Any], None]:
        def call(self: Any) -> None:
            if self is watched():
                action()
            end_training(self)

        return call

    return patches.method_wrapped(type(accelerator), "end_training", wrap)
