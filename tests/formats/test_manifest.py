import json

import pytest

from autoparallel.errors import InputError
from autoparallel.formats.manifest import Manifest
from tests.support.manifests import FILES, MANIFEST


@pytest.fixture
def directory(tmp_path):
    for name in FILES:
        (tmp_path / name).touch()
    (tmp_path / "manifest.json").write_text(MANIFEST.to_json())
    return tmp_path


def test_manifest_round_trip(directory):
    assert Manifest.read(directory) == MANIFEST
    assert json.loads(MANIFEST.to_json())["format_version"] == 3


@pytest.mark.parametrize("name", ["manifest.json", "rank1.startup.onnx", "weights.data"])
def test_missing_file_is_named(directory, name):
    (directory / name).unlink()
    with pytest.raises(InputError, match=name):
        Manifest.read(directory)


@pytest.mark.parametrize("content", [b"", b"[]", b"{}", b"\xff\xfe\x00", MANIFEST.to_json()[:90].encode()])
def test_damaged_manifest_is_rejected(directory, content):
    (directory / "manifest.json").write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        Manifest.read(directory)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 4}, "format version 4"),
        ({"files": {"../weights.data": {"bytes": 0, "crc32": 0, "ranks": []}}}, "outside the directory"),
        ({"files": {"/weights.data": {"bytes": 0, "crc32": 0, "ranks": []}}}, "outside the directory"),
        ({"mesh": "tp=1"}, "a rank that the mesh"),
        ({"mesh": "tp=3"}, "rank2.onnx is missing"),
        ({"inputs": [{"name": "x"}]}, "missing required field `dtype`"),
        ({"inputs": []}, "no input has the dim 'B'"),
        ({"format_version": True}, "format_version must be a positive integer, got True"),
        ({"states": [{"input": "x", "output": "y", "shape": None, "batch_axis": 2, "growing_axes": []}]}, "state 'x'"),
        ({"plan": 3}, "got `int`.*plan"),
    ],
)
def test_invalid_entry_is_rejected(directory, change, message):
    (directory / "manifest.json").write_text(json.dumps(json.loads(MANIFEST.to_json()) | change))
    with pytest.raises(InputError, match=message):
        Manifest.read(directory)
