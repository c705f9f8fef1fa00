"""Lays text out in lines and columns, and never breaks a name, a path, a flag or a command.

Rich's own wrapping and tables fold a word that is longer than its column. Here such a word runs
past the edge instead, so that it can be pasted. All text goes through `Text`, never as markup.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from bisect_trt.report.text import more, printable

Row = tuple[str, Sequence[Text]]  # A label, and the lines that stand beside it.
LABEL_WIDTH = 9
GAP = 2
_WORD = re.compile(
    r"""(?: `[^`]*`                               # A command.
          | (?<!\w)'[^']{0,200}'(?!\w)            # A quoted name, which may hold spaces.
          | --[\w-]+[ ](?=[A-Z]+\b|\S*[\d:=/])    # A flag, and the space before its value.
          | \S
        )+""",
    re.VERBOSE,
)


def text(content: str, style: str = "") -> Text:
    return Text.assemble((printable(content), style))


def unbroken(content: str, style: str = "") -> Text:
    """A line that is pasted as a whole."""
    return Text.assemble((printable(content), style), no_wrap=True)


def first_lines(items: Sequence[str | Text], most: int, key: str) -> list[Text]:
    """At most that many, of which the last says where the rest are: under `key` in the JSON."""
    lines = [text(item) if isinstance(item, str) else item for item in items]
    if len(lines) > most:
        lines[most - 1 :] = [text(more(len(lines) - most + 1, key), "dim")]
    return lines


def wrapped(line: Text, width: int) -> list[Text]:
    if line.no_wrap:
        return [line]
    lines, start, end = [], 0, 0
    for word in _WORD.finditer(line.plain):
        if end > start and cell_len(line.plain[start : word.end()]) > width:
            lines.append(line[start:end])
            start = word.start()
        end = word.end()
    return [*lines, line[start:end] if end else Text()]


def labelled(label: Text, lines: Iterable[Text], indent: int, width: int) -> list[Text]:
    """The lines, wrapped and indented, with the label before the first."""
    laid_out: list[Text] = []
    for line in lines:
        for piece in wrapped(line, width - indent):
            start = Text() if laid_out else label
            padding = " " * (indent - start.cell_len)
            laid_out.append(Text.assemble(start, padding, piece, no_wrap=True))
    return laid_out


def grid(rows: Iterable[Row], width: int) -> list[Text]:
    laid_out = []
    for label, lines in rows:
        laid_out += labelled(text(label, "bold cyan"), lines, LABEL_WIDTH, width)
    return laid_out


def table(rows: Sequence[Sequence[Text]]) -> list[Text]:
    """Each column is as wide as its widest cell."""
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        line = Text(no_wrap=True)
        for cell, width in zip(row, widths, strict=True):
            line.append(cell).append(" " * (width - cell.cell_len + GAP))
        line.rstrip()
        lines.append(line)
    return lines


def fits(lines: Iterable[Text], width: int) -> bool:
    return all(line.cell_len <= width for line in lines)


def print_lines(console: Console, lines: Iterable[Text], width: int) -> None:
    for line in lines:
        for piece in wrapped(line, width):
            console.print(piece, soft_wrap=True)
