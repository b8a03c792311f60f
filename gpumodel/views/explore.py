"""How a lesson names a scenario, so that its page on the site can link to it in the explorer."""

from __future__ import annotations

import json
from typing import Any

from IPython.display import display

from gpumodel.analysis.scenario import Scenario
from gpumodel.readers.scenario_file import Saved, scenario_text
from gpumodel.views.state import settings_in

SCENARIO_MIME = "application/vnd.gpumodel.scenario+json"


def state_of(scenario: Scenario, pinned: Scenario | None = None) -> dict[str, Any]:
    """The content of the scenario file that opens the explorer on a scenario, beside a pinned one."""
    pin = pinned and Saved(settings_in(pinned), pinned.rig)
    return json.loads(scenario_text(Saved(settings_in(scenario), scenario.rig, pinned=pin)))


def explore(label: str, /, pinned: dict[str, Any] | None = None, **settings: Any) -> None:
    """Store a scenario among a cell's outputs, unseen in Jupyter. `pinned` is what differs in one to compare with."""
    state = state_of(Scenario.of(**settings), None if pinned is None else Scenario.of(**settings | pinned))
    display({SCENARIO_MIME: {"label": label, "state": state}}, raw=True)
