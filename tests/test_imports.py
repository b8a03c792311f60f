"""Imports form no cycle, counting those inside functions, and the model itself stays light."""

import ast
import graphlib
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.glob("gpumodel/**/*.py"))
}
ORDER = ["paths", "errors", "textbook", "vectorized", "core", "inputs", "reports", "tracing", "readers"]
ORDER += ["heterogeneous", "jobs"]
ORDER += ["analysis", "inference", "calibration", "planning", "guides", "api", "views", "cli", "__main__"]


def imported_names(path):
    """Every dotted name that a file imports, wherever in the file it does so."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (name if (name := f"{module}.{alias.name}") in MODULES else module for alias in node.names)


def own_imports():
    return {module: set(imported_names(path)) & MODULES.keys() for module, path in MODULES.items()}


def test_imports_form_no_cycle():
    assert len(list(graphlib.TopologicalSorter(own_imports()).static_order())) == len(MODULES)


def test_each_folder_imports_only_from_those_before_it():
    place = {module: ORDER.index(module.split(".")[1]) for module in MODULES if module != "gpumodel"}
    imports = own_imports()
    pairs = [(module, other) for module in place for other in imports[module] & place.keys()]
    assert [(module, other) for module, other in pairs if place[other] > place[module]] == []


def test_the_model_needs_numpy_alone():
    own = ("gpumodel.core", "gpumodel.vectorized")
    used = {name for module, path in MODULES.items() if module.startswith(own) for name in imported_names(path)}
    outside = {name.partition(".")[0] for name in used if not name.startswith(own)}
    assert outside - sys.stdlib_module_names == {"numpy"}


@pytest.mark.parametrize("module", ["gpumodel", "gpumodel.cli"])
def test_importing_loads_nothing_heavy(module):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    heavy = {"pandas", "scipy", "plotly", "ipywidgets", "anywidget", "IPython", "openpyxl", "torch"}
    assert heavy & set(loaded.split()) == set()
