"""Claims in a notebook: a scorecard whose rows open to their working, and controls for their assumptions."""

from __future__ import annotations

from html import escape
from typing import TYPE_CHECKING, Any

from gpumodel.core.hardware.gpu import listed_gpus
from gpumodel.core.workload.training import PRECISIONS
from gpumodel.guides.claims import Judgement, Scorecard, claims, listed_claims, ruling_text, working_rows
from gpumodel.guides.judge import FAILS, HOLDS, ONLY_IF, UNJUDGED, Working
from gpumodel.guides.subject import typed_changes
from gpumodel.views.markup import publisher
from gpumodel.views.theme import BLUE, GREEN, GREY, ORANGE, VERMILION, Figure, faint, figure

if TYPE_CHECKING:
    from gpumodel.views.display import Live

VERDICT_COLORS = {HOLDS: GREEN, ONLY_IF: ORANGE, UNJUDGED: GREY, FAILS: VERMILION}


def _badge(verdict: str, width: str = "auto") -> str:
    color = faint(VERDICT_COLORS[verdict], 0.3)
    style = f"display:inline-block;text-indent:0;white-space:nowrap;width:{width};padding:0 6px;background:{color}"
    return f'<b style="{style}">{verdict}</b>'


def _row(name: str, html: str) -> str:
    return f'<div style="display:flex"><i style="min-width:96px">{name}</i><div>{html}</div></div>'


def _check_html(check: Working) -> str:
    rest = escape(ruling_text(check).removeprefix(check.verdict))
    rows = [_row(name, escape(text)) for name, text in working_rows(check)]
    urls = dict.fromkeys(url for found in check.measured for url in found.urls)
    if urls:
        links = (f'<a href="{escape(url)}">{escape(publisher(url))}</a>' for url in urls)
        rows.append(_row("published at", ", ".join(links)))
    heading = f"<b>{escape(check.label)}</b>: {_badge(check.verdict)}{rest}"
    return f'<div style="margin-top:8px">{heading}</div>{"".join(rows)}'


def claim_html(judged: Judgement, opened: bool = False) -> str:
    about = [
        ("source", judged.source),
        ("background", judged.remark),
        *(("assumed", one) for one in judged.assumptions),
    ]
    body = "".join(_row(name, escape(text)) for name, text in about if text) + "".join(map(_check_html, judged.checks))
    rest = f"Only if {judged.condition}." if judged.condition else judged.missing and f"Missing: {judged.missing}"
    heading = f"{_badge(judged.verdict, '10em')} <b>{judged.id}.</b> {escape(judged.claim)} <b>{escape(rest or '')}</b>"
    return (
        f'<details{" open" * opened} style="border-top:1px solid {faint(GREY, 0.4)};padding:4px 0;line-height:1.5">'
        f'<summary style="cursor:pointer;padding-left:12.3em;text-indent:-12.3em">{heading}</summary>'
        f'<div style="margin:6px 0 8px 18px">{body}</div></details>'
    )


def scorecard_html(card: Scorecard) -> str:
    tally = " &nbsp; ".join(f"{_badge(name)} {sum(one.verdict == name for one in card)}" for name in VERDICT_COLORS)
    return f"<p>{tally}</p>{''.join(map(claim_html, card))}"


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

    from gpumodel.views.display import CONTROL_SIZE, choice, live, slider

    def draw(claim: int, others: str, **moved: Any) -> tuple[str]:
        settings, versus = typed_changes(word for word in others.split(",") if word.strip())
        settings = {**{name: value for name, value in moved.items() if value != stated}, **settings}
        return (claim_html(claims(claim, versus=versus, **settings)[0], opened=True),)

    stated = "as stated"
    return live(
        draw,
        claim=choice("Claim", {f"{one.id}. {one.text[:70]}...": one.id for one in listed_claims()}, first),
        gpu=choice("GPU", [stated, *(gpu.name for gpu in listed_gpus())]),
        bus_gb_s=slider("Bus bandwidth (GB/s)", [stated, 1, 2.5, 5, 7.5, 10, 15, 20, 25]),
        precision=choice("Precision", [stated, *PRECISIONS]),
        micro_batch=slider("Micro-batch", [stated, *(2**power for power in range(11))]),
        grad_accum=slider("Accumulation", [stated, *(2**power for power in range(8))]),
        others=ipywidgets.Text(
            description="Any other", placeholder="kv_heads=64, versus.gpu=3090", continuous_update=False, **CONTROL_SIZE
        ),
    )
