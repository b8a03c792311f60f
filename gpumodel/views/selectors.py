"""Numbers as people type them, and the lessons' sliders and lists, which take such numbers between their stops."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import ipywidgets

from gpumodel.errors import InputError, shown

BEYOND = 10  # a typed number may be this many times smaller or larger than a slider's ends
_NUMBER = re.compile(r"\$? ?((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?) ?([kmbt%]?)(?: ?(?:gbe|g|x|usd|tokens))?")


def typed_number(text: str, thousand: int = 1000) -> float | None:
    """What '4,096', '2,5', '$620', '2B', '10GbE' or '25%' says. In a length, where 4k is 4,096, `thousand` is 1024."""
    text = text.strip().lower()
    if re.match(r"\$? ?[1-9]\d{0,2}([,_ ]\d{3})+(?![\d,])", text):
        text = re.sub(r"(?<=\d)[,_ ](?=\d)", "", text)
    if len(text) > 40 or not (found := _NUMBER.fullmatch(text.replace(",", "."))):
        return None
    scale = {"": 1, "%": 0.01, "k": thousand, "m": thousand**2, "b": 1e9, "t": 1e12}[found[2]]
    return float(f"{float(found[1]) * scale:.15g}")


def selector(kind: Any, label: str, values: Iterable[Any] | Mapping[str, Any], value: Any) -> Any:
    options = list(values.items() if isinstance(values, Mapping) else values)
    if any(option is None for option in (values.values() if isinstance(values, Mapping) else options)):
        raise InputError(f"{label}: an option is None, which ipywidgets reads as no choice. Use a word such as 'any'.")
    control = kind(description=label, options=options)
    if value in options_of(control).values():
        control.value = value
    elif isinstance(value, int | float) and (stops := _stops(control)):
        _add_stop(control, _label(value * _scale(control), stops), value)
    elif value is not None:
        raise _not_offered(control, value)
    return control


def options_of(control: ipywidgets.ValueWidget) -> dict[str, Any]:
    pairs = (one if isinstance(one, tuple | list) and len(one) == 2 else (one, one) for one in control.options)
    return {str(label): value for label, value in pairs}


def _stops(control: ipywidgets.ValueWidget) -> dict[str, float]:
    """The labels that are numbers, and the number that each says."""
    said = {label: typed_number(label) for label in options_of(control)}
    return {label: number for label, number in said.items() if number is not None}


def _scale(control: ipywidgets.ValueWidget) -> float:
    """What the labels say over the values behind them, as when a label counts tokens and its value samples."""
    label, number = max(_stops(control).items(), key=lambda stop: stop[1])
    value = options_of(control)[label]
    return number / float(value) if isinstance(value, numbers.Real) and value else 1.0


def _label(number: float, stops: Mapping[str, float]) -> str:
    return f"{100 * number:.10g}%" if next(iter(stops)).endswith("%") else f"{number:,.10g}"


def _add_stop(control: ipywidgets.ValueWidget, label: str, value: Any) -> None:
    stops, options = _stops(control), options_of(control) | {label: value}
    words = [one for one in options.items() if one[0] not in stops and one[0] != label]
    rising = sorted((one for one in options.items() if one not in words), key=lambda one: typed_number(one[0]) or 0)
    control.options = words + rising
    control.value = value


def _not_offered(control: ipywidgets.ValueWidget, value: Any) -> InputError:
    return InputError(f"{control.description}: {shown(value)} is not offered. Use {', '.join(options_of(control))}.")


def choose(control: ipywidgets.ValueWidget, text: str) -> None:
    """Take an option by its label. A slider over numbers also takes one between its stops, or somewhat beyond."""
    options, stops = options_of(control), _stops(control)
    by_label = {label.lower(): value for label, value in options.items()}
    if text in options or text.strip().lower() in by_label:
        control.value = options[text] if text in options else by_label[text.strip().lower()]
    elif stops:
        _choose_number(control, text, stops)
    else:
        raise _not_offered(control, text)


def _choose_number(control: ipywidgets.ValueWidget, text: str, stops: Mapping[str, float]) -> None:
    options, scale, rising = options_of(control), _scale(control), sorted(stops.values())
    is_share, whole = next(iter(stops)).endswith("%"), all(isinstance(options[label], int) for label in stops)
    lists_all = is_share or all(after - before == 1 for before, after in pairwise(rising))
    least, most = (rising[0], rising[-1]) if lists_all else (rising[0] / BEYOND, rising[-1] * BEYOND)
    least = math.ceil(least / scale) * scale if whole else least
    bare = text.strip().removesuffix(control.description.partition("(")[2].rstrip(")"))  # without the label's unit
    doubles = not any(number % 2**5 for number in rising[-2:]) and rising[-1] % 5 > 0  # 4k is then 4,096
    number = typed_number(bare.rstrip("%") + "%" * is_share, 1024 if doubles else 1000)
    if number is None or not least <= number <= most or (whole and number % scale):
        kind = "a number" if not whole else "a whole number" if scale == 1 else f"a multiple of {scale:,g}"
        allowed = f"{kind} from {_label(least, stops)} to {_label(most, stops)}"
        raise InputError(f"{control.description}: {shown(text)} is not allowed. Use {allowed}.")
    if listed := [label for label in stops if stops[label] == number]:
        control.value = options[listed[0]]
    elif isinstance(options[next(iter(stops))], str):  # the options are texts such as '1B'
        _add_stop(control, bare, f"{number:.15g}")
    else:
        _add_stop(control, _label(number, stops), int(number / scale) if whole else number / scale)
