"""The saved profile: a folder with a JSON Lines file of `schema.records` for each rank. See ``docs/reference.md``."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.formats.files import read_blocks
from lightning_gpuprof.schema.records import FORMAT_VERSION, Header, Record

MAX_RECORD_BYTES = 256 * 2**20

_FILE = re.compile(r"rank(\d+)\.jsonl(\.gz|\.xz|\.bz2)?")
_VERSION = re.compile(rb'"format_version"\s*:\s*(\d{1,9})')
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_TOO_MANY_DIGITS = b"0" * 100  # JSON's integers have no limit, but the floats that we turn them into do
_encoder = msgspec.json.Encoder()
_decoder = msgspec.json.Decoder(Record)


class NewerFormatError(InputError):
    """A profile of a later release, which is not damaged and must not be passed over as if it were."""


class Writer:
    """Writes one rank's file.

    It appends whole lines and holds nothing back, so a killed process keeps what it wrote.
    """

    def __init__(self, folder: Path, header: Header) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"rank{header.rank}.jsonl"
        self.path.touch(exist_ok=False)
        self.write(header)

    def write(self, *records: Record) -> None:
        with self.path.open("ab") as file:
            file.write(_encoder.encode_lines(list(records)))  # msgspec 0.19 leaks any other iterable


def is_saved(start: bytes) -> bool:
    """Whether a file that starts so is one rank of a saved profile."""
    return re.match(rb'\{[^\n]*?"record"\s*:\s*"header"', start[:4096]) is not None


def rank_files(folder: Path) -> list[Path]:
    """The ranks' files that lie directly in a folder."""
    return [folder / name for name in sorted(os.listdir(folder)) if _FILE.fullmatch(name)]


def read_headers(files: Iterable[Path]) -> tuple[dict[Path, Header], dict[Path, InputError]]:
    """The header of each file that has one, and what is wrong with each of the others."""
    headers, errors = {}, {}
    for file in files:
        try:
            headers[file] = read_header(file)
        except InputError as error:
            errors[file] = error
    return headers, errors


def read_header(path: Path) -> Header:
    header = next(read_records(path))
    assert isinstance(header, Header)
    return header


def read_records(path: Path) -> Iterator[Record]:
    """The header, then the other records. A last line that a killed process left unfinished is passed over."""
    number = 0
    for number, (line, finished) in enumerate(_lines(path), 1):
        if number == 1:
            line = line.removeprefix(b"\xef\xbb\xbf")
            if (version := _VERSION.search(line)) and int(version[1]) > FORMAT_VERSION:
                raise NewerFormatError(
                    f"{path} has profile format {int(version[1])}, and this release reads formats up to "
                    f"{FORMAT_VERSION}. Upgrade to a lightning-gpuprof that reads format version {int(version[1])}."
                )
        try:
            record = _decoder.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            if not finished and number > 1:
                return
            raise InputError(f"{path} is cut off or damaged in record {number}: {error}.") from None
        if _TOO_MANY_DIGITS in line.translate(_DIGITS_AS_ZEROS):
            raise InputError(f"{path} is damaged in record {number}: a number has 100 digits or more.")
        if isinstance(record, Header) != (number == 1):
            raise InputError(f"{path} is damaged: a rank's file has one header, in its first line.")
        yield record
    if not number:
        raise InputError(f"{path} is empty.")


def _lines(path: Path) -> Iterator[tuple[bytes, bool]]:
    """Each line that is not blank, and whether a newline ends it."""
    rest = bytearray()
    for block in read_blocks(path):
        *ends, last = block.split(b"\n")
        for end in ends:
            line = bytes(rest) + end
            rest.clear()
            if line.strip():
                yield line, True
        rest += last
        if len(rest) > MAX_RECORD_BYTES:
            raise InputError(f"{path} is damaged: it has a record over the limit of 256 MiB.")
    if rest.strip():
        yield bytes(rest), False
