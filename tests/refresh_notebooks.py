"""Run notebooks and store their outputs: python -m tests.refresh_notebooks [NOTEBOOK ...] (default: all).

What is stored depends on the code alone: no widget state, random ids, timings or details of this machine.
"""

import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from gpumodel.paths import NOTEBOOKS
from gpumodel.views.display import WIDGET_MIME

METADATA = {
    "kernelspec": {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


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
    for target in [Path(name) for name in names] or sorted(NOTEBOOKS.glob("*.ipynb")):
        start = time.perf_counter()
        try:
            notebook = refresh(nbformat.read(target, as_version=4))
        except CellExecutionError as error:
            print(f"{target} failed, and nothing was stored:\n{error}", file=sys.stderr)
            failed = True
            continue
        partial = target.with_name(f".{target.name}.partial")
        partial.write_text(nbformat.writes(notebook) + "\n", encoding="utf-8", newline="\n")
        partial.replace(target)
        print(f"{target.name}: {time.perf_counter() - start:.1f} s, {target.stat().st_size / 1000:.0f} kB")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
