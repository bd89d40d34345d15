"""The flags that ``report``, ``compare``, ``tune`` and ``plan`` share, and writing a report where they say."""

import argparse
import os
from pathlib import Path
from typing import Any

from lightning_gpuprof.cli import streams
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.reports import FORMATS
from lightning_gpuprof.reports.view import View

_SUFFIXES = {".json": "json", ".csv": "csv", ".md": "markdown", ".html": "html"}


def add_file_flags(parser: Any) -> None:
    """Add the flags for a report's format and file to a parser, or to one of its groups."""
    add = parser.add_argument
    add("--format", choices=FORMATS, help="the report's format (default: by the suffix of -o, or else table)")
    add("-o", "--output", type=Path, metavar="FILE", help="write the report to this file, not to standard output")
    add("--force", action="store_true", help="let -o replace an existing file")


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add those flags, and the ones that shape the layer tables."""
    add_file_flags(parser)
    add = parser.add_argument
    add("--depth", type=whole_number, metavar="N", help="fold layers below this depth into their parents")
    add("--by", choices=("layer", "type"), default="layer", help="one row for each layer, or for each type of layer")
    add("--top", type=whole_number, metavar="N", help="show N rows in each table; 0 shows all")


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)


def format_of(arguments: argparse.Namespace) -> str:
    suffix = arguments.output.suffix.lower() if arguments.output else ""
    return arguments.format or _SUFFIXES.get(suffix, "table")


def view_of(arguments: argparse.Namespace, default_depth: int | None = None) -> View:
    depth = default_depth if arguments.depth is None else arguments.depth
    return View(depth=depth, by_type=arguments.by == "type", top=arguments.top)


def check_file(arguments: argparse.Namespace) -> None:
    """Refuse before slow work what `write` would refuse after it."""
    file = arguments.output
    if file is None:
        return
    if file.is_dir():
        raise InputError(f"cannot write {file}: it is a folder. Name a file in it.")
    if os.path.lexists(file) and not arguments.force:
        raise _exists(file)
    if not file.parent.is_dir():
        raise InputError(f"cannot write {file}: there is no folder {file.parent}. Make it first.")
    if not os.access(file if file.exists() else file.parent, os.W_OK):
        raise InputError(f"cannot write {file}: permission denied. Choose another place.")


def _exists(file: Path) -> InputError:
    return InputError(f"{file} exists. Choose another name, or pass --force to replace it.")


def write(report: str, arguments: argparse.Namespace) -> None:
    """Write a report to the file of ``-o``, or else to standard output."""
    if arguments.output is None:
        streams.write(report, as_file=format_of(arguments) != "table")
        return
    try:
        with arguments.output.open("wb" if arguments.force else "xb") as file:
            file.write(report.encode(errors="backslashreplace"))
    except FileExistsError:
        raise _exists(arguments.output) from None
    except OSError as error:
        raise InputError(f"cannot write {arguments.output}: {error.strerror}.") from None
