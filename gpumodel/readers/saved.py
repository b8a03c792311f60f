"""The files that gpumodel saves: each states its format and version, and a write never loses anything.

What a file may hold is a `Form` of readers/schema.py, which is apart because pydantic is slow to import.
"""

from __future__ import annotations

import dataclasses
import errno
import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpumodel.errors import InputError, shown
from gpumodel.readers.text import FilePath, label, read_json, reason_of


@dataclasses.dataclass(frozen=True)
class FileKind:
    """One kind of saved JSON file, such as a rig."""

    noun: str  # what messages call it
    version: int  # the newest; every one from 1 up to it is read
    remedy: str  # a sentence that says how to get such a file

    @property
    def format(self) -> str:
        return f"gpumodel-{self.noun}"

    def stamped(self, fields: Mapping[str, Any], version: int | None = None) -> dict[str, Any]:
        """The content of a file with these fields."""
        return {"format": self.format, "version": version or self.version, **fields}

    def fields(self, content: Any) -> dict[str, Any]:
        """A file's content without its format and version, once both are found to be right."""
        if not isinstance(content, Mapping) or content.get("format") != self.format:
            raise InputError(f'not a {self.noun}: it lacks "format": "{self.format}". {self.remedy}')
        check_version(content.get("version"), self.version)
        return {key: value for key, value in content.items() if key not in ("format", "version")}

    def write(self, path: FilePath, text: str) -> None:
        """Write the file atomically. It may replace an earlier file of this kind, but no other."""
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"path: {shown(path)} is not allowed. Name the file to write the {self.noun} to.")
        file = os.path.expanduser(path)  # noqa: PTH111  (unlike Path, os.path takes any text)
        if os.path.isfile(file) and os.path.getsize(file):  # noqa: PTH113, PTH202
            try:
                self.fields(read_json(file))
            except InputError:
                problem = f"exists, and is no {self.noun} that this gpumodel reads"
                raise InputError(f"{label(path)}: {problem}. Choose another name, or move it.") from None
        write_atomic(path, text)


def check_version(found: Any, newest: int) -> None:
    """Refuse a format version that is not one of 1 to `newest`."""
    if isinstance(found, bool) or not isinstance(found, int | float) or found < 1 or found % 1:
        known = "1" if newest == 1 else f"1 to {newest}"
        raise InputError(f"version: {'missing' if found is None else shown(found) + ' is not allowed'}. Use {known}.")
    if found > newest:
        raise InputError(f"its format is version {shown(found)}, and this gpumodel reads {newest}. Upgrade gpumodel.")


def write_atomic(path: FilePath, text: str) -> None:
    """Write UTF-8 text. Whatever goes wrong, the file holds either all of its old content or all of the new."""
    data = text.encode("utf-8", errors="backslashreplace")
    try:
        file = Path(path).expanduser()
        if file.exists() and not file.is_file():  # a device or a pipe cannot be replaced; a folder fails here
            file.write_bytes(data)
        else:
            _replace(file.resolve(), data)
    except (OSError, ValueError, RuntimeError) as error:
        remedy = "Name a file in a folder that exists and that you may write to."
        raise InputError(f"{label(path)}: cannot be written ({reason_of(error)}). {remedy}") from None


def _replace(file: Path, data: bytes) -> None:
    if file.exists() and not os.access(file, os.W_OK):
        raise PermissionError(errno.EACCES, "the file is read-only")
    draft = file.with_name(f".gpumodel-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as stream:
            if file.exists():
                shutil.copymode(file, draft)
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def rounded(value: float, figures: int = 4) -> float:
    """To this many significant figures."""
    return float(f"{value:.{figures}g}")


def single(name: str, value: Any) -> Any:
    """`value`, unless it is several values."""
    if isinstance(value, list | tuple | range | dict) or getattr(value, "ndim", 0) != 0:
        raise InputError(f"{name}: {shown(value)} is not allowed here. Give a single value.")
    return value


def plain_fields(name: str, fields: Any, nested: tuple[str, ...] = ()) -> dict[str, Any]:
    """A JSON object in which only the `nested` keys hold several values."""
    if not isinstance(fields, Mapping):
        raise InputError(f'{name}: {shown(fields)} is not allowed. Use {{"name": value, ...}}.')
    if not isinstance(fields.get("name", ""), str):
        raise InputError(f"name: {shown(fields['name'])} is not allowed. Use text.")
    return {key: value if key in nested else single(label(key), value) for key, value in fields.items()}


def non_default(record: Any) -> dict[str, Any]:
    """The fields of a dataclass that differ from their defaults."""
    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: value for field, value in values if value != field.default}
