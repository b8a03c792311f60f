"""How a measured machine differs from the default one."""

from __future__ import annotations

import dataclasses

from gpumodel.core.arrays import Array


@dataclasses.dataclass(frozen=True)
class Factors:
    """How a rig differs from the default machine. 1 is no difference."""

    kernel_speed: Array = 1.0  # arithmetic
    attention_speed: Array = 1.0  # fused attention, beyond that: its kernels differ twofold
    memory_speed: Array = 1.0  # memory-bound kernels
    host_overhead: Array = 1.0  # launches and the CPU optimizer
    link_speed: Array = 1.0  # the modelled link inside a node
    network_speed: Array = 1.0  # the modelled network
    bus_speed: Array = 1.0  # what training gets of a measured bus_gb_s
    overlap: Array = 1.0

    def odd(self) -> str:
        """The factor that no healthy machine has, if any. Links differ severalfold between hosts; kernels do not."""
        usual = {"kernel_speed": (0.4, 2), "memory_speed": (0.4, 2), "host_overhead": (0.2, 3)}
        far = (name for name, (least, most) in usual.items() if not least < getattr(self, name) < most)
        return next((f"{name} = {getattr(self, name):g}" for name in far), "")
