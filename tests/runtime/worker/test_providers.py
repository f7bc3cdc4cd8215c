import os
from importlib import metadata

import onnxruntime as ort
import pytest

from autoparallel.errors import AutoParallelError, InputError
from autoparallel.runtime.worker import providers
from autoparallel.runtime.worker.ort_sessions import OrtSessionFactory
from autoparallel.runtime.worker.providers import CPU, CUDA, TENSORRT, find_provider


@pytest.fixture
def requested_providers(monkeypatch):
    """Simulate a CUDA build on a host without a GPU. Return the list of providers that sessions request."""
    requests, open_session = [], ort.InferenceSession

    def open_without_gpu(source, options, provider_list, **keywords):
        requests.extend(provider_list)
        os.write(2, b"\x1b[1;31mlibcudnn.so.9: cannot open shared object file\x1b[m\n")
        return open_session(source, options, [CPU])

    monkeypatch.setattr(ort, "InferenceSession", open_without_gpu)
    monkeypatch.setattr(ort, "preload_dlls", lambda: requests.append("pip's libraries"))
    monkeypatch.setattr(providers, "_get_builtin_providers", lambda: [TENSORRT, CUDA, CPU])
    return requests


def test_short_provider_names_and_missing_provider():
    assert find_provider(" cpu", {}).name == find_provider(CPU, {}).name == CPU
    with pytest.raises(InputError, match=r"no provider 'quantum' here, only .*CPUExecutionProvider"):
        find_provider("quantum", {})


def test_invalid_plugin_file_is_rejected(tmp_path):
    (tmp_path / "provider.so").write_text("no library")
    with pytest.raises(InputError, match=r"cannot load the provider .*provider\.so"):
        find_provider(str(tmp_path / "provider.so"), {})


@pytest.mark.parametrize(
    ("visible", "options", "device"), [("4,5", {}, "1"), ("7", {}, "0"), ("7", {"device_id": "2"}, "2")]
)
def test_a_rank_takes_a_device_among_the_visible_ones(requested_providers, monkeypatch, visible, options, device):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert find_provider("cuda", options, local_rank=3).options == {"device_id": device}


def test_a_provider_that_does_not_start_gives_its_reason(requested_providers, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with pytest.raises(AutoParallelError, match=r"does not start\.\nlibcudnn\.so\.9: cannot open shared object file$"):
        OrtSessionFactory().select_provider(find_provider("tensorrt", {"trt_fp16_enable": "1"}, local_rank=1))
    device_option = {"device_id": "1"}
    assert requested_providers == [
        "pip's libraries",
        (TENSORRT, {**device_option, "trt_fp16_enable": "1"}),
        (CUDA, device_option),
    ]


def test_overwritten_gpu_build_is_reported_with_a_hint(monkeypatch):
    monkeypatch.setattr(providers, "_get_builtin_providers", lambda: [CPU])
    monkeypatch.setattr(metadata, "distributions", lambda name: [name])
    with pytest.raises(InputError, match=r"(?s)has overwritten onnxruntime-gpu.*pip uninstall -y onnxruntime "):
        find_provider("cuda", {})
