"""What the summary, the terminal and the page report of a training step."""

from pathlib import Path

import pytest

from autoparallel.formats.plan_record import PlanRecord
from autoparallel.report.terminal import format_explanation
from autoparallel.report.text import format_bytes
from tests.report.browsing import parse_seconds
from tests.support.plans import MLP, explain_parts, get_record, list_collectives, plan_model
from tests.support.training import create_language_model_task, create_mlp_task

MATRIX_BYTES, BIAS_BYTES = 4 * (4 * 16 * 64), 2 * (4 * 64)  # of all weights of `create_mlp_task()`
TOTAL_BYTES, SHARDED_BYTES = MATRIX_BYTES + BIAS_BYTES, MATRIX_BYTES // 2 + BIAS_BYTES  # ZeRO shards no vector


def normalize_lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


@pytest.fixture(scope="module")
def data_parallel():
    return create_mlp_task().partition("dp=2", optimizer="adamw", zero=1)


@pytest.fixture(scope="module")
def pipeline():
    """A pipeline that sends its tied embedding's gradient once per step, and activations once per micro-batch."""
    return create_language_model_task().partition("pp=2", optimizer="adamw", dims={"B": 8, "T": 128}, micro_batches=4)


@pytest.mark.parametrize(
    ("options", "weights", "gradients", "optimizer_state"),
    [
        ({"optimizer": "sgd", "zero": 0}, TOTAL_BYTES, TOTAL_BYTES, 0),
        ({"zero": 1, "micro_batches": 2}, TOTAL_BYTES, TOTAL_BYTES, 2 * SHARDED_BYTES),
        ({"zero": 2, "micro_batches": 2}, TOTAL_BYTES, SHARDED_BYTES, 2 * SHARDED_BYTES),
        ({"zero": 3}, SHARDED_BYTES, SHARDED_BYTES, 2 * SHARDED_BYTES),
        ({"zero": 0, "freeze": ["wu*", "wd*"]}, TOTAL_BYTES, BIAS_BYTES, 2 * BIAS_BYTES),
    ],
)
def test_terminal_reports_each_part_of_the_memory(options, weights, gradients, optimizer_state):
    parts = create_mlp_task().partition("dp=2", dims={"B": 8}, **{"optimizer": "adamw", **options})
    explanation, summary = explain_parts(parts), parts.summary
    for rank in explanation.memory:
        assert (rank["weights"], rank["gradients"], rank["optimizer_state"]) == (weights, gradients, optimizer_state)
        assert rank["peak"] == pytest.approx(summary.peak_bytes, abs=3)
    activations = explanation.memory[0]["activations"]
    sizes = {"weights": weights, "gradients": gradients, "optimiser state": optimizer_state, "activations": activations}
    expected_lines = {f"{format_bytes(size)} {label}" for label, size in sizes.items() if size}
    for text in (str(summary), format_explanation(explanation)):
        assert expected_lines <= set(normalize_lines(text))


def test_page_shows_the_memory_of_the_selected_rank(tab, pipeline):
    tab.open(pipeline)
    for rank, weight_bytes in enumerate(pipeline.summary.weight_bytes):
        tab.click("#memory button", f"rank {rank}")
        weights, state = format_bytes(weight_bytes), format_bytes(2 * weight_bytes)
        expected = [f"rank {rank}:", f"weights {weights}", f"gradients {weights}", f"optimiser state {state}"]
        assert tab.get_texts("#memory-parts > *")[:4] == expected
    assert all(tab.get_visibility("#memory-parts b"))


def test_ops_and_collectives_have_their_phase(tab, data_parallel):
    explanation = explain_parts(data_parallel)
    assert list(dict.fromkeys(layer.phase for layer in explanation.layers)) == ["forward", "backward", "update"]
    phases = {
        (exchange.kind, exchange.phase) for exchange in list_collectives(explanation) if exchange.kind != "AllReduce"
    }
    assert phases == {("ReduceScatter", "backward"), ("AllGather", "update")}
    assert "AllGather over dp, update, 4.0 KiB" in format_explanation(explanation)

    tab.open(data_parallel)
    expected = {"Tanh": "forward", "ReduceScatter": "backward", "Sqrt": "update", "AllGather": "update"}
    for kind, phase in expected.items():
        tab.go_to_fragment(f"#{kind}")
        assert tab.get_texts(".row.selected .kind, .row.selected .phase") == [kind, phase]
    tab.go_to_fragment("#op=wu0/mean")
    assert tab.get_text(".row.selected .kind") == "optimiser state"
    tab.search("backward reducescatter")
    assert tab.get_text("#match-count") == "1 of 4"


def test_fused_calls_are_counted_apart_from_their_tensors(tab, data_parallel):
    call_count = sum(traffic.count for traffic in data_parallel.summary.collectives)
    counts = f"{call_count} calls for {call_count + 1} tensors"  # the gradients of the two biases share a call
    text = format_explanation(explain_parts(data_parallel))
    assert counts in text
    assert "in a fused call of 2 tensors" in text
    tab.open(data_parallel)
    assert tab.get_texts("#figures dd")[-1].startswith(counts)
    tab.search("fused")
    assert tab.get_text("#match-count") == "1 of 2"
    assert "one of 2 tensors in a fused call of 512 B" in tab.get_text("#about")


def test_pipeline_sends_agree_between_summary_and_page(tab, pipeline):
    sends = explain_parts(pipeline).between_stages
    micro_batch_bytes, embedding_bytes = 4 * (2 * 128 * 16), 4 * (50 * 16)
    kinds = {(send.phase, send.bytes, send.runs) for send in sends}
    assert kinds >= {("forward", micro_batch_bytes, 4), ("backward", micro_batch_bytes, 4)}
    assert ("update", embedding_bytes, 1) in kinds
    stages = pipeline.summary.pipeline.stages
    assert sum(stage.sent_bytes for stage in stages) == sum(send.bytes * send.runs for send in sends)
    traffic = {traffic.kind: traffic.bytes for traffic in pipeline.summary.collectives}
    assert traffic["Send"] in [stage.sent_bytes for stage in stages]
    assert [stage.weight_bytes for stage in stages] == pipeline.summary.weight_bytes
    tab.open(pipeline)
    first, second = (format_bytes(stage.sent_bytes) for stage in stages)
    assert tab.get_text("#sent") == f"In a step, stage 0 sends {first}, stage 1 sends {second}"


def test_stage_times_cover_the_whole_step(tab, pipeline):
    summary = pipeline.summary
    stage_seconds = [stage.seconds for stage in summary.pipeline.stages]
    assert max(stage_seconds) < summary.step_seconds < sum(stage_seconds)  # the stages overlap, but not fully
    tab.open(pipeline)
    assert [parse_seconds(text) for text in tab.get_texts("#stages b")] == pytest.approx(stage_seconds, rel=0.005)
    assert "Times are for the whole step: 4 micro-batches and the update." in tab.get_text("#time-summary")


def test_timeline_alternates_the_passes_and_ends_with_one_update(tab):
    tab.open(create_mlp_task(width=256).partition("pp=2", optimizer="adamw", dims={"B": 256}, micro_batches=3))
    phase_orders = tab.page.evaluate("""timeline.lanes.map(({ spans }) => ["forward", "backward", "update"]
        .flatMap((phase) => spans.find((span) => span.subject.phase === phase).starts.map((start) => [start, phase[0]]))
        .sort(([a], [b]) => a - b).map(([, letter]) => letter).join(""))""")
    assert phase_orders == ["ffbfbbu", "fbfbfbu"]
    assert tab.page.evaluate("timeline.length / plan.step_nanoseconds") == pytest.approx(1, abs=0.1)


def test_plan_stored_without_phases_is_labelled_accordingly(tab):
    record = PlanRecord.read(Path(__file__).parents[1] / "stored/2/training")
    tab.open_record(record)
    assert tab.get_texts("#memory-parts > span")[0] == "weights, gradients, optimiser state 5.3 KiB"
    assert "stage times are for one of them" in tab.get_text("#time-summary")


def test_inference_plan_has_no_phases():
    record = get_record(plan_model(MLP, "2"))
    assert {row.phase for row in (*record.ops, *record.collectives)} == {None}
