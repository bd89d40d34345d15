"""A report as paragraphs and tables, and its layout for a terminal and for Markdown."""

import re
import textwrap
from dataclasses import dataclass

from lightning_gpuprof.reports.text.cells import printable, shorten, width

COLUMNS = 100
_LEAST_NAME, _LEAST_OTHER = 18, 8  # text columns are shortened no further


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
    # textwrap counts characters, so narrow it until wide ones fit too.
    for columns in range(COLUMNS, 0, -5):
        lines = textwrap.wrap(line, columns, initial_indent=bullet, subsequent_indent="  ", break_on_hyphens=False)
        if all(width(it) <= COLUMNS for it in lines):
            break
    return lines


def fits(table: Table) -> bool:
    """Whether a terminal shows the table in one piece, with nothing shortened."""
    return _span(_widths(_cells(table))) <= COLUMNS


def _cells(table: Table) -> list[list[str]]:
    stacked = [heading.split("\n") for heading in table.header]
    height = max(map(len, stacked))
    header = [list(line) for line in zip(*([""] * (height - len(parts)) + parts for parts in stacked), strict=True)]
    return [[printable(cell) for cell in row] for row in header + table.rows]


def _widths(rows: list[list[str]]) -> list[int]:
    return [max(map(width, column)) for column in zip(*rows, strict=True)]


def _span(widths: list[int]) -> int:
    return sum(widths) + 2 * (len(widths) - 1)


def _grid(table: Table) -> list[str]:
    """Numbers are never cut: columns that leave the names too little room go on in another block below."""
    rows, names = _cells(table), table.text_columns
    widths = _widths(rows)
    least = [min(size, _LEAST_OTHER if column else _LEAST_NAME) for column, size in enumerate(widths[:names])]
    blocks: list[list[int]] = [[]]
    for column in range(names, len(widths)):
        if blocks[-1] and _span([*least, *(widths[it] for it in (*blocks[-1], column))]) > COLUMNS:
            blocks.append([])
        blocks[-1].append(column)
    lines: list[str] = []
    for block in blocks:
        part = [[*row[:names], *(row[column] for column in block)] for row in rows]
        lines += [""] * bool(lines) + _block(part, len(rows) - len(table.rows), least)
    return lines


def _block(rows: list[list[str]], headings: int, least: list[int]) -> list[str]:
    widths = [min(size, COLUMNS) for size in _widths(rows)]
    while _span(widths) > COLUMNS and (loose := [it for it, size in enumerate(least) if widths[it] > size]):
        # The first column holds the names, so the others give way sooner.
        widths[max(loose, key=lambda column: widths[column] * (2 if column else 1))] -= 1
    lines = []
    for row in rows:
        cells = []
        for column, (cell, size) in enumerate(zip(row, widths, strict=True)):
            cell = shorten(cell, size)
            padding = " " * (size - width(cell))
            cells.append(cell + padding if column < len(least) else padding + cell)
        lines.append("  ".join(cells).rstrip())
    lines.insert(headings, "-" * _span(widths))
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
