"""Imports point one way, and the model itself stays light."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
LAYERS = ["core", "readers", "analysis", "planning", "calibration", "guides", "reports", "views", "cli"]
NUMPY_ONLY = LAYERS[:1]
FILES = [
    path for path in sorted(ROOT.glob("gpumodel/**/*.py")) if path.parent.name != "gpumodel" or "__" not in path.name
]


def layer(parts):
    """A module's place in the order. Those beside the folders, such as errors.py, are below them all."""
    return LAYERS.index(parts[1]) if parts[1] in LAYERS else -1


def imports(path):
    """The parts of each imported name, and whether the import is inside a function."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    lazy = {node for scope in ast.walk(tree) if isinstance(scope, ast.FunctionDef) for node in ast.walk(scope)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name.split("."), node in lazy) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), ".".join(path.relative_to(ROOT).parent.parts))
            yield from (([*module.split("."), alias.name], node in lazy) for alias in node.names)


RELEASED_ALIASES = ROOT / "gpumodel/analysis/buying"  # kept for an import of released notebooks, outside the order


@pytest.mark.parametrize(
    "path",
    [path for path in FILES if path.parent != RELEASED_ALIASES],
    ids=lambda path: path.relative_to(ROOT).as_posix(),
)
def test_imports_point_one_way(path):
    own = layer(path.relative_to(ROOT).parts)
    upward = [
        ".".join(name)
        for name, lazy in imports(path)
        if name[0] == "gpumodel" and name[1:] and layer(name) > own
        if not (lazy and own > 0 and name[1] in ("reports", "views"))  # a result's words and display
    ]
    assert upward == []


@pytest.mark.parametrize("folder", NUMPY_ONLY)
def test_the_model_needs_numpy_alone(folder):
    used = {name[0] for path in (ROOT / "gpumodel" / folder).rglob("*.py") for name, _ in imports(path)}
    assert used - sys.stdlib_module_names <= {"gpumodel", "numpy"}


@pytest.mark.parametrize("module", ["gpumodel", "gpumodel.cli"])
def test_importing_loads_nothing_heavy(module):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    heavy = {"pandas", "scipy", "plotly", "ipywidgets", "anywidget", "IPython", "openpyxl", "torch"}
    assert heavy & set(loaded.split()) == set()
