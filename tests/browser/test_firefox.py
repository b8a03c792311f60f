"""The site in Firefox, which Playwright cannot drive. A page of the test's own frames the site, and reports back."""

import json
import shutil
import subprocess

import gpumodel as gm
from gpumodel.reports.words import number
from gpumodel.views.examples import START

from . import harness, site_server

DRIVER = """<!doctype html><iframe src="index.html" width="1300" height="760"></iframe><script type="module">
const find = (selector) => document.querySelector("iframe").contentDocument.querySelector(selector);
async function until(condition) {
  while (!condition()) await new Promise((done) => setTimeout(done, 50));
}
await until(() => find("#loading")?.hidden);
const failure = find("#failure-reason").textContent;
if (!failure) {
  const slider = find("[type=range][name=micro_batch]");
  slider.stepUp();
  slider.dispatchEvent(new Event("input", { bubbles: true }));
  await until(() => find("[aria-busy=false]") && find("[type=text][name=micro_batch]").value === "2");
}
const lines = find("[data-figure=bound]")?.querySelectorAll(".js-line").length;
const text = find(".gpumodel-key-figures").innerText;
await fetch("report", { method: "POST", body: JSON.stringify({ failure, lines, text }) });
</script>"""


def test_the_explorer_loads_and_follows_a_slider(tmp_path):
    firefox = shutil.which("firefox-esr") or shutil.which("firefox")
    assert firefox, "This test needs Firefox on PATH (Debian: apt-get install firefox-esr)."
    with site_server.serve() as server:
        server.extra["driver.html"] = DRIVER
        # Whatever Firefox asks of other hosts for itself goes to the test's server, which refuses it
        proxy = {"type": 1, "http": harness.HOST, "ssl": harness.HOST, "failover_direct": False, "allow_bypass": False}
        proxy |= {"http_port": server.server_port, "ssl_port": server.server_port}
        preferences = {f"network.proxy.{name}": value for name, value in proxy.items()} | {"network.dns.disabled": True}
        lines = (f'user_pref("{name}", {json.dumps(value)});\n' for name, value in preferences.items())
        (tmp_path / "user.js").write_text("".join(lines))
        command = [firefox, "--headless", "--no-remote", "--profile", tmp_path, server.url + "driver.html"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                report = json.loads(server.reports.get(timeout=harness.PATIENCE_S))
            finally:
                process.terminate()
    assert report["failure"] == ""
    assert f"{number(gm.estimate(**START, micro_batch=2).tokens_per_s_per_gpu)} tokens/s" in report["text"]
    assert report["lines"] >= 3
