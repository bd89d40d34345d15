"""A document laid out for a terminal, as wide as that is or as ``COLUMNS`` says."""

import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from lightning_gpuprof.reports.document import Block, Code, Table, WithCode
from lightning_gpuprof.reports.text.cells import printable, shorten, shorten_distinctly, width

_DEFAULT_COLUMNS, _LEAST_COLUMNS, _MOST_PROSE_COLUMNS = 100, 30, 120
_LEAST_NAME, _LEAST_OTHER = 18, 8  # text columns are shortened no further
_GAP = _INDENT = "  "
_GLUE = "\0"  # stands for a space at which no line may end; printable text has none


def to_terminal(document: Sequence[Block]) -> str:
    """The document as text for this terminal."""
    blocks = []
    for block in document:
        lines = _wrap(block.title)
        if isinstance(block, Table):
            lines += _table_lines(block) + _wrap(block.footer_with_hint)
        elif isinstance(block, Code):
            lines += ["", *map(printable, block.lines)]
        else:
            for line, follow_up in block.items():
                lines += _wrap(line, lead="- " if block.bullets else "") + _wrap(follow_up, lead="  ")
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks) + "\n"


def _columns() -> int:
    return max(_LEAST_COLUMNS, shutil.get_terminal_size(fallback=(_DEFAULT_COLUMNS, 0)).columns)


def prose_columns() -> int:
    """Sentences are hard to read across a very wide terminal."""
    return min(_columns(), _MOST_PROSE_COLUMNS)


def _wrap(line: str, lead: str = "") -> list[str]:
    limit = prose_columns()
    line = _glued(line, limit - len(_INDENT)) if isinstance(line, WithCode) else printable(line)
    # textwrap counts characters, so narrow it until wide ones fit too.
    for characters in range(limit, 0, -5):
        lines = textwrap.wrap(line, characters, initial_indent=lead, subsequent_indent=_INDENT, break_on_hyphens=False)
        if all(width(wrapped) <= limit for wrapped in lines):
            break
    return [wrapped.replace(_GLUE, " ") for wrapped in lines]


def _glued(text: WithCode, room: int) -> str:
    """Each piece of code becomes one word, unless that is too long for a line."""
    pieces = (
        f"`{printable(piece).replace(' ', _GLUE)}`" if is_code else printable(piece) for piece, is_code in text.pieces()
    )
    return " ".join(word if width(word) <= room else word.replace(_GLUE, " ") for word in "".join(pieces).split(" "))


def fits(table: Table) -> bool:
    """Whether the terminal shows the table in one piece, with nothing shortened."""
    return _span(_widths(table)) <= _columns()


def _heading_rows(table: Table) -> list[list[str]]:
    """Headings of several lines stand on the same bottom line as the others."""
    stacks = [heading.split("\n") for heading in table.header]
    height = max(map(len, stacks))
    padded = [[""] * (height - len(stack)) + stack for stack in stacks]
    return [list(row) for row in zip(*padded, strict=True)]


def _widths(table: Table) -> list[int]:
    columns = zip(*_heading_rows(table), *table.rows, strict=True)
    return [max(width(printable(cell)) for cell in column) for column in columns]


def _span(widths: list[int]) -> int:
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def _select(table: Table, columns: list[int]) -> Table:
    """The table with only these columns."""
    return replace(
        table,
        header=[table.header[column] for column in columns],
        rows=[[row[column] for column in columns] for row in table.rows],
        text_columns=sum(1 for column in columns if column < table.text_columns),
    )


def _table_lines(table: Table) -> list[str]:
    """Drops the optional columns that do not fit, and then splits and shortens the table as needed."""
    for heading in table.optional:
        if heading in table.header and not fits(table):
            table = _select(table, [column for column, other in enumerate(table.header) if other != heading])
    first, *others = _split(table)
    lines = _grid(first)
    for part in others:
        lines += ["", *_grid(replace(part, follow_ups=()))]
    return lines


def _split(table: Table) -> list[Table]:
    """Numbers are never cut: columns that leave the names too little room go on in another table below."""
    widths, limit = _widths(table), _columns()
    text = _least_widths(widths[: table.text_columns])
    if _span(text + widths[table.text_columns :]) <= limit:
        return [table]
    text[0] = max(text[0], min(widths[0], limit // 3))
    groups: list[list[int]] = [[]]
    for column in range(table.text_columns, len(widths)):
        if groups[-1] and _span(text + [widths[other] for other in (*groups[-1], column)]) > limit:
            groups.append([])
        groups[-1].append(column)
    return [_select(table, [*range(table.text_columns), *group]) for group in groups]


def _least_widths(text_widths: list[int]) -> list[int]:
    name, *others = text_widths
    limit = _columns()
    return [min(name, _LEAST_NAME, limit // 3), *(min(other, _LEAST_OTHER, limit // 8) for other in others)]


def _fitted_widths(table: Table) -> list[int]:
    """Narrows the columns of text, the widest first, until the table fits or they can give no more."""
    limit = _columns()
    widths = [min(size, limit) for size in _widths(table)]
    least = _least_widths(widths[: table.text_columns])
    while _span(widths) > limit:
        loose = [column for column, size in enumerate(least) if widths[column] > size]
        if not loose:
            break
        # The first column has the names, so the others give way sooner.
        widest = max(loose, key=lambda column: widths[column] if column == 0 else 2 * widths[column])
        widths[widest] -= 1
    return widths


def _grid(table: Table) -> list[str]:
    """The lines of one table. A shortened name still differs from every other name."""
    widths = _fitted_widths(table)
    rows = [[printable(cell) for cell in row] for row in table.rows]
    for column in range(1, table.text_columns):
        short = shorten_distinctly((row[column] for row in rows), widths[column])
        for row in rows:
            row[column] = short.get(row[column], row[column])
    names = [*(row[0] for row in rows), *map(printable, table.other_names)]
    short_names = shorten_distinctly(names, widths[0], keep_start=table.keep_start)
    lines = [_line(row, widths, table.text_columns) for row in _heading_rows(table)]
    lines.append("-" * _span(widths))
    for (name, *cells), follow_up in replace(table, rows=rows).items():
        if name not in short_names:  # it stands whole, above its figures
            lines += _wrap(name)
        lines.append(_line([short_names.get(name, ""), *cells], widths, table.text_columns))
        lines += _wrap(follow_up, lead="  ")
    return lines


def _line(row: list[str], widths: list[int], text_columns: int) -> str:
    cells = []
    for column, (text, size) in enumerate(zip(row, widths, strict=True)):
        cell = shorten(printable(text), size)
        padding = " " * (size - width(cell))
        cells.append(cell + padding if column < text_columns else padding + cell)
    return _GAP.join(cells).rstrip()
