"""The paste-or-upload box and the drawing of a host, without a browser."""

from xml.etree import ElementTree

import pytest

import gpumodel as gm
from gpumodel.calibration.rigs.topology import topology_svg, topology_text
from gpumodel.views.page import File
from gpumodel.views.rig_box import rig_box
from gpumodel.views.screens import FIELDS_HINT
from tests.rig_inputs import JOB_CONFIG, JOB_LOG, NCCL, TOPO, topo


@pytest.fixture
def box():
    seen = []
    box = rig_box(seen.append)
    box.seen = seen
    return box


def add(box, content, name="file.txt"):
    box.act("add", "", [File(name, content.encode())])


def test_files_add_up_and_the_download_loads_again(box):
    add(box, TOPO.read_text())
    add(box, NCCL.read_text())
    assert box.seen == [gm.rig(TOPO), gm.rig(TOPO, NCCL)]
    download = box.act("save_rig")
    box.act("remove_reading", "0")
    assert box.seen[-1] == gm.rig(NCCL)
    box.act("clear")
    assert box.seen[-1] is None
    box.act("add", "", [download])
    assert box.seen[-1] == box.seen[1]


@pytest.mark.parametrize("text", ["", "<b>nonsense</b>", str(NCCL), "model,measured_step_time_s\n<b>x</b>,1"])
def test_a_refusal_shows_in_place_and_loses_nothing(box, text):
    add(box, NCCL.read_text())
    add(box, text, "<b>")
    assert box.problem in box.channel.html
    assert "<b>" not in box.problem and "bug report" not in box.problem
    assert box.seen == [box.rig]


def test_a_table_that_omits_the_gpu_points_to_the_fields_which_fill_it(box):
    table = "micro_batch\tmeasured_step_time_s\n8\t0.12"
    add(box, table)
    assert FIELDS_HINT in box.problem
    box.act("fill", "gpu", "4090")
    box.act("fill", "model", "gpt2")
    add(box, table)
    assert gm.estimate("gpt2", rig=box.rig, micro_batch=8).step_time_s == pytest.approx(0.12, rel=0.06)


def test_a_slow_run_does_not_vouch_for_itself(box):
    job = {"model": "gpt2", "gpu": "4090", "micro_batch": 8}
    slow_s = 1.8 * gm.estimate(**job).step_time_s
    add(box, f"model,gpu,micro_batch,measured_step_time_s\ngpt2,4090,8,{slow_s}")
    (found,) = box.diagnoses
    assert (found.status, found.step_time_s) == ("slow", gm.estimate(**job).step_time_s)


def test_a_job_waits_for_its_log_and_its_gpu_and_then_is_a_run(box):
    add(box, JOB_CONFIG, "<i>.yml")
    add(box, JOB_LOG)
    assert (box.problem, box.rig, box.diagnoses) == ("", None, ())
    assert FIELDS_HINT in box.channel.html and "<i>" not in box.channel.html
    box.act("fill", "gpu", "4090")
    assert box.rig == gm.rig(JOB_CONFIG, JOB_LOG, gpu="4090")
    (found,) = box.diagnoses
    assert found.measured_step_time_s == pytest.approx(4)
    assert found.step_time_s == gm.estimate(job=JOB_CONFIG, gpu="4090").step_time_s
    box.act("keep_run")
    add(box, JOB_CONFIG.replace("size: 2", "size: 1"))
    assert (box.problem, len(box.rig.readings)) == ("", 1)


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
