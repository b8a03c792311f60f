"""Figures, their static pictures and the live views, without a browser."""

import base64
import json
import re
from unittest.mock import Mock
from xml.etree import ElementTree

import ipywidgets
import numpy as np
import pandas as pd
import plotly.graph_objects as go
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumodel.errors import InputError
from gpumodel.views import display, static
from gpumodel.views.display import WIDGET_MIME, Text, choice, live, slider
from gpumodel.views.theme import BLUE, ORANGE, faint, figure, themed


def elements(source, name, **attributes):
    """The numeric attributes and the text of the picture's matching elements."""
    return [
        {key: float(value) for key, value in element.items() if re.fullmatch(r"-?[\d.]+", value)}
        | {"text": element.text}
        for element in ElementTree.fromstring(static.svg(source)).iter("{http://www.w3.org/2000/svg}" + name)
        if attributes.items() <= element.attrib.items()
    ]


def texts(source):
    return [element["text"] for element in elements(source, "text")]


def dots(x, y, **layout):
    return figure([{"x": x, "y": y, "mode": "markers"}], **layout)


def bar(color, **trace):
    return {"type": "bar", "marker": {"color": color}, **trace}


def test_arrays_and_gaps_become_json():
    trace = {"x": pd.Series(["a", None]), "y": np.array([1.5, np.inf]), "text": (np.int64(2), np.nan, pd.NA)}
    assert json.loads(json.dumps(themed(figure([trace]))["data"], allow_nan=False)) == [
        {"type": "scatter", "x": ["a", None], "y": [1.5, None], "text": [2, None, None]}
    ]


def test_a_plotly_figure_and_its_dict_give_one_picture():
    source = figure([bar(BLUE, x=["a", "b"], y=np.array([1.0, 2.0]))], title="Bars", y="Time (s)")
    assert static.svg(go.Figure(source)) == static.svg(source)


def test_faint_keeps_the_colour():
    assert faint("#ff8000", 0.5) == "rgba(255,128,0,0.5)"


@pytest.mark.parametrize(("log", "ratio"), [(True, 1), (False, 10)])
def test_points_are_spaced_as_the_axis_says(log, ratio):
    a, b, c = elements(dots([1, 10, 100], [1, 2, 3], log_x=log), "circle")
    assert (c["cx"] - b["cx"]) / (b["cx"] - a["cx"]) == pytest.approx(ratio, rel=0.01)
    assert a["cy"] > b["cy"] > c["cy"]


def test_a_tick_stands_under_its_value():
    source = dots([3, 100, 20_000], [-1, -2, -3], log_x=True)
    ticks = {element["text"]: element["x"] for element in elements(source, "text")}
    assert ticks["100"] == elements(source, "circle")[1]["cx"]
    assert "10k" in ticks


def test_stacked_bars_meet_and_keep_their_proportions():
    bars = [bar(BLUE, x=[1], y=["step"], orientation="h"), bar(ORANGE, x=[3], y=["step"], orientation="h")]
    (first,), (second,) = (elements(figure(bars, barmode="stack"), "rect", fill=color) for color in (BLUE, ORANGE))
    assert second["x"] == pytest.approx(first["x"] + first["width"], abs=0.2)
    assert second["width"] == pytest.approx(3 * first["width"], abs=0.5)


def test_grouped_bars_stand_side_by_side():
    source = figure([bar(BLUE, x=["a"], y=[1]), bar(ORANGE, x=["a"], y=[2])])
    (first,), (second,) = (elements(source, "rect", fill=color) for color in (BLUE, ORANGE))
    assert second["x"] == pytest.approx(first["x"] + first["width"], abs=0.2)
    assert second["height"] == pytest.approx(2 * first["height"], abs=0.3)


def test_a_bar_starts_at_its_base():
    source = figure([bar(BLUE, x=[1, 1], base=[0, 2], y=["GPU", "GPU"], orientation="h")], barmode="overlay")
    first, second = elements(source, "rect", fill=BLUE)
    assert second["x"] - first["x"] == pytest.approx(2 * first["width"], abs=0.3)


def test_titles_and_the_legend_are_drawn_and_stay_text():
    lines = [{"y": [1, 2], "name": "&lt;script&gt; & co"}, {"y": [2, 1], "name": "hidden", "showlegend": False}]
    found = texts(figure(lines, title="<b>Speed</b>", x="Batch", y="Tokens/s"))
    assert {"Speed", "Batch", "Tokens/s", "<script> & co"} <= set(found)
    assert "hidden" not in found


def test_a_line_is_drawn_over_the_bars_and_a_long_label_has_room():
    edge = {"type": "line", "x0": 1, "x1": 1, "yref": "paper", "y0": 0, "y1": 1, "line": {"color": ORANGE}}
    source = figure([bar(BLUE, x=[2], y=["n" * 60], orientation="h")], shapes=[edge])
    assert static.svg(source).index(ORANGE) > static.svg(source).index(BLUE)
    assert elements(source, "rect", fill=BLUE)[0]["x"] > 60 * 6.5


def test_the_picture_names_what_it_leaves_out():
    assert "Not shown here: pie" in texts(figure([{"type": "pie", "values": [1, 2]}]))


@settings(derandomize=True, deadline=None)
@given(
    values=st.lists(st.floats(width=32) | st.none(), max_size=4),
    trace=st.sampled_from([{"type": "bar"}, {"mode": "lines+markers", "fill": "tozeroy"}]),
    log=st.booleans(),
)
def test_any_numbers_give_a_valid_picture(values, trace, log):
    picture = static.svg(figure([{"x": values, "y": values[::-1], **trace}], log_x=log, log_y=log))
    assert ElementTree.fromstring(picture).tag.endswith("svg")
    assert not re.search("nan|inf", picture)


def test_control_characters_in_names_leave_the_picture_well_formed():
    name = "a\x00\x1b\ufffeb"
    found = texts(figure([bar(name, x=[name], y=[1], name=name)], title=name, showlegend=True))
    assert found.count("a\ufffd\ufffd\ufffdb") == 3


def test_a_view_is_a_picture_that_is_the_same_every_time_and_then_a_widget(monkeypatch):
    source, outputs = dots([1, 2], [3, 4], title="Two dots"), []
    monkeypatch.setattr(display, "display", lambda bundle, **_: outputs.append(bundle))
    for _ in range(2):
        display.View(ipywidgets.HTML(), "<b>A &amp; B</b>", source)._ipython_display_()
    still, widget, again, _ = outputs
    assert (still, list(widget)) == (again, [WIDGET_MIME])
    assert still["text/plain"] == "A & B\nFigure: Two dots"
    assert base64.b64decode(re.search('base64,(.*?)"', still["text/html"])[1]).decode() == static.svg(source)


def test_text_is_stored_as_written():
    assert Text("**2.5** s")._repr_markdown_() == repr(Text("**2.5** s")) == "**2.5** s"


def squares(n, kind):
    if kind == "<bad>":
        raise InputError(f"kind {kind} is unknown.")
    return f"{n} squared is {n * n}.", dots([n], [n * n])


def test_live_updates_in_place_and_survives_a_refusal():
    view = live(squares, n=slider("Side", range(1, 9), 3), kind=choice("Kind", ["good", "<bad>"]))
    assert "3 squared is 9." in view.sentence.value
    assert repr(view).startswith("Side: 3; Kind: good.")
    view.controls["kind"].value = "<bad>"
    assert "kind &lt;bad&gt; is unknown." in view.sentence.value
    view.controls["n"].value = 5
    view.controls["kind"].value = "good"
    assert "5 squared is 25." in view.sentence.value
    assert view.figures[0]["data"][0]["y"] == [25]


def test_live_can_start_refused():
    view = live(squares, n=slider("Side", {"two": 2}), kind=choice("Kind", ["<bad>", "good"]))
    assert "unknown" in view.sentence.value
    view.controls["kind"].value = "good"
    assert view.figures[0]["data"][0]["y"] == [4]


@pytest.mark.parametrize(
    ("stops", "typed", "used"),
    [
        ([1, 2, 8], " 8 ", 8),
        ([1, 2, 8], "5", 5),
        ([1, 2, 8], "2.5", None),
        ([1, 2, 8], "9", 9),
        ([1, 2, 8], "81", None),
        ([1, 2, 3], "4", None),
        (range(400, 1501, 25), "350", 350),
        (range(400, 1501, 25), "$1,620", 1620),
        ([1, 2.5, 25], "10GbE", 10.0),
        ([1, 2.5, 25], "10 Gbit/s", 10.0),
        ({"1,024": 1, "8,192": 8}, "4096", 4),
        ({"1,024": 1, "8,192": 8}, "4k", 4),
        ({"1,024": 1, "8,192": 8}, "4000", None),
        ([1, 2, 8], "nan", None),
        ([0.5, 10], "2,5", 2.5),
        ({"5%": 0.05, "100%": 1.0}, "40", 0.4),
        ({"1,024": 1024, "4,096": 4096}, "4096", 4096),
        (["as stated", 1, 4], "3", 3),
        (["100M", "1B"], "1b", "1B"),
        (["100M", "1B"], "2B", "2000000000"),
    ],
)
def test_text_typed_beside_a_slider_is_used_or_refused(stops, typed, used):
    view = live(lambda n: (repr(n),), n=slider("Side (Gbit/s)", stops))
    before = view.sentence.value
    view.page.act("set", "n", typed)
    assert (view.sentence.value, bool(view.page.problem)) == ((before, True) if used is None else (repr(used), False))


def test_the_stand_in_follows_the_controls_once_a_slider_rests(monkeypatch):
    handle = Mock()
    monkeypatch.setattr(display, "display", lambda *_, **__: handle)
    view = live(squares, n=slider("Side", range(1, 9)), kind=choice("Kind", ["good"]))
    view._ipython_display_()
    view.page.act("set", "n", "4", moving=True)
    assert not handle.update.called
    view.page.act("set", "n", "5")
    assert "5 squared is 25." in handle.update.call_args.args[0]["text/html"]


def test_a_cell_that_is_run_again_keeps_what_the_reader_set_unless_it_starts_elsewhere(monkeypatch):
    monkeypatch.setattr(display, "cell_id", lambda: "a cell")

    def run_cell(start):
        return live(lambda n: (str(n),), n=slider("Price", [100, 200, 800], start))

    run_cell(100).page.act("set", "n", "$620")
    assert [run_cell(start).sentence.value for start in (100, 200)] == ["620", "200"]


def test_a_slider_starts_between_or_beyond_its_stops_but_not_at_nonsense():
    assert [[value for _, value in slider("Rent", [1, 2], start).options] for start in (1.5, 7)] == [
        [1, 1.5, 2],
        [1, 2, 7],
    ]
    assert slider("Rent", [1, 2], 7).value == 7
    with pytest.raises(InputError, match="Rent: 'free'"):
        slider("Rent", [1, 2], "free")


def test_any_other_widget_is_a_control_too():
    box = ipywidgets.Checkbox()
    view = live(lambda on: (str(on),), on=box)
    box.value = True
    assert box in view.widget.children
    assert "True" in view.page.channel.html
