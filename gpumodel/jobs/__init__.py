"""A training job's own files: the configs that start it and the logs that it writes. docs/jobs.md lists the formats."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpumodel.errors import InputError, shown
from gpumodel.jobs.documents import MAX_CONFIG_BYTES, is_script, parse_documents, without_comments
from gpumodel.jobs.facts import TRAINER, JobFile
from gpumodel.jobs.job import Job, is_given, tool_named_by
from gpumodel.jobs.logs import MAX_LOG_BYTES, log_text, read_log
from gpumodel.jobs.tools import has_mark, read_config, reason, refuse_foreign, tool_of
from gpumodel.readers.models import stored_bits
from gpumodel.readers.text import Named, as_text, check_size, decode, named, parse_json, read_bytes

__all__ = ["Job", "JobLike", "Named", "as_job", "files_in", "is_job", "jobs_of", "read_job"]

JobLike = Job | Named | str | bytes | os.PathLike[str] | list[Any] | tuple[Any, ...] | None

KINDS = (
    "a config of axolotl, LLaMA-Factory, ms-swift, TRL, the Trainer, accelerate or DeepSpeed, "
    "nor a log of the Trainer, ms-swift, DeepSpeed, nanoGPT, nanochat, torchtitan or Megatron"
)


def read_job(*files: Any) -> Job:
    """Read a job's configs and logs, in any order. Each is a path, pasted text or bytes.

    The result is a dict: `settings`, with the tool's defaults; what was `measured`, such as `step_time_s`; and the keys
    that are `ignored` because they are not modelled. Give it, or the files, as the `job` of other functions,
    which refuse it if such a key changes what trains or what is computed.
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


def jobs_of(files: Iterable[JobFile]) -> list[Job]:
    """Several runs' files, one run after another. A run ends where a file contradicts it, or is a second config."""
    groups: list[list[JobFile]] = []
    for file in files:
        if not groups or (_joined(groups[-1]).is_timed and not _is_one_job([*groups[-1], file])):
            groups.append([])
        groups[-1].append(file)
    return list(map(_joined, groups))


def _is_one_job(files: list[JobFile]) -> bool:
    try:
        _joined(files)
    except InputError:
        return False
    return sum(file.rank == TRAINER for file in files) <= 1


def files_in(source: Named) -> list[JobFile]:
    """Empty if it is neither a config nor a log. A log may print its config, so a config must parse whole."""
    name, data, folder = source
    check_size(len(data), MAX_LOG_BYTES, name)
    head, configs, refusal = as_text(data[:MAX_CONFIG_BYTES]).replace("\xa0", " "), [], None
    script = is_script(head)
    if '"log_history"' not in head:
        try:
            refuse_foreign(head, name)
            configs = _configs(source) if has_mark(head) else []
        except InputError as error:
            refusal = error
    if configs and not script:
        return [dataclasses.replace(file, folder=folder) for file in configs]
    text = log_text(data)
    log = read_log(without_comments(text) if script or refusal else text, name)
    if refusal and not log:
        raise refusal
    return [*(dataclasses.replace(file, folder=folder) for file in configs), *filter(None, [log])]


def _configs(source: Named) -> list[JobFile]:
    """Of a script's commands, the one that trains."""
    name, data, _ = source
    check_size(len(data), MAX_CONFIG_BYTES, name)
    style, documents = parse_documents(decode(data, name), name)
    found = [(tool, one) for one in documents if (tool := tool_of(one, style) or _script_of_config(one, style))]
    if any(one != found[0] for one in found):
        raise InputError(f"{name}: starts {len(found)} jobs. Give the command of one.")
    return [file for tool, document in found[:1] for file in read_config(document, name, tool, style)]


def _script_of_config(document: dict[str, Any], style: str) -> str:
    """A script that takes its keys from a file, as in `python sft.py --config a.yaml`, is on the Trainer at least."""
    return "trainer" if style == "flags" and "config" in document and ".py" in document["command"] else ""


def _joined(given: list[JobFile]) -> Job:
    """With the files that these name. One that the user gave stands in for the one that is named."""
    files = _with_command(given)
    for file in files:  # it grows, since a named file may name another
        for key, path in file.names.items():
            files += [] if is_given(key, files) else _named_file(path, file.folder, tool_named_by(key))
        if "model" in file.stated and (place := _find(f"{file.stated['model']}/config.json", file.folder)):
            file.stated["model"] = os.path.join(place.parent, "")  # noqa: PTH118  (the slash marks it as a folder)
            with contextlib.suppress(InputError):  # a damaged one is refused when the model is read
                bits = stored_bits(parse_json(decode(read_bytes(place, MAX_CONFIG_BYTES), ""), "", infinity=True))
                file.stated |= {"stored_bits": bits} if bits else {}
    job = Job(files)
    if any(reason(one.reason).remedy for one in job.unmodelled):  # no setting makes this a job that is modelled
        raise InputError(job.refusal())
    return job


def _with_command(files: list[JobFile]) -> list[JobFile]:
    """A command that names a config, and that config, are one file. The command's flags win."""
    command = next((file for file in files if file.style == "flags" and "config" in file.document), None)
    if command is None:
        return list(files)
    path, others = (
        str(command.document["config"]),
        [file for file in files if file.name != command.name or not file.tool],
    )
    known = command.tool if command.tool not in ("trainer", "accelerate") else ""
    given = [file for file in others if file.rank == TRAINER]
    config = next(iter(given or _named_file(path, command.folder, known)), None)
    if config is None:
        raise InputError(f"{command.name}: the command names {shown(path)}, which was not found. Give that file too.")
    flags = {key: value for key, value in command.document.items() if key != "config"}
    merged = read_config(config.document | flags, config.name, known or config.tool, config.style)
    kept = [file for file in others if file.name != config.name or not file.tool]
    return [*kept, *(dataclasses.replace(file, folder=config.folder) for file in merged)]


def _find(path: str, folder: Path | None) -> Path | None:
    """Tools read a path from where they were started: here, or at or above the config. An upload has no such place."""
    places = [] if folder is None else [Path(), folder, *folder.absolute().parents]
    tried = (place / os.path.expanduser(path) for place in places)  # noqa: PTH111  (os.path takes any text)
    return next((one for one in tried if os.path.isfile(one)), None)  # noqa: PTH113


def _named_file(path: str, folder: Path | None, tool: str) -> list[JobFile]:
    place = _find(path, folder) or _find(path.rpartition("/")[2], folder)
    if place is None:
        return []
    name, data, own_folder = named(place, "job", MAX_CONFIG_BYTES)
    text = decode(data, name)
    refuse_foreign(text, name)
    style, (document, *_) = parse_documents(text, name)
    tool = tool or tool_of(document, style) or "trainer"
    read = read_config({"fsdp_config": document} if tool == "fsdp" else document, name, tool, style)
    return [dataclasses.replace(file, folder=own_folder) for file in read]
