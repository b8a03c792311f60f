"""Is my run normal? The user's files and step time, their verdict, and the rig that they make."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gpumodel.analysis.answer_text import title
from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.scenario import SETTINGS, Scenario
from gpumodel.analysis.uncertainty import rate_range
from gpumodel.calibration.rigs.diagnose import Diagnosis, checks, decision, diagnosis, diagnosis_html
from gpumodel.calibration.rigs.rig import MeasuredRig, is_table, rig
from gpumodel.calibration.rigs.rig_file import rig_text
from gpumodel.calibration.rigs.runs import MEASURES
from gpumodel.calibration.rigs.summary import reading_title
from gpumodel.errors import InputError, shown
from gpumodel.inputs.cluster import with_counts
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.model import Model
from gpumodel.inputs.rig import Reading, Rig
from gpumodel.jobs import Job, is_job, read_job
from gpumodel.readers.models import parse_model, read_model
from gpumodel.readers.text import MAX_JSON_BYTES, Named, as_text, check_size, label
from gpumodel.reports.notes import Naming, keyword
from gpumodel.reports.words import duration
from gpumodel.views.controls import as_typed
from gpumodel.views.display import cell_id
from gpumodel.views.labels import label_of
from gpumodel.views.page import Action, File, Page
from gpumodel.views.screens import Field, Headline, refusal_words, screen
from gpumodel.views.state import settings_in

MOST_DIAGNOSED = 3  # of the runs in tables, the latest
STEP_TIME = "measured_step_time_s"
_KINDS = ("job", "table", "model", "machine")  # of files
_FIELDS = {  # a setting: its label, and an example
    STEP_TIME: ("Your step time", "such as 1.9 s/it"),
    "mean_seq_len": ("Mean length of a sample", "such as 512"),
    "gpu": ("GPU, if not in the files", "such as 4090, or 2x4090"),
    "model": ("Model, if not in the files", "such as llama-3-8b, or 8B"),
}


class Held(NamedTuple):
    """What the user gave. A run becomes part of the rig only when they keep it, so it is not judged by itself."""

    rig: MeasuredRig | None = None
    job_files: tuple[Named, ...] = ()
    job: Job | None = None
    tables: tuple[Named, ...] = ()  # of timed runs
    typed: Mapping[str, Any] = {}  # by the names in _FIELDS
    applied: Mapping[str, Any] = {}  # what the job has put on the explorer's controls
    refusal: str = ""  # why it could not
    overruled: Mapping[str, Any] = {}  # the controls that were moved to lift that


def says(file: File | Named, *words: str) -> bool:
    """Whether it is JSON with one of these texts in it, which tells what kind of file it is."""
    text = as_text(file.content[:100_000])
    return text.lstrip("\ufeff \t\r\n").startswith("{") and any(f'"{word}"' in text for word in words)


def _kind(source: Named) -> str:
    """One of _KINDS."""
    is_model = says(source, "model_type", "architectures", "_class_name", "gpumodel-trace")
    return "table" if is_table(source) else "job" if is_job(source) else "model" if is_model else "machine"


def model_in(file: File | Named) -> Model:
    check_size(len(file.content), MAX_JSON_BYTES, file.name)
    return parse_model(file.content, file.name)


def _joined(held: Held, files: Sequence[Named]) -> Held:
    """New files join the job. If they contradict it, they take the place of its logs, or else of all its files."""
    configs = {file.name for file in held.job.files if file.tool} if held.job else set()
    for earlier in (held.job_files, [file for file in held.job_files if file.name in configs]):
        with contextlib.suppress(InputError):
            together = tuple(dict.fromkeys([*earlier, *files]))
            return held._replace(job_files=together, job=read_job(*together))
    return held._replace(job_files=tuple(files), job=read_job(*files), typed={}, applied={}, overruled={})


def _times_a_run(files: Sequence[Named]) -> bool:
    with contextlib.suppress(InputError):  # some files can be read only with the job's others
        return bool(files) and read_job(*files).is_timed
    return False


def _reading_words(reading: Reading) -> str:
    """One of a rig's readings, in enough words to tell it from the others."""
    runs = [reading["shared"] | run for run in reading.get("runs", ())]
    figures = [f"{duration(run[STEP_TIME])} per step" for run in runs[:3]] + ["..."] * (len(runs) > 3)
    figures += [f"{reading['bus_gb_s']:g} GB/s"] if reading.get("bus_gb_s") else []
    return ", ".join([reading_title(reading), *figures])


def _step_time(text: str) -> float:
    """In seconds. Here '2m' is two minutes, and not two million as in a count."""
    plain = re.sub(r"\d+,[\d.]+", lambda figure: str(as_typed(STEP_TIME, figure[0])), text)  # 1,9 s and 1,900 ms
    try:
        return MEASURES[STEP_TIME].check(STEP_TIME, plain)
    except InputError:
        raise InputError(f"{shown(text)} is not a step time. Type one such as 1.9 s, 850 ms or 2 it/s.") from None


def _range_of(answer: Estimate) -> list[float]:
    """The expected step time, and the ends of its 80% range."""
    low, high = rate_range(answer.step)
    return [answer.step_time_s, float(answer.step_time_s / high), float(answer.step_time_s / low)]


class RunPanel:
    """The content and the actions that the notebook's box and the explorer's tab share."""

    naming: Naming = staticmethod(keyword)

    def __init__(self) -> None:
        self.held = Held()
        self._pastes = 0  # a new number empties the text area
        self.actions: dict[str, Action] = {
            "paste": lambda _, files: self._paste(files),
            "add": lambda _, files: self.add(files),
            "fill": self._fill,
            "remove_reading": lambda index, _: self._remove_reading(int(index)),
            "remove_file": lambda index, _: self._remove_file(int(index)),
            "keep_run": lambda *_: self._keep_run(),
            "clear": lambda *_: self.hold(Held()),
            "save_rig": lambda *_: File("rig.json", rig_text(self.rig).encode()) if self.rig else None,
        }

    @property
    def rig(self) -> MeasuredRig | None:
        return self.held.rig

    def hold(self, held: Held) -> None:
        self.held = held

    def run_scenario(self) -> Scenario:
        """The job that a step time is of."""
        return Scenario.of(job=self.held.job, rig=self.rig, **self._typed_settings())

    def _typed_settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.held.typed.items() if name != STEP_TIME}

    def _named(self) -> set[str]:
        """The settings that the files or the fields give. A model that is not known does not count."""
        job, named = self.held.job, {*self.held.typed, *(self.rig.settings if self.rig else ())}
        if job and "model" in job.settings and "model" not in named:
            with contextlib.suppress(InputError):
                named.add("model" if read_model(job.settings["model"]) else "")
        return named | (job.settings.keys() - {"model"} if job else set())

    def lacking(self) -> list[str]:
        """The settings that the user must give before the run can be judged."""
        has_run = self.held.job or STEP_TIME in self.held.typed
        return [name for name in ("model", "gpu") if has_run and name not in self._named()]

    @property
    def diagnoses(self) -> tuple[Diagnosis, ...]:
        """Of the user's own runs, the latest first."""
        measured = self._with_tables() or Rig()
        tables = (reading for reading in measured.readings if reading["kind"] == "runs")
        runs = [check.run for table in tables for check in checks(measured, table)][-MOST_DIAGNOSED:]
        own = [diagnosis(self.run_scenario(), {STEP_TIME: self.held.typed.get(STEP_TIME)})] if self._is_timed() else []
        return *own, *(diagnosis(run.scenario, {STEP_TIME: run.step_time_s}) for run in reversed(runs))

    def _is_timed(self) -> bool:
        return bool(STEP_TIME in self.held.typed or (self.held.job and self.held.job.is_timed)) and not self.lacking()

    def _with_tables(self) -> MeasuredRig | None:
        """The rig if the tables were kept. One that does not say which job it timed is of the job in view."""
        if not self.held.tables:
            return self.rig
        sources = [*filter(None, [self.rig]), *self.held.tables]
        with contextlib.suppress(InputError):
            return rig(*sources, **self._typed_settings())
        return rig(*sources, **settings_in(self.run_scenario()))

    # What the reader does

    def add(self, files: Sequence[File]) -> None:
        """Each file goes where its content belongs. If one is refused, nothing changes."""
        if not files:
            raise InputError("There is nothing to add. Paste some text first.")
        kinds = {source: _kind(source) for source in (Named(label(name), content) for name, content in files)}
        jobs, tables, models, machine = ([one for one in kinds if kinds[one] == kind] for kind in _KINDS)
        held = _joined(self.held, jobs) if jobs else self.held
        if _times_a_run(jobs):  # the newer time counts
            held = held._replace(typed={name: value for name, value in held.typed.items() if name != STEP_TIME})
        if machine:
            held = held._replace(rig=rig(*filter(None, [held.rig]), *machine, gpu=held.typed.get("gpu")))
        if models:
            held = held._replace(typed={**held.typed, "model": model_in(models[-1])})
        before = self.held
        self.hold(held._replace(tables=tuple(dict.fromkeys([*held.tables, *tables]))))
        try:
            self._with_tables()
        except InputError:
            self.hold(before)
            raise

    def _paste(self, files: Sequence[File]) -> None:
        self.add(files)
        self._pastes += 1

    def _fill(self, name: str, text: str) -> None:
        held, typed = self.held, {key: value for key, value in self.held.typed.items() if key != name}
        if text.strip() and name == "model":
            typed[name] = read_model(text.strip())
        elif text.strip() and name == "gpu":
            GPU.named(with_counts({name: text.strip()})[name])  # it refuses an unknown card
            typed[name] = text.strip()
            held = held._replace(rig=held.rig and rig(held.rig, gpu=text.strip()))
        elif text.strip():
            typed[name] = _step_time(text) if name == STEP_TIME else SETTINGS[name].check(name, as_typed(name, text))
        self.hold(held._replace(typed=typed))

    def _keep_run(self) -> None:
        held, kept = self.held, self._with_tables()
        if self._is_timed():
            name = held.job_files[0].name if held.job_files else "Your step time"
            table = Named(name, f"{STEP_TIME}\n{self.diagnoses[0].measured_step_time_s}".encode())
            kept = rig(*filter(None, [kept]), table, **settings_in(self.run_scenario()))
        self.hold(Held(kept, typed={name: value for name, value in held.typed.items() if name == "gpu"}))

    def _remove_reading(self, index: int) -> None:
        left = self.rig and self.rig.without(index)
        self.hold(self.held._replace(rig=left if left and left.readings else None))

    def _remove_file(self, index: int) -> None:
        held = self.held
        gone = (*held.job_files, *held.tables)[index]
        files, tables = (tuple(one for one in some if one is not gone) for some in (held.job_files, held.tables))
        self.hold(held._replace(job_files=files, job=read_job(*files) if files else None, tables=tables))

    # What the reader sees

    def _expected(self) -> Estimate | None:
        return Estimate(self.run_scenario()) if self.held.job and not self.lacking() else None

    def _guesses(self) -> str:
        """What the verdict takes for granted."""
        return ""

    def _fields(self) -> list[str]:
        return list(_FIELDS)

    def _waiting_headline(self, expected: Estimate | None) -> Headline:
        job, lacking = self.held.job, self.lacking()
        if "model" in lacking:
            name = job and job.settings.get("model")
            why = f"The job trains {shown(name)}, which is not a preset." if name else "No file names it."
            add = "its config.json" if name else "the job's config or the model's config.json"
            return Headline("Which model is it?", "", f"{why} Add {add}, or type a preset or a size below.")
        if lacking:
            return Headline("Which GPU did it run on?", "", "No file names it. Type it below.")
        if expected is None:
            return Headline("Is your run normal?", "", "Add the job's config and its log, or type its step time.")
        _, low, high = map(duration, _range_of(expected))
        fit = "" if expected.fits else "As set, it does not fit in memory."
        detail = f"{title(expected.scenario)}. {fit} {self._guesses()} Add its log, or type its step time, to compare."
        return Headline("A normal step takes", f"{low} to {high}.", detail)

    def verdict(self) -> tuple[Headline, list[float], tuple[Diagnosis, ...]]:
        """The headline; the expected time, its range and any measured time; and the diagnoses."""
        try:
            found = () if self.lacking() else self.diagnoses
            expected = found[0].expected if found else self._expected()
        except InputError as refusal:
            return Headline("This run cannot be judged yet.", "", refusal_words(refusal), "bad"), [], ()
        if not found or expected is None:
            return self._waiting_headline(expected), _range_of(expected) if expected else [], ()
        run, times = found[0], [*_range_of(expected), found[0].measured_step_time_s]
        rest = f"a step took {duration(times[3])}, where {duration(times[1])} to {duration(times[2])} is usual."
        detail = f"{run.scenario}. {self._guesses() * self._is_timed()}"
        return Headline(f"{decision(run)[0]}:", rest, detail, "good" if run.normal else "bad"), times, found

    def html(self, problem: str) -> str:
        held, (headline, times, found) = self.held, self.verdict()
        texts = {name: getattr(value, "name", None) or label_of(name, value) for name, value in held.typed.items()}
        texts |= {STEP_TIME: f"{texts[STEP_TIME]} s"} if STEP_TIME in texts else {}
        kinds = {file.name: file.label for file in held.job.files} if held.job else {}
        return screen(
            "rig_box",
            headline=headline,
            times=[(seconds, duration(seconds)) for seconds in times],
            diagnoses=[diagnosis_html(one, self.naming, verdict=one is not found[0]) for one in found],
            fields=[
                Field(n, _FIELDS[n][0], "text", texts.get(n, ""), placeholder=_FIELDS[n][1]) for n in self._fields()
            ],
            files=[f"{one.name}: {kinds.get(one.name, 'timed runs')}" for one in (*held.job_files, *held.tables)],
            readings=[_reading_words(one) for one in self.rig.readings] if self.rig else [],
            may_keep=bool(found and (held.tables or self._is_timed())),
            held=held,
            pastes=self._pastes,
            problem=problem,
        )


class RigBox(RunPanel, Page):
    """See `rig_box`."""

    def __init__(self, on_rig: Callable[[Rig | None], object], held: Held) -> None:
        RunPanel.__init__(self)
        Page.__init__(self, lambda: (self.html(self.problem), {}), self.actions)
        self._on_rig = on_rig
        self.hold(held)
        self.refresh()

    def hold(self, held: Held) -> None:
        before, self.held = self.rig, held
        if held.rig != before:
            self._on_rig(held.rig)

    def load(self, measured: Rig | None) -> None:
        """Show this rig in place of all that the box holds, and pass it to `on_rig`."""
        self.hold(Held(rig(measured) if measured else None))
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
