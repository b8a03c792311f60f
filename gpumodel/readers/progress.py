"""A progress bar for work that turns out to be long."""

from __future__ import annotations

from collections.abc import Iterable, Sized
from typing import TypeVar

T = TypeVar("T")


def with_progress(items: Iterable[T], doing: str) -> Iterable[T]:
    """`items`, with a bar on standard error once they have taken two seconds."""
    if isinstance(items, Sized) and len(items) <= 1:
        return items
    from tqdm import tqdm

    layout = "{l_bar}{bar}| {elapsed}<{remaining}" if isinstance(items, Sized) else "{desc}: {n:,} [{elapsed}]"
    return tqdm(items, desc=doing, bar_format=layout, delay=2, leave=False)
