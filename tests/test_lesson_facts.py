"""What the lessons' prose and answers state without computing it, checked on the notebooks' own variables.

When one of these fails after a refit, reword the lesson.
"""

import ast
import functools
import re
import warnings
from types import SimpleNamespace

import nbformat
import numpy as np
import pytest

import gpumodel as gm
from gpumodel.calibration import validate
from gpumodel.core.memory import offloaded_bytes
from gpumodel.paths import NOTEBOOKS
from gpumodel.planning.prices import listed_price
from gpumodel.reports.words import publisher
from gpumodel.views import buying, display
from gpumodel.views.display import Live, choice
from gpumodel.views.lessons import common, published, two_boxes
from gpumodel.views.page import File
from gpumodel.views.svg import words


def cells(number):
    (path,) = NOTEBOOKS.glob(f"{number:02}-*.ipynb")
    return nbformat.read(path, as_version=4).cells


def run(number, old="", new="", until=None):
    """A lesson's variables after Run All, or after the cell that holds `until`, with `old` retyped as `new`.

    `views` are its live views.
    """
    sources = [cell.source for cell in cells(number) if cell.cell_type == "code"]
    assert any(old in source for source in sources)
    names = {"views": []}
    for source in sources:
        tree = ast.parse(source.replace(old, new))
        last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.Constant(None)
        with warnings.catch_warnings(action="error", category=UserWarning):
            exec(compile(tree, "cell", "exec"), names)
            if isinstance(shown := eval(ast.unparse(last), names), Live):
                names["views"].append(shown)
        if until and until in source:
            break
    return SimpleNamespace(**names)


lesson = functools.cache(run)


def test_the_roofline():
    it = lesson(1)
    ratios = [speed["gpumodel"] / speed["measured"] for speed in it.speeds.values()]
    assert [ratios[0], ratios[-1]] == pytest.approx([1, 1], abs=0.2)
    assert min(ratios[1:-1]) > 1
    assert 1 < it.timed.measured_tflops.max() / it.rtx3090.fp16_tflops < 1.15
    ridges = [card["16-bit ridge, FLOP/byte"] for card in it.cards.values()]
    assert min(ridges[1:]) > 2 * ridges[0]
    assert abs(it.int8(0.9) - 0.9) < abs(it.fp8(0.9) - 0.9)
    assert it.int8(0.0009) == 0 < it.fp8(0.0009)
    assert 1 < it.bf16_s / it.fp8_s < it.best.measured_tflops["fp8"] / it.best.measured_tflops["bf16"]
    assert gm.explain_spec("RTX 4090", 1321).meanings
    # 4096 t / (2 t + 4096) FLOP/byte reaches the ridge, 165.2 / 1.008, at t = 178.1
    assert it.tokens_to_ridge(it.rtx4090) == 179
    assert it.new / it.old == pytest.approx(1008 / 936, rel=0.001)
    decoded = gm.infer("8B", gpu="4090", weight_format="fp16").decode_tokens_per_s
    assert it.most / 2 < decoded < it.most


def test_small_jobs():
    it = lesson(2)
    launch_us = 8e-3 * it.timed.m / it.timed.measured_gb_s
    assert launch_us[1] == pytest.approx(launch_us[0], rel=0.1)
    assert it.gpu_s(512, it.old) < it.host_s
    assert it.lead[32] < 1.1
    assert it.two < 1.1 * it.one
    assert published("training", gpu="GTX 1070").empty and published("training", family="mlp").empty
    assert it.epoch_s(32, it.old) / it.epoch_s(320, it.old) == pytest.approx(10)
    assert it.graph_s > it.gpu_s(32, it.old)
    for gpu, rate in zip((it.old, it.new), it.images_per_s, strict=True):
        fed, starved = (
            gm.estimate("resnet-50", gpu=gpu, micro_batch=64, loader_samples_per_s=150 * processes)
            for processes in (np.ceil(rate / 150), np.ceil(rate / 150) - 1 or 0.1)
        )
        assert starved.samples_per_s_per_gpu < fed.samples_per_s_per_gpu == pytest.approx(rate)


def test_will_it_fit():
    it = lesson(3)
    assert it.gib() == pytest.approx(it.gib(model="llama-3-8b"), rel=0.001)
    assert it.peak_gib(it.run, it.run.micro_batch * it.run.seq_len) == pytest.approx(it.run.measured_memory_gib, 0.05)
    assert it.gib() > 2 * 24
    sizes = [it.gib(**change) for change in it.ladder.values()]
    assert sizes == sorted(sizes, reverse=True)
    lean = gm.estimate(**it.job | it.lean).step.memory.phases.values()
    assert max(held.temporaries for held in lean) > max(held.activations for held in lean)
    assert it.unbridged == pytest.approx(it.bridged, rel=0.02) == it.alone
    assert all(textbook < whole for textbook, whole in (size.values() for size in it.sizes.values()))
    assert [it.most, it.most_ddp, it.most_fsdp / 4] == pytest.approx([24 * 2**30 / 16e9] * 3)
    assert not it.grid[it.grid.strategy == "ddp"].fits.any()
    assert it.layer_bytes(it.llama) == 200_704  # 16 x 4096 + 4 x 4096 + 4 x 1024 + 8 x 14336
    assert it.fewest.gpus_per_node <= it.safe.gpus_per_node
    assert not it.grid[it.grid.gpus_per_node < it.fewest.gpus_per_node].fits.any()


def test_collectives_and_links():
    it = lesson(4)
    assert 8 * it.one_s / it.eight_s < 2
    assert 0 < 1 - it.eight.exposed_comm_s / it.eight.comm_s < 0.3
    assert all(speed["measured"] <= speed["wire"] for speed in it.speeds.values())
    assert it.tokens == pytest.approx(7 / 8 * 165e12 / (it.eight.bus_gb_s * 1e9)) and it.tokens > 1.3 * it.even.value
    assert [it.two_s, it.many_s] == pytest.approx([4.4 / 1.25, 2 * 63 / 64 * 4.4 / 1.25], rel=0.001)
    assert it.all_reduce_s(it.half, 8, 15) == pytest.approx(2 * it.all_reduce_s(0, 8, 15))
    kept = it.grid.scaling_efficiency
    assert it.grid.fits.all() and kept["ddp", 16] > 2 * kept["ddp", 1] and kept["fsdp", 16] < 1.1 * kept["fsdp", 1]
    on_eight = it.both[it.both.gpus_per_node == 8].set_index("strategy")
    for column in (on_eight.comm_bytes_per_gpu, 1 / on_eight.measured_samples_per_s_per_gpu):
        assert column["fsdp"] / column["ddp"] == pytest.approx(0.5, abs=0.1)
    fewer, enough = (count * it.one_s / (count * it.one_s + it.comm_s) for count in (it.needed - 1, it.needed))
    assert fewer < 0.9 <= enough


def test_p2p_and_then_the_cpu_decide_the_bus():
    it = lesson(4)
    assert it.others.bus_gb_s.min() > 3 * it.within.max() > 3 * it.within.min() > 3 * it.across.max()
    assert it.hosts.bus_gb_s.max() > 10 * it.hosts.bus_gb_s.min()
    assert it.patched.p2p_gb_s.max() < 1.6 * it.patched.p2p_gb_s.min()
    assert it.slow.gain.min() > 3 * it.xeon.gain.max()
    narrow = it.links.measured_machines().query("intra_link == 'pcie4x8'").p2p_gb_s
    assert narrow.median() == pytest.approx(it.patched.p2p_gb_s.max() / 2, rel=0.1)
    # What the lesson says rests on one lab, or on one machine
    genoa = it.others[it.others.cpu.str.contains("EPYC")]
    alone = [it.slow[it.slow.sockets == 2], it.slow.dropna(subset="gain"), genoa]
    assert len({publisher(url) for rows in alone for url in rows.url}) == 1
    assert it.rome[it.rome.numa_nodes == 8].source.nunique() == 1 and it.fast.sockets == 2
    assert it.fast.bus_gb_s > 5 * it.across.max() and set(alone[0].numa_nodes) == {2}
    assert gm.hosts().set_index("name").cpu.fillna("")["4090x8-rollout"] == ""


def test_the_explorer():
    it = lesson(5)
    assert gm.explorer().answer.step_time_s == gm.estimate(**it.job).step_time_s
    assert it.blind.exposed_comm_s[0] > 0.5 * it.blind.step_time_s[0]
    assert it.runs.measured_s[2] < 1.1 * it.runs.measured_s[0]
    assert it.worst_error(it.told) < it.worst_error(it.blind) / 2
    assert it.sharded[1] < 1.1 * it.sharded[0] and it.replicated[0] < 0.7 < 0.9 < it.replicated[1]
    assert gm.estimate(**it.small, grad_accum=32).device_gib_high < 24
    assert it.new.value > 1.1 * it.old.value and it.old.value == pytest.approx(it.ours.value, rel=0.05)
    assert it.gain < 0.5


def test_the_crossover_is_the_printed_formula_and_its_corrections():
    it = lesson(5)
    flops_per_byte = 165.2e12 / (it.hosts.bus_gb_s[it.server["host"]] * 1e9)
    assert it.step.crossover_tokens == pytest.approx(3 / 4 * 7 / 8 * flops_per_byte)
    assert it.by_hand.crossover_tokens == pytest.approx(4 / 3 * 7 / 8 * flops_per_byte)
    assert it.estimate.textbook_s == pytest.approx(it.step.step_s, rel=0.001)
    assert it.walk.sum() == pytest.approx(it.in_full.value, rel=0.002)
    gap = it.by_hand.crossover_tokens - it.in_full.value
    assert -(it.moves["elementwise traffic"] + it.moves["optimizer"]) > 0.7 * gap
    assert it.by_hand.crossover_tokens / it.in_full.value > 1.5 * it.step.crossover_tokens / it.ours.value
    assert it.stock.value > 5 * it.ours.value > 5 * it.patched.value and it.ours.scaling_efficiency < 0.85
    assert len({publisher(url) for url in it.hosts.url[list(it.found)]}) == 2


def test_nodes_at_a_fixed_batch_help_only_on_a_fast_network():
    it = lesson(5)
    assert 2 * it.slow < it.fast < 8
    for rows in it.scaled.values():
        assert rows.fits.all() and (rows.tokens_per_step == 2**20).all()
        assert list(rows.days) == pytest.approx(list(10e9 / rows.tokens_per_s / 86400))
    assert it.scaled["10 Gbit/s, TCP"].grad_accum[8] == 8  # which the link to the explorer states


def test_of_two_models_of_equal_size_only_the_transformer_waits_for_communication():
    it = lesson(5)
    assert it.convnet.comm_s == pytest.approx(it.transformer.comm_s, rel=0.02)
    assert it.convnet.fits and it.convnet.bottleneck != "communication" == it.transformer.bottleneck
    assert it.convnet.exposed_comm_s < it.convnet.comm_s / 2 < it.transformer.exposed_comm_s
    # The papers give 15.4 and 4.4 billion multiply-adds a forward pass: 6 FLOPs each in training
    assert [it.gflop(it.convnet), it.gflop(it.transformer)] == pytest.approx([6 * 15.4, 6 * 4.4], rel=0.02)


def test_validation(monkeypatch):
    fit_rigs = validate.calibrated_errors  # the slow part, which tests/test_accuracy.py runs whole
    monkeypatch.setattr(validate, "calibrated_errors", lambda runs: fit_rigs(runs[runs.source == "rollout"]))
    it = run(6)
    median = it.found.summary()["median"]
    assert median["One GPU"] < min(median["Several GeForce cards"], median["Several nodes"])
    assert it.known < it.unknown and it.framework < it.custom
    assert "minitrain" in it.found.sources()["median"].nlargest(10)
    measured, blind = it.run.measured_tokens_per_s_per_gpu[0], it.blind.tokens_per_s_per_gpu
    assert abs(measured - it.told.tokens_per_s_per_gpu) < (measured - blind) / 2
    assert len(set(it.notes)) == len(it.unmeasured)
    assert it.errors["compute"] < it.errors["communication"]
    assert it.medians[it.best] > 2 * median["Throughput, all rows"]


def test_your_own_rig():
    it = lesson(7)
    assert it.hosts.bus_gb_s.max() > 3 * it.hosts.bus_gb_s.min()
    assert it.comm_s < it.step_s[8] < it.comm_s + it.step_s[1]
    assert it.blind > it.with_tests > it.with_runs
    assert it.bus_gb_s == pytest.approx(it.hosts.bus_gb_s.median(), rel=0.5)
    assert it.steps["data sheet only"].tokens_per_s_per_gpu == pytest.approx(it.measured, rel=0.3)
    measured = it.others.measured_tokens_per_s_per_gpu
    blind, tested, timed = (
        np.log(gm.predict(it.others, rig=rig).tokens_per_s_per_gpu / measured).abs().median()
        for rig in it.rigs.values()
    )
    assert blind - tested > tested - timed
    assert gm.diagnose(job=[it.config, it.log], gpu="2x4090").causes
    assert it.width(it.from_pair) > it.with_tests and it.width(it.two) > it.with_runs
    assert it.two.tokens_per_s_per_gpu < it.measured / 2
    assert (it.unmeasured.status, it.rigged.status) == ("normal", "slow")


def paste(box, *texts):
    box.act("clear")
    for text in texts:
        box.act("paste", "", [File("The pasted text", text.encode())])
    assert box.problem == ""


def test_the_box_diagnoses_the_readers_own_config_and_log():
    it = lesson(7)
    paste(it.box, it.config, it.log.replace("[40:00<2:40:00, 24.00", "[50:00<3:20:00, 30.00"))
    it.box.act("fill", "gpu", "2x4090")
    (found,) = it.box.diagnoses
    assert (found.status, found.measured_step_time_s) == ("slow", pytest.approx(30))
    assert "Slower" in words(it.box.channel.html)
    assert gm.diagnose(job=it.box.held.job, gpu="2x4090").status == "slow"


@pytest.mark.parametrize("model", ["gpt2", "tinyllama-1.1b"])
def test_the_box_takes_the_table_that_the_lesson_shows_and_says_if_its_job_cannot_fit(model):
    (table,) = re.findall(r"```text\n(.*?)```", "".join(cell.source for cell in cells(7)), re.DOTALL)
    box = lesson(7).box
    paste(box, table.replace("gpt2", model))
    (found,) = box.diagnoses
    assert found.measured_step_time_s == float(table.split(",")[-1])
    assert ("not fit" in words(found._repr_html_())) == (model != "gpt2")


def test_what_should_i_buy():
    it = lesson(8)
    assert it.both_ways[0]["break_even_hours_per_year"] == pytest.approx(it.hours_a_year, rel=0.1)
    needed = [rig["break_even_hours_per_year"] for rig in gm.compare(**it.job, budget_usd=8000)]
    assert min(filter(None, needed)) > 2000
    view = it.views[1]
    assert all(rig["budget_buys_it"] for rig in gm.compare(rigs=it.RIGS, **it.job, budget_usd=8000))
    for jobs, decision in ((25, "Rent"), (100, "Buy")):
        view.controls["jobs_per_year"].value = jobs
        assert words(view.sentence.value).startswith(decision)
    assert it.capped["wall_w"] < 0.8 * 15 * 120 < it.stock["wall_w"]
    usd = (it.target["own_usd"] - it.free["own_usd"]) / it.per_card_usd
    (even,) = gm.compare(rigs="4x3090", card_price_usd=usd, utilisation=0.5, **it.job)
    assert even["own_usd"] == pytest.approx(it.target["own_usd"])
    assert len(it.full) == 0 and it.best.surely_fits and not it.best.needs_custom_code
    assert offloaded_bytes(it.best.step.inputs) == 0
    assert it.on_rome > 2 and it.on_xeon < 1.2
    assert it.job_hours["LoRA"].max() < 1.2 * it.job_hours["LoRA"].min()


def test_the_link_under_the_first_answer_opens_the_job_that_was_priced(monkeypatch):
    it, shown = lesson(8), []
    monkeypatch.setattr(common, "display", lambda text, metadata: shown.append(metadata["gpumodel"]["scenario"]))
    exec(next(cell.source for cell in cells(8) if "both_ways =" in cell.source), dict(vars(it)))
    linked = gm.explorer()
    linked.state = shown[0]
    assert it.tokens / (2 * linked.answer.tokens_per_s_per_gpu) / 86400 == pytest.approx(it.both_ways[0]["days"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('named("4090")', 'named("H100 SXM")'),
        ('listed_price(card, "rent_usd_per_gpu_hour").usd', "0.555"),
        ('listed_price(card, "rent_usd_per_gpu_hour").usd', "0.01"),
    ],
)
def test_the_formula_can_be_changed_and_leaves_the_4090s_slider_alone(old, new):
    it = run(8, old, new, until="rigs_view(")
    assert it.both_ways[0]["rent_usd_per_gpu_hour"] == it.card_rent
    rent = it.views[1].controls["rent_usd_per_gpu_hour RTX 4090"]
    assert rent.value == listed_price("4090", "rent_usd_per_gpu_hour").usd


def test_every_spelling_of_a_rig_follows_the_price_slider_unless_it_has_its_own(monkeypatch):
    rigs, compared = ["2x4090", "4090x2", "2 x RTX 4090", "2xrtx4090", "2x4090,card_price_usd=2600"], []
    monkeypatch.setattr(buying, "comparison_html", lambda comparison: compared.append(comparison) or "")
    it = run(8, str(lesson(8).RIGS).replace("'", '"'), str(rigs), until="rigs_view(")
    it.views[1].page.act("set", "card_price_usd RTX 4090", "3010")
    assert [rig["card_price_usd"] for rig in compared[-1]] == [3010, 3010, 3010, 3010, 2600]


def rigs_view(rigs, **prices):
    view = buying.rigs_view(rigs, model=choice("Model", ["gpt2"]), tokens=choice("Tokens", ["10B"]))
    for name, text in prices.items():
        view.page.act("set", name, text)
    return view


def test_each_card_has_price_controls_which_keep_their_values_when_the_rigs_are_edited(monkeypatch):
    monkeypatch.setattr(display, "cell_id", lambda: "the cell with RIGS")
    rigs_view(["1x5090"], **{"card_price_usd RTX 5090": "$2,140"})
    edited = rigs_view(["1x5090", "1x3090+1x4090", "RTX 4090 48GB"])
    prices = {name.partition(" ")[2]: one.value for name, one in edited.controls.items() if "card_price" in name}
    listed = {card: listed_price(card).usd for card in ("RTX 3090", "RTX 4090")}
    assert prices == {"RTX 5090": 2140, "RTX 4090 48GB": "unknown", **listed}
    assert "RTX 4090 48GB" in edited.sentence.value


def test_the_chart_rents_what_the_headline_rents():
    dear = {"card_price_usd RTX 4090": "1,425", "rent_usd_per_gpu_hour RTX 4090": "0.69"}
    view = rigs_view(["2x4090", "1x5090"], **dear, **{"rent_usd_per_gpu_hour RTX 5090": "0.2"})
    (rented,) = [line for line in view.figures[0]["data"] if "rented" in line["name"]]
    job_usd = float(re.search(r"about \$([\d.]+) on (a rented )?1x5090", words(view.sentence.value))[1])
    assert rented["name"] == "1x5090, rented" and rented["y"][1] / rented["x"][1] == pytest.approx(job_usd, rel=0.05)


def test_checking_a_buying_guide():
    it = lesson(9)
    assert gm.GPU.named("A100 SXM 80GB").bf16_tflops == 312
    assert max(it.speed.value, it.run.value) < it.ceiling == pytest.approx(7, rel=0.05)
    assert it.hidden.accepted == (6000, 8000)
    assert gm.claims(2, bus_gb_s=2.5)[0].checks[1].verdict != gm.claims(2, bus_gb_s=20)[0].checks[1].verdict
    assert (gm.claims(26)[0].verdict, gm.claims(26, bf16_tflops=330)[0].verdict) == ("does not hold", "holds")
    assert (it.stated.verdict, it.unshared.verdict) == ("does not hold", "holds")
    assert it.plain < 0.9 < it.accumulated


@pytest.mark.parametrize(
    ("claim", "control", "value", "replaced"),
    [(27, "gpu", "RTX 3090", "H100"), (32, "others", "model=bert-large-uncased", "ResNet")],
)
def test_a_result_is_not_labelled_with_what_the_reader_replaced(claim, control, value, replaced):
    (view,) = run(9).views
    view.controls["claim"].value, view.controls[control].value = claim, value
    name, _, setting = (value if "=" in value else f"{control}={value}").partition("=")
    labels = [check.label for check in gm.claims(claim, **{name: setting})[0].checks]
    assert all(label in words(view.sentence.value) and replaced not in label for label in labels)


def test_joining_two_machines():
    it = lesson(10)
    assert it.step.cards[0].samples * 4 + it.step.cards[1].samples * 4 == 262_144 / 2048
    assert it.step.comm_bytes_per_gpu == pytest.approx(it.exchange_s(8) * 1e9, rel=0.01)
    assert it.gain("DDP", 100, 2**23) == pytest.approx((it.slow + it.fast) / it.fast, rel=0.1)
    assert it.step.fits and it.diloco.fits and it.diloco.device_gib > it.step.device_gib
    assert any(note.kind == "extrapolated" for note in it.step.typed_notes)
    assert f"{1 / it.gain('DDP', 10) - 1:.0%} faster" in repr(it.step)  # the answer agrees with the table
    view = it.views[0]
    view.controls["method"].value = "DiLoCo"
    assert "with DiLoCo" in view.sentence.value and "DDP" not in view.sentence.value
    assert it.shares[100] < 0.6 and it.shares[1] > 0.9
    wins = it.gains > 1
    assert list(wins.index[wins["1 Gbit/s"]]) == ["DiLoCo"] and it.gain("DDP", 1, 2**24) > 1
    assert it.gain("DDP", 10, it.least / 2) < 1 < it.gain("DDP", 10, it.least)
    assert list(wins.index[~wins["100 Gbit/s"]]) == ["FSDP"]
    assert it.equal < 1.1 < it.balanced
    assert not it.one_machine.fits and it.piped.fits and it.total(it.piped) > 5 * it.total(it.sharded)


@pytest.mark.parametrize("way", ["DDP", "FSDP", "Pipeline", "DiLoCo"])
def test_a_network_on_the_maps_line_costs_a_tenth_and_only_some_lines_fall_with_the_batch(way):
    it = lesson(10)
    line = two_boxes.slowest_network(it.joined | it.ways[way])
    speeds = (0.99 * line[-2], 1.01 * line[-2], 10_000)  # on either side, since the speed jumps where RDMA starts
    below, above, most = (it.gain(way, gbps, two_boxes.BATCHES[-2]) for gbps in speeds)
    assert below / most < 0.91 and above / most > 0.89
    assert line[-1] < line[0] / 10 if way in ("DDP", "DiLoCo") else line[-1] > 0.95 * line[0]
