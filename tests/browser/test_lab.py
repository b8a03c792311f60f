"""Figures, controls, the rig box and the explorer in one small notebook, which is run once and saved at the end."""

import nbformat
import pytest
from playwright.sync_api import expect

import gpumodel as gm
from tests.rig_inputs import NCCL, TOPO

from . import harness

CELLS = {
    "show": """
import gpumodel as gm
from gpumodel.views.display import View, choice, live, show, slider
from gpumodel.views.rig_box import rig_box
from gpumodel.views.theme import figure
show(figure([{"y": [1, 2], "hovertext": "A source", "hoverinfo": "text"}], title="Two <b>points</b>"))""",
    "live": """
def draw(price, kind):
    if kind == "refused":
        raise gm.InputError("kind <b>refused</b> is unknown.")
    trace = {"type": {"line": "scatter", "bar": "bar"}[kind], "y": [1, price]}
    return f"It costs {price}.", figure([trace], title=kind)
live(draw, price=slider("Price", range(1000, 5000, 500)), kind=choice("Kind", ["line", "refused", "bar", "faulty"]))""",
    "box": "box = rig_box(lambda rig: None)\nView(box, 'Run the notebook to paste here.')",
    "explorer": "gm.explorer()",
}
# anywidget gives up on a widget that takes 2 s to start, as on a busy machine. Here it gives up on all.
SLOW_START = """const timeout = AbortSignal.timeout.bind(AbortSignal);
const expired = { addEventListener(_, giveUp) { window.gaveUp = true; giveUp(); } };
AbortSignal.timeout = (ms) => (ms === 2000 ? expired : timeout(ms));"""


@pytest.fixture(scope="module")
def page(lab_page, lab):
    cells = [nbformat.v4.new_code_cell(code) for code in CELLS.values()]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), lab.home / "notebooks" / "small.ipynb")
    harness.open_notebook(lab_page, lab, "small.ipynb")
    lab_page.evaluate(f"() => {{ {SLOW_START} }}")
    harness.run_all(lab_page)
    assert lab_page.evaluate("window.gaveUp")
    return lab_page


def cell(page, name):
    return page.locator(".jp-CodeCell").nth(list(CELLS).index(name)).locator(".jp-OutputArea")


def test_a_figure_is_shown_once_and_answers_the_pointer(page):
    shown = cell(page, "show")
    expect(shown.locator("figcaption")).to_have_text("Two points")
    expect(shown.get_by_role("img", name="Figure: Two points")).to_be_hidden()
    shown.locator(".point").first.hover(force=True)
    expect(shown.locator(".hovertext")).to_have_text("A source")


def test_a_typed_number_is_used_or_refused_and_never_left_standing(page):
    view = cell(page, "live")
    for typed, used in (("3000", 3000), ("3,210", 3210), ("cheap", 3210), ("90000", 3210)):
        box = harness.type_into(view, "Price", typed)
        expect(view).to_contain_text(f"It costs {used}.")
        assert int(box.input_value().replace(",", "")) == used
        expect(view.get_by_role("alert")).to_have_count(1 if typed in ("cheap", "90000") else 0)
    harness.nudge(harness.control(view, "Price"))
    expect(harness.control(view, "Price")).to_have_attribute("aria-valuetext", "3500")
    expect(view).to_contain_text("It costs 3500.")


def test_a_refusal_and_a_fault_are_shown_in_place_of_the_figure(page):
    view = cell(page, "live")
    kind, plot = harness.control(view, "Kind"), view.locator(".js-plotly-plot").element_handle()
    for option, said in (("refused", "kind <b>refused</b> is unknown."), ("faulty", "KeyError")):
        kind.select_option(option)
        expect(view.get_by_role("alert")).to_contain_text(said)
        expect(view.locator("figcaption")).to_be_hidden()
    assert harness.problems(page) != []
    kind.select_option("bar")
    expect(view.locator(".barlayer .point")).to_have_count(2)
    assert plot.is_visible()  # the same element throughout
    assert harness.problems(page) == []


def test_the_explorer_takes_the_keys_that_jupyterlab_also_wants(page):
    view = cell(page, "explorer")
    verdict, model = view.locator(".gpumodel-page h2"), harness.control(view, "Model")
    assert verdict.bounding_box()["x"] > model.bounding_box()["x"]  # side by side at 1280 px
    harness.control(view, "Micro-batch").press("End")
    expect(verdict).to_contain_text("Not communication-bound")
    view.get_by_text("More settings").press("Enter")
    expect(harness.control(view, "Accumulation")).to_be_visible()
    harness.settle(page)


def test_the_rig_box_takes_pastes_and_uploads_and_outlives_its_cell(page):
    box = cell(page, "box")
    for text, left in (("nonsense", "nonsense"), (TOPO.read_text(), "")):
        harness.control(box, "Text to add").fill(text)
        harness.press(box, "Add pasted text")
        expect(harness.control(box, "Text to add")).to_have_value(left)
        expect(box.get_by_role("alert")).to_have_count(1 if left else 0)
    harness.control(box, "Choose files").set_input_files(NCCL)
    expect(box.get_by_role("button", name="Remove", exact=False)).to_have_count(3)  # two readings, and all

    old = box.locator(".gpumodel-page").element_handle()
    page.evaluate(
        f"() => {{ window.jupyterapp.shell.currentWidget.content.activeCellIndex = {list(CELLS).index('box')} }}"
    )
    page.evaluate("() => window.jupyterapp.commands.execute('notebook:run-cell')")
    old.wait_for_element_state("hidden")
    with page.expect_download() as download:
        harness.press(box, "Download rig.json")
    assert gm.rig(download.value.path()) == gm.rig(TOPO, NCCL)


@pytest.mark.parametrize("trusted", [True, False])
def test_saved_and_reopened_with_no_kernel_every_figure_is_there(page, lab, trusted):
    path = lab.home / "notebooks" / "small.ipynb"
    if trusted:
        harness.save(page)
    else:  # as if it came from someone else
        path = path.with_name("sent.ipynb")
        path.write_text(path.with_name("small.ipynb").read_text().replace("Two points", "Two dots"))
    assert "widget-view" in path.read_text()
    harness.stop_kernel(page)
    harness.open_notebook(page, lab, path.name)
    assert (page.locator(".jp-OutputArea style").count() > 0) == trusted
    for name, figures in {"show": 1, "live": 1, "box": 0, "explorer": 2}.items():
        expect(cell(page, name).get_by_role("img").locator("visible=true")).to_have_count(figures)
        assert ("Run the notebook" in cell(page, name).inner_text()) == (name != "show")
    assert "It costs 3500." in cell(page, "live").inner_text()  # as the tests above left them
    assert "Not communication-bound" in cell(page, "explorer").inner_text()
    assert harness.problems(page) == []
    assert page.outside == []
