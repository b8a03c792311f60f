"""Is my run normal? A measured run against its expected range, and what would explain a gap."""

from __future__ import annotations

import dataclasses
from typing import Any

from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.scenario import SETTINGS, ModelLike, RigLike, Scenario
from gpumodel.analysis.uncertainty import rate_range
from gpumodel.calibration.rigs.causes import NEAR, Cause, causes_of, shows_p2p
from gpumodel.calibration.rigs.runs import MEASURES, step_time_of
from gpumodel.core.errors import InputError
from gpumodel.core.hardware.cluster import Cluster
from gpumodel.core.settings import refuse_unknown
from gpumodel.core.timing.step import Step
from gpumodel.core.workload.training import Training
from gpumodel.reports.estimate import limit_words, title
from gpumodel.reports.words import duration, gain, number

WELL_BELOW = 0.8  # of the expected speed: worth explaining even inside a wide range
SLOW_LINKS = 0.5  # a rig with a link factor below this has made a fault look normal


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """A measured run beside the model's 80% range."""

    scenario: str
    normal: bool  # inside the range
    status: str  # normal, slow or fast
    speed_ratio: float  # measured throughput over expected
    measured_step_time_s: float
    step_time_s: float  # expected
    step_time_s_low: float
    step_time_s_high: float
    verdict: str
    causes: tuple[Cause, ...]
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "causes": [dataclasses.asdict(cause) for cause in self.causes], "notes": list(self.notes)}

    def __repr__(self) -> str:
        lines = [self.scenario, self.verdict]
        if self.causes:
            lines += ["", "Each of these alone would explain the gap:"]
            lines += [f"  - {cause.words}.\n      To confirm: {cause.confirm}." for cause in self.causes]
        return "\n".join([*lines, "", *self.notes])


def status_of(step: Step, measured_s: float) -> str:
    low, high = rate_range(step)
    ratio = step.schedule.step_s / measured_s
    return "slow" if ratio < low else "fast" if ratio > high else "normal"


def diagnosis(scenario: Scenario, measured: dict[str, Any]) -> Diagnosis:
    expected = Estimate(scenario)
    if expected._is_grid:
        raise InputError("A setting is an array, and a diagnosis is of one run. Give single values.")
    step, measured_s = expected._step, step_time_of(scenario, measured)
    step_s, (low, high), status = expected.step_time_s, rate_range(step), status_of(step, measured_s)
    ratio = step_s / measured_s
    as_rate = measured.get("measured_step_time_s") is None
    causes = causes_of(scenario, step, measured_s, as_rate) if status != "normal" or ratio < WELL_BELOW else []
    opening = {
        "slow": "Slower than expected",
        "fast": "Faster than expected",
        "normal": "Inside the range, but well below its middle" if causes else "Normal",
    }[status]
    speed = f"{ratio:.0%} of" if 0.01 <= ratio < 2 else f"{number(ratio)} times"
    verdict = (
        f"{opening}: a step took {duration(measured_s)}, against an expected {duration(step_s)} (80% range "
        f"{duration(step_s / high)} to {duration(step_s / low)}). That is {speed} the expected speed."
    )
    if status != "normal" and low / NEAR < ratio < high * NEAR:
        verdict += " It is not far outside, and one healthy run in five lies outside such a range."
    elif status != "normal" and not causes:
        verdict += " No single cause explains the gap: check the model and the batch settings."
    slow_links = min(step.inputs.factors.link_speed, step.inputs.factors.network_speed, step.inputs.factors.bus_speed)
    if slow_links < SLOW_LINKS and scenario.cluster.gpus > 1:
        verdict += (
            f" But that is by your rig's own runs, whose links reach {slow_links:.0%} of what the model expects: "
            "diagnose without the rig to see why."
        )
    notes = [_as_described(expected), *expected.notes, *_p2p_advice(scenario, step)]
    ends = float(step_s / high), float(step_s / low)
    return Diagnosis(
        title(scenario), status == "normal", status, ratio, measured_s, step_s, *ends, verdict, (*causes,), (*notes,)
    )


def _as_described(expected: Estimate) -> str:
    if expected.fits:
        return f"As described, the job is {expected.verdict[0].lower()}{expected.verdict[1:]}"
    limit = limit_words(expected)
    return (
        f"As described, the job is {limit[0].lower()}{limit[1:]} But by the model it needs "
        f"{number(expected.device_gib)} GiB and does not fit. If it ran, a setting differs, or the driver spills into "
        "the host's memory, as it does on Windows, which is very slow."
    )


def _p2p_advice(scenario: Scenario, step: Step) -> list[str]:
    """For several GeForce cards that have neither NVLink nor P2P. docs/rig.md has the sources."""
    cluster, gpu = scenario.cluster, scenario.cluster.gpu
    if cluster.gpus_per_node == 1 or gpu.segment != "consumer" or gpu.vendor != "NVIDIA" or gpu.p2p:
        return []
    if step.inputs.fabric.nvlink_gpus or (gpu.bf16_tflops is None):
        return []
    patched = Scenario(scenario.model, cluster, scenario.training).replace(p2p=True, bus_gb_s=None).step_inputs()
    patched.factors = dataclasses.replace(step.inputs.factors, link_speed=1.0)  # that was fitted to the old path
    worth = step.schedule.step_s / Step(patched).schedule.step_s
    effect = f"Here the model expects {gain(worth)} from it." if worth >= 1.03 else "Here it would gain little."
    if shows_p2p(step.inputs.fabric):
        effect = "The measured bus is faster than host memory allows, so this machine seems to have it already."
    needs = "a large BAR and the IOMMU off or in passthrough, and NCCL_P2P_LEVEL=SYS for three or more cards"
    patch = (
        f"P2P on the {gpu.name} takes a patched driver, {needs}; without that variable NCCL still uses host memory."
        if step.inputs.fabric.p2p
        else f"The {gpu.name} has no P2P on the stock driver, so its traffic goes through host memory. The unofficial "
        f"tinygrad driver patch turns P2P on; it needs {needs}. {effect}"
    )
    return [
        patch,
        "Early RTX 40 drivers (520, 525.85) claim P2P, then hang or corrupt data: use 550.40.07 or newer. "
        "NCCL_P2P_DISABLE=1 avoids the hang, but protects NCCL alone, not copies between GPUs. On those drivers "
        "accelerate also sets NCCL_IB_DISABLE=1, which puts a job on several nodes on TCP.",
    ]


def diagnose(
    model: ModelLike | None = None,
    cluster: Cluster | None = None,
    training: Training | None = None,
    *,
    rig: RigLike = None,
    **settings: Any,
) -> Diagnosis:
    """Say whether a measured run is normal, and which single causes would explain a gap.

    Takes the arguments of `estimate`, and one of `measured_step_time_s`, `measured_tokens_per_s_per_gpu` and
    `measured_samples_per_s_per_gpu`.
    """
    refuse_unknown(settings, SETTINGS | MEASURES)
    measured = {name: settings.pop(name) for name in MEASURES if name in settings}
    return diagnosis(Scenario.of(model, cluster, training, rig, **settings), measured)
