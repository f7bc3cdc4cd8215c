"""Selection of the trained weights, and its report in the summary."""

import numpy as np
import pytest

import autoparallel as ap
from autoparallel.errors import InputError
from tests.support.graphs import parse_test_model
from tests.support.training import assert_trains_like_pytorch, create_mlp_task

ANGLES = np.arange(6)[:, None] * 0.7 ** np.arange(8)
ARITHMETIC = "constants of the arithmetic"
PLACEHOLDERS = "placeholders for a norm's absent scale or bias"
CAUSAL = np.tril(np.ones((6, 8)))


def get_training_summary(model, **options):
    return ap.partition(model, 1, train="mse:y", plan_only=True, **options).summary.training


def get_frozen_reasons(model, **options):
    return {name: kind for kind, group in get_training_summary(model, **options).frozen.items() for name in group.names}


def create_model(declarations, body, **values):
    """Return a model in which `body` follows the linear layer `h`."""
    return parse_test_model(
        f"(float[B,6,8] x, float[8,8] w, {declarations}) => (float[B,6,8] y) {{ h = MatMul(x, w)  {body} }}", **values
    )


@pytest.mark.parametrize(
    ("declarations", "body", "values", "kind"),
    [
        ("float[6,8] wm", "y = Mul(h, wm)", {"wm": CAUSAL}, "masks"),
        ("float[6,8] wm", "a = Add(h, wm)  y = Softmax(a)", {"wm": (CAUSAL - 1) * 1e4}, "masks"),
        ("float[8] wm", "a = Add(h, wm)  y = Softmax(a)", {"wm": [0] * 7 + [-np.inf]}, "masks"),
        (
            "float[6,8] wc, float[6,8] ws",
            "a = Mul(h, wc)  b = Mul(h, ws)  y = Add(a, b)",
            {"wc": np.cos(ANGLES), "ws": np.sin(ANGLES)},
            "tables of rotations or positions",
        ),
        (
            "float[8] wf",
            "a = Mul(x, wf)  c = Cos(a)  y = Mul(h, c)",
            {"wf": ANGLES[1]},
            "tables of rotations or positions",
        ),
        ("float wk", "y = Mul(h, wk)", {"wk": 8**0.5}, ARITHMETIC),
        ("float wk", "a = Mul(h, wk)  s = Sigmoid(a)  y = Mul(h, s)", {"wk": 1.702}, ARITHMETIC),
        (
            "float wk",
            "t = Transpose<perm=[0,2,1]>(h)  s = MatMul(h, t)  a = Div(s, wk)  y = MatMul(a, h)",
            {"wk": 3},
            ARITHMETIC,
        ),
        ("float[1] wk", "c = Equal(x, wk)  a = Mul(h, wk)  y = Where(c, a, h)", {"wk": [0]}, ARITHMETIC),
        ("float[8] wm, float[8] wd", "a = Sub(h, wm)  y = Div(a, wd)", {"wm": ANGLES[1], "wd": ANGLES[2]}, ARITHMETIC),
        (
            "float[8] w1, float[8] wg, float[8] wb",
            "n = LayerNormalization(h, w1)  a = Mul(n, wg)  y = Add(a, wb)",
            {"w1": np.ones(8)},
            PLACEHOLDERS,
        ),
        (
            "float[6] wg, float[6] wb, float[6] wmean, float[6] wvar",
            "y = BatchNormalization(h, wg, wb, wmean, wvar)",
            {"wmean": np.arange(6), "wvar": np.arange(1, 7)},
            "running statistics",
        ),
        (
            "float[8] w1, float[8] wg",
            "n = LayerNormalization(h, w1)  y = Mul(n, wg)",
            {"w1": np.ones(8)},
            PLACEHOLDERS,
        ),
        ("float w1", "s = Shape<start=2>(h)  e = Expand(w1, s)  y = LayerNormalization(h, e)", {"w1": 1}, PLACEHOLDERS),
        ("float w0", "s = Shape(h)  e = Expand(w0, s)  r = MatMul(e, w)  y = Add(h, r)", {"w0": 0}, ARITHMETIC),
        (
            "float[1] w0",
            "f = Flatten<axis=2>(h)  g = Gemm(f, w, w0)  s = Shape(h)  y = Reshape(g, s)",
            {"w0": [0]},
            ARITHMETIC,
        ),
        ("float[1] we", "a = Abs(h)  b = Add(a, we)  y = Sqrt(b)", {"we": [1e-5]}, ARITHMETIC),
        ("float[1] wk", "a = Add(h, wk)  r = Relu(a)  y = Mul(h, r)", {"wk": [3]}, ARITHMETIC),
        ("float[1] wk", "a = Mul(x, wk)  y = MatMul(a, w)", {"wk": [1 / 255]}, ARITHMETIC),
        ("float[8] wb, float[6,8] wp, float[1] wa", "a = Add(h, wb)  b = Add(a, wp)  y = PRelu(b, wa)", {}, None),
    ],
)
def test_constants_are_frozen(declarations, body, values, kind):
    assert get_frozen_reasons(create_model(declarations, body, **values)) == dict.fromkeys(values, kind)


INTEGER_PRODUCT = "q, s, z = DynamicQuantizeLinear(h)  i = MatMulInteger(q, wq, z)  f = Cast<to=1>(i)"


@pytest.mark.parametrize(
    "body",
    [
        f"{INTEGER_PRODUCT}  both = Mul(s, ws)  o = Mul(f, both)",
        f"{INTEGER_PRODUCT}  a = Mul(f, ws)  o = Mul(a, s)",
        "f = Cast<to=1>(wq)  d = Mul(f, ws)  o = MatMul(h, d)",
    ],
)
def test_dequantization_scale_is_frozen_and_later_gain_is_trained(body):
    frozen = get_frozen_reasons(create_model("int8[8,8] wq, float[8] ws, float[8] wg", f"{body}  y = Mul(o, wg)"))
    assert frozen["ws"] == "quantization scales"
    assert "wg" not in frozen


def test_binary_bias_is_not_a_mask():
    assert not get_frozen_reasons(create_model("float[8] wb", "y = Add(h, wb)", wb=[0] * 4 + [1] * 4))


def test_trainable_replaces_default_selection():
    model = create_model("float wk", "y = Mul(h, wk)")
    assert get_training_summary(model, trainable="wk").trained.names == ["wk"]
    assert get_frozen_reasons(model, trainable="wk") == {"w": "not named by --trainable"}


def test_freeze_overrides_trainable_and_disables_decay():
    frozen = ["wb0", "wb1", "wu0"]
    options = {"trainable": ["wu*", "wd?"], "freeze": "wu0", "optimizer": "adamw"}
    summary = str(
        assert_trains_like_pytorch(create_mlp_task(), frozen=frozen, settings={"weight_decay": 1}, **options).summary
    )
    assert "'wd0', 'wu1' and 1 more, 3,072 numbers" in summary
    assert "frozen by --freeze: 'wu0', 1,024 numbers" in summary


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"freeze": "wu"}, "--freeze 'wu' matches no float weight. Did you mean 'wu0'"),
        ({"trainable": "x*"}, "--trainable 'x\\*' matches no float weight"),
        ({"freeze": "*"}, "no weight to train"),
    ],
)
def test_empty_selection_is_rejected(options, error):
    with pytest.raises(InputError, match=error):
        create_mlp_task(1).partition(**options)


def test_weight_used_only_in_condition_is_frozen():
    model = create_model("float[8,8] wt", "t = MatMul(x, wt)  c = Greater(h, t)  y = Where(c, h, x)")
    assert get_frozen_reasons(model) == {"wt": "not on the way to the loss"}


@pytest.mark.parametrize(
    ("declarations", "body", "value"),
    [
        ("float[1] wp", "g = Mul(wp, h)  y = Add(x, g)", [0.1]),
        ("float wp", "g = Mul(wp, h)  y = Add(x, g)", 0),
        ("float[1] wp, float w1", "c = Sub(w1, wp)  a = Mul(wp, h)  b = Mul(c, x)  y = Add(a, b)", [0.3]),
        ("float[1] wp, float[8] wv", "a = Mul(x, wv)  g = Mul(wp, a)  y = Add(h, g)", [0]),
        ("float wp, float w1", "c = Sub(w1, wp)  a = Mul(wp, h)  b = Mul(c, x)  y = Add(a, b)", 0.3),
        ("float[1] wp, float w1", "c = Add(w1, wp)  y = Mul(c, h)", [0]),
        ("float wp, float w1", "c = Clip(wp, w1)  e = Exp(c)  y = Mul(h, e)", 2),
        ("float[1] wp", "a = Abs(wp)  y = Div(h, a)", [0.3]),
        ("float[1] wp", "g = Mul(wp, x)  y = Add(g, h)", [0.5]),
        ("float[1] wp", "y = Add(h, wp)", [0]),
        (
            "float[1] wp",
            """t = Transpose<perm=[0,2,1]>(h)  s = MatMul(h, t)  p = Softmax(s)  a = MatMul(p, h)
            g = Mul(wp, a)  y = Add(x, g)""",
            [0.1],
        ),
        ("float wp", "e = Exp(wp)  y = Mul(h, e)", 2),
        ("float[6,8] wp", "y = Sub(h, wp)", ANGLES + 1),
        ("float[8,8] wp", "y = MatMul(h, wp)", np.eye(8)),
        ("float16[8,8] wp", "c = Cast<to=1>(wp)  t = Transpose(c)  y = MatMul(h, t)", np.eye(8)),
        ("float[8] wp", "y = LayerNormalization(h, wp)", np.ones(8)),
    ],
)
def test_parameter_is_trained_whatever_its_initial_value(declarations, body, value):
    assert "wp" in get_training_summary(create_model(declarations, body, wp=value, w1=1)).trained.names


def test_constant_nodes_are_placeholders_beside_initializers():
    body = "ones = Constant<value=float[8] {1,1,1,1,1,1,1,1}>()  n = LayerNormalization(h, ones)  y = Add(n, wb)"
    assert list(get_frozen_reasons(create_model("float[8] wb", body))) == ["ones"]


@pytest.mark.parametrize(
    ("declarations", "body", "value"),
    [
        ("float wp", "y = Mul(h, wp)", 0.7),
        ("float[1] wp", "y = Add(h, wp)", [0.7]),
        ("float[8,8] wp", "y = MatMul(h, wp)", np.tri(8)),
    ],
)
def test_ambiguous_weight_requires_flag(declarations, body, value):
    model = create_model(declarations, body, wp=value)
    with pytest.raises(InputError, match="Give --parameter wp to train it, or --freeze wp"):
        get_training_summary(model)
    assert get_training_summary(model, parameters="wp").trained.names == ["w", "wp"]
    assert get_training_summary(model, freeze="wp").trained.names == ["w"]


@pytest.mark.parametrize("coefficient", ["float half = {0.5}", "float[1] half = {0.5}"])
def test_coefficient_of_a_loss_term_is_constant(coefficient):
    model = parse_test_model(f"""(float[B,8] x, float[8,8] w, float[1] wgate) => (float loss) <{coefficient}> {{
        h = MatMul(x, w)  g = Mul(wgate, h)  y = Add(x, g)  q = Mul(y, y)  s = Mul(half, q)
        loss = ReduceMean<keepdims=0>(s) }}""")
    assert ap.partition(model, 1, train="loss", plan_only=True).summary.training.trained.names == ["w", "wgate"]


def test_offset_of_rank_zero_is_trained_in_a_pytorch_export():
    model = create_model("float wp", "y = Add(h, wp)", wp=0)
    assert get_frozen_reasons(model) == {"wp": ARITHMETIC}
    model.producer_name = "pytorch"
    assert not get_frozen_reasons(model)
