"""How a setting is declared and checked.

A setting is a dataclass field made by `setting`. Its name is also its table column, sweep axis and command-line flag.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import numbers
import re
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from gpumodel.errors import InputError, printable, shown
from gpumodel.inputs.other_names import setting_suggestion

T = TypeVar("T")

_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_UNITS = {  # by the end of a setting's name. Case matters: Gb/s is an eighth of GB/s.
    "_gb_s": ("GB/s",),
    "_gbps_per_node": ("Gbit/s", "Gb/s", "Gbps"),
    "_gib": ("GiB",),
    "_tflops": ("TFLOPS", "TFLOP/s"),
    "_time_s": ("s",),
    "_w": ("W",),
}
YES, NO = "yes|y|true|on", "no|n|false|off"
_ROLLOUT_METHODS = "(dr)?grpo|gspo|dapo|ppo|rloo|rl(hf|vr)?"


def squeezed(text: str) -> str:
    """Text without case, spaces or punctuation, for matching names as people type them."""
    return re.sub(r"[\W_]", "", text.lower())


def parse_count(text: str) -> float | None:
    """'8B', '124 M', '7 billion' or '7e9' as a number; None for other text."""
    short = re.sub(r"(?<=[mbt])r?illion$", "", text.strip().lower())
    match = re.fullmatch(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})(e\+?\d{1,2})? ?([kmbt]?)", short)
    return round(float(match[1] + (match[2] or "")) * _SUFFIXES.get(match[3], 1), 3) if match else None


def _ungrouped(text: str) -> str:
    """'2,097,152' as '2097152'. A single comma stays, since it could be a decimal one."""
    return text.replace(",", "") if re.fullmatch(r"\d{1,3}(,\d{3}){2,}", text.strip()) else text


@functools.cache
def _units_of(name: str) -> tuple[str, ...]:
    return next((units for end, units in _UNITS.items() if name.endswith(end)), ())


def _in_seconds(text: str) -> str:
    """A step's time as logs print it and people type it: '1.9s/it', '2 it/s', '340 ms', '1 min 5 s' or '1:05'."""
    typed, figure = text.strip().lower(), r"(\d{1,9}(?:\.\d{1,9})?(?:e[+-]?\d{1,2})?|\.\d{1,9})"
    if rate := re.fullmatch(rf"{figure} ?(?:it|iter|step)s?/s(?:ec)?", typed):
        return repr(float(rate[1]) and 1 / float(rate[1]))
    typed = re.sub(r" ?(/|per) ?(it|iter|iteration|step)$", "", typed)
    if found := re.fullmatch(rf"{figure} ?ms", typed):
        return repr(float(found[1]) / 1e3)
    clock = re.fullmatch(r"(\d{1,3}):([0-5]\d)", typed)
    found = clock or re.fullmatch(rf"(?:{figure} ?m(?:in|inute)?s? ?)?(?:{figure} ?s(?:ecs?|econds?)?)?", typed)
    return repr(60 * float(found[1] or 0) + float(found[2] or 0)) if found and typed else text


def without_unit(name: str, text: str) -> str:
    """'5 GB/s' as '5', if that is the unit of the setting `name`. Any other text stays as it is."""
    if name.endswith("_time_s"):
        return _in_seconds(text)
    for unit in _units_of(name):
        if text.endswith(unit):
            return text.removesuffix(unit).rstrip()
    return text


@dataclasses.dataclass(frozen=True)
class Setting:
    """What one setting accepts."""

    kind: type  # int, float, bool or str
    help: str
    choices: tuple[Any, ...] = ()
    least: float = 1
    most: float = 1e9
    spellings: tuple[tuple[str, str], ...] = ()  # a choice, and a pattern for its other names once squeezed

    def described(self) -> str:
        """The help, with the choices after its first sentence."""
        what, dot, rest = self.help.partition(". ")
        return what + (f": {', '.join(map(str, self.choices))}" if self.choices else "") + dot + rest

    def check(self, name: str, value: Any) -> Any:
        """`value` in its standard form, or an InputError that names the field."""
        if self.kind is bool:
            return _check_flag(name, value)
        if self.kind is str:
            return self._check_word(name, value)
        if isinstance(value, np.ndarray | list | tuple | range):
            return self._check_numbers(name, value)
        return self._check_number(name, value)

    def _check_word(self, name: str, value: Any) -> Any:
        if not self.choices:
            return printable(value) if isinstance(value, str) else value
        if isinstance(value, str) and value in self.choices:
            return value
        word = squeezed(str(value))
        others = {"none": NO, **dict(self.spellings)}
        for choice in self.choices:
            if squeezed(choice) == word or (choice in others and re.fullmatch(others[choice], word)):
                return choice
        if name in ("objective", "finetune") and re.fullmatch(_ROLLOUT_METHODS, word):
            raise InputError(
                f"{name}: {shown(value)} is reinforcement learning, which generates its own samples. Such a job is "
                "not modelled. `gpumodel infer` times its rollouts."
            )
        raise InputError(f"{name}: {shown(value)} is not known. Use one of {', '.join(self.choices)}.")

    def _check_number(self, name: str, value: Any) -> float:
        number = value
        if isinstance(value, str):
            try:
                number = float(without_unit(name, value))
            except ValueError:  # "2k" tokens could be 2,000 or 2,048, so only huge counts take a suffix
                number = parse_count(_ungrouped(value)) if self.most > 1e12 else None
                if number is None and name.endswith("_len") and (short := re.fullmatch(r"(\d{1,5}) ?[kK]", value)):
                    either = f"{int(short[1]) * 1024} or {int(short[1]) * 1000}"
                    raise InputError(f"{name}: {shown(value)} could be {either}. Give the whole number.") from None
        if (
            not isinstance(number, numbers.Real)
            or isinstance(number, bool)
            or not self.least <= number <= self.most  # type: ignore[operator]
            or (self.kind is int and number % 1 != 0)
            or (self.choices and number not in self.choices)
        ):
            raise InputError(f"{name}: {shown(value)} is not allowed. Use {self._allowed(name)}.")
        return self.kind(number)

    def _check_numbers(self, name: str, values: Any) -> Any:
        if isinstance(values, np.ndarray) and values.ndim == 0:
            return self._check_number(name, values.item())
        if len(values) == 0:
            raise InputError(f"{name}: the list is empty. Give at least one value.")
        if not isinstance(values, np.ndarray) or values.dtype.kind not in "iuf":
            return np.array([self._check_number(name, value) for value in values], dtype=float)
        good = (values >= self.least) & (values <= self.most)
        if self.kind is int:
            good &= values == np.floor(values)
        if self.choices:
            good &= np.isin(values, self.choices)
        if not good.all():
            self._check_number(name, values[~good].flat[0].item())
        return np.array(values, dtype=float)  # a plain array, whatever subclass was given

    def _allowed(self, name: str) -> str:
        if self.choices:
            return " or ".join(map(str, self.choices))
        if self.most > 1e12 and self.least >= 1:
            return f"a count such as 2M or 10B, from {self.least:g} to {self.most:g}"
        if self.kind is int:
            return f"a whole number from {self.least:,.0f} to {self.most:,.0f}"
        unit = f", in {_units_of(name)[0]}" if _units_of(name) else ""
        return f"a number from {self.least:g} to {self.most:g}{unit}"


def _check_flag(name: str, value: Any) -> bool:
    word = str(value).strip().lower().removesuffix(".0")
    if re.fullmatch(f"{YES}|1", word):
        return True
    if re.fullmatch(f"{NO}|0", word):
        return False
    raise InputError(f"{name}: {shown(value)} is not allowed. Use yes or no.")


def setting(default: Any, kind: type, help: str, **limits: Any) -> Any:
    """A dataclass field that is a setting. A default of None means 'not stated'."""
    return dataclasses.field(default=default, metadata={"setting": Setting(kind, help, **limits)})


def choice(default: str | None, help: str, choices: Iterable[str], spellings: Mapping[str, str] | None = None) -> Any:
    return setting(
        default,
        str,
        help,
        choices=tuple(choices),
        spellings=tuple((name, pattern) for name, pattern in (spellings or {}).items() if pattern),
    )


def settings_of(owner: Any) -> dict[str, Setting]:
    """The settings that a settings class, or one of its records, declares, by name."""
    return owner._settings


def check_settings(record: Any) -> None:
    """Check each setting of a frozen dataclass and put it in standard form. None takes the default."""
    values, kind, declared = vars(record), type(record), settings_of(record)
    for name in values.pop("_changes", declared):  # `changed` names the only ones that are new
        default = getattr(kind, name)
        if values[name] is not default:
            values[name] = default if values[name] is None else declared[name].check(name, values[name])


def name_and_value(text: str) -> tuple[str, str]:
    """'seq-len = 512' as ('seq_len', '512')."""
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"{shown(text)} is not NAME=VALUE, such as bus_gb_s=15. Write numbers without commas.")
    return name.strip().replace("-", "_"), value.strip()


def refuse_unknown(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            near = setting_suggestion(name, known) or " See docs/settings.md."
            raise InputError(f"{shown(name)} is not a setting.{near}")


@typing.dataclass_transform(frozen_default=True)
def settings_class(kw_only: bool = False, repr: bool = True) -> Callable[[type[T]], type[T]]:
    """A frozen dataclass of settings. It lists them in its help, and answers a mistyped one with a suggestion."""

    def decorate(plain: type[T]) -> type[T]:
        cls: Any = dataclasses.dataclass(frozen=True, kw_only=kw_only, repr=repr)(plain)
        generated, names = cls.__init__, {field.name for field in dataclasses.fields(cls)}

        @functools.wraps(generated)
        def initialise(self: Any, *args: Any, **keywords: Any) -> None:
            refuse_unknown(keywords, names)
            generated(self, *args, **keywords)
            if hasattr(cls, "_given") and len(keywords) < len(names):  # dataclasses.replace passes every field
                vars(self)["_given"] = frozenset(name for name, value in keywords.items() if value is not None)

        initialise.__annotations__ = generated.__annotations__ = {}  # the help says more than "Array" does
        cls.__init__ = initialise
        cls._settings = {field.name: field.metadata["setting"] for field in dataclasses.fields(cls) if field.metadata}
        lines = [f"{name}: {declared.described()}" for name, declared in settings_of(cls).items()]
        cls.__doc__ = "\n".join([inspect.cleandoc(cls.__doc__), "", *lines])
        return cls

    return decorate


@functools.cache
def _defaults_of(kind: Any) -> dict[str, Any]:
    return {name: getattr(kind, name) for name in settings_of(kind)}


def stated(record: Any) -> dict[str, Any]:
    """The settings that the user chose: those given by name, and any others that are not at their defaults."""
    values, given = vars(record), getattr(record, "_given", ())
    return {
        name: value
        for name, default in _defaults_of(record.__class__).items()
        if (value := values[name]) is not default or name in given
        if name in given or isinstance(value, np.ndarray) or value != default
    }


def changed(record: T, settings: Mapping[str, Any]) -> T:
    """`record` with those of `settings` that are its own. They count as stated, unless they are None."""
    old: Any = record
    own = settings_of(old)
    changes = {name: value for name, value in settings.items() if name in own}
    if not changes:
        return record
    new = object.__new__(type(old))  # as dataclasses.replace would, but without checking every other setting again
    vars(new).update(vars(old), **changes, _changes=changes)  # so a settings class must have no cached property
    new.__post_init__()
    if hasattr(old, "_given"):
        vars(new)["_given"] = frozenset(name for name in (*old._given, *changes) if changes.get(name, True) is not None)
    return new
