"""Is my run normal: the notebook's box, the explorer's tab and the drawing of a host, without a browser."""

import re
from xml.etree import ElementTree

import pytest

import gpumodel as gm
from gpumodel.calibration.rigs.topology import topology_svg, topology_text
from gpumodel.views.examples import RUN
from gpumodel.views.explorer import app
from gpumodel.views.page import File
from gpumodel.views.rig_box import rig_box
from tests.rig_inputs import JOB_CONFIG, JOB_LOG, NCCL, TOPO, topo


@pytest.fixture
def box():
    seen = []
    box = rig_box(seen.append)
    box.seen = seen
    return box


@pytest.fixture
def view():
    return app()


def drop(view, **files):
    view.page.act("add", "", [File(name, text.encode()) for name, text in files.items()])
    assert view.page.problem == ""


def verdict(panel):
    return " ".join(panel.verdict()[0][:3])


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


def test_a_table_that_omits_the_job_takes_the_fields_and_calibrates_once_it_is_kept(box):
    table = "micro_batch\tmeasured_step_time_s\n8\t0.12"
    add(box, table)
    assert "missing" in box.problem
    box.act("fill", "gpu", "4090")
    box.act("fill", "model", "gpt2")
    add(box, table)
    assert (len(box.diagnoses), box.rig) == (1, None)
    box.act("keep_run")
    assert gm.estimate("gpt2", rig=box.rig, micro_batch=8).step_time_s == pytest.approx(0.12, rel=0.06)


@pytest.mark.parametrize("time", ["table", "1.9s/it", "1,9", "1900 ms"])
def test_a_bare_step_time_is_of_the_pasted_config(box, time):
    add(box, JOB_CONFIG)
    box.act("fill", "gpu", "4090")
    add(box, "measured_step_time_s\n1.9") if time == "table" else box.act("fill", "measured_step_time_s", time)
    (found,) = box.diagnoses
    assert found.measured_step_time_s == pytest.approx(1.9)
    assert found.step_time_s == pytest.approx(gm.estimate(job=JOB_CONFIG, gpu="4090").step_time_s)


def test_a_mean_length_can_be_typed(box):
    add(box, JOB_CONFIG)
    for name, text in {"gpu": "4090", "measured_step_time_s": "2", "mean_seq_len": "100"}.items():
        box.act("fill", name, text)
    assert box.diagnoses[0].step_time_s == gm.estimate(job=JOB_CONFIG, gpu="4090", mean_seq_len=100).step_time_s


def test_a_gpu_that_is_typed_later_reaches_a_measurement_that_names_none(box):
    add(box, TOPO.read_text())
    box.act("fill", "gpu", "3090")
    assert box.seen[-1].settings["gpu"] == "RTX 3090"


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
    assert "Which GPU" in verdict(box) and "<i>" not in box.channel.html
    box.act("fill", "gpu", "4090")
    (found,) = box.diagnoses
    assert found.measured_step_time_s == pytest.approx(4)
    assert found.step_time_s == gm.estimate(job=JOB_CONFIG, gpu="4090").step_time_s
    box.act("keep_run")
    assert vars(box.rig.factors) == pytest.approx(vars(gm.rig(JOB_CONFIG, JOB_LOG, gpu="4090").factors), rel=0.01)
    add(box, JOB_CONFIG.replace("size: 2", "size: 1"))
    assert (box.problem, len(box.rig.readings)) == ("", 1)


def test_a_dropped_job_sets_the_controls_and_gets_its_own_verdict(view):
    drop(view, config=JOB_CONFIG, log=JOB_LOG)
    expected = gm.diagnose(job=[JOB_CONFIG, JOB_LOG], gpu="4090")
    assert view.tab == RUN
    assert view.answer.step_time_s == view.runs.diagnoses[0].step_time_s == expected.step_time_s
    assert verdict(view.runs).startswith(expected.verdict.partition(":")[0])
    assert "which GPU" in verdict(view.runs)
    view.page.act("set", "gpu", "RTX 3090")
    assert view.runs.diagnoses[0].step_time_s == gm.estimate(job=[JOB_CONFIG, JOB_LOG], gpu="3090").step_time_s


def test_a_control_that_is_moved_between_a_config_and_its_log_stays(view):
    drop(view, config=JOB_CONFIG)
    view.page.act("set", "kernels", "compiled")
    drop(view, log=JOB_LOG)
    assert view.runs.diagnoses[0].expected.scenario.training.kernels == "compiled"


def test_a_slow_run_is_no_yardstick_for_the_next_unless_it_is_kept(view):
    slow = f"{2 * view.answer.step_time_s}"
    view.page.act("fill", "measured_step_time_s", slow)
    reloaded = app()
    reloaded.state = view.state
    reloaded.page.act("fill", "measured_step_time_s", slow)
    assert verdict(reloaded.runs).startswith("Slower")
    view.page.act("keep_run")
    assert view.answer.step_time_s == pytest.approx(float(slow), rel=0.2)


def test_a_job_whose_model_is_no_preset_waits_for_its_config_json(view):
    drop(view, config=re.sub(r"(?m)^(base_model|model_name_or_path): .*", r"\1: ./my-model", JOB_CONFIG), log=JOB_LOG)
    assert "Which model" in verdict(view.runs) and "./my-model" in verdict(view.runs)
    drop(view, shape='{"model_type": "llama", "num_hidden_layers": 3}')
    assert view.runs.diagnoses[0].expected.scenario.model.layers == view.scenario.model.layers == 3


def test_a_job_that_is_not_modelled_is_judged_once_a_control_describes_the_nearest_that_is(view):
    drop(view, config=JOB_CONFIG + "rl: orpo\n", log=JOB_LOG)
    assert "objective=dpo" in verdict(view.runs)
    view.page.act("set", "objective", "dpo")
    nearest = gm.estimate(job=[JOB_CONFIG + "rl: orpo", JOB_LOG], gpu="4090", objective="dpo")
    assert view.runs.diagnoses[0].step_time_s == nearest.step_time_s


def test_a_measurement_says_what_it_replaces_and_whether_it_applies(view):
    view.page.act("set", "nodes", "2")
    drop(view, nccl=NCCL.read_text())
    assert "Nodes is now 1" in view.notice and "host" not in view.settings
    assert "measurements apply" in view.page.channel.html
    other = gm.explorer(gpu="4x4090")
    drop(other, topo=topo(4, lambda a, b: "NV18"))
    assert "None of your rig" in other.page.channel.html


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


@pytest.mark.parametrize(("typed", "seconds"), [("1,9 s/it", 1.9), ("1,900 ms", 1.9), ("2m", 120), ("25,5", 25.5)])
def test_a_step_time_is_taken_as_people_type_it_and_a_typo_keeps_the_last_one(view, typed, seconds):
    view.page.act("fill", "measured_step_time_s", typed)
    view.page.act("fill", "measured_step_time_s", "1.9 sit")
    assert "is not a step time" in view.page.problem
    assert view.runs.diagnoses[0].measured_step_time_s == seconds


@pytest.mark.parametrize(("slower", "blamed"), [(0.3, False), (1, False), (10, True)])
def test_spilled_memory_is_suspected_only_of_a_slow_run(slower, blamed):
    job = {"model": "llama-3-8b", "gpu": "RTX 4090"}
    said = " ".join(str(gm.diagnose(**job, measured_step_time_s=slower * gm.estimate(**job).step_time_s)).split())
    assert "does not fit" in said and ("spills" in said) == blamed


def test_a_log_takes_the_place_of_a_step_time_that_was_typed_before_it(view):
    view.page.act("fill", "measured_step_time_s", "1234")
    drop(view, **{"job.yml": JOB_CONFIG})
    assert view.runs.diagnoses[0].measured_step_time_s == 1234
    drop(view, **{"train.log": JOB_LOG})
    logged = app()
    drop(logged, **{"job.yml": JOB_CONFIG, "train.log": JOB_LOG})
    assert verdict(view.runs) == verdict(logged.runs)
