"""Interaction with the page (keys, clicks and the URL), and the visibility and legibility of its contents."""

import html
import re
from dataclasses import replace

import pytest

from autoparallel.report.page import render_page, wrap_in_iframe
from tests.report.models import LOOP
from tests.support.pipelines import build_chain
from tests.support.plans import BRANCHES, MLP, SPECIAL_NAMES, get_record, plan_model, rename_values

CONTRAST = """{
  const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colors) => {
    for (context.fillStyle of colors) context.fillRect(0, 0, 1, 1);
    const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...context.getImageData(0, 0, 1, 1).data].map((byte) => linear(byte / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  };
  const behind = [];
  for (let outer = element; outer; outer = outer.parentElement) behind.unshift(getComputedStyle(outer).backgroundColor);
  const ratio = luminance(behind) / luminance([getComputedStyle(element).color]);
  const hasText = [...element.childNodes].some((child) => child.data?.trim());
  return [hasText ? Math.max(ratio, 1 / ratio) : 21, element.getAttribute("class")];
}"""


@pytest.fixture(scope="module")
def branches():
    return get_record(plan_model(BRANCHES, "x=2", "w1=_,x w2=x,_"))


@pytest.fixture(scope="module")
def eight_ranks():
    names = {
        f"w{i}{side}": f"model.decoder.transformer.layers.{i}.mlp.{side}.weight" for i in range(4) for side in "ab"
    }
    return get_record(plan_model(rename_values(build_chain(4), names), "2x2x2", dims={"B": 8}))


def repeat_record(record, count):
    """Return `record` with its ops repeated `count` times. Planning that many nodes would be slow."""
    ops, tensors = len(record.ops), len(record.tensors)
    return replace(
        record,
        ops=[
            op._replace(name=f"{op.name}.{copy}", reads=[(tensor + copy * tensors, form) for tensor, form in op.reads])
            for copy in range(count)
            for op in record.ops
        ],
        tensors=[tensor._replace(op=tensor.op + copy * ops) for copy in range(count) for tensor in record.tensors],
    )


def test_search_box_handles_keys(tab, branches):
    tab.open_record(branches)
    tab.search("MATMULX")
    assert tab.get_text("#match-count") == "no match"
    tab.press("Backspace")
    seen = [tab.get_text("#match-count")]
    for key in ("Enter", "Enter", "Enter", "Shift+Enter"):
        tab.press(key)
        seen.append(tab.get_text("#match-count"))
    assert seen == [f"{number} of 3" for number in (1, 2, 3, 1, 3)]
    assert "else_branch" in tab.get_text("#details > p")
    tab.press("Tab")
    assert tab.focus == "open-all"


def test_blocks_expand_by_click_and_keys(tab, branches):
    tab.open_record(branches)
    tab.click("#close-all")
    assert "AllReduce" not in tab.get_texts(".row .kind")
    tab.click(".row.group", "else_branch")
    assert (tab.get_texts(".row .kind").count("AllReduce"), tab.focus) == (1, "graph")
    tab.press("ArrowDown")
    assert tab.selected_name == "g"
    tab.press("ArrowLeft")
    tab.press("ArrowLeft")
    assert "AllReduce" not in tab.get_texts(".row .kind")
    tab.press("End")
    assert tab.get_text(".row.selected .kind") == "output"
    tab.press("Tab")
    assert tab.focus.startswith("reads")


def test_search_and_selection_round_trip_through_url(tab, branches):
    tab.open_record(branches)
    tab.search("matmul p")
    tab.press("Enter")
    tab.click("button.port", "w2")
    assert tab.fragment == "#search=matmul+p&op=p&type=MatMul&nth=1&of=2&tensor=1"
    view = tab.get_texts("#details, #match-count")
    tab.page.reload()
    assert (tab.get_texts("#details, #match-count"), tab.page.input_value("#search")) == (view, "matmul p")
    for name, block in (("p", "else_branch"), ("p", "then_branch")):
        tab.page.go_back()
        tab.wait_for_frame()
        assert tab.get_text("#tensor-name") == name
        assert block in tab.get_text("#details > p")
    tab.page.go_back()  # all the typing was one step
    tab.wait_for_frame()
    assert (tab.fragment, tab.page.input_value("#search"), tab.get_text("#match-count")) == ("", "", "")


def test_url_change_updates_selection(tab, branches):
    tab.open_record(branches)
    for fragment, kind in {"#sin": "Sin", "#op=g": "Relu", "#collective=p&nth=1": "AllReduce", "#tanh": "Tanh"}.items():
        tab.go_to_fragment(fragment)
        assert tab.get_text(".row.selected .kind") == kind


def test_stale_link_is_reported_and_selects_nothing(tab, branches):
    tab.open_record(branches)
    expected_errors = {
        "#op=gone": "This plan has no op named 'gone'.",
        "#search=relu&collective=g": "This plan has no collective named 'g'.",
        "#block=o/body": "This plan has no block named 'o/body'.",
        "#op=p&nth=2": "This plan has 2 ops named 'p'",
        "#op=p&type=MatMul&nth=1&of=3": "This plan has 2 ops named 'p'",
        "#op=p&type=MatMul": "This plan has 2 ops named 'p'",
        "#op=g&type=Tanh": "The op 'g' has the type Relu in this plan, and Tanh in the link.",
        "#op=g&tensor=x": "The op 'g' has no tensor x.",
        "#%E0%": "Nothing in this plan matches",
    }
    for fragment, error in expected_errors.items():
        tab.go_to_fragment("#op=h")
        tab.go_to_fragment(fragment)
        assert tab.get_text("[role=alert]").startswith(error)
        assert (tab.get_texts(".row.selected, .rank"), tab.page.is_visible("#highlight")) == ([], False)
    tab.page.reload()
    tab.page.focus("#graph")
    tab.press("ArrowDown")
    assert (len(tab.get_texts(".row.selected")), tab.get_texts("[role=alert]")) == (1, [])


def test_blocks_are_searched_and_linked(tab, branches):
    tab.open_record(branches)
    tab.search("branch")
    tab.press("Enter")
    assert (tab.get_text("#match-count"), tab.get_text(".row.selected .kind")) == ("2 of 2", "If: else_branch")
    assert tab.fragment == "#search=branch&block=o/else_branch&type=If"
    tab.page.reload()
    assert tab.get_text("#details > p").startswith("3 ops, 1 collective, ")
    tab.go_to_fragment("#op=t")
    tab.click("button.link", "o/then_branch")
    assert tab.fragment == "#block=o/then_branch&type=If"
    tab.open(plan_model(LOOP, "x=2", "w0=_,x"))
    tab.go_to_fragment("#block=y/body")
    assert (tab.get_text(".row.selected .kind"), "runs 16 times a step" in tab.get_text("#details > p")) == (
        "Loop: body",
        True,
    )


@pytest.mark.parametrize("width", [390, 900])
def test_collective_counts_are_visible_in_narrow_window(tab, branches, width):
    tab.resize(width, 1600)
    tab.open_record(branches)
    tab.click("#close-all")
    assert (tab.get_texts(".group .chip"), tab.get_visibility(".group .chip")) == (["1 collective"] * 2, [True] * 2)


def test_focus_stays_in_details_after_link(tab, branches):
    tab.open_record(branches)
    tab.search("relu")
    tab.click("button.link", "h")
    assert (tab.selected_name, tab.focus) == ("h", "MatMulh")
    for _ in range(4):  # past its three tensors
        tab.press("Tab")
    tab.press("Enter")
    assert (tab.selected_name, tab.focus) == ("a", "inputa")


def test_layouts_are_explained(tab):
    tab.open(plan_model("(float[5,24] a) => (float[5,24] o) { o = Relu(a) }", "x=2,y=2", "a=x,2*3:y*4"))
    assert "Dim 0 is split over x. Dim 1 has the 3 of its 2×3×4 split over y." in tab.get_text("#details")  # noqa: RUF001
    tab.click("button", "Layout key")
    assert tab.get_visibility("#syntax dt") == [True] * 5
    tab.press("Escape")
    assert not tab.page.is_visible("#syntax")


def test_eight_rank_tiles_are_visible_on_laptop_screen(tab, eight_ranks):
    tab.open_record(eight_ranks)
    tab.search("h4")
    before = tab.get_texts(".rank code")
    tab.page.locator("#about").hover()
    tab.page.mouse.wheel(0, 2000)
    tab.click("button.port", "weight")
    assert tab.get_texts(".rank code") != before
    assert tab.get_visibility(".stack, .rank") == [True] * 16
    assert tab.page.evaluate("document.documentElement.scrollHeight") == 800


def test_names_are_distinguishable_on_phone_screen(tab, eight_ranks):
    tab.resize(390, 844)
    tab.open_record(eight_ranks)
    tab.search("2.mlp.b")
    legible = """{ const text = element.firstChild.firstChild, range = new Range();
                   const box = element.getBoundingClientRect();
                   return [...text.data].filter((_, at) => {
                     range.setStart(text, at), range.setEnd(text, at + 1);
                     const { left, right } = range.getBoundingClientRect();
                     return left >= box.left && right <= box.right + 1;
                   }).join(""); }"""
    (name,) = tab.evaluate_all(".row.selected .name", legible)
    assert name.endswith("transformer.layers.2.mlp.b.weight")
    assert tab.page.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_contrast_meets_wcag(tab, eight_ranks, scheme):
    tab.page.emulate_media(color_scheme=scheme)
    tab.open_record(eight_ranks)
    tab.click("#open-all")
    contrasts = tab.evaluate_all("header *, main *, #syntax *", CONTRAST)
    assert {"chip split", "chip partial"} <= {classes for _, classes in contrasts}
    assert [entry for entry in contrasts if entry[0] < 4.5] == []


def test_names_are_escaped(tab):
    tab.open_record(get_record(plan_model(rename_values(MLP, SPECIAL_NAMES), "2x2")), "<b>")
    tab.search("onerror")
    tab.page.reload()
    assert (tab.page.title(), len(tab.get_texts("img")), len(tab.get_texts("script"))) == ("<b>", 0, 2)
    assert tab.selected_name == SPECIAL_NAMES["w1"]
    names = [name for _, name, _ in tab.list_rows()]
    assert SPECIAL_NAMES["p"] in names
    assert any(name.startswith(r"\u001b[2J\u0007red\u000aMesh \u202e") for name in names)


def test_only_visible_rows_of_large_graph_are_drawn(tab):
    tab.open_record(repeat_record(get_record(plan_model(build_chain(4), "dp=2")), 850))
    tab.click("#open-all")
    tab.search("r2.777")
    assert 15 < len(tab.get_texts(".row")) < 60
    assert (tab.selected_name, tab.get_visibility(".row.selected")) == ("r2.777", [True])


def test_page_works_in_notebook_iframe(tab, branches):
    tab.file.write_text('<meta charset="utf-8">' + wrap_in_iframe(render_page(branches, "")), "utf-8")
    tab.go_to_fragment("")
    frame = tab.page.frame_locator("iframe")
    frame.locator("#search").click()
    tab.page.keyboard.type("sin")
    assert (frame.locator("#details h2 code").text_content(), tab.fragment) == ("e", "")


def test_repr_html_is_sandboxed_iframe():
    name = plan_model(rename_values(MLP, SPECIAL_NAMES), "2", plan_only=True)._repr_html_()
    assert re.findall("<(/?[^ >]*)", name) == ["iframe", "/iframe"]
    assert 'sandbox="allow-scripts"' in name
    assert "default-src 'none'" in html.unescape(name)
    assert '"AllReduce"' in html.unescape(name)
