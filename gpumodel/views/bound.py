"""Is it communication-bound? The sentence, its picture, and the map of batch size against bus bandwidth."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from gpumodel.analysis.answer_text import limit
from gpumodel.analysis.break_even import step_at, tokens_of_sample
from gpumodel.analysis.crossover import solve
from gpumodel.analysis.estimate import Estimate
from gpumodel.readers.saved import rounded
from gpumodel.reports.words import duration, number
from gpumodel.vectorized.arrays import GB, Array
from gpumodel.views.screens import Headline
from gpumodel.views.theme import COLORS, GREY, INK, Figure, faint, label, line, plain_figure

COMPUTE, COMMUNICATION = COLORS["compute"], COLORS["communication"]
_POINTS = 120
_BUS_ENDS = 1e-3, 1e5  # GB/s, for a crossover that lies beyond every bus


def _round_up(value: float) -> float:
    """To one of a few round numbers, so that an axis stands still while a slider moves."""
    decade = 10.0 ** math.floor(math.log10(value))
    return decade * next(step for step in (1, 1.5, 2, 3, 4, 6, 8, 10) if step * decade >= value)


class Bound:
    """An estimate's compute and communication at other micro-batches than its own."""

    def __init__(self, answer: Estimate) -> None:
        scenario = answer.scenario
        self.answer, self.unit, self.batch = answer, scenario.unit, scenario.training.micro_batch
        self.tokens = float(tokens_of_sample(scenario))  # on one GPU
        self.each = self.tokens if scenario.unit == "tokens" else 1.0  # the axis's units in a sample
        self.crossover = solve(scenario, "tokens_per_gpu")
        self.even = self.crossover.micro_batch
        last = _round_up(self.each * max(1.3 * self.batch, 1.6 * (self.even or 0), 4)) / self.each
        self.batches = np.linspace(last / 1000, last, _POINTS)

    @functools.cached_property
    def _curves(self) -> list[Array]:
        """At each of `batches`: compute, communication and the step in seconds, and the share of memory in use."""
        step = step_at(self.answer.scenario, "tokens_per_gpu", self.batches * self.tokens)
        compute_s, fill = step.compute_time_s, step.memory.device_bytes / step.capacity_bytes
        return list(np.broadcast_arrays(compute_s, step.comm_s, step.schedule.step_s, fill))

    @property
    def largest_batch(self) -> float:
        """That fits: 0 or infinity if it lies beyond the picture."""
        return float(np.interp(1, self._curves[3], self.batches, left=0, right=np.inf))

    def headline(self) -> Headline:
        answer, found = self.answer, self.crossover
        if not answer.comm_s:
            name, parts = limit(answer)
            return Headline("Not communication-bound:", "one GPU sends nothing.", f"{name}: {parts}", "compute")
        share = answer.exposed_comm_s / answer.step_time_s
        still = "still " * (share >= 0.1 and not answer.step.communication_bound)
        waits = f"the GPUs {still}wait for {min(max(share, 0.01), 0.99):.0%} of each step."
        waits = waits if share >= 0.005 else "the GPUs hardly wait."
        size = self.batch * self.tokens
        unsure = found.value and (found.low or 0) < size < (found.high or math.inf)
        if answer.step.communication_bound:
            verdict = "Probably communication-bound:" if unsure else "Communication-bound:"
            return Headline(verdict, waits, self._when_it_stops(), "communication")
        verdict = "Probably not communication-bound:" if unsure else "Not communication-bound:"
        starts = (
            f"Communication takes over below about {self._amount(self.even)}."
            if self.even
            else "Compute takes longer than communication at every micro-batch."
        )
        return Headline(verdict, waits, starts, "compute")

    def _amount(self, batch: float) -> str:
        return f"{number(rounded(batch * self.each, 2))} {self.unit} per GPU"

    def _when_it_stops(self) -> str:
        if not self.even and self.answer.scenario.training.cp > 1:
            return "No batch is large enough, because split samples send more as it grows. Longer samples help."
        if not self.even:
            return "No batch is large enough for compute to catch up, because the traffic grows with the batch too."
        batch = math.ceil(self.even)
        fits = ", which fits" if self.crossover.fits else ", which does not fit" * self.answer.fits
        return f"Compute catches up at about {self._amount(self.even)}: a micro-batch of {batch:,}{fits}."

    # The picture

    def figure(self) -> Figure:
        """Compute and communication time against the batch, with the crossover, this batch and what does not fit."""
        compute_s, comm_s, step_s, _ = self._curves
        x, top = self.batches * self.each, _round_up(1.15 * max(compute_s.max(), comm_s.max()))
        unit, scale = ("s", 1) if top > 1 else ("ms", 1e3)
        compute, comm, top = compute_s * scale, comm_s * scale, top * scale
        hover = f"%{{y:,.3~r}} {unit}"
        traces = [line("compute", x, compute, COMPUTE, hover), line("whole step", x, step_s * scale, GREY, hover, 0)]
        above = compute[-1] >= comm[-1]
        notes = [label("<b>compute</b>", 0.97 * x[-1], compute[-3], COMPUTE, "right", "bottom" if above else "top")]
        if self.answer.comm_s:
            gap = {"fill": "tonexty", "fillcolor": faint(COMMUNICATION, 0.16)}
            shaded = [line("", x, compute, GREY, width=0), line("", x, np.maximum(compute, comm), GREY, width=0) | gap]
            traces = [*shaded, line("communication", x, comm, COMMUNICATION, hover), *traces]
            side = "top" if above and comm[-1] > 0.25 * top else "bottom"  # under a low line is the crossover
            notes.append(label("<b>communication</b>", x[-1], comm[-3], COMMUNICATION, "right", side))
        for more_traces, more_notes in (
            self._mark_crossover(x, comm, top),
            self._mark_batch(x, top, scale),
        ):
            traces, notes = traces + more_traces, notes + more_notes
        if (edge := self.largest_batch * self.each) < x[-1]:
            traces.insert(0, _out_of_memory(edge, x[-1], 0, top))
            notes.append(label("out of memory", x[-1], top, INK, "right", "bottom"))
        return plain_figure(
            traces,
            title="Time per step",
            x=f"{self.unit.capitalize()} per GPU",
            xaxis={"range": [0, x[-1]], "nticks": 7, "hoverformat": ",.3~r"},
            yaxis={"range": [0, top], "nticks": 6, "ticksuffix": unit},
            annotations=notes,
            hovermode="x unified",
        )

    def _mark_batch(self, x: Array, top: float, scale: float) -> tuple[list[Any], list[Any]]:
        at, answer = self.batch * self.each, self.answer
        times = {COMPUTE: answer.compute_s + answer.memory_s + answer.overhead_s, COMMUNICATION: answer.comm_s}
        side = "left" if at < 0.08 * x[-1] else "center" if at < 0.45 * x[-1] else "right"
        traces = [line("you", [at, at], [0, top], INK, width=1.2)]
        notes = [label("<b>your batch</b>", at, top, INK, side, "bottom")]
        for color, seconds in times.items():
            if seconds:
                traces.append(_dot(at, seconds * scale, color))
                under = seconds < max(times.values()) and seconds * scale > 0.08 * top
                compute_in_the_way = color == COMPUTE or 0 < (self.even or 0) * self.each - at < 0.15 * x[-1]
                side = "right" if compute_in_the_way and not under and at > 0.12 * x[-1] else "left"
                notes.append(label(duration(seconds), at, seconds * scale, color, side, "top" if under else "bottom"))
        return traces, notes

    def _mark_crossover(self, x: Array, comm: Array, top: float) -> tuple[list[Any], list[Any]]:
        """A ring where the lines cross, and its 80% range along the axis."""
        if not self.even:
            return [], []
        found, at = self.crossover, self.even * self.each
        height = float(np.interp(at, x, comm))
        ends = [self.each * end / self.tokens for end in (found.low or 0, found.high or 1e12)]
        drop = line("", [at, at], [0, height], INK, width=1)
        drop["line"]["dash"] = "dot"
        span = line("80% range", np.minimum(ends, x[-1]), [0.008 * top] * 2, faint(GREY, 0.7), width=5)
        ring = _dot(at, height, INK) | {
            "name": "crossover",
            "marker": {"size": 15, "symbol": "circle-open-dot", "color": INK},
        }
        to_batch = (self.batch * self.each - at) / x[-1]  # its line must not run through the words
        crowded = to_batch > 0 if abs(to_batch) < 0.2 else height < 0.25 * top
        words = label("crossover<i>, 80% range</i>", at, 0.02 * top, INK, "right" if crowded else "left", "bottom")
        return [drop, span, ring], [words] if at > 0.18 * x[-1] else []

    # The map

    def buses(self, batches: list[int]) -> Array:
        """For each micro-batch, the whole cluster's bus bandwidth at the crossover, and the ends of its 80% range."""
        scenario = self.answer.scenario.replace(inter_gbps_per_node=None)
        found = [solve(scenario.replace(micro_batch=batch), "bus_gb_s") for batch in batches]
        beyond = [_BUS_ENDS[one.cause != "always_met"] for one in found]
        return np.array(
            [[one.value or end, one.low or end, one.high or end] for one, end in zip(found, beyond, strict=True)]
        )

    def map(self) -> Figure:
        batches = sorted({1, 2, 4, 16, 64, self.batch})
        middle, low, high = self.buses(batches).T
        x, link = self.each * np.array(batches), self.answer.step.communication.link
        yours, slow, fast = (rate / GB / self.answer.step.inputs.factors.bus_speed for rate in link.speed)
        bottom, top = min(0.5, slow / 2), max(200, 2 * fast)
        shade = {"fill": "tonexty", "fillcolor": faint(COMMUNICATION, 0.16)}
        spread = {"array": [fast - yours], "arrayminus": [yours - slow], "color": INK, "width": 0, "thickness": 1.5}
        traces = [
            line("", x, [bottom] * len(x), GREY, width=0),
            line("", x, low, GREY, width=0) | shade,
            line("", x, high, GREY, width=0) | shade | {"fillcolor": faint(COMMUNICATION, 0.32)},
            line("crossover", x, middle, COMMUNICATION, f"%{{y:,.3~r}} GB/s at %{{x:,}} {self.unit}"),
            _dot(self.batch * self.each, yours, INK) | {"name": "you", "error_y": spread},
        ]
        left, right = np.log10([x[0] / 1.15, x[-1] * 1.05])
        you = math.log10(self.batch * self.each), math.log10(yours)
        notes = [
            label(f"<b>you: {number(yours)} GB/s</b>", *you, INK, "left" if self.batch < 32 else "right", "middle"),
            label("<b>communication-bound</b>", math.log10(x[0]), math.log10(bottom), COMMUNICATION, "left", "bottom"),
            label("<b>compute-bound</b>", right, math.log10(top), COMPUTE, "right", "top"),
        ]
        ticks = [1, 10, 100, 1000]
        return plain_figure(
            traces,
            title="Bus bandwidth that each batch needs, in GB/s, with 80% ranges",
            x=f"{self.unit.capitalize()} per GPU",
            xaxis={"type": "log", "range": [left, right], "tickvals": self.each * 4.0 ** np.arange(8)},
            yaxis={"type": "log", "range": np.log10([bottom, top]), "tickvals": ticks},
            annotations=notes,
            height=300,
        )


def _dot(x: float, y: float, color: str) -> dict[str, Any]:
    return {"x": [x], "y": [y], "mode": "markers", "marker": {"size": 10, "color": color}, "hoverinfo": "skip"}


def _out_of_memory(left: float, right: float, bottom: float, top: float) -> dict[str, Any]:
    hatch = {"shape": "/", "size": 7, "solidity": 0.12, "fgcolor": faint(GREY, 0.4), "bgcolor": faint(GREY, 0.06)}
    area = line("out of memory", [left, right, right, left], [bottom, bottom, top, top], GREY, width=0)
    return area | {"fill": "toself", "fillcolor": faint(GREY, 0.14), "fillpattern": hatch}
