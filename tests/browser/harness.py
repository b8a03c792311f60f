"""Drive JupyterLab and the app in headless Chromium, on loopback and on temporary copies of the notebooks."""

import contextlib
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import quote, urlsplit

from playwright.sync_api import TimeoutError, expect, sync_playwright

from gpumodel.views.launch import APP_CODE, HOST, listening

PATIENCE_S = 180
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
CONTROLS = "[data-action=set]:is(select, [type=range])"

expect.set_options(timeout=20_000)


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
    process = None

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
    server.process = process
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
    page.wait_for_function(  # a widget that is on its way is hidden behind its picture
        "!document.querySelector('.lm-Panel.jp-OutputArea-output:not(:has(.gpumodel-page))')"
    )
    settle(page)


def save(page):
    page.evaluate("() => window.jupyterapp.shell.currentWidget.context.save()")


def stop_kernel(page):
    page.evaluate("() => window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")


def open_app(page, server):
    page.goto(server.url())
    page.locator(".gpumodel-page, .jp-RenderedText").first.wait_for()
    settle(page)


# What is still on its way: an answer from Python, or a figure.
_UNDRAWN = """() => {
    const shown = selector => [...document.querySelectorAll(selector)]
        .filter(element => element.checkVisibility({visibilityProperty: true}));
    return [
        ...shown('.gpumodel-page [aria-busy=true]').map(() => 'Python has not answered'),
        ...shown('[data-figure]:empty, .gpumodel-plot:not(:has(.main-svg))').map(() => 'a figure is not drawn'),
        ...shown('.gpumodel-plot').filter(plot => plot.querySelector('.main-svg')?.clientWidth > plot.clientWidth + 2)
            .map(plot => `clipped: ${plot.previousSibling.textContent}`),
    ];
}"""


def settle(page):
    """Wait until Python has answered, and every figure is drawn."""
    with contextlib.suppress(TimeoutError):  # `problems` says what is missing
        page.wait_for_function(f"() => ({_UNDRAWN})().length === 0", timeout=PATIENCE_S * 1000 / 3, polling=30)


def problems(page):
    """Errors, warnings, widgets that did not render, and figures that are empty or wider than their place."""
    return page.evaluate(_UNDRAWN) + page.evaluate(
        """() => {
            const all = selector => [...document.querySelectorAll(selector)];
            const broken = /Error displaying widget|Loading widget|javascript error|Traceback|bug report/;
            return [
                ...all('[data-mime-type="application/vnd.jupyter.stderr"], .jupyter-widgets-error-widget, '
                    + '[data-mime-type="application/vnd.jupyter.error"]').map(error => error.innerText),
                ...all('.jp-OutputArea-child').map(output => output.innerText).filter(text => broken.test(text)),
                ...all('.gpumodel-plot:has(.xtick):not(:has(.trace, .hm, .annotation))').map(() => 'a figure is empty'),
                ...all('.gpumodel-still img').filter(image => !image.naturalWidth).map(image => `broken: ${image.alt}`),
            ];
        }"""
    )


def first_screen(page):
    """The words and the controls that show without scrolling. A list counts as the option that is chosen."""
    return page.evaluate(
        """() => {
            const inView = box => box.width > 0 && box.bottom > 0 && box.top < innerHeight;
            const shows = element => element.checkVisibility({opacityProperty: true, visibilityProperty: true});
            const texts = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
            while (walker.nextNode()) {
                const range = document.createRange(), text = walker.currentNode;
                range.selectNode(text);
                if (shows(text.parentElement) && inView(range.getBoundingClientRect())) texts.push(text.data);
            }
            const controls = [...document.querySelectorAll('input, select, textarea')]
                .filter(control => shows(control) && inView(control.getBoundingClientRect()));
            texts.push(...controls.map(one => one.type === 'range' ? '' : one.value || one.placeholder));
            return {words: texts.join(' ').split(/\\s+/).filter(word => /\\w/.test(word)), controls: controls.length};
        }"""
    )


def output(scope):
    """What the reader sees, controls aside: the words, and the marks of each figure."""
    return scope.evaluate(
        """element => {
            const copy = element.cloneNode(true);
            copy.querySelectorAll('.gpumodel-field, style').forEach(control => control.remove());
            return copy.textContent + [...copy.querySelectorAll('.cartesianlayer path')].map(p => p.getAttribute('d'));
        }"""
    )


def control(scope, label):
    """The slider, the list or the text box that a screen reader calls so."""
    return scope.get_by_label(label, exact=True)


def type_into(scope, label, text):
    box = scope.get_by_role("textbox", name=re.compile(f"^{re.escape(label).replace('/', '.')}(, typed)?$"))
    box.fill(text)
    box.press("Enter")
    settle(box.page)
    return box


def press(scope, name, role="button"):
    button = scope.get_by_role(role, name=name)
    button.press("Enter")
    settle(button.page)


def nudge(element):
    """Move a slider or a list to a neighbouring value, with the keyboard."""
    at_end = element.evaluate("e => e.options ? e.selectedIndex === e.length - 1 : e.value === e.max")
    element.press("ArrowUp" if at_end == element.evaluate("e => !!e.options") else "ArrowDown")
    settle(element.page)


def changes_something(scope):
    """Nudge the controls in `scope` in turn until its output changes. Return whether it did."""
    before = output(scope)
    for element in scope.locator(CONTROLS).locator("visible=true").all():
        nudge(element)
        if output(scope) != before:
            return True
    return False
