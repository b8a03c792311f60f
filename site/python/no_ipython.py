"""Stands in for IPython, which ipywidgets imports and a page without a notebook never calls. It saves 10 packages."""

import sys


def get_ipython() -> None:
    """As in IPython itself: None outside a shell."""


display = clear_output = InteractiveShell = None

for name in ("IPython", "IPython.display", "IPython.core.getipython", "IPython.core.interactiveshell"):
    sys.modules[name] = sys.modules[__name__]
