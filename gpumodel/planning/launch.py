"""A scenario as the PyTorch code, the Trainer arguments or the DeepSpeed JSON that runs it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from gpumodel.analysis.scenario import Scenario
from gpumodel.planning.launch_settings import Launch, nearest
from gpumodel.reports.render import render


def _literal(value: Any) -> str:
    """Python for a value. It has no braces, so that the first one in the text opens the JSON."""
    if isinstance(value, dict):
        return f"dict({_keywords(value)})"
    return repr(value).replace("'", '"')


def _keywords(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={_literal(value)}" for name, value in arguments.items())


def launch_settings(scenario: Scenario) -> str:
    launch = Launch(nearest(scenario))
    run = launch.run
    if launch.missing:
        mix = ", ".join(f"{name}={getattr(run, name)}" for name in launch.missing)
        return f"# No library runs this mix as it was timed: {mix}.\n# Change one of these to get the code."
    library = "trainer" if launch.trainer else "deepspeed" if launch.deepspeed else "pytorch"
    helpers = {"literal": _literal, "keywords": _keywords, "tuple": tuple}
    text = render(f"launch/{library}.jinja", launch=launch, run=run, recipe=launch.recipe, **helpers).rstrip()
    if launch.scenario is not scenario:
        stated = scenario.training.framework
        text = f"# No settings for this plan are written for framework={stated}: these are the nearest.\n{text}"
    if launch.deepspeed:
        text += f"\n\n# Save the rest as ds_config.json.\n{json.dumps(launch.deepspeed_config, indent=2)}"
    return text
