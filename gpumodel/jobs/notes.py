"""What an answer says of the job that it came from: what was read and assumed, and what to edit."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gpumodel.jobs.edits import JobScenario, Settings, Setup, config_edits, edits_between, in_configs
from gpumodel.jobs.job import Job, pairs
from gpumodel.reports.notes import Naming, keyword, settings_words
from gpumodel.vectorized.arrays import anywhere


def edit_words(
    scenario: JobScenario,
    settings: Settings,
    naming: Naming = keyword,
    whole: bool = False,
    without: Iterable[str] = (),
) -> str:
    """A change of settings in the keys of the job's own tool. `naming` names the others, except those `without`."""
    edits = config_edits(scenario, settings, whole)
    written = set() if scenario.job is None or edits is None else in_configs(scenario.job, settings)
    others = settings_words(
        {name: value for name, value in settings.items() if name not in {*written, *without}}, naming
    )
    return ", ".join(filter(None, [*(edits or ()), others]))


def job_naming(job: Job | None, otherwise: Naming = keyword) -> Naming:
    """Name one setting in the keys of the job's own tool, where it has any."""

    def naming(name: str, value: Any) -> str:
        if job is None or value is None or not in_configs(job, [name]):
            return otherwise(name, value)
        edits = edits_between(job, {}, {name: value}, Setup(gpus=2))
        return ", ".join(edits) if edits else otherwise(name, value)

    return naming


def job_notes(scenario: JobScenario, naming: Naming = keyword, hidden: Iterable[str] = ()) -> list[str]:
    """For an answer about a scenario that came from a job. `hidden` are settings that the answer chose itself."""
    job = scenario.job
    if job is None:
        return []
    values = job.settings | scenario.stated
    if not (anywhere(scenario.model.linear_layers) and anywhere(scenario.training.cp > 1)):
        hidden = {*hidden, "linear_cp"}
    names = [name for name in values if name in scenario.from_job and name not in hidden]
    read = [name for name in names if name in job.settings and name not in job.assumed]
    assumed = [name for name in names if name not in read]
    lines = [f"Read from {job.file_words()}: {pairs(values, read) or 'no settings'}."]
    lines += [f"Assumed, as the files do not say: {pairs(values, assumed)}."] * bool(assumed)
    return lines + job_warnings(scenario, naming)


def job_warnings(scenario: JobScenario, naming: Naming = keyword) -> list[str]:
    job, lines = scenario.job, []
    if job is None:
        return []
    if job.capped and scenario.training.mean_seq_len is None:
        lines.append(
            f"Assumed: every sample is as long as the cap. Without packing most are shorter, and steps faster: give "
            f"{naming('mean_seq_len', None)}, or a log that counts tokens."
        )
    return lines + job.warnings()
