"""The explorer in Pyodide, where it takes the place of a kernel. web/worker.js calls `open_link` and `receive`."""

from __future__ import annotations

import json
from typing import Any

from comm.base_comm import BaseComm

from gpumodel.errors import InputError
from gpumodel.views.explorer import app

Answer = tuple[str, list[bytes]]
"""JSON for web/explorer.js, and the file to download if there is one."""


class Collector(BaseComm):
    """Keeps what a widget would send to Jupyter."""

    def __init__(self) -> None:
        self.messages: list[Any] = []
        self.buffers: list[bytes] = []
        super().__init__(primary=False)

    def publish_msg(self, msg_type: str, data: Any = None, metadata: Any = None, buffers: Any = None, **_: Any) -> None:
        self.messages.append(data)
        self.buffers += buffers or []


class Bridge:
    def __init__(self) -> None:
        self.explorer = app()
        self.page = self.explorer.page
        self.comm = self.page.channel.comm = Collector()
        self.page.channel.send_state()

    def open_link(self, fragment: str) -> Answer:
        """A link is opened as a scenario file is, so the page shows a refusal in its usual place."""
        if fragment:
            self.page.act("link", "", fragment)
        return self._answer(refused=bool(fragment and self.page.problem))

    def receive(self, message: str, *buffers: Any) -> Answer:
        content = {"data": {"method": "custom", "content": json.loads(message)}}
        self.comm.handle_msg({"content": content, "buffers": [buffer.to_bytes() for buffer in buffers]})
        return self._answer()

    def _answer(self, **answer: Any) -> Answer:
        try:
            answer["link"] = {"fragment": self.explorer.fragment()}
        except InputError as error:
            answer["link"] = {"problem": str(error)}
        messages, buffers = self.comm.messages, self.comm.buffers
        self.comm.messages, self.comm.buffers = [], []
        return json.dumps(answer | {"messages": messages}), buffers
