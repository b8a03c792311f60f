"""Every notebook, in JupyterLab: as it is stored, after Run All, and under its controls."""

import pytest

from gpumodel.core.paths import NOTEBOOKS

from . import harness


@pytest.mark.parametrize("name", sorted(path.name for path in NOTEBOOKS.glob("*.ipynb")))
def test_a_notebook_runs_and_follows_its_controls(page, lab, name):
    harness.open_notebook(page, lab, name)
    assert harness.problems(page) == []
    harness.run_all(page)
    assert harness.problems(page) == []
    assert "[ ]:" not in page.locator(".jp-CodeCell .jp-InputPrompt").all_inner_texts()
    with_controls = page.locator(".jp-OutputArea-output").filter(has=page.locator(harness.CONTROLS)).all()
    assert with_controls or "Run the notebook to change" not in (NOTEBOOKS / name).read_text(encoding="utf-8")
    for output in with_controls:
        if output.locator(harness.CONTROLS).locator("visible=true").count():
            assert harness.changes_something(page, output), output.inner_text()[:200]
    assert harness.problems(page) == []
    assert page.outside == []
    harness.stop_kernel(page)
