"""What the builders of all libraries share."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lightning_gpuprof.errors import InputError

PLAN_A_SCRIPT = "plan a script that trains it: lightning-gpuprof plan --device GPU -- python train.py"


@dataclass(frozen=True)
class ModelRequest:
    """The model and the size of its samples, as the user gave them."""

    name: str
    tokens: int | None
    shape: tuple[int, ...] | None
    trust_remote_code: bool

    def shape_like(self, own: Sequence[int], fixed_axes: Sequence[int] = (0,)) -> tuple[int, ...]:
        """The shape of one sample. It may differ from the model's `own`, except along the axes that the weights fix."""
        if self.shape is None:
            return tuple(own)
        if len(self.shape) != len(own) or any(self.shape[axis] != own[axis] for axis in fixed_axes):
            raise InputError(
                f"{self.name} cannot take an input of {shape_text(self.shape)}. "
                f"Give one like --input {shape_text(own)}, without the batch."
            )
        return self.shape

    def refuse_tokens(self, own: Sequence[int]) -> None:
        """Raise InputError if ``--tokens`` was given. It is for models that take no text."""
        if self.tokens is not None:
            raise InputError(f"{self.name} takes no text. In place of --tokens, give --input {shape_text(own)}.")


def shape_text(shape: Sequence[int]) -> str:
    """Write a shape as ``--input`` takes it, such as ``3x224x224``."""
    return "x".join(map(str, shape))


def first_line(error: BaseException) -> str:
    """The first line of an error's root cause, since libraries explain at length."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"[:300].rstrip(".: ")


def without_weights(name: str, build: Callable[[], Any]) -> Any:
    """Build a model whose parameters are on the meta device. A library's error becomes a message."""
    try:
        with torch.random.fork_rng(devices=[]):
            return _on_meta(build)
    except ImportError as error:
        raise InputError(f"{name} needs a package that is missing. {' '.join(str(error).split())}") from error
    except Exception as error:
        raise InputError(
            f"{name} cannot be built from its config ({first_line(error)}). Correct the config, or {PLAN_A_SCRIPT}"
        ) from error


def _on_meta(build: Callable[[], Any]) -> Any:
    try:
        with torch.device("meta"):
            return build()
    except RuntimeError as error:
        if "meta" not in str(error).lower():
            raise
    # The model works out its sizes with tensors, as RegNet does. Those must be real, so only parameters go to meta.
    with register_module_parameter_registration_hook(_moved_to_meta):  # type: ignore[arg-type]
        return build()


def _moved_to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence the libraries' warnings about downloads, padding and kernels, none of which apply to a plan."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)
