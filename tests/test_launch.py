"""`gpumodel lab` and `gpumodel app`, without a browser."""

import os
import re
import socket
import subprocess
import sys
import tomllib
import urllib.request
from pathlib import Path

import pytest

from gpumodel import paths
from gpumodel.errors import InputError
from gpumodel.views import launch

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    folder = tmp_path / "shipped"
    (folder / ".ipynb_checkpoints").mkdir(parents=True)
    for name in ("a.ipynb", "b.ipynb", ".ipynb_checkpoints/a-checkpoint.ipynb"):
        (folder / name).write_text(f"shipped {name}")
    monkeypatch.setattr(paths, "NOTEBOOKS", folder)
    return folder


def test_a_second_copy_keeps_edits_and_restores_what_is_missing(shipped, tmp_path):
    mine = tmp_path / "new" / "folder"
    assert launch.copy_notebooks(mine) == [mine / "a.ipynb", mine / "b.ipynb"]
    (mine / "a.ipynb").write_text("edited")
    (mine / "b.ipynb").unlink()
    assert launch.copy_notebooks(mine) == [mine / "b.ipynb"]
    assert {path.name: path.read_text() for path in mine.iterdir()} == {
        "a.ipynb": "edited",
        "b.ipynb": "shipped b.ipynb",
    }


def test_the_shipped_folder_itself_is_left_alone(shipped):
    assert launch.copy_notebooks(shipped) == []


def test_a_file_is_refused_as_the_folder(shipped):
    with pytest.raises(InputError, match=r"^folder .*Name a folder"):
        launch.copy_notebooks(shipped / "a.ipynb")


@pytest.mark.parametrize("port", [-1, 0, 65536])
def test_an_impossible_port_is_refused(port):
    with pytest.raises(InputError, match=f"port {port} does not exist"):
        launch.app(port)


def test_a_busy_port_is_refused_before_anything_is_copied(tmp_path):
    with socket.create_server((launch.HOST, 0)) as busy, pytest.raises(InputError, match="in use"):
        launch.lab(tmp_path / "mine", busy.getsockname()[1])
    assert not (tmp_path / "mine").exists()


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM to pass on")
def test_the_app_prints_its_address_needs_its_token_and_stops_with_its_command(tmp_path):
    (tmp_path / "here.txt").write_text("the user's own file")
    with socket.create_server((launch.HOST, 0)) as probe:
        port = probe.getsockname()[1]
    cell = "secret_name = open('here.txt').read(); print(secret_name.split()[-2:])"
    code = f"from gpumodel.views import launch; launch.app({port}, browser=False, code={cell!r})"
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as command:
        try:
            address = command.stdout.readline().split()[-1]
            assert address.startswith(f"http://127.0.0.1:{port}/?token=")
            page = fetch(address, timeout=120).read().decode()
            assert "/login" in fetch(address.partition("?")[0], timeout=120).url
        finally:
            command.terminate()
    assert re.search("own.{1,20}file", page)
    assert "secret_name" not in page
    assert not re.search(r'(href|src)="https?://', page)
    assert not launch.listening(port)


def test_conda_installs_what_pip_does():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = re.findall(r"^  - (\S+)$", (ROOT / "environment.yml").read_text(), re.MULTILINE)
    assert set(project["dependencies"] + project["optional-dependencies"]["test"]) <= set(listed)
