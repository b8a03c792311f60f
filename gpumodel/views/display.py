"""What a notebook cell shows: live in a kernel, and still readable and checkable once saved."""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import ipywidgets
from IPython.display import display

from gpumodel.core.errors import InputError, shown
from gpumodel.reports.screens import Field, problem_html, screen
from gpumodel.views import static, theme
from gpumodel.views.controls import ungrouped
from gpumodel.views.elements import words
from gpumodel.views.page import Content, Page

WIDGET_MIME = "application/vnd.jupyter.widget-view+json"
CONTROL_SIZE = {"style": {"description_width": "150px"}, "layout": {"width": "400px", "max_width": "98%"}}


class View:
    """A widget, with the HTML and figures that stand for it where there is no kernel.

    The two are separate outputs, because within one a saved widget outranks any picture, even when its kernel is gone.
    screens/still.html shows one at a time. The stand-in has no random ids, so strict nbval can check it.
    """

    def __init__(self, widget: ipywidgets.Widget, *still: Any) -> None:
        self.widget = widget
        self._still = still

    @property
    def still(self) -> tuple[Any, ...]:
        """HTML strings and figures, in order."""
        return self._still

    def _ipython_display_(self) -> None:
        if html := self._repr_html_():
            display({"text/html": html, "text/plain": repr(self)}, raw=True)
        frame = ipywidgets.VBox([self.widget], layout={"overflow": "visible", "margin": "0"}).add_class("gpumodel-live")
        display({WIDGET_MIME: {"version_major": 2, "version_minor": 0, "model_id": frame.model_id}}, raw=True)

    def _repr_html_(self) -> str:
        parts = [part if isinstance(part, str) else picture(part) for part in self.still]
        return screen("still", parts=parts) if parts else ""

    def __repr__(self) -> str:
        return "\n".join(words(part) if isinstance(part, str) else _caption(part) for part in self.still)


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
    return _selector(ipywidgets.SelectionSlider, label, values, value)


def choice(label: str, values: Iterable[Any] | Mapping[str, Any], value: Any = None) -> ipywidgets.Dropdown:
    """A drop-down list; the arguments are those of `slider`."""
    return _selector(ipywidgets.Dropdown, label, values, value)


def _selector(kind: Any, label: str, values: Iterable[Any] | Mapping[str, Any], value: Any) -> Any:
    options = list(values.items() if isinstance(values, Mapping) else values)
    if any(option is None for option in (values.values() if isinstance(values, Mapping) else options)):
        raise InputError(f"{label}: an option is None, which ipywidgets reads as no choice. Use a word such as 'any'.")
    start = {} if value is None else {"value": value}
    return kind(description=label, options=options, **start, **CONTROL_SIZE)


_KINDS = {ipywidgets.SelectionSlider: "slider", ipywidgets.Dropdown: "list", ipywidgets.Text: "text"}
"""The widgets that a page draws as the browser's own controls, which take typing, the keyboard and screen readers."""


def _options(control: ipywidgets.ValueWidget) -> dict[str, Any]:
    pairs = (one if isinstance(one, tuple | list) and len(one) == 2 else (one, one) for one in control.options)
    return {str(label): value for label, value in pairs}


def _number(text: object) -> float | None:
    """What '1,024' or '25%' says. A comma that may be a decimal one makes it no number."""
    with contextlib.suppress(ValueError):
        digits = ungrouped(str(text).strip())
        return float(digits[:-1]) / 100 if digits.endswith("%") else float(digits)
    return None


def _choose(control: ipywidgets.ValueWidget, text: str) -> None:
    """Take an option by its label. A slider over numbers also takes one between its stops."""
    options = _options(control)
    by_label = {label.lower(): value for label, value in options.items()} | options
    if (label := text if text in options else text.strip().lower()) in by_label:
        control.value = by_label[label]
        return
    stops = {label: value for label, value in options.items() if _number(label) == value}
    if not stops:
        raise InputError(f"{control.description}: {shown(text)} is not offered. Use one of {', '.join(options)}.")
    first, last = min(stops, key=stops.__getitem__), max(stops, key=stops.__getitem__)
    whole, percent = all(isinstance(value, int) for value in stops.values()), last.endswith("%")
    label = text.strip().removesuffix("%") + "%" * percent
    number = _number(label)
    if number is None or not stops[first] <= number <= stops[last] or (whole and number % 1):
        allowed = f"a {'whole ' * whole}number from {first} to {last}"
        raise InputError(f"{control.description}: {shown(text)} is not allowed. Use {allowed}.")
    if number not in stops.values():
        stops[label] = int(number) if whole else number
        others = [option for option in options.items() if option[0] not in stops]
        control.options = [*others, *sorted(stops.items(), key=lambda option: option[1])]
    control.value = next(value for value in stops.values() if value == number)


class Live(View):
    """Controls, a sentence and figures, which follow the controls. See `live`."""

    def __init__(self, draw: Callable[..., tuple[Any, ...]], controls: Mapping[str, ipywidgets.ValueWidget]) -> None:
        self.controls, self._draw = controls, draw
        self.sentence = ipywidgets.HTML()
        self.figures: list[Any] = []
        self._places = 0  # for figures; they stay while a refusal shows
        self.page = Page(self._content, {"set": self._set})
        others = [control for control in controls.values() if type(control) not in _KINDS]
        super().__init__(ipywidgets.VBox([*others, self.page]) if others else self.page)
        self.refresh()
        for control in controls.values():
            control.observe(self.refresh, names=["value", "options"])

    @property
    def plots(self) -> list[Any]:
        """The figures as plotly's objects."""
        from plotly.graph_objects import Figure

        return [Figure(figure) for figure in self.figures]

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

    def _set(self, name: str, text: str) -> None:
        if hasattr(self.controls[name], "options"):
            _choose(self.controls[name], text)
        else:
            self.controls[name].value = text

    def _content(self) -> Content:
        fields = [
            Field(name, c.description or name, kind, c.value, placeholder=c.placeholder)
            if kind == "text"
            else Field(name, c.description or name, kind, c.label, list(_options(c)), c.index)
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
