"""A scenario file's content as the fragment of an address: `v1.`, then its JSON under zlib, in URL-safe base64."""

from __future__ import annotations

import base64
import json
import re
import zlib
from typing import Any

from gpumodel.errors import InputError, refused_in
from gpumodel.readers.saved import check_version

VERSION = 1
MAX_CHARACTERS = 100_000
MAX_BYTES = 1_000_000  # unpacked

_TOO_LARGE = "Send the scenario as a file instead: Share saves one."


def fragment_of(state: dict[str, Any]) -> str:
    """What follows the # in a link to this content of a scenario file."""
    content = json.dumps(state, separators=(",", ":")).encode()
    fragment = f"v{VERSION}." + base64.urlsafe_b64encode(zlib.compress(content, 9)).decode().rstrip("=")
    if len(content) > MAX_BYTES or len(fragment) > MAX_CHARACTERS:
        raise InputError(f"This scenario is too large for a link. {_TOO_LARGE}")
    return fragment


def content_of(fragment: str) -> bytes:
    """The scenario file in a link. zlib's checksum tells if a character was lost or changed."""
    too_large = InputError(f"The link is too large to open. {_TOO_LARGE}")
    damaged = InputError("The link is damaged or cut short. Ask for it again, and copy all of it.")
    if len(fragment) > MAX_CHARACTERS:
        raise too_large
    if not (parts := re.fullmatch(r"v([1-9][0-9]{0,5})\.(.*)", fragment)):
        raise damaged
    with refused_in("The link"):
        check_version(int(parts[1]), VERSION)
    unpacker = zlib.decompressobj()
    try:
        content = unpacker.decompress(base64.urlsafe_b64decode(parts[2] + "=="), MAX_BYTES + 1)
    except (ValueError, zlib.error):
        raise damaged from None
    if len(content) > MAX_BYTES:
        raise too_large
    if not unpacker.eof:
        raise damaged
    return content
