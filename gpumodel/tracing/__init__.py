"""A Model from any PyTorch module, with no GPU. Only the modules beside this one import PyTorch.

fake_tensors.py runs a module on tensors that hold no data, and as_cuda.py makes it choose CUDA's kernels.
recorder.py lists the kernels of one run, with their costs from costs.py. runs.py makes several runs, and then
fits their costs as functions of the batch and the length. from_config.py builds the module of a config.json.
"""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

from gpumodel.errors import InputError
from gpumodel.inputs.model import Model

INSTALL = "`pip install 'gpumodel[trace]'`"


def trace(module: Any, /, *inputs: Any, **keyword_inputs: Any) -> Model:
    """The Model of an nn.Module, or of a function that builds one, from a forward and a backward pass.

    The inputs are an example, whose first axis is the batch. An output without a loss is summed. No weights are
    allocated, and the module is left as it was.
    """
    if find_spec("torch") is None:
        raise InputError(f"trace: it needs PyTorch. Install that with {INSTALL}.")
    from gpumodel.tracing.runs import traced_model

    return traced_model(module, inputs, keyword_inputs)
