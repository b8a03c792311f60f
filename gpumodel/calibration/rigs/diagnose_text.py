"""A diagnosis in words: whether the run is normal, then why not, or what would speed it up."""

from __future__ import annotations

from gpumodel.analysis import answer as estimate
from gpumodel.analysis.note_text import sentences
from gpumodel.analysis.scenario import Scenario
from gpumodel.calibration.rigs.diagnose import Diagnosis, as_it_ran
from gpumodel.core.arrays import GIB
from gpumodel.core.step import Step
from gpumodel.jobs.job_text import job_naming, job_notes
from gpumodel.reports import palette
from gpumodel.reports.naming import Naming, flag, keyword
from gpumodel.reports.render import render
from gpumodel.reports.words import duration, number, wrapped

SHOWN = 3  # causes in a short answer
_CAUSES = "Each of these alone would explain the gap:"
_SENTENCES = {
    "near_the_range": "It is not far outside, and one healthy run in five lies outside such a range.",
    "no_cause": "No single cause explains the gap: check the model and the batch settings.",
    "own_run": "Your rig was fitted to this very job, so the run is judged without the rig's factors.",
    "slow_rig": "That is by your rig, which runs this job at {share:percent} of a usual machine's speed: diagnose "
    "without the rig to see why.",
    "unlike_the_log": "the log's time is for {settings:settings}, but it is judged with {used}.",
    "p2p_patch": "The {gpu} has no P2P on the stock driver, so its traffic goes through host memory. The unofficial "
    "tinygrad patch turns it on; it needs a large BAR, the IOMMU off or in passthrough, and NCCL_P2P_LEVEL=SYS for "
    "three or more cards.",
    "p2p_shown": "The measured bus is faster than host memory allows, so this machine seems to have it already.",
    "p2p_gain": "Here P2P would gain {gain:percent}.",
    "p2p_no_gain": "Here P2P would gain little.",
    "p2p_drivers": "Early RTX 40 drivers (520, 525.85) claim P2P, then hang or corrupt data: use 550.40.07 or newer. "
    "NCCL_P2P_DISABLE=1 avoids the hang, but protects NCCL alone, not copies between GPUs. On those drivers "
    "accelerate also sets NCCL_IB_DISABLE=1, which puts a job on several nodes on TCP.",
}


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
        *sentences(found.remarks, own=_SENTENCES),
    ]
    return opening, " ".join(said)


def memory_remark(scenario: Scenario, step: Step) -> str:
    """Of a job that has run, though by its settings it should not fit."""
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
    return (
        f"As described, the job does not fit: it needs {needs}{length}. So {'they are shorter, ' * capped}the cards or "
        "a setting differ, or the driver spills into the host's memory, as on Windows, which is very slow."
    )


def _memory(found: Diagnosis) -> str:
    return memory_remark(found.expected.scenario, found.expected.step)


def verdict(found: Diagnosis) -> str:
    return f"{': '.join(decision(found))} {_memory(found)}".strip()


def _figures(found: Diagnosis) -> dict[str, str]:
    expected = found.expected
    memory = f" It needs {number(expected.device_gib)} of {number(estimate.capacity_gib(expected))} GiB a GPU."
    return {"job": found.scenario, "expected": estimate.limit_words(expected) + memory * expected.fits}


def _notes(found: Diagnosis, naming: Naming, details: bool) -> list[str]:
    notes = [note for note in found.typed_notes if details or note.kind != "detail"]
    return [*sentences(notes, naming, _SENTENCES), *job_notes(found.expected.scenario, naming)]


def all_notes(found: Diagnosis) -> list[str]:
    limit, parts = estimate.limit(found.expected)
    return [f"As described, the job is {limit.lower()}: {parts}", *_notes(found, keyword, details=True)]


def _advice(found: Diagnosis, naming: Naming) -> list[tuple[str, str]]:
    """Each change's gain and words. A run that is not as expected needs its cause first."""
    expected, named = found.expected, job_naming(found.expected.scenario.job, naming)
    changes = estimate.shown_changes(expected)[:SHOWN] if expected.fits and not found.causes and found.normal else []
    return [
        (estimate.change_effect(expected, change), estimate.change_words(change, named) + (cost and f" ({cost})"))
        for change in changes
        for cost in [estimate.change_cost(change)]
    ]


def diagnosis_text(found: Diagnosis, naming: Naming = keyword, details: bool = False) -> str:
    causes = found.causes if details else found.causes[:SHOWN]
    help_ = [_CAUSES] * bool(causes)
    for cause in causes:
        help_ += [wrapped(f"  - {cause.words}.", "    "), wrapped(f"    To confirm: {cause.confirm}.", "    ")]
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


def diagnosis_html(found: Diagnosis, naming: Naming = keyword) -> str:
    shown = _notes(found, naming, details=False)
    return render(
        "diagnosis.html",
        title=found.scenario,
        decision=decision(found),
        memory=_memory(found),
        color=palette.GREEN if found.normal and found.expected.fits else palette.ORANGE,
        heading=_CAUSES,
        causes=found.causes,
        advice=_advice(found, naming),
        expected=_figures(found)["expected"],
        shown=shown,
        hidden=[text for text in _notes(found, naming, details=True) if text not in shown],
    )
