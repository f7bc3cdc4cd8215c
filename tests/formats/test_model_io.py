import numpy as np
import pytest

from autoparallel.errors import InputError
from autoparallel.formats.assumptions import AssumptionError, StoredAssumption
from autoparallel.formats.manifest import IOSpec, Manifest
from autoparallel.formats.model_io import ModelIO
from autoparallel.sharding import ProcessMesh
from tests.support.programs import assert_same, make_numbers

MODEL_IO = ModelIO(
    Manifest(
        ProcessMesh("pp=2,tp=2"),
        inputs=(IOSpec("ids", "int64", ("B", 2), "tp,_", (0, 1)), IOSpec("mask", "float32", ("B",), "_", (2, 3))),
        outputs=(IOSpec("y", "float32", ("B", 4), "_,2*2:tp", (2, 3)), IOSpec("z", "float32", (1,), "_", (0, 1))),
        size_inputs={"B": "batch"},
        files={},
        plan={},
    )
)
FEEDS = {"ids": np.arange(6).reshape(3, 2), "mask": make_numbers(3)}


def test_feeds_go_only_to_their_ranks():
    feeds = MODEL_IO.split(FEEDS, None).feeds
    assert_same(feeds[1], {"batch": np.array([3]), "ids": np.array([[4, 5]])})
    assert_same(feeds[2], {"batch": np.array([3]), "mask": FEEDS["mask"]})


def test_each_requested_shard_is_fetched_once():
    assert MODEL_IO.split(FEEDS, None).io_plan.rank_outputs == [["z"], [], ["y"], ["y"]]
    request, y = MODEL_IO.split(FEEDS, ["y"]), make_numbers(3, 4)
    assert request.io_plan.rank_outputs == [[], [], ["y"], ["y"]]
    assert_same(MODEL_IO.join(request, [{}, {}, {"y": y[:, ::2]}, {"y": y[:, 1::2]}]), [y])


@pytest.mark.parametrize("mask", [[1, 2, 3], np.array([1, 2, 3], ">f4")])
def test_lists_and_non_native_byte_orders_are_converted(mask):
    assert_same(MODEL_IO.split(FEEDS | {"mask": mask}, None).feeds[2]["mask"], np.float32([1, 2, 3]))


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"ids": FEEDS["ids"]}, "No value is given for 'mask'"),
        (FEEDS | {"masks": 1}, "no input 'masks'.\nDid you mean 'mask'"),
        (FEEDS | {"mask": np.zeros(3)}, "'mask' is float64, but the model takes float32"),
        (FEEDS | {"mask": None}, "'mask' is a NoneType"),
        (FEEDS | {"mask": [[1], []]}, "'mask' cannot be read as float32"),
        (FEEDS | {"mask": make_numbers(3, 1)}, r"shape \[3, 1\], but the model takes \[B\]"),
        (FEEDS | {"ids": np.zeros((3, 5), np.int64)}, r"takes \[B, 2\]"),
        (FEEDS | {"mask": make_numbers(4)}, "'B' is 3 in the input 'ids' but 4 in 'mask'"),
    ],
)
def test_invalid_feed_is_rejected(feeds, message):
    with pytest.raises(InputError, match=message):
        MODEL_IO.split(feeds, None)


def test_unknown_output_is_rejected():
    with pytest.raises(InputError, match="no output 'logits'"):
        MODEL_IO.split(FEEDS, ["logits"])


def test_plan_is_reused_only_while_its_layouts_are_unchanged():
    inputs = IOSpec("ids", "int64", ("B",), "tp", (0, 1)), IOSpec("past", "float32", ("B", "P"), "tp,_", (0, 1))
    outputs = IOSpec("y", "float32", ("B",), "tp", (0, 1)), IOSpec("present", "float32", ("B", "P"), "tp,_", (0, 1))
    assumptions = (StoredAssumption("P - 100000", "that P is small"),)
    model_io = ModelIO(Manifest(ProcessMesh("tp=2"), inputs, outputs, {"P": "length"}, {}, {}, assumptions))

    def split_step(row_count, length, output):
        return model_io.split({"ids": np.arange(row_count)}, [output], {"past": (row_count, length)})

    first, second = split_step(2, 5, "y"), split_step(2, 6, "y")
    assert second.io_plan.rank_inputs is first.io_plan.rank_inputs
    assert_same(second.feeds[1], {"length": np.array([6]), "ids": np.array([1])})
    assert_same(split_step(4, 6, "y").feeds[1]["ids"], np.array([2, 3]))
    for length in (70000, 70001):
        assert split_step(2, length, "present").io_plan.predicted_shapes == {"present": (2, length)}
    with pytest.raises(AssumptionError, match="P=100001"):
        split_step(2, 100001, "y")
    with pytest.raises(InputError, match="'B' is 2 in the input 'ids' but 3 in 'past'"):
        model_io.split({"ids": np.arange(2)}, ["y"], {"past": (3, 7)})
