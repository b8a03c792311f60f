"""The fitted constants, and the factors by which a measured machine differs from them.

The files in data/ give each constant's value, unit, bounds, evidence and meaning.
"""

from __future__ import annotations

import dataclasses
from types import SimpleNamespace

from gpumodel.vectorized.arrays import Array, Number


class Constants(SimpleNamespace):
    """Each constant is an attribute. While they are being fitted, the values are arrays."""

    def replace(self, **values: Array) -> Constants:
        return Constants(**{**vars(self), **values})

    def in_benchmark(self) -> Constants:
        """A kernel's benchmark is short, and has none of the slowdowns of a real training step."""
        return self.replace(training_efficiency=1.0, hopper_efficiency=1.0, sustained_power=1.0)


@dataclasses.dataclass(frozen=True)
class Factors:
    """How a rig differs from the default machine. 1 is no difference."""

    kernel_speed: Number = 1.0  # arithmetic
    attention_speed: Number = 1.0  # fused attention, on top of kernel_speed: its kernels differ twofold
    memory_speed: Number = 1.0  # memory-bound kernels
    host_overhead: Number = 1.0  # launches and the CPU optimizer
    link_speed: Number = 1.0  # the modelled link inside a node
    network_speed: Number = 1.0  # the modelled network
    bus_speed: Number = 1.0  # the share of a measured bus_gb_s that training reaches
    overlap: Number = 1.0

    def odd(self) -> str:
        """The factor that no healthy machine has, if any. Links differ severalfold between hosts; kernels do not."""
        usual = {"kernel_speed": (0.4, 2), "memory_speed": (0.4, 2), "host_overhead": (0.2, 3)}
        far = (name for name, (least, most) in usual.items() if not least < getattr(self, name) < most)
        return next((f"{name} = {getattr(self, name):g}" for name in far), "")
