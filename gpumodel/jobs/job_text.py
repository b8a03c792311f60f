"""A job's files in words: what was read, what was assumed, and what is not modelled."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from gpumodel.errors import printable, shown
from gpumodel.inputs.training import Training
from gpumodel.jobs import Job
from gpumodel.reports.naming import Naming, keyword, value_words
from gpumodel.reports.words import duration, listed, number, wrapped

_MOST_KEYS = 12
_RATES = {
    "tokens_per_s": "tokens/s in all",
    "tokens_per_s_per_gpu": "tokens/s a GPU",
    "samples_per_s": "samples/s in all",
    "mean_seq_len": "tokens a sample",
}


class FilledByJob(Protocol):
    """What these notes read of a scenario."""

    @property
    def job(self) -> Job | None: ...
    @property
    def from_job(self) -> frozenset[str]: ...
    @property
    def stated(self) -> dict[str, Any]: ...
    @property
    def training(self) -> Training: ...


def job_naming(job: Job | None, otherwise: Naming = keyword) -> Naming:
    """Name a setting in the keys of the job's own tool, where it has any."""
    if job is None:
        return otherwise
    return lambda name, value: (value is not None and job.spelled(name, value)) or otherwise(name, value)


def _pairs(settings: Mapping[str, Any], names: Iterable[str]) -> str:
    return ", ".join(f"{name}={printable(value_words(settings[name]))}" for name in names)


def _files(job: Job) -> str:
    return listed(dict.fromkeys(f"{file.name} ({file.label})" for file in job.files))


def _measurement(job: Job) -> str:
    measured, log = job.measured, job.timed_by
    figures = [f"{number(measured[name])} {unit}" for name, unit in _RATES.items() if name in measured]
    if log is not None:
        kind = "without the warm-up" if log.steady else "the whole run's mean, with warm-up, evaluations and saves"
        figures.insert(0, f"{duration(measured['step_time_s'])} a step ({kind})")
    return ", ".join(figures)


def _warnings(job: Job) -> list[str]:
    keys = {key: value for file in job.files for key, value in file.ignored.items()}
    named = [f"{printable(key[:60])}: {shown(value)}" for key, value in list(keys.items())[:_MOST_KEYS]]
    named += [f"{len(keys) - _MOST_KEYS} more"] * (len(keys) > _MOST_KEYS)
    lines = [f"Not modelled: {'; '.join(named)}."] if keys else []
    lines += [
        f"Warning: {key} names {shown(path)}, which was not found, so its sharding and offload are not known. "
        "Give that file too."
        for key, path in job.missing.items()
    ]
    for fact, loser, winner in job.overruled:
        first, second = (f"{_pairs(file.stated, [fact])} in {file.name}" for file in (winner, loser))
        lines.append(f"Warning: {first} is used, and not {second}.")
    return lines


def job_notes(scenario: FilledByJob, naming: Naming = keyword, hidden: Iterable[str] = ()) -> list[str]:
    """For an answer about a scenario that came from a job. `hidden` are settings that the answer chose itself."""
    job = scenario.job
    if job is None:
        return []
    values = job.settings | scenario.stated
    names = [name for name in values if name in scenario.from_job and name not in hidden]
    read = [name for name in names if name in job.settings and name not in job.assumed]
    assumed = [name for name in names if name not in read]
    lines = [f"Read from {_files(job)}: {_pairs(values, read) or 'no settings'}."]
    lines += [f"Assumed, as the files do not say: {_pairs(values, assumed)}."] * bool(assumed)
    return lines + job_warnings(scenario, naming)


def job_warnings(scenario: FilledByJob, naming: Naming = keyword) -> list[str]:
    job, lines = scenario.job, []
    if job is None:
        return []
    if job.capped and scenario.training.mean_seq_len is None:
        lines.append(
            f"Assumed: every sample is as long as the cap. Without packing most are shorter, and steps faster: give "
            f"{naming('mean_seq_len', None)}, or a log that counts tokens."
        )
    return lines + _warnings(job)


def job_text(job: Job) -> str:
    settings = job.settings
    rows = {
        "files": _files(job),
        "read": _pairs(settings, (name for name in settings if name not in job.assumed)),
        "assumed": _pairs(settings, (name for name in settings if name in job.assumed)),
        "measured": _measurement(job),
    }
    lines = [wrapped(f"{title:<10}{text}", " " * 10) for title, text in rows.items() if text]
    if job.timed_by is None and any(not file.tool for file in job.files):
        lines.append("The log gives no time of a step after the warm-up.")
    if job.capped and "seq_len" in settings and "mean_seq_len" not in settings:
        lines.append("Samples are not packed, so seq_len is only a cap.")
    return "\n".join([*lines, *(wrapped(line, "  ") for line in _warnings(job))])
