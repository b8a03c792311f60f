"""The site's Python, whose default integer has 32 bits, against native Python."""

import json
import subprocess
from pathlib import Path

import pytest

from . import every_preset
from .site_server import BUILT


def test_every_preset_reads_the_same_on_every_tab():
    command = ["node", Path(__file__).with_name("in_pyodide.mjs"), BUILT, every_preset.__file__]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as pyodide:
        native = json.loads(every_preset.everything())
        on_site = json.load(pyodide.stdout)
    for scenario, tabs in native.items():
        assert len(tabs) == 3, scenario
        for tab, page in tabs.items():
            assert "bug report" not in page["text"], (scenario, tab)
            assert on_site[scenario][tab]["text"] == page["text"], (scenario, tab)
            for theirs, ours in zip(on_site[scenario][tab]["points"], page["points"], strict=True):
                assert theirs == pytest.approx(ours), (scenario, tab)
