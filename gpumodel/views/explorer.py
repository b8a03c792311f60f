"""The explorer: a control for every setting, and an answer that follows them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib.resources import files
from typing import Any

import ipywidgets

from gpumodel.analysis.crossover import solve
from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.scenario import ModelLike, RigLike, Scenario, as_rig
from gpumodel.core.errors import InputError
from gpumodel.core.hardware.cluster import Cluster
from gpumodel.core.hardware.rig import Rig
from gpumodel.core.workload.training import Training
from gpumodel.readers.scenario_file import DEFAULTS
from gpumodel.views.answer import answer_html
from gpumodel.views.bound_map import bound_map
from gpumodel.views.controls import GROUPS, LABELS, checked, control, label_of
from gpumodel.views.display import View, refusal
from gpumodel.views.entry import exact_box, model_box
from gpumodel.views.plot import Plot
from gpumodel.views.rig_box import rig_box
from gpumodel.views.scaling import scaling_figure
from gpumodel.views.theme import Figure
from gpumodel.views.timeline import timeline

Painter = Callable[[Estimate], None]

START_MODEL = "llama-3-8b"
START_CLUSTER = {"gpu": "RTX 4090", "gpus_per_node": 8}
START_TRAINING = {"strategy": "fsdp", "checkpointing": "full"}


def styled(widget: Any, name: str) -> Any:
    """The widget, with a class of explorer.css."""
    return widget.add_class(f"gpumodel-{name}")


def settings_in(scenario: Scenario) -> dict[str, Any]:
    """A scenario as the controls hold it."""
    values = {"model": scenario.model, **vars(scenario.given), **vars(scenario.training)}
    return {name: checked(name, values[name]) for name in LABELS}


def _size_of(rig: Rig | None) -> dict[str, Any]:
    """The settings that a rig puts on the controls. Its others fill those that are left unknown."""
    own = {} if rig is None else rig.settings
    return {name: own[name] for name in ("gpu", "gpus_per_node", "nodes") if name in own}


class Explorer(View):
    """`controls` holds a widget for each setting, and `answer` the present estimate, or None if it is impossible."""

    def __init__(self, scenario: Scenario) -> None:
        self.controls = {name: control(name) for name in LABELS}
        self._rig: Rig | None = None  # kept while it is switched off
        self._rig_switch = ipywidgets.Checkbox(description="Use my rig's measurements", indent=False)
        self.rig_box = rig_box(self._use_rig)
        self.answer: Estimate | None = None
        self.summary = styled(ipywidgets.HTML(), "summary")
        self.plots = {"map": Plot(), "timeline": Plot(), "scaling": Plot()}
        self.tabs = ipywidgets.Tab()
        self._figures: dict[str, Figure] = {}
        self._painters: list[Painter | None] = []
        self._loading = False
        self.add_tab("This step", self._row("map", "timeline"), self._paint_step)
        self.add_tab("Adding GPUs", self._row("scaling"), self._paint_scaling)
        self.add_tab("Your own rig", ipywidgets.VBox([self._rig_switch, self.rig_box]))
        self.tabs.selected_index = 0
        self.top = styled(ipywidgets.VBox([self.summary]), "top")
        main = styled(ipywidgets.VBox([self.top, self.tabs]), "main")
        css = files(__package__).joinpath("explorer.css").read_text(encoding="utf-8")
        sheet = ipywidgets.HTML(f"<style>{css}</style>", layout={"display": "none"})
        self.widget = styled(ipywidgets.Box([sheet, self._side(), main]), "explorer")
        self.load(settings_in(scenario), scenario.rig)
        for widget in (*self.controls.values(), self._rig_switch):
            widget.observe(self.refresh, names="value")
        self.tabs.observe(self._paint, names="selected_index")

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        return {name: widget.value for name, widget in self.controls.items() if widget.value != DEFAULTS.get(name)}

    @property
    def rig(self) -> Rig | None:
        return self._rig if self._rig_switch.value else None

    @property
    def scenario(self) -> Scenario:
        return Scenario.of(rig=self.rig, **{name: widget.value for name, widget in self.controls.items()})

    @property
    def still(self) -> tuple[Any, ...]:  # type: ignore[override]
        hint = "<i>Run the notebook to change the model, the cluster and the training settings.</i>"
        shown = [self._figures[name] for name in ("map", "timeline")] if self.answer else []
        return hint, self.summary.value, *shown

    def set(self, **settings: Any) -> None:
        """Change several settings at once. Any is taken, also a figure of the GPU or of the model's shape."""
        self.load(settings_in(self.scenario.replace(**settings)), self.rig)

    def load(self, settings: Mapping[str, Any], rig: Rig | None) -> None:
        """Show these settings, with all others at their defaults. If one is refused, nothing changes."""
        values = {name: checked(name, settings.get(name)) for name in self.controls}
        self._loading = True
        try:
            if rig is not None and rig is not self._rig:
                self.rig_box.load(rig)
                self._rig = rig
            self._rig_switch.value = rig is not None
            self._rig_switch.layout.display = None if self._rig else "none"
            for name, value in values.items():
                self.controls[name].value = value
        finally:
            self._loading = False
        self.refresh()

    def refresh(self, _change: object = None) -> None:
        if self._loading:
            return
        try:
            scenario = self.scenario
            self.answer = Estimate(scenario)
            self.summary.value = answer_html(self.answer, solve(scenario, "tokens_per_gpu"), self._rig_notes(scenario))
        except InputError as error:
            self.answer, self.summary.value = None, refusal(error)
        self._paint()

    def add_tab(self, title: str, content: ipywidgets.Widget, paint: Painter | None = None) -> None:
        """`paint` is called only while its tab is in view."""
        self._painters.append(paint)
        titles = [*self.tabs.titles, title]
        self.tabs.children, self.tabs.titles = [*self.tabs.children, content], titles

    def _use_rig(self, rig: Rig | None) -> None:
        if not self._loading:
            self._rig = rig
            self.load({**self.settings, **_size_of(rig)}, rig)

    def _paint(self, _change: object = None) -> None:
        index = self.tabs.selected_index or 0
        if paint := self._painters[index]:
            if self.answer:
                paint(self.answer)
            # An earlier setting's figures would mislead
            self.tabs.children[index].layout.visibility = "visible" if self.answer else "hidden"

    def _paint_step(self, answer: Estimate) -> None:
        self._show(map=bound_map(answer._scenario, answer._step), timeline=timeline(answer._step))

    def _paint_scaling(self, answer: Estimate) -> None:
        self._show(scaling=scaling_figure(answer._scenario))

    def _show(self, **figures: Figure) -> None:
        self._figures.update(figures)
        for name, figure in figures.items():
            self.plots[name].replace(figure)

    def _row(self, *names: str) -> ipywidgets.Box:
        return styled(ipywidgets.Box([self.plots[name] for name in names]), "figures")

    def _rig_notes(self, scenario: Scenario) -> list[str]:
        if self.rig is None:
            return []
        filled = {name: value for name, value in vars(scenario.cluster).items() if value != vars(scenario.given)[name]}
        listed = "; ".join(f"{name}={label_of(name, value)}" for name, value in filled.items())
        return [f"Your rig's measurements apply{', and fill in ' if filled else ''}{listed}."]

    def _side(self) -> ipywidgets.VBox:
        basics, *others = (ipywidgets.VBox([self.controls[name] for name in group]) for group in GROUPS.values())
        folds = dict(zip(list(GROUPS)[1:], others, strict=True))
        folds["Your own model"] = model_box(self.set)
        folds["An exact value"] = exact_box(self.set)
        self.folds = ipywidgets.Accordion(list(folds.values()), titles=list(folds))
        return styled(ipywidgets.VBox([basics, self.folds]), "side")


def starting_scenario(
    model: Any = None, cluster: Any = None, training: Any = None, rig: RigLike = None, **settings: Any
) -> Scenario:
    measured = as_rig(rig)
    if model is None and not settings.keys() & {"params", "hidden", "family"}:
        model = START_MODEL
    start: dict[str, Any] = {} if cluster else START_CLUSTER | _size_of(measured)
    start = start if training else start | START_TRAINING
    return Scenario.of(model, cluster, training, measured, **start | settings)


def explorer(
    model: ModelLike | None = None,
    cluster: Cluster | None = None,
    training: Training | None = None,
    rig: RigLike = None,
    **settings: Any,
) -> Explorer:
    """Sliders and a live answer, for a notebook. The arguments are those of `estimate`, and say where it starts.

    What is left out starts as Llama-3-8B on 8 x RTX 4090, under FSDP with full checkpointing.
    """
    return Explorer(starting_scenario(model, cluster, training, rig, **settings))
