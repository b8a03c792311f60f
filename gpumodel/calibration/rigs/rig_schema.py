"""What a rig.json may hold. A key that was added after version 1 first came out has a default."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool, StrictInt, create_model, model_validator

from gpumodel.core.factors import Factors
from gpumodel.errors import InputError, shown
from gpumodel.readers.schema import Form

Count = Annotated[int, Field(ge=1, le=10**18)]
Size = Annotated[int, Field(ge=1, le=10**6)]
Amount = Annotated[float, Field(ge=1e-12, le=1e9)]
Machines = list[Annotated[list[str], Field(min_length=1)]]  # the cards of each, as their driver names them


class NcclTests(Form):
    kind: str
    collective: str
    ranks: Count
    bus_gb_s: Amount
    nodes: Count | None
    gpu: str | None
    largest_bytes: Count
    latency_s: Amount | None
    fitted_bus_gb_s: Amount
    reached_plateau: StrictBool
    wrong_values: StrictBool
    warnings: list[str]
    groups: Size = 1  # of `ranks` each, which ran side by side
    machines: Machines = Field(default=[])  # only where they are unlike


class Topology(Form):
    kind: str
    gpus: Size
    worst_link: str | None
    numa_nodes: Count | None
    nics: list[str]
    settings: dict[str, Any]
    numa_groups: list[list[StrictInt]]
    switch_groups: list[list[StrictInt]]
    nvlink_groups: list[list[StrictInt]]
    slowest_kind: str
    slowest_link: str
    unknowns: list[str]

    @model_validator(mode="after")
    def _each_gpu_once(self) -> Self:
        for groups in (self.numa_groups, self.switch_groups, self.nvlink_groups):
            if sorted(gpu for group in groups for gpu in group) != list(range(self.gpus)) or not all(groups):
                raise InputError(f"the groups {shown(groups)} are not allowed. List each GPU once.")
        return self


class Cards(Form):
    """What nvidia-smi or p2pBandwidthLatencyTest shows of one machine's cards."""

    kind: str
    gpus: Size
    machines: Machines = Field(default=[])
    p2p: StrictBool | None = None
    power_limit_w: Amount | None = None
    memory_gib: Amount | None = None
    copy_gb_s: Amount | None = None


class Runs(Form):
    kind: str
    count: Count
    refused: StrictInt
    shared: dict[str, Any]
    runs: list[dict[str, Any]]
    warnings: list[str]


class Probe(Form):
    kind: str
    device: Literal["cuda", "cpu"]
    torch: str
    machines: Annotated[Machines, Field(min_length=1)]
    memory_gib: Amount | None
    p2p: StrictBool | None
    bus_gb_s: Amount | None
    node_bus_gb_s: Amount | None  # inside a machine, where there are several
    bus_bytes: Count
    number_format: Literal["fp32", "fp16", "bf16"]
    matmul_side: Size
    matmul_tflops: Annotated[list[Amount], Field(min_length=1)]  # of each GPU
    copy_gb_s: Amount
    launch_us: Amount


READINGS: dict[str, type[Form]] = {
    "nccl-tests": NcclTests,
    "topology": Topology,
    "cards": Cards,
    "runs": Runs,
    "probe": Probe,
}


def _factors(least: float, most: float) -> Any:
    fields: Any = dict.fromkeys(Factors.__dataclass_fields__, (float, Field(1.0, ge=least, le=most)))
    return create_model("Factors", __base__=Form, **fields)


Speeds, Shares = _factors(1e-4, 1e4), _factors(0, 1)


class Bus(Form):
    nodes: Size
    gpus_per_node: Annotated[int, Field(ge=1, le=1024)]
    bus_gb_s: Annotated[float, Field(ge=1e-4, le=1e9)]


class RigFile(Form):
    format: str
    version: int
    settings: dict[str, Any] = Field(default={})
    factors: Speeds = Speeds()  # type: ignore[valid-type]
    doubts: Shares = Shares()  # type: ignore[valid-type]
    measured_gpu: str | None = None
    measured_gpus_per_node: Size | None = None  # these four default to the settings
    measured_nodes: Size | None = None
    bus_gpus_per_node: Size | None = None
    bus_nodes: Size | None = None
    fitted_with: str = ""
    smaller_buses: list[Bus] = Field(default=[])
    warnings: list[str] = Field(default=[])
    readings: list[dict[str, Any]] = Field(default=[])
