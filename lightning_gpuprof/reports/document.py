"""A report as paragraphs and tables of text, before it is laid out for a terminal, as Markdown or on a page."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import chain, repeat, zip_longest
from typing import TypeVar

from lightning_gpuprof.units import UNKNOWN, plural

_Item = TypeVar("_Item")
Columns = dict[str, Callable[[_Item], str]]  # heading -> an item's cell


class LayerName(str):
    """The text of a cell that names a layer, which a page makes a link."""

    layer: str

    def __new__(cls, layer: str, text: str) -> "LayerName":
        name = super().__new__(cls, text)
        name.layer = layer
        return name


class WithCode(str):
    """Sentences with code in backticks. In any other text, a backtick is only a character."""

    def pieces(self) -> list[tuple[str, bool]]:
        """Each stretch of text without its backticks, and whether it is code."""
        return [(text, place % 2 == 1) for place, text in enumerate(re.split("`([^`]+)`", self)) if text]


@dataclass
class Text:
    """Lines of prose under a title."""

    lines: list[str]
    title: str = ""
    bullets: bool = False
    follow_ups: Sequence[str] = ()  # for each line, one to stand below it; may be empty

    def items(self) -> Iterator[tuple[str, str]]:
        """Each line with its follow-up."""
        return zip_longest(self.lines, self.follow_ups, fillvalue="")


@dataclass
class Table:
    """Rows of finished text under headings, with what a narrow layout needs to know to shorten them."""

    title: str
    header: list[str]  # "\n" stacks a column's heading in a terminal
    rows: list[list[str]]
    _: KW_ONLY
    text_columns: int = 1  # the first ones: aligned left, and shortened to fit
    follow_ups: Sequence[str] = ()  # for each row, words that are too long for a column; may be empty
    footer: str = ""
    hidden: int = 0  # rows that are left out
    hint: str = "--top 0 shows all."  # how a command shows those; a page has no flags
    optional: Sequence[str] = ()  # headings of columns that a terminal drops in turn to keep names whole
    other_names: Sequence[str] = ()  # names with no row, from which a shortened name must differ too
    keep_start: bool = False  # the start of its names says the most, as with kernels

    def items(self) -> Iterator[tuple[list[str], str]]:
        """Each row with its follow-up."""
        return zip(self.rows, chain(self.follow_ups, repeat("")), strict=False)

    @property
    def footer_with_hint(self) -> str:
        """The footer, and a sentence on how to see the rows that are left out."""
        more_rows = f"{plural(self.hidden, 'more row')}. {self.hint}" if self.hidden else ""
        return f"{self.footer} {more_rows}".strip()


@dataclass
class Code:
    """Python, which is never wrapped, so that it can be pasted."""

    title: str
    lines: list[str]


Document = list[Text | Table]
Block = Text | Table | Code


def cells_of(columns: Mapping[str, Callable[[_Item], str]], items: Iterable[_Item]) -> list[list[str]]:
    """The rows of a table: one for each item, with the text that each column gives for it."""
    return [[cell(item) for cell in columns.values()] for item in items]


def known_columns(columns: Columns[_Item], items: Sequence[_Item]) -> Columns[_Item]:
    """The columns that have more to show than dashes."""
    return {heading: cell for heading, cell in columns.items() if any(cell(item) != UNKNOWN for item in items)}


def without_empty(blocks: Iterable[Text | Table | None]) -> Document:
    """The blocks that have something to show."""
    return [block for block in blocks if block and (block.rows if isinstance(block, Table) else block.lines)]
