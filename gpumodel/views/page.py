"""The one widget: HTML and figures that Python draws, and the actions that the reader's controls ask of it.

An element with `data-action="NAME"` calls `actions[NAME]` with its own name and value. page.js is the browser's half.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from importlib.resources import files
from typing import Any, NamedTuple

import anywidget
import ipywidgets
import traitlets

from gpumodel.paths import ON_SITE
from gpumodel.readers.text import MAX_FILE_BYTES, check_size
from gpumodel.views import static, theme
from gpumodel.views.screens import problem_html
from gpumodel.views.svg import words

NO_ANSWER = (
    "No answer from Python: it is busy, or its server has stopped. What you see does not follow your last change, "
    "and nothing can be saved. If this message stays, start the app or run the notebook again."
)


class File(NamedTuple):
    """An upload or a download."""

    name: str
    content: bytes


Action = Callable[[str, Any], File | None]
"""It takes the element's name and its value: text, or a list of Files. A File that it returns is downloaded."""
Content = tuple[str, Mapping[str, Any]]
"""HTML, and the figure for each of its `<figure data-figure="NAME">`."""


class Channel(ipywidgets.Widget):
    """Carries a page's state and messages. anywidget drops those of a widget that a busy browser was slow to start."""

    html = traitlets.Unicode().tag(sync=True)
    figures: Any = traitlets.Dict().tag(sync=True)


@functools.cache
def _plotly() -> str:
    """The id of a widget, never shown, that carries plotly.js to the browser once and not once a figure."""
    if ON_SITE:  # which serves it as a file
        return ""
    from plotly.offline import get_plotlyjs

    return ipywidgets.Label(get_plotlyjs()).model_id


def _captioned(figure: Any) -> theme.Figure:
    """The title moves out of the figure, to where it can wrap."""
    themed = theme.themed(figure)
    layout = themed["layout"]
    margin = {"t": 12} | layout.get("margin", {})
    return {**themed, "layout": {**layout, "title": {}, "margin": margin}, "caption": words(static.title(layout))}


class Page(anywidget.AnyWidget):
    """Shows what `draw` returns, and calls `at_rest` after each drawing but those in the middle of a slider's move.

    `problem` is why the last action failed, as HTML, for `draw` to put in its place. While a slider is `moving`, `draw`
    may leave a slow part out: an element with `data-keep` keeps what it showed, until the slider rests.
    """

    _esm = files(__package__).joinpath("page.js").read_text(encoding="utf-8")
    _css = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    setup: Any = traitlets.Dict().tag(sync=True)

    def __init__(
        self, draw: Callable[[], Content], actions: Mapping[str, Action], at_rest: Callable[[], object] = lambda: None
    ) -> None:
        self.channel, self.problem, self.moving = Channel(), "", False
        self.last_action = self.last_name = ""
        self._draw, self._actions, self._at_rest, self._acting = draw, actions, at_rest, False
        self._chunks: list[bytes] = []
        setup = {"channel": self.channel.model_id, "plotly": _plotly(), "limit": MAX_FILE_BYTES, "silence": NO_ANSWER}
        super().__init__(setup=setup)
        self.channel.on_msg(self._receive)

    def refresh(self) -> None:
        """Draw again. During an action this waits for its end."""
        if not self._acting:
            self.problem, self.moving = "", False
            self._show()

    def act(self, action: str, name: str = "", value: Any = None, moving: bool = False) -> File | None:
        """Do as a control asks. Whatever goes wrong is shown, since no cell is there to print it."""
        self._acting, self.problem, download = True, "", None
        self.last_action, self.last_name, self.moving = action, name, moving
        try:
            download = self._actions[action](name, value() if callable(value) else value)
        except Exception as error:
            self.problem = problem_html(error)
        finally:
            self._acting = False
        self._show_or_say_why()
        return download

    def _show_or_say_why(self) -> None:
        try:
            self._show()
        except Exception as error:
            self.channel.html = problem_html(error) + self.channel.html

    def _show(self) -> None:
        html, figures = self._draw()
        with self.channel.hold_sync():
            self.channel.html = html
            self.channel.figures = {name: _captioned(figure) for name, figure in figures.items()}
        if not self.moving:
            self._at_rest()

    def _receive(self, _channel: object, message: dict[str, Any], buffers: list[memoryview]) -> None:
        """Files come ahead of their action, in chunks, because the server drops a message of over 10 MB."""
        download = None
        if "chunk" in message:
            self._chunks[message["chunk"] :] = map(bytes, buffers)
        elif "rest" in message:
            self.moving = False
            self._show_or_say_why()
        else:
            value = functools.partial(self._files, message["files"]) if "files" in message else message["value"]
            download = self.act(message["action"], message["name"], value, "moving" in message)
        reply = {"done": message["id"], "download": download and download.name}
        self.channel.send(reply, [download.content] if download else [])

    def _files(self, listed: list[dict[str, Any]]) -> list[File]:
        chunks, self._chunks = self._chunks, []
        for file in listed:
            check_size(file["size"], MAX_FILE_BYTES, file["name"])
        return [File(file["name"], b"".join(chunks[file["start"] : file["end"]])) for file in listed]
