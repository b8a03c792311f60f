"""Drive JupyterLab and the app in headless Chromium, on loopback and on temporary copies of the notebooks."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import quote, urlsplit

from playwright.sync_api import expect, sync_playwright

from gpumodel.views.launch import APP_CODE, HOST, listening

PATIENCE_S = 180
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
CONTROLS = ".widget-slider .noUi-handle, .widget-dropdown select, .widget-checkbox input, .widget-toggle-buttons button"

expect.set_options(timeout=30_000)


@contextlib.contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        raise RuntimeError("The browser tests need Chromium on PATH (Debian: apt-get install chromium).")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=FLAGS)
        try:
            yield browser
        finally:
            browser.close()


@contextlib.contextmanager
def new_page(browser, width=1280, height=900):
    """A page that reaches loopback only. `page.outside` lists the other addresses it wanted."""
    with browser.new_context(viewport={"width": width, "height": height}) as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE_S * 1000)
        page.outside = []

        def refuse(route):
            page.outside.append(route.request.url)
            route.abort()

        page.route(lambda url: url.startswith("http") and urlsplit(url).hostname != HOST, refuse)
        yield page


class Server:
    def __init__(self, port, token, home):
        self.port, self.token, self.home = port, token, home

    def url(self, path=""):
        return f"http://{HOST}:{self.port}/{quote(path)}?token={self.token}"


@contextlib.contextmanager
def _serve(function, argument, home):
    """Run a function of gpumodel.views.launch on a free port, with Jupyter's settings kept under `home`."""
    with socket.create_server((HOST, 0)) as probe:
        server = Server(probe.getsockname()[1], secrets.token_hex(16), home)
    folders = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    environment = os.environ | {name: str(home / name) for name in folders} | {"JUPYTER_TOKEN": server.token}
    call = f"launch.{function}({argument}, port={server.port}, browser=False)"
    code = f"from pathlib import Path; from gpumodel.views import launch; {call}"
    with (home / "server.log").open("w") as log:
        process = subprocess.Popen([sys.executable, "-c", code], env=environment, cwd=home, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + PATIENCE_S
        while not listening(server.port):
            assert process.poll() is None and time.monotonic() < deadline, (home / "server.log").read_text()
            time.sleep(0.2)
        yield server
    finally:
        process.terminate()
        process.wait(PATIENCE_S)


def _write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


@contextlib.contextmanager
def lab_server(*extra_notebooks, dark=False):
    """`gpumodel lab` on a copy of the shipped notebooks and of any others named."""
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        (home / "notebooks").mkdir()
        for notebook in extra_notebooks:
            shutil.copy(notebook, home / "notebooks")
        config = home / "JUPYTER_CONFIG_DIR"
        _write_json(config / "jupyter_lab_config.json", {"LabApp": {"expose_app_in_browser": True}})
        for plugin, settings in {
            "apputils-extension/themes": {"theme": "JupyterLab Dark" if dark else "JupyterLab Light"},
            "apputils-extension/notification": {"fetchNews": "false"},
            "docmanager-extension/plugin": {"autosave": False},
            "notebook-extension/tracker": {"windowingMode": "none"},  # draw the cells that are out of sight too
        }.items():
            _write_json(config / f"lab/user-settings/@jupyterlab/{plugin}.jupyterlab-settings", settings)
        with _serve("lab", "Path('notebooks')", home) as server:
            yield server


@contextlib.contextmanager
def app_server(code=APP_CODE):
    """`gpumodel app`, or the same page with other code behind it."""
    with tempfile.TemporaryDirectory() as folder, _serve("app", f"code={code!r}", Path(folder)) as server:
        yield server


def open_notebook(page, server, name):
    """Open a notebook alone in a new workspace, and wait until its kernel is idle."""
    page.goto(server.url(f"lab/workspaces/{secrets.token_hex(4)}/tree/{name}"))
    page.wait_for_function(f"{KERNEL}?.connectionStatus === 'connected' && {KERNEL}.status === 'idle'")
    page.evaluate(f"async () => {{ await {KERNEL}.info; await window.jupyterapp.restored; }}")
    page.locator("#jupyterlab-splash").wait_for(state="detached")


def run_all(page):
    page.evaluate("async () => { await window.jupyterapp.commands.execute('notebook:run-all-cells'); }")
    page.wait_for_function(f"{KERNEL}.status === 'idle'")
    settle(page)


def stop_kernel(page):
    page.evaluate("() => window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")


def open_app(page, server):
    page.goto(server.url())
    page.locator(".jupyter-widgets, .jp-OutputArea-output").first.wait_for()
    settle(page)


def settle(page):
    """Wait until every widget and figure is drawn, and the page has stopped changing."""
    deadline, before = time.monotonic() + PATIENCE_S / 3, None
    while time.monotonic() < deadline and ((now := outputs(page)) != before or _undrawn(page)):
        before = now
        page.wait_for_timeout(700)


def outputs(page):
    """What the reader sees, controls aside: the words of each output and the marks of each figure."""
    return page.evaluate(
        """() => [...document.querySelectorAll('.jp-OutputArea-output')].map(output => {
            const copy = output.cloneNode(true);
            copy.querySelectorAll('.widget-slider, .widget-dropdown, style').forEach(control => control.remove());
            return copy.textContent + [...copy.querySelectorAll('.cartesianlayer path')].map(p => p.getAttribute('d'));
        })"""
    )


def _undrawn(page):
    return page.evaluate(
        """() => [
            ...[...document.querySelectorAll('.gpumodel-plot')].filter(plot => !plot.querySelector('.main-svg'))
                .map(() => 'a figure is not drawn'),
            ...[...document.querySelectorAll('.gpumodel-plot')].filter(plot => plot.querySelector('.main-svg'))
                .filter(plot => plot.checkVisibility({visibilityProperty: true}))
                .filter(plot => !plot.querySelector('.trace, .hm, .annotation'))
                .filter(plot => plot.querySelector('.xtick') || !plot.querySelector('.gtitle'))  // not just a message
                .map(() => 'a figure is empty'),
            ...[...document.querySelectorAll('.jp-OutputArea-output')].map(output => output.innerText)
                .filter(text => /Loading widget/.test(text)),
        ]"""
    )


def problems(page):
    """Error outputs, warnings, widgets that did not render, and figures that are empty or wider than their place."""
    return _undrawn(page) + page.evaluate(
        """() => {
            const all = selector => [...document.querySelectorAll(selector)];
            const broken = /Error displaying widget|Click to show javascript error|Traceback|^\\w+\\(children=/;
            return [
                ...all('[data-mime-type="application/vnd.jupyter.stderr"], .jupyter-widgets-error-widget, '
                    + '[data-mime-type="application/vnd.jupyter.error"]').map(error => error.innerText),
                ...all('.jp-OutputArea-output').map(output => output.innerText).filter(text => broken.test(text)),
                ...all('.gpumodel-plot').filter(plot => plot.clientWidth
                    && plot.querySelector('.main-svg')?.clientWidth > plot.clientWidth + 2)
                    .map(plot => `clipped: ${plot.querySelector('.gtitle')?.textContent}`),
            ];
        }"""
    )


def control(page, label):
    """The slider's handle, the list or the input box that has this label."""
    widget = page.locator(".widget-inline-hbox").filter(has=page.get_by_text(label, exact=True))
    return widget.locator(".noUi-handle, select, input").first


def nudge(element):
    """Move a control to a neighbouring value, as a user would."""
    if element.evaluate("element => element.tagName") == "SELECT":
        element.select_option(index=element.evaluate("list => (list.selectedIndex + 1) % list.length"))
    elif element.get_attribute("role") == "slider":
        at_end = element.get_attribute("aria-valuenow") == element.get_attribute("aria-valuemax")
        element.press("ArrowLeft" if at_end else "ArrowRight")
    else:
        element.click()


def changes_something(page, scope=None):
    """Nudge the controls in `scope` in turn until an output changes. Return whether one did."""
    before = outputs(page)
    for element in (scope or page).locator(CONTROLS).locator("visible=true").all():
        if element.is_disabled():
            continue
        nudge(element)
        for _ in range(25):
            page.wait_for_timeout(200)
            if outputs(page) != before:
                settle(page)
                return True
    return False
