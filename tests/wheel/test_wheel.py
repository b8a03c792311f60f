"""A wheel, installed with no extras in a new environment, works away from the checkout."""

import json
import os
import subprocess
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CACHES = {".ipynb_checkpoints", "__pycache__"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a program of the new environment in an empty folder, and returns what it printed."""
    environment, folder = tmp_path_factory.mktemp("environment"), tmp_path_factory.mktemp("elsewhere")
    venv.create(environment, with_pip=True)
    programs = environment / ("Scripts" if os.name == "nt" else "bin")
    variables = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}

    def run(program, *arguments):
        done = subprocess.run(
            [programs / program, *arguments], cwd=folder, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("python", "-m", "pip", "wheel", "--no-deps", "--wheel-dir", environment, ROOT)
    run("python", "-m", "pip", "install", "--no-compile", *environment.glob("*.whl"))
    return run


def listing(folder):
    return {path.relative_to(folder) for path in folder.rglob("[!.]*.*") if not CACHES & {*path.parts}}


def test_it_carries_the_data_the_notebooks_and_the_templates(run):
    shipped = Path(run("python", "-c", "from gpumodel.paths import DATA; print(DATA.parent)").strip())
    assert not shipped.is_relative_to(ROOT)
    for name in ("data", "notebooks"):
        assert listing(shipped / name) == listing(ROOT / name) != set()
    assert listing(shipped.parent) >= listing(ROOT / "gpumodel")


def test_the_command_answers(run):
    answer = json.loads(run("gpumodel", "estimate", "--model", "gpt2", "--gpu", "RTX 4090", "--json"))
    assert answer["step_time_s"] > 0


def test_the_notebooks_are_copied_out_and_run(run):
    code = "import pathlib, gpumodel.views.launch as l; print(*l.copy_notebooks(pathlib.Path('mine')))"
    notebooks = [name for name in run("python", "-c", code).split() if name.endswith(".ipynb")]
    assert len(notebooks) == len(list(ROOT.glob("notebooks/*.ipynb"))) > 0
    run(
        "jupyter", "execute", min(notebooks)
    )  # the explorer, which loads the templates and scripts. nbval runs them all
