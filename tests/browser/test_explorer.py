"""The explorer under JupyterLab."""

from playwright.sync_api import expect

from . import harness


def test_a_slider_changes_the_verdict_and_the_map_and_a_refusal_can_be_left(page, lab):
    harness.open_notebook(page, lab, "05-comm-bound-explorer.ipynb")
    harness.run_all(page)
    explorer = page.locator(".gpumodel-explorer")
    verdict, you = explorer.locator(".gpumodel-verdict"), explorer.locator(".scatterlayer .point").last
    expect(verdict).to_contain_text("Communication-bound")
    assert verdict.bounding_box()["x"] > harness.control(page, "Model").bounding_box()["x"]  # side by side at 1280 px
    place = you.get_attribute("transform")

    harness.control(page, "Bus speed, GB/s").press("End")
    expect(verdict).to_contain_text("Compute-bound")
    expect(you).not_to_have_attribute("transform", place)

    harness.control(page, "Kind of machine").select_option(label="NVSwitch node")
    expect(explorer.get_by_role("alert")).to_contain_text("has no NVLink")
    expect(you).to_be_hidden()
    harness.control(page, "GPU").select_option(label="H100 SXM")
    expect(verdict).to_contain_text("8 x H100 SXM")

    explorer.get_by_text("Adding GPUs", exact=True).click()
    expect(explorer.locator(".legendtext").filter(has_text="RTX 6000 Ada")).to_be_visible()
    harness.settle(page)
    assert harness.problems(page) == []
    assert page.outside == []
    harness.stop_kernel(page)
