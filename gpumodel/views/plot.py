"""A plotly FigureWidget that is light to create and quick to update in place."""

from __future__ import annotations

import functools
import uuid
from importlib.resources import files
from typing import Any

import ipywidgets
import plotly.graph_objects as go
import traitlets

from gpumodel.views import theme

_CSS = f"""
.gpumodel-plot {{ width: 100%; min-width: 0; overflow: hidden; }}
.gpumodel-plot text[style*="fill: rgb{tuple(bytes.fromhex(theme.INK[1:]))}"]:not(.hovertext *) {{
  fill: var(--jp-content-font-color1, {theme.INK}) !important;
}}
"""


@functools.cache
def _plotly_code() -> ipywidgets.Label:
    """A widget, never shown, that carries plotly's JavaScript to the page once rather than once a figure."""
    return ipywidgets.Label(str(go.FigureWidget._esm))


class Plot(go.FigureWidget):
    """A live figure that fills its container's width. `replace` redraws it in place."""

    _esm = files(__package__).joinpath("plot.js").read_text(encoding="utf-8")
    _css = _CSS
    _code_model_id = traitlets.Unicode().tag(sync=True)
    _own_model_id = traitlets.Unicode().tag(sync=True)
    # Off: the browser's reports of every default that it chose, which may be about a figure since replaced.
    _handler_js2py_traceDeltas = _handler_js2py_layoutDelta = None

    def __init__(self, figure: Any = None) -> None:
        super().__init__(layout={"template": {}})
        self._code_model_id = _plotly_code().model_id
        self._config = {"displaylogo": False, "modeBarButtons": [["resetScale2d", "toImage"]]}
        self.replace(theme.blank() if figure is None else figure)
        self._own_model_id = self._model_id = uuid.uuid4().hex
        super().open()

    def open(self) -> None:
        """Wait until `__init__` has filled the figure, so that the message that creates it also carries its data.

        A busy page can lose the updates that follow: see `keepListening` in plot.js.
        """

    def replace(self, figure: Any) -> None:
        """Show another figure, whatever its traces, in one message. An unchanged figure sends nothing.

        plotly's public setters validate every value and redraw once for each trace added or removed, which is too
        slow under a slider. So this fills the fields that `data` and `layout` are read from.
        """
        new = theme.themed(figure)
        if [trace["type"] for trace in new["data"]] != [trace["type"] for trace in self._data]:
            self._data_objs = [self._adopt(trace["type"], index) for index, trace in enumerate(new["data"])]
            self._data_defaults: list[dict[str, Any]] = [{} for _ in new["data"]]
        self._data: list[dict[str, Any]] = new["data"]
        self._layout = new["layout"]
        self._layout_obj._compound_array_props.clear()
        with self.hold_sync():
            self._widget_data, self._widget_layout = self._data, self._layout

    def _adopt(self, kind: str, index: int) -> Any:
        """A trace object that reads its values from `self._data[index]`."""
        trace = self._data_validator.get_trace_class(kind)()
        trace._parent, trace._trace_ind = self, index
        return trace
