"""A setting in the words of whoever asks: Python's keyword, the command line's flag, or any other naming function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gpumodel.inputs.machines import Machines
from gpumodel.reports.words import listed

Naming = Callable[[str, Any], str]
"""Words for a setting with a value, or for the setting alone if the value is None."""


def value_words(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Machines):  # it has spaces and semicolons
        return f'"{value}"'
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def keyword(name: str, value: Any = None) -> str:
    """micro_batch=4"""
    return name if value is None else f"{name}={value if isinstance(value, bool) else value_words(value)}"


def flag(name: str, value: Any = None) -> str:
    """--micro-batch 4"""
    return f"--{name.replace('_', '-')}" + ("" if value is None else f" {value_words(value)}")


def names_words(names: Iterable[str], naming: Naming = keyword) -> str:
    """Several settings, without values."""
    return listed(naming(name, None) for name in names)


def settings_words(settings: Mapping[str, Any], naming: Naming = keyword) -> str:
    """Several settings, as they would be typed."""
    return (" " if naming is flag else ", ").join(naming(name, value) for name, value in settings.items())
