"""How long a training step takes, where the time goes, and when communication becomes the bottleneck."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpumodel import textbook as textbook
    from gpumodel.api import *  # noqa: F403
    from gpumodel.views.explorer import explorer as explorer
else:

    def __getattr__(name):
        """Names load on first use, so that a command can catch Ctrl-C while NumPy loads. The explorer needs plotly."""
        if name == "textbook":
            return importlib.import_module("gpumodel.textbook")
        if name == "explorer":
            return importlib.import_module("gpumodel.views.explorer").explorer
        if name == "__all__":
            return [*importlib.import_module("gpumodel.api").__all__, "explorer", "textbook"]
        if name.startswith("_") or name not in __getattr__("__all__"):
            raise AttributeError(f"module 'gpumodel' has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module("gpumodel.api"), name))

    def __dir__():
        return __getattr__("__all__")
