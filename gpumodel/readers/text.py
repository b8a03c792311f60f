"""Users' files, uploads and pasted text as bytes, text and JSON, whatever program saved them."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from gpumodel.errors import InputError, shown

FilePath = str | os.PathLike[str]

MAX_FILE_BYTES = 100_000_000
MAX_JSON_BYTES = 10_000_000
MAX_JSON_DEPTH = 32
MAX_DIGITS = 40

_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,20}[A-Za-z]|(?:\^\[|\\e|\\033|\\x1b|[\u241b\ufffd])?\[[0-9;]{1,20}m")


def label(name: object) -> str:
    """A file's name as a message starts with it: on one line, and with its end kept if it is long."""
    text = "".join(char if char.isprintable() else "?" for char in str(name)[-201:])
    return text if len(text) <= 200 else "..." + text[-197:]


def check_size(size: int, limit: int, name: str) -> None:
    if size > limit:
        raise InputError(f"{label(name)}: larger than the limit of {limit / 1e6:g} MB. Give a smaller file.")


def as_text(data: bytes) -> str:
    """Bytes as text with \\n newlines: in the encoding of their byte-order mark, or else UTF-8 or Windows-1252."""
    from bs4 import UnicodeDammit

    if not data.strip(b"\0\xbb\xbf\xef\xfe\xff"):  # empty, but for a byte-order mark
        return ""
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup or ""
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def decode(data: bytes, name: str) -> str:
    """The text of a file, which is refused if it is too large or is no text."""
    check_size(len(data), MAX_FILE_BYTES, name)
    text = as_text(data).replace("\ufeff", "").rstrip("\x00\x1a")  # joined files have a mark each; DOS ended with ^Z
    if "\x00" in text:
        raise InputError(f"{label(name)}: not a text file, or a damaged one. Save it as UTF-8 text.")
    return text


def terminal_lines(text: str) -> list[str]:
    """The lines of a program's output, without colour codes (also those whose escape character a paste has lost)."""
    check_size(len(text), MAX_FILE_BYTES, "The text")
    return _COLOUR.sub("", text.replace("\ufeff", "")).splitlines()


def read_bytes(path: FilePath, limit: int = MAX_FILE_BYTES) -> bytes:
    """A file's content. One above `limit` bytes is refused unread."""
    name = label(path)
    try:
        file = Path(path).expanduser()
        if file.is_dir():
            raise InputError(f"{name or shown(name)}: a folder, not a file. Name a file in it.")
        check_size(file.stat().st_size, limit, name)
        with file.open("rb") as stream:
            data = stream.read(limit + 1)  # a pipe states no size
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{name}: no such file. Check the name and the folder.") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{name}: cannot be read ({reason_of(error)}). Check the name and its permissions.") from None
    check_size(len(data), limit, name)
    return data


def read_json(path: FilePath) -> dict[str, Any]:
    return parse_json(decode(read_bytes(path, MAX_JSON_BYTES), str(path)), str(path))


def parse_json(text: str, name: str, infinity: bool = False) -> dict[str, Any]:
    """A JSON object whose keys have one value each, and whose numbers are all finite unless `infinity` is allowed."""
    check_size(len(text), MAX_JSON_BYTES, name)
    name = label(name)
    if _depth(text) > MAX_JSON_DEPTH:
        raise InputError(f"{name}: nested more than {MAX_JSON_DEPTH} levels deep. Check that it is the right file.")
    try:
        value = json.loads(
            text.lstrip("\ufeff"),
            parse_int=lambda digits: int(_finite(digits)),
            parse_float=lambda digits: float(_finite(digits)),
            parse_constant=float if infinity else _finite,
            object_pairs_hook=_object,
        )
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{name}: not valid JSON at {where} ({error.msg}). Correct it there.") from None
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f'{name}: not a JSON object. It must look like {{"name": value, ...}}.')
    return value


def _finite(digits: str) -> str:
    if len(digits) > MAX_DIGITS or not math.isfinite(float(digits)):
        raise InputError(f"{shown(digits)} is not a finite number of at most {MAX_DIGITS} digits. Replace it.")
    return digits


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise InputError(f"the key {shown(key)} is given twice, with different values. Keep one.")
        result[key] = value
    return result


def _depth(text: str) -> int:
    """Counted before parsing: in a browser the parser's recursion would end Python, and raise nothing."""
    brackets = re.sub(r'"(?:[^"\\]++|\\.)*+"?|[^][{}"]+', "", text)
    return max(itertools.accumulate(1 if bracket in "[{" else -1 for bracket in brackets), default=0)


def reason_of(error: Exception) -> str:
    return label(getattr(error, "strerror", None) or error)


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
