"""Reading users' files a block at a time, within limits on their size.

The content tells the packing, not the suffix.
"""

import bz2
import gzip
import lzma
import re
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lightning_gpuprof.errors import InputError

MAX_UNPACKED_BYTES = 32 * 2**30
MAX_RATIO = 400  # real traces pack 10 to 30 times
_RATIO_FROM_BYTES = 32 * 2**20
_BLOCK_BYTES = 2**16  # a block and its decoded events stay in the CPU's cache
_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ\0": lzma.open, b"BZh": bz2.open}


def read_blocks(path: Path) -> Iterator[bytes]:
    """The file's content, unpacked if it is gzip, xz or bzip2. A long read shows its progress on a terminal."""
    shown, started = False, time.monotonic()
    try:
        size = _size_of_file(path)
        with path.open("rb") as packed:
            magic = packed.peek(6)
            opener = next((opener for start, opener in _OPENERS.items() if magic.startswith(start)), None)
            stream, unpacked = opener(packed) if opener else packed, 0
            while block := stream.read(_BLOCK_BYTES):
                unpacked += len(block)
                if unpacked > MAX_UNPACKED_BYTES or (not opener and size > MAX_UNPACKED_BYTES):
                    raise InputError(f"{path} is over the limit of 32 GiB unpacked. Record fewer steps.")
                if opener and unpacked > max(_RATIO_FROM_BYTES, MAX_RATIO * packed.tell()):
                    raise InputError(
                        f"{path} unpacks to over {MAX_RATIO} times its size, which no real trace does. "
                        "If you trust it, unpack it first."
                    )
                if time.monotonic() - started > 1 and sys.stderr is not None and sys.stderr.isatty():
                    shown = True
                    print(f"\rReading the trace: {packed.tell() / size:.0%}", end="", file=sys.stderr, flush=True)
                yield block
    except EOFError:
        raise InputError(f"{path} is cut off: its compressed data ends early. Copy or record it again.") from None
    except (zlib.error, lzma.LZMAError, gzip.BadGzipFile):
        raise InputError(f"{path} is damaged: it does not unpack. Copy or record it again.") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}.") from None
    finally:
        if shown:
            print("\r\033[K", end="", file=sys.stderr, flush=True)


def _size_of_file(path: Path) -> int:
    """The size of a regular file. No other will do, as we read its start to tell its kind, and then read it again."""
    status = path.stat()
    if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
        raise InputError(
            f"{path} is a pipe, which can be read only once. Save it to a file, packed or not, and give that."
        )
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is not a regular file.")
    return status.st_size


def read_start(path: Path) -> bytes:
    """The first unpacked bytes, without a byte order mark or leading space."""
    return next(read_blocks(path), b"").removeprefix(b"\xef\xbb\xbf").lstrip()


def kept_trace(path: Path) -> tuple[int, int] | None:
    """The rank and the step of a trace that ``keep_trace`` saved, as its name tells them. None for any other file."""
    match = re.match(r"rank(\d+)-step(\d+)\.trace\.json", path.name)
    return (int(match[1]), int(match[2])) if match else None
