"""Finding the Fabric or the Accelerator behind a model, which holds no reference to either."""

import contextlib
import gc
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from lightning_gpuprof.torch_internals import patches


def fabrics_of(model: nn.Module) -> list[Any]:
    found = []
    for package in ("lightning.fabric", "lightning_fabric"):
        if fabrics := [fabric for fabric in _instances(f"{package}.fabric", "Fabric") if fabric.loggers]:
            wrappers = _sharing_parameters(_instances(f"{package}.wrappers", "_FabricModule"), model)
            strategies = [getattr(wrapper, "_strategy", None) for wrapper in wrappers]
            found += [fabric for fabric in fabrics if fabric.strategy in strategies]
    return found


def accelerators_of(model: nn.Module) -> list[Any]:
    accelerators = _instances("accelerate.accelerator", "Accelerator")
    return [owner for owner in accelerators if _sharing_parameters(getattr(owner, "_models", ()), model)]


def _instances(module: str, name: str) -> list[Any]:
    """None if nobody has imported the class."""
    kind = getattr(sys.modules.get(module), name, None)
    return [] if kind is None else instances_of(kind)


def instances_of(kind: type) -> list[Any]:
    """The live objects of a class and its subclasses. Each refers to its class.

    ``gc.get_objects`` would also give us the tuples that other threads are building, and Python fails to resize those.
    """
    kinds = [kind]
    for known in kinds:
        kinds += known.__subclasses__()
    return [referrer for referrer in gc.get_referrers(*kinds) if type(referrer) in kinds]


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
