"""Decoding Chrome-format JSON a block at a time, so that a trace never sits in memory whole.

A byte order mark, a bare list of events, NaN, and invalid UTF-8 in a name are all accepted.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct, field

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats.files import read_blocks

MAX_EVENT_BYTES = 32 * 2**20

_T = TypeVar("_T")
_ARRAY = re.compile(rb'"traceEvents"\s*:\s*\[')
_GAP = re.compile(rb"\s*,\s*(?=\{)")
_NOT_FINITE = re.compile(rb'(?<=": )-?(?:nan|inf)\b')  # as C++ prints them
_CUTS_TRIED = 4
_NOTHING = Raw(b"null")


class EventArguments(Struct, gc=False):
    """The ``args`` of an event that we read. Shapes stay undecoded until an operator with a formula needs them."""

    correlation: int = -1
    external_id: int | str | None = field(default=None, name="External id")
    sequence: int = field(default=-1, name="Sequence number")
    forward_thread: int = field(default=0, name="Fwd thread id")
    shapes: Raw = field(default=_NOTHING, name="Input Dims")
    dtypes: Raw = field(default=_NOTHING, name="Input type")
    scalars: Raw = field(default=_NOTHING, name="Concrete Inputs")
    stack: Any = field(default=None, name="Call stack")
    copied: int | None = field(default=0, name="bytes")
    size: Any = None  # of a copy on MTIA
    direction: Any = None
    allocated: int = field(default=0, name="Bytes")
    total_allocated: int | None = field(default=None, name="Total Allocated")
    total_reserved: int | None = field(default=None, name="Total Reserved")
    address: int | None = field(default=None, name="Addr")
    device_id: int | None = field(default=None, name="Device Id")
    device_type: int = field(default=0, name="Device Type")
    device: int | str | None = None
    collective: Any = field(default=None, name="Collective name")
    sent: Any = field(default=None, name="In msg nelems")
    received: Any = field(default=None, name="Out msg nelems")
    dtype: Any = None
    group_size: Any = field(default=None, name="Group size")


class ChromeEvent(Struct, gc=False):
    """One event, with the format's own keys: ``ph`` is its type, and ``ts`` and ``dur`` are in microseconds."""

    ph: str = ""
    cat: str | None = ""
    name: str | None = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: int | float | None = None
    dur: int | float | None = None
    args: EventArguments | None = None


class _Tail(Struct):
    """The end of a file: its last events, and the keys that may follow them."""

    events: list[ChromeEvent]
    deviceProperties: Any = None
    distributedInfo: Any = None


def read_events(path: Path, header: dict[str, Any]) -> Iterator[list[ChromeEvent]]:
    """Yield the events in batches, and fill `header` with the keys around them."""
    blocks = read_blocks(path)
    buffer, bare = _skip_to_events(path, blocks, header)
    try_from = 0
    for block in chain([b""], blocks):
        buffer += block
        if len(buffer) < try_from:
            continue
        # A cut inside a string or a nested object leaves invalid JSON, so a cut that decodes lies between events.
        for end, resume in islice(_cuts(buffer), _CUTS_TRIED):
            if (events := _decode(path, b"[" + buffer[:end] + b"]", list[ChromeEvent])) is not None:
                yield events
                del buffer[:resume]
                try_from = 0
                break
        else:
            try_from = min(2 * len(buffer), MAX_EVENT_BYTES)
            if len(buffer) > MAX_EVENT_BYTES:
                raise InputError(f"{path} is damaged, or holds an event over the limit of 32 MiB.")
    tail = _decode(path, b'{"events":[' + buffer + (b"}" if bare else b""), _Tail)
    if tail is None:
        raise InputError(f"{path} is cut off or damaged: it is not complete JSON. Copy or record it again.")
    header.update({key: value for key in ("deviceProperties", "distributedInfo") if (value := getattr(tail, key))})
    yield tail.events


def _skip_to_events(path: Path, blocks: Iterator[bytes], header: dict[str, Any]) -> tuple[bytearray, bool]:
    """Read up to the first event. Returns what was read beyond that, and whether the file is a bare list."""
    buffer = bytearray()
    for block in blocks:
        buffer += block if buffer else block.removeprefix(b"\xef\xbb\xbf").lstrip()
        if buffer.startswith(b"["):
            return buffer[1:], True
        for match in islice(_ARRAY.finditer(buffer, max(0, len(buffer) - len(block) - 100)), _CUTS_TRIED):
            if (keys := _decode(path, buffer[: match.end()] + b"]}", dict[str, Any])) is not None:
                header.update(keys)
                return buffer[match.end() :], False
        if len(buffer) > MAX_EVENT_BYTES:
            break
    whole = _decode(path, buffer, dict[str, Any]) if len(buffer) <= MAX_EVENT_BYTES else {}
    if whole and "format_version" in whole:
        raise InputError(f"{path} is a summary, as --format json prints it. Give the profile's folder instead.")
    if whole is None:
        raise InputError(f"{path} is cut off or damaged: it is not complete JSON. Copy or record it again.")
    raise InputError(f"{path} is JSON, but no trace: it has no traceEvents. Give a torch.profiler trace or a profile.")


def _cuts(buffer: bytearray) -> Iterator[tuple[int, int]]:
    """Likely gaps between two events, from the last one backwards."""
    end = len(buffer)
    while (end := buffer.rfind(b"}", 0, end)) >= 0:
        if gap := _GAP.match(buffer, end + 1):
            yield end + 1, gap.end()


def _decode(path: Path, text: bytes | bytearray, shape: type[_T]) -> _T | None:
    """None if `text` is not JSON."""
    try:
        try:
            return msgspec.json.decode(text, type=shape, strict=False)
        except (msgspec.DecodeError, UnicodeDecodeError):
            # Kineto writes NaN, control characters and broken UTF-8 as they come; only the slower parser takes them.
            loose = json.loads(
                _NOT_FINITE.sub(b"NaN", text).decode(errors="replace"), strict=False, parse_constant=lambda _: None
            )
            clean = json.dumps(loose, ensure_ascii=False).encode(errors="replace")
            return msgspec.json.decode(clean, type=shape, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not a torch.profiler trace: {error}.") from None
    except RecursionError:
        raise InputError(
            f"{path} nests deeper than the limit of about 900 levels; a real trace has under 10."
        ) from None
    except ValueError:
        return None
