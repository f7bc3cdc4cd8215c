"""The contents of the page, compared with the summary, the terminal output and the rank files."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

from autoparallel.formats.plan_record import PlanRecord
from autoparallel.report.text import format_bytes
from tests.report.browsing import parse_seconds
from tests.report.models import BIASES, CARRIED, LOOP, OUTER_VALUE
from tests.support.pipelines import build_chain
from tests.support.plans import explain_parts, get_replicated, list_collectives, plan_model

COLORED_PIXEL_COUNTS = """{ const { data } = element.getContext("2d").getImageData(0, 0, element.width, element.height);
  const rowBytes = 4 * element.width;
  const lanes = [...document.querySelectorAll("#stages > div")], height = lanes[0].offsetHeight;
  const red = parseInt(getComputedStyle(element).getPropertyValue("--inset").slice(1, 3), 16);
  return lanes.map((_, lane) => data.slice(rowBytes * lane * height, rowBytes * ((lane + 1) * height - 3))
    .filter((byte, at) => at % 4 === 0 && Math.abs(byte - red) > 4).length); }"""


def load_rank_graphs(parts, directory):
    parts.save(directory / "out")
    return [onnx.load(directory / f"out/rank{rank}.onnx").graph for rank in range(len(parts))]


def iter_collectives(graph, ancestors=()):
    """Yield each collective's op type and enclosing bodies. A Send also represents its Recv."""
    for node in graph.node:
        if node.op_type in ("Send", "AllReduce", "AllGather", "AllToAll", "ReduceScatter", "Broadcast"):
            yield node.op_type, ancestors
        for attribute in node.attribute:
            yield from iter_collectives(attribute.g, (*ancestors, f"{node.op_type}: {attribute.name}"))


@pytest.mark.parametrize(("mesh", "micro_batches"), [("pp=4", 1), ("pp=3,tp=2", 3)])
def test_timeline_matches_summary(tab, mesh, micro_batches):
    tab.open(parts := plan_model(build_chain(12, width=64), mesh, dims={"B": 48}, micro_batches=micro_batches))
    tab.wait_for_frame()
    summary = parts.summary
    times = np.array([stage.seconds for stage in summary.pipeline.stages])
    assert [parse_seconds(text) for text in tab.get_texts("#stages b")] == pytest.approx(times, rel=0.005)
    assert times[["slowest" in text for text in tab.get_texts("#stages > div")]] == pytest.approx([times.max()])
    (pixel_counts,) = np.array(tab.evaluate_all("#timeline", COLORED_PIXEL_COUNTS))
    assert pixel_counts / pixel_counts.sum() == pytest.approx(times / times.sum(), rel=0.03)
    _, step, peak, _ = tab.get_texts("#figures dd")
    assert (parse_seconds(step), peak) == (
        pytest.approx(summary.step_seconds, rel=0.005),
        format_bytes(summary.peak_bytes),
    )


def test_cut_rows_match_rank_files(tab, tmp_path):
    tab.open(parts := plan_model(build_chain(6), "pp=3", dims={"B": 4}))
    produced = [
        {node.output[0] for node in graph.node if not node.domain} for graph in load_rank_graphs(parts, tmp_path)
    ]
    listed = [set()]
    for kind, name, _ in tab.list_rows():
        if kind == f"Cut: stage {len(listed)} begins":
            listed.append(set())
        elif kind in ("MatMul", "Relu"):
            listed[-1].add(name)
    assert listed == produced
    stages = list(enumerate(parts.summary.pipeline.stages[:-1]))
    sent = [f"{index} → {index + 1}{stage.sends[0]}{format_bytes(stage.sent_bytes)}" for index, stage in stages]
    assert tab.get_texts("#crossings button") == sent
    tab.click("#crossings button", "1 → 2")
    assert (tab.get_text(".row.selected .kind"), tab.get_text("#tensor-name")) == ("Send", stages[1][1].sends[0])


def test_timeline_click_selects_op_of_that_stage(tab):
    tab.open(plan_model(build_chain(2, width=256), "pp=2", dims={"B": 512}, micro_batches=1))
    box = tab.page.locator("#timeline").bounding_box()
    tab.page.mouse.click(box["x"] + 0.9 * box["width"], box["y"] + 0.6 * box["height"])
    assert (tab.selected_name, tab.fragment) == ("h2", "#op=h2&type=MatMul&of=2")


@pytest.mark.parametrize(
    ("model", "mesh", "shard", "first_ranks"),
    [
        (LOOP, "pp=2,x=2", "w0=_,x", [0, 2]),
        (CARRIED, "pp=2", "", [0, 1]),
        (CARRIED, "x=2", "h=_,x w0=_,x w1=_,x", [0]),
        (OUTER_VALUE, "x=2", "x=x,_", [0]),
    ],
    ids=["condition", "carried value sent", "carried value gathered", "outer value in a branch"],
)
def test_collectives_are_listed_in_the_blocks_that_run_them(tab, tmp_path, model, mesh, shard, first_ranks):
    tab.open(parts := plan_model(model, mesh, shard, passes=[]))
    files = load_rank_graphs(parts, tmp_path)
    run = Counter(entry for rank in first_ranks for entry in iter_collectives(files[rank]))
    kinds = {kind for kind, _ in run}
    rows = ((kind, tuple(group for group in ancestors if ":" in group)) for kind, _, ancestors in tab.list_rows())
    assert Counter(row for row in rows if row[0] in kinds) == run
    in_a_loop = sum("16 times a step, in the body of Loop 'y'" in text for text in tab.get_texts("#crossings button"))
    assert in_a_loop == run["Send", ("Loop: body",)]
    assert any(ancestors for _, ancestors in run)


def test_each_rank_tile_shows_its_shard(tab):
    tab.open(plan_model("(float[5,24] a) => (float[5,24] o) { o = Relu(a) }", "x=2,y=2", "a=x,2*3:y*4"))
    tab.search("input")
    rows, heads = ([f"{entry[0]}:{entry[-1] + 1}" for entry in np.array_split(range(n), 2)] for n in (5, 3))
    assert tab.get_texts(".rank code") == [f"[{row}, (:, {head}, :)]" for row in rows for head in heads]


@pytest.mark.parametrize(("mesh", "more"), [("y=2,x=2", ""), ("x=2", "w4=_"), ("pp=2,x=2", "")])
def test_weights_are_drawn_on_ranks_that_store_them(tab, tmp_path, mesh, more):
    tab.open(parts := plan_model(BIASES, mesh, f"a=_,x w1=x,_ w3=x,_ t=_,_ u=_,_ {more}"))
    stored = [{weight.name for weight in graph.initializer} for graph in load_rank_graphs(parts, tmp_path)]
    for name in ("w1", "w2", "w4", "w5"):
        tab.go_to_fragment(f"#op={name}")
        assert tab.evaluate_all(".rank", "!!element.querySelector('.tensor i')") == [
            name in names for names in stored
        ], name
    tab.go_to_fragment("#op=p")
    tab.click("button.port", "w2")
    assert tab.evaluate_all(".rank", "!!element.querySelector('.tensor i')") == ["w2" in names for names in stored]
    assert "not held" in tab.get_texts(".rank code")


def test_flags_match_terminal_in_every_layer_copy(tab):
    tab.open(parts := plan_model(build_chain(6), "x=2,y=2", "w*a=_,x w*b=x,_ h*=_,_"))
    (reported,) = list_collectives(explain_parts(parts))
    assert reported.change.every_copy and "*" in reported.change.flag
    tab.search("allr")
    for _ in range(6):
        assert tab.get_text(".flag") == reported.change.flag
        tab.press("Enter")
    assert "(in all 6 layers)" in tab.get_text("#about")
    tab.open(parts := plan_model(build_chain(6), "x=2", "w*a=_,_ h0=x,_"))
    tab.search("w4a")
    assert tab.get_text(".flag") == get_replicated(explain_parts(parts))["w0a"].change.flag == "--shard 'w*a=_,x'"


def test_first_release_directory_is_displayed(tab):
    tab.open_record(PlanRecord.read(Path(__file__).parent.parent / "stored/1/folder"))
    tab.search("allreduce")
    assert (tab.get_text(".row.selected .kind"), len(tab.get_texts(".rank"))) == ("AllReduce", 4)


def test_first_release_pipeline_has_sends_and_stage_times(tab, tmp_path):
    (parts := plan_model(build_chain(6), "pp=3", dims={"B": 4})).save(tmp_path / "out")
    record = PlanRecord.read(tmp_path / "out")
    record.stage_nanoseconds.clear()
    record.collectives[:] = [entry._replace(block=None, target=None) for entry in record.collectives]
    tab.open_record(record)
    assert tab.get_texts("#crossings b") == ["0 → 1", "1 → 2"]
    times = [stage.seconds for stage in parts.summary.pipeline.stages]
    assert [parse_seconds(text) for text in tab.get_texts("#stages b")] == pytest.approx(times, rel=0.005)
