"""Start JupyterLab on the notebooks, or the explorer as a page. Both listen on this machine only."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import webbrowser
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

import nbformat
from nbformat import v4

from gpumodel import paths
from gpumodel.calibration.rigs.rig_file import read_rig
from gpumodel.errors import InputError, shown
from gpumodel.views.scenario_file import read_scenario

HOST = "127.0.0.1"
APP_CODE = "from gpumodel.views.explorer import app\n\napp()"


def copy_notebooks(folder: Path) -> list[Path]:
    """Copy the shipped notebooks into `folder`, and return the new files. A file that is there stays as it is."""
    copied = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for source in sorted(paths.NOTEBOOKS.rglob("*")):
            relative = source.relative_to(paths.NOTEBOOKS)
            target = folder / relative
            if source.is_file() and not os.path.lexists(target) and not any(p.startswith(".") for p in relative.parts):
                target.parent.mkdir(exist_ok=True)
                partial = target.with_name(f".{target.name}.partial")  # half a file must never pass for a user's edit
                partial.write_bytes(source.read_bytes())
                copied.append(partial.rename(target))
    except OSError as error:
        raise InputError(
            f"folder {shown(str(folder))}: {error.strerror}. Name a folder that you can write to."
        ) from None
    return copied


def lab(folder: Path, port: int | None = None, browser: bool = True) -> int:
    """Serve the notebooks from `folder` until interrupted, and return the server's exit status."""
    port = _free_port(port, usual=8888)
    if copied := copy_notebooks(folder):
        print(f"Copied {len(copied)} files to {folder}. They are yours to edit: none is ever overwritten.", flush=True)
    first = min(folder.glob("*.ipynb"), default=None)
    options = [
        f"--ServerApp.ip={HOST}",
        f"--ServerApp.port={port}",
        f"--ServerApp.root_dir={folder.resolve()}",
        f"--LabApp.default_url=/lab/tree/{quote(first.name)}" if first else "--LabApp.default_url=/lab",
        f"--LabApp.open_browser={browser}",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--allow-root",
    ]
    return _wait(_start("jupyterlab", options))


def app_code(scenario: str | None, rig: str | None) -> str:
    """The code behind the page. A bad file is refused here, in the terminal, before any server starts."""
    for path, read in ((scenario, read_scenario), (rig, read_rig)):
        if path is not None:
            read(path)
    return APP_CODE.replace("app()", f"app({scenario!r}, {rig!r})")


def app(port: int | None = None, browser: bool = True, code: str = APP_CODE) -> int:
    """Serve what `code` displays, with the code hidden, until interrupted. Return the server's exit status."""
    port = _free_port(port, usual=8866)
    # The page has a Python kernel behind it, so like JupyterLab it asks for the token in its address.
    token = os.environ.get("JUPYTER_TOKEN") or secrets.token_hex(24)
    settings = {"ip": HOST, "port": port, "port_retries": 0, "token": token, "open_browser": False, "log_level": "WARN"}
    written = {
        "gpumodel.ipynb": _one_cell_notebook(f"import os\nos.chdir({str(Path.cwd())!r})\n{code}"),
        "voila.json": json.dumps({"Voila": settings}),
        "voila/templates/gpumodel/conf.json": json.dumps({"base_template": "lab"}),
        "voila/templates/gpumodel/index.html.j2": files(__package__).joinpath("voila.html.j2").read_text("utf-8"),
    }
    with tempfile.TemporaryDirectory(prefix="gpumodel-app-") as folder:
        for name, content in written.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(content, encoding="utf-8")
        server = _start("voila", ["gpumodel.ipynb", "--template=gpumodel"], cwd=folder, JUPYTER_PATH=folder)
        address = f"http://{HOST}:{port}/?token={token}"
        threading.Thread(target=_announce, args=(server, port, address, browser), daemon=True).start()
        return _wait(server)


def listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((HOST, port)) == 0


def _one_cell_notebook(code: str) -> str:
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.writes(v4.new_notebook(cells=[v4.new_code_cell(code)], metadata={"kernelspec": kernel}))


def _announce(server: subprocess.Popen[bytes], port: int, address: str, browser: bool) -> None:
    """Print the address, and open it, once it answers. Voilà would leave the token out."""
    while not listening(port):
        if server.returncode is not None:
            return
        time.sleep(0.2)
    print(f"The explorer is at {address}\nPress Ctrl-C to stop it.", flush=True)
    if browser:
        webbrowser.open(address)


def _free_port(wanted: int | None, usual: int) -> int:
    """The port that was asked for; or else the usual one, or any if that is taken."""
    if wanted is not None and not 1 <= wanted <= 65535:
        raise InputError(f"port {wanted} does not exist. Use a number from 1024 to 65535.")
    for port in [wanted] if wanted else [usual, 0]:
        with contextlib.suppress(OSError), socket.create_server((HOST, port)) as probe:
            return probe.getsockname()[1]
    raise InputError(f"port {wanted or usual} is in use or reserved. Choose another with --port.")


def _start(module: str, options: list[str], cwd: str | None = None, **variables: str) -> subprocess.Popen[bytes]:
    """Start a server with this Python. Its kernels use this environment too, even if it is not activated."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    environment = {**os.environ, "PATH": path, "JUPYTER_PREFER_ENV_PATH": "1", **variables}
    return subprocess.Popen([sys.executable, "-P", "-m", module, *options], cwd=cwd, env=environment)


def _wait(server: subprocess.Popen[bytes]) -> int:
    """Wait for a server to stop. Ending this process ends the server too."""
    previous = signal.signal(signal.SIGTERM, lambda *_: server.terminate())
    while server.returncode is None:
        with contextlib.suppress(KeyboardInterrupt):  # the terminal sends Ctrl-C to the server too, which decides
            server.wait()
    signal.signal(signal.SIGTERM, previous)
    return server.returncode
