"""The lessons' figures and live views. nbval checks the notebooks' numbers, but it passes a broken callback."""

import re

import plotly.graph_objects as go
import pytest

import gpumodel as gm
from gpumodel.views import static
from gpumodel.views.lessons import cite, common, fit, links, published, roofline, small_jobs, two_boxes
from gpumodel.views.svg import words
from tests.browser import hosts_picture

NETWORK = gm.Model("small network", family="mlp", inputs=7, hidden=256, layers=3, vocab=1)
VIEWS = {
    "layer": roofline.layer_view,
    "race": lambda: small_jobs.race_view(NETWORK),
    "fit": fit.fit_view,
    "ring": links.ring_view,
    "strategies": links.strategies_view,
    "joining": lambda: two_boxes.joining_view({"model": "gpt2"}, {"DDP": {}, "Pipeline": {"pp": 2}}),
}
GIB = 2**30


def move(view, **labels):
    """Set controls as a reader would, and return the sentence."""
    for name, label in labels.items():
        view.controls[name].label = str(label)
    return words(view.sentence.value)


def trace(figure, name):
    (found,) = [each for each in figure["data"] if each["name"].startswith(name)]
    return found


def check_figure(figure):
    go.Figure(figure)  # raises on a key that plotly does not know
    assert "Not shown here" not in static.svg(figure)
    assert 0 < len(figure["layout"]["title"]["text"]) <= 80


@pytest.mark.parametrize("name", VIEWS)
def test_every_position_of_every_control_gives_an_answer(name):
    view = VIEWS[name]()
    for control in view.controls.values():
        start, seen = control.index, set()
        for index in range(len(control.options)):
            control.index = index
            _, sentence, *figures = view.still
            assert not re.search(r"\b(nan|inf|None)\b", sentence)
            assert figures or "has no" in sentence  # a number format that the card lacks
            seen.add(repr((sentence, figures)))
        for figure in figures:
            check_figure(figure)
        assert len(seen) > 1 or control.description == "Strategy"  # which does nothing on one GPU
        control.index = start


def test_the_figures_of_measurements_are_valid():
    gpu, runs = gm.GPU.named("3090"), gm.predict(published("training", source="minitrain", measured_oom="no"))
    machine = (gm.Cluster("4090", 8, host="4090x8-epyc7542"), links.nccl_test("4090x8-epyc7542-stock"))
    for figure in (
        roofline.matmuls_figure(gpu, published("kernels", source="gptqtriton")),
        small_jobs.floor_figure(runs[:4]),
        small_jobs.queue_figure(15e-6, {"old": 7e-6}),
        fit.batches_figure(runs),
        links.curves_figure({"direct": machine}),
        links.steps_figure(runs[6:7]),
        links.hosts_figure(),
    ):
        check_figure(figure)


def test_the_figure_of_machines_has_their_published_bandwidths_and_the_readme_has_that_figure():
    figure, hosts = links.hosts_figure(), gm.hosts("8x4090").set_index("name").bus_gb_s
    stock, added = (dict(zip(bars["y"], bars["x"], strict=True)) for bars in figure["data"])
    rome = "8 x 4090, 2x EPYC 7402"
    assert [stock[rome], stock[rome] + added[rome]] == pytest.approx([hosts["cvgl-n2"], hosts["cvgl-n2-p2p"]])
    assert set(gm.hosts("8x4090").query("driver == 'stock'").bus_gb_s) <= set(stock.values())
    assert hosts_picture.PICTURE.read_text(encoding="utf-8").strip() == static.svg(figure)


def test_a_saved_figure_draws_the_cards_capacity_over_the_bars():
    picture = static.svg(fit.moments_figure(model="llama-3-8b", gpu="4090"))
    assert picture.rindex('stroke="white"') < picture.index('stroke-width="2.5"')


def test_published_rows_are_chosen_by_column_and_credited():
    rows = published("kernels", id=["hgemm-001", "hgemm-002"], gpu="RTX 4090")
    assert list(rows.dtype) == ["fp16", "fp16-acc16"]
    assert cite(rows) == f"[aredden/torch-cublas-hgemm]({rows.url[0]})"
    assert cite(links.nccl_test("4090x8-epyc7542")).startswith("[blog.chlc.cc](https://")


@pytest.mark.parametrize(("table", "wanted", "named"), [("kernel", {}, "kernels"), ("kernels", {"card": 1}, "gpu")])
def test_an_unknown_table_or_column_is_refused_with_the_choices(table, wanted, named):
    with pytest.raises(gm.InputError, match=f"Use one of .*{named}"):
        published(table, **wanted)


def test_a_layer_climbs_from_the_slope_to_the_roof():
    view = roofline.layer_view()
    # One token: 2 FLOPs for each 2-byte weight, so 1,008 GB/s gives 1.01 TFLOP/s. The ridge is 165.2 / 1.008
    said = move(view, gpu="RTX 4090", tokens=1)
    assert all(fact in said for fact in ("Memory-bound", " 1 FLOP/byte", " 1.01 TFLOP/s"))
    assert view.figures[0]["data"][0]["x"][1] == pytest.approx(163.9, abs=0.1)
    # A square matmul: 2 n^3 FLOPs over 3 n^2 numbers of 2 bytes
    said = move(view, tokens=4096)
    assert all(fact in said for fact in ("Compute-bound", " 1,370 FLOP/byte", " 165 TFLOP/s", " 100%"))
    assert "no measured int8 matmul" in move(view, number_format="int8")


def test_a_format_that_the_card_lacks_is_refused_in_place():
    view = roofline.layer_view()
    assert "the GTX 1070 has no fp8" in move(view, gpu="GTX 1070", number_format="fp8")
    assert "-bound" in move(view, number_format="fp32")


def test_a_kernel_waits_for_its_launch_and_for_the_one_before():
    assert small_jobs.queue(10, 3, 3) == [10, 20, 30]
    assert small_jobs.queue(10, 25, 3) == [10, 35, 60]


def test_the_race_names_what_each_card_waits_for():
    view = small_jobs.race_view(NETWORK)
    assert move(view, batch=1).count("launch-bound") == 2
    assert "no published run" in move(view)
    assert "launch-bound" not in move(view, batch=65536)
    starved = move(view, loader="1,000")
    assert starved.count("loader-bound") == 2
    assert "1.0 times as fast" in starved
    assert sum(part["x"][1] for part in view.figures[0]["data"]) == pytest.approx(65536)  # ms, at 1 ms a sample
    assert "does not fit" in move(view, job="ResNet-50")


def test_memory_bars_hold_the_state_that_each_strategy_keeps():
    job = {"model": "8B", "gpu": "4090", "gpus_per_node": 8, "precision": "bf16"}
    figure = fit.peaks_figure(job, {name: {"strategy": name} for name in ("ddp", "zero1", "fsdp")})
    assert trace(figure, "weights")["x"] == pytest.approx([16e9 / GIB, 16e9 / GIB, 2e9 / GIB])
    # DeepSpeed's ZeRO-1 shards a master copy of the weights with Adam's two averages
    assert trace(figure, "optimizer")["x"] == pytest.approx([32e9 / GIB, 6e9 / GIB, 4e9 / GIB])
    assert sum(part["x"][2] for part in figure["data"]) == pytest.approx(gm.estimate(**job, strategy="fsdp").device_gib)
    assert figure["layout"]["shapes"][0]["x0"] == 24


def test_the_fit_view_can_be_solved_as_the_lesson_asks():
    view = fit.fit_view()
    assert "It does not fit" in move(view)
    assert "It fits" in move(view, checkpointing="full")
    assert "It does not fit" in move(view, finetune="full", gpus_per_node=8)
    assert "It fits" in move(view, strategy="fsdp")


def test_the_fit_view_warns_of_a_job_near_the_edge():
    view, job = fit.fit_view(), {"model": "llama-3-8b", "gpu": "4090", "precision": "bf16", "finetune": "lora"}
    grid = gm.sweep(**job, seq_len=range(256, 2048, 16))
    view.page.act("set", "seq_len", str(grid[grid.fits].seq_len.max()))
    assert "may not fit" in move(view)


@pytest.mark.parametrize("ranks", range(2, 7))
def test_the_ring_scatters_the_sum_and_then_gathers_it(ranks):
    def finished(hops):
        return [sum(len(chunk) == ranks for chunk in gpu) for gpu in links.ring(ranks, hops)]

    assert finished(ranks - 2) == [0] * ranks
    for more in range(ranks):
        assert finished(ranks - 1 + more) == [1 + more] * ranks


def test_the_hop_stays_when_the_ring_grows_and_ends_with_it_when_it_shrinks():
    view = links.ring_view()
    hop = view.controls["hop"]
    move(view, hop=5, ranks=6)
    assert (hop.value, hop.options[-1]) == (5, 10)
    move(view, ranks=2)
    assert (hop.value, hop.options[-1]) == (2, 2)


def test_bus_bandwidth_rises_to_a_plateau_under_the_wire():
    cluster = gm.Cluster("4090", 8, host="patched")
    small, large, huge = (links.bus_gb_s(cluster, size) for size in (2**10, 2**30, 2**33))
    assert 10 * small < large < huge < 16 * 2 * 128 / 130
    assert large == pytest.approx(links.nccl_test("4090x8-epyc7542-patched").measured_bus_gb_s.iloc[-1], rel=0.3)


def test_accumulation_multiplies_the_traffic_of_fsdp_alone():
    view = links.strategies_view()
    sent = [re.findall(r"sends ([\d.]+) GB", move(view, model="tinyllama-1.1b", grad_accum=n)) for n in (1, 8)]
    assert [ddp for ddp, _ in sent] == ["7.7", "7.7"]  # 2 x 7/8 x 4 bytes x 1.1e9
    assert float(sent[1][1]) == pytest.approx(8 * float(sent[0][1]), rel=0.01)


@pytest.mark.parametrize("rig", ["4090s on x4 lanes", "4090s, 2 x 4 over 10 GbE"])
def test_links_that_nobody_measured_say_so(rig):
    assert "Extrapolated" in move(links.strategies_view(), rig=rig)


def test_the_call_that_a_lesson_prints_opens_the_scenario_that_the_site_links_to(monkeypatch):
    shown = []
    monkeypatch.setattr(common, "display", lambda text, metadata: shown.extend([repr(text), metadata["gpumodel"]]))
    common.explore("one card", model="gpt2", gpu="RTX 3090", micro_batch=4)
    called, linked = eval(shown[0].split("`")[1]), gm.explorer()
    linked.state = shown[1]["scenario"]
    expected = gm.estimate("gpt2", gpu="RTX 3090", micro_batch=4)
    assert called.answer.step_time_s == linked.answer.step_time_s == expected.step_time_s


def test_a_published_table_is_predicted_without_a_warning_but_an_added_column_is_named(recwarn):
    runs = published("training", source="rollout")[:2]
    gm.predict(runs)
    assert not recwarn
    with pytest.warns(UserWarning, match="'colour'"):
        gm.predict(runs.assign(colour="red"))
