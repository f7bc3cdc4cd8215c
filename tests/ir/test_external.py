"""Weights are read one chunk at a time, and the pages of finished chunks are released."""

import sys

import numpy as np
import onnx
import psutil
import pytest

import autoparallel as ap
from autoparallel.ir import external
from autoparallel.runtime import run_in_process
from tests.support.graphs import assert_same, make_random_feeds, parse_test_model, run_reference_model

CUBE = np.arange(6 * 10 * 40, dtype=np.int32).reshape(6, 10, 40)
VIEWS = [CUBE, CUBE[1:4], CUBE[:, 2:5], CUBE[..., 7:9], CUBE.T, CUBE[::-1], CUBE[:0], CUBE[:, :0], CUBE[0, 0, 0, ...]]


@pytest.mark.parametrize("limit", [4, 100, 2000, 10**6])
@pytest.mark.parametrize("view", [*VIEWS, np.broadcast_to(CUBE[0], CUBE.shape)], ids=lambda view: str(view.shape))
def test_chunks_concatenate_to_the_bytes_of_a_view(view, limit, monkeypatch):
    monkeypatch.setattr(external, "CHUNK_BYTES", limit)
    chunks = list(map(bytes, external.iter_chunks(view)))
    assert b"".join(chunks) == view.tobytes()
    assert max(map(len, chunks)) <= limit


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's mappings")
@pytest.mark.parametrize("data", [None, "m.data"])
def test_only_the_current_chunk_is_resident(tmp_path, data):
    def get_resident_bytes():
        return sum(entry.rss for entry in psutil.Process().memory_maps() if entry.path.startswith(str(tmp_path)))

    model = parse_test_model(
        "(float[1,4096] x, float[4096,2048] w) => (float[1,2048] y) { y = MatMul(x, w) }", w=np.ones((4096, 2048))
    )
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=bool(data), location=data)
    parts = ap.partition(tmp_path / "m.onnx", "4", shardings={"w": "_,tp"})
    assert get_resident_bytes() == 0
    peak_bytes = max(get_resident_bytes() for _ in parts[1].main.graph.initializers["w"].const_value.iter_chunks())
    assert 0 < peak_bytes <= 1.5 * external.CHUNK_BYTES
    assert get_resident_bytes() == 0


def test_shard_of_several_factors_is_written_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(external, "CHUNK_BYTES", 64)
    model = parse_test_model("(float[2,64] x, float[64,90] w) => (float[2,90] y) { y = MatMul(x, w) }")
    onnx.save(model, tmp_path / "m.onnx")
    ap.partition(tmp_path / "m.onnx", "2", shardings={"w": "_,3*5:tp*6"}).save(tmp_path / "out")
    assert_same(
        run_in_process(tmp_path / "out", make_random_feeds(model))["y"],
        run_reference_model(model, make_random_feeds(model))["y"],
    )
