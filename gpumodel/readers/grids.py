"""A table's cells before they mean anything: the limits on their number, the header row, and delimited text."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from gpumodel.errors import InputError
from gpumodel.readers.cells import text_of
from gpumodel.readers.headers import Headers

MAX_ROWS = 500_000
MAX_COLUMNS = 500
MAX_CELLS = 20_000_000
HEADER_WITHIN = 50  # rows that are not empty

Row = tuple[int, Sequence[Any]]  # its number as the user sees it, and its cells


@dataclass
class Grid:
    header: Sequence[Any]
    rows: list[Row]
    separator: str = ""  # of delimited text
    warnings: list[str] = field(default_factory=list)


def check_shape(name: str, *, rows: int = 0, columns: int = 0, cells: int = 0) -> None:
    sizes = (rows, MAX_ROWS, "rows"), (columns, MAX_COLUMNS, "columns"), (cells or rows * columns, MAX_CELLS, "cells")
    for size, limit, unit in sizes:
        if size > limit:
            raise InputError(f"{name}: more than the limit of {limit:,} {unit}. Split the table.")


def find_header(rows: Sequence[Row], headers: Headers) -> tuple[int, int]:
    """How many known columns the header names, and its place in `rows`: the first row that names the most."""
    counts = [headers.count(cells[:MAX_COLUMNS]) for _, cells in rows[:HEADER_WITHIN]] or [0]
    return max(counts), counts.index(max(counts))


def no_header(name: str, headers: Headers) -> InputError:
    examples = ", ".join(headers.names[:4])
    return InputError(f"{name}: no header row with a known column. Start the table with names such as {examples}.")


def text_grid(text: str, name: str, headers: Headers) -> Grid:
    """Text with commas, semicolons, tabs or bars between its cells: whichever shows the most known columns."""
    check_shape(name, rows=text.count("\n") - 1)
    lines = [line + "\n" for line in text.split("\n")]
    separators = ",;\t|"
    if stated := re.fullmatch(r'"?sep=([^\w"\n])"?[,;\s]*', lines[0], re.IGNORECASE):
        separators, lines[0] = stated[1], "\n"
    top = [line[:20_000] for line in islice(filter(str.strip, lines), 4 * HEADER_WITHIN)]
    separator = max(separators, key=lambda mark: _header_score(top, mark, headers))
    check_shape(name, cells=text.count(separator))
    rows = list(_records(lines, separator, name))
    known, at = find_header(rows, headers)
    if not known:
        raise no_header(name, headers)
    header = rows[at][1]
    return Grid(header, [row for row in rows[at + 1 :] if not _is_decoration(row[1], header)], separator)


def _header_score(lines: list[str], separator: str, headers: Headers) -> int:
    return max((headers.count(line.split(separator)[:MAX_COLUMNS]) for line in lines), default=0)


def _records(lines: list[str], separator: str, name: str) -> Iterator[Row]:
    """The rows that are not empty, each with the line on which it starts."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start = 0
    try:
        for cells in reader:
            if reader.line_num > start + 1:  # a cell with line breaks, or a stray quote that swallows other rows?
                list(csv.reader(lines[start : reader.line_num], reader.dialect, strict=True))
            if any(map(text_of, cells)):
                yield start + 1, tuple(cells)
            start = reader.line_num
    except csv.Error:
        problem = f'a quote (") is never closed, or a cell has over {csv.field_size_limit():,} characters'
        raise InputError(f"{name}, row {start + 1}: {problem}. Correct that row.") from None


def _is_decoration(cells: Sequence[str], header: Sequence[str]) -> bool:
    """A comment line, a Markdown fence, or the rule under a Markdown table's header."""
    if cells[0].startswith(("# ", "```")):
        return len(cells) < len(header) or not any(cells[1:])
    return "---" in "".join(cells[:2]) and not "".join(cells).strip("-: ")
