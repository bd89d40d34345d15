"""The profiler's options, and the environment variable ``LIGHTNING_GPUPROF`` that overrides them.

Each field of `Options` names the function that checks its value, which may come from Python or from the variable.
"""

import dataclasses
import difflib
import functools
import inspect
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import yaml

from lightning_gpuprof.errors import InputError, UnknownOptionError
from lightning_gpuprof.selection import Ranges, format_ranges, parse_ranges

VARIABLE = "LIGHTNING_GPUPROF"
TIMERS = ("auto", "kernels", "nsight", "events", "cpu")
STAGES = ("fit", "validate", "test", "predict")

_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_NULLS = ("", "~", "null", "none")
_MAX_CONFIG_BYTES = 2**20

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _nearest(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0.5)
    return f" Did you mean {close[0]!r}?" if close else ""


def _choice(key: str, value: Any, choices: tuple[str, ...]) -> str:
    word = value.strip().lower() if isinstance(value, str) else str(value)
    if word not in choices:
        raise InputError(f"{key}={value!r} is not valid.{_nearest(word, choices)} Choose from {', '.join(choices)}.")
    return word


def _stages(key: str, value: Any) -> tuple[str, ...]:
    items = []
    if isinstance(value, str):
        items = value.split(",")
    elif isinstance(value, Iterable):
        items = list(value)
    return tuple(_choice(key, item, STAGES) for item in items or [value])


def _boolean(key: str, value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in _BOOLEANS:
        raise InputError(f"{key}={value!r} is not valid. Give true or false.")
    return _BOOLEANS[word]


def _whole(key: str, value: Any, least: int) -> int:
    text = str(value).strip()
    if not re.fullmatch(r"[0-9][0-9_]{0,17}(?<!_)", text) or int(text.replace("_", "")) < least:
        raise InputError(f"{key}={value!r} is not valid. Give a whole number, {least} or more.")
    return int(text.replace("_", ""))


def _tflops(key: str, value: Any) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 < number < 1e6:
        raise InputError(f"{key}={value!r} is not valid. Give a positive number in TFLOP/s, such as 989.4.")
    return number


def _folder(key: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise InputError(f"{key}={value!r} is not valid. Give the path of a folder.")
    if re.match(r"\w{2,}://", str(value)):
        raise InputError(f"{key}={value!r} is a URL. Give a local folder, and copy the profile afterwards.")
    path = Path(os.path.expanduser(value)).absolute()
    existing = next(part for part in (path, *path.parents) if os.path.exists(part))
    if not existing.is_dir():
        raise InputError(f"{key}={str(value)!r} is not valid: {existing} is a file. Give the path of a folder.")
    return path


def _label(key: str, value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise InputError(f"{key}={value!r} is not valid. Give a short text.")
    return str(value).encode(errors="backslashreplace").decode()  # as from a file name that is not UTF-8


def _ranks(key: str, value: Any) -> Ranges | None:
    return None if isinstance(value, str) and value == "all" else parse_ranges(key, value)


def _option(default: Any, parse: Callable[[str, Any], Any]) -> Any:
    """A field of `Options`. `parse` gets its name and the user's value, as a Python object or as text."""
    return dataclasses.field(default=default, metadata={"parse": parse})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Checked options; `GPUProfiler` documents them."""

    steps: Ranges | None = _option(None, parse_ranges)
    every: int | None = _option(None, functools.partial(_whole, least=1))
    enabled: bool = _option(True, _boolean)
    dirpath: Path | None = _option(None, _folder)
    name: str | None = _option(None, _label)
    timer: str = _option("auto", functools.partial(_choice, choices=TIMERS))
    stages: tuple[str, ...] = _option(("fit",), _stages)
    ranks: Ranges | None = _option(None, _ranks)
    depth: int | None = _option(None, functools.partial(_whole, least=0))
    peak_tflops: float | None = _option(None, _tflops)
    keep_trace: bool = _option(False, _boolean)
    trace_workers: bool = _option(False, _boolean)

    def __post_init__(self) -> None:
        for first, last in self.steps or ():
            if self.every is not None and last - first >= self.every:
                raise InputError(
                    f"every={self.every} is shorter than the steps {format_ranges(((first, last),))} that it repeats. "
                    f"Give every={last - first + 1} or more."
                )

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "Options":
        """Take the options from a function's ``locals()``, passing over the names that are no options."""
        return cls().updated({key: value for key, value in arguments.items() if key in _OPTIONS})

    def updated(self, given: Mapping[str, Any]) -> "Options":
        """A copy with the user's values in place, checked.

        They may be Python objects or text, and None is the default.
        """
        _check_names(given)
        values: dict[str, Any] = {}
        for key, value in given.items():
            option = _OPTIONS[key]
            values[key] = option.default if value is None else option.metadata["parse"](key, value)
        return dataclasses.replace(self, **values)

    def with_environment(self) -> "Options":
        """A copy with what the environment variable sets."""
        overrides = read_environment()
        return self if overrides is None else self.updated(overrides)

    def records_rank(self, rank: int) -> bool:
        return self.ranks is None or any(first <= rank <= last for first, last in self.ranks)


_OPTIONS = {option.name: option for option in dataclasses.fields(Options)}


def suggests_options(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Answer a misspelt keyword with the nearest option, while LightningCLI still sees a plain signature."""

    accepted = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        _check_names({key: value for key, value in kwargs.items() if key not in accepted})
        return function(*args, **kwargs)

    return checked


def read_environment() -> dict[str, Any] | None:
    """The options that the variable sets, ``enabled`` included; None if it is unset."""
    text = os.environ.get(VARIABLE, "").strip()
    if not text:
        return None
    if text.lower() in _BOOLEANS:
        return {"enabled": _BOOLEANS[text.lower()]}
    try:
        given = {"enabled": True, **_read_mapping(text if text.startswith("{") else _read_file(text))}
        Options().updated(given)
    except InputError as error:
        raise type(error)(f"{VARIABLE}={text}: {error}") from None
    return given


def _read_file(name: str) -> bytes:
    try:
        with open(os.path.expanduser(name), "rb") as file:
            content = file.read(_MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"cannot read it as a file ({error.strerror}). Set it to 1, 0, the path of a YAML file, "
            "or a mapping in braces such as '{steps: 10-12, dirpath: out}'."
        ) from None
    if len(content) > _MAX_CONFIG_BYTES:
        raise InputError("the file is over 1 MiB, so it is no list of options.")
    return content


def _read_mapping(source: str | bytes) -> dict[str, Any]:
    # Nodes keep scalars as text, where YAML's own types make 8 of 010 and 612 of 10:12.
    try:
        root = yaml.compose(source, Loader=yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"it is not valid YAML: {' '.join(str(error).split())}") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise InputError("expected options such as 'steps: 10-12', with a space after each colon.")
    given: dict[str, Any] = {}
    for key_node, node in root.value:
        key = key_node.value if isinstance(key_node, yaml.ScalarNode) else "?"
        if given and node.value == "" and root.flow_style and (key in STAGES or re.fullmatch(r"[\d\s-]+", key)):
            last = next(reversed(given))
            raise InputError(f'a comma starts a new option, so a list needs quotes: {{{last}: "{given[last]},{key}"}}')
        if ":" in key:
            raise InputError(f"{key!r} needs a space after the colon: {key.replace(':', ': ', 1)}")
        if key in given:
            raise InputError(f"{key!r} is given twice (line {key_node.start_mark.line + 1}). Keep one.")
        given[key] = _plain_value(key, node)
    return given


def _plain_value(key: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.style is None and node.value.lower() in _NULLS else node.value
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    raise InputError(f"{key!r} holds nested settings. Put the options themselves at the top level: 'steps: 10-12'.")


def _check_names(given: Mapping[str, Any]) -> None:
    for key, value in given.items():
        if key not in _OPTIONS:
            raise UnknownOptionError(
                f"{key}={value!r} is not an option.{_nearest(key, _OPTIONS)} The options are {', '.join(_OPTIONS)}."
            )
