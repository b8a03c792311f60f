"""Claims in a notebook: a solved condition as a figure, and controls for their assumptions."""

from __future__ import annotations

from html import escape
from typing import TYPE_CHECKING, Any

from gpumodel.guides.claims import claims, listed_claims, ruling_text
from gpumodel.guides.subject import typed_changes
from gpumodel.guides.working import Working
from gpumodel.inputs.gpu import listed_gpus
from gpumodel.inputs.training import PRECISIONS
from gpumodel.views.theme import BLUE, GREEN, Figure, faint, figure

if TYPE_CHECKING:
    from gpumodel.views.display import Live


def condition_figure(check: Working, x: str) -> Figure:
    """A check against the number that it was solved for, whose axis is titled `x`."""
    rows = [row for row in check.tried if row["value"]]
    at, middle, low, high = ([row[name] for row in rows] for name in ("at", "value", "low", "high"))
    least, most = check.accepted[0] or min(low), check.accepted[1] or max(high)
    ends = [at[0], at[-1]]
    area = {"mode": "lines", "fill": "toself", "line": {"width": 0}, "hoverinfo": "skip"}
    traces: list[dict[str, Any]] = [
        {**area, "x": ends + ends[::-1], "y": [least, least, most, most], "name": "Claimed", "fillcolor": faint(GREEN)},
        {**area, "x": at + at[::-1], "y": low + high[::-1], "name": "80% range", "fillcolor": faint(BLUE)},
        {"x": at, "y": middle, "name": "Computed", "mode": "lines", "line": {"color": BLUE}},
    ]
    traces[-1]["hovertemplate"] = "%{y:,.3~r} at %{x}<extra></extra>"
    label = escape(check.label)
    axis = {"type": "log", "dtick": "D2"}
    return figure(traces, title=f"{label}: {escape(ruling_text(check))}", x=x, y=label, xaxis=axis, yaxis=axis)


def claim_explorer(first: int = 2) -> Live:
    """One claim's working, with its assumptions under controls."""
    import ipywidgets

    from gpumodel.views.display import choice, live, slider

    def draw(claim: int, others: str, **moved: Any) -> tuple[str]:
        settings, versus = typed_changes(word for word in others.split(",") if word.strip())
        settings = {**{name: value for name, value in moved.items() if value != stated}, **settings}
        return (claims(claim, versus=versus, **settings)[0]._repr_html_(),)

    stated = "as stated"
    return live(
        draw,
        claim=choice("Claim", {f"{one.id}. {one.title}": one.id for one in listed_claims()}, first),
        gpu=choice("GPU", [stated, *(gpu.name for gpu in listed_gpus())]),
        bus_gb_s=slider("Bus bandwidth (GB/s)", [stated, 1, 2.5, 5, 7.5, 10, 15, 20, 25]),
        precision=choice("Precision", [stated, *PRECISIONS]),
        micro_batch=slider("Micro-batch", [stated, *(2**power for power in range(11))]),
        grad_accum=slider("Accumulation", [stated, *(2**power for power in range(8))]),
        others=ipywidgets.Text(
            description="Any other setting", placeholder="kv_heads=64, versus.gpu=3090", continuous_update=False
        ),
    )
