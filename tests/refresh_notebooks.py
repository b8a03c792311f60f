"""Run notebooks and store their outputs: python -m tests.refresh_notebooks [NOTEBOOK ...] (default: all).

What is stored depends on the code alone: no widget state, random ids, timings or details of this machine.
A .py file in the percent format (`# %%`, `# %% [markdown]`) may be named instead, to start notebooks/NAME.ipynb.
"""

import re
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from gpumodel.core.paths import NOTEBOOKS
from gpumodel.views.display import WIDGET_MIME

METADATA = {
    "kernelspec": {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def from_percent(script):
    _, *parts = re.split(r"^# %%(.*)\n", script, flags=re.MULTILINE)
    cells = [
        nbformat.v4.new_markdown_cell(re.sub(r"^# ?", "", source, flags=re.MULTILINE).strip())
        if "[markdown]" in marker
        else nbformat.v4.new_code_cell(source.strip())
        for marker, source in zip(parts[::2], parts[1::2], strict=True)
    ]
    return nbformat.v4.new_notebook(cells=cells)


def refresh(notebook):
    """Run a notebook in an empty folder, and keep only what is the same on every run."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"record_timing": False, "store_widget_state": False, "coalesce_streams": True}
        NotebookClient(notebook, kernel_name="python3", timeout=300, **options).execute(cwd=folder)
    notebook.metadata = nbformat.from_dict(METADATA)
    notebook.nbformat_minor = 5
    for number, cell in enumerate(notebook.cells, start=1):
        cell.id = f"cell-{number}"
        cell.metadata = {key: value for key, value in cell.metadata.items() if key in ("tags", "jupyter")}
        if "outputs" in cell:  # a widget is of no use without its kernel
            cell.outputs = [output for output in cell.outputs if WIDGET_MIME not in output.get("data", {})]
    return notebook


def main(names):
    failed = False
    for source in [Path(name) for name in names] or sorted(NOTEBOOKS.glob("*.ipynb")):
        text, start = source.read_text(encoding="utf-8"), time.perf_counter()
        is_script = source.suffix == ".py"
        target = NOTEBOOKS / f"{source.stem}.ipynb" if is_script else source
        try:
            notebook = refresh(from_percent(text) if is_script else nbformat.reads(text, as_version=4))
        except CellExecutionError as error:
            print(f"{source} failed, and nothing was stored:\n{error}", file=sys.stderr)
            failed = True
            continue
        target.parent.mkdir(exist_ok=True)
        partial = target.with_name(f".{target.name}.partial")
        partial.write_text(nbformat.writes(notebook) + "\n", encoding="utf-8", newline="\n")
        partial.replace(target)
        print(f"{target.name}: {time.perf_counter() - start:.1f} s, {target.stat().st_size / 1000:.0f} kB")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
