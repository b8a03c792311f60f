"""The paste-or-upload box, on a page of its own."""

from playwright.sync_api import expect

import gpumodel as gm
from tests.rig_inputs import NCCL, TOPO

from . import harness

CODE = """
from gpumodel.views.rig_box import rig_box
rig_box(lambda rig: None)
"""


def test_paste_upload_download_and_clear(page):
    with harness.app_server(CODE) as server:
        harness.open_app(page, server)
        text, add = page.locator("textarea"), page.get_by_role("button", name="Add pasted text")
        text.fill("nonsense")
        add.click()
        expect(page.get_by_role("alert")).to_contain_text("not nccl-tests output")
        text.fill(TOPO.read_text())
        add.click()
        expect(page.get_by_alt_text("Topology of 4 GPUs")).to_be_visible()

        for _ in range(2):  # the same file can be sent again after clearing
            with page.expect_file_chooser() as chooser:
                page.get_by_role("button", name="Upload files").click()
            chooser.value.set_files(NCCL)
            expect(page.locator(".gpumodel-rig")).to_contain_text("bus_gb_s=6")
            with page.expect_download() as download:
                page.get_by_role("link", name="Download rig.json").click()
            assert gm.rig(download.value.path()).settings["bus_gb_s"] == 6
            page.get_by_role("button", name="Clear the rig").click()
            expect(page.locator(".gpumodel-rig")).to_have_count(0)
