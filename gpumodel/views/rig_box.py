"""The box into which a user pastes, drops or uploads what they measured, and their job's config and log."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gpumodel.analysis.scenario import Scenario
from gpumodel.calibration.rigs.diagnose import Diagnosis, checks, diagnose, diagnosis, diagnosis_html
from gpumodel.calibration.rigs.rig import MeasuredRig, rig
from gpumodel.calibration.rigs.rig_file import rig_text
from gpumodel.errors import InputError
from gpumodel.inputs.cluster import SIZE
from gpumodel.inputs.rig import Rig
from gpumodel.jobs import Job, is_job, read_job
from gpumodel.readers.sources import Named
from gpumodel.readers.text import label
from gpumodel.reports.naming import keyword
from gpumodel.views.display import cell_id
from gpumodel.views.labels import labelled
from gpumodel.views.page import Action, File, Page
from gpumodel.views.screens import FIELDS_HINT, reading_words, screen

MOST_DIAGNOSED = 3  # of the runs in tables, the latest


class Held(NamedTuple):
    """What the user gave, and then what follows from it."""

    measured: MeasuredRig | None = None  # without the job's run, which must not vouch for itself
    job_files: tuple[Named, ...] = ()
    gpu: str = ""
    model: str = ""
    job: Job | None = None
    rig: MeasuredRig | None = None
    diagnoses: tuple[Diagnosis, ...] = ()
    lacking: str = ""  # why the job's run cannot be judged yet

    @property
    def fields(self) -> dict[str, Any]:
        return {name: text for name, text in (("gpu", self.gpu), ("model", self.model)) if text}


def _table_diagnoses(measured: Rig) -> list[Diagnosis]:
    tables = (reading for reading in measured.readings if reading["kind"] == "runs")
    runs = [check.run for table in tables for check in checks(measured, table)][-MOST_DIAGNOSED:]
    return [diagnosis(run.scenario, {"measured_step_time_s": run.step_time_s}) for run in reversed(runs)]


def _completed(given: Held) -> Held:
    job = read_job(*given.job_files) if given.job_files else None
    held = given._replace(
        job=job, rig=given.measured, diagnoses=(*_table_diagnoses(given.measured or Rig()),), lacking=""
    )
    if not (job and job.is_timed):
        return held
    try:
        found = diagnose(job=job, rig=held.measured, **held.fields)
        held = held._replace(diagnoses=(found, *held.diagnoses))
        return held._replace(rig=rig(*filter(None, [held.measured]), job=job, **held.fields))
    except InputError as error:
        return held._replace(lacking=f"{error} {FIELDS_HINT}")


class RigPanel:
    """The box's content and actions, for a page of its own or the explorer's. `on_rig` gets each new rig."""

    def __init__(self, on_rig: Callable[[Rig | None], object], beside_controls: bool = False) -> None:
        self.held, self._on_rig, self._beside_controls = Held(), on_rig, beside_controls
        self._results = self.held, ""  # as HTML, which is too slow to make anew under a slider
        self._pastes = 0  # a new number empties the text area
        self.actions: dict[str, Action] = {
            "paste": lambda _, files: self._paste(files),
            "add": lambda _, files: self.add(files),
            "fill": lambda name, text: self._hold(self.held._replace(**{name: text.strip()})),
            "remove_reading": lambda index, _: self._remove_reading(int(index)),
            "remove_file": lambda index, _: self._remove_file(int(index)),
            "keep_run": lambda *_: self._hold(self.held._replace(measured=self.rig, job_files=())),
            "clear": lambda *_: self._hold(Held()),
            "save_rig": lambda *_: File("rig.json", rig_text(self.rig).encode()) if self.rig else None,
        }

    @property
    def rig(self) -> MeasuredRig | None:
        return self.held.rig

    @property
    def diagnoses(self) -> tuple[Diagnosis, ...]:
        """Of the user's own runs, the latest first."""
        return self.held.diagnoses

    def load(self, measured: Rig | None) -> None:
        """Show this rig in place of all that the box holds."""
        self.held = _completed(Held(rig(measured) if measured else None))

    def add(self, files: Sequence[File]) -> None:
        """If a file is refused, the box stays as it is."""
        held, sources = self.held, [Named(label(name), content) for name, content in files]
        if not sources and not (held.measured and held.gpu):
            raise InputError("Nothing to add. Paste some text first.")
        jobs = [source for source in sources if is_job(source)]
        others = [source for source in sources if source not in jobs]
        try:
            if others or not sources:
                held = held._replace(measured=rig(*filter(None, [held.measured]), *others, **held.fields))
        except InputError as error:
            raise InputError(str(error) if held.gpu and held.model else f"{error} {FIELDS_HINT}") from None
        self._hold(held._replace(job_files=tuple(dict.fromkeys([*held.job_files, *jobs]))))

    def job_scenario(self, settings: Mapping[str, Any]) -> Scenario:
        """The job, with the model and the cluster of `settings` where nothing here names them."""
        held = self.held
        named = {*held.fields, *(held.job.settings if held.job else ())}
        cluster: tuple[str, ...] = () if "gpu" in named else ("gpu",) if "gpus_per_node" in named else SIZE
        cluster += ("machines",) * (cluster == SIZE and "nodes" not in named)
        others = {name: settings[name] for name in ("model", *cluster) if name in settings and name not in named}
        return Scenario.of(job=held.job, **others, **held.fields)

    def html(self, problem: str) -> str:
        if self._results[0] is not self.held:
            naming = labelled if self._beside_controls else keyword
            parts = [diagnosis_html(found, naming) for found in self.diagnoses]
            self._results = self.held, screen("rig_results", diagnoses=parts, rig=self.rig)
        readings = self.held.measured.readings if self.held.measured else ()
        shown = {"readings": [reading_words(one) for one in readings], "pastes": self._pastes, "problem": problem}
        return screen("rig_box", held=self.held, sets_controls=self._beside_controls, results=self._results[1], **shown)

    def _paste(self, files: Sequence[File]) -> None:
        self.add(files)
        self._pastes += 1

    def _remove_reading(self, index: int) -> None:
        left = self.held.measured and self.held.measured.without(index)
        self._hold(self.held._replace(measured=left if left and left.readings else None))

    def _remove_file(self, index: int) -> None:
        files = self.held.job_files
        self._hold(self.held._replace(job_files=files[:index] + files[index + 1 :]))

    def _hold(self, given: Held) -> None:
        before, self.held = self.rig, _completed(given)
        if self.rig != before:
            self._on_rig(self.rig)


class RigBox(RigPanel, Page):
    """See `rig_box`."""

    def __init__(self, on_rig: Callable[[Rig | None], object], held: Held) -> None:
        RigPanel.__init__(self, on_rig)
        Page.__init__(self, lambda: (self.html(self.problem), {}), self.actions)
        self._hold(held)
        self.refresh()

    def load(self, measured: Rig | None) -> None:
        """Show this rig in place of the present one, and pass it to `on_rig`."""
        super().load(measured)
        self._on_rig(self.rig)
        self.refresh()


_BOXES: dict[str, RigBox] = {}  # by the notebook cell that made each


def rig_box(on_rig: Callable[[Rig | None], object]) -> RigBox:
    """A widget to paste or drop files into. It calls `on_rig` with each new rig, and with None when cleared.

    It has the `rig`, and `diagnoses` of the user's runs. When its cell is run again, it keeps what it was given.
    """
    cell = cell_id()
    box = RigBox(on_rig, _BOXES[cell].held if cell in _BOXES else Held())
    if cell:
        _BOXES[cell] = box
    return box
