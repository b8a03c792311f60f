"""Where the shipped files are: inside the package in a wheel, beside it in a checkout."""

import csv
import sys
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parent

DATA = _ROOT / "data"
NOTEBOOKS = _ROOT / "notebooks"

ON_SITE = sys.platform == "emscripten"  # in the static site, where Python runs in a browser and pip does not


def data_rows(name: str) -> list[dict[str, str]]:
    """The rows of a CSV file under data/."""
    with (DATA / name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
