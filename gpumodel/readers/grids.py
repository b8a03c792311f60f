"""A table's cells before they mean anything: found in delimited text or in an xlsx workbook, under a header."""

from __future__ import annotations

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from gpumodel.errors import InputError, shown
from gpumodel.readers.cells import Formula, Headers, text_of
from gpumodel.reports.words import with_progress

MAX_ROWS = 500_000
MAX_COLUMNS = 500
MAX_CELLS = 20_000_000
HEADER_WITHIN = 50  # rows that are not empty
MAX_UNPACKED_BYTES = 400_000_000
MAX_PACKING = 100  # for a workbook that unpacks to over 10 MB; real ones stay below about 30
_LAST_ROW = 1_048_576  # of any spreadsheet
_MERGED_DOWN = re.compile(rb'mergeCell ref="([A-Z]{1,3})(\d{1,7}):\1(\d{1,7})"')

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


def workbook_grid(data: bytes, name: str, headers: Headers) -> Grid:
    """The visible sheet whose header names the most known columns."""
    try:
        with warnings.catch_warnings(), zipfile.ZipFile(io.BytesIO(data)) as archive:
            warnings.simplefilter("ignore")  # openpyxl remarks on styles and extensions that it skips
            unpacked = sum(part.file_size for part in archive.infolist())
            if unpacked > min(MAX_UNPACKED_BYTES, max(10_000_000, MAX_PACKING * len(data))):
                raise InputError(f"{name}: unpacks to {unpacked / 1e6:,.0f} MB, past the limit. Save the table as CSV.")
            return _best_sheet(data, archive, name, headers)
    except InputError:
        raise
    except Exception:  # a damaged workbook fails inside openpyxl in any number of ways
        raise InputError(f"{name}: not an xlsx workbook, or a damaged one. Save the table as xlsx or CSV.") from None


def _best_sheet(data: bytes, archive: zipfile.ZipFile, name: str, headers: Headers) -> Grid:
    from openpyxl.reader.excel import ExcelReader

    reader = ExcelReader(io.BytesIO(data), read_only=True, keep_links=False)
    reader.read()
    sheets: list[Any] = [sheet for sheet in reader.wb.worksheets if sheet.sheet_state == "visible"]
    known = {sheet: find_header(list(islice(_rows(sheet, name), HEADER_WITHIN)), headers)[0] for sheet in sheets}
    if not any(known.values()):
        raise no_header(name, headers)
    sheet = max(sheets, key=known.__getitem__)
    rows = list(with_progress(_rows(sheet, name), "Rows read"))
    _fill_formulas(rows, data, sheet.title)
    rows = [row for row in rows if any(map(text_of, row[1]))]
    _, at = find_header(rows, headers)
    part = next(link.target for entry, link in reader.parser.find_sheets() if entry.name == sheet.title)
    _fill_merged(rows[at + 1 :], archive.read(part))  # a read-only sheet does not list its merged cells
    notes = [
        f"Sheet {shown(other.title)} is not read, only {shown(sheet.title)}. To use it, save it as a file of its own."
        for other in sheets
        if other is not sheet and known[other] > 1
    ]
    return Grid(rows[at][1], rows[at + 1 :], warnings=notes)


def _rows(sheet: Any, name: str) -> Iterator[Row]:
    """The rows that are not empty, with formulas in place of their results."""
    sheet.reset_dimensions()  # some programs state them wrongly
    filled = seen = 0
    for number, stored in enumerate(islice(sheet.iter_rows(values_only=True), _LAST_ROW), 1):
        cells = list(stored)
        seen += len(cells)
        while cells and cells[-1] is None:
            cells.pop()
        check_shape(name, rows=filled, columns=len(cells), cells=seen)
        if cells:
            filled += 1
            yield number, cells


def _fill_formulas(rows: list[Row], data: bytes, title: str) -> None:
    """Put in each formula's saved result. That takes a second pass, so only a sheet with formulas pays for it."""
    import openpyxl

    pending: dict[int, Any] = {number: cells for number, cells in rows if any(map(_is_formula, cells))}
    if not pending:
        return
    sheet: Any = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)[title]
    sheet.reset_dimensions()
    for number, results in enumerate(islice(sheet.iter_rows(), max(pending)), 1):
        for at, cell in enumerate(pending.get(number, ())):
            if _is_formula(cell):
                saved = results[at].value is not None or results[at].data_type == "str"  # "" is a result too
                pending[number][at] = results[at].value if saved else Formula(getattr(cell, "text", cell))


def _is_formula(cell: object) -> bool:
    return cell.startswith("=") if isinstance(cell, str) else hasattr(cell, "ref")  # an array formula has a range


def _fill_merged(rows: list[Row], sheet_xml: bytes) -> None:
    """A cell merged down a column holds for each of its rows."""
    from openpyxl.utils import column_index_from_string

    by_number: dict[int, Any] = dict(rows)
    for letters, first, last in _MERGED_DOWN.findall(sheet_xml):
        at = column_index_from_string(letters.decode()) - 1
        top = by_number.get(int(first), [])
        if at >= len(top) or top[at] is None:
            continue
        for number in range(int(first) + 1, int(last) + 1):
            cells = by_number.get(number, [])
            cells.extend([None] * (at + 1 - len(cells)))
            if cells[at] is not None:
                break
            cells[at] = top[at]
