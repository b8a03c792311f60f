"""Tables as people save them (CSV, TSV, xlsx, a DataFrame), such as their own GPUs. Only a DataFrame needs pandas."""

from __future__ import annotations

import csv
import io
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from gpumodel.errors import InputError, printable, refused_in, shown
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.settings import settings_of, squeezed
from gpumodel.readers.cells import Headers, Unclear, Value, read_cells, readings, text_of
from gpumodel.readers.grids import Grid, check_shape, no_header, text_grid, workbook_grid
from gpumodel.readers.text import MAX_FILE_BYTES, FilePath, check_size, decode, label, read_bytes
from gpumodel.reports.words import with_progress

if TYPE_CHECKING:
    import pandas as pd


_SUMMARIES = {"total", "totals", "grand total", "subtotal", "sum", "average", "mean"}


@dataclass(frozen=True)
class Table:
    """A table's data rows. The first four have one entry a row, in order."""

    given: dict[str, Sequence[Any]]  # every column as it was given
    rows: list[dict[str, Value]]  # known column -> value, without empty cells; not to be used if the row has an error
    row_numbers: list[int]  # lines of a text file, rows of a sheet; a DataFrame's count from 1
    errors: list[str]  # '' or why the row cannot be used
    warnings: list[str]  # they name every column that is not used
    doubtful: bool  # whether some column may hold a setting and is not read as one


def read_table(
    source: FilePath | bytes | pd.DataFrame,
    columns: Mapping[str, type],
    *,
    name: str | None = None,
    aliases: Mapping[str, str] = MappingProxyType({}),
) -> Table:
    """Read a path, a file's bytes or a DataFrame.

    `columns` gives each known column's type: int, float, bool or str. `aliases` maps other headers to known columns.
    Only numbers are converted; any other cell is passed on as text, for the model to take or refuse.
    """
    name = label(name or (source if isinstance(source, str | os.PathLike) else "The table"))
    headers = Headers(columns, aliases)
    grid = _grid(source, name, headers)
    body = [row for row in grid.rows if not _repeats_header(row[1], grid.header)]
    if not body:
        raise InputError(f"{name}: a header but no rows. Add a row under it.")
    check_shape(name, rows=len(body), columns=max(len(grid.header), *(len(cells) for _, cells in body)))
    numbers = [number for number, _ in body]
    padded = zip_longest(grid.header, *(cells for _, cells in body), fillvalue="" if grid.separator else None)
    by_place = {at: column for at, column in enumerate(padded) if any(map(text_of, column))}
    titles = _titles({at: column[0] for at, column in by_place.items()})
    cells = {at: column[1:] for at, column in by_place.items()}
    header = [text_of(by_place[at][0]) if at in by_place else "" for at in range(max(by_place) + 1)]
    known = {at: column for at, column in headers.places(header).items() if not _is_a_result(column, cells[at])}
    if not known:
        raise no_header(name, headers)
    doubts = headers.doubts(header, known)
    expected = getattr(source, "attrs", {}).get("expected_columns", ())  # those of the package's own measurements
    unused = [
        shown(titles[at].strip()) for at in by_place if not (at in known or at in doubts or header[at] in expected)
    ]

    errors = _ragged(grid, [len(row) for _, row in body], numbers, max(known), titles)
    _mark_summaries(next(iter(cells.values())), numbers, errors)
    sound = {at: _blank(cells[at], errors) for at in known}  # shifted cells are no evidence of a decimal mark
    values = read_cells(sound, known, {at: columns[known[at]] for at in known}, grid.separator)
    merged: dict[str, list[Any]] = {}
    for at, column in values.items():
        merged[known[at]] = _merge(merged[known[at]], column, known[at]) if known[at] in merged else column
        _move_unclear(merged[known[at]], titles[at], numbers, errors)
    return Table(
        given={titles[at]: column for at, column in cells.items()},
        rows=[
            {key: value for key, value in zip(merged, row, strict=True) if value != ""}
            for row in zip(*merged.values(), strict=True)
        ],
        row_numbers=numbers,
        errors=errors,
        warnings=[*grid.warnings, *doubts.values(), *([f"Columns not used: {', '.join(unused)}."] if unused else [])],
        doubtful=bool(doubts),
    )


def _is_a_result(name: str, cells: Sequence[object]) -> bool:
    """In a log book, a loss is a number that the run reached, and machines may be a count: neither is our setting."""
    return name in ("loss", "objective", "machines") and any(readings(text_of(cell)) for cell in cells)


def _grid(source: Any, name: str, headers: Headers) -> Grid:
    if hasattr(source, "columns") and hasattr(source, "reset_index"):
        return _frame_grid(source, name, headers)
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise InputError(f"{name}: cannot read a {type(source).__name__}. Give a file's path or a DataFrame.")
    data = read_bytes(source) if isinstance(source, str | os.PathLike) else bytes(source)
    check_size(len(data), MAX_FILE_BYTES, name)
    if data.startswith(b"PK\x03\x04"):
        return workbook_grid(data, name, headers)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{name}: an old .xls workbook, or one with a password. Save it as plain xlsx or CSV.")
    return text_grid(decode(data, name), name, headers)


def _frame_grid(frame: pd.DataFrame, name: str, headers: Headers) -> Grid:
    check_shape(name, rows=len(frame), columns=len(frame.columns))
    if any(frame.index.names):  # a named index holds data
        frame = frame.reset_index(allow_duplicates=True)
    if not headers.count(list(frame.columns)):
        raise no_header(name, headers)
    rows = enumerate(zip(*(_objects(column) for _, column in frame.items()), strict=True), 1)
    return Grid(list(frame.columns), [row for row in rows if any(map(text_of, row[1]))])


def _objects(column: pd.Series[Any]) -> list[Any]:
    """A column as Python objects, with None for every kind of missing value."""
    objects = column.to_numpy(dtype=object, copy=True)
    objects[column.isna().to_numpy()] = None
    return objects.tolist()


def _repeats_header(cells: Sequence[object], header: Sequence[object]) -> bool:
    """Files that were joined end to end have the header again."""
    if text_of(cells[0]) != text_of(header[0]):
        return False
    return all(text_of(cell) == text_of(title) for cell, title in zip_longest(cells, header))


def _titles(header: Mapping[int, object]) -> dict[int, str]:
    """Each column's header as given, made up where there is none and numbered where it repeats."""
    titles: dict[int, str] = {}
    for at, cell in header.items():
        title = first = str(cell) if text_of(cell) else f"column {at + 1}"
        copy = 1
        while title in titles.values():
            copy += 1
            title = f"{first} ({copy})"
        titles[at] = title
    return titles


def _ragged(grid: Grid, lengths: list[int], numbers: list[int], last_known: int, titles: dict[int, str]) -> list[str]:
    """An error for each line of text whose cells may have slipped into other columns; '' for the rest."""
    errors = [""] * len(lengths)
    if not grid.separator:
        return errors
    width = len(grid.header)
    spilled = {number for number, cells in grid.rows if len(cells) > width and any(map(text_of, cells[width:]))}
    longest = max(width, Counter(lengths).most_common(1)[0][0])  # most lines may end in a separator
    for row, (length, number) in enumerate(zip(lengths, numbers, strict=True)):
        if length <= last_known:
            where = f"Row {number} ends before column {shown(titles[last_known].strip())}"
            errors[row] = f"{where}: it has {length} of {width} cells. Add a {grid.separator!r} for each empty cell."
        elif length > longest or number in spilled:
            remedy = f"Remove the extra ones, or put quotes around a cell that holds a {grid.separator!r}."
            errors[row] = f"Row {number} has {length} cells, but the header has {width} columns. {remedy}"
    return errors


def _mark_summaries(first_column: Sequence[object], numbers: list[int], errors: list[str]) -> None:
    """A spreadsheet's row of totals would otherwise pass for one more run."""
    for row, cell in enumerate(first_column):
        if isinstance(cell, str) and cell.strip(" :").lower() in _SUMMARIES:
            errors[row] = f"Row {numbers[row]} starts with {shown(cell)}, so it sums up other rows. Remove it."


def _blank(cells: Sequence[object], errors: list[str]) -> Sequence[object]:
    return [None if error else cell for cell, error in zip(cells, errors, strict=True)] if any(errors) else cells


def _merge(first: list[Any], second: list[Any], name: str) -> list[Any]:
    """Two columns for one setting: whichever is filled in, if they do not disagree."""

    def one(a: Any, b: Any) -> Any:
        if a == "" or isinstance(b, Unclear):
            return b
        if b == "" or str(a).casefold() == str(b).casefold():
            return a
        return Unclear(f"{shown(b)} here, but an earlier column gives {name} as {shown(a)}. Keep one of them.")

    return list(map(one, first, second))


def _move_unclear(column: list[Any], title: str, numbers: list[int], errors: list[str]) -> None:
    """Empty a column's unclear cells, and say why in `errors`."""
    if Unclear in set(map(type, column)):
        for row, cell in enumerate(column):
            if isinstance(cell, Unclear):
                errors[row] = errors[row] or f"Row {numbers[row]}, column {shown(title.strip())}: {cell.reason}"
                column[row] = ""


def read_gpus(source: Any) -> list[GPU]:
    """The cards of a CSV, TSV or xlsx file, or a DataFrame. An empty cell means that the card lacks the figure."""
    table = read_table(
        source, {name: declared.kind for name, declared in settings_of(GPU).items()}, aliases={"gpu": "name"}
    )
    for warning in table.warnings:
        warnings.warn(warning, stacklevel=2)
    gpus: dict[str, GPU] = {}
    for number, row, error in zip(table.row_numbers, table.rows, table.errors, strict=True):
        if error:
            raise InputError(f"GPU table: {error}")
        with refused_in(f"GPU table, row {number}"):
            if "name" not in row:
                raise InputError("name: missing. Give each card a name.")
            gpu = GPU(**row)  # type: ignore[arg-type]
            if gpus.setdefault(squeezed(gpu.name), gpu) != gpu:
                raise InputError(f"name: {shown(gpu.name)} stands twice, with different figures. Rename one.")
    return list(gpus.values())


def own_gpus(gpus: Any) -> Sequence[GPU]:
    """A user's cards, from a table or a list."""
    if gpus is None:
        return ()
    if isinstance(gpus, int | range) or (isinstance(gpus, list | tuple) and any(isinstance(n, int) for n in gpus)):
        raise InputError(f"gpus: {shown(gpus)} is not a table of your own cards. For a count, use gpus_per_node.")
    return gpus if isinstance(gpus, list | tuple) and all(isinstance(gpu, GPU) for gpu in gpus) else read_gpus(gpus)


# CSV in which missing values are empty, and nothing runs as a formula when a spreadsheet opens it.

CHUNK_ROWS = 20_000


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """Rows with a column for each of their keys. This needs no pandas."""
    titles = list(dict.fromkeys(title for row in rows for title in row))
    return _lines([map(_cell, titles), *([_cell(row.get(title)) for title in titles] for row in rows)])


def csv_chunks(frame: pd.DataFrame) -> Iterator[str]:
    """A DataFrame some rows at a time: as one text, it would take many times its own memory."""
    yield _lines([map(_cell, frame.columns)])
    for start in with_progress(range(0, len(frame), CHUNK_ROWS), "Writing"):
        columns = [_cells(column) for _, column in frame.iloc[start : start + CHUNK_ROWS].items()]
        yield "\n".join(map(",".join, zip(*columns, strict=True))) + "\n"


def _cells(column: pd.Series[Any]) -> list[str]:
    """Each distinct value is formatted and quoted once. A missing one has the code -1."""
    codes, values = (column.map(str, na_action="ignore") if column.dtype == object else column).factorize()
    texts = map(str if values.dtype.kind in "fiub" else _quoted, values.tolist())
    return np.array([*texts, ""], dtype=object)[codes].tolist()


def _quoted(value: object) -> str:
    return _lines([[_cell(value), ""]]).removesuffix(",\n")  # alone in a row, an empty cell would be quoted


def _lines(rows: Iterable[Iterable[str]]) -> str:
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows(rows)
    return out.getvalue()


def _cell(value: object) -> str:
    """A leading apostrophe makes a spreadsheet show a cell as text. A signed number needs none."""
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return ""
    text = printable(str(value).replace("\r\n", "\n").replace("\r", "\n"))
    runs = text.startswith("\t") or text.lstrip().startswith(("=", "+", "-", "@"))
    return "'" + text if runs and not readings(text.strip(" ")) else text
