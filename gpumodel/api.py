"""The public names. Each function reads its rig and its job's files once, and calls down."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from gpumodel.analysis import predict as tables
from gpumodel.analysis import sweep as grids
from gpumodel.analysis.catalogue import hosts
from gpumodel.analysis.crossover import Crossover, solve
from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.scenario import ModelLike, Scenario
from gpumodel.calibration.rigs.diagnose import diagnose
from gpumodel.calibration.rigs.factors import RigLike, as_rig
from gpumodel.calibration.rigs.rig import rig
from gpumodel.calibration.validate import validate
from gpumodel.errors import InputError
from gpumodel.guides.claims import check_claim, claims
from gpumodel.guides.spec_sheet import explain_spec
from gpumodel.inference import infer as inference
from gpumodel.inputs.cluster import Cluster
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.model import Model, Operator
from gpumodel.inputs.training import Training
from gpumodel.jobs import JobLike, as_job, read_job
from gpumodel.planning.compare import compare
from gpumodel.planning.plan import plan
from gpumodel.readers.models import save_trace
from gpumodel.readers.tables import read_gpus
from gpumodel.tracing import trace

if TYPE_CHECKING:
    import pandas as pd

__all__ = [
    "GPU",
    "Cluster",
    "InputError",
    "Model",
    "Operator",
    "Training",
    "check_claim",
    "claims",
    "compare",
    "crossover",
    "diagnose",
    "estimate",
    "explain_spec",
    "hosts",
    "infer",
    "infer_table",
    "plan",
    "predict",
    "read_gpus",
    "read_job",
    "rig",
    "save_trace",
    "sweep",
    "trace",
    "validate",
]


def estimate(
    model: ModelLike | None = None,
    cluster: Cluster | None = None,
    training: Training | None = None,
    *,
    global_batch_tokens: Any = None,
    tokens: Any = None,
    rig: RigLike = None,
    job: JobLike = None,
    **settings: Any,
) -> Estimate:
    """Time one optimizer step.

    `model` is a preset, a size such as "8B", a config.json or a Model. Any setting may also be given by name, as in
    `estimate("gpt2", gpu="4090", micro_batch=8)`. `rig` is a Rig or the path of a rig.json. `job` is a fine-tuning
    tool's config or log, or a list of them: it fills the settings that are left out.
    `global_batch_tokens`, such as "2M", sets the accumulation. `tokens`, such as "10B", gives the result `days`.
    """
    scenario = Scenario.of(model, cluster, training, as_rig(rig), job=as_job(job), **settings)
    return Estimate(scenario.with_work(global_batch_tokens, tokens))


def crossover(
    model: ModelLike | None = None,
    cluster: Cluster | None = None,
    training: Training | None = None,
    over: str = "tokens_per_gpu",
    *,
    efficiency: float | None = None,
    global_batch_tokens: float | str | None = None,
    tokens: float | str | None = None,
    rig: RigLike = None,
    job: JobLike = None,
    **settings: Any,
) -> Crossover:
    """Solve for the value of `over` at which communication takes as long as compute, or `efficiency` is reached.

    Over nodes, the global batch stays fixed: `global_batch_tokens`, or else the scenario's own. `tokens` gives `days`.
    """
    scenario = Scenario.of(model, cluster, training, as_rig(rig), job=as_job(job), **settings)
    return solve(scenario.with_work(global_batch_tokens, tokens, strict=over != "nodes"), over, efficiency)


def sweep(
    model: ModelLike | Iterable[ModelLike] | None = None,
    cluster: Cluster | None = None,
    training: Training | None = None,
    *,
    rig: RigLike = None,
    gpus: Any = None,
    **axes: Any,
) -> pd.DataFrame:
    """Every combination of the settings that are given as lists: one row each, the last axis varying fastest.

    An impossible point has empty results and its reason in `error`. At most 5,000,000 points. `gpus` is a
    table of your own cards. `global_batch_tokens` sets each row's accumulation, and `tokens` adds `days`. Either one
    adds `speedup` if the number of GPUs varies.
    """
    return grids.sweep(model, cluster, training, rig=as_rig(rig), gpus=gpus, **axes)


def predict(table: Any, *, rig: RigLike = None, gpus: Any = None, **settings: Any) -> pd.DataFrame:
    """Each row of a DataFrame, CSV, TSV or xlsx file as given, then its results, `caveats` and `error`.

    A bad row fills `error` and spoils no other. `settings` fill the cells that are empty. `gpus` is a table of your
    own cards, with the columns of data/specs.csv.
    """
    return tables.predict(table, rig=as_rig(rig), gpus=gpus, **settings)


def infer(
    model: ModelLike | None = None, cluster: Cluster | None = None, *, rig: RigLike = None, **settings: Any
) -> inference.Served:
    """Serve one batch of requests, as in `infer("llama-3-8b", gpu="4090", weight_format="Q4_K_M", batch=4)`."""
    return inference.infer(model, cluster, rig=as_rig(rig), **settings)


def infer_table(table: Any, *, rig: RigLike = None, gpus: Any = None, **settings: Any) -> pd.DataFrame:
    """`infer` for each row of a table, in the manner of `predict`."""
    return inference.infer_table(table, rig=as_rig(rig), gpus=gpus, **settings)
