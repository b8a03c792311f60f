"""What a rig.json may hold. A key that was added after version 1 first came out has a default."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, StrictBool, StrictInt, create_model, model_validator

from gpumodel.core.constants import Factors
from gpumodel.errors import InputError, shown
from gpumodel.readers.schema import Form

Count = Annotated[int, Field(ge=1, le=10**18)]
Size = Annotated[int, Field(ge=1, le=10**6)]
Amount = Annotated[float, Field(ge=1e-12, le=1e9)]
CardNames = list[Annotated[list[str], Field(min_length=1)]]  # the cards of each, as their driver names them
Link = Annotated[str, Field(pattern=r"^pcie[1-7]x(1|2|4|8|16|32)$")]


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
    machines: CardNames = Field(default=[])  # only where they are mixed
    transports: list[str] = Field(default=[])  # if it holds NCCL's log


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


class CardList(Form):
    """What nvidia-smi or p2pBandwidthLatencyTest shows of one machine's cards."""

    kind: str
    gpus: Size
    machines: CardNames = Field(default=[])
    p2p: StrictBool | None = None  # whether the driver allows it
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
    machines: Annotated[CardNames, Field(min_length=1)]
    memory_gib: Amount | None
    p2p: StrictBool | None  # whether the driver allows it
    bus_gb_s: Amount | None
    node_bus_gb_s: Amount | None  # inside a machine, where there are several
    bus_bytes: Count
    number_format: Literal["fp32", "fp16", "bf16"]
    matmul_side: Size
    matmul_tflops: Annotated[list[Amount], Field(min_length=1)]  # of each GPU
    copy_gb_s: Amount
    launch_us: Amount
    backend: Literal["nccl", "gloo"] | None = None
    transports: list[str] = Field(default=[])  # from NCCL's log
    cpus: list[str] = Field(default=[])  # of each machine, as in "2x AMD EPYC 7402 24-Core Processor"
    numa_nodes: Size | None = None
    sockets: Size | None = None  # that a machine's GPUs are attached to
    links: list[Link | None] = Field(default=[])  # of each GPU


READINGS: dict[str, type[Form]] = {
    "nccl-tests": NcclTests,
    "topology": Topology,
    "cards": CardList,
    "runs": Runs,
    "probe": Probe,
}


def _factors(least: float, most: float) -> Any:
    fields: Any = dict.fromkeys(Factors.__dataclass_fields__, (float, Field(1.0, ge=least, le=most)))
    return create_model("Factors", __base__=Form, **fields)


Speeds, Shares = _factors(1e-4, 1e4), _factors(0, 1)


class MeasuredBus(Form):
    nodes: Size
    gpus_per_node: Annotated[int, Field(ge=1, le=1024)]
    bus_gb_s: Annotated[float, Field(ge=1e-4, le=1e9)]


def _reading(entry: dict[str, Any]) -> dict[str, Any]:
    kind = str(entry.get("kind"))
    if kind not in READINGS:
        raise InputError(f"the kind {shown(kind)} is not known. Use {', '.join(READINGS)}.")
    return READINGS[kind].model_validate(entry).model_dump(exclude_defaults=True)


class RigFile(Form):
    settings: dict[str, Any] = Field(default={})
    factors: Speeds = Speeds()  # type: ignore[valid-type]
    doubts: Shares = Shares()  # type: ignore[valid-type]
    measured_gpu: str | None = None
    measured_gpus_per_node: Size | None = None  # these four default to the settings
    measured_nodes: Size | None = None
    bus_gpus_per_node: Size | None = None
    bus_nodes: Size | None = None
    fitted_factors: Speeds | None = None  # type: ignore[valid-type]
    fitted_with: str = ""
    smaller_buses: tuple[MeasuredBus, ...] = ()
    warnings: tuple[str, ...] = ()
    readings: tuple[Annotated[dict[str, Any], AfterValidator(_reading)], ...] = ()

    @model_validator(mode="after")
    def _from_before_fitted_factors(self) -> Self:
        """Older files lack that key. Their manual said that factors with at most two decimals are the user's own."""
        if self.fitted_factors is None:
            factors, doubts = vars(self.factors), vars(self.doubts)
            timed = any(reading["kind"] in ("runs", "probe") for reading in self.readings)
            if timed and (self.factors == Speeds() or any(round(value, 2) != value for value in factors.values())):
                self.fitted_factors = self.factors
            elif self.readings and self.smaller_buses and doubts["link_speed"] < 1 and not timed:
                self.fitted_factors = Speeds(link_speed=factors["link_speed"])  # from a test inside one node
        return self
