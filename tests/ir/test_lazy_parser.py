"""A lazily parsed model equals the fully parsed one, except that its large tensors point into the file."""

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from autoparallel.ir.lazy_parser import MIN_LAZY_BYTES, MODEL_FILE_LOCATION, parse_without_weights


def make_tensor(name, size):
    weight = numpy_helper.from_array(np.random.default_rng(size).integers(0, 255, size, np.uint8), name)
    weight.doc_string = "after the data"
    return weight


def list_tensors(model):
    body, function = model.graph.node[0].attribute[0].g, model.functions[0]
    return [*model.graph.initializer, *body.initializer, body.node[0].attribute[0].t, function.node[0].attribute[0].t]


def make_model():
    def make_constant(size):
        return helper.make_node("Constant", [], ["c"], value=make_tensor("c", size))

    body = helper.make_graph([make_constant(2**21)], "body", [], [], [make_tensor("inner", MIN_LAZY_BYTES + 1)])
    weights = [make_tensor("small", MIN_LAZY_BYTES - 1), make_tensor("large", MIN_LAZY_BYTES)]
    graph = helper.make_graph(
        [helper.make_node("Loop", [], [], body=body)], "main", [], [], weights, "long" * MIN_LAZY_BYTES
    )
    return helper.make_model(
        graph, functions=[helper.make_function("own", "F", [], ["c"], [make_constant(3 * MIN_LAZY_BYTES)], [])]
    )


@pytest.mark.parametrize("has_data_location", [False, True])
def test_weights_are_found_in_graphs_bodies_and_functions(has_data_location):
    model = make_model()
    for weight in list_tensors(model) if has_data_location else ():
        weight.data_location = weight.DEFAULT  # as `onnx.load` leaves it
    data = model.SerializeToString()
    parsed = parse_without_weights(data)
    assert [bool(weight.external_data) for weight in list_tensors(parsed)] == [False, True, True, True, True]
    for weight in list_tensors(parsed)[1:]:
        reference = onnx.external_data_helper.ExternalDataInfo(weight)
        assert (
            reference.location == MODEL_FILE_LOCATION
            and weight.data_location == weight.EXTERNAL
            and not weight.raw_data
        )
        weight.raw_data = data[reference.offset : reference.offset + reference.length]
        del weight.external_data[:]
    for weight in (*list_tensors(parsed), *list_tensors(model)):
        weight.ClearField("data_location")
    assert parsed == model


@pytest.mark.parametrize("length", [3, 5, 100, MIN_LAZY_BYTES, 2**21])
def test_truncated_file_is_rejected(length):
    with pytest.raises(DecodeError):
        parse_without_weights(make_model().SerializeToString()[:length])
