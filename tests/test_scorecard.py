"""The claims' views, without a browser."""

import plotly.graph_objects as go

import gpumodel as gm
from gpumodel.views.scorecard import claim_explorer, condition_figure


def test_each_claim_opens_to_its_working():
    html = gm.claims(26, 31)._repr_html_()
    assert html.count("<details") == 2
    assert "gpullm-044" in html


def test_a_users_text_stays_text():
    cases = {"<u>": {"gpu": "4090"}, "b": {"gpu": gm.GPU.named("4090", memory_gib=48)}}
    found = gm.check_claim("memory_gib", about=24, text="<u>", source="<u>", assumptions="<u>", solve="<u>", over=cases)
    assert found.condition == "the <u> is <u>"
    assert "<u>" not in found._repr_html_()


def test_the_condition_figure_shades_the_claimed_figures():
    check = gm.claims(2)[0].checks[1]
    claimed, _, computed = go.Figure(condition_figure(check, "Bus bandwidth (GB/s)")).data
    assert set(claimed.y) == {6000, 8000}
    assert list(computed.y) == sorted(computed.y, reverse=True)  # a faster bus needs fewer tokens


def test_the_explorer_follows_its_controls_and_survives_a_mistake():
    view = claim_explorer(30)
    assert "does not hold" in view.sentence.value
    view.controls["others"].value = "kv_head=64"
    assert "Did you mean kv_heads" in view.sentence.value
    view.controls["others"].value = "kv_heads=64"
    assert ">holds<" in view.sentence.value
    view.controls["others"].value = ""
    view.controls["claim"].value = 2
    assert "Only if the bus bandwidth" in view.sentence.value
    view.controls["bus_gb_s"].value = 2.5
    assert "does not hold" in view.sentence.value
