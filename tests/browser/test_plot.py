"""The live figure itself, on a page of its own."""

from playwright.sync_api import expect

from . import harness

CODE = """
from gpumodel.core.errors import InputError
from gpumodel.views.display import choice, live, slider
from gpumodel.views.theme import figure

def draw(count, kind):
    if kind == "refused":
        raise InputError("kind <b>refused</b> is unknown.")
    traces = [{"type": kind, "y": [n, n + 1]} for n in range(count)]
    return f"{count} traces", figure(traces, title=f"{count} of {kind}")

live(draw, count=slider("Count", range(1, 5)), kind=choice("Kind", ["scatter", "refused", "bar"]))
"""


def test_a_figure_follows_its_controls_and_its_window(page):
    with harness.app_server(CODE) as server:
        harness.open_app(page, server)
        plot = page.locator(".js-plotly-plot").element_handle()
        assert harness.changes_something(page)
        expect(page.locator(".scatterlayer .trace")).to_have_count(2)

        harness.control(page, "Kind").select_option("refused")
        expect(page.get_by_role("alert")).to_have_text("kind <b>refused</b> is unknown.")
        expect(page.locator(".gtitle")).to_be_hidden()

        harness.control(page, "Kind").select_option("bar")
        expect(page.locator(".gtitle")).to_have_text("2 of bar")
        expect(page.locator(".barlayer .point")).to_have_count(4)
        assert plot.is_visible()  # the same element throughout

        for width, fits in ((700, "< 700"), (1280, "> 900")):
            page.set_viewport_size({"width": width, "height": 900})
            page.wait_for_function(f"document.querySelector('.main-svg').clientWidth {fits}")
        assert harness.problems(page) == []
        assert page.outside == []


def test_a_figure_that_was_slow_to_start_still_follows_its_controls(page):
    page.add_init_script(
        """const timeout = AbortSignal.timeout.bind(AbortSignal);
        const expired = { addEventListener(_, giveUp) { window.gaveUp = true; giveUp(); } };
        AbortSignal.timeout = (ms) => (ms === 2000 ? expired : timeout(ms));  // anywidget's patience"""
    )
    with harness.app_server(CODE) as server:
        harness.open_app(page, server)
        assert page.evaluate("window.gaveUp")
        harness.nudge(harness.control(page, "Count"))
        expect(page.locator(".gtitle")).to_have_text("2 of scatter")


def test_the_harness_sees_a_dead_control_and_a_traceback(page):
    code = "import ipywidgets; print('Traceback'); ipywidgets.IntSlider()"
    with harness.app_server(code) as server:
        harness.open_app(page, server)
        assert not harness.changes_something(page)
        assert [problem.strip() for problem in harness.problems(page)] == ["Traceback"]


def test_a_figure_needs_no_update_and_the_harness_sees_an_empty_one(page):
    code = """
from gpumodel.views.display import show
from gpumodel.views.plot import Plot
from gpumodel.views.theme import blank, figure

Plot.send_state = lambda *_, **__: None  # as if every update were lost
for source in (figure([{"y": [1, 2]}]), blank("Nothing fits"), figure([], title="Bare axes"), blank()):
    show(source)
"""
    with harness.app_server(code) as server:
        page.goto(server.url())
        expect(page.locator(".cartesianlayer")).to_have_count(4, timeout=1000 * harness.PATIENCE_S)
        expect(page.locator(".scatterlayer .point")).to_have_count(2)
        assert harness.problems(page) == ["a figure is empty"] * 2
