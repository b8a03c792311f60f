"""The explorer's tab for a user's own run. It is the notebook's box, joined to the explorer's controls."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.scenario import Scenario
from gpumodel.errors import InputError
from gpumodel.inputs.cluster import COUNTS, SIZE, Cluster
from gpumodel.inputs.settings import settings_of
from gpumodel.jobs import Job
from gpumodel.reports.words import listed
from gpumodel.views.examples import START
from gpumodel.views.labels import LABELS, labelled
from gpumodel.views.rig_box import STEP_TIME, Held, RunPanel
from gpumodel.views.state import CARD_SETTINGS, State, settings_in, with_rig


class RunTab(RunPanel):
    """In the explorer, a job sets the controls, and from then on they describe the run."""

    naming = staticmethod(labelled)

    def __init__(self, state: State) -> None:
        super().__init__()
        self._state = state

    def hold(self, held: Held) -> None:
        before, self.held, saved = self.held, held, self._state.saved
        if held.rig is not before.rig:
            saved = with_rig(saved, held.rig)
        new_model = "model" in held.typed and held.typed["model"] is not before.typed.get("model")
        if new_model:
            model = self._state.controls["model"].named_apart(held.typed["model"])
            saved = saved._replace(settings=saved.settings | {"model": model})
        if held.job and (held.job is not before.job or new_model or held.refusal):
            try:
                saved = saved._replace(settings=self._take_job(held.job, saved.settings))
            except InputError as refusal:  # its files stay, since one more, or a setting, may be all that it needs
                self.held = held._replace(refusal=str(refusal))
        self._state.load(saved)

    def overrule(self, settings: Mapping[str, Any]) -> None:
        """A job that is not modelled is tried again with each control that moves, as its refusal suggests."""
        if self.held.job and self.held.refusal:
            self.hold(self.held._replace(overruled={**self.held.overruled, **settings}))

    def _take_job(self, job: Job, controls: Mapping[str, Any]) -> dict[str, Any]:
        """A control that the user has moved since the job's earlier files stays, unless the new ones tell of it."""
        filled = {name: value for name, value in self._fillers(job, controls).items() if name not in self._told(job)}
        earlier, applied = self.held.applied, settings_in(Scenario.of(job=job, **filled | dict(self.held.overruled)))
        self.held = self.held._replace(applied=applied, refusal="")
        moved = [name for name in LABELS if earlier and controls.get(name) != earlier.get(name) == applied.get(name)]
        return applied | {name: controls.get(name) for name in moved}

    def _told(self, job: Job) -> set[str]:
        """The settings in which the files outrank the controls."""
        told = {name for name in job.settings if name not in job.assumed or name in COUNTS}
        if "model" in self.held.typed or "model" not in self._named():
            told.discard("model")
        return told | {"machines"} if told & {*SIZE} else told

    def _fillers(self, job: Job, controls: Mapping[str, Any]) -> dict[str, Any]:
        """The controls that fill in what the files omit: the model and the cluster, and for a log alone all others.

        The opening example is not the user's. Only its card is taken, and its count for a job that is sharded.
        """
        names = {*controls}
        if controls == START or any(file.tool for file in job.files):
            names &= {"model", *settings_of(Cluster)}
        if all(controls.get(name) == START.get(name) for name in ("host", *CARD_SETTINGS)):
            names -= {"host"} if job.settings.get("strategy", "ddp") != "ddp" else {"host", *COUNTS}
        return {name: controls[name] for name in names}

    def run_scenario(self) -> Scenario:
        settings, held = self._state.settings, self.held
        if held.job and held.refusal:
            raise InputError(held.refusal)
        from_job = frozenset(name for name, value in held.applied.items() if settings.get(name) == value)
        told = held.job.settings.keys() if held.job else set()
        return dataclasses.replace(self._state.scenario, job=held.job, from_job=from_job & told)

    def _typed_settings(self) -> dict[str, Any]:
        return {}

    def lacking(self) -> list[str]:
        """The model is never guessed: the user must have chosen it, if the job does not name one that is known."""
        job, model = self.held.job, self._state.settings["model"]
        chosen = model != (self.held.applied.get("model") if job and "model" in job.settings else START["model"])
        return ["model"] if job and not self.held.refusal and "model" not in self._named() and not chosen else []

    def _expected(self) -> Estimate | None:
        return None if self.lacking() else Estimate(self.run_scenario())

    def _guesses(self) -> str:
        job, words = self.held.job, {"gpu": "which GPU it ran on", "gpus_per_node": "how many GPUs it had"}
        unsaid = [said for name, said in words.items() if job and name not in self._named()]
        return f"No file says {listed(unsaid, 'or')}: check that under GPUs." if unsaid else ""

    def _fields(self) -> list[str]:
        return [STEP_TIME, *self.lacking()]
