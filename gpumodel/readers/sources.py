"""A path, pasted text or an upload, as bytes with a name."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

from gpumodel.errors import InputError, shown
from gpumodel.readers.text import label, read_bytes


class Named(NamedTuple):
    """A file's content, and what messages call it."""

    name: str
    content: Any  # bytes, text, or a DataFrame
    folder: Path | None = None  # where it lies, if it was read from the disk


def named(source: Any, argument: str, limit: int) -> Named:
    """A single line of text is a path, unless it is plainly a line of JSON or of a log and no file has that name."""
    if isinstance(source, Named):
        text = isinstance(source.content, str)
        content = source.content.encode("utf-8", errors="replace") if text else bytes(source.content)
        return Named(label(source.name), content, source.folder)
    if isinstance(source, bytes | bytearray | memoryview):
        return Named("The file", bytes(source))
    pasted = isinstance(source, str) and (len(source.splitlines()) != 1 or any(mark in source for mark in "{|\n"))
    if pasted and not os.path.isfile(os.path.expanduser(source[:5000])):  # noqa: PTH111, PTH113  (they take any text)
        return named(Named("The text", source), argument, limit)
    if isinstance(source, str | os.PathLike):
        return Named(label(source), read_bytes(source, limit), Path(source).expanduser().parent)
    raise InputError(f"{argument}: cannot read {shown(source)}. Give a path, text or bytes.")
