"""An inference estimate in words."""

from __future__ import annotations

from gpumodel.analysis.answer import cluster_words
from gpumodel.core.arrays import GIB
from gpumodel.inference.infer import NEAR_THE_EDGE, Served
from gpumodel.reports.naming import Naming, keyword, settings_words
from gpumodel.reports.notes import sentences
from gpumodel.reports.words import listed, number, wrapped

_LIMITS = {
    "memory": "memory bandwidth",
    "compute": "arithmetic",
    "overhead": "launch overhead",
    "communication": "the links",
}


def _decision(served: Served, naming: Naming) -> str:
    cluster, capacity_gib = served.scenario.cluster, served._inputs.device.capacity_bytes / GIB
    cards = cluster_words(cluster)
    parts = f"weights {number(served.weights_gib)}, KV cache {number(served.kv_cache_gib)}"
    memory = f"{number(served.device_gib)} of each card's {number(capacity_gib)} GiB ({parts})"
    if served.fits:
        return f"{'May not fit' if served.device_gib > NEAR_THE_EDGE * capacity_gib else 'Fits'} on {cards}: {memory}."
    remedies = [settings_words(remedy, naming) for remedy in served.remedies()]
    remedy = f"It would fit with {listed(remedies, 'or')}." if remedies else "It needs larger cards."
    return f"Does not fit on {cards}: it needs {memory}.\n{remedy} If it did fit:"


def served_text(served: Served, naming: Naming = keyword) -> str:
    lines = [_decision(served, naming)]
    for phase in ("decode", "prefill"):
        middle, low, high = (getattr(served, f"{phase}_tokens_per_s{end}") for end in ("", "_low", "_high"))
        if middle is not None:
            limit = f", limited by {_LIMITS[served.decode_bottleneck]}" if phase == "decode" else ""
            lines.append(f"  {phase:<9}{number(middle)} tokens/s (80% range {number(low)} to {number(high)}){limit}")
    return wrapped("\n".join([*lines, *sentences(served.typed_notes, naming)]))
