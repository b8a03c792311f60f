"""Is my run normal? A measured run against its expected range, and what would explain a gap."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.notes import Note, note
from gpumodel.analysis.scenario import SETTINGS, ModelLike, Scenario
from gpumodel.analysis.uncertainty import LEAST_LEAD, rate_range
from gpumodel.analysis.what_if import step_with
from gpumodel.calibration.rigs.causes import NEAR, Cause, causes_of, shows_p2p
from gpumodel.calibration.rigs.readings import Reading
from gpumodel.calibration.rigs.runs import measurement
from gpumodel.calibration.rigs.stored_runs import MEASURES, RigLike, Run, as_rig, runs_on, step_time_of
from gpumodel.core.factors import Factors
from gpumodel.core.step import Step
from gpumodel.errors import InputError
from gpumodel.inputs.cluster import Cluster
from gpumodel.inputs.rig import Rig
from gpumodel.inputs.settings import refuse_unknown
from gpumodel.inputs.training import Training
from gpumodel.jobs import JobLike, as_job

WELL_BELOW = 0.8  # of the expected speed: worth explaining even inside a wide range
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
        from gpumodel.analysis.answer import title

        return title(self.expected.scenario)

    @property
    def verdict(self) -> str:
        from gpumodel.calibration.rigs.diagnose_text import verdict

        return verdict(self)

    @property
    def notes(self) -> tuple[str, ...]:
        from gpumodel.calibration.rigs.diagnose_text import all_notes

        return tuple(all_notes(self))

    def to_dict(self) -> dict[str, Any]:
        names = ("scenario", "normal", "status", "speed_ratio", *_TIMES, "verdict")
        causes = [{name: getattr(one, name) for name in ("name", "value", "words", "confirm")} for one in self.causes]
        return {**{name: getattr(self, name) for name in names}, "causes": causes, "notes": list(self.notes)}

    def __repr__(self) -> str:
        from gpumodel.calibration.rigs.diagnose_text import diagnosis_text

        return diagnosis_text(self)

    def _repr_html_(self) -> str:
        from gpumodel.calibration.rigs.diagnose_text import diagnosis_html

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


class Check(NamedTuple):
    """One of a rig's runs, against the rig before and after its factors were fitted."""

    run: Run
    before: Step
    status: str
    fitted_s: float

    def to_dict(self) -> dict[str, Any]:
        times = {"step_time_s": float(self.before.schedule.step_s), "fitted_step_time_s": self.fitted_s}
        return {"row": self.run.row, "measured_step_time_s": self.run.step_time_s, **times, "status": self.status}


def checks(rig: Rig, reading: Reading) -> list[Check]:
    found = []
    for run in runs_on(rig, [reading]):
        plain = _unfitted(run.scenario)
        before, after = Step(plain.step_inputs()), Step(run.scenario.step_inputs())
        found.append(
            Check(
                run._replace(scenario=plain), before, status_of(before, run.step_time_s), float(after.schedule.step_s)
            )
        )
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
    own = (Step(run.scenario.step_inputs()).schedule.step_s for run in runs_on(rig, rig.readings))
    if any(math.isclose(step_s, expected.step_time_s, rel_tol=1e-3) for step_s in own):
        return plain, [note("detail", "own_run")]
    slow = status_of(plain.step, measured_s) == "slow"
    return expected, [note("detail", "slow_rig", share=plain.step_time_s / expected.step_time_s)] * slow


def diagnosis(scenario: Scenario, measured: dict[str, Any]) -> Diagnosis:
    if scenario.arrays():
        raise InputError("A setting is an array, and a diagnosis is of one run. Give single values.")
    given = {name: value for name, value in measured.items() if value is not None}
    measured_s = step_time_of(scenario, given or measurement(scenario))
    expected, remarks = _judged(scenario, measured_s)
    step, step_s = expected.step, expected.step_time_s
    (low, high), status, ratio = rate_range(step), status_of(step, measured_s), step_s / measured_s
    typed = ["time"] if "measured_step_time_s" in given else ["rate"] if given else []
    causes = causes_of(expected.scenario, step, measured_s, typed) if status != "normal" or ratio < WELL_BELOW else []
    if status != "normal" and low / NEAR < ratio < high * NEAR:
        remarks.append(note("detail", "near_the_range"))
    elif status != "normal" and not causes:
        remarks.append(note("detail", "no_cause"))
    notes = [one for one in expected.typed_notes if one.kind != "range"]
    notes += [*([] if given else _unlike_the_log(scenario)), *_p2p_advice(expected.scenario, step)]
    ends = float(step_s / high), float(step_s / low)
    return Diagnosis(status, measured_s, step_s, *ends, tuple(causes), expected, tuple(remarks), tuple(notes))


def _unlike_the_log(scenario: Scenario) -> Iterator[Note]:
    """A log's time is of the job that its files describe."""
    job, now = scenario.job, vars(scenario.cluster) | vars(scenario.training)
    for name in ("gpus_per_node", "micro_batch", "grad_accum", "seq_len"):
        if job and name not in job.assumed and job.settings.get(name, now[name]) != now[name]:
            yield note("warning", "unlike_the_log", settings=((name, job.settings[name]),), used=now[name])


def _p2p_advice(scenario: Scenario, step: Step) -> Iterator[Note]:
    """For several GeForce cards that have neither NVLink nor P2P. docs/rig.md has the sources."""
    cluster, gpu, fabric = scenario.cluster, scenario.cluster.gpu, step.inputs.fabric
    geforce = gpu.segment == "consumer" and gpu.vendor == "NVIDIA" and gpu.bf16_tflops is not None
    if cluster.gpus_per_node == 1 or not geforce or gpu.p2p or fabric.nvlink_gpus:
        return
    gain = step.schedule.step_s / step_with(scenario, {"p2p": True, "bus_gb_s": None}).schedule.step_s
    yield note("detail", "p2p_patch", gpu=gpu.name)
    if shows_p2p(fabric):
        yield note("detail", "p2p_shown")
    elif not fabric.p2p:
        yield note("detail", "p2p_gain" if gain >= LEAST_LEAD else "p2p_no_gain", gain=float(gain) - 1)
    yield note("detail", "p2p_drivers")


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
