"""A training job's own files: the configs that start it and the logs that it writes. docs/jobs.md lists the formats."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpumodel.errors import InputError
from gpumodel.jobs.documents import MAX_CONFIG_BYTES, is_command, parse_document
from gpumodel.jobs.facts import TRAINER, File
from gpumodel.jobs.job import Job
from gpumodel.jobs.logs import MAX_LOG_BYTES, ascii_text, read_log
from gpumodel.jobs.tools import has_mark, read_config
from gpumodel.readers.sources import Named, named
from gpumodel.readers.text import check_size, decode

__all__ = ["Job", "JobLike", "Named", "as_job", "files_in", "is_job", "jobs_of", "read_job"]

JobLike = Job | Named | str | bytes | os.PathLike[str] | list[Any] | tuple[Any, ...] | None

KINDS = (
    "a config of axolotl, LLaMA-Factory, TRL, the Trainer, accelerate or DeepSpeed, "
    "nor a log of the Trainer, DeepSpeed, nanoGPT, nanochat, torchtitan or Megatron"
)


def read_job(*files: Any) -> Job:
    """Read a job's configs and logs, in any order. Each is a path, pasted text or bytes.

    The result is a dict: `settings`, with the tool's defaults; what was `measured`, such as `step_time_s`; and the keys
    that are `ignored` because they are not modelled. Give it, or the files, as the `job` of other functions.
    """
    if not files:
        raise InputError("job: nothing to read. Give a training config, its log, or both.")
    found = []
    for source in (named(file, "job", MAX_LOG_BYTES) for file in files):
        if not (read := files_in(source)):
            raise InputError(f"{source.name}: not {KINDS}.")
        found += read
    return _joined(found)


def as_job(job: JobLike) -> Job | None:
    if job is None or isinstance(job, Job):
        return job
    return read_job(*job) if isinstance(job, list | tuple) and not isinstance(job, Named) else read_job(job)


def is_job(source: Named) -> bool:
    """Whether it is a training config or log. A damaged config is refused."""
    return bool(files_in(named(source, "job", MAX_LOG_BYTES)))


def jobs_of(files: Iterable[File]) -> list[Job]:
    """Several runs' files, one run after another. A run ends where a file contradicts it, or is a second config."""
    groups: list[list[File]] = []
    for file in files:
        if not groups or (_joined(groups[-1]).is_timed and not _is_one_job([*groups[-1], file])):
            groups.append([])
        groups[-1].append(file)
    return list(map(_joined, groups))


def _is_one_job(files: list[File]) -> bool:
    try:
        _joined(files)
    except InputError:
        return False
    return sum(file.rank == TRAINER for file in files) <= 1


def files_in(source: Named) -> list[File]:
    """Empty if it is neither a config nor a log. A log may print its config, so a config must parse whole."""
    name, data, folder = source
    check_size(len(data), MAX_LOG_BYTES, name)
    head, configs, refusal = ascii_text(data[:MAX_CONFIG_BYTES]), [], None
    if '"log_history"' not in head and has_mark(head):
        try:
            check_size(len(data), MAX_CONFIG_BYTES, name)
            document = parse_document(decode(data, name), name)
        except InputError as error:
            refusal = error
        else:
            configs = [dataclasses.replace(file, folder=folder) for file in read_config(document, name)]
    if configs and not is_command(head):
        return configs
    log = read_log(data, name)
    if refusal and not log:
        raise refusal
    return [log] if log else configs


def _joined(given: list[File]) -> Job:
    """With the files that these name. One that the user gave stands in for the one that is named."""
    files, missing = list(given), dict[str, str]()
    for file in files:  # it grows, since a named file may name another
        for key, path in file.names.items():
            tool = "deepspeed" if "deepspeed" in key else "accelerate" if key == "config_file" else "fsdp"
            if all(one.tool != tool for one in files):
                files += (read := _named_file(path, file.folder, tool))
                missing |= {} if read else {key: path}
        if "model" in file.stated and (place := _find(f"{file.stated['model']}/config.json", file.folder)):
            file.stated["model"] = os.path.join(place.parent, "")  # noqa: PTH118  (the slash marks it as a folder)
    return Job(files, missing)


def _find(path: str, folder: Path | None) -> Path | None:
    """Tools read a path from where they were started: here, or at or above the config. An upload has no such place."""
    places = [] if folder is None else [Path(), folder, *folder.absolute().parents]
    tried = (place / os.path.expanduser(path) for place in places)  # noqa: PTH111  (os.path takes any text)
    return next((one for one in tried if os.path.isfile(one)), None)  # noqa: PTH113


def _named_file(path: str, folder: Path | None, tool: str) -> list[File]:
    place = _find(path, folder) or _find(path.rpartition("/")[2], folder)
    if place is None:
        return []
    name, data, own_folder = named(place, "job", MAX_CONFIG_BYTES)
    document = parse_document(decode(data, name), name)
    read = read_config({"fsdp_config": document} if tool == "fsdp" else document, name, tool)
    return [dataclasses.replace(file, folder=own_folder) for file in read]
