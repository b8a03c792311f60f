"""Lesson 6's figure of every published run."""

from playwright.sync_api import expect

from . import harness

CODE = """
import gpumodel as gm
from gpumodel.views.lessons import validation

validation.explorer(gm.validate())
"""


def test_pointing_at_a_run_names_its_source(page):
    with harness.app_server(CODE) as server:
        harness.open_app(page, server)
        harness.control(page, "Source").select_option("minitrain")
        expect(page.get_by_role("link", name="Open the source.")).to_be_visible()
        harness.settle(page)
        page.locator(".scatterlayer .point").first.hover(force=True)
        expect(page.locator(".hovertext")).to_contain_text("Source: Zhaibin-Cui/mini-train-sys (run minitrain-")
        assert harness.problems(page) == []
