"""How long a training step takes, where the time goes, and when communication becomes the bottleneck."""

from typing import TYPE_CHECKING

from gpumodel import textbook
from gpumodel.analysis.host_catalogue import hosts
from gpumodel.api import crossover, estimate, infer, infer_table, predict, sweep
from gpumodel.calibration.rigs.diagnose import diagnose
from gpumodel.calibration.rigs.rig import rig
from gpumodel.calibration.validate import validate
from gpumodel.errors import InputError
from gpumodel.guides.claims import check_claim, claims
from gpumodel.guides.spec_sheet import explain_spec
from gpumodel.inputs.cluster import Cluster
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.model import Model, Operator
from gpumodel.inputs.training import Training
from gpumodel.jobs import read_job
from gpumodel.planning.compare import compare
from gpumodel.planning.plan import plan
from gpumodel.readers.gpus import read_gpus
from gpumodel.readers.model_file import save_trace
from gpumodel.tracing import trace

if TYPE_CHECKING:
    from gpumodel.views.explorer import explorer
else:

    def __getattr__(name):
        """The explorer loads widgets and plotly, so it is imported on first use."""
        if name != "explorer":
            raise AttributeError(f"module 'gpumodel' has no attribute {name!r}")
        from gpumodel.views.explorer import explorer

        return explorer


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
    "explorer",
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
    "textbook",
    "trace",
    "validate",
]
