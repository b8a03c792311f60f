"""The explorer as a page of its own: common questions, a scenario to compare with, and files to save and send."""

from __future__ import annotations

import dataclasses
from typing import Any

import ipywidgets

from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.scenario import RigLike, Scenario, as_rig
from gpumodel.readers.rig_file import rig_text
from gpumodel.readers.scenario_file import parse_scenario, read_scenario, scenario_text
from gpumodel.readers.text import FilePath
from gpumodel.views import share
from gpumodel.views.entry import hint, upload
from gpumodel.views.explorer import Explorer, starting_scenario, styled
from gpumodel.views.markup import data_url
from gpumodel.views.questions import QUESTIONS

_TITLE = '<b style="font-size: 20px">gpumodel</b> &nbsp;How fast will it train?'
_OWN = "My own settings"


def _download(title: str, name: str, text: str) -> str:
    url = data_url("text/plain", text.encode("utf-8", errors="backslashreplace"))
    return f'<a class="gpumodel-download" download="{name}" href="{url}">{title}</a>'


class App(Explorer):
    def __init__(self, scenario: Scenario) -> None:
        self.pinned: Estimate | None = None
        self.compared, self.sharing, self.message = ipywidgets.HTML(), ipywidgets.HTML(), ipywidgets.HTML()
        self.question = ipywidgets.Dropdown(description="Start from a question:", options=[_OWN, *QUESTIONS])
        self.pin = ipywidgets.Button(tooltip="Keep this scenario, to compare others with it")
        self.opener = upload("Open a saved scenario", self.open, self.message)
        self._asking = False
        super().__init__(scenario)
        self.add_tab("Save and share", self.sharing, self._paint_sharing)
        self.top.children = [self.message, self.compared, self.summary]
        self.question.observe(self._ask, names="value")
        self.pin.on_click(self._toggle_pin)
        head = styled(ipywidgets.Box([ipywidgets.HTML(_TITLE), self.question, self.pin, self.opener]), "head")
        self.widget = styled(ipywidgets.VBox([head, self.widget]), "app")

    def open(self, data: bytes, name: str) -> None:
        """Show the scenario of a saved file."""
        self.load(*parse_scenario(data, name))

    def files(self) -> dict[str, tuple[str, str]]:
        """What can be downloaded, by file name: the button's words and the content."""
        if self.answer is None:
            return {}
        answers = {"shown": self.answer, **({"pinned": self.pinned} if self.pinned else {})}
        return {
            "scenario.json": ("Save this scenario", scenario_text(self.settings, self.rig)),
            "gpumodel-report.html": ("Report to send (HTML)", share.report(self.answer, self.pinned)),
            "gpumodel-results.csv": ("Results for a spreadsheet (CSV)", share.results_csv(answers)),
            **({share.RIG_FILE: (f"Your rig ({share.RIG_FILE})", rig_text(self.rig))} if self.rig else {}),
        }

    def _paint(self, _change: object = None) -> None:
        super()._paint()
        self.compared.value = share.comparison(self.answer, self.pinned) if self.answer and self.pinned else ""
        self.pin.description = "Unpin" if self.pinned else "Pin to compare"
        self.pin.disabled = not (self.answer or self.pinned)
        self.message.value = ""
        self._asking = True  # the list names a question only while the controls still ask it
        self.question.value = next((text for text in QUESTIONS if self._asks(text)), _OWN)
        self._asking = False

    def _asks(self, text: str) -> bool:
        return self.rig is None and self.settings == QUESTIONS[text].settings

    def _paint_sharing(self, answer: Estimate) -> None:
        links = "".join(_download(title, name, text) for name, (title, text) in self.files().items())
        about = hint("Your browser saves these. The report is one file that opens anywhere, with no network.")
        self.sharing.value = links + about + share.code_html(answer._scenario)

    def _ask(self, change: Any) -> None:
        if not self._asking and change.new in QUESTIONS:
            settings, pinned = QUESTIONS[change.new]
            self.pinned = None if pinned is None else Estimate(Scenario.of(**settings | pinned))
            self.load(settings, None)

    def _toggle_pin(self, _button: object) -> None:
        self.pinned = None if self.pinned else self.answer
        self._paint()


def app(scenario: FilePath | None = None, rig: RigLike = None) -> App:
    """The page that `gpumodel app` serves. It starts from a saved scenario, a rig, both or neither."""
    if scenario is None:
        return App(starting_scenario(rig=rig))
    settings, own_rig = read_scenario(scenario)
    return App(dataclasses.replace(Scenario.of(**settings), rig=as_rig(rig) or own_rig))
