"""A cache for conversions whose arguments may hold arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def remembered(convert: Callable[P, T]) -> Callable[P, T]:
    """A plan, a table or a slider asks again and again about one model or card. Arrays have no hash, so not those."""
    cached = functools.lru_cache(maxsize=256)(convert)

    @functools.wraps(convert)
    def remembering(*args: P.args, **keywords: P.kwargs) -> T:
        try:
            return cached(*args, **keywords)  # type: ignore[arg-type]
        except TypeError:
            return convert(*args, **keywords)

    return remembering
