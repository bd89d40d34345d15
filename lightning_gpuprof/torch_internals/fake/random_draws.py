"""The random draws by which a step may decide what to run, as LayerDrop and stochastic depth do.

Each line of code that draws a few uniform numbers, or one whole number, gets only the highest that it could draw, or
only the lowest, so that either side of its branch can be tried. All other randomness starts from a fixed seed.
"""

import contextlib
import numbers
import os
import random
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from lightning_gpuprof.torch_internals import patches

Line = tuple[str, int]  # a file, and a line's number in it

_MARGIN = 2**-24  # the nearest that float32 comes to 1
_MAX_NUMBERS = 256  # a draw may have a number for each layer. A larger one is data, such as a mask
_MAX_DRAWS = 1000  # a line's later draws are left alone, or a loop that draws until it is content would never end
_NOT_THE_USERS = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}")
_UNIFORM = ("aten::rand", "aten::rand_like", "aten::uniform_")
OPERATORS = frozenset({*_UNIFORM, "aten::randint", "aten::bernoulli", "aten::bernoulli_"})
# The functions of Python's and numpy's ``random`` modules.
_UNIFORM_FUNCTIONS = ("random", "rand", "random_sample", "uniform")
_DISCRETE_FUNCTIONS = ("randint", "randrange", "choice", "binomial")
_SAMPLES = 500  # the ends of a discrete draw are the lowest and the highest of so many


class RandomDraws:
    """Controls the draws of one fake run. The source lines in `low` get their lowest numbers, the others their highest.

    Attributes:
        lines: How often each line has drawn.
    """

    def __init__(self, low: frozenset[Line] = frozenset()) -> None:
        self.lines: Counter[Line] = Counter()
        self._low = low
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def installed(self, model: torch.nn.Module) -> Iterator[None]:
        """Take over Python's and numpy's draws. Afterwards all generators are where they were."""
        libraries = [library for library in (random, sys.modules.get("numpy.random")) if library is not None]
        by_name = dict.fromkeys(_UNIFORM_FUNCTIONS, self._uniform) | dict.fromkeys(_DISCRETE_FUNCTIONS, self._discrete)
        wrappers = {
            id(getattr(library, name)): wrapper
            for library in libraries
            for name, wrapper in by_name.items()
            if hasattr(library, name)
        }
        # The model's files may have imported these functions by name.
        files = {sys.modules.get(type(module).__module__) for module in model.modules()} - {None}
        with _seeded(), contextlib.ExitStack() as stack:
            for namespace in (*libraries, *files):
                for name, value in list(vars(namespace).items()):
                    if wrapper := wrappers.get(id(value)):
                        stack.enter_context(patches.replaced(namespace, name, wrapper(value)))
            yield

    def overwrite(self, name: str, arguments: dict[str, Any], result: torch.Tensor) -> None:
        """Change what one of the `OPERATORS` has drawn."""
        is_data = name == "aten::randint" and result.numel() != 1  # labels or tokens
        if is_data or (share := self._share(result.shape)) is None:
            return
        if name in _UNIFORM:
            result.fill_(_between(arguments.get("from", 0), arguments.get("to", 1), share))
        elif name == "aten::randint":
            result.fill_(arguments.get("low", 0) if share == _MARGIN else arguments["high"] - 1)
        else:
            result.copy_(share < torch.as_tensor(arguments.get("p", arguments["self"])))

    def _uniform(self, draw: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            drawn = draw(*args, **kwargs)
            if (share := self._share(getattr(drawn, "shape", ()))) is None:
                return drawn
            low, high = _bounds(*args, **kwargs) if draw.__name__ == "uniform" else (0, 1)
            return 0 * drawn + _between(low, high, share)  # of the same type and shape

        return call

    def _discrete(self, draw: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            drawn = draw(*args, **kwargs)
            if not _is_number(drawn) or (share := self._share(())) is None:
                return drawn
            samples = [drawn, *filter(_is_number, (draw(*args, **kwargs) for _ in range(_SAMPLES)))]
            return min(samples) if share == _MARGIN else max(samples)

        return call

    def _share(self, shape: tuple[int, ...]) -> float | None:
        """How far up its range a draw of this shape is; None to leave it as it fell."""
        if len(shape) > 1 or sum(shape) > _MAX_NUMBERS or threading.get_ident() != self._thread:
            return None
        line = _calling_line()
        self.lines[line] += 1
        if self.lines[line] > _MAX_DRAWS:
            return None
        return _MARGIN if line in self._low else 1 - _MARGIN


def _is_number(value: Any) -> bool:
    return isinstance(value, (numbers.Real, getattr(sys.modules.get("numpy"), "bool_", bool)))


def _bounds(low: Any = 0, high: Any = 1, size: Any = None, *, a: Any = None, b: Any = None) -> tuple[Any, Any]:
    """Read the bounds from the arguments of numpy's ``uniform(low, high, size)`` or Python's ``uniform(a, b)``."""
    return low if a is None else a, high if b is None else b


def _between(low: Any, high: Any, share: float) -> Any:
    return low + share * (high - low)


def _calling_line() -> Line:
    """The innermost line on the stack that is neither torch's nor ours."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(0)
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(0)
        if (numpy_random := sys.modules.get("numpy.random")) is not None:
            stack.callback(numpy_random.set_state, numpy_random.get_state())
            numpy_random.seed(0)
        yield
