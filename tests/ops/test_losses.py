"""The losses, with the batch and the classes split."""

import pytest

import autoparallel as ap
from autoparallel.runtime import run_in_process
from tests.support.graphs import count_collectives, make_random_feeds, parse_test_model, partition_and_check


def build_loss_model(op_type, reduction):
    result = "float[B]" if reduction == "none" else "float"
    return parse_test_model(
        f"""(float[B,7] a, int64[B] t, float[7] w) => ({result} o)
        {{ o = {op_type}<ignore_index=-100, reduction="{reduction}">(a, t, w) }}""",
        w=range(1, 8),
    )


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize(("op_type", "rounds"), [("NegativeLogLikelihoodLoss", 1), ("SoftmaxCrossEntropyLoss", 3)])
def test_class_weights_and_ignored_labels(op_type, rounds, reduction):
    feeds = [{"B": len(t), "t": t} for t in ([-100, -100, -100, 0, 6], [3, -1, 2], [4], [-100, -100])]
    assert count_collectives(partition_and_check(build_loss_model(op_type, reduction), "a=y,x", "x=3,y=2", feeds)) == {
        "AllReduce": rounds
    }


def test_unweighted_mean_of_empty_batch():
    text = "(float[B,7] a, int64[B] t) => (float o) { o = NegativeLogLikelihoodLoss(a, t) }"
    partition_and_check(text, "a=x,_", feeds=[{"B": 0}, {"B": 3}])


def test_out_of_range_label_fails(tmp_path):
    model = build_loss_model("NegativeLogLikelihoodLoss", "sum")
    ap.partition(model, "x=2", shardings={"a": "_,x"}, plan="propagate").save(tmp_path)
    with pytest.raises(ap.AutoParallelError, match="out of data bounds"):
        run_in_process(tmp_path, make_random_feeds(model, B=2, t=[0, 7]))
