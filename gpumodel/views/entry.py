"""Boxes for what no slider holds: a model of one's own, an exact value, a file."""

from __future__ import annotations

from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets

from gpumodel.analysis.scenario import SETTINGS
from gpumodel.core.errors import InputError
from gpumodel.readers.config import model_of
from gpumodel.readers.text import MAX_JSON_BYTES, check_size, decode, label, parse_json
from gpumodel.views.display import refusal


def hint(text: str) -> str:
    return f'<div class="gpumodel-hint">{escape(text)}</div>'


def attempt(action: Callable[[], object], message: ipywidgets.HTML) -> None:
    """Run `action`, and show in `message` why it was refused, if it was."""
    try:
        action()
        message.value = ""
    except InputError as error:
        message.value = refusal(error)


def upload(title: str, read: Callable[[bytes, str], object], message: ipywidgets.HTML) -> ipywidgets.FileUpload:
    """A button that hands a JSON file's content and name to `read`."""
    button = ipywidgets.FileUpload(description=title, tooltip=title, accept=".json", icon="")
    button.add_class("gpumodel-upload")

    def arrived(change: Any) -> None:
        if change.new:
            attempt(lambda: read(bytes(change.new[0]["content"]), change.new[0]["name"]), message)
            button.value = ()  # so that the same file can be opened again

    button.observe(arrived, names="value")
    return button


def _typed(title: str, example: str, take: Callable[[str], object], message: ipywidgets.HTML) -> ipywidgets.Text:
    """A text box that is read on Enter, and emptied once its text is taken."""
    box = ipywidgets.Text(description=title, placeholder=example, continuous_update=False)

    def entered(change: Any) -> None:
        if change.new.strip():
            attempt(lambda: take(change.new.strip()), message)
            box.value = change.new if message.value else ""

    box.observe(entered, names="value")
    return box


def model_box(change: Callable[..., None]) -> ipywidgets.VBox:
    """Calls `change(model=...)` with a size, a path or an uploaded config.json."""

    def read(data: bytes, name: str) -> None:
        check_size(len(data), MAX_JSON_BYTES, name)
        change(model=model_of(parse_json(decode(data, name), name), label(name).removesuffix(".json"), label(name)))

    message = ipywidgets.HTML()
    typed = _typed("Size or path", "2.7B, then Enter", lambda text: change(model=text), message)
    about = ipywidgets.HTML(hint("Give a parameter count, or the config.json from the model's Hugging Face page."))
    return ipywidgets.VBox([about, typed, upload("Open a config.json", read, message), message])


def exact_box(change: Callable[..., None]) -> ipywidgets.VBox:
    """Calls `change(name=value)` for any setting, the GPU's figures and the model's shape among them."""
    name = ipywidgets.Dropdown(description="Setting", options=sorted(SETTINGS.keys() - {"model"}), value="bus_gb_s")
    about, message = ipywidgets.HTML(), ipywidgets.HTML()
    ipywidgets.dlink((name, "value"), (about, "value"), lambda chosen: hint(f"{SETTINGS[chosen].help}."))
    typed = _typed("Value", "type it, then Enter", lambda text: change(**{name.value: text}), message)
    return ipywidgets.VBox([name, typed, about, message])
