"""A decoder whose attention is written in standard ops, with parts that a test can replace."""

import numpy as np

from tests.support.graphs import parse_test_model

VOCABULARY_SIZE, HEAD_COUNT, KV_HEAD_COUNT, LAYER_COUNT = 40, 4, 2, 2

# The masks can use `rows` [B,1,1,1], `queries` [S,1], `keys` [P+S] and `is_token` [B,1,1,P+S], and must define `keep`.
CAUSAL_MASK = "causal = LessOrEqual(keys, queries)  keep = And(causal, is_token)"
UNSQUEEZED_PADDING = "is_token = Unsqueeze(flags, axes12)"
GATHERED_PADDING = """flat = Flatten<axis=2>(flags)  mask_shape = Shape(attention_mask)  width = Gather(mask_shape, one)
    row_starts = Mul(rows, width)  offsets = Add(keys, row_starts)  gathered = Gather(flat, offsets)
    list = Reshape(gathered, last)  offset_shape = Shape(offsets)  is_token = Reshape(list, offset_shape)"""
REPEAT_INTERLEAVED = "X_5 = Unsqueeze(X_all, axis2)  X_e = Expand(X_5, repeat2)  X_rep = Reshape(X_e, repeated_shape)"
# The attention variants compute `o#` from `q#`, `k#_rep`, `v#_rep`, and `keep` or `bias`.
SCALED_ATTENTION = """kt# = Transpose<perm=[0,1,3,2]>(k#_rep)  root# = Sqrt(scale)  qs# = Mul(q#, root#)
    ks# = Mul(kt#, root#)  s# = MatMul(qs#, ks#)  m# = Add(s#, bias)  p# = Softmax<axis=-1>(m#)  nan# = IsNaN(p#)
    g# = Where(nan#, zero_f, p#)  o# = MatMul(g#, v#_rep)"""
SOFTCAP_ATTENTION = """kt# = Transpose<perm=[0,1,3,2]>(k#_rep)  s# = MatMul(q#, kt#)  d# = Div(s#, cap)  t# = Tanh(d#)
    c# = Mul(t#, cap)  m# = Where(keep, c#, lowest)  p# = Softmax<axis=-1>(m#)  g# = Cast<to=1>(p#)
    o# = MatMul(g#, v#_rep)"""
ATTENTION_OP = "o# = Attention<scale=0.2, softcap=2.0>(q#, k#_all, v#_all, full_keep)"
# The rotations compute `X` from `X_t`.
NO_ROTATION = "X = Identity(X_t)"
FULL_ROTATION = """X_a = Slice(X_t, axis0, half, axis3)  X_b = Slice(X_t, half, end, axis3)  X_n = Neg(X_b)
    X_r = Concat<axis=-1>(X_n, X_a)  X_c = Mul(X_t, cos)  X_s = Mul(X_r, sin)  X = Add(X_c, X_s)"""
PARTIAL_ROTATION = f"""X_p_t = Slice(X_t, axis0, rotated, axis3)  X_rest = Slice(X_t, rotated, end, axis3)
    {FULL_ROTATION.replace("X", "X_p")}  X = Concat<axis=-1>(X_p, X_rest)"""
FED_POSITIONS = "positions = Identity(position_ids)"
CACHE_POSITIONS = "positions = Unsqueeze(query_range, axis0)"

_PROLOGUE = """x0 = Gather(w_embedding, input_ids)  id_shape = Shape(input_ids)  batch = Gather(id_shape, zero)
    count = Gather(id_shape, one)  past_shape = Shape(past_k0)  past = Gather(past_shape, two)  total = Add(past, count)
    row_range = Range(zero, batch, one)  rows = Unsqueeze(row_range, axes123)  keys = Range(zero, total, one)
    query_range = Range(past, total, one)  queries = Unsqueeze(query_range, axis1)  flags = Cast<to=9>(attention_mask)
    batch_1 = Unsqueeze(batch, axis0)  count_1 = Unsqueeze(count, axis0)  total_1 = Unsqueeze(total, axis0)
    repeated_shape = Concat<axis=0>(batch_1, head_count, total_1, head_size)
    score_shape = Concat<axis=0>(batch_1, axis1, count_1, total_1)
    head_shape = Concat<axis=0>(batch_1, count_1, last, head_size)"""
_TABLES = """position_3 = Unsqueeze(positions, axis2)  position_f = Cast<to=1>(position_3)
    angles = Mul(position_f, w_frequencies)  other_angles = Neg(angles)  both = Concat<axis=-1>(angles, SECOND_HALF)
    cos_3 = Cos(both)  sin_3 = Sin(both)  cos = Unsqueeze(cos_3, axis1)  sin = Unsqueeze(sin_3, axis1)"""
_PROJECTION = "X_m = MatMul(x#, w_X)  X_h = Reshape(X_m, head_shape)  X_t = Transpose<perm=[0,2,1,3]>(X_h)"
# Like the exporters, it reads the batch size from a tensor that fusion removes.
_OUTPUT = """ot# = Transpose<perm=[0,2,1,3]>(o#)  cache_shape# = Shape(k#_all)  b# = Gather(cache_shape#, axis0)
    target# = Concat<axis=0>(b#, count_1, last)  merged# = Reshape(ot#, target#)  y# = MatMul(merged#, w_o#)"""


def build_masked_decoder(
    mask=CAUSAL_MASK,
    padding=GATHERED_PADDING,
    bias="bias = Where(keep, zero_f, lowest)",
    attention=SCALED_ATTENTION,
    repeat=REPEAT_INTERLEAVED,
    rotation=FULL_ROTATION,
    positions=FED_POSITIONS,
    second_half="angles",
    head="logits = MatMul(x2, w_head)",
    head_size=8,
    opset=18,
):
    """Return the model. In the text of a layer's parts, `#` stands for the layer's index."""
    width, kv_width = HEAD_COUNT * head_size, KV_HEAD_COUNT * head_size
    rotated = head_size // 2 if rotation == PARTIAL_ROTATION else head_size
    inputs = ["int64[B,S] input_ids", "int64[B,T] attention_mask"]
    inputs += ["int64[B,S] position_ids"] * ("position_ids" in positions)
    inputs += [f"float[{VOCABULARY_SIZE},{width}] w_embedding", f"float[{width},{VOCABULARY_SIZE}] w_head"]
    inputs += [f"float[{rotated // 2}] w_frequencies"]
    outputs = [f"float[B,S,{VOCABULARY_SIZE}] logits"]
    nodes = [_PROLOGUE, padding, mask, bias, "full_keep = Expand(keep, score_shape)", positions]
    nodes += [_TABLES.replace("SECOND_HALF", second_half)]
    for layer in range(LAYER_COUNT):
        parts = [_PROJECTION.replace("X", f"{name}#") for name in "qkv"]
        parts += [rotation.replace("X", "q#"), rotation.replace("X", "k#"), "v# = Identity(v#_t)"]
        for name in "kv":
            inputs += [f"float[B,{KV_HEAD_COUNT},P,{head_size}] past_{name}{layer}"]
            inputs += [f"float[{width},{kv_width}] w_{name}{layer}"]
            outputs += [f"float[B,{KV_HEAD_COUNT},N,{head_size}] {name}{layer}_all"]
            if "past_k#" not in attention:
                new = "v#_t" if name == "v" else "k#"
                parts += [f"{name}#_all = Concat<axis=-2>(past_{name}#, {new})", repeat.replace("X", f"{name}#")]
        inputs += [f"float[{width},{width}] w_{name}{layer}" for name in "qo"]
        parts += [attention, _OUTPUT, f"x{layer + 1} = Add(x#, y#)"]
        nodes += [part.replace("#", str(layer)) for part in parts]
    constants = f"""int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}, int64[1] axis0 = {{0}},
        int64[1] axis1 = {{1}}, int64[1] axis2 = {{2}}, int64[1] axis3 = {{3}}, int64[1] last = {{-1}},
        int64[2] axes12 = {{1,2}}, int64[3] axes123 = {{1,2,3}}, int64[1] end = {{9999}},
        int64[1] half = {{{rotated // 2}}}, int64[1] rotated = {{{rotated}}}, int64[1] head_size = {{{head_size}}},
        int64[1] head_count = {{{HEAD_COUNT}}}, int64[5] repeat1 = {{1,2,1,1,1}}, int64[5] repeat2 = {{1,1,2,1,1}},
        float zero_f = {{0.0}}, float lowest = {{-1e30}}, float scale = {{0.3}}, float cap = {{1.5}}"""
    text = f"({', '.join(inputs)}) => ({', '.join(outputs)}) <{constants}> {{ {'  '.join(nodes)}  {head} }}"
    return parse_test_model(text, opset)


def make_step_feeds(model, token_ids, past_length=0):
    """Return the inputs for the unpadded `token_ids` [batch, new tokens], after a random cache of `past_length`."""
    rng, (row_count, token_count) = np.random.default_rng(3), np.shape(token_ids)
    feeds = {
        "input_ids": np.array(token_ids),
        "attention_mask": np.ones((row_count, past_length + token_count), np.int64),
        "position_ids": np.tile(past_length + np.arange(token_count), (row_count, 1)),
    }
    for info in model.graph.input:
        shape = row_count, KV_HEAD_COUNT, past_length, info.type.tensor_type.shape.dim[-1].dim_value
        feeds.setdefault(info.name, rng.standard_normal(shape, np.float32))
    return {info.name: feeds[info.name] for info in model.graph.input}
