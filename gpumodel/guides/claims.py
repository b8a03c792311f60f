"""Verdicts on claims: those of data/claims.toml, or a user's own."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gpumodel.calibration.rigs.factors import RigLike, as_rig
from gpumodel.errors import InputError, refused_in, shown
from gpumodel.guides.judge import UNJUDGED, Changes, Point, Ruling, judge
from gpumodel.guides.scorecard import Judgement, Scorecard, judgement
from gpumodel.guides.subject import Settings, Subject, checked
from gpumodel.paths import DATA
from gpumodel.readers.models import read_model
from gpumodel.readers.tables import own_gpus
from gpumodel.readers.text import FilePath, label

if TYPE_CHECKING:
    from gpumodel.guides.claims_file import Claim


def _judged(claim: Claim, changes: Changes) -> Judgement:
    try:
        return judgement(claim, changes, *judge(claim.checks, changes))
    except InputError as refusal:
        if changes == Changes():
            raise
        # Without the changes, a mistake of the claim's own is refused
        judgement(claim, changes, *judge(claim.checks, Changes(gpus=changes.gpus)))
        point = Point(claim.checks[0], (), missing=f"a scenario that is possible after the change. {refusal}")
        return judgement(claim, changes, Ruling(UNJUDGED, unsure=(point,)), [])


def _read(file: FilePath) -> list[Claim]:
    from gpumodel.guides.claims_file import read_claims  # pydantic is slow to import

    return read_claims(file)


@functools.cache
def listed_claims() -> list[Claim]:
    return _read(DATA / "claims.toml")


def _chosen(known: list[Claim], ids: tuple[int | str, ...]) -> list[Claim]:
    by_id = {str(claim.id): claim for claim in known}
    for one in ids:
        if str(one) not in by_id:
            numbers = [claim.id for claim in known]
            raise InputError(f"id: {shown(one)} is not a claim. The ids run from {min(numbers)} to {max(numbers)}.")
    return [by_id[str(one)] for one in ids] or known


def _changes(settings: Settings, versus: Settings | None, rig: RigLike, gpus: Any) -> Changes:
    if not isinstance(versus, Mapping | None):
        raise InputError(f"versus: {shown(versus)} is not allowed. Use settings, as in {{'gpu': '3090'}}.")
    changes = Changes(checked(settings), checked(versus or {}), as_rig(rig), own_gpus(gpus))
    for stated in (changes.settings, changes.versus):
        if stated.get("gpu") is not None:
            Subject({"gpu": stated["gpu"]}, own_gpus=changes.gpus).gpu  # noqa: B018  (an unknown card is refused at once)
        if stated.get("model") is not None:
            read_model(stated["model"])
    return changes


def claims(
    *ids: int | str,
    file: FilePath | None = None,
    versus: Settings | None = None,
    rig: RigLike = None,
    gpus: Any = None,
    **settings: Any,
) -> Scorecard:
    """Judge the listed claims, or those of a TOML file: all, or those with these ids.

    `settings` change each claim's scenario, and `versus` the second scenario of a ratio. `gpus` is a table or list of
    your own cards, which replace listed cards of the same name.
    """
    changes = _changes(settings, versus, rig, gpus)
    card = Scorecard()
    for claim in _chosen(listed_claims() if file is None else _read(file), ids):
        with refused_in(f"claim {claim.id}" if file is None else f"{label(file)}: claim {claim.id}"):
            card.append(_judged(claim, changes))
    return card


def check_claim(metric: str, *, rig: RigLike = None, gpus: Any = None, **keywords: Any) -> Judgement:
    """Judge one new claim, as in `check_claim("memory_gb_s", gpu="3090", versus={"gpu": "4090"}, about=1)`.

    Give one of `about`, `at_least`, `at_most`, `between` and `equals`; optionally `versus`, `solve`, `over`, `text`
    and `measured`, as in a claims file. Every other keyword is a setting of the scenario.
    """
    from gpumodel.guides.claims_file import COMPARISONS, claim_of

    fields = (*COMPARISONS, "versus", "solve", "over", "text", "source", "assumptions", "measured")
    table = {name: value for name, value in keywords.items() if name in fields and value is not None}
    scenario = {name: value for name, value in keywords.items() if name not in fields}
    return _judged(claim_of({"metric": metric, "scenario": scenario, **table}), _changes({}, None, rig, gpus))
