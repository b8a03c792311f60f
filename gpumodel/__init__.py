"""How long a training step takes, where the time goes, and when the links set the pace."""

from gpumodel.analysis.crossover import crossover
from gpumodel.analysis.estimate import estimate
from gpumodel.analysis.infer import infer, infer_table
from gpumodel.analysis.predict import predict
from gpumodel.analysis.spec_sheet import explain_spec
from gpumodel.analysis.sweep import sweep
from gpumodel.errors import InputError
from gpumodel.hardware.cluster import Cluster
from gpumodel.hardware.gpu import GPU
from gpumodel.readers.gpus import read_gpus
from gpumodel.workload.model import Model, Operator
from gpumodel.workload.training import Training

__all__ = [
    "GPU",
    "Cluster",
    "InputError",
    "Model",
    "Operator",
    "Training",
    "crossover",
    "estimate",
    "explain_spec",
    "infer",
    "infer_table",
    "predict",
    "read_gpus",
    "sweep",
]
