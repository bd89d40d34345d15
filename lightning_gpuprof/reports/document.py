"""A report as paragraphs and tables, and its layout for a terminal and for Markdown."""

import re
import textwrap
from dataclasses import dataclass

from lightning_gpuprof.reports.text import printable, shorten, width

COLUMNS = 100


@dataclass
class Text:
    lines: list[str]
    title: str = ""
    bullets: bool = False


@dataclass
class Table:
    title: str
    header: list[str]  # "\n" stacks a column's heading in a terminal
    rows: list[list[str]]
    text_columns: int = 1  # the first ones: aligned left, and shortened to fit
    footer: str = ""


Document = list[Text | Table]


def to_terminal(document: Document) -> str:
    blocks = []
    for block in document:
        lines = _wrap(block.title)
        if isinstance(block, Table):
            lines += _grid(block) + _wrap(block.footer)
        else:
            for line in block.lines:
                lines += _wrap(line, "- " if block.bullets else "")
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks) + "\n"


def _wrap(line: str, bullet: str = "") -> list[str]:
    line = printable(line)
    columns = COLUMNS - min(COLUMNS // 2, width(line) - len(line))
    return textwrap.wrap(line, columns, initial_indent=bullet, subsequent_indent="  ", break_on_hyphens=False)


def _grid(table: Table) -> list[str]:
    stacked = [heading.split("\n") for heading in table.header]
    height = max(map(len, stacked))
    header = [list(line) for line in zip(*([""] * (height - len(parts)) + parts for parts in stacked), strict=True)]
    rows = [[printable(cell) for cell in row] for row in header + table.rows]
    widths = [max(width(cell) for cell in column) for column in zip(*rows, strict=True)]
    while sum(widths) + 2 * (len(widths) - 1) > COLUMNS:
        # The first column holds the names, so the others give way sooner.
        widest = max(range(table.text_columns), key=lambda column: widths[column] * (2 if column else 1))
        if widths[widest] <= 6:
            break
        widths[widest] -= 1
    lines = []
    for row in rows:
        cells = []
        for column, (cell, size) in enumerate(zip(row, widths, strict=True)):
            cell = shorten(cell, size)
            padding = " " * (size - width(cell))
            cells.append(cell + padding if column < table.text_columns else padding + cell)
        lines.append("  ".join(cells).rstrip())
    lines.insert(height, "-" * (sum(widths) + 2 * (len(widths) - 1)))
    return lines


def to_markdown(document: Document) -> str:
    blocks = []
    for index, block in enumerate(document):
        if block.title:
            blocks.append(f"{'###' if index else '##'} {_escape(block.title)}")
        if isinstance(block, Text):
            blocks.append("\n".join(f"- {_escape(line)}" for line in block.lines))
            continue
        rule = [":--" if column < block.text_columns else "--:" for column in range(len(block.header))]
        header = [_escape(heading.replace("\n", " ")) for heading in block.header]
        rows = [header, rule, *([_escape(cell) for cell in row] for row in block.rows)]
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
        if block.footer:
            blocks.append(_escape(block.footer))
    return "\n\n".join(blocks) + "\n"


def _escape(text: str) -> str:
    """Backslash what Markdown would act on. An underscore inside a word is plain text already."""
    text = re.sub(r"[\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
