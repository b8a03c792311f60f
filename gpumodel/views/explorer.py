"""The explorer: a control for every setting, an answer that follows them, and files to open, save and send."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from gpumodel.analysis.answer_html import answer_html
from gpumodel.analysis.crossover import solve
from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.scenario import SETTINGS, ModelLike, Scenario
from gpumodel.calibration.rigs.factors import RigLike, as_rig
from gpumodel.calibration.rigs.rig_file import rig_text
from gpumodel.errors import InputError
from gpumodel.inputs.cluster import SIZE, Cluster, with_counts
from gpumodel.inputs.training import Training
from gpumodel.readers.config import parse_model
from gpumodel.readers.text import MAX_JSON_BYTES, FilePath, check_size, label
from gpumodel.views import share
from gpumodel.views.bound_map import bound_map
from gpumodel.views.controls import as_typed
from gpumodel.views.display import View, picture
from gpumodel.views.labels import GROUPS, LABELS, labelled, relabelled
from gpumodel.views.page import Action, Content, File, Page
from gpumodel.views.questions import QUESTIONS, START_CLUSTER, START_MODEL, START_TRAINING, Question
from gpumodel.views.scaling import scaling_figure
from gpumodel.views.scenario_file import Saved, parse_scenario, read_scenario, scenario_text
from gpumodel.views.screens import Field, advice_html, field_html, problem_html, screen, suggested
from gpumodel.views.state import CARD_SETTINGS, State, in_effect, settings_in
from gpumodel.views.theme import Figure
from gpumodel.views.timeline import timeline

FIGURES: dict[str, Callable[[Estimate], Figure]] = {
    "map": lambda answer: bound_map(answer.scenario, answer.step),
    "timeline": lambda answer: timeline(answer.step),
    "scaling": lambda answer: scaling_figure(answer.scenario),
}
TABS = {"This step": ("map", "timeline"), "Adding GPUs": ("scaling",), "Your own rig": (), "Save and share": ()}
"""The figures of each tab. Only those in view are drawn."""
_EXACT = {name: f"{LABELS[name]} ({name})" if name in LABELS else name for name in sorted(SETTINGS) if name != "model"}


class Explorer(State, View):
    """The state, on a page. As an `app` the page has a heading, and no stand-in for a saved notebook."""

    def __init__(self, saved: Saved, app: bool = False) -> None:
        State.__init__(self, saved)
        self.tab, self._exact, self._is_app = next(iter(TABS)), "memory_gib", app
        self._before = self.saved, self.rig_box.held
        actions: dict[str, Action] = {
            "set": lambda name, text: self.set(**{name: self.controls[name].meant(text)}),
            "type": lambda name, text: self.set(**{name: as_typed(name, text)}) if text.strip() else None,
            "exact": lambda _, text: setattr(self, "_exact", next(key for key in _EXACT if _EXACT[key] == text)),
            "tab": lambda name, _: setattr(self, "tab", name),
            "apply": lambda number, _: self._apply(int(number)),
            "ask": lambda _, text: self._ask(text),
            "pin": lambda *_: self._toggle_pin(),
            "use_rig": lambda _, on: self.load(self.saved._replace(use_rig=on)),
            "use_job": lambda *_: self._use_job(),
            "open": lambda _, files: self._open(files[0]),
            "model": lambda _, files: self._open_model(files[0]),
            "download": lambda name, _: File(name, self.file(name).encode("utf-8", errors="backslashreplace")),
            **self.rig_box.actions,
        }
        undoable = {name: self._undoable(action) for name, action in actions.items()}
        self.page = Page(self._content, undoable | {"undo": lambda *_: self._undo()}, self.update_still)
        View.__init__(self, self.page)
        self.on_change(self.page.refresh)
        self.page.refresh()

    @property
    def still(self) -> tuple[Any, ...]:
        if self._is_app:
            return ()
        figures = [draw(self.answer) for draw in FIGURES.values()] if self.answer else []
        return screen("asleep", values={}), self._summary(advice=True), *figures

    def file(self, name: str) -> str:
        """The content of a download."""
        if name == "scenario.json":
            return scenario_text(self.saved)
        if name == share.RIG_FILE and self.rig:
            return rig_text(self.rig)
        if self.answer is None:
            raise InputError("There is no answer to save. Change the setting that is refused.")
        if name.endswith(".csv"):
            return share.results_csv(self.answer, self.pinned)
        return share.report(self.answer, self.pinned, [picture(draw(self.answer)) for draw in FIGURES.values()])

    # What the reader does

    def _undoable(self, action: Action) -> Action:
        """The action, with its refusal in the controls' words, after noting the state that Undo goes back to."""

        def act(name: str, value: Any) -> File | None:
            self._before, self.notices = (self.saved, self.rig_box.held), []
            try:
                return action(name, value)
            except InputError as error:
                raise InputError(relabelled(str(error))) from None

        return act

    def _undo(self) -> None:
        saved, self.rig_box.held = self._before
        self.load(saved)

    def _replace(self, saved: Saved, source: str) -> None:
        """Load another state, and say what goes. A rig that nothing replaces is only switched off."""
        before = self.saved
        self.load(saved if saved.rig or not before.rig else saved._replace(rig=before.rig, use_rig=False))
        losses = {
            "rig replaced": before.rig and before.rig != self.saved.rig,
            "rig off": before.rig and before.use_rig and not saved.rig,
            "pin": before.pinned and before.pinned not in (saved.pinned, *_RIVALS.values()),
        }
        if any(losses.values()) or (before.settings != saved.settings and not _question(before)):
            self.notices = [("loaded", source), *((loss, None) for loss, happened in losses.items() if happened)]

    def _open(self, file: File) -> None:
        self._replace(parse_scenario(file.content, file.name), label(file.name))

    def _ask(self, text: str) -> None:
        if text in QUESTIONS:
            self._replace(Saved(QUESTIONS[text].settings, pinned=_RIVALS.get(text)), "The question")

    def _use_job(self) -> None:
        scenario = self.rig_box.job_scenario(self.saved.settings)
        self._replace(self.saved._replace(settings=settings_in(scenario), bus_nodes=None), "The job")

    def _toggle_pin(self) -> None:
        pinned = None if self.pinned or not self.answer else in_effect(self.saved)
        self.load(self.saved._replace(pinned=pinned))

    def _apply(self, number: int) -> None:
        """Other links make the rig's measurements void."""
        if self.answer:
            change = suggested(self.answer)[number]
            if change.scenario.rig == self.rig:
                self.set(**change.settings)
            else:
                self._replace(Saved(settings_in(change.scenario), pinned=self.saved.pinned), "")
            self.notices = [("applied", None), *self.notices[1:]]

    def _open_model(self, file: File) -> None:
        """Every config.json has the same name, so a later one is numbered."""
        check_size(len(file.content), MAX_JSON_BYTES, file.name)
        model = parse_model(file.content, file.name)
        offered = {getattr(value, "name", value): value for _, value in self.controls["model"].options}
        names = [model.name, *(f"{model.name} {number}" for number in range(2, len(offered) + 2))]
        renamed = (dataclasses.replace(model, name=name) for name in names)
        self.set(model=next(one for one in renamed if offered.get(one.name, one) == one))

    # What the reader sees

    def _summary(self, advice: bool = False) -> str:
        if self.answer is None:
            return problem_html(InputError(relabelled(str(self.refusal))))
        found = solve(self.answer.scenario, "tokens_per_gpu")
        return answer_html(self.answer, found, naming=labelled, advice=advice)

    def _about_answer(self, answer: Estimate) -> dict[str, str]:
        return {
            "advice": advice_html(answer),
            "compared": share.comparison(answer, self.pinned) if self.pinned else "",
            "code": share.code_html(answer.scenario) if self.tab == "Save and share" else "",
        }

    def _content(self) -> Content:
        answer, saved, problem = self.answer, self.saved, self.page.problem
        try:
            parts = {"summary": self._summary(), **(self._about_answer(answer) if answer else {})}
            figures = {name: FIGURES[name](answer) for name in TABS[self.tab]} if answer else {}
        except Exception as error:  # the controls must stay, so that the reader can leave this setting
            parts, figures = {"summary": problem_html(error)}, {}
        in_rig_box = self.page.last_action in self.rig_box.actions
        measured = saved.rig.settings if saved.rig and saved.use_rig else {}
        hidden = SIZE if "machines" in saved.settings else ()  # it takes their place
        questions = ["My own settings", *QUESTIONS]
        html = screen(
            "explorer",
            is_app=self._is_app,
            question=Field("", "Start from a question", "list", "", questions, _question(saved)),
            groups={
                title: [field_html(self.controls[name].field()) for name in group if name not in hidden]
                for title, group in GROUPS.items()
            },
            exact=field_html(
                Field("", "Setting", "list", "", (*_EXACT.values(),), [*_EXACT].index(self._exact)), "exact"
            ),
            exact_value=Field(self._exact, "Value", "text", "", placeholder="type it, then Enter"),
            exact_help=SETTINGS[self._exact].described(),
            model_size=Field("model", "Size or name", "text", "", placeholder="2.7B, then Enter"),
            problem="" if in_rig_box else problem,
            notices=self.notices,
            saved=saved,
            rig=self.rig,
            overruled={
                name: value
                for name, value in measured.items()
                if name not in CARD_SETTINGS and saved.settings.get(name, value) != value
            },
            answered=answer is not None,
            shown=parts,
            tabs=TABS,
            tab=self.tab,
            rig_box=self.rig_box.html(problem if in_rig_box else ""),
        )
        return html, figures


_RIVALS = {text: Saved(one.settings | one.pinned) for text, one in QUESTIONS.items() if one.pinned}


def _asked(question: Question) -> Saved:
    settings = question.settings  # `machines` also sets the controls of the card and the counts
    return Saved(settings_in(Scenario.of(**settings)) if "machines" in settings else settings)


def _question(saved: Saved) -> int:
    """The number of the question that the controls still ask, or 0."""
    asked = (number for number, one in enumerate(QUESTIONS.values(), 1) if _asked(one) == in_effect(saved))
    return next(asked, 0)


def _start(model: Any = None, cluster: Any = None, training: Any = None, rig: RigLike = None, **settings: Any) -> Saved:
    measured, settings = as_rig(rig), with_counts(settings)
    start: dict[str, Any] = {}
    if "job" not in settings:
        model = START_MODEL if model is None and not settings.keys() & {"params", "hidden", "family"} else model
        size = {name: value for name, value in (measured.settings if measured else {}).items() if name in CARD_SETTINGS}
        if not settings.keys().isdisjoint(CARD_SETTINGS):
            size.pop("machines", None)
        start = ({} if cluster else START_CLUSTER | size) | ({} if training else START_TRAINING)
    return Saved(settings_in(Scenario.of(model, cluster, training, measured, **start | settings)), measured)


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
    return Explorer(_start(model, cluster, training, rig, **settings))


def app(scenario: FilePath | None = None, rig: RigLike = None) -> Explorer:
    """The page that `gpumodel app` serves. It starts from a saved scenario, a rig, both or neither."""
    saved = _start(rig=rig) if scenario is None else read_scenario(scenario)
    return Explorer(saved if rig is None else saved._replace(rig=as_rig(rig), use_rig=True), app=True)
