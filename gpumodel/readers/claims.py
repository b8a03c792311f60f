"""Claims as data: the TOML format of data/claims.toml, which users write too. docs/claims.md describes it."""

from __future__ import annotations

import dataclasses
import numbers
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any

from gpumodel.core.errors import InputError, shown, suggestion
from gpumodel.readers.text import FilePath, decode, label, read_bytes

VERSION = 1
MAX_BYTES = 1_000_000
MAX_ITEMS = 50  # checks in a claim, or values to solve over
COMPARISONS = ("about", "at_least", "at_most", "between", "equals")

_SHARED = ("scenario", "versus", "solve", "over")  # stated on a claim, they apply to each of its checks
_CHECK_FIELDS = ("label", "metric", *COMPARISONS, "measured")
_CLAIM_FIELDS = ("id", "title", "text", "source", "assumptions", "remark", "check")

Table = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Check:
    """One figure that a claim states: a metric of `scenario`, or its ratio to the same metric of `versus`."""

    label: str
    metric: str
    comparison: str
    figures: tuple[float, ...]  # one, or two for between
    scenario: Table
    versus: Table | None  # what differs in the second scenario
    solve: str | None  # a setting that the claim leaves open
    over: Sequence[Any] | Mapping[str, Table] | None  # its values, or named cases
    measured: tuple[str, ...]  # ids of published rows, or "id/id" for a ratio


@dataclasses.dataclass(frozen=True)
class Claim:
    id: int
    text: str
    source: str
    assumptions: tuple[str, ...]
    remark: str
    title: str  # a few words, for the scorecard
    checks: tuple[Check, ...]


def read_claims(path: FilePath) -> list[Claim]:
    text = decode(read_bytes(path, MAX_BYTES), str(path))
    try:
        return _claims_of(_parse(text))
    except InputError as refusal:
        raise InputError(f"{label(path)}: {refusal}") from None


def _parse(text: str) -> Table:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid TOML: {label(error)}. Correct it there.") from None


def _claims_of(document: Table) -> list[Claim]:
    fields = dict(document)
    if (version := fields.pop("version", VERSION)) != VERSION:
        raise InputError(f"version: {shown(version)} is not known. This gpumodel reads version {VERSION}.")
    if "claim" not in fields and "metric" not in fields and "check" not in fields:
        raise InputError("claim: missing. Start each claim with [[claim]].")
    if "claim" in fields:
        _refuse_others(fields, ("claim",))
    claims: dict[int, Claim] = {}
    for position, table in enumerate(_tables("claim", fields.get("claim", fields)), 1):
        try:
            claim = claim_of(table, position)
            if claims.setdefault(claim.id, claim) is not claim:
                raise InputError(f"id: {claim.id} stands twice. Give each claim its own.")
        except InputError as refusal:
            raise InputError(f"claim {shown(table.get('id', position))}: {refusal}") from None
    return list(claims.values())


def claim_of(table: Table, position: int = 1) -> Claim:
    """A claim with one check may state that check's fields itself."""
    _refuse_others(table, (*_CLAIM_FIELDS, *_SHARED, *(() if "check" in table else _CHECK_FIELDS)))
    number = table.get("id", position)
    if type(number) is not int or not 0 < number < 1e9:
        raise InputError(f"id: {shown(number)} is not allowed. Use a whole number from 1.")
    own = {name: value for name, value in table.items() if name in _CHECK_FIELDS}
    checks = _tables("check", table.get("check", own), MAX_ITEMS)
    return Claim(
        id=number,
        text=_text(table, "text"),
        source=_text(table, "source"),
        assumptions=_texts(table, "assumptions"),
        remark=_text(table, "remark"),
        title=_text(table, "title"),
        checks=tuple(_check_of(check, table) for check in checks),
    )


def _check_of(table: Table, claim: Table) -> Check:
    _refuse_others(table, (*_CHECK_FIELDS, *_SHARED))
    metric = _text(table, "metric")
    if not metric:
        raise InputError("metric: missing. Name one, such as tokens_per_s; `gpumodel claims --metrics` lists all.")
    stated = [name for name in COMPARISONS if name in table]
    if len(stated) != 1:
        raise InputError(f"{metric[:80]!r} has {len(stated)} comparisons. Give one of {', '.join(COMPARISONS)}.")
    versus = {**_settings(claim, "versus"), **_settings(table, "versus")}
    solver = table if "solve" in table or "over" in table else claim
    return Check(
        label=_text(table, "label"),
        metric=metric,
        comparison=stated[0],
        figures=_figures(stated[0], table[stated[0]]),
        scenario={**_settings(claim, "scenario"), **_settings(table, "scenario")},
        versus=versus or None,
        solve=_text(solver, "solve") or None,
        over=_over(solver),
        measured=_texts(table, "measured"),
    )


def _figures(comparison: str, value: Any) -> tuple[float, ...]:
    if comparison == "equals":
        if not isinstance(value, bool):
            raise InputError(f"equals: {shown(value)} is not allowed. Use true or false; for a number use about.")
        return (float(value),)
    if comparison != "between":
        if not _is_figure(value):
            raise InputError(f"{comparison}: {shown(value)} is not allowed. Use a plain number, from 0 up.")
        return (float(value),)
    if not (isinstance(value, list | tuple) and len(value) == 2 and all(map(_is_figure, value))) or value[0] > value[1]:
        raise InputError(f"between: {shown(value)} is not allowed. Use two numbers, the smaller first: [2, 3].")
    return (float(value[0]), float(value[1]))


def _is_figure(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= value < 1e30  # type: ignore[operator]


def _over(table: Table) -> Sequence[Any] | Mapping[str, Table] | None:
    over = table.get("over")
    if over is None:
        return None
    if not table.get("solve"):
        raise InputError("solve: missing. Name the setting whose values `over` gives.")
    if not isinstance(over, list | tuple | Mapping) or not 2 <= len(over) <= MAX_ITEMS:
        raise InputError(f"over: {shown(over)} is not allowed. Use a list of 2 to {MAX_ITEMS} values, or named cases.")
    return {name: _settings(over, name) for name in over} if isinstance(over, Mapping) else over


def _refuse_others(table: Table, known: Sequence[str]) -> None:
    for name in table:
        if name not in known:
            remedy = suggestion(name, known) or f" Use {', '.join(known)}; settings go in scenario."
            raise InputError(f"{shown(name)} is not a field here.{remedy}")


def _tables(name: str, value: Any, most: int = 1000) -> list[Table]:
    tables = value if isinstance(value, list) else [value]
    if not 0 < len(tables) <= most or not all(isinstance(table, Mapping) for table in tables):
        header = "claim" if name == "claim" else f"claim.{name}"
        raise InputError(f"{name}: {shown(value)} is not allowed. Use 1 to {most} tables, each after [[{header}]].")
    return tables


def _settings(table: Table, name: str) -> Table:
    value = table.get(name, {})
    if not isinstance(value, Mapping):
        raise InputError(f'{label(name)}: {shown(value)} is not allowed. Use settings, as in {{ gpu = "4090" }}.')
    return value


def _text(table: Table, name: str) -> str:
    value = table.get(name, "")
    if not isinstance(value, str):
        raise InputError(f"{name}: {shown(value)} is not allowed. Use text in quotes.")
    return "".join(char for char in " ".join(value.split()) if char.isprintable())


def _texts(table: Table, name: str) -> tuple[str, ...]:
    value = table.get(name, [])
    return tuple(_text({name: item}, name) for item in (value if isinstance(value, list | tuple) else [value]))
