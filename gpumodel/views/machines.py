"""Which machine? One job on each measured machine, and its speed-up as GPUs and nodes are added."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from typing import Any

import numpy as np

from gpumodel.analysis.answer_text import cluster_words, rates
from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.host_advice import MATTERS
from gpumodel.analysis.scenario import DAY_S, Scenario
from gpumodel.analysis.uncertainty import LEAST_LEAD, cluster_rate
from gpumodel.errors import InputError
from gpumodel.inputs.cluster import FABRIC_PEERS, HOST_SETTINGS, USUAL_NODE, Cluster
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.hosts import MeasuredHost, measured_hosts
from gpumodel.reports.words import duration, number
from gpumodel.views.screens import BarRow, Bars, Headline
from gpumodel.views.state import bus_as_rig
from gpumodel.views.theme import COLORS, GREEN, GREY, INK, PURPLE, Figure, faint, label, line, plain_figure

OTHER_CARDS = {"RTX 4090": GREY, "RTX 6000 Ada": PURPLE, "H100 SXM": GREEN}
MOST_GPUS = 64
_LOST = faint(COLORS["communication"], 0.8)
_PLOT_PX = 268  # the height between the margins


def _answers(scenarios: Iterable[tuple[Any, Scenario, dict[str, Any]]]) -> dict[Any, Estimate]:
    """Each scenario with its changes, by its key. Those that cannot run are left out."""
    found = {}
    for key, scenario, changes in scenarios:
        with contextlib.suppress(InputError):
            found[key] = Estimate(scenario.replace(**changes))
    return found


def host_settings(host: MeasuredHost, own_cards: bool) -> dict[str, Any]:
    """What puts a job on a measured machine, with the machine's own cards or with the job's."""
    cards = {"gpu": host.gpu, "gpus_per_node": host.gpus_per_node, "nodes": 1} if own_cards else {}
    return dict.fromkeys([*HOST_SETTINGS, "bus_gb_s"]) | {"host": host.name} | cards


def on_machines(scenario: Scenario, own_cards: bool = False) -> dict[MeasuredHost, Estimate]:
    """The job on every measured machine with its `own_cards`; or the job's GPUs in each machine with room for them.

    Of the latter, only the machines that were measured with the same card are taken, if there are several.
    """
    cluster, hosts = scenario.cluster, measured_hosts()
    if not own_cards:
        on_pcie = cluster.gpus_per_node > 1 and cluster.link not in FABRIC_PEERS
        hosts = [host for host in hosts if on_pcie and host.gpus_per_node >= cluster.gpus_per_node]
        same_card = [host for host in hosts if host.gpu.startswith(cluster.gpu.name)]
        hosts = same_card if len(same_card) > 2 else hosts
    plain = dataclasses.replace(scenario, rig=None)
    return _answers((host, plain, host_settings(host, own_cards)) for host in hosts)


def _bar(words: str, answer: Estimate, **about: Any) -> BarRow:
    """Its throughput, and what waiting for communication takes from it."""
    rate = rates(answer)[0]
    pieces = [(rate, COLORS["compute"]), (rate / answer.scaling_efficiency - rate, _LOST)]
    return BarRow(words[0].upper() + words[1:], pieces, f"{number(rate)} {answer.scenario.unit}/s", **about)


def machine_bars(answer: Estimate, own_cards: bool = False) -> Bars:
    """The figure of one job on each measured machine, the fastest first. See `on_machines`."""
    scenario, bars = answer.scenario, []
    for host, other in on_machines(scenario, own_cards).items():
        same_count = host.gpus_per_node == scenario.cluster.gpus_per_node and not own_cards
        cards = host.gpu if same_count else f"{host.gpus_per_node} x {host.gpu}"
        note = f"{host.bus_gb_s:.3g} GB/s" + f" with {cards}" * (cards != scenario.cluster.gpu.name)
        note += ", does not fit" * (own_cards and not other.fits)
        yours = other.scenario.cluster == scenario.cluster and scenario.rig is None
        bars.append(_bar(host.label, other, note=note, url=host.url, name=host.name, strong=yours))
    if bars and not any(bar.strong for bar in bars):
        bars.append(_bar("your settings", answer, strong=True))
    keys = [("achieved", COLORS["compute"]), ("lost to communication", _LOST)]
    return Bars("Throughput per GPU", sorted(bars, key=lambda bar: -bar.pieces[0][0]), keys)


def machines_headline(answer: Estimate, machines: Bars) -> Headline:
    scenario, unit = answer.scenario, answer.scenario.unit
    if scenario.cluster.machines and answer.without_slowest:
        return _joining_headline(answer, answer.without_slowest.scenario)
    others = [bar.pieces[0][0] for bar in machines.bars if bar.name]
    yours = f"Your settings give {number(rates(answer)[0])} {unit}/s per GPU."
    if len(others) < 2:
        return _growth_headline(scenario)._replace(detail=yours)
    spread = max(others) / min(others)
    detail = f"{yours} In the measured machines your GPUs would get {number(min(others))} to {number(max(others))}."
    if spread < MATTERS:
        return Headline("The machine hardly matters:", "this job is about as fast in all of them.", detail, "compute")
    rest = f"the best runs this job {spread:.{int(spread < 10)}f} times as fast as the worst."
    return Headline("The machine matters:", rest, detail, "communication")


def _joining_headline(joined: Estimate, fewer: Scenario) -> Headline:
    alone, own = Estimate(fewer), f"your {cluster_words(fewer.cluster)} alone"
    ratio = float(cluster_rate(joined.step) / cluster_rate(alone.step))
    totals = (number(rates(one)[0] * one.scenario.cluster.gpus) for one in (joined, alone))
    detail = f"In total, that is {' against '.join(totals)} {fewer.unit}/s."
    if not joined.fits:
        return Headline(
            "Joined, it does not fit.", f"It {'fits' if alone.fits else 'does not fit'} on {own}.", "", "bad"
        )
    if not alone.fits:
        return Headline("Joining pays:", f"the job does not fit on {own}.", "", "good")
    verdict, tone = ("Joining pays:", "good") if ratio >= LEAST_LEAD else ("Joining does not pay:", "bad")
    return Headline(verdict, f"it is {ratio:.2f} times as fast as {own}.", detail, tone)


# Adding GPUs


def _node_size(scenario: Scenario) -> int:
    """The user's own, unless that is a single card alone."""
    return USUAL_NODE if scenario.cluster.gpus == 1 else scenario.cluster.gpus_per_node


def grown(scenario: Scenario) -> dict[int, Estimate]:
    """By the number of GPUs: fill one node, and then add nodes."""
    size, own = _node_size(scenario), scenario.cluster
    powers = [2**power for power in range(MOST_GPUS.bit_length())]
    counts = {n for n in powers if n < size} | {size * n for n in [*powers, own.nodes] if size * n <= MOST_GPUS}
    if scenario.given.bus_gb_s is not None:
        measured = bus_as_rig(scenario.rig, scenario.given.bus_gb_s, own.gpus_per_node, own.nodes)
        scenario = dataclasses.replace(scenario.replace(bus_gb_s=None), rig=measured)
    strategy = scenario.training.strategy.replace("single", "ddp")
    answers = _answers(
        (gpus, scenario, {"gpus_per_node": min(gpus, size), "nodes": -(-gpus // size), "strategy": strategy})
        for gpus in sorted(counts)
    )
    fixed = scenario.global_batch_tokens is not None  # and then too small for so many GPUs that some get no sample
    return {gpus: one for gpus, one in answers.items() if not (fixed and one.scenario.samples_per_replica < 1)}


def _growth_headline(scenario: Scenario) -> Headline:
    """For one GPU, or GPUs that NVLink joins, to which the host makes little difference."""
    answers, own = grown(scenario), scenario.cluster.gpus
    more = next((answer for gpus, answer in answers.items() if gpus > own), None)
    if more is None or own not in answers:
        return Headline("The host matters little", "to these GPUs.")
    ratio = cluster_rate(more.step) / cluster_rate(answers[own].step)
    verdict, tone = (
        ("More GPUs help:", "compute") if ratio >= LEAST_LEAD else ("More GPUs do not help:", "communication")
    )
    return Headline(verdict, f"{cluster_words(more.scenario.cluster)} would be {ratio:.1f} times as fast.", "", tone)


def _series(scenario: Scenario) -> Iterator[tuple[str, str, Scenario]]:
    """The user's cards keep their host and rig. Other PCIe cards go in the same machine, on the same network."""
    own, size = scenario.cluster, _node_size(scenario)
    cards = own.machines.cards if own.machines else [own.gpu]
    for gpu in cards:
        yield gpu.name, INK, scenario.replace(gpu=gpu) if own.machines else scenario
    host = {} if own.link in FABRIC_PEERS else {name: getattr(own, name) for name in HOST_SETTINGS}
    if host and own.nodes == 1 and own.gpus_per_node == size:
        host["bus_gb_s"] = own.bus_gb_s
    for name, color in OTHER_CARDS.items():
        if not own.machines and name != own.gpu.name:
            machine = {} if GPU.named(name).is_module else host
            cluster = Cluster(name, size, inter_gbps_per_node=own.inter_gbps_per_node, rdma=own.rdma, **machine)
            yield name, color, dataclasses.replace(scenario, given=cluster, rig=None)


def _curve(name: str, color: str, answers: Mapping[int, Estimate], base: float) -> dict[str, Any]:
    speeds = [float(cluster_rate(answer.step) / base) for answer in answers.values()]
    return line(escape(name), list(answers), speeds, color, width=3 if color == INK else 1.5) | {
        "mode": "lines+markers",
        "marker": {"size": 8, "symbol": ["circle" if answer.fits else "circle-open" for answer in answers.values()]},
        "hovertext": [_hover(name, answer, speed) for answer, speed in zip(answers.values(), speeds, strict=True)],
        "hoverinfo": "text",
    }


def _end_labels(curves: list[dict[str, Any]], least_gap: float) -> Iterator[dict[str, Any]]:
    """Each curve's name beside its end, moved up where it would cover another."""
    height = -math.inf
    for curve in sorted(curves, key=lambda curve: curve["y"][-1]):
        height = max(math.log10(curve["y"][-1]), height + least_gap)
        yield label(curve["name"], math.log10(curve["x"][-1]) + 0.01, height, curve["line"]["color"], "left", "middle")


def scaling_figure(scenario: Scenario) -> Figure:
    """The speed of all GPUs together, over that of the fewest of the user's own on which the job runs."""
    series = [(name, color, answers) for name, color, one in _series(scenario) if (answers := grown(one))]
    own = Estimate(scenario)
    first = next(iter(series[0][2].values())) if series else own
    base, fewest = float(cluster_rate(first.step)), first.scenario.cluster.gpus
    curves = [_curve(*one, base) for one in series]
    ticks = sorted({scenario.cluster.gpus, *(gpus for curve in curves for gpus in curve["x"])})
    ideal = line("ideal", [fewest, ticks[-1]], [1, ticks[-1] / fewest], GREY, width=1)
    ideal["line"]["dash"] = "dot"
    you = _curve("you", INK, {scenario.cluster.gpus: own}, base)
    you["marker"] = {"size": 18, "symbol": "circle-open"}
    speeds = np.log10([speed for curve in (ideal, you, *curves) for speed in curve["y"]])
    low, high, factors = speeds.min() - 0.15, speeds.max() + 0.2, [4.0**power for power in range(-4, 7)]
    names = _end_labels([ideal, *curves], 17 * (high - low) / _PLOT_PX)
    return plain_figure(
        [ideal, *reversed(curves), you],
        title=f"Speed-up over {cluster_words(first.scenario.cluster)}. Hollow points do not fit in memory",
        x=f"GPUs, with {_node_size(scenario)} in a node",
        xaxis={"type": "log", "tickvals": ticks, "range": np.log10([ticks[0] / 1.15, ticks[-1] * 1.1])},
        yaxis={"type": "log", "range": [low, high], "tickvals": factors, "ticktext": [f"{one:g}x" for one in factors]},
        annotations=[
            *names,
            label("<b>you</b>", math.log10(you["x"][0] * 1.04), math.log10(you["y"][0]), INK, "left", "bottom"),
        ],
        margin={"l": 56, "r": 104, "t": 24, "b": 48},
        height=_PLOT_PX + 72,
    )


def _hover(name: str, answer: Estimate, speed: float) -> str:
    cluster, (middle, low, high) = answer.scenario.cluster, map(number, rates(answer))
    network = f", joined by {number(cluster.network_gbps)} Gbit/s" * (cluster.nodes > 1)
    return (
        f"{cluster.gpus} x {escape(name)}{network}: {number(speed)} times as fast<br>"
        f"{middle} {answer.scenario.unit}/s per GPU (80% range {low} to {high})"
    )


def scaling_rows(scenario: Scenario) -> list[list[str]]:
    """A heading, and a row for each size of the user's own cluster."""
    answers = {} if scenario.cluster.machines else grown(scenario)
    rows = [["GPUs", "Nodes", "Speed-up", "Time waiting", "Step", "Whole job", "Fits"]]
    for gpus, answer in answers.items():
        speed_up = cluster_rate(answer.step) / cluster_rate(next(iter(answers.values())).step)
        times = [duration(answer.step_time_s), duration(DAY_S * answer.days) if answer.days else ""]
        sizes = [str(gpus), str(answer.scenario.cluster.nodes)]
        waiting = f"{answer.exposed_comm_s / answer.step_time_s:.0%}"
        rows.append([*sizes, f"{speed_up:.2f}x", waiting, *times, "yes" if answer.fits else "no"])
    return rows if answers else []
