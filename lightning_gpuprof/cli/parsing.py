"""The parts of a parser that several commands have, and the layout of their help."""

import argparse
import textwrap
from collections.abc import Sequence
from typing import Any

from lightning_gpuprof.schema.method import METHODS_LISTED

METHODS = f"{METHODS_LISTED}, each with an optional +checkpointing"
_HELP_COLUMNS = 78  # as argparse wraps the rest on a terminal of 80


def help_texts(description: str, examples: Sequence[str]) -> dict[str, Any]:
    """The keywords for a parser's help. Each example stays on one line, so that it can be copied."""
    paragraphs = [textwrap.fill(text, _HELP_COLUMNS, break_on_hyphens=False) for text in description.split("\n")]
    lines = [f"  lightning-gpuprof {example}" for example in examples]
    return {
        "description": "\n\n".join(paragraphs),
        "epilog": "\n".join(["examples:", *lines]) if examples else None,
        "formatter_class": argparse.RawDescriptionHelpFormatter,
    }


def add_command(
    commands: Any, name: str, *, description: str, examples: Sequence[str] = (), **options: Any
) -> argparse.ArgumentParser:
    """Add a command's parser. Each line of `description` is a paragraph, and `options` are argparse's."""
    texts = help_texts(description, [f"{name} {example}" for example in examples])
    parser: argparse.ArgumentParser = commands.add_parser(name, **texts, **options)
    return parser


def add_training_command(parser: argparse.ArgumentParser) -> None:
    """Take all words after the flags as ``command``."""
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        action=_WithoutDashes,
        metavar="-- COMMAND",
        help="your usual training command, such as: python train.py",
    )


def add_profile_flags(parser: argparse.ArgumentParser) -> None:
    """Add ``--steps`` and ``--dirpath``."""
    parser.add_argument(
        "--steps",
        metavar="S",
        help="the batches to profile, counted from 0, such as 12, 10-12 or 10-12,500-502 "
        "(default: three after warm-up)",
    )
    parser.add_argument("--dirpath", metavar="DIR", help="the folder to save the profile in (default: gpuprof)")


class _WithoutDashes(argparse.Action):
    """argparse leaves the ``--`` at the start of a remainder."""

    def __call__(self, _parser: argparse.ArgumentParser, namespace: argparse.Namespace, words: Any, *_: Any) -> None:
        setattr(namespace, self.dest, words[1:] if words[:1] == ["--"] else words)
