"""The course in real JupyterLab, started as `make lab` does, in headless Chromium."""

import json
import os
import re
import runpy
import secrets
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
import pytest
from playwright.sync_api import Page, expect, sync_playwright

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
ROOT = Path(__file__).parents[1]
TIMEOUT_SECONDS = 180


@dataclass
class Lab:
    """A browser page, and the URL of the notebooks on its JupyterLab server."""

    page: Page
    url_template: str

    def open_notebook(self, name):
        self.page.goto(self.url_template.format(name))
        self.page.wait_for_function(
            "name => window.jupyterapp?.shell.currentWidget?.context?.path.endsWith(name)"
            " && jupyterapp.shell.currentWidget.sessionContext.session?.kernel?.status === 'idle'",
            arg=name,
        )

    def execute_command(self, command, **arguments):
        self.page.evaluate("([command, args]) => { jupyterapp.commands.execute(command, args) }", [command, arguments])


@pytest.fixture
def lab(tmp_path):
    """A JupyterLab server on copies of the notebooks and docs, with a page in Chromium."""
    if not BROWSER:
        pytest.skip("needs chromium or google-chrome on the PATH")
    for directory in ("notebooks", "docs"):
        shutil.copytree(ROOT / directory, tmp_path / directory, ignore=shutil.ignore_patterns("runs"))
    makefile_options = re.search(r"/jupyter lab (.*)", (ROOT / "Makefile").read_text(encoding="utf-8"))[1].split()
    settings = tmp_path / "settings" / "@jupyterlab" / "notebook-extension"
    settings.mkdir(parents=True)
    (settings / "tracker.jupyterlab-settings").write_text('{"windowingMode": "none"}')  # render off-screen cells too
    token = secrets.token_hex()
    environment = os.environ | {
        "JUPYTER_RUNTIME_DIR": str(tmp_path / "runtime"),
        "JUPYTER_CONFIG_DIR": str(tmp_path / "config"),
        "JUPYTERLAB_SETTINGS_DIR": str(tmp_path / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(tmp_path / "workspaces"),
        "JUPYTER_TOKEN": token,
    }
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--expose-app-in-browser",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        *makefile_options,
    ]
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=environment) as server:
        try:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while not list(tmp_path.glob("runtime/jpserver-*-open.html")):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            port = json.loads(next(tmp_path.glob("runtime/jpserver-*.json")).read_text())["port"]
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=BROWSER)
                page = browser.new_page(viewport={"width": 1366, "height": 768})
                page.set_default_timeout(1000 * TIMEOUT_SECONDS)
                expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
                yield Lab(page, f"http://127.0.0.1:{port}/lab/tree/notebooks/{{}}?token={token}")
        finally:
            server.terminate()


@pytest.mark.slow
def test_a_widget_fits_the_screen_and_solutions_are_collapsed(lab, tmp_path):
    """Notebook 02's widget cell runs on random features, so that no model is trained."""
    path = tmp_path / "notebooks" / "02_group_pooling.ipynb"
    notebook = nbformat.read(path, 4)
    setup = "import torch\nfrom csslib.viz import widgets\none_scene = list(torch.rand(4, 1, 384, 16, 16))"
    cells = [cell for cell in notebook.cells if cell.cell_type == "markdown" or "pooling_explorer" in cell.source]
    notebook.cells = [nbformat.v4.new_code_cell(setup), *cells]
    nbformat.write(notebook, path)
    page = lab.page
    lab.open_notebook(path.name)
    lab.execute_command("notebook:run-all-cells")

    figure = page.locator("img.widget-image")
    slider = page.locator(".widget-slider", has_text="k: C5")
    source_before = figure.get_attribute("src")
    slider.locator(".noUi-handle").press("ArrowRight")
    expect(figure).not_to_have_attribute("src", source_before)
    expect(slider.locator(".widget-readout")).to_have_text("3")
    page.locator(".widget-vbox").evaluate("widget => widget.scrollIntoView()")
    for part in (slider, page.locator(".widget-html", has_text="Loss:"), figure):
        expect(part).to_be_in_viewport(ratio=0.95)
    page.locator(".widget-dropdown", has_text="pooling").locator("select").select_option(label="strip")
    expect(slider.locator("[disabled]")).not_to_have_count(0)

    solution = page.locator("details", has=page.locator("pre")).first
    expect(solution.locator("pre")).to_be_hidden()
    solution.locator("summary").click()
    expect(solution.locator("pre")).to_be_visible()


@pytest.mark.slow
def test_every_link_to_a_section_lands_on_its_heading(lab, tmp_path):
    helpers = runpy.run_path(str(ROOT / "tests" / "test_links.py"))
    sections = {
        (Path(parts.path).name or page.name, parts.fragment)
        for page in helpers["PAGES"]
        for parts in map(urlsplit, helpers["list_links"](page))
        if parts.fragment and not parts.scheme
    }
    assert len(sections) > 10
    links = " ".join(f"[{name}#{fragment}](../docs/{name}#{fragment})" for name, fragment in sections)
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_markdown_cell(links)], metadata=kernel)
    nbformat.write(notebook, tmp_path / "notebooks" / "links.ipynb")
    lab.open_notebook("links.ipynb")
    for name, fragment in sorted(sections):
        lab.page.get_by_role("link", name=f"{name}#{fragment}", exact=True).click()
        heading = lab.page.locator(f'.jp-MarkdownViewer [data-jupyter-id="{fragment}"]:visible')
        expect(heading, f"{name}#{fragment}").to_be_in_viewport(timeout=30_000)
        lab.execute_command("docmanager:open", path="notebooks/links.ipynb")
