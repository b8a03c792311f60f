"""The claims scorecard, with a link to the explorer for each check of a training step."""

from __future__ import annotations

import json

from gpumodel.guides.claims import claims, claims_html, listed_claims
from gpumodel.guides.claims_file import Check
from gpumodel.guides.judge import Changes, Trial
from gpumodel.views.scenario_file import Saved, scenario_text
from gpumodel.views.state import settings_in
from lessons import explorer_address


def _address(check: Check) -> str:
    """The scenario that the working shows. The other scenario of a ratio is pinned beside it."""
    trial = Trial(check, Changes())
    subjects = trial.at(None if trial.open is None or trial.open.is_span else trial.open.values[0]).subjects
    asked = all("scenario" in vars(one) for one in subjects)  # whether the metric needed a training scenario
    if not asked or any("cpu_slowdown" in one.settings for one in subjects):  # no control slows the CPU
        return ""
    first, *versus = (Saved(settings_in(one.scenario)) for one in subjects)
    return explorer_address(json.loads(scenario_text(first._replace(pinned=next(iter(versus), None)))))


def scorecard_html() -> str:
    addresses = {claim.id: [_address(check) for check in claim.checks] for claim in listed_claims()}
    return claims_html(claims(), opened=False, addresses=addresses)
