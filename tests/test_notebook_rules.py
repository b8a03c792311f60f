"""Stored notebooks are small, complete and the same on every machine. `make notebooks` stores them so."""

import ast
import re
import symtable
from collections import Counter
from pathlib import Path

import nbformat
import pytest

from gpumodel.views.display import WIDGET_MIME

NOTEBOOKS = sorted((Path(__file__).resolve().parents[1] / "notebooks").glob("*.ipynb"))


@pytest.fixture(params=NOTEBOOKS, ids=lambda path: path.stem)
def path(request):
    return request.param


@pytest.fixture
def notebook(path):
    return nbformat.read(path, as_version=4)


@pytest.fixture
def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def test_it_is_valid_and_under_300_kb(path, notebook):
    nbformat.validate(notebook)
    assert path.stat().st_size < 300_000


def test_code_cells_are_under_25_lines(code_cells):
    assert [cell.id for cell in code_cells if len(cell.source.splitlines()) >= 25] == []


def test_it_was_run_from_top_to_bottom(code_cells):
    assert [cell.execution_count for cell in code_cells] == list(range(1, len(code_cells) + 1))
    assert not code_cells or any(cell.outputs for cell in code_cells)


def test_no_error_or_warning_is_stored(code_cells):
    stored = [(cell.id, output.get("name", output.output_type)) for cell in code_cells for output in cell.outputs]
    assert [found for found in stored if found[1] in ("error", "stderr")] == []


def test_no_widget_is_stored(path, notebook):
    assert "widgets" not in notebook.metadata
    assert WIDGET_MIME not in path.read_text(encoding="utf-8")


def test_nothing_of_the_machine_is_stored(path):
    text = re.sub(r"base64,[\w+/=]+|https?://\S+", "", path.read_text(encoding="utf-8"))
    pattern = r"(?<![\w.])/(?:home|root|tmp|work|Users|var|opt)/\S*|site-packages|[A-Z]:\\\\Users| at 0x[0-9a-f]+"
    assert re.findall(pattern, text) == []


def test_only_figures_escape_nbval(code_cells):
    for cell in code_cells:
        marks = " ".join([cell.source, *cell.metadata.get("tags", [])]).lower().replace("_", "-")
        assert "nbval-skip" not in marks, cell.id
        if "ignore-output" in marks:
            assert any("<img" in output.get("data", {}).get("text/html", "") for output in cell.outputs), cell.id


def test_a_cell_can_be_run_again_because_no_other_cell_rebinds_what_it_reads(code_cells):
    """Cells may share a loop's variable, if each that reads it has such a loop."""
    bound, looped, borrowed = Counter(), Counter(), set()
    for cell in code_cells:
        tree, symbols = ast.parse(cell.source), symtable.symtable(cell.source, "cell", "exec").get_symbols()
        targets = [loop.target for loop in tree.body if isinstance(loop, ast.For)]
        bound.update(symbol.get_name() for symbol in symbols if symbol.is_assigned())
        looped.update({name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)})
        borrowed |= {symbol.get_name() for symbol in symbols if not symbol.is_assigned()}
    shared = {name for name, count in bound.items() if count > 1}
    assert {name for name in shared if name in borrowed or not looped[name]} == set()


@pytest.mark.parametrize("path", NOTEBOOKS[1:], ids=lambda path: path.stem)
def test_a_lesson_has_a_source_a_takeaway_a_scenario_and_a_folded_answer_to_each_exercise(notebook, code_cells):
    text, answers = str(notebook.cells), [cell for cell in code_cells if "<summary>Answer" in str(cell.outputs)]
    assert "https://" in text and "**Takeaway.**" in text
    assert any("gpumodel" in output.get("metadata", {}) for cell in code_cells for output in cell.outputs)
    assert len(answers) == len(re.findall(r"\*\*\d\.\*\* ", text)) >= 2
    assert all(cell.metadata["jupyter"]["source_hidden"] for cell in answers)


def test_prose_that_needs_a_kernel_is_kept_from_the_site(notebook):
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    on_the_site = re.sub(r'(?s)<span class="in-notebook">.*?</span>', "", prose)
    assert re.findall(r"(?i)run all|shift\+enter|\bsliders?\b|\bslide\b|the box below|this notebook", on_the_site) == []


def test_the_index_links_to_every_notebook_and_no_link_is_dead():
    def linked(path):
        return set(re.findall(r"\]\(([\w-]+\.ipynb)\)", path.read_text(encoding="utf-8")))

    index, *others = NOTEBOOKS
    assert linked(index) == {path.name for path in others}
    assert set().union(*map(linked, others)) <= {path.name for path in NOTEBOOKS}
