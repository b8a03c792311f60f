"""Every notebook, in JupyterLab: as it is stored, after its one Run All, under its controls, and as it is saved."""

import pytest
from playwright.sync_api import expect

from gpumodel.paths import NOTEBOOKS

from . import harness


@pytest.mark.parametrize("name", sorted(path.name for path in NOTEBOOKS.glob("*.ipynb")))
def test_a_notebook_runs_and_follows_its_controls(lab_page, lab, name):
    page = lab_page
    harness.open_notebook(page, lab, name)
    assert harness.problems(page) == []
    harness.run_all(page)
    assert harness.problems(page) == []
    assert "[ ]:" not in page.locator(".jp-CodeCell .jp-InputPrompt").all_inner_texts()
    expect(page.locator(".gpumodel-still").locator("visible=true")).to_have_count(0)
    for view in page.locator(".gpumodel-page").filter(has=page.locator(harness.CONTROLS)).all():
        assert harness.changes_something(view), view.inner_text()[:200]
    assert harness.problems(page) == []
    assert page.outside == []
    harness.save(page)
    assert (lab.home / "notebooks" / name).stat().st_size < 350_000
    harness.stop_kernel(page)
