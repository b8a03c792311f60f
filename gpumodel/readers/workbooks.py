"""The cells of an xlsx workbook."""

from __future__ import annotations

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.utils import column_index_from_string

from gpumodel.errors import InputError, shown
from gpumodel.readers.cells import Formula, text_of
from gpumodel.readers.grids import HEADER_WITHIN, Grid, Row, check_shape, find_header, no_header
from gpumodel.readers.headers import Headers
from gpumodel.readers.progress import with_progress

MAX_UNPACKED_BYTES = 400_000_000
MAX_PACKING = 100  # for a workbook that unpacks to over 10 MB; real ones stay below about 30
_LAST_ROW = 1_048_576  # of any spreadsheet
_MERGED_DOWN = re.compile(rb'mergeCell ref="([A-Z]{1,3})(\d{1,7}):\1(\d{1,7})"')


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
    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, keep_links=False)
    sheets: list[Any] = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    known = {sheet: find_header(list(islice(_rows(sheet, name), HEADER_WITHIN)), headers)[0] for sheet in sheets}
    if not any(known.values()):
        raise no_header(name, headers)
    sheet = max(sheets, key=known.__getitem__)
    rows = list(with_progress(_rows(sheet, name), "Rows read"))
    _fill_formulas(rows, data, sheet.title)
    rows = [row for row in rows if any(map(text_of, row[1]))]
    _, at = find_header(rows, headers)
    _fill_merged(rows[at + 1 :], archive.read(sheet._worksheet_path))  # a read-only sheet does not list them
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
