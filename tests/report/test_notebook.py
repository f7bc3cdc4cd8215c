"""The plan page as the output of a cell in JupyterLab."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

CELL = """from tests.support.plans import BRANCHES, plan_model
plan_model(BRANCHES, "x=2", "w1=_,x w2=x,_", plan_only=True)"""
STARTUP_TIMEOUT_MILLISECONDS = 120_000


@pytest.fixture
def notebook_url(tmp_path):
    """Starts a JupyterLab server on the loopback interface, with all its state in `tmp_path`."""
    pytest.importorskip("jupyterlab")
    cell = {"cell_type": "code", "id": "plan", "source": CELL, "metadata": {}, "outputs": [], "execution_count": None}
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = {"cells": [cell], "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
    (tmp_path / "plan.ipynb").write_text(json.dumps(notebook))
    directory_variables = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = {name: str(tmp_path / name) for name in directory_variables}
    environment["PYTHONPATH"] = str(Path(__file__).parents[2])
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
        "--LabApp.extension_manager=readonly",  # the default one queries PyPI
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with subprocess.Popen(
        command, cwd=tmp_path, env=os.environ | environment, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            match = next(filter(None, (re.search(r"(http://\S+/lab)(\?token=\w+)", line) for line in server.stderr)))
            yield f"{match[1]}/tree/plan.ipynb{match[2]}"
        finally:
            server.terminate()
            server.communicate()


def test_cell_output_is_the_interactive_page(browser_page, notebook_url):
    with browser_page.context.browser.new_page() as lab:
        lab.set_default_timeout(STARTUP_TIMEOUT_MILLISECONDS)
        lab.goto(notebook_url)
        lab.get_by_text("| Idle").wait_for()
        lab.locator(".jp-Cell .cm-content").click()
        lab.keyboard.press("Control+Enter")
        frame = lab.frame_locator(".jp-OutputArea iframe")
        frame.locator("#search").click()
        lab_url = lab.url
        lab.keyboard.type("else_branch")  # outside the frame, "a" and "b" would insert cells
        assert frame.locator("#details h2").text_content() == "If: else_brancho"
        frame.locator("button.link", has_text="AllReduce").click()
        assert frame.locator(".row.selected .kind").text_content() == "AllReduce"
        assert (frame.locator(".rank").count(), lab.locator(".jp-Cell").count(), lab.url) == (2, 1, lab_url)
