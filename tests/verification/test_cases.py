import numpy as np
import onnx
import pytest

from autoparallel.errors import InputError
from autoparallel.verification import reference
from autoparallel.verification.cases import SIZES, CaseGenerator
from examples.transformer import build
from tests.verification.models import parse_model


def generate_cases(model, dims=None, seed=0):
    generator = CaseGenerator(reference.read_graph(model), reference.start_session(model), dims or {}, seed)
    return generator.generate(), generator.rejected


def generate_inputs(model, **options):
    cases, rejected = generate_cases(model, **options)
    assert not rejected
    return [case.inputs for case in cases]


def build_decoder(total="past_sequence_length + sequence_length", **options):
    model = build(layers=1, width=16, cache=True, **options)
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = total
    return model


@pytest.mark.parametrize(
    ("total", "rotary"),
    [
        ("past_sequence_length + sequence_length", False),
        ("past_sequence_length + 1", True),
        ("total", False),
        ("", True),
    ],
)
def test_mask_covers_cache_and_new_tokens_for_any_dim_name(total, rotary):
    sizes = set()
    for inputs in generate_inputs(build_decoder(total, rotary=rotary)):
        (batch, length), past = inputs["input_ids"].shape, inputs["past_key_values.0.key"].shape[2]
        assert inputs["attention_mask"].shape == (batch, past + length)
        sizes.add((batch, length, past))
    assert sizes == {(item.batch, item.length, item.past) for item in SIZES}
    assert {1, 3} <= {batch for batch, _, _ in sizes} and 0 in {past for _, _, past in sizes}


def test_tokens_span_their_table_and_masks_pad_rows_unequally():
    inputs = max(generate_inputs(build_decoder()), key=lambda item: item["input_ids"].size)
    assert 200 < inputs["input_ids"].max() < 251
    assert set(inputs["attention_mask"].flat) == {0, 1}
    assert len(set(inputs["attention_mask"].sum(axis=1))) > 1


def test_indices_fit_the_smallest_table_behind_casts_and_transposes():
    model = parse_model(
        """(int32[b, s] mask) => (float[b, s, 4] y) {
            wide = Cast <to = 7> (mask)  table = Transpose(small)
            p = Gather(large, mask)  q = Gather(table, wide)  y = Add(p, q) }""",
        large=(50, 4),
        small=(4, 7),
    )
    assert {int(index) for inputs in generate_inputs(model) for index in inputs["mask"].flat} == set(range(7))


def test_fused_attention_gets_head_size_and_rejected_sizes_are_reported():
    model = parse_model(
        """(float[b, s, 48] q, float[b, s, 24] k, int64[b, all] m, float[b, 1, old, d] pk, float[b, 1, old, d] pv)
        => (float[b, s, 48] y) <int64[1] last = {1}, int64 one = {1}> {
            kept = ReduceSum <keepdims = 0> (m, last)  ends = Sub(kept, one)  ends32 = Cast <to = 6> (ends)
            shape = Shape(m)  total = Gather(shape, one)  total32 = Cast <to = 6> (total)
            a, nk, nv = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1>
                (q, k, k, pk, pv, ends32, total32)
            y = Mul(a, w) }""",
        w=(1, 48),
    )
    cases, rejected = generate_cases(model)
    assert {case.inputs["pk"].shape[3] for case in cases} == {24}
    assert all(case.inputs["m"].shape[1] == case.inputs["pk"].shape[2] + case.inputs["q"].shape[1] for case in cases)
    assert len(cases) == 4 and rejected == ["b=4 s=18 all=27 old=9 d=24"]


def test_lengths_differ_unless_the_model_needs_them_equal():
    free = parse_model("(float[b, m] x, float[b, n] z) => (float[b, m] p, float[b, n] q) { p = Neg(x) q = Neg(z) }")
    assert all(inputs["x"].shape != inputs["z"].shape for inputs in generate_inputs(free))
    tied = parse_model("(float[b, m] x, float[b, n] z) => (float[b, m] y) { y = Add(x, z) }")
    assert all(inputs["x"].shape == inputs["z"].shape for inputs in generate_inputs(tied))


def test_dynamic_image_gets_size_required_by_weights():
    model = parse_model(
        """(float[n, c, h, w] x) => (float[m, 5, 14, 14] y) {
            patches = Conv <strides = [16, 16]> (x, kernel)  y = Concat <axis = 0> (positions, patches) }""",
        kernel=(5, 3, 16, 16),
        positions=(1, 5, 14, 14),
    )
    assert {inputs["x"].shape[1:] for inputs in generate_inputs(model)} == {(3, 224, 224)}


def test_both_branches_and_zero_trips_are_run():
    model = parse_model(
        """(int64[b] ids, bool[1] flag, int64 trips) => (float[b, 2] y, int64[b] z) {
            y = If (flag) <then_branch = t () => (float[b, 2] r) { r = Gather(w, ids) },
                           else_branch = e () => (float[b, 2] r) { g = Gather(w, ids) r = Neg(g) }>
            z = Loop (trips, , ids) <body = l (int64 i, bool c, int64[b] v) => (bool d, int64[b] u)
                                     { d = Identity(c) u = Add(v, i) }> }""",
        w=(9, 2),
    )
    seen = {(bool(inputs["flag"][0]), int(inputs["trips"])) for inputs in generate_inputs(model)}
    assert {(True, 0), (False, 0), (True, 6), (False, 6)} <= seen


def test_values_that_give_nan_are_replaced():
    cases, _ = generate_cases(parse_model("(float[b, 8] x) => (float[b, 8] y) { y = Log(x) }"))
    assert all(np.isfinite(case.expected["y"]).all() for case in cases)


def test_fixed_dim_is_kept_and_updates_total_length():
    for inputs in generate_inputs(build_decoder("total"), dims={"past_sequence_length": 11}):
        assert inputs["past_key_values.0.key"].shape[2] == 11
        assert inputs["attention_mask"].shape[1] == 11 + inputs["input_ids"].shape[1]
    with pytest.raises(InputError, match="Did you mean 'batch_size'"):
        generate_cases(build_decoder(), dims={"batchsize": 2})


def test_the_seed_decides_the_values():
    first, repeated, other = (
        generate_inputs(build_decoder(), seed=seed)[0]["input_ids"].tolist() for seed in (1, 1, 2)
    )
    assert first == repeated != other


@pytest.mark.parametrize(
    "graph",
    [
        "(string[b] x) => (string[b] y) { y = Identity(x) }",
        "(float[b, 77] x, int64[2] shape) => (float[m, n] y) { y = Reshape(x, shape) }",
    ],
)
def test_unsupported_input_raises_with_hint(graph):
    with pytest.raises(InputError, match="--input"):
        generate_cases(parse_model(graph))


def test_cache_input_comes_from_prefill_step():
    model = build(layers=1, cache=True, width=16)
    for weight in model.graph.initializer:
        if weight.name.startswith("layers.0.v."):
            weight.raw_data = bytes(len(weight.raw_data))
    cases = CaseGenerator(reference.read_graph(model), reference.start_session(model), {}, 0).generate()
    keys, values = (cases[0].inputs[f"past_key_values.0.{part}"] for part in ("key", "value"))
    assert keys.all() and values.size and not values.any()


def test_floats_are_scaled_down_if_model_amplifies_rounding():
    body = "q = Mul(a, a)  r = Mul(q, q)  s = Mul(r, k)  o = Sin(s)"
    text = '<ir_version: 10, opset_import: ["": 21]> main (float[9,9] a) => (float[9,9] o) <float k = {{{}}}> {{ {} }}'
    stable, amplified = (generate_inputs(onnx.parser.parse_model(text.format(k, body)))[0]["a"] for k in (0.01, 100))
    np.testing.assert_allclose(amplified, stable / 10, rtol=1e-6)
