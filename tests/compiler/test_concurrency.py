import json

import numpy as np
import pytest

import autoparallel as ap
from autoparallel.formats.manifest import Manifest
from examples import transformer
from tests.support.graphs import parse_test_model

ROWS = (
    "(float[B,64] a, float[64,64] w1, float[64,64] w2) => (float[B,64] o) {{ h = MatMul(a, w1) {} o = MatMul(g, w2) }}"
)


def compile_concurrency(model, mesh, directory, **options):
    ap.partition(parse_test_model(model) if isinstance(model, str) else model, mesh, **options).save(directory)
    return Manifest.read(directory).concurrency


@pytest.mark.parametrize(
    ("mesh", "axes", "restriction_count"),
    [("dp=2", ("dp",), 0), ("2x2", ("dp",), 1), ("tp=2", (), 1), ("pp=2,dp=2", ("dp",), 0)],
)
def test_transformer_has_replicas_along_dp(mesh, axes, restriction_count, tmp_path):
    concurrency = compile_concurrency(transformer.build(cache=True, width=32), mesh, tmp_path)
    assert (concurrency.batch, concurrency.dependent_rows, concurrency.replica_axes) == ("batch_size", None, axes)
    assert len(concurrency.obstacles) == restriction_count


@pytest.mark.parametrize(
    ("middle", "restriction"),
    [
        ("m = ReduceMean(h) g = Sub(h, m)", "AllReduce crosses the axis dp"),
        ("n = Shape<end=1>(h) f = Cast<to=1>(n) g = Div(h, f)", "takes the number of rows"),
        ("n = RandomNormalLike(h) g = Add(h, n)", "draws random numbers"),
    ],
)
def test_dependent_rows_prevent_replicas(middle, restriction, tmp_path):
    concurrency = compile_concurrency(ROWS.format(middle), "dp=2", tmp_path)
    assert concurrency.dependent_rows and not concurrency.replica_axes
    assert restriction in concurrency.obstacles[0]


def test_unused_axis_is_a_replica_axis(tmp_path):
    concurrency = compile_concurrency("(float[1] a) => (float[1] o) { o = Neg(a) }", "dp=2", tmp_path)
    assert concurrency.replica_axes == ("dp",) and concurrency.dependent_rows


def test_axis_that_shards_a_non_batch_dim_is_not_a_replica_axis(tmp_path):
    text = "(float[B,S] a) => (float[B,S] o) { o = Relu(a) }"
    concurrency = compile_concurrency(text, "x=2", tmp_path, shardings={"a": "_,x"}, plan="propagate")
    assert not concurrency.replica_axes and "split more of 'a' than its rows" in concurrency.obstacles[0]


def test_replica_takes_only_requests_that_fit_its_memory_limit(tmp_path):
    assert (
        compile_concurrency(ROWS.format("g = Relu(h)"), "dp=2", tmp_path, dims={"B": 8}, memory_limit="2MiB").most_rows
        == 4
    )
    with ap.Session(tmp_path) as session:
        placements = [session._build_job(None, {"a": np.ones((n, 64), "f4")}, (), None).placements for n in (5, 1000)]
    assert [[placement.ranks for placement in step_placements] for step_placements in placements] == [
        [(0,), (1,)],
        [(0, 1)],
    ]


def test_output_without_concurrency_proof_runs_on_all_ranks_and_warns(tmp_path):
    compile_concurrency(ROWS.format("g = Relu(h)"), "dp=2", tmp_path)
    document = json.loads((tmp_path / "manifest.json").read_text())
    del document["concurrency"], document["description"]
    (tmp_path / "manifest.json").write_text(json.dumps(document))
    with pytest.warns(UserWarning, match="not merged.*earlier release"), ap.Session(tmp_path, max_batch=4) as session:
        assert session._model.replicas == [session._model.full_placement]
        with pytest.raises(ap.AutoParallelError, match="without the model's metadata"):
            session.get_modelmeta()
