"""CSV in which missing values are empty, and nothing runs as a formula when a spreadsheet opens it."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gpumodel.errors import printable
from gpumodel.readers.cells import readings
from gpumodel.readers.progress import with_progress

if TYPE_CHECKING:
    import pandas as pd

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
