"""Options that are rejected before any rank starts."""

import onnxruntime as ort
import pytest

import autoparallel as ap
from autoparallel.errors import InputError
from autoparallel.runtime.settings import check_no_graph_capture
from tests.support.graphs import parse_test_model


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("output")
    ap.partition(parse_test_model("(float[4] x) => (float[4] y) { y = Neg(x) }"), "1").save(directory)
    return directory


@pytest.mark.parametrize(
    ("provider", "key", "value"),
    [
        ("CUDAExecutionProvider", "enable_cuda_graph", True),
        ("TensorrtExecutionProvider", "trt_cuda_graph_enable", "true"),
        ("ROCMExecutionProvider", "enable_hip_graph", 1),
        ("DmlExecutionProvider", "enable_graph_capture", "True"),
        ("WebGpuExecutionProvider", "enableGraphCapture", "1"),
        ("WebGpuExecutionProvider", "ep.webgpuexecutionprovider.enableGraphCapture", "1"),
    ],
)
def test_graph_capture_provider_option_is_rejected(output_directory, provider, key, value):
    message = f"Graph capture is not supported, got {key}={value}"
    with pytest.raises(InputError, match=message):
        ap.Session(output_directory, provider=provider, provider_options={key: value})
    with pytest.raises(InputError, match=message):
        ap.Session(output_directory, providers=[(provider, {key: value}), "CPUExecutionProvider"])


@pytest.mark.parametrize("key", ["ep.dml.enable_graph_capture", "ep.webgpuexecutionprovider.enableGraphCapture"])
def test_graph_capture_config_entry_is_rejected(output_directory, key):
    options = ort.SessionOptions()
    options.add_session_config_entry(key, "1")
    with pytest.raises(InputError, match=f"Graph capture is not supported, got {key}=1"):
        ap.Session(output_directory, options)


def test_only_an_enabled_graph_capture_option_is_rejected():
    disabled = {"enable_cuda_graph": "False", "enableGraphCapture": "0", "trt_fp16_enable": "1"}
    with pytest.raises(InputError, match="got enable_hip_graph=1"):
        check_no_graph_capture(disabled | {"enable_hip_graph": "1"})
