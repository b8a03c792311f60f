"""The settings that a job's files give to a scenario. Those that the user has chosen are left out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gpumodel.errors import InputError
from gpumodel.inputs.gpu import GPU
from gpumodel.jobs.job import Job
from gpumodel.readers.models import read_model


def filled_settings(job: Job, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """What the files say, with their model read."""
    filled = job.beside(chosen)
    if "model" in filled:
        try:
            filled["model"] = read_model(filled["model"])
        except InputError as refusal:
            raise InputError(f"{refusal} The job names this model: --model gives another in its place.") from None
    return filled


def derived_settings(
    job: Job, chosen: Mapping[str, Any], filled: Mapping[str, Any], gpu: GPU, batch: tuple[int, int, int] | None
) -> dict[str, Any]:
    """What follows once the cluster is known. `batch` is the micro-batch, the length and the replicas."""
    derived: dict[str, Any] = {}
    if batch is not None:
        micro_batch, seq_len, replicas = batch
        now = {"micro_batch": micro_batch, "seq_len": seq_len}
        derived = job.batch(job.settings | now, replicas, "seq_len" in chosen or "seq_len" in filled)
    if job.facts.get("or_fp16") and gpu.bf16_tflops is None:
        derived["precision"] = "fp16-mixed"
    return {name: value for name, value in derived.items() if name not in chosen}
