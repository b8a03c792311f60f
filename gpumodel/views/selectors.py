"""The lessons' sliders and lists: their options, and the values between them that a reader types."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import ipywidgets

from gpumodel.errors import InputError, shown
from gpumodel.views.controls import ungrouped


def selector(kind: Any, label: str, values: Iterable[Any] | Mapping[str, Any], value: Any) -> Any:
    options = list(values.items() if isinstance(values, Mapping) else values)
    if any(option is None for option in (values.values() if isinstance(values, Mapping) else options)):
        raise InputError(f"{label}: an option is None, which ipywidgets reads as no choice. Use a word such as 'any'.")
    control = kind(description=label, options=options)
    if value in options_of(control).values():
        control.value = value
    elif isinstance(value, int | float) and (stops := _stops(control)):
        _add_stop(control, f"{100 * value:.10g}%" if next(iter(stops)).endswith("%") else f"{value:,.10g}", value)
    elif value is not None:
        raise _not_offered(control, value)
    return control


def options_of(control: ipywidgets.ValueWidget) -> dict[str, Any]:
    pairs = (one if isinstance(one, tuple | list) and len(one) == 2 else (one, one) for one in control.options)
    return {str(label): value for label, value in pairs}


def _stops(control: ipywidgets.ValueWidget) -> dict[str, Any]:
    """The options that are numbers, and are labelled as such."""
    return {label: value for label, value in options_of(control).items() if _says(label, value)}


def _says(label: str, value: Any) -> bool:
    number = _number(label)
    return number is not None and isinstance(value, numbers.Real) and math.isclose(number, float(value))


def _number(text: str) -> float | None:
    """What '1,024' or '25%' says. A comma that may be a decimal one makes it no number."""
    with contextlib.suppress(ValueError):
        return float(text[:-1]) / 100 if text.endswith("%") else float(ungrouped(text))
    return None


def _add_stop(control: ipywidgets.ValueWidget, label: str, number: float) -> None:
    stops = _stops(control)
    if number not in stops.values():
        others = [option for option in options_of(control).items() if option[0] not in stops]
        control.options = [*others, *sorted([*stops.items(), (label, number)], key=lambda option: option[1])]
    control.value = number


def _not_offered(control: ipywidgets.ValueWidget, value: Any) -> InputError:
    return InputError(f"{control.description}: {shown(value)} is not offered. Use {', '.join(options_of(control))}.")


def choose(control: ipywidgets.ValueWidget, text: str) -> None:
    """Take an option by its label. A slider over numbers also takes one between its stops."""
    options, stops, typed = options_of(control), _stops(control), text.strip().lower()
    if text in options or typed in map(str.lower, options):
        control.value = options.get(text, {label.lower(): value for label, value in options.items()}.get(typed))
        return
    if not stops:
        raise _not_offered(control, text)
    first, last = min(stops, key=stops.__getitem__), max(stops, key=stops.__getitem__)
    whole = all(isinstance(value, int) for value in stops.values())
    label = typed.removesuffix("%") + "%" if last.endswith("%") else typed
    number = _number(label)
    if number is None or not stops[first] <= number <= stops[last] or (whole and number % 1):
        allowed = f"a {'whole ' * whole}number from {first} to {last}"
        raise InputError(f"{control.description}: {shown(text)} is not allowed. Use {allowed}.")
    _add_stop(control, label, int(number) if whole else number)
