"""What the builders of all libraries share."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from lightning_gpuprof.errors import InputError

DEFAULT_TOKENS = 2048


@dataclass(frozen=True)
class Wanted:
    """What the user asked for."""

    name: str
    tokens: int | None
    shape: tuple[int, ...] | None
    trust_remote_code: bool

    def shape_like(self, own: Sequence[int], channels_at: int | None = 0) -> tuple[int, ...]:
        """The shape of one sample. It may differ from the model's `own` in its sizes, but not in its channels."""
        if self.shape is None:
            return tuple(own)
        if len(self.shape) != len(own) or (channels_at is not None and self.shape[channels_at] != own[channels_at]):
            raise InputError(
                f"{self.name} cannot take an input of {shape_text(self.shape)}. "
                f"Give one like --input {shape_text(own)}, without the batch."
            )
        return self.shape

    def refuse_tokens(self, own: Sequence[int]) -> None:
        if self.tokens is not None:
            raise InputError(f"{self.name} takes no text. In place of --tokens, give --input {shape_text(own)}.")


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def first_line(error: BaseException) -> str:
    """Libraries explain at length, and the cause is in the last error of a chain."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"[:300].rstrip(".: ")


@contextlib.contextmanager
def building(name: str) -> Iterator[None]:
    """Inside, tensors are made on the meta device, and a library's error becomes a message."""
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            yield
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"{name} needs a package that is missing. {' '.join(str(error).split())}") from error
    except Exception as error:
        raise InputError(
            f"{name} cannot be built from its config ({first_line(error)}). Correct the config, or plan a script that "
            "builds the model: lightning-gpuprof plan --device GPU -- python train.py"
        ) from error


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Libraries warn about downloads, padding and kernels, none of which a plan has."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)
