"""What a notebook cell shows: live in a kernel, and still readable and checkable once saved."""

from __future__ import annotations

import html
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import ipywidgets
from IPython.display import display

from gpumodel.core.errors import InputError
from gpumodel.views import static, theme
from gpumodel.views.elements import words
from gpumodel.views.markup import data_url
from gpumodel.views.plot import Plot

WIDGET_MIME = "application/vnd.jupyter.widget-view+json"
CONTROL_SIZE = {"style": {"description_width": "150px"}, "layout": {"width": "400px", "max_width": "98%"}}


class View:
    """A widget, with the HTML and figures that stand for it where there is no kernel.

    The stand-in has no random ids, so strict nbval can check it.
    """

    def __init__(self, widget: ipywidgets.Widget, *still: Any) -> None:
        self.widget = widget
        self.still = still  # HTML strings and figures, in order

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {
            WIDGET_MIME: {"version_major": 2, "version_minor": 0, "model_id": self.widget.model_id},
            "text/html": "\n".join(
                f"<div>{part if isinstance(part, str) else picture(part)}</div>" for part in self.still
            ),
            "text/plain": repr(self),
        }

    def __repr__(self) -> str:
        return "\n".join(words(part) if isinstance(part, str) else _caption(part) for part in self.still)


def picture(figure: Any) -> str:
    """A figure as an HTML image that needs no script. JupyterLab shows it even in a notebook not yet trusted."""
    url = data_url("image/svg+xml", static.svg(figure).encode())
    return f'<img alt="{html.escape(_caption(figure))}" src="{url}">'


def _caption(figure: Any) -> str:
    return f"Figure: {words(static.title(theme.themed(figure)['layout'])) or 'untitled'}"


def show(figure: Any) -> None:
    """Display a figure."""
    display(View(Plot(figure), figure))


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


def refusal(error: InputError) -> str:
    """Refused input as HTML, to show where the answer would have been."""
    style = f"border-left: 4px solid {theme.VERMILION}; padding: 4px 10px; background: {theme.faint(theme.VERMILION)}"
    return f'<div class="gpumodel-refusal" role="alert" style="{style}">{html.escape(str(error))}</div>'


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


class Live(View):
    """Controls, a sentence and figures, which follow the controls. See `live`."""

    def __init__(self, draw: Callable[..., tuple[Any, ...]], controls: Mapping[str, ipywidgets.ValueWidget]) -> None:
        self.controls = controls
        self.sentence = ipywidgets.HTML()
        self.plots: list[Plot] = []
        self._draw = draw
        self._figures = ipywidgets.VBox()
        panel = ipywidgets.Box(list(controls.values()), layout={"flex_flow": "row wrap"})
        super().__init__(ipywidgets.VBox([panel, self.sentence, self._figures], layout={"width": "100%"}))
        self.refresh()
        for control in controls.values():
            control.observe(self.refresh, names="value")

    def refresh(self, _change: object = None) -> None:
        """Draw the controls' present values."""
        try:
            sentence, *figures = self._draw(**{name: control.value for name, control in self.controls.items()})
        except InputError as error:
            sentence, figures = refusal(error), []
        else:
            self.plots += [Plot(figure) for figure in figures[len(self.plots) :]]
            for plot, figure in zip(self.plots, figures, strict=False):
                plot.replace(figure)
            self._figures.children = self.plots[: len(figures)]
        # Figures of an earlier setting would mislead; hidden rather than removed, they keep the page from jumping.
        self._figures.layout.visibility = "visible" if figures else "hidden"
        self.sentence.value = f'<div style="line-height: 1.5; font-size: 14px; margin: 6px 0">{sentence}</div>'
        self.still = (self._settings(), sentence, *figures)

    def _settings(self) -> str:
        shown = [f"{c.description or name}: {getattr(c, 'label', c.value)}" for name, c in self.controls.items()]
        return f"<i>{html.escape('; '.join(shown))}. Run the notebook to change these.</i>"


def live(draw: Callable[..., tuple[Any, ...]], /, **controls: ipywidgets.ValueWidget) -> Live:
    """Call `draw` with the controls' values, now and whenever one changes, and show what it returns in place.

    `draw` returns an HTML sentence followed by any number of figures. An InputError is shown instead of them.
    """
    return Live(draw, controls)
