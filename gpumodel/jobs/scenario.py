"""A scenario from a job's files, where the settings that the user gives beside them win."""

from __future__ import annotations

import dataclasses
from typing import Any

from gpumodel.analysis.scenario import Scenario
from gpumodel.errors import InputError
from gpumodel.inputs.cluster import Cluster
from gpumodel.inputs.settings import settings_of, stated
from gpumodel.jobs import Job
from gpumodel.readers.models import read_model


def scenario_of_job(job: Job, arguments: dict[str, Any]) -> Scenario:
    """`arguments` are those of Scenario.of."""
    given = job.edits() | {name: value for name, value in arguments.items() if value is not None}
    chosen = given | (stated(given["training"]) if "training" in given else {})
    if "cluster" in given:
        chosen = dict.fromkeys(settings_of(Cluster)) | chosen
    filled = job.beside(chosen)
    if "model" in filled:
        try:
            filled["model"] = read_model(filled["model"])
        except InputError as refusal:
            raise InputError(f"{refusal} The job names this model: --model gives another in its place.") from None
    scenario = Scenario.of(**filled, **given)
    derived: dict[str, Any] = {}
    if not scenario.arrays():
        now = {"micro_batch": scenario.training.micro_batch, "seq_len": scenario.seq_len}
        derived = job.batch(job.settings | now, scenario.dims.replicas, "seq_len" in chosen | filled)
    if job.facts.get("or_fp16") and scenario.cluster.gpu.bf16_tflops is None:
        derived["precision"] = "fp16-mixed"
    derived = {name: value for name, value in derived.items() if name not in chosen}
    return dataclasses.replace(scenario.replace(**derived), job=job, from_job=frozenset(filled | derived))
