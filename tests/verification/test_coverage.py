"""`verify` reports OK only for what its inputs cover."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import autoparallel as ap
from autoparallel.cli.verify import verify as command
from autoparallel.errors import InputError
from autoparallel.verification import reference
from autoparallel.verification.cases import Case, CaseGenerator
from autoparallel.verification.coverage import Coverage
from autoparallel.verification.instrumented_copies import ReferenceModel
from autoparallel.verification.nondeterminism import mark_nondeterministic
from autoparallel.verification.tolerance import ErrorBound
from tests.support.graphs import make_random_feeds, parse_test_model

BRANCHES = """o = If(c) <then_branch = yes () => (float[B,16] p) { p = MatMul(a, w) },
    else_branch = no () => (float[B,16] q) { q = Relu(a) }>"""
CONDITIONS = {
    "a sample rate": "k = Constant<value_int = 16000>()  c = Equal(rate, k)",
    "two settings": "k = Constant<value_int = 44>()  e = Equal(rate, k)  g = Less(mode, zero)  c = And(e, g)",
    "a long input": "k = Constant<value_int = 40>()  s = Shape(a)  b = Gather(s, zero)  c = Greater(b, k)",
    "large numbers": "k = Constant<value_float = -50.0>()  m = ReduceMin<keepdims = 0>(a)  c = Less(m, k)",
}
NEVER = "s = Mul(rate, rate)  c = Less(s, zero)"


def build_if_model(condition):
    inputs = "float[B,16] a, int64 rate, int64 mode, float[16,16] w"
    return parse_test_model(f"({inputs}) => (float[B,16] o) <int64 zero = {{0}}> {{ {condition}  {BRANCHES} }}")


def search_coverage(model, directory):
    coverage = Coverage(ReferenceModel(model, (), directory))
    generator = CaseGenerator(reference.read_graph(model), reference.start_session(model), {}, 0)
    return coverage, generator.generate(), coverage.extend_cases(generator.generate(), generator)


@pytest.mark.parametrize("condition", CONDITIONS)
def test_search_finds_inputs_for_branch(condition, tmp_path):
    coverage, standard, extended = search_coverage(build_if_model(CONDITIONS[condition]), tmp_path)
    assert [body.name for body in coverage.find_reached(standard)] == ["else_branch"]
    assert len(coverage.find_reached(extended)) == 2


def test_search_covers_bodies_in_loops_and_scans(tmp_path):
    inner = "k = Constant<value_int = 20>()  c = Greater(i, k)"
    branches = BRANCHES.replace("o = If", "t = If")
    text = f"""(float[B,16] a, int64 n, float[3,2] rows, float[16,16] w) => (float[B,16] o, float[3,2] all) {{
        o = Loop(n, "", a) <body = step (int64 i, bool go, float[B,16] h) => (bool on, float[B,16] t) {{
            on = Identity(go)  {inner}  {branches} }}>
        all = Scan(rows) <num_scan_inputs = 1, body = each (float[2] r) => (float[2] s) {{ s = Neg(r) }}> }}"""
    coverage, standard, extended = search_coverage(parse_test_model(text), tmp_path)
    assert (len(coverage.bodies), len(coverage.find_reached(standard)), len(coverage.find_reached(extended))) == (
        4,
        3,
        4,
    )


def test_search_overrides_default_to_reach_branch(tmp_path):
    model = build_if_model(CONDITIONS["a sample rate"])
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(8000), "rate"))
    coverage, standard, extended = search_coverage(model, tmp_path)
    assert (len(coverage.find_reached(standard)), len(coverage.find_reached(extended))) == (1, 2)


def test_branch_with_only_nan_results_is_searched_again(tmp_path):
    branches = BRANCHES.replace("p = MatMul(a, w)", "d = Sub(a, k)  l = Log(d)  p = MatMul(l, w)")
    model = parse_test_model(
        f"(float[B,16] a, bool c, float[16,16] w) => (float[B,16] o) <float k = {{20}}> {{ {branches} }}"
    )
    coverage, standard, extended = search_coverage(model, tmp_path)
    assert (len(coverage.find_reached(standard)), len(coverage.find_reached(extended))) == (1, 2)


def test_a_copy_that_does_not_load_leaves_the_branches_unreached(tmp_path, monkeypatch):
    def fail_to_start(*_):
        raise InputError("too large")

    monkeypatch.setattr(ReferenceModel, "start", fail_to_start)
    coverage, _, extended = search_coverage(build_if_model(CONDITIONS["a sample rate"]), tmp_path)
    assert (coverage.find_reached(extended), coverage.failure) == (set(), "too large")


def test_statically_unreachable_branch_is_not_searched(tmp_path):
    coverage, *_ = search_coverage(build_if_model("c = Equal(zero, zero)"), tmp_path)
    assert [body.name for body in coverage.bodies] == ["then_branch"]


def test_unreached_branch_is_inconclusive_only_for_generated_inputs(tmp_path):
    onnx.save(model := build_if_model(NEVER), tmp_path / "model.onnx")
    ap.partition(model, 2).save(tmp_path / "out")
    result = CliRunner().invoke(command, [str(tmp_path / "model.onnx"), str(tmp_path / "out")])
    assert result.exit_code == 1
    assert "inconclusive: no case reaches main > If 'o' > then_branch" in result.output
    report = ap.verify(model, tmp_path / "out", inputs=make_random_feeds(model, B=2))
    assert (report.ok, report.unreached) == (True, ("main > If 'o' > then_branch",))


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ("d = Sub(a, k)  l = Log(d)", "ok"),
        ("d = Abs(a)  e = Add(d, k)  n = Neg(e)  l = Log(n)", "inconclusive"),
        ("l = Slice(a, zero, zero, zero)", "inconclusive"),
        ("d = Sub(a, a)  l = Relu(d)", "inconclusive"),
    ],
    ids=["numbers are found", "always NaN", "always empty", "always zero"],
)
def test_output_without_finite_nonzero_values_is_inconclusive(body, verdict, tmp_path):
    constants = "<float k = {20}, int64[1] zero = {0}>"
    model = parse_test_model(
        f"(float[B,16] a, float[16,16] w) => (float[?,16] o) {constants} {{ {body}  o = MatMul(l, w) }}"
    )
    ap.partition(model, 2).save(tmp_path)
    assert ap.verify(model, tmp_path).verdict == verdict


def test_every_rank_gets_rows(tmp_path):
    model = parse_test_model("(float[B,4] a, float[4,4] w) => (float[B,4] o) { o = MatMul(a, w) }")
    ap.partition(model, "dp=5").save(tmp_path)
    report = ap.verify(model, tmp_path, threads=1)
    assert (report.ok, report.idle_axes, "B=6" in report.cases) == (True, (), True)


def test_rows_of_a_table_that_no_input_reads_are_compared(tmp_path):
    text = "(int64[1] i, float[999,4] w) => (float[1,4] o) { o = Gather(w, i) }"
    table = np.arange(999 * 4).reshape(999, 4)
    ap.partition(parse_test_model(text, w=np.where(table == 3000, 0, table)), 2, shardings={"w": "tp,_"}).save(tmp_path)
    report = ap.verify(parse_test_model(text, w=table), tmp_path)
    assert (report.verdict, report.wrong_weights, report.errors) == ("failed", ("'w' on rank 1",), {"o": 0})


def test_uninitialized_output_is_nondeterministic_in_every_case():
    runs = iter([0, 7, 0, 0])
    cases = [Case(label, {}, {"cache": np.zeros(1), "logits": np.ones(1)}) for label in "ab"]
    bounds = dict.fromkeys(["cache", "logits"], ErrorBound())

    def run(inputs):
        return {"cache": np.full(1, float(next(runs))), "logits": np.ones(1)}

    assert [list(case.nondeterministic) for case in mark_nondeterministic(cases, run, bounds, bounds)] == [
        ["cache"]
    ] * 2


def test_deep_graph_escape_codes_and_big_endian_input(tmp_path):
    chain = " ".join(f"h{k + 1} = Identity(h{k})" for k in range(1500))
    model = parse_test_model(f"(float[B,4] h0, float[4,4] w) => (float[B,4] o) {{ {chain}  o = MatMul(h1500, w) }}")
    model.graph.output[0].name = model.graph.node[-1].output[0] = "\x1b[2Jo"
    ap.partition(model, 2).save(tmp_path)
    report = ap.verify(model, tmp_path, dims={"B": 2})
    assert report.ok and "\x1b" not in str(report)
    assert ap.verify(model, tmp_path, inputs={"h0": np.ones((2, 4), ">f4")}).ok


def test_a_case_that_breaks_an_assumption_is_listed(tmp_path):
    model = parse_test_model(
        """(int64 n, float[B,8] a) => (int64[3] s) {
        last, trace = Loop(n, "", a) <body = step (int64 i, bool go, float[B,8] h)
            => (bool on, float[B,8] t, float[B,8] u) { on = Identity(go)  t = Tanh(h)  u = Neg(t) }>
        s = Shape(trace) }"""
    )
    ap.partition(model, 2).save(tmp_path)
    report = ap.verify(model, tmp_path, dims={"B": 3})
    assert (report.ok, report.unsupported) == (True, ("B=3 n=0",))
