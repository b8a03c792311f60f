"""The explorer: three questions about one scenario, a control for every setting, and files to open, save and send."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpumodel.analysis.scenario import SETTINGS, WORK, ModelLike, Scenario
from gpumodel.calibration.rigs.factors import RigLike, as_rig
from gpumodel.calibration.rigs.rig import rig as rig_of
from gpumodel.calibration.rigs.rig_file import rig_text
from gpumodel.errors import InputError
from gpumodel.inputs.cluster import SIZE, Cluster, with_counts
from gpumodel.inputs.settings import settings_of
from gpumodel.inputs.training import Training
from gpumodel.jobs import as_job
from gpumodel.readers.text import FilePath
from gpumodel.reports.words import listed
from gpumodel.views import answers, share
from gpumodel.views.controls import FIXED_BATCHES, as_typed, checked, measured_host
from gpumodel.views.display import View
from gpumodel.views.examples import (
    BOUND,
    EXAMPLES,
    MACHINE,
    RUN,
    START,
    START_CLUSTER,
    START_HOST,
    START_MODEL,
    START_TRAINING,
    TABS,
)
from gpumodel.views.labels import GROUPS, LABELS, MAIN, label_of, labelled
from gpumodel.views.machines import host_settings
from gpumodel.views.page import Action, Content, File, Page
from gpumodel.views.rig_box import STEP_TIME, Held, model_in, says
from gpumodel.views.run_tab import RunTab
from gpumodel.views.scenario_file import (
    SCENARIO_FILE,
    Saved,
    content_of,
    fragment_of,
    parse_scenario,
    read_scenario,
    scenario_text,
)
from gpumodel.views.screens import Field, field_html, problem_html, screen
from gpumodel.views.state import CARD_SETTINGS, State, changed, in_effect, scenario_of, settings_in

MOST_NAMED = 4  # of the settings that an action replaces
_LINKED_TABS = {MACHINE: "machine", RUN: "run"}


class Snapshot(NamedTuple):
    """What Undo goes back to."""

    saved: Saved
    held: Held
    rival: dict[str, Any] | None


def _now(name: str, value: Any) -> str:
    return f"{labelled(name)} is " + ("no longer set" if value is None else f"now {label_of(name, value)}")


class Explorer(State, View):
    """The state, on a page. As an `app` the page has a heading, and no stand-in for a saved notebook."""

    def __init__(self, saved: Saved, app: bool = False) -> None:
        self.runs = RunTab(self)
        self._rival: dict[str, Any] | None = None  # how an example's pin differs. It follows all other settings
        self.notice = ""  # what the last action replaced
        State.__init__(self, saved)
        self.tab, self.unfolded, self._other, self._is_app = BOUND, set[str](), "memory_gib", app
        self._history: list[Snapshot] = []
        self._dragged = ""  # the slider whose moves are one step of the history
        changing: dict[str, Action] = {
            "set": self._set_control,
            "type": lambda name, text: self.set(**{name: as_typed(name, text)}) if text.strip() else None,
            "apply": lambda words, _: self._apply(words),
            "host": lambda name, _: self._choose_host(name, own_cards=False),
            "machine": lambda name, _: self._choose_host(name, own_cards=True),
            "example": lambda question, _: self._start_from(question),
            "work": self._set_work,
            "pin": lambda *_: self._toggle_pin(),
            "use_rig": lambda _, on: self.load(self.saved._replace(use_rig=on)),
            "link": lambda _, fragment: self._follow(fragment),
            "open": lambda _, files: self._open(files[0]),
            "model": lambda _, files: self.set(model=self.controls["model"].named_apart(model_in(files[0]))),
            **self.runs.actions,
            "add": lambda _, files: self._add(files),
        }
        looking: dict[str, Action] = {
            "tab": lambda name, _: setattr(self, "tab", name),
            "fold": lambda name, _: self.unfolded.symmetric_difference_update({name}),
            "other": lambda _, name: setattr(self, "_other", name),
            "download": lambda name, _: File(name, self.file(name).encode("utf-8", errors="backslashreplace")),
            "undo": lambda *_: self._restore(self._history.pop()) if self._history else None,
        }
        actions = {kind: self._undoable(kind, action) for kind, action in changing.items()} | looking
        self.page = Page(self._content, actions, self.update_still)
        View.__init__(self, self.page)
        self.on_change(self.page.refresh)
        self.page.refresh()

    def load(self, saved: Saved) -> None:
        measured = self.runs.rig if saved.rig is self.runs.rig else rig_of(saved.rig) if saved.rig else None
        before, self.runs.held, self.notice = self.runs.held, self.runs.held._replace(rig=measured), ""
        try:
            super().load(saved._replace(rig=measured))
        except InputError:
            self.runs.held = before
            raise

    def set(self, **settings: Any) -> None:
        """Change several settings at once. Any is taken, also a figure of the GPU or of the model's shape."""
        saved = changed(self.saved, settings)
        if self._rival:
            try:
                pinned = Saved(changed(saved, self._rival).settings)
                scenario_of(pinned).step_inputs()
                saved = saved._replace(pinned=pinned)
            except InputError:  # the example's rival cannot run with these settings
                self._rival, saved = None, saved._replace(pinned=None)
        self.load(saved)
        self.runs.overrule(settings)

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
        return share.report(self.answer, self.pinned, self.saved.work)

    def fragment(self) -> str:
        """What follows the # in a link to what is on screen. A job's files stay out, and so the time of their run."""
        held = self.runs.held
        step = held.typed.get(STEP_TIME) if self.tab == RUN and not held.job else None
        place = [f"tab={_LINKED_TABS[self.tab]}"] if self.tab in _LINKED_TABS else []
        return "&".join([*place, *([f"step={step}"] if step else []), fragment_of(self.state)])

    # What the reader does

    def _follow(self, fragment: str) -> None:
        """The scenario comes last, so that its checksum tells if the link was cut short."""
        *parts, scenario = fragment.split("&", 2)
        place = dict(part.partition("=")[::2] for part in parts)
        self._open(File("The link", content_of(scenario)))
        self.runs.actions["fill"](STEP_TIME, place.get("step", ""))
        self.tab = next((tab for tab, name in _LINKED_TABS.items() if name == place.get("tab")), BOUND)

    def _undoable(self, kind: str, action: Action) -> Action:
        """The action, which changes nothing if it is refused, and otherwise says what else it replaced."""

        def act(name: str, value: Any) -> File | None:
            before = Snapshot(self.saved, self.runs.held, self._rival)
            try:
                download = action(name, value)
            except InputError:
                self._restore(before)
                raise
            if before != (self.saved, self.runs.held, self._rival):
                opens_page = kind in ("open", "link", "example") and before.saved == Saved(START)
                self.notice = "" if opens_page else self._replaced(before, name, kind == "pin")
                if not (self.page.moving and self._dragged == name):
                    self._history.append(before)
                self._dragged = name if self.page.moving else ""
            return download

        return act

    def _restore(self, snapshot: Snapshot) -> None:
        self.runs.held, self._rival, self._dragged = snapshot.held, snapshot.rival, ""
        self.load(snapshot.saved)

    def _replaced(self, snapshot: Snapshot, asked: str, unpinned: bool) -> str:
        """What an action changed, besides the one setting that it was `asked` to."""
        before, after = snapshot.saved, self.saved
        covered = {asked, *SIZE} if "machines" in before.settings | after.settings else {asked}
        names = [n for n in LABELS if before.settings.get(n) != after.settings.get(n) and n not in covered]
        now = [_now(name, self.controls[name].value) for name in names]
        said = {
            f"{len(names)} settings have changed.": len(names) > MOST_NAMED,
            f"{listed(now or [''])}.": 0 < len(names) <= MOST_NAMED,
            "Your rig has changed.": before.rig and before.rig != after.rig,
            "Your rig is switched off.": before.rig and before.use_rig and not after.use_rig,
            "The comparison is closed.": before.pinned and not after.pinned and not unpinned,
            "The earlier job's files are put aside.": {*snapshot.held.job_files} - {*self.runs.held.job_files},
        }
        return " ".join(sentence for sentence, happened in said.items() if happened)

    def _replace(self, saved: Saved, rival: dict[str, Any] | None = None) -> None:
        """Turn to another scenario. A rig that nothing replaces is only switched off."""
        self.runs.held, self._rival, rig = Held(self.runs.rig), rival, self.saved.rig
        self.load(saved if saved.rig or not rig else saved._replace(rig=rig, use_rig=False))

    def _open(self, file: File) -> None:
        self._replace(parse_scenario(file.content, file.name))

    def _add(self, files: list[File]) -> None:
        scenarios = [file for file in files if says(file, SCENARIO_FILE.format)]
        for file in scenarios:
            self._open(file)
        if others := [file for file in files if file not in scenarios]:
            self.tab = RUN
            self.runs.add(others)

    def _start_from(self, question: str) -> None:
        settings, rival, self.tab = EXAMPLES[question]
        self._replace(Saved(settings, pinned=Saved(settings | rival) if rival else None), rival)

    def _toggle_pin(self) -> None:
        self._rival = None
        self.load(self.saved._replace(pinned=None if self.pinned or not self.answer else in_effect(self.saved)))

    def _set_control(self, name: str, text: str) -> None:
        value = self.controls[name].meant(text)
        if name == "host" and measured_host(value):
            self._choose_host(value, own_cards=False)
        else:
            self.set(**{name: value})

    def _set_work(self, name: str, text: str) -> None:
        name, value = ("global_batch_tokens", FIXED_BATCHES[text]) if name == "fixed" else (name, as_typed(name, text))
        work = {key: one for key, one in self.saved.work.items() if key != name}
        self.load(self.saved._replace(work=work | {name: WORK[name].check(name, value)} if value else work))

    def _choose_host(self, name: str, own_cards: bool) -> None:
        """A measured machine takes the place of all else that describes one, which would otherwise overrule it."""
        if host := measured_host(name):
            self.load(self.saved._replace(use_rig=not self.saved.rig))
            self.set(**host_settings(host, own_cards))

    def _apply(self, words: str) -> None:
        """A suggestion goes by its words, so that a second click cannot apply the one that took its place."""
        change = answers.suggested(self.answer).get(words) if self.answer else None
        if change and change.scenario.rig == self.rig:
            self.set(**change.settings)
        elif change:  # other links make the rig's measurements void
            self.load(self.saved._replace(settings=settings_in(change.scenario), use_rig=False, bus_nodes=None))

    # What the reader sees

    @property
    def still(self) -> tuple[Any, ...]:
        if self._is_app:
            return ()
        if self.answer is None:
            return (problem_html(self.refusal or InputError()),)
        asleep = screen("asleep", values={LABELS[name]: label_of(name, value) for name, value in self.settings.items()})
        compared = [share.comparison(self.answer, self.pinned)] if self.pinned else []
        if self.tab == RUN:
            headline, _, found = self.runs.verdict()
            return asleep, answers.headline_html(headline), *(one._repr_html_() for one in found)
        return asleep, *compared, *answers.still(self.answer, self.tab, self.saved.work)

    def _field(self, name: str) -> str:
        refused = (self.page.last_action, self.page.last_name) == ("set", name)
        return field_html(self.controls[name].field()._replace(problem=self.page.problem * refused))

    def _rig_use(self) -> dict[str, Any] | None:
        """Whether anything in the rig bears on the answer, and the controls that overrule it."""
        if not (self.saved.rig and self.saved.use_rig and self.answer):
            return None
        scenario, rig, settings = self.answer.scenario, self.saved.rig, self.saved.settings
        overruled = [
            n for n, value in rig.settings.items() if n not in CARD_SETTINGS and settings.get(n, value) != value
        ]
        plain = answers.without_rig(scenario)
        return {"applies": plain is None or plain.to_dict() != self.answer.to_dict(), "overruled": overruled}

    def _tab_content(self) -> Content:
        problem = self.page.problem if self.page.last_action in self.runs.actions else ""
        if self.tab == RUN:
            return screen("run", box=self.runs.html(problem), saved=self.saved), {}
        if self.answer is None:
            return screen("refused", problem=problem_html(self.refusal or InputError())), {}
        moving, network = self.page.moving, self._field("inter_gbps_per_node")
        if self.tab == MACHINE:
            return answers.machine_tab(self.answer, self.saved.work, network, "machines" in self.unfolded, moving)
        return answers.bound_tab(self.answer, "working" in self.unfolded, moving)

    def _content(self) -> Content:
        page, answer, settings = self.page, self.answer, self.saved.settings
        try:
            html, figures = self._tab_content()
            compared = share.comparison(answer, self.pinned) if answer and self.pinned else ""
            code = share.code_html(answer.scenario) if answer and not page.moving else ""
        except Exception as error:  # the controls must stay, so that the reader can leave this setting
            html, figures, compared, code = screen("refused", problem=problem_html(error)), {}, "", ""
        shown_in_place = page.last_action in ("set", *(self.runs.actions if self.tab == RUN else ()))
        folded = [
            name for name in settings if name not in MAIN and not ("machines" in settings and name in CARD_SETTINGS)
        ]
        others = sorted(SETTINGS.keys() - {"model"})
        return screen(
            "explorer",
            is_app=self._is_app,
            tabs=TABS,
            tab=self.tab,
            content=html,
            compared=compared,
            code=code,
            moving=page.moving,
            main={name: self._field(name) for name in (*MAIN, "machines")},
            groups={heading: [*map(self._field, names)] for heading, names in GROUPS.items()},
            folded=[labelled(name, settings[name]) for name in folded],
            other=field_html(Field("", "Setting", "list", "", (*others,), others.index(self._other)), "other"),
            other_help=SETTINGS[self._other].described(),
            problem="" if shown_in_place else page.problem,
            notice=self.notice,
            may_undo=bool(self._history),
            saved=self.saved,
            rig_use=self._rig_use(),
            answered=answer is not None,
        ), figures


def _start(model: Any = None, cluster: Any = None, training: Any = None, rig: RigLike = None, **settings: Any) -> Saved:
    measured, settings = as_rig(rig), with_counts(settings)
    work = {name: WORK[name].check(name, one) for name in WORK if (one := settings.pop(name, None)) is not None}
    start: dict[str, Any] = {}
    if "job" in settings:
        settings["job"] = as_job(settings["job"])
    else:
        model = START_MODEL if model is None and not settings.keys() & {"params", "hidden", "family"} else model
        size = {name: value for name, value in (measured.settings if measured else {}).items() if name in CARD_SETTINGS}
        if not settings.keys().isdisjoint(CARD_SETTINGS):
            size.pop("machines", None)
        if not measured and settings.keys().isdisjoint(settings_of(Cluster)):
            size["host"] = START_HOST
        if host := measured_host(checked("host", settings.get("host"))):  # it brings its own cards
            size = {"gpu": host.gpu, "gpus_per_node": host.gpus_per_node} | size
        start = ({} if cluster else START_CLUSTER | size) | ({} if training else START_TRAINING)
    scenario = Scenario.of(model, cluster, training, measured, **start | settings).with_work(**work)
    return Saved(settings_in(scenario), measured, work=work)


def explorer(
    model: ModelLike | None = None,
    cluster: Cluster | None = None,
    training: Training | None = None,
    rig: RigLike = None,
    **settings: Any,
) -> Explorer:
    """Sliders and a live answer, for a notebook. The arguments are those of `estimate`, and say where it starts.

    What is left out starts as Llama-3-8B on 8 x RTX 4090, under FSDP with full checkpointing. If nothing is said of
    the cluster, the machine is a measured one.
    """
    return Explorer(_start(model, cluster, training, rig, **settings))


def app(scenario: FilePath | None = None, rig: RigLike = None) -> Explorer:
    """The page that `gpumodel app` serves. It starts from a saved scenario, a rig, both or neither."""
    saved = _start(rig=rig) if scenario is None else read_scenario(scenario)
    return Explorer(saved if rig is None else saved._replace(rig=as_rig(rig), use_rig=True), app=True)
