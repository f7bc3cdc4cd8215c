import pytest

import autoparallel as ap
from autoparallel.compiler import pass_manager
from tests.support.graphs import parse_test_model

MODEL = "(float[4] a) => (float[4] o) { h = Identity(a)  o = Neg(h) }"


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    monkeypatch.setattr(pass_manager, "_PASSES", {name: type(ap.new_pass(name)) for name in INSTALLED})

    @ap.register_pass("drop_identity")
    class DropIdentity(ap.Pass):
        works_on, requires = "source", ("fold_shapes",)

        def run(self, program):
            node = program.model.graph[0]
            node.outputs[0].replace_all_uses_with(node.inputs[0])
            node.graph.remove(node, safe=True)
            return True


INSTALLED = pass_manager.load_entry_points().select(group=pass_manager.ENTRY_POINTS).names


def test_user_pass_runs_after_default_passes():
    parts = ap.partition(parse_test_model(MODEL), 2, passes=["drop_identity"], no_passes=["cancel_collectives"])
    assert "Identity" not in str(parts)
    assert parts.applied_passes.index("fold_shapes") < parts.applied_passes.index("drop_identity")
    assert "cancel_collectives" not in parts.applied_passes


def test_requested_default_pass_runs_again_after_user_pass():
    parts = ap.partition(parse_test_model(MODEL), 2, passes=["drop_identity", "fold_shapes"])
    assert parts.applied_passes[:4] == ["fold_shapes", "split_projections", "drop_identity", "fold_shapes"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"passes": ["drop_identity"], "no_passes": ["fold_shapes"]}, "drop_identity requires fold_shapes"),
        ({"passes": ["drop_identity"], "shardings": {"h": "tp"}}, "drop_identity, the annotated value 'h' is gone"),
        ({"passes": ["fold_shape"]}, "no pass 'fold_shape'. Did you mean 'fold_shapes'"),
        ({"no_passes": ["x"]}, "no pass 'x'. Valid names: "),
        ({"passes": ["fold_shapes"], "no_passes": ["fold_shapes"]}, "both requested and disabled"),
    ],
)
def test_pass_that_cannot_run_raises(options, cause):
    with pytest.raises(ap.AutoParallelError, match=cause):
        ap.partition(parse_test_model(MODEL), 2, **options)


def test_rank_pass_rejects_source_program():
    with pytest.raises(ap.AutoParallelError, match="remove_dead_nodes works on the rank programs"):
        ap.PassManager([ap.new_pass("remove_dead_nodes")]).apply(ap.load(parse_test_model(MODEL)))
