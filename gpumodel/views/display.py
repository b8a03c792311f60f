"""What a notebook cell shows: live in a kernel, and still readable and checkable once saved."""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import ipywidgets
from IPython.core.getipython import get_ipython
from IPython.display import display

from gpumodel.errors import InputError
from gpumodel.views import static, theme
from gpumodel.views.page import Content, Page
from gpumodel.views.screens import Field, problem_html, screen
from gpumodel.views.selectors import choose, options_of, selector
from gpumodel.views.svg import words

WIDGET_MIME = "application/vnd.jupyter.widget-view+json"


class View:
    """A widget, with the HTML and figures that stand for it where there is no kernel.

    The two are separate outputs, because within one a saved widget outranks any picture, even when its kernel is gone.
    screens/still.html shows one at a time. The stand-in has no random ids, so strict nbval can check it.
    """

    def __init__(self, widget: ipywidgets.Widget, *still: Any) -> None:
        self.widget = widget
        self._still = still
        self._stand_ins: list[Any] = []  # IPython's handles of the outputs that show it

    @property
    def still(self) -> tuple[Any, ...]:
        """HTML strings and figures, in order."""
        return self._still

    def _ipython_display_(self) -> None:
        if bundle := self._stand_in():
            self._stand_ins.append(display(bundle, raw=True, display_id=True))
        frame = ipywidgets.VBox([self.widget], layout={"overflow": "visible", "margin": "0"}).add_class("gpumodel-live")
        display({WIDGET_MIME: {"version_major": 2, "version_minor": 0, "model_id": frame.model_id}}, raw=True)

    def _stand_in(self) -> dict[str, str]:
        html = self._repr_html_()
        return {"text/html": html, "text/plain": repr(self)} if html else {}

    def update_still(self) -> None:
        """Draw the stand-in again, so that a saved notebook shows what was on screen."""
        for handle in self._stand_ins:
            handle.update(self._stand_in(), raw=True)

    def _repr_html_(self) -> str:
        parts = [part if isinstance(part, str) else picture(part) for part in self.still]
        return screen("still", parts=parts) if parts else ""

    def __repr__(self) -> str:
        return "\n".join(words(part) if isinstance(part, str) else _caption(part) for part in self.still)


def cell_id() -> str | None:
    """Of the notebook cell that is running."""
    return getattr(get_ipython(), "parent_header", {}).get("metadata", {}).get("cellId")


def picture(figure: Any) -> str:
    """A figure as an HTML image that needs no script. JupyterLab shows it even in a notebook not yet trusted."""
    return screen("picture", caption=_caption(figure), svg=base64.b64encode(static.svg(figure).encode()).decode())


def _caption(figure: Any) -> str:
    return f"Figure: {words(static.title(theme.themed(figure)['layout'])) or 'untitled'}"


def show(figure: Any) -> None:
    """Display a figure."""
    page = Page(lambda: (screen("live", fields=[], problem="", sentence="", figures=1), {"0": figure}), {})
    page.refresh()
    display(View(page, figure))


@dataclass(frozen=True, repr=False)
class Text:
    """Markdown with computed numbers in it."""

    markdown: str

    def _repr_markdown_(self) -> str:
        return self.markdown

    def __repr__(self) -> str:
        return self.markdown


def say(markdown: str) -> None:
    """Display a computed sentence."""
    display(Text(markdown))


def slider(label: str, values: Iterable[Any] | Mapping[str, Any], value: Any = None) -> ipywidgets.SelectionSlider:
    """A slider over these values, or over a {label: value} mapping. It starts at `value`, or else at the first."""
    return selector(ipywidgets.SelectionSlider, label, values, value)


def choice(label: str, values: Iterable[Any] | Mapping[str, Any], value: Any = None) -> ipywidgets.Dropdown:
    """A drop-down list; the arguments are those of `slider`."""
    return selector(ipywidgets.Dropdown, label, values, value)


_KINDS = {ipywidgets.SelectionSlider: "slider", ipywidgets.Dropdown: "list", ipywidgets.Text: "text"}
"""The widgets that a page draws as the browser's own controls, which take typing, the keyboard and screen readers."""

_CHOSEN: dict[str, dict[str, tuple[Any, str]]] = {}
"""By a cell's id and a control's name: where the cell started the control, and the text that the reader gave it."""


class Live(View):
    """Controls, a sentence and figures, which follow the controls. See `live`."""

    def __init__(self, draw: Callable[..., tuple[Any, ...]], controls: Mapping[str, ipywidgets.ValueWidget]) -> None:
        self.controls, self._draw = controls, draw
        self.sentence = ipywidgets.HTML()
        self.figures: list[Any] = []
        self._places = 0  # for figures; they stay while a refusal shows
        self.page = Page(self._content, {"set": self._set}, self.update_still)
        others = [control for control in controls.values() if type(control) not in _KINDS]
        super().__init__(ipywidgets.VBox([*others, self.page]) if others else self.page)
        self._take_over()
        self.refresh()
        for control in controls.values():
            control.observe(self.refresh, names=["value", "options"])

    @property
    def still(self) -> tuple[Any, ...]:
        values = {c.description or name: getattr(c, "label", c.value) for name, c in self.controls.items()}
        return screen("asleep", values=values), self.sentence.value, *self.figures

    def refresh(self, _change: object = None) -> None:
        """Draw the controls' present values."""
        self.sentence.value, self.figures = "", []
        try:
            self.sentence.value, *self.figures = self._draw(**{name: c.value for name, c in self.controls.items()})
            self._places = len(self.figures)
        except InputError as error:
            self.sentence.value = problem_html(error)
        self.page.refresh()

    def _take_over(self) -> None:
        """When a cell is run again, a control keeps what the reader set, unless the cell now starts it elsewhere."""
        self._starts = {name: control.value for name, control in self.controls.items()}
        cell = cell_id()
        self._chosen = _CHOSEN.setdefault(cell, {}) if cell else {}
        for name, (start, text) in list(self._chosen.items()):
            if name in self._starts and self._starts[name] == start:
                with contextlib.suppress(InputError):  # it is no longer offered
                    self._set(name, text)

    def _set(self, name: str, text: str) -> None:
        if hasattr(self.controls[name], "options"):
            choose(self.controls[name], text)
        else:
            self.controls[name].value = text
        self._chosen[name] = self._starts[name], text

    def _content(self) -> Content:
        fields = [
            Field(name, c.description or name, kind, c.value, placeholder=c.placeholder)
            if kind == "text"
            else Field(name, c.description or name, kind, c.label, list(options_of(c)), c.index)
            for name, c in self.controls.items()
            if (kind := _KINDS.get(type(c)))
        ]
        shown = {"problem": self.page.problem, "sentence": self.sentence.value, "figures": self._places}
        return screen("live", fields=fields, **shown), {str(place): one for place, one in enumerate(self.figures)}


def live(draw: Callable[..., tuple[Any, ...]], /, **controls: ipywidgets.ValueWidget) -> Live:
    """Call `draw` with the controls' values, now and whenever one changes, and show what it returns in place.

    `draw` returns an HTML sentence followed by any number of figures. An InputError is shown instead of them.
    """
    return Live(draw, controls)
