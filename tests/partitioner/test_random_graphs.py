import pytest

from tests.support.random_families import make_mixed_case
from tests.support.random_graphs import make_random_case


@pytest.mark.parametrize("seed", range(32))
def test_random_graph_matches_reference(seed):
    case = make_random_case(seed)
    assert len(case.check()) > 1, case


@pytest.mark.parametrize("seed", range(15))
def test_random_graph_of_mixed_op_families_matches_reference(seed):
    case = make_mixed_case(seed)
    assert len(case.check()) > 1, case


@pytest.mark.parametrize("seed", range(6))
def test_random_graph_on_nccl_ops_matches_reference(seed):
    case = make_random_case(seed, meshes=["x=2,y=2", "pp=2,x=2", "pp=4"])
    assert len(case.check(["nccl"])) > 1, case


@pytest.mark.parametrize("seed", range(10))
def test_random_graph_with_float16_empty_inputs_and_zero_iterations_matches_reference(seed):
    case = (make_random_case if seed % 3 else make_mixed_case)(seed, edges=True)
    assert len(case.check()) > 1, case
