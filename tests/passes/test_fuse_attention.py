from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import autoparallel as ap
from autoparallel.formats.assumptions import AssumptionError
from autoparallel.formats.decoder import describe_decoder
from autoparallel.formats.manifest import Manifest
from tests.support import masked_decoder as decoder
from tests.support.graphs import assert_matches_reference, assert_same, count_collectives, run_reference_model
from tests.support.masked_decoder import CAUSAL_MASK, LAYER_COUNT, build_masked_decoder, make_step_feeds

pytestmark = pytest.mark.filterwarnings("error:Attention is not fused")
TOKEN_IDS = np.random.default_rng(0).integers(decoder.VOCABULARY_SIZE, size=(4, 9))


def build_window_mask(size, extra_nodes="keep = And(visible, recent)"):
    return f"""{CAUSAL_MASK.replace("keep", "visible")}  size = Constant<value_int={size}>()
        oldest = Sub(queries, size)  recent = Greater(keys, oldest)  {extra_nodes}"""


TRILU_MASK = """square = Concat<axis=0>(count_1, total_1)  ones = ConstantOfShape<value=bool[1] {1}>(square)
    causal = Trilu<upper=0>(ones, past)  keep = And(causal, is_token)"""
GATHER_ND_PADDING = """pair_shape = Concat<axis=0>(batch_1, axis1, axis1, total_1)  all_rows = Expand(rows, pair_shape)
    all_keys = Expand(keys, pair_shape)  row_5 = Unsqueeze(all_rows, last)  key_5 = Unsqueeze(all_keys, last)
    pairs = Concat<axis=-1>(row_5, key_5)  is_token = GatherND(flags, pairs)"""
SCATTERED_BIAS = """added = Where(full_keep_0, zero_f, lowest)  empty = ConstantOfShape(score_shape)
    row_indices = Unsqueeze(row_range, axis1)  bias = ScatterND(empty, row_indices, added)"""
FUSABLE_OPTIONS = {
    "gathered padding": {},
    "GatherND padding": {"padding": GATHER_ND_PADDING},
    "Trilu": {"mask": TRILU_MASK, "padding": decoder.UNSQUEEZED_PADDING},
    "slice assignment": {"bias": f"full_keep_0 = Expand(keep, score_shape)  {SCATTERED_BIAS}"},
    "window": {"mask": build_window_mask(3)},
    "softcap": {"attention": decoder.SOFTCAP_ATTENTION, "mask": build_window_mask(4)},
    "Attention op": {"attention": decoder.ATTENTION_OP, "opset": 23},
    "Attention op with caches": {
        "attention": "o#, k#_all, v#_all = Attention<is_causal=1>(q#, k#, v#, full_keep, past_k#, past_v#)",
        "mask": "keep = Identity(is_token)",
        "opset": 23,
    },
    "partial rotation": {"rotation": decoder.PARTIAL_ROTATION},
    "no rotation": {"rotation": decoder.NO_ROTATION},
    "rotation with unequal halves": {"second_half": "other_angles"},
    "opset 14": {"opset": 14},
    "positions from the cache": {"positions": decoder.CACHE_POSITIONS},
    "positions from the cache at opset 14": {"positions": decoder.CACHE_POSITIONS, "opset": 14},
}
ALIBI = """distance = Sub(keys, queries)  slope = Cast<to=1>(distance)  bias = Where(keep, slope, lowest)"""
UNFUSABLE_OPTIONS = {
    "sees later tokens": {"mask": "keep = Identity(is_token)"},
    "a query sees later": {
        "mask": "next = Add(queries, one)  near = LessOrEqual(keys, next)  keep = And(near, is_token)"
    },
    "does not hide the padding": {"mask": "keep = LessOrEqual(keys, queries)"},
    "not the latest ones": {
        "mask": build_window_mask(5000, "gap = Equal(keys, oldest)  other = Not(gap)  keep = And(visible, other)")
    },
    "depends on the sign": {
        "mask": build_window_mask(5000, "sink = Less(keys, two)  near = Or(recent, sink)  keep = And(visible, near)")
    },
    "cannot be evaluated": {
        "mask": build_window_mask(5000, "a = Div(keys, size)  b = Div(queries, size)  keep = Equal(a, b)")
    },
    "ALiBi": {"bias": ALIBI},
    "changes scores": {"bias": "bias = Where(keep, zero_f, cap)"},
    "without hiding them": {
        "attention": decoder.SOFTCAP_ATTENTION.replace(
            "m# = Where(keep, c#, lowest)",
            "n# = Neg(cap)  r# = Where(keep, n#, lowest)  f# = Where(no, c#, cap)  m# = Add(f#, r#)",
        ),
        "mask": f"{CAUSAL_MASK}  no = Xor(keep, keep)",
    },
    "Pow 'slope'": {"bias": "slope = Pow(cap, keys)  bias = Where(keep, slope, lowest)"},
    "head size 12": {"head_size": 12},
    "repeated consecutively": {"repeat": decoder.REPEAT_INTERLEAVED.replace("axis2", "axis1").replace("t2", "t1")},
    "depends on the cache's length": {"head": "n = Cast<to=1>(total)  y = Mul(x2, n)  logits = MatMul(y, w_head)"},
    "through 'k0_all'": {"head": "n = ReduceMax<keepdims=0>(k0_all)  y = Mul(x2, n)  logits = MatMul(y, w_head)"},
    "same token positions": {
        "positions": decoder.CACHE_POSITIONS,
        "head": "n = ReduceMax<keepdims=0>(position_f)  y = Mul(x2, n)  logits = MatMul(y, w_head)",
    },
    "Expand 'sections' needs the same": {
        "positions": decoder.CACHE_POSITIONS,
        "head": """three = Constant<value_ints=[3,1,1]>()  sections = Expand(position_f, three)
            n = ReduceMax(sections, axis0)  y = Mul(x2, n)  logits = MatMul(y, w_head)""",
    },
}


def fuse_attention(model):
    program = ap.load(model)
    assert ap.PassManager([ap.new_pass("fuse_attention")]).apply(program)
    return program


def assert_not_fused(model, reason):
    program = ap.load(model)
    before = str(program)
    with pytest.warns(UserWarning, match=f"Attention is not fused.*{reason}"):
        assert not ap.PassManager([ap.new_pass("fuse_attention")]).apply(program)
    assert str(program) == before


def find_producer(model, name):
    return next(node for node in model.graph.node if name in node.output)


def generate_greedily(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(run_reference_model(model, make_step_feeds(model, [tokens]))["logits"][0, -1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("options", FUSABLE_OPTIONS.values(), ids=FUSABLE_OPTIONS)
def test_fused_model_matches_the_source(options):
    model = build_masked_decoder(**options)
    program = fuse_attention(model)
    assert Counter(node.op_type for node in program.main_block)["GroupQueryAttention"] == LAYER_COUNT
    fused = ir.to_proto(program.model)
    for token_ids, past_length in ((TOKEN_IDS, 0), (TOKEN_IDS[:, :1], 6), (TOKEN_IDS[:1], 5)):
        feeds = make_step_feeds(model, token_ids, past_length)
        actual, expected = run_reference_model(fused, feeds), run_reference_model(model, feeds)
        assert list(actual) == list(expected)
        for name in expected:
            assert_same(actual[name], expected[name], name)

    # A right-padded prompt, and then rows of different lengths in a buffer with NaN behind them.
    lengths = np.array([8, 2, 5, 1])
    feeds = make_step_feeds(model, TOKEN_IDS)
    expected = run_reference_model(model, feeds)
    is_token = np.arange(9) <= lengths[:, None]
    actual = run_reference_model(fused, feeds | {"attention_mask": is_token.astype(np.int64)})
    assert_same(actual["logits"][is_token], expected["logits"][is_token])
    step = {"input_ids": TOKEN_IDS[range(4), lengths, None], "attention_mask": is_token.astype(np.int64)}
    step["position_ids"] = lengths[:, None]
    for name in (name for name in feeds if name.startswith("past_")):
        cache = np.pad(expected[f"{name.removeprefix('past_')}_all"], ((0, 0), (0, 0), (0, 7), (0, 0)))
        step[name] = np.where(np.arange(16)[:, None] < lengths[:, None, None, None], cache, np.nan)
    actual = run_reference_model(fused, {name: step[name] for name in feeds})
    assert_same(actual["logits"][:, 0], expected["logits"][range(4), lengths])


@pytest.mark.parametrize("rotation", [decoder.FULL_ROTATION, decoder.PARTIAL_ROTATION], ids=["full", "partial"])
def test_layers_keep_no_transposes_or_shape_arithmetic(rotation):
    counts = Counter(node.op_type for node in fuse_attention(build_masked_decoder(rotation=rotation)).main_block)
    assert counts["RotaryEmbedding"] == 2 * LAYER_COUNT
    assert (counts["Transpose"], counts["Reshape"], counts["Shape"]) == (0, 0, 1)


def test_window_longer_than_any_test_input_is_found():
    program = fuse_attention(build_masked_decoder(mask=build_window_mask(4096)))
    fused_nodes = [node for node in program.main_block if node.op_type == "GroupQueryAttention"]
    assert [node.attributes.get_int("local_window_size") for node in fused_nodes] == [4096] * LAYER_COUNT


@pytest.mark.parametrize("reason", UNFUSABLE_OPTIONS)
def test_unproved_model_is_unchanged_with_a_warning(reason):
    assert_not_fused(build_masked_decoder(**UNFUSABLE_OPTIONS[reason]), reason)


@pytest.mark.parametrize(
    ("result", "position", "operand", "reason"),
    [
        ("m1", 1, "zero_f", "mask of MatMul 'o1'"),
        ("k1_all", 0, "past_k0", "share a KV cache"),
        ("qs1", 0, "o0", "'o0' is both a result and an operand"),
    ],
)
def test_one_unproved_layer_prevents_all_fusion(result, position, operand, reason):
    model = build_masked_decoder()
    find_producer(model, result).input[position] = operand
    assert_not_fused(model, reason)


def test_token_count_that_is_not_an_input_dim_prevents_fusion():
    model = build_masked_decoder(positions=decoder.CACHE_POSITIONS)
    find_producer(model, "x0").input[1] = find_producer(model, "id_shape").input[0] = "doubled"
    model.graph.node.insert(0, onnx.parser.parse_node("doubled = Concat<axis=1>(input_ids, input_ids)"))
    model.graph.output[0].type.tensor_type.shape.dim[1].Clear()
    assert_not_fused(model, "number of new tokens")


def test_opset_is_kept_if_an_op_has_no_kernel_in_the_rotary_opset():
    model = build_masked_decoder(
        head="noise = RandomNormalLike<scale=1e-9>(x2)  y = Add(x2, noise)  logits = MatMul(y, w_head)"
    )
    feeds = make_step_feeds(model, TOKEN_IDS)
    actual = run_reference_model(ir.to_proto(fuse_attention(model).model), feeds)
    assert_same(actual["logits"], run_reference_model(model, feeds)["logits"])


def test_annotated_values_are_kept():
    model, options = build_masked_decoder(), {"passes": ["fuse_attention"], "plan": "propagate"}
    parts = ap.partition(model, "tp=2", shardings={"k0_all": "_,tp,_,_"}, **options)
    assert "GroupQueryAttention" in str(parts.context.program)
    with pytest.warns(UserWarning, match="annotated value 'p0'"):
        ap.partition(model, "tp=2", shardings={"p0": "_,tp,_,_"}, **options)


def test_fused_model_is_skipped_without_a_warning():
    assert not ap.PassManager([ap.new_pass("fuse_attention")]).apply(fuse_attention(build_masked_decoder()))


@pytest.mark.parametrize("mesh", ["tp=2", "pp=2", "dp=2"])
@pytest.mark.parametrize("positions", [decoder.FED_POSITIONS, decoder.CACHE_POSITIONS], ids=["fed", "derived"])
def test_fused_model_splits_without_more_collectives(mesh, positions, tmp_path):
    model = build_masked_decoder(positions=positions)
    parts = ap.partition(model, mesh, passes=["fuse_attention"])
    assert count_collectives(parts) <= count_collectives(ap.partition(model, mesh))
    assert_matches_reference(model, parts, [make_step_feeds(model, TOKEN_IDS[:, :1], 6)])
    parts.save(tmp_path)
    manifest = Manifest.read(tmp_path)
    assert [state.storage for state in manifest.states] == ["ragged"] * 2 * LAYER_COUNT
    assert describe_decoder(manifest).can_batch


@pytest.fixture(scope="module")
def partitioned(tmp_path_factory):
    model = build_masked_decoder(mask=build_window_mask(6), positions=decoder.CACHE_POSITIONS)
    directory = tmp_path_factory.mktemp("fused")
    ap.partition(model, "tp=2", passes=["fuse_attention"]).save(directory)
    return model, directory


def test_engine_generates_the_tokens_of_the_source(partitioned):
    model, directory = partitioned
    prompts = [row[:length].tolist() for row, length in zip(TOKEN_IDS, (9, 1, 4))]
    with ap.Engine(directory, max_sequences=4, max_length=32) as engine, ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda prompt: engine.generate(prompt, max_tokens=5, temperature=0), prompts))
    assert [result.token_ids for result in results] == [generate_greedily(model, prompt, 5) for prompt in prompts]


def test_verify_accepts_the_fused_model(partitioned):
    report = ap.verify(*partitioned)
    assert report.ok
    assert len(report.unsupported) == 1  # several rows with several new tokens and a cache


def test_session_honors_a_mask_or_rejects_it(partitioned):
    model, directory = partitioned
    with ap.Session(directory) as session:
        for mask, past_length in (([0, 1, 1], 0), ([1, 0, 1], 0), ([1, 0, 1, 1, 1], 2), ([1, 1, 1, 1, 0], 2)):
            feeds = make_step_feeds(model, TOKEN_IDS[:1, :3], past_length) | {"attention_mask": np.array([mask])}
            with pytest.raises(AssumptionError, match=r"fuse_attention.*padding"):
                session.run(None, feeds)

        mask = np.array([[1, 1, 1, 1], [0, 0, 1, 1]])
        feeds = make_step_feeds(model, TOKEN_IDS[:2, :4]) | {"attention_mask": mask}
        ties = {f"{name.removeprefix('past_')}_all": name for name in feeds if name.startswith("past_")}
        state = session.tie(ties)
        state.run(["logits"], feeds)
        step = {"input_ids": TOKEN_IDS[:2, 4:5], "attention_mask": np.pad(mask, ((0, 0), (0, 1)), constant_values=1)}
        (logits,) = state.run(["logits"], step)
    for row, start in enumerate((0, 2)):
        expected = run_reference_model(model, make_step_feeds(model, TOKEN_IDS[row : row + 1, start:5]))
        assert_same(logits[row, -1], expected["logits"][0, -1])


def test_last_position_honors_a_mask_or_rejects_it(partitioned):
    model, directory = partitioned
    feeds = make_step_feeds(model, TOKEN_IDS[:1, :3], 2)
    with ap.Session(directory) as session:
        for mask in ([1, 0, 1, 1, 0], [1, 1, 0, 1, 1], [1, 1, 1, 1, 1]):
            (logits,) = session.run(["logits"], feeds | {"attention_mask": np.array([mask])}, last_position=["logits"])
            is_token = np.array(mask, bool)
            unpadded = make_step_feeds(model, TOKEN_IDS[:1, :3][:, is_token[2:]], is_token[:2].sum())
            unpadded |= {name: feeds[name][:, :, is_token[:2]] for name in feeds if name.startswith("past_")}
            assert_same(logits, run_reference_model(model, unpadded)["logits"][:, -1:])
        for mask in ([0, 1, 1, 1, 1], [1, 1, 1, 1, 0]):
            with pytest.raises(AssumptionError, match=r"fuse_attention.*padding"):
                session.run(["logits"], feeds | {"attention_mask": np.array([mask])}, last_position=["logits"])
