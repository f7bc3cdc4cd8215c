import gzip
import json
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype

from autoparallel.errors import InputError
from autoparallel.serving.compression import decompress_body
from autoparallel.serving.protocol import read_request, write_response

INTEGER_DTYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NUMERIC_DTYPES = ["bool", *INTEGER_DTYPES, "float16", "float32", "float64"]
ARRAYS = [np.array([[0, 1, 100]]).astype(dtype) for dtype in NUMERIC_DTYPES]
ARRAYS += [
    np.array(["", "é", "a b", "NaN", '],[\\"{', "\\"], object),
    np.uint64([1, 2**64 - 1]),
    np.float32([np.inf, np.nan, -np.inf]),
    np.zeros((0, 2)),
    np.arange(10_000).reshape(2, -1),  # its JSON is encoded in several chunks
]


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: f"{array.dtype}{list(array.shape)}")
def test_tensor_round_trip_with_triton_client(array, is_binary):
    triton_input = triton.InferInput("x", array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
        array, is_binary
    )
    triton_output = triton.InferRequestedOutput("y", is_binary)
    body, length = triton.InferenceServerClient.generate_request_body([triton_input], [triton_output], request_id="7")
    request = read_request(body, length and str(length), ["y", "z"])
    np.testing.assert_equal(request.feeds["x"], array, strict=True)
    body, length = write_response("m", request, [array])
    result = triton.InferenceServerClient.parse_response_body(body, header_length=length)
    actual = result.as_numpy("y")
    if array.dtype.hasobject and is_binary:
        actual = np.array([element.decode() for element in actual], object)
    np.testing.assert_equal(actual, array, strict=True)
    assert (result.get_response()["id"], length is not None) == ("7", is_binary)


@pytest.mark.parametrize(
    ("tensor", "binary_data", "message"),
    [
        ({"data": [1.5, 2]}, b"", "got `float`"),
        ({"data": ["1", 2]}, b"", "got `str`"),
        ({"data": [True, 2]}, b"", "got `bool`"),
        ({"data": [[1], [2, 3]]}, b"", "different lengths"),
        ({"data": [[1], 2]}, b"", "different lengths"),
        ({"data": [1, [2]]}, b"", "different lengths"),
        ({"data": [[1], [], [2]]}, b"", "flattened data"),
        ({"data": [{}, 2]}, b"", "JSON object"),
        ({"data": [np.nan, 2]}, b"", "flattened data"),
        ({"data": [np.nan, "a"], "datatype": "BYTES"}, b"", "flattened data"),
        ({"data": ["1", 2], "datatype": "FP32"}, b"", "flattened data"),
        ({"data": [1e39, 2], "datatype": "BF16"}, b"", "overflow"),
        ({"data": [1], "shape": [2**62] * 100_000}, b"", "more than 64 dims"),
        ({"data": [], "shape": [2**40, 0]}, b"", "empty shape"),
        ({"data": [1, 2], "name": "x" * 5000}, b"", "length <= 4096"),
        ({"data": [1, 2**40]}, b"", "out of bounds"),
        ({"data": [1e30, 1], "datatype": "FP16"}, b"", "overflow"),
        ({"data": [1]}, b"", r"do not match the shape \[2\]"),
        ({"data": [1, 2], "shape": [-1]}, b"", "shape"),
        ({"data": [], "shape": [0, 2**70]}, b"", "cannot be read"),
        ({"data": [1, 2], "datatype": "INT3"}, b"", "no datatype 'INT3'"),
        ({}, b"", "either data or"),
        ({"data": [1, 2]}, b"..", "2 bytes that belong to no input"),
        ({"parameters": {"binary_data_size": 8}}, bytes(4), "4 bytes are left"),
        ({"parameters": {"binary_data_size": 7}}, bytes(7), "multiple of"),
        ({"parameters": {"binary_data_size": 5}, "datatype": "BYTES"}, b"\x09\0\0\0a", "truncated"),
        ({"parameters": {"binary_data_size": 5}, "datatype": "BYTES"}, b"\x01\0\0\0\xff", "utf-8"),
        ({"parameters": {"shared_memory_region": "r"}}, b"", "unknown field `shared_memory_region`"),
    ],
)
def test_invalid_tensor_is_rejected(tensor, binary_data, message):
    header = json.dumps({"inputs": [{"name": "x", "shape": [2], "datatype": "INT32"} | tensor]}).encode()
    with pytest.raises(InputError, match=message):
        read_request(header + binary_data, str(len(header)), ["y"])


@pytest.mark.parametrize(
    ("body", "length"), [(b"", None), (b"[" * 10**5, None), (b"{}", None), (b"{}", "9"), (b"{}", "x")]
)
def test_invalid_header_is_rejected(body, length):
    with pytest.raises(InputError, match="cannot be read"):
        read_request(body, length, ["y"])


def encode_request(tensor_text=b'"shape":[1],"datatype":"FP32","data":[1]', **fields):
    return b'{"inputs":[{"name":"x",%b}],%b' % (tensor_text, json.dumps({"id": "NaN", **fields})[1:].encode())


@pytest.mark.parametrize("shape", [(), (1, 1), (2, 0, 3), (3, 1, 2), (7, 1500, 2)])
@pytest.mark.parametrize("datatype", ["FP64", "BYTES"])
def test_nested_data_is_read_in_row_major_order(shape, datatype):
    array = np.random.default_rng(0).choice([0.125, -3e20, np.nan, -np.inf], shape)
    if datatype == "BYTES":
        array = np.array([f'"],[{number}' for number in array.flat], object).reshape(shape)
    tensor_text = json.dumps({"shape": shape, "datatype": datatype, "data": array.tolist()}, indent=1)[1:-1]
    request = read_request(encode_request(tensor_text.encode()), None, ["y"])
    np.testing.assert_equal(request.feeds["x"], array, strict=True)
    assert request.id == "NaN"


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32", "FP64"])
def test_non_finite_numbers_are_written_and_read_as_strings(datatype):
    data = ["NaN", "-Infinity", 1.0, "Infinity"]
    tensor_text = json.dumps({"shape": [4], "datatype": datatype, "data": data})[1:-1]
    request = read_request(encode_request(tensor_text.encode()), None, ["y"])
    assert json.loads(write_response("m", request, [request.feeds["x"]])[0])["outputs"][0]["data"] == data


@pytest.mark.parametrize("item", [b"[]", b"{}", b"0", b"[[[[1.5]]]]", b"NaN", b'"ab"', b'{"name":""}'])
@pytest.mark.parametrize(
    "template",
    [
        b'{"inputs":[{"name":"x","datatype":"FP64","shape":[1],"data":[%b]}]}',
        b'{"inputs":[{"name":"x","datatype":"FP64","data":[1],"shape":[%b]}]}',
        b'{"inputs":[],"parameters":{"sequence_id":[%b]}}',
        b'{"inputs":[],"outputs":[%b]}',
        b'{"inputs":[],"unknown":[%b]}',
    ],
)
def test_decoding_memory_is_a_small_multiple_of_the_body(template, item):
    body = template % b",".join([item] * (2**19 // (len(item) + 1)))
    tracemalloc.start()
    try:
        with suppress(InputError):
            read_request(body, None, ["y"])
        assert tracemalloc.get_traced_memory()[1] < 12 * len(body)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"parameters": {"sequence_id": 7}}, "sequence_id"),
        ({"parameters": {"sequence_id": "chat"}}, "sequence_id"),
        ({"parameters": {"sequence_end": True}}, "sequence_end"),
        ({"outputs": [{"name": "y", "parameters": {"last_postion": True}}]}, "last_postion"),
        ({"parameters": {"last_position": True}}, "last_position"),
        ({"outputs": [{"name": "y", "parameters": {"classification": 3}}]}, "classification"),
        ({"outputs": [{"name": "y", "parameters": {"last_position": "false"}}]}, "last_position"),
        ({"outputs": [{"name": "y"}, {"name": "y", "parameters": {"last_position": True}}]}, "twice"),
    ],
)
def test_parameter_that_could_change_the_result_is_rejected(fields, message):
    with pytest.raises(InputError, match=message):
        read_request(encode_request(**fields), None, ["y"])


def test_parameters_without_effect_are_accepted():
    parameters = {"sequence_id": 0, "sequence_start": False, "priority": 1, "timeout": 10**6, "trace_id": "a1"}
    assert read_request(encode_request(parameters=parameters), None, ["y"]).outputs == {"y": False}


def test_all_gzip_members_are_read_up_to_the_limit():
    parts = [b"a", b"", np.random.default_rng(0).bytes(50_000), bytes(10**5)]
    body, expected = b"".join(map(gzip.compress, parts)), b"".join(parts)
    assert decompress_body(body, len(expected)) == expected
    assert decompress_body(body, len(expected) - 1) is None
    for damaged in (body[:-1], body + b"garbage", gzip.compress(b"") * 70_000):
        with pytest.raises(InputError, match="cannot be decompressed"):
            decompress_body(damaged, 10**6)
