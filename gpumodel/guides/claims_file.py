"""Claims as data: the TOML format of data/claims.toml, which users write too. docs/claims.md describes it."""

from __future__ import annotations

import dataclasses
import tomllib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpumodel.errors import InputError, refused_in, shown
from gpumodel.readers.saved import check_version
from gpumodel.readers.text import FilePath, decode, label, read_bytes

if TYPE_CHECKING:
    from gpumodel.guides.claims_schema import CheckForm, ClaimForm

VERSION = 1
MAX_BYTES = 1_000_000
COMPARISONS = ("about", "at_least", "at_most", "between", "equals")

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
    with refused_in(label(path)):
        return _claims_of(_parse(text))


def _parse(text: str) -> Table:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid TOML: {label(error)}. Correct it there.") from None


def _claims_of(document: Table) -> list[Claim]:
    from gpumodel.guides.claims_schema import ClaimsFile
    from gpumodel.readers.schema import checked

    fields = dict(document)
    check_version(fields.pop("version", VERSION), VERSION)
    if "claim" not in fields and "metric" not in fields and "check" not in fields:
        raise InputError("claim: missing. Start each claim with [[claim]].")
    tables = checked(ClaimsFile, fields).claim if "claim" in fields else [fields]
    claims: dict[int, Claim] = {}
    for position, table in enumerate(tables, 1):
        with refused_in(f"claim {shown(table.get('id', position))}"):
            claim = claim_of(table, position)
            if claims.setdefault(claim.id, claim) is not claim:
                raise InputError(f"id: {claim.id} stands twice. Give each claim its own.")
    return list(claims.values())


def claim_of(table: Table, position: int = 1) -> Claim:
    from gpumodel.guides.claims_schema import OneCheck, WithChecks
    from gpumodel.readers.schema import checked

    form = checked(WithChecks, table) if "check" in table else checked(OneCheck, table)
    checks = [form] if isinstance(form, OneCheck) else form.check
    return Claim(
        id=form.id or position,
        text=form.text,
        source=form.source,
        assumptions=form.assumptions,
        remark=form.remark,
        title=form.title,
        checks=tuple(_check_of(check, form) for check in checks),
    )


def _check_of(check: CheckForm, claim: ClaimForm) -> Check:
    if not check.metric:
        raise InputError("metric: missing. Name one, such as tokens_per_s; `gpumodel claims --metrics` lists all.")
    stated = [name for name in COMPARISONS if getattr(check, name) is not None]
    if len(stated) != 1:
        raise InputError(f"{shown(check.metric)} has {len(stated)} comparisons. Give one of {', '.join(COMPARISONS)}.")
    solver = check if check.solve else claim
    return Check(
        label=check.label,
        metric=check.metric,
        comparison=stated[0],
        figures=check.between or (float(getattr(check, stated[0])),),
        scenario=claim.scenario | check.scenario,
        versus=claim.versus | check.versus or None,
        solve=solver.solve or None,
        over=solver.over,
        measured=check.measured,
    )
