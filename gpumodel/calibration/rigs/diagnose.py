"""Is my run normal? A measured run against its expected range, and what would explain a gap."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpumodel.analysis import answer_text
from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.scenario import SETTINGS, ModelLike, Scenario
from gpumodel.analysis.uncertainty import rate_range
from gpumodel.analysis.what_if import step_with
from gpumodel.calibration.rigs.causes import NEAR, Cause, Causes, Discrepancy, causes_of, shows_p2p
from gpumodel.calibration.rigs.factors import RigLike, as_rig
from gpumodel.calibration.rigs.runs import MEASURES, Run, measurement, runs_on, step_time_of
from gpumodel.core.constants import Factors
from gpumodel.core.links import Fabric
from gpumodel.core.step import Step
from gpumodel.errors import InputError
from gpumodel.heterogeneous.step import step_of
from gpumodel.inputs.cluster import Cluster
from gpumodel.inputs.rig import Reading, Rig
from gpumodel.inputs.settings import refuse_unknown
from gpumodel.inputs.training import Training
from gpumodel.jobs import JobLike, as_job
from gpumodel.jobs.notes import job_notes
from gpumodel.reports import palette
from gpumodel.reports.notes import Naming, Note, flag, keyword, sentences
from gpumodel.reports.render import render
from gpumodel.reports.words import duration, listed, number, wrapped
from gpumodel.vectorized.arrays import GIB

WELL_BELOW = 0.8  # of the expected speed: worth explaining even inside a wide range
SHOWN = 3  # causes in a short answer
_CAUSES = "Each of these alone would explain the gap:"
_PARTIAL = "These would explain most of it:"
_P2P_DRIVERS = (
    "The unofficial tinygrad patch turns it on; it needs a large BAR, the IOMMU off or in passthrough, and "
    "NCCL_P2P_LEVEL=SYS for three or more cards. Early RTX 40 drivers (520, 525.85) claim P2P, then hang or corrupt "
    "data: use 550.40.07 or newer. NCCL_P2P_DISABLE=1 avoids the hang, but does not protect plain copies between GPUs."
)
_TIMES = ("measured_step_time_s", "step_time_s", "step_time_s_low", "step_time_s_high")


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """A measured run beside the model's 80% range."""

    status: str  # normal, slow or fast
    measured_step_time_s: float
    step_time_s: float  # expected
    step_time_s_low: float
    step_time_s_high: float
    causes: tuple[Cause, ...]
    partial_causes: tuple[str, ...]  # in words, what would explain most of the gap
    expected: Estimate = dataclasses.field(compare=False)
    remarks: tuple[Note, ...]  # that qualify the status
    typed_notes: tuple[Note, ...]

    @property
    def normal(self) -> bool:
        return self.status == "normal"

    @property
    def speed_ratio(self) -> float:
        """Measured throughput over expected."""
        return self.step_time_s / self.measured_step_time_s

    @property
    def scenario(self) -> str:
        return answer_text.title(self.expected.scenario)

    @property
    def verdict(self) -> str:
        return f"{': '.join(decision(self))} {_memory(self)}".strip()

    @property
    def notes(self) -> tuple[str, ...]:
        limit, parts = answer_text.limit(self.expected)
        return (f"As described, the job is {limit.lower()}: {parts}", *_notes(self, keyword, details=True))

    def to_dict(self) -> dict[str, Any]:
        names = ("scenario", "normal", "status", "speed_ratio", *_TIMES, "verdict", "partial_causes")
        causes = [dataclasses.asdict(cause) for cause in self.causes]
        return {**{name: getattr(self, name) for name in names}, "causes": causes, "notes": list(self.notes)}

    def __repr__(self) -> str:
        return diagnosis_text(self)

    def _repr_html_(self) -> str:
        return diagnosis_html(self)


def status_of(step: Step, measured_s: float) -> str:
    low, high = rate_range(step)
    ratio = step.schedule.step_s / measured_s
    return "slow" if ratio < low else "fast" if ratio > high else "normal"


def as_it_ran(scenario: Scenario, step: Step) -> Step:
    """The step whose memory a run shows to have fitted. If a cap does not fit, the samples may all be shorter."""
    mean = scenario.training.mean_seq_len
    if step.fits or mean is None:
        return step
    return step_with(scenario, {"seq_len": math.ceil(mean), "mean_seq_len": None})


class RunCheck(NamedTuple):
    """One of a rig's runs, against the rig before and after its factors were fitted."""

    run: Run
    before: Step
    status: str
    fitted_s: float

    def to_dict(self) -> dict[str, Any]:
        times = {"step_time_s": float(self.before.schedule.step_s), "fitted_step_time_s": self.fitted_s}
        return {"row": self.run.row, "measured_step_time_s": self.run.step_time_s, **times, "status": self.status}


def checks(rig: Rig, reading: Reading) -> list[RunCheck]:
    found = []
    for run in runs_on(rig, [reading]):
        plain = _unfitted(run.scenario)
        before = step_of(plain.step_inputs())
        status = status_of(before, run.step_time_s)
        found.append(RunCheck(run._replace(scenario=plain), before, status, run.modelled_s(rig)))
    return found


def _unfitted(scenario: Scenario) -> Scenario:
    """A run would always look normal to factors that were fitted to it."""
    rig = scenario.rig and dataclasses.replace(scenario.rig, factors=Factors(), doubts=Factors())
    return dataclasses.replace(scenario, rig=rig)


def _judged(scenario: Scenario, measured_s: float) -> tuple[Estimate, list[Note]]:
    """What the run is held against. A rig's factors must not make a fault look normal."""
    expected, rig = Estimate(scenario), scenario.rig
    if rig is None or rig.factors == Factors() or status_of(expected.step, measured_s) != "normal":
        return expected, []
    plain = Estimate(_unfitted(scenario))
    own = (run.modelled_s(rig) for run in runs_on(rig, rig.readings))
    if any(math.isclose(step_s, expected.step_time_s, rel_tol=1e-3) for step_s in own):
        return plain, [Note("detail", "own_run", "Your rig was fitted to this job, so its factors are left out here.")]
    if status_of(plain.step, measured_s) != "slow":
        return expected, []
    share = plain.step_time_s / expected.step_time_s
    words = f"That is judged by your rig, which runs this job at {share:.0%} of a usual machine's speed"
    return expected, [Note("detail", "slow_rig", f"{words}: diagnose without the rig to see why.")]


def diagnosis(scenario: Scenario, measured: dict[str, Any]) -> Diagnosis:
    if scenario.arrays():
        raise InputError("A setting is an array, and a diagnosis is of one run. Give single values.")
    given = {name: value for name, value in measured.items() if value is not None}
    figures = given or measurement(scenario)
    measured_s = step_time_of(scenario, figures)
    expected, remarks = _judged(scenario, measured_s)
    step, step_s = expected.step, expected.step_time_s
    (low, high), status, ratio = rate_range(step), status_of(step, measured_s), step_s / measured_s
    measure = next(name for name in MEASURES if name in figures)
    gap = Discrepancy(expected.scenario, step, measured_s, measure, typed=bool(given))
    causes = causes_of(gap) if status != "normal" or ratio < WELL_BELOW else Causes([], [])
    if status != "normal":
        remarks += _doubts(gap, causes, near_the_range=low / NEAR < ratio < high * NEAR)
    notes = [one for one in expected.typed_notes if one.kind != "range"]
    notes += [
        *([] if given else _differences_from_the_log(scenario)),
        *_p2p_advice(expected.scenario.cluster, step.inputs.fabric),
    ]
    return Diagnosis(
        status=status,
        measured_step_time_s=measured_s,
        step_time_s=step_s,
        step_time_s_low=float(step_s / high),
        step_time_s_high=float(step_s / low),
        causes=tuple(causes.whole),
        partial_causes=tuple(cause.words for cause in causes.partial),
        expected=expected,
        remarks=tuple(remarks),
        typed_notes=tuple(notes),
    )


def _doubts(gap: Discrepancy, causes: Causes, near_the_range: bool) -> Iterator[Note]:
    """Why a run outside the range may be healthy all the same."""
    sizes = [cause for cause in (*causes.whole, *causes.partial) if cause.name in ("micro_batch", "grad_accum")]
    if sizes and (gap.scenario.job or sizes[0] in causes.partial):
        yield Note("detail", "guessed_batch", "But the whole batch was not given, so check that first.")
    elif near_the_range:
        words = "It is not far outside, and one healthy run in five lies outside such a range."
        yield Note("detail", "near_the_range", words)
    elif not causes.whole:
        check = "" if causes.partial else ": check the model and the batch settings"
        yield Note("detail", "no_cause", f"No single cause explains the whole gap{check}.")


def _differences_from_the_log(scenario: Scenario) -> Iterator[Note]:
    """A log's time is of the job that its files describe."""
    job, now = scenario.job, vars(scenario.cluster) | vars(scenario.training)
    for name in ("gpus_per_node", "micro_batch", "grad_accum", "seq_len"):
        if job and name not in job.assumed and job.settings.get(name, now[name]) != now[name]:
            words = f"the log's time is for {name}={job.settings[name]}, but it is judged with {now[name]}."
            yield Note("warning", "differs_from_the_log", words)


def _p2p_advice(cluster: Cluster, fabric: Fabric) -> Iterator[Note]:
    """For several GeForce cards that have neither NVLink nor P2P. docs/rig.md has the sources."""
    gpu = cluster.gpu
    geforce = gpu.segment == "consumer" and gpu.vendor == "NVIDIA" and gpu.bf16_tflops is not None
    if cluster.gpus_per_node > 1 and geforce and not gpu.p2p and not fabric.nvlink_gpus:
        yield Note("detail", "p2p_drivers", f"The {gpu.name} has no P2P on the stock driver. {_P2P_DRIVERS}")
        if shows_p2p(fabric):
            yield Note("detail", "p2p_shown", "The measured bus is faster than host memory allows: P2P seems to be on.")


def diagnose(
    model: ModelLike | None = None,
    cluster: Cluster | None = None,
    training: Training | None = None,
    *,
    rig: RigLike = None,
    job: JobLike = None,
    **settings: Any,
) -> Diagnosis:
    """Say whether a measured run is normal, and which single causes would explain a gap.

    Takes the arguments of `estimate`, and one of `measured_step_time_s`, `measured_tokens_per_s_per_gpu` and
    `measured_samples_per_s_per_gpu`, or else a log among the files of `job`.
    """
    refuse_unknown(settings, SETTINGS | MEASURES)
    measured = {name: settings.pop(name) for name in MEASURES if name in settings}
    return diagnosis(Scenario.of(model, cluster, training, as_rig(rig), job=as_job(job), **settings), measured)


# The diagnosis in words: whether the run is normal, then why not, or what would speed it up


def decision(found: Diagnosis) -> tuple[str, str]:
    """The first words, and the rest of their paragraph."""
    opening = {
        "slow": "Slower than expected",
        "fast": "Faster than expected",
        "normal": "Inside the range, but well below its middle" if found.causes else "Normal",
    }[found.status]
    ratio = found.speed_ratio
    speed = f"{ratio:.0%} of" if 0.01 <= ratio < 2 else f"{number(ratio)} times"
    said = [
        f"a step took {duration(found.measured_step_time_s)}, against an expected {duration(found.step_time_s)} (80% "
        f"range {duration(found.step_time_s_low)} to {duration(found.step_time_s_high)}). That is {speed} the "
        "expected speed.",
        *sentences(found.remarks),
    ]
    return opening, " ".join(said)


def _memory(found: Diagnosis) -> str:
    """Of a job that has run, though by its settings it should not fit."""
    scenario, step = found.expected.scenario, found.expected.step
    if step.fits:
        return ""
    ran, mean = as_it_ran(scenario, step), scenario.training.mean_seq_len
    needs = f"{number(ran.results()['device_gib'])} GiB of each card's {number(ran.capacity_bytes / GIB)}"
    if ran.fits:
        return (
            f"Samples of the mean length, {number(mean)} tokens, need {needs}. A batch that reached the cap would "
            f"need {number(step.results()['device_gib'])} and run out of memory."
        )
    capped = mean is None and scenario.job is not None and scenario.job.capped
    length = " if samples reach the cap" if capped else " even at the samples' mean length" * (mean is not None)
    reasons = ["they are shorter"] * capped + ["the cards differ", "a setting differs"]
    if found.status == "slow":
        reasons.append("the driver spills into the host's memory, as on Windows, which is very slow")
    return f"As described, the job does not fit: it needs {needs}{length}. Since it ran, {listed(reasons, 'or')}."


def _figures(found: Diagnosis) -> dict[str, str]:
    expected = found.expected
    memory = f" It needs {number(expected.device_gib)} of {number(answer_text.capacity_gib(expected))} GiB per GPU."
    return {"job": found.scenario, "expected": answer_text.limit_words(expected) + memory * expected.fits}


def _notes(found: Diagnosis, naming: Naming, details: bool) -> list[str]:
    notes = [note for note in found.typed_notes if details or note.kind != "detail"]
    return [*sentences(notes, naming), *job_notes(found.expected.scenario, naming)]


def _advice(found: Diagnosis, naming: Naming) -> list[tuple[str, str]]:
    """Each change's gain and words. A run that is not as expected needs its cause first."""
    expected = found.expected
    changes = answer_text.shown_changes(expected)[:SHOWN] if expected.fits and not found.causes and found.normal else []
    rows = []
    for change in changes:
        words, cost = answer_text.change_words(change, naming), answer_text.change_cost(change)
        rows.append((answer_text.change_effect(expected, change), f"{words} ({cost})" if cost else words))
    return rows


def diagnosis_text(found: Diagnosis, naming: Naming = keyword, details: bool = False) -> str:
    causes = found.causes if details else found.causes[:SHOWN]
    help_ = [_CAUSES] * bool(causes)
    for cause in causes:
        help_ += [wrapped(f"  - {cause.words}.", "    "), wrapped(f"    To confirm: {cause.confirm}.", "    ")]
    if partial := found.partial_causes[: None if details else max(1, SHOWN - len(causes))]:
        help_ += [_PARTIAL, *(wrapped(f"  - {words}.", "    ") for words in partial)]
    if advice := _advice(found, naming):
        help_ += ["What would speed it up:", *(wrapped(f"  {gain:<6}{words}", " " * 8) for gain, words in advice)]
    where = "--details" if naming is flag else ".causes and .notes"
    more = [f"{len(causes)} of {len(found.causes)} causes are shown."] * (len(causes) < len(found.causes))
    more = [" ".join([*more, f"More: {where}."])] * (not details)
    blocks = [
        [wrapped(": ".join(decision(found)))],
        [wrapped(_memory(found))] * (not found.expected.fits),
        help_,
        [wrapped(f"  {name:<10}{text}", " " * 12) for name, text in _figures(found).items()],
        [*(wrapped(text, "  ") for text in _notes(found, naming, details)), *more],
    ]
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def diagnosis_html(found: Diagnosis, naming: Naming = keyword, verdict: bool = True) -> str:
    """Without the `verdict` for a page that has a headline of its own."""
    shown = _notes(found, naming, details=False)
    return render(
        "diagnosis.html",
        title=found.scenario,
        decision=verdict and decision(found),
        memory=_memory(found),
        color=palette.GREEN if found.normal and found.expected.fits else palette.ORANGE,
        heading=_CAUSES,
        causes=found.causes,
        partial_heading=_PARTIAL,
        partial=found.partial_causes,
        advice=_advice(found, naming),
        expected=_figures(found)["expected"],
        shown=shown,
        hidden=[text for text in _notes(found, naming, details=True) if text not in shown],
    )
