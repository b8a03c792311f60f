"""How large one rig's lead over another must be to count. An error that both estimates share cancels."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from gpumodel.analysis.uncertainty import RATIO_SPREAD
from gpumodel.core.hardware.cluster import Cluster

if TYPE_CHECKING:
    from gpumodel.planning.compare import Entry


def _links(cluster: Cluster) -> tuple[Any, ...]:
    """The kind of link and host, whatever the number of cards."""
    host = (cluster.stated("p2p", cluster.gpu.p2p), cluster.stated("gpus_per_uplink"), cluster.bus_gb_s)
    network = (cluster.network_gbps, cluster.rdma) if cluster.nodes > 1 else ()
    return (cluster.link, *cluster.pcie, *host, *network)


def _loss(leader: tuple[float, float], other: tuple[float, float], shared: bool) -> float:
    """What one error can take from the lead. Each pair is the log of a time at the error's slow end and its fast."""
    if shared:
        return max(0.0, leader[0] - other[0], leader[1] - other[1])
    return math.hypot(leader[0], other[1])


def doubt(leader: Entry, other: Entry) -> float:
    """The factor by which the leader's time, over the other's, may be longer than estimated, within the 80% range.

    What is left on one card is as in a claim's ratio: it grows to RATIO_SPREAD as the times come to differ twofold.
    """
    ours, theirs = leader.scenario.cluster, other.scenario.cluster
    a, b = leader.shifts, other.shifts
    same_card = ours.gpu.name == theirs.gpu.name
    gpu = _loss((a.gpu_slow, a.gpu_fast), (b.gpu_slow, b.gpu_fast), same_card)
    link = _loss((a.link_slow, a.link_fast), (b.link_slow, b.link_fast), _links(ours) == _links(theirs))
    apart = min(1, abs(math.log2(leader.results["days"] / other.results["days"])))
    return math.exp(math.hypot(gpu, link, same_card * apart * math.log(RATIO_SPREAD)))


def is_close(one: tuple[Entry, str], other: tuple[Entry, str]) -> bool:
    """Whether two results that grow with the job's time, each a rig and a name, are equal or could change places."""
    (leader, less), (behind, more) = sorted(
        ((entry, entry.results[name]) for entry, name in (one, other)), key=lambda pair: pair[1]
    )
    return bool(more <= less * doubt(leader, behind))
