"""A document as Markdown."""

import re
from collections.abc import Sequence

from lightning_gpuprof.reports.document import Block, Code, Table, WithCode
from lightning_gpuprof.reports.text.cells import printable

# What Markdown would act on. An underscore inside a word is plain text already.
_MARKUP = re.compile(r"[\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])")


def to_markdown(document: Sequence[Block]) -> str:
    """The document as Markdown, with users' text escaped so that it cannot act as markup."""
    paragraphs: list[str] = []
    for block in document:
        if block.title:
            level = "###" if paragraphs else "##"
            paragraphs.append(f"{level} {_escape(block.title)}")
        if isinstance(block, Table):
            paragraphs.append(_table(block))
            if block.footer_with_hint:
                paragraphs.append(_escape(block.footer_with_hint))
        elif isinstance(block, Code):
            paragraphs.append("\n".join(["```python", *map(printable, block.lines), "```"]))
        else:
            items = (" ".join(map(_prose, filter(None, item))) for item in block.items())
            paragraphs.append("\n".join(f"- {item}" for item in items))
    return "\n\n".join(paragraphs) + "\n"


def _table(table: Table) -> str:
    header = [_escape(heading.replace("\n", " ")) for heading in table.header]
    alignment = [":--" if column < table.text_columns else "--:" for column in range(len(header))]
    rows = [[_escape(cell) for cell in row] for row in table.rows]
    if any(table.follow_ups):
        header, alignment = [*header, ""], [*alignment, ":--"]
        rows = [[*row, _escape(follow_up)] for row, follow_up in zip(rows, table.follow_ups, strict=True)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, alignment, *rows))


def _prose(text: str) -> str:
    if not isinstance(text, WithCode):
        return _escape(text)
    return "".join(f"`{printable(piece)}`" if is_code else _escape(piece) for piece, is_code in text.pieces())


def _escape(text: str) -> str:
    text = _MARKUP.sub(r"\\\g<0>", printable(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
