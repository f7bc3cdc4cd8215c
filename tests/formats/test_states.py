"""The compiler records a StateSpec for each state, and a manifest of an earlier release gets them when it is read."""

import json

import autoparallel as ap
from autoparallel.formats.directory_snapshot import compute_fingerprint
from autoparallel.formats.manifest import Manifest
from autoparallel.formats.states import StateSpec
from tests.support.graphs import parse_test_model
from tests.support.ragged_decoder import build_ragged_decoder

MODEL = parse_test_model("""(float[B,1,4] x, float[P,B,D] cache, float[B,1,4] sum) =>
    (float[T,B,4] o, float[T,B,D] next_cache, float[B,1,4] next_sum) {
    key = Transpose<perm=[1,0,2]>(x)  next_cache = Concat<axis=0>(cache, key)  o = Neg(next_cache)
    next_sum = Add(sum, x) }""")
CACHE = StateSpec("cache", "next_cache", ("P", "B", 4), batch_axis=1, growing_axes=(0,))
SUM = StateSpec("sum", "next_sum", ("B", 1, 4), batch_axis=0, growing_axes=())


def compile_manifest(directory, model, **options):
    ap.partition(model, "1", **options).save(directory)
    return Manifest.read(directory)


def test_cache_is_recorded_and_any_other_pair_can_be_described(tmp_path):
    manifest = compile_manifest(tmp_path, MODEL)
    assert manifest.states == (CACHE,)
    assert manifest.get_state_specs({"sum": "next_sum", "cache": "next_cache"}) == (CACHE, SUM)


def test_declared_tie_is_recorded(tmp_path):
    assert compile_manifest(tmp_path, MODEL, ties={"next_sum": "sum"}).states == (CACHE, SUM)


def test_migration_recovers_the_states_of_a_ragged_decoder(tmp_path):
    manifest = compile_manifest(tmp_path, build_ragged_decoder())
    assert [(state.storage, state.growing_axes) for state in manifest.states] == [("ragged", (2,))] * 2
    document = json.loads(manifest.to_json())
    del document["states"]
    assert Manifest.from_json(json.dumps(document)) == manifest


def test_migrated_fingerprint_does_not_depend_on_the_plan_file(tmp_path):
    """A remote host has the manifest, but not `plan.json`."""
    document = json.loads(compile_manifest(tmp_path, MODEL).to_json())
    del document["description"]["initializer_names"]
    (tmp_path / "manifest.json").write_text(json.dumps(document))
    local = Manifest.read(tmp_path)
    (tmp_path / "plan.json").unlink()
    assert compute_fingerprint(Manifest.read(tmp_path, False)) == compute_fingerprint(local)
