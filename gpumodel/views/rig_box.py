"""The box into which a user pastes or uploads what they measured."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets

from gpumodel.calibration.rigs.rig import KINDS, MeasuredRig, Named, rig
from gpumodel.core.errors import InputError
from gpumodel.core.hardware.rig import Rig
from gpumodel.readers.rig_file import rig_text
from gpumodel.views.display import refusal
from gpumodel.views.markup import data_url

_HELP = (
    "On your machine, run <code>nvidia-smi topo -m</code> and nccl-tests' <code>all_reduce_perf -b 8 -e 1G -f 2 -g "
    "GPUS</code>, or time some runs. Paste the output or upload files; each adds to the rig."
)


class RigBox(ipywidgets.VBox):
    """See `rig_box`."""

    def __init__(self, on_rig: Callable[[Rig | None], object]) -> None:
        self.rig: MeasuredRig | None = None
        self._on_rig = on_rig
        self.text = ipywidgets.Textarea(
            placeholder=f"Paste {KINDS.replace('`', '')}", rows=5, layout={"width": "auto", "min_width": "0"}
        )
        self.gpu = ipywidgets.Text(placeholder="GPU, if the files omit it", layout={"width": "190px"})
        self.model = ipywidgets.Text(placeholder="Model, if the runs omit it", layout={"width": "190px"})
        self.add = ipywidgets.Button(description="Add pasted text", button_style="primary")
        self.upload = ipywidgets.FileUpload(description="Upload files", multiple=True, icon="")
        self.clear = ipywidgets.Button(description="Clear the rig", disabled=True)
        self.message, self.summary = ipywidgets.HTML(), ipywidgets.HTML()
        controls = [self.add, self.upload, self.clear, self.gpu, self.model]
        buttons = ipywidgets.Box(controls, layout={"flex_flow": "row wrap"})
        intro = ipywidgets.HTML(f'<div style="line-height: 1.45">{_HELP}</div>')
        super().__init__([intro, self.text, buttons, self.message, self.summary], layout={"width": "100%"})
        self.add.on_click(self._add_text)
        self.upload.observe(self._add_files, names="value")
        self.clear.on_click(lambda _: self._use(None))

    def _add_text(self, _button: object) -> None:
        text = self.text.value.encode("utf-8", errors="replace")  # as bytes, so that it is never taken for a path
        if self._add([Named("The pasted text", text)] if text.strip() else []):
            self.text.value = ""

    def _add_files(self, _change: object) -> None:
        if files := self.upload.value:
            self._add([Named(file["name"], bytes(file["content"])) for file in files])
            self.upload.value = ()  # so that the same file can be sent again

    def _add(self, sources: list[Named]) -> bool:
        """Add to the rig. If that is refused, the rig and the pasted text stay as they are."""
        settings: dict[str, Any] = {"gpu": self.gpu.value.strip() or None, "model": self.model.value.strip() or None}
        try:
            if not sources and not (self.rig and settings["gpu"]):
                raise InputError(f"Nothing to add. Paste {KINDS.replace('`', '')}.")
            self._use(rig(*([self.rig] if self.rig else []), *sources, **settings))
        except InputError as error:
            self.message.value = refusal(error)
            return False
        return True

    def _use(self, made: MeasuredRig | None) -> None:
        self.summary.value = "" if made is None else _download(made) + made._repr_html_()
        self.rig, self.message.value, self.clear.disabled = made, "", made is None
        self._on_rig(made)

    def load(self, measured: Rig | None) -> None:
        """Show this rig in place of the present one, and pass it to `on_rig`."""
        self._use(None if measured is None else rig(measured))


def _download(made: Rig) -> str:
    url = data_url("application/json", rig_text(made).encode())
    style = "color: var(--jp-content-link-color, #0072b2); text-decoration: underline"
    return f'<a download="rig.json" style="{style}" href="{url}">Download rig.json</a>'


def rig_box(on_rig: Callable[[Rig | None], object]) -> RigBox:
    """A paste-or-upload widget. It calls `on_rig` with the rig after each addition, and with None when cleared."""
    return RigBox(on_rig)
