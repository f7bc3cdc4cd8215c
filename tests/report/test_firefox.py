"""The plan page in Firefox."""

import shutil

import pytest

from autoparallel.report.page import render_page
from autoparallel.report.text import format_bytes
from tests.report.firefox import ARROW_DOWN, ENTER, launch_firefox
from tests.support.plans import get_record
from tests.support.training import create_mlp_task

TIMELINE_COLOR_COUNT = """(({ width, height }, context) =>
  new Set(new Uint32Array(context.getImageData(0, 0, width, height).data.buffer)).size
)(document.getElementById("timeline"), document.getElementById("timeline").getContext("2d"))"""


@pytest.fixture
def firefox(tmp_path_factory):
    if not (executable := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("Firefox is not installed")
    with launch_firefox(executable, tmp_path_factory.mktemp("profile")) as tab:
        yield tab
        assert tab.errors == []


def test_training_page_is_drawn_and_responds_to_input(firefox, tmp_path):
    parts = create_mlp_task().partition("pp=2", optimizer="adamw", dims={"B": 8}, micro_batches=4)
    (path := tmp_path / "plan.html").write_text(render_page(get_record(parts), "plan"), "utf-8")
    firefox.resize(1280, 800)
    firefox.navigate(path.as_uri())
    assert firefox.evaluate(TIMELINE_COLOR_COUNT) > 4
    assert firefox.evaluate("document.documentElement.scrollHeight") == 800

    firefox.click("#memory button:last-child")
    expected_state = f"optimiser state {format_bytes(2 * parts.summary.weight_bytes[1])}"
    assert {"rank 1:", expected_state} <= set(firefox.get_texts("#memory-parts > *"))

    firefox.click("#search")
    firefox.type_keys("tanh forward" + ENTER)
    assert firefox.get_texts("#match-count, #details h2 code") == ["2 of 2", "t1"]
    firefox.click(".row.selected")
    firefox.type_keys(ARROW_DOWN)
    assert firefox.evaluate("location.hash") == "#search=tanh+forward&op=wd1&type=weight"

    firefox.navigate(f"{path.as_uri()}#op=missing")
    assert firefox.get_texts("[role=alert], .row.selected") == ["This plan has no op named 'missing'."]
    firefox.resize(500, 800)
    assert firefox.evaluate("document.documentElement.scrollWidth <= innerWidth")
