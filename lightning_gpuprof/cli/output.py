"""The flags and the output that rendering commands share."""

import argparse
import sys
from pathlib import Path

from lightning_gpuprof.errors import InputError
from lightning_gpuprof.reports import FORMATS
from lightning_gpuprof.reports.view import View

_SUFFIXES = {".json": "json", ".csv": "csv", ".md": "markdown", ".html": "html"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=FORMATS, help="default: from the suffix of -o, else table")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write here, not to standard output")
    parser.add_argument("--force", action="store_true", help="let -o replace an existing file")
    parser.add_argument("--depth", type=_count, metavar="N", help="fold layers below this depth into their parents")
    parser.add_argument("--by", choices=("layer", "type"), default="layer", help="a row for each layer or each type")
    parser.add_argument("--top", type=_count, metavar="N", help="rows in each table; 0 shows all")


def format_of(arguments: argparse.Namespace) -> str:
    return arguments.format or _SUFFIXES.get(arguments.output.suffix.lower() if arguments.output else "", "table")


def view_of(arguments: argparse.Namespace, depth: int | None = None) -> View:
    return View(
        depth=depth if arguments.depth is None else arguments.depth, by_type=arguments.by == "type", top=arguments.top
    )


def write(text: str, arguments: argparse.Namespace) -> None:
    if arguments.output is None:
        if format_of(arguments) != "table" and hasattr(sys.stdout, "buffer"):  # a file format, whatever the locale
            sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
            return
        encoding = sys.stdout.encoding or "utf-8"
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return
    try:
        with arguments.output.open("wb" if arguments.force else "xb") as file:
            file.write(text.encode(errors="backslashreplace"))
    except FileExistsError:
        raise InputError(f"{arguments.output} exists. Choose another name, or pass --force to replace it.") from None
    except OSError as error:
        raise InputError(f"cannot write {arguments.output}: {error.strerror}.") from None


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)
