"""A training job's own files: the configs that start it and the logs that it writes. docs/jobs.md lists the formats."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gpumodel.core.errors import InputError
from gpumodel.readers.jobs.documents import MAX_CONFIG_BYTES, parse_document
from gpumodel.readers.jobs.facts import TRAINER, File
from gpumodel.readers.jobs.job import Job
from gpumodel.readers.jobs.logs import MAX_LOG_BYTES, read_log
from gpumodel.readers.jobs.tools import has_mark, read_config
from gpumodel.readers.sources import Named, named
from gpumodel.readers.text import check_size, decode

__all__ = ["Job", "JobLike", "Named", "as_job", "is_job", "jobs_in", "read_job"]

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
    found, folders, missing = [], [], {}
    for source in (named(file, "job", MAX_LOG_BYTES) for file in files):
        if not (read := files_in(source)):
            raise InputError(f"{source.name}: not {KINDS}.")
        found += read
        folders += [source.folder] * len(read)
    for file, folder in list(zip(found, folders, strict=True)):
        for key, path in file.names.items():
            tool = "deepspeed" if "deepspeed" in key else "accelerate" if key == "config_file" else "trainer"
            if tool == "trainer" or all(one.tool != tool for one in found):  # else the user gave it
                found += (read := list(_named_file(path, folder, tool)))
                missing |= {} if read else {key: path}
        if "model" in file.stated and (place := _find(f"{file.stated['model']}/config.json", folder)):
            file.stated["model"] = os.path.join(place.parent, "")  # noqa: PTH118  (the slash marks it as a folder)
    return Job(found, missing)


def as_job(job: JobLike) -> Job | None:
    if job is None or isinstance(job, Job):
        return job
    return read_job(*job) if isinstance(job, list | tuple) and not isinstance(job, Named) else read_job(job)


def is_job(source: Named) -> bool:
    """Whether it is a training config or log. A damaged config is refused."""
    return bool(files_in(source))


def jobs_in(sources: Iterable[Named]) -> list[Job]:
    """Several runs' files, one run after another. A run ends where a file contradicts it, or is a second config."""
    jobs: list[Job] = []
    group: list[Named] = []
    for source in sources:
        try:
            joined = read_job(*group, source)
        except InputError:
            if not (jobs and jobs[-1].is_timed):
                raise
            joined = None
        if jobs and jobs[-1].is_timed and (joined is None or sum(file.rank == TRAINER for file in joined.files) > 1):
            jobs.append(read_job(source))
            group = []
        elif joined is not None:
            jobs[-1:] = [joined]
        group.append(source)
    return jobs


def files_in(source: Named) -> list[File]:
    """A log may print its config, so only what parses whole is a config."""
    name, data = source.name, source.content
    check_size(len(data), MAX_LOG_BYTES, name)
    head, refusal = data[:MAX_CONFIG_BYTES].replace(b"\0", b""), None
    if b'"log_history"' not in head and has_mark(head.decode("ascii", "ignore")):
        try:
            check_size(len(data), MAX_CONFIG_BYTES, name)
            document = parse_document(decode(data, name), name)
        except InputError as error:
            refusal = error
        else:
            is_command = b"--" in head and not re.search(rb"(?m)^\W*\w+\W?:", head)
            if not (is_command and read_log(data, name)) and (configs := list(read_config(document, name))):
                return configs
    log = read_log(data, name)
    if refusal and not log:
        raise refusal
    return [log] if log else []


def _find(path: str, folder: Path | None) -> Path | None:
    """Tools read a path from where they were started: here, or at or above the config. An upload has no such place."""
    places = [] if folder is None or not path else [Path(), folder, *folder.absolute().parents]
    tried = (place / os.path.expanduser(path) for place in places)  # noqa: PTH111  (os.path takes any text)
    return next((one for one in tried if os.path.exists(one)), None)  # noqa: PTH110


def _named_file(path: str, folder: Path | None, tool: str) -> Iterator[File]:
    if place := _find(path, folder) or _find(path.rpartition("/")[2], folder):
        name, data, _ = named(place, "job", MAX_CONFIG_BYTES)
        document = parse_document(decode(data, name), name)
        for file in read_config({"fsdp_config": document} if tool == "trainer" else document, name, tool):
            file.defaults = {} if tool == "trainer" else file.defaults
            yield file
