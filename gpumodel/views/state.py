"""What the explorer holds: the controls, the rig and the pin; and the answer that follows from them."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.scenario import Scenario
from gpumodel.errors import InputError
from gpumodel.inputs.cluster import SIZE, with_counts
from gpumodel.inputs.rig import Rig
from gpumodel.inputs.settings import stated
from gpumodel.views.controls import Control, checked, measured_host
from gpumodel.views.labels import LABELS
from gpumodel.views.scenario_file import Saved, chosen, defaults_under, parse_scenario, scenario_text

CARD_SETTINGS = (*SIZE, "machines")
"""The settings that a rig puts on the controls. Its others fill those that are left unstated."""


def settings_in(scenario: Scenario) -> dict[str, Any]:
    """The settings that differ from their defaults, as the controls hold them."""
    values = {"model": scenario.model, **stated(scenario.given), **stated(scenario.training)}
    return chosen({name: checked(name, values[name]) for name in LABELS if name in values})


def bus_as_rig(rig: Rig | None, bus_gb_s: float, gpus_per_node: int, nodes: int) -> Rig:
    """A bus speed says nothing of the network between more nodes. A rig knows where its bus was measured."""
    rig = rig or Rig()
    settings = rig.settings | {"bus_gb_s": bus_gb_s}
    return dataclasses.replace(
        rig, settings=settings, smaller_buses=(), bus_nodes=nodes, bus_gpus_per_node=gpus_per_node
    )


def in_effect(saved: Saved) -> Saved:
    """The settings and the rig that the answer uses."""
    settings, rig = dict(saved.settings), saved.rig if saved.use_rig else None
    if saved.bus_nodes and (bus := settings.pop("bus_gb_s", None)):
        rig = bus_as_rig(rig, bus, settings.get("gpus_per_node", 1), saved.bus_nodes)
    return Saved(settings, rig)


def scenario_of(saved: Saved) -> Scenario:
    settings, rig, *_ = in_effect(saved)
    counts: dict[str, Any] = {"gpus_per_node": 1, "nodes": 1}  # or the rig would fill them in
    return Scenario.of(rig=rig, **counts | with_counts(settings))


def changed(before: Saved, settings: Mapping[str, Any]) -> Saved:
    """With these settings, which may also be figures of the GPU or of the model's shape."""
    if not settings.keys().isdisjoint(CARD_SETTINGS):  # a card or a count makes the machines alike again
        settings = {"machines": None, **settings}
    scenario = scenario_of(Saved(before.settings)).replace(**settings)
    another_machine = scenario.given.gpu.is_module or settings.get("cpu")  # a module does not go into a PCIe slot
    if another_machine and measured_host(scenario.given.host) and "host" not in settings:
        scenario = scenario.replace(host=None)
    after = settings_in(scenario)
    bus_nodes = None if "bus_gb_s" in settings else before.bus_nodes or before.settings.get("nodes", 1)
    elsewhere = "bus_gb_s" in after and bus_nodes != after.get("nodes", 1)
    return before._replace(settings=after, bus_nodes=bus_nodes if elsewhere else None)


def with_rig(before: Saved, rig: Rig | None) -> Saved:
    """A new measurement outranks what the controls said, and another lab's machine."""
    known = before.rig.settings if before.rig and before.use_rig else {}
    news = {name: value for name, value in (rig.settings if rig else {}).items() if known.get(name) != value}
    replaced = {*news, *["host"] * bool(rig and measured_host(before.settings.get("host")))} - {*CARD_SETTINGS}
    settings = {name: value for name, value in before.settings.items() if name not in replaced}
    if rig and not news.keys().isdisjoint(CARD_SETTINGS):
        news = news | rig.settings if "machines" in rig.settings else news | {"machines": None}
        settings |= {name: news[name] for name in CARD_SETTINGS if name in news}
    bus_nodes = before.bus_nodes if "bus_gb_s" in settings else None
    return before._replace(settings=settings, rig=rig, use_rig=True, bus_nodes=bus_nodes)


class State:
    """`controls` holds a control for each setting. `answer` is the estimate, or None while there is a `refusal`."""

    def __init__(self, saved: Saved) -> None:
        self.controls = {name: Control(name) for name in LABELS}
        self.answer: Estimate | None = None
        self.refusal: InputError | None = None
        self.pinned: Estimate | None = None
        self.saved = Saved({})
        self._observers: list[Callable[[], object]] = []
        self._loading = False
        self.load(saved)
        for control in self.controls.values():
            control.observe(self._moved, names="value")

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that differ from their defaults. With `rig`, they give the answer."""
        return in_effect(self.saved).settings

    @property
    def rig(self) -> Rig | None:
        return in_effect(self.saved).rig

    @property
    def scenario(self) -> Scenario:
        return scenario_of(self.saved)

    @property
    def state(self) -> dict[str, Any]:
        """The scenario, the rig and the pin, as a scenario file's JSON data. If it is refused, nothing changes."""
        return json.loads(scenario_text(self.saved))

    @state.setter
    def state(self, data: Any) -> None:
        self.load(parse_scenario(json.dumps(data).encode(), "The scenario"))

    def on_change(self, observer: Callable[[], object]) -> None:
        """Call `observer` after each change of the state."""
        self._observers.append(observer)

    def set(self, **settings: Any) -> None:
        """Change several settings at once. Any is taken, also a figure of the GPU or of the model's shape."""
        self.load(changed(self.saved, settings))

    def load(self, saved: Saved) -> None:
        """Show this state, with all other settings at their defaults. If it is refused, nothing changes."""
        settings = with_counts(saved.settings)
        defaults = defaults_under(checked("framework", settings.get("framework")))
        values = {name: checked(name, settings.get(name, defaults.get(name))) for name in self.controls}
        if saved.pinned is not self.saved.pinned:
            self.pinned = Estimate(scenario_of(saved.pinned)) if saved.pinned else None
        self.saved = saved._replace(settings=chosen(values))
        self._loading = True
        try:
            for name, value in values.items():
                self.controls[name].value = value
        finally:
            self._loading = False
        self._estimate()
        for observer in self._observers:
            observer()

    def _estimate(self) -> None:
        try:
            scenario = self.scenario
            implied = vars(scenario.cluster) | {name: getattr(scenario, name) for name in ("seq_len", "precision")}
            implied["inter_gbps_per_node"] = scenario.cluster.network_gbps
            for name, control in self.controls.items():
                control.implied = implied.get(name)
            self.answer, self.refusal = Estimate(scenario), None
        except InputError as error:
            self.answer, self.refusal = None, error

    def _moved(self, change: Any) -> None:
        if not self._loading:
            self.set(**{change.owner.name: change.new})
