"""JupyterLab, started by `workbench lab` on this machine, in Chromium."""

import json
import os
import re
import secrets
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from helpers import WORKBENCH, wait_for
from playwright.sync_api import expect, sync_playwright

QUIET = ["--LabApp.news_url=", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
QUIET += ["--LabApp.extension_manager=readonly"]
READY = {"routing": ".wb-expert", "crops": ".wb-totals", "training": ".wb-runs", "folds": ".wb-funnel"}
READY["label"] = ".wb-review mark"


@contextmanager
def lab_page(folder, name, *arguments, program=WORKBENCH):
    """The page at the URL that `workbench lab NAME ARGUMENTS` prints in `folder`, once its explorer shows."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("no chromium on PATH")
    home, token = folder / ".jupyter", secrets.token_hex()
    places = {f"JUPYTER_{name}_DIR": str(home / name.lower()) for name in ("CONFIG", "DATA", "RUNTIME")}
    notices = home / "config/lab/user-settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
    notices.parent.mkdir(parents=True, exist_ok=True)
    notices.write_text('{"fetchNews": "false"}')
    settings = os.environ | places | {"JUPYTER_TOKEN": token, "HF_HUB_OFFLINE": "1"}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", *QUIET]
    with (folder / "lab.log").open("w") as log:
        command = [program, "lab", name, *map(str, arguments), *options]
        server = subprocess.Popen(command, cwd=folder, env=settings, stdout=log, stderr=log)
    try:
        described = "runtime/jpserver-*.json"
        wait_for(
            lambda: server.poll() is not None or any(path.read_text().endswith("}") for path in home.glob(described))
        )
        assert server.poll() is None, (folder / "lab.log").read_text()
        port = json.loads(next(home.glob(described)).read_text())["port"]
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=chromium).new_page(
                viewport={"width": 1400, "height": 1250}
            )
            page.route(lambda url: not url.startswith(f"http://127.0.0.1:{port}/"), lambda route: route.abort())
            printed = re.compile(rf"http://127\.0\.0\.1:{port}/\S*\?token=")
            wait_for(lambda: printed.search((folder / "lab.log").read_text()))
            page.goto(printed.search((folder / "lab.log").read_text())[0] + token)
            expect(page.locator(READY[name])).to_be_visible(timeout=240_000)
            yield page
    finally:
        server.terminate()
        server.wait(60)


def open_tab(page, name):
    page.locator(".widget-tab .lm-TabBar-tab", has_text=name).click()


def click_cell(cells, row, column, shape):
    box = cells.bounding_box()
    cells.click(position={"x": box["width"] * (column + 0.5) / shape[1], "y": box["height"] * (row + 0.5) / shape[0]})


def slider(page, name):
    return page.locator(".widget-slider", has_text=name).get_by_role("slider")


def type_into(page, name, value):
    """Type over the number beside a slider."""
    number = page.locator(".widget-slider", has_text=name).locator(".widget-readout")
    number.fill(str(value))
    number.press("Enter")


def redraw_time(control, action):
    """Milliseconds from the JavaScript `action` on `control` to the frame after the last change to a panel."""
    return control.evaluate(f"""async (control) => {{
      const start = performance.now();
      let last = NaN;
      const drawn = () => requestAnimationFrame(() => setTimeout(() => {{ last = performance.now(); }}));
      const watcher = new MutationObserver(drawn);
      document.querySelectorAll(".wb-panel").forEach((panel) => watcher.observe(panel, {{ childList: true }}));
      {action};
      await new Promise((done) => setTimeout(done, 1000));
      watcher.disconnect();
      return last - start;
    }}""")
