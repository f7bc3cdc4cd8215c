from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from autoparallel.sharding import parse_size
from autoparallel.sharding.sizes import evaluate, exact_quotient, is_at_most

INTEGER_FUNCTIONS = {"div": lambda a, b: int(a / b), "min": min, "max": max}
EXPRESSIONS = st.recursive(
    st.sampled_from(["a", "b", "0", "1", "2", "6"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(["({}+{})", "({}-{})", "{}*{}", "min({},{})", "max({},{})", "div({},3)"]),
        inner,
        inner,
    ),
    max_leaves=6,
)
POINTS = [{"a": a, "b": b} for a, b in product([0, 1, 2, 7], repeat=2)]


@given(EXPRESSIONS, EXPRESSIONS)
@settings(derandomize=True, max_examples=150, deadline=None)
def test_symbolic_results_hold_for_all_symbol_values(first, second):
    a, b = parse_size(first), parse_size(second)
    assert parse_size(str(a)) == a
    ratio = exact_quotient(a, b)
    for point in POINTS:
        x, y = eval(first, {**INTEGER_FUNCTIONS, **point}), eval(second, {**INTEGER_FUNCTIONS, **point})
        assert (evaluate(a, point), evaluate(b, point)) == (x, y)
        assert x <= y or not is_at_most(a, b)
        assert ratio is None or evaluate(ratio, point) * y == x
