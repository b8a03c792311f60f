"""Small pieces of text that several views share."""

from __future__ import annotations

import base64
import html
import re


def with_code(text: str) -> str:
    """Plain text as HTML, with `commands` set as code."""
    return re.sub("`([^`]+)`", r"<code>\1</code>", html.escape(text))


def data_url(kind: str, content: bytes) -> str:
    """An address that holds its file, so that the browser needs no request."""
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
