"""The manifest's formulas give the planner's prediction, at any sizes."""

import json
import random

import pytest

import autoparallel as ap
from autoparallel.errors import InputError, MemoryLimitError
from autoparallel.formats.manifest import Manifest
from autoparallel.planner.cost.memory import compute_footprints
from autoparallel.runtime.session.batch_splitting import needs_parts
from autoparallel.runtime.session.model import Model
from examples import transformer
from tests.support.graphs import make_random_feeds, parse_test_model

MLP = parse_test_model("""(float[b,n,32] x, float[32,128] w1, float[128,32] w2) => (float[b,n,32] y) {
    h = MatMul(x, w1)  g = Relu(h)  y = MatMul(g, w2) }""")
UNKNOWN_SHAPES = parse_test_model("""(float[b,n] x, int64[2] first, int64[1] second) => (float y) {
    i = Reshape(x, first)  f = Relu(i)  j = Reshape(f, second)  g = Exp(j)  y = ReduceSum<keepdims=0>(g) }""")


def save_and_read(parts, directory):
    parts.save(directory)
    return Manifest.read(directory, allow_training=True)


@pytest.mark.parametrize(
    ("model", "mesh", "options"),
    [
        (transformer.build(width=32), "2x2", {}),
        (MLP, "pp=2,dp=2", {"objective": "throughput"}),
        (UNKNOWN_SHAPES, "1", {}),
        (MLP, "pp=2,dp=2", {"train": "mse:y", "zero": 3}),
    ],
)
def test_formulas_match_the_planner(tmp_path, model, mesh, options):
    parts = ap.partition(model, mesh, memory_limit="1GiB", **options)
    profile, plan, generator = save_and_read(parts, tmp_path).memory, parts.context.plan, random.Random(0)
    for _ in range(8):
        sizes = {name: generator.randint(1, 2 ** generator.randint(1, 12)) for name in sorted(profile.input_symbols)}
        if "train" in options:
            count = generator.randint(1, 4)
            peaks = profile.predict_training_peaks(sizes, count)
        else:
            count = profile.batching.count_micro_batches(sizes) if profile.batching else 1
            peaks = profile.predict_inference_peaks(sizes)
        expected = compute_footprints(
            plan.sharded.with_sizes(plan.request.get_sizes(sizes)), plan.request.cluster, plan.stages, count
        )
        assert peaks == pytest.approx([footprint.peak for footprint in expected], rel=1e-9)


def test_profile_does_not_grow_with_the_layers(tmp_path):
    def count_formulas(layer_count):
        parts = ap.partition(transformer.build(width=32, layers=layer_count), "2", memory_limit="1GiB")
        return len(save_and_read(parts, tmp_path).memory.stages[0].activations)

    assert count_formulas(6) == count_formulas(3)


def test_plan_without_a_limit_has_no_profile(tmp_path):
    assert save_and_read(ap.partition(MLP, "2"), tmp_path).memory is None


@pytest.mark.parametrize(("mesh", "row_count"), [("1", 3), ("dp=2", 1), ("dp=2", 3), ("pp=2", 8)])
def test_planned_sizes_fit_the_tightest_limit(tmp_path, mesh, row_count):
    options = {
        "dims": {"b": row_count, "n": 512},
        "plan": "propagate",
        "shardings": {"x": "dp,_,_"} if "dp" in mesh else {},
    }
    limit = ap.partition(MLP, mesh, **options).summary.peak_bytes + 1
    model = Model(tmp_path, save_and_read(ap.partition(MLP, mesh, memory_limit=limit, **options), tmp_path))
    request = model.full_placement.io.split(make_random_feeds(MLP, b=row_count, n=512), None)
    assert not needs_parts(model, request)
    assert row_count > 1 or model.choose_placements(request) == model.replicas
    assert needs_parts(model, model.full_placement.io.split(make_random_feeds(MLP, b=4 * row_count, n=512), None))


@pytest.mark.parametrize(
    "selection",
    [
        "i = NonZero(x)  s = Transpose(i)",
        "m = Cast<to=9>(x)  i = Compress(x, m)  s = Unsqueeze(i, axes)",
        "i = Unique(x)  s = Unsqueeze(i, axes)",
        "stop = ReduceMax<keepdims=0>(x)  i = Range(zero, stop, one)  s = Unsqueeze(i, axes)",
    ],
)
def test_estimated_element_count_does_not_reject_request(tmp_path, selection):
    source = parse_test_model(f"""(float[n] x)
        => (float y) <int64[1] axes = {{1}}, float zero = {{0}}, float one = {{1}}> {{
        {selection}  f = Cast<to=1>(s)  h = Mul(f, x)  y = ReduceSum<keepdims=0>(h) }}""")
    model = Model(tmp_path, save_and_read(ap.partition(source, "1", memory_limit="4MiB", dims={"n": 16}), tmp_path))
    assert not needs_parts(model, model.full_placement.io.split(make_random_feeds(source, n=20_000), None))
    with pytest.raises(MemoryLimitError):
        needs_parts(model, model.full_placement.io.split(make_random_feeds(source, n=1_000_000), None))


def test_formula_with_an_unknown_symbol_is_reported_as_damage(tmp_path):
    document = json.loads(save_and_read(ap.partition(MLP, "1", memory_limit="1GiB"), tmp_path).to_json())
    document["memory"]["stages"][0]["inputs_and_outputs"] = {"b*m": 4}
    with pytest.raises(InputError, match="no input has the dim 'm'"):
        Manifest.from_json(json.dumps(document))
