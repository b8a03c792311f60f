"""Serve build/site on loopback as a plain web host would, under a folder's name as on GitHub Pages."""

import contextlib
import functools
import io
import queue
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from . import harness

BUILT = Path(__file__).resolve().parents[2] / "build/site"


class Handler(SimpleHTTPRequestHandler):
    def send_head(self):
        if self.path.endswith("packages.zip"):
            self.server.open.wait(harness.PATIENCE_S)
        name = Path(self.path).name
        if name == self.server.missing:
            return self.send_error(404)
        if name in self.server.extra:
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            return io.BytesIO(self.server.extra[name].encode())
        return super().send_head()

    def copyfile(self, source, output):
        output.write(source.read(100_000 if Path(self.path).name == self.server.cut else -1))

    def do_POST(self):
        if self.path.endswith(f"/{BUILT.name}/report"):
            self.server.reports.put(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_error(404)

    def guess_type(self, path):
        known = Path(path).suffix in (".html", ".css", ".js")  # all that every host knows
        return super().guess_type(path) if known else "application/octet-stream"

    def log_request(self, code="-", size="-"):
        self.server.asked.append((self.command, self.path, code))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve():
    """The server has the site's `url`, and what it was `asked`.

    Python cannot load while its event `open` is clear. The file that `missing` names is not found, and the one that
    `cut` names breaks off. It also serves `extra` pages by name, and collects what they post in `reports`.
    """
    assert (BUILT / "index.html").exists(), "There is no site yet. Run `make site`."
    with ThreadingHTTPServer((harness.HOST, 0), functools.partial(Handler, directory=BUILT.parent)) as server:
        server.url, server.asked = f"http://{harness.HOST}:{server.server_port}/{BUILT.name}/", []
        server.open, server.missing, server.cut = threading.Event(), None, None
        server.extra, server.reports = {}, queue.Queue()
        server.open.set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.open.set()
            server.shutdown()


def wait_for_python(page):
    page.locator("#loading").wait_for(state="hidden")
    assert page.text_content("#failure-reason") == ""
    harness.settle(page)
