"""The working of one step: the textbook's lines, a waterfall from them to the full model, and a timeline."""

from __future__ import annotations

from typing import NamedTuple

from gpumodel.analysis.corrections import corrections_of, textbook_lines
from gpumodel.analysis.estimate import Estimate
from gpumodel.core.schedule import ring_hidden_s
from gpumodel.core.step import Step
from gpumodel.reports.words import duration
from gpumodel.views.screens import BarRow, Bars, screen
from gpumodel.views.theme import COLORS, GREY, INK, Figure, faint, plain_figure


def waterfall(answer: Estimate) -> Bars:
    """The textbook's step time, each named correction, and the step time that they add up to."""
    found, total = corrections_of(answer.step), answer.textbook_s
    colors = {one.name: COLORS["compute"] for one in (*found.mixed_gpus, *found.compute)}
    bars = [BarRow("The textbook's step", [(total, GREY)], duration(total), strong=True)]
    for name, seconds, why in found.all():
        color = colors.get(name, COLORS["communication"])
        pieces = [
            (min(total, total + seconds), "transparent"),
            (abs(seconds), color if seconds > 0 else faint(color, 0.45)),
        ]
        sign = "+" if seconds > 0 else "\N{MINUS SIGN}"
        bars.append(BarRow(name[0].upper() + name[1:], pieces, sign + duration(abs(seconds)), why))
        total += seconds
    bars.append(BarRow("The full model's step", [(total, GREY)], duration(answer.step_time_s), strong=True))
    keys = [(name, COLORS[name]) for name in ("compute", "communication")]
    return Bars("From the textbook to the full model. Pale bars take time away", bars, keys)


def working_html(answer: Estimate) -> str:
    return screen("working", lines=textbook_lines(answer.step), waterfall=waterfall(answer).html())


MOST_DRAWN = 4  # micro-batches; with more, all but the last are drawn as one
WORK, LINK, HOST = COLORS["compute"], COLORS["communication"], COLORS["overhead"]
WAIT = faint(LINK, 0.25)


class Span(NamedTuple):
    lane: str
    label: str
    start_s: float
    seconds: float
    color: str


class _Timeline:
    """Lays the schedule's terms end to end. Within a pass the layers really take turns; here each kind is summed."""

    def __init__(self, step: Step) -> None:
        self.step, self.now = step, 0.0
        self.spans: list[Span] = []

    def gpu(self, label: str, seconds: float, color: str) -> None:
        self.link("GPU", label, self.now, seconds, color)
        self.now += seconds

    def link(self, lane: str, label: str, start_s: float, seconds: float, color: str = LINK) -> None:
        if seconds > 1e-9 * self.step.schedule.step_s:
            self.spans.append(Span(lane, label, start_s, seconds, color))

    def one_pass(self, label: str, pass_s: float, kernels_s: float) -> None:
        self.gpu(label, kernels_s, WORK)
        self.gpu("launches", pass_s - kernels_s, HOST)

    def blocked(self, lane: str, label: str, seconds: float) -> None:
        """A transfer that nothing hides."""
        self.link(lane, label, self.now, seconds)
        self.gpu("waits", seconds, WAIT)

    def micro_batches(self, n: int, last: bool) -> None:
        kernels, traffic, schedule = self.step.kernels, self.step.communication, self.step.schedule
        times = f" x {n}" if n > 1 else ""
        self.link("Links", f"gather weights{times}", self.now, n * traffic.gather.seconds)
        self.gpu("waits", n * schedule.gather_wait_s, WAIT)
        hidden = ring_hidden_s(self.step.inputs, kernels, traffic)
        forward_s, backward_s = traffic.forward.seconds - hidden[0], traffic.backward.seconds - hidden[1]
        self.one_pass(f"forward{times}", n * (schedule.forward_s - forward_s), n * kernels.forward_s)
        self.link("Split", "ring", self.now - n * hidden[0], n * hidden[0])
        self.blocked("Split", "activations", n * (forward_s + backward_s))
        self.link("Split", "ring", self.now, n * hidden[1])
        self.one_pass(f"backward{times}", n * (schedule.backward_s - backward_s), n * kernels.backward_s)
        self.gpu("waits", n * (schedule.last_wait_s if last else schedule.backward_wait_s), WAIT)
        reduces = last or traffic.reductions >= self.step.inputs.recipe.grad_accum
        regather_s, reduce_s = n * traffic.regather.seconds, n * reduces * traffic.reduce.seconds
        self.link("Links", f"gather again{times}", self.now - reduce_s - regather_s, regather_s)
        self.link("Links", f"gradients{times}", self.now - reduce_s, reduce_s)

    def finish(self) -> None:
        kernels, update_s, schedule = self.step.kernels, self.step.communication.update.seconds, self.step.schedule
        self.gpu("optimizer", kernels.optimizer_s, WORK)
        self.blocked("Links", "new weights", update_s)
        self.gpu("offload", schedule.busy_s - self.now, HOST)
        self.gpu("bubble", schedule.bubble_s, COLORS["bubble"])
        self.gpu("data loader", schedule.step_s - self.now, HOST)


def spans_of(step: Step) -> list[Span]:
    line, count = _Timeline(step), int(step.micro_batches)
    for n in [1] * (count - 1) if count <= MOST_DRAWN else [count - 1]:
        line.micro_batches(n, last=False)
    line.micro_batches(1, last=True)
    line.finish()
    return line.spans


def timeline(step: Step) -> Figure:
    spans, times = spans_of(step), step.times()
    unit, scale = ("s", 1.0) if step.schedule.step_s >= 1 else ("ms", 1e3)
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": [span.lane for span in spans],
        "base": [span.start_s * scale for span in spans],
        "x": [span.seconds * scale for span in spans],
        "text": [span.label for span in spans],
        "textposition": "inside",
        "insidetextanchor": "middle",
        "insidetextfont": {"color": [{WORK: "#fafafa", WAIT: INK}.get(span.color, "#222222") for span in spans]},
        "hovertext": [f"{span.lane}: {span.label}, {duration(span.seconds)}" for span in spans],
        "hoverinfo": "text",
        "marker": {"color": [span.color for span in spans], "line": {"color": "rgba(255,255,255,0.7)", "width": 1}},
    }
    hidden_s = max(0.0, times["comm_s"] - times["exposed_comm_s"])
    overlap = (
        f"{hidden_s / times['comm_s']:.0%} of the communication overlaps with compute"
        if times["comm_s"]
        else "nothing is sent"
    )
    lanes = ["GPU", "Links", *{span.lane for span in spans} - {"GPU", "Links"}]
    return plain_figure(
        [bars],
        title=f"Compute and communication in one step: {overlap}",
        x=f"Time ({unit})",
        xaxis={"range": [0, step.schedule.step_s * scale]},
        yaxis={"type": "category", "categoryarray": lanes, "range": [len(lanes) - 0.5, -0.5], "showgrid": False},
        barmode="overlay",
        bargap=0.25,
        uniformtext={"minsize": 11, "mode": "hide"},
        height=90 + 50 * len(lanes),
    )
