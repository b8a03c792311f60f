"""What can be looked up, as tables and text: a model's size, the GPUs' figures, and the measured machines."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from gpumodel.analysis.caveats import shape_notes
from gpumodel.core.operators import forward_flops, operators, runs
from gpumodel.core.recipe import Recipe
from gpumodel.core.shape import Shape
from gpumodel.errors import InputError
from gpumodel.inputs.as_numbers.model import shape_of
from gpumodel.inputs.cluster import Cluster
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.hosts import MeasuredHost, measured_hosts
from gpumodel.inputs.model import Model
from gpumodel.inputs.runnable import impossible_for_trace, refuse
from gpumodel.inputs.settings import settings_of
from gpumodel.inputs.training import Training
from gpumodel.reports.words import count, lined_up, number, publisher, wrapped

if TYPE_CHECKING:
    import pandas as pd


_SHOWN = {  # figure -> its heading
    "fp32_tflops": "FP32",
    "fp16_tflops": "FP16",
    "bf16_tflops": "BF16",
    "fp8_tflops": "FP8",
    "memory_gib": "GiB",
    "memory_gb_s": "GB/s",
    "nvlink_gb_s": "NVLink",
    "p2p": "P2P",
    "tdp_w": "Watts",
}
_LEGEND = "\nDense TFLOP/s with FP32 accumulation; NVLink in GB/s one way. * No cited source confirms this figure."


def model_figures(model: Model, seq_len: int) -> dict[str, int]:
    shape = shape_of(model)
    figures = {
        "params": shape.params,
        "active_params": shape.active_params,
        "forward_flops": forward_flops(shape, seq_len),
        "kv_bytes_per_token": _kv_bytes_per_token(shape),
        "seq_len": seq_len,
    }
    if model.trace is not None:
        refuse(impossible_for_trace(model.trace, Training(seq_len=seq_len)))
        del figures["kv_bytes_per_token"]  # a trace does not show it
    return {name: round(value) for name, value in figures.items()}


def model_report(model: Model, seq_len: int) -> Iterator[str]:
    shape, figures = shape_of(model), model_figures(model, seq_len)
    yield f"{model.name or 'The model'}: {model.family} family"
    yield from map(str, shape_notes(model, shape))
    yield from (f"  {name:<20}{value:>24,}" for name, value in figures.items())
    others = shape.params - shape.layer_params - shape.embedding_params
    yield "\nParameters"
    for name, size in (
        ("layers", shape.layer_params),
        ("embeddings", shape.embedding_params),
        ("head and others", others),
    ):
        if size > 0:
            yield f"  {name:<28}{count(size):>10}{size / shape.params:>8.1%}"
    yield "\nForward GFLOP of one sample, with the full attention square"
    for op in operators(shape, Recipe(1, seq_len, flash=False)):
        if flops := runs(op, shape) * op.flops:
            yield f"  {op.name:<28}{number(flops / 1e9):>10}{flops / forward_flops(shape, seq_len):>8.1%}"


def _cell(gpu: GPU, name: str) -> str:
    """A figure, starred if no source confirms it."""
    value = getattr(gpu, name)
    if isinstance(value, bool):
        text = "yes" if value else "no"
    else:
        text = "-" if value is None else str(value).removesuffix(".0")
    return text + ("*" if name in gpu.unverified.split(";") else " ")


def gpu_text(gpu: GPU) -> str:
    lines = [f"{name:<20}{_cell(gpu, name)}" for name in settings_of(GPU) if name != "unverified"]
    return "\n".join([*lines, _LEGEND])


def gpus_text(gpus: Sequence[GPU]) -> str:
    width = max(len(gpu.name) for gpu in gpus)
    lines = [f"{'name':<{width}}{'PCIe':>5}" + "".join(f"{title:>8} " for title in _SHOWN.values())]
    for gpu in gpus:
        cells = "".join(f"{_cell(gpu, name):>9}" for name in _SHOWN)
        lines.append(f"{gpu.name:<{width}}{f'{gpu.pcie_gen}x{gpu.pcie_lanes}':>5}{cells}")
    return "\n".join([*lines, _LEGEND])


# The catalogue of measured machines, as a table and as text.


def hosts_with(gpu: str | None) -> list[MeasuredHost]:
    """The machines that were measured with this card, or a variant of it. A count, as in 8x4090, must match too."""
    if gpu is None:
        return measured_hosts()
    asked = Cluster(gpu)
    found = [
        host
        for host in measured_hosts()
        if asked.gpu.name in host.gpu and asked.gpus_per_node in (1, host.gpus_per_node)
    ]
    if not found:
        raise InputError(f"gpu: no PCIe machine was measured with {gpu}. Leave it out to list all the machines.")
    return found


def host_records(gpu: str | None = None) -> list[dict[str, Any]]:
    return [{**host._asdict(), "driver": host.driver} for host in hosts_with(gpu)]


def hosts(gpu: str | None = None) -> pd.DataFrame:
    """The PCIe machines whose all-reduce bandwidth has been published, the slowest first. `host=` takes a `name`."""
    import pandas as pd

    return pd.DataFrame(host_records(gpu))


def hosts_text(gpu: str | None = None) -> str:
    rows = [("name", "GB/s", "cards", "driver", "machine", "source and board")]
    for host in hosts_with(gpu):
        cards = f"{host.gpus_per_node} mixed" if "+" in host.gpu else f"{host.gpus_per_node}x{host.gpu}"
        cards = cards.replace("RTX ", "").removesuffix(" Blackwell").replace(" PCIe", "")
        site = publisher(host.url)  # an issue is by one of a repository's users, and not by its owner
        source = f"a post in {site}" if "/issues/" in host.url else site.partition("/")[0]
        source += f", {host.board}" if host.board else ""
        rows.append((host.name, number(host.bus_gb_s), cards, host.driver, host.label, source))
    about = (
        "GB/s is the bus bandwidth of a large all-reduce, as its source published it. Give a name as --host to time a "
        "job on that machine. --json has each source's address."
    )
    return f"{lined_up(rows)}\n\n{wrapped(about)}"


def _kv_bytes_per_token(shape: Shape) -> float:
    """The size of the KV cache per token, in 16 bits. Only causal attention has one."""
    width = sum(kind.share * kind.cache_width for kind in shape.attention_kinds)
    return 2 * width * shape.layers * shape.attentions * shape.causal
