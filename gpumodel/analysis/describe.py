"""A model's size in a few figures."""

from __future__ import annotations

from gpumodel.core.operators import forward_flops
from gpumodel.core.shape import shape_of
from gpumodel.core.traced import refusals
from gpumodel.errors import InputError
from gpumodel.inputs.model import Model
from gpumodel.inputs.training import Training


def model_figures(model: Model, seq_len: int) -> dict[str, int]:
    shape = shape_of(model)
    figures = {
        "params": shape.params,
        "active_params": shape.active_params,
        "forward_flops": forward_flops(shape, seq_len),
        "kv_bytes_per_token": shape.kv_bytes_per_token,
        "seq_len": seq_len,
    }
    if model.trace is not None:
        for impossible, reason in refusals(model.trace, Training(seq_len=seq_len)):
            if impossible:
                raise InputError(reason)
        del figures["kv_bytes_per_token"]  # a trace does not show it
    return {name: round(value) for name, value in figures.items()}
