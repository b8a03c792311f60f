"""The paste-or-upload box and the drawing of a host, without a browser."""

import base64
import datetime
import re
from xml.etree import ElementTree

import pytest

import gpumodel as gm
from gpumodel.reports.topology import topology_svg, topology_text
from gpumodel.views.rig_box import rig_box
from tests.rig_inputs import NCCL, TOPO, topo


@pytest.fixture
def box():
    seen = []
    box = rig_box(seen.append)
    box.seen = seen
    return box


def paste(box, text):
    box.text.value = text
    box.add.click()


def upload(box, name, content):
    file = {"name": name, "type": "", "size": len(content), "last_modified": datetime.datetime.now(datetime.UTC)}
    box.upload.value = [{**file, "content": memoryview(content)}]


def test_pastes_and_uploads_add_up_and_the_download_loads_again(box):
    paste(box, TOPO.read_text())
    upload(box, "test.txt", NCCL.read_bytes())
    assert box.seen == [gm.rig(TOPO), gm.rig(TOPO, NCCL)]
    assert (box.text.value, box.message.value) == ("", "")
    download = base64.b64decode(re.search(r'application/json;base64,([^"]+)', box.summary.value)[1])
    box.clear.click()
    assert (box.seen[-1], box.summary.value) == (None, "")
    upload(box, "rig.json", download)
    assert box.seen[-1] == box.seen[1]


@pytest.mark.parametrize("text", ["", "<b>nonsense</b>", str(NCCL), "model,measured_step_time_s\n<b>x</b>,1"])
def test_a_refusal_shows_in_place_and_loses_nothing(box, text):
    paste(box, NCCL.read_text())
    paste(box, text)
    assert "gpumodel-refusal" in box.message.value
    assert "<b>" not in box.message.value
    assert (box.text.value, box.seen) == (text, [box.rig])


def test_the_fields_fill_what_a_table_omits(box):
    box.gpu.value, box.model.value = "4090", "gpt2"
    paste(box, "micro_batch\tmeasured_step_time_s\n8\t0.12")
    assert gm.estimate("gpt2", rig=box.rig, micro_batch=8).step_time_s == pytest.approx(0.12, rel=0.06)


@pytest.mark.parametrize(
    ("gpus", "link", "marked"),
    [
        (1, None, []),
        (2, lambda a, b: "PHB", ["GPU0", "GPU1"]),
        (2, lambda a, b: "SYS", ["between CPU sockets"]),
        (3, lambda a, b: "PIX" if a + b == 1 else "NODE", ["switch -- GPU0 GPU1"]),
        (4, lambda a, b: "NV18", ["NVLink"]),
    ],
)
def test_the_slowest_link_is_marked(gpus, link, marked):
    host = gm.rig(topo(gpus, link)).readings[0]
    lines = [line for line in topology_text(host) if "slowest" in line]
    assert all(words in line for words, line in zip(marked, lines, strict=True))
    labels = list(ElementTree.fromstring(topology_svg(host)).itertext())
    assert sum(label.startswith("GPU") for label in labels) == gpus
    assert ("slowest shared link" in labels) == bool(marked)
