import random

from autoparallel.ir.inference import registry
from autoparallel.ops.slicing import infer_pad_shapes
from autoparallel.sharding.sizes import maximum
from scripts.checks.shapes import SOUND_RESULTS, check_sample
from tests.support.onnx_cases import Sample, load_project_samples

PAD = Sample.parse("(float[2,3] a) => (float[2,6] o) <int64[4] p = {0,1,0,2}> { o = Pad(a, p) }")


def test_inferred_shapes_of_sampled_ops_match_onnx_runtime():
    results = [
        result for sample in random.Random(0).sample(load_project_samples(), 25) for result in check_sample(sample, 1)
    ]
    assert [result for result in results if result not in SOUND_RESULTS] == []
    assert results.count("correct") > 100


def test_computed_sizes_are_correct_when_split():
    assert set(check_sample(PAD, 3, split=True)) == {"correct"}


def test_shape_error_for_empty_dim_is_detected(monkeypatch):
    monkeypatch.setitem(
        registry._SHAPES.entries, ("", "Pad"), lambda op: [tuple(maximum(n, 1) for n in infer_pad_shapes(op)[0])]
    )
    assert any("has the shape" in result for result in check_sample(PAD, 3))
