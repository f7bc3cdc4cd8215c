"""A decoder with the interface of onnxruntime-genai's exports, whose GroupQueryAttention reads only the mask's sums."""

import numpy as np

from tests.support.graphs import parse_test_model, run_reference_model

TIES = {"present.*": "past_key_values.*"}
VOCABULARY_SIZE = 24
_SUMMED_LENGTHS = "lengths = ReduceSum<keepdims=0>(attention_mask, axes)"
_UNIFORM_LENGTHS = "row_count = Shape<end=1>(attention_mask)  lengths = Expand(total, row_count)"
_BIAS = """visible = Cast<to=1>(attention_mask)  unit = Constant<value_float=1.0>()  hidden = Sub(visible, unit)
    penalty = Constant<value_float=1e9>()  column_bias = Mul(hidden, penalty)
    new_axes = Constant<value_ints=[1, 2]>()  row_bias = Unsqueeze(column_bias, new_axes)
    token_count = Shape<start=1>(input_ids)  bias_shape = Concat<axis=0>(axes, axes, token_count, axes)
    bias = Expand(row_bias, bias_shape)"""


def build_ragged_decoder(
    has_cache=True, has_recurrent_state=False, has_bias=False, has_uniform_lengths=False, attributes="do_rotary=1"
):
    angles = np.arange(64)[:, None] * 0.5 ** np.arange(8)
    cache_names = ['"past_key_values.0.key"', '"past_key_values.0.value"'] if has_cache else []
    inputs = "".join(f", float[B,2,P,D] {name}" for name in cache_names)
    outputs = ', float[B,2,T,D] "present.0.key", float[B,2,T,D] "present.0.value"' if has_cache else ""
    recurrence = ""
    if has_recurrent_state:
        inputs, outputs = f'{inputs}, float[B,64] "past_key_values.sum"', f'{outputs}, float[B,64] "present.sum"'
        recurrence = 'step_sum = ReduceSum<keepdims=0>(x, axes)  "present.sum" = Add("past_key_values.sum", step_sum)'
    return parse_test_model(
        f"""(int64[B,S] input_ids, int64[B,{"T" if has_cache else "S"}] attention_mask{inputs},
        float[{VOCABULARY_SIZE},64] wembedding, float[64,64] wq, float[64,32] wk, float[64,32] wv,
        float[64,{VOCABULARY_SIZE}] whead, float[64,8] wcos, float[64,8] wsin)
        => (float[B,S,{VOCABULARY_SIZE}] logits{outputs}) <int64[1] axes = {{1}}, int64 one = {{1}}> {{
        shape = Shape(attention_mask)  total = Gather(shape, one)  total32 = Cast<to=6>(total)
        {_UNIFORM_LENGTHS if has_uniform_lengths else _SUMMED_LENGTHS}
        last = Sub(lengths, one)  last32 = Cast<to=6>(last)  {_BIAS if has_bias else ""}
        x = Gather(wembedding, input_ids)  q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        a, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
            <num_heads=4, kv_num_heads=2, {attributes}>
            (q, k, v, {", ".join(cache_names) or ","}, last32, total32, wcos, wsin{", , bias" if has_bias else ""})
        logits = MatMul(a, whead)  {recurrence} }}""",
        wembedding=np.random.default_rng(0).standard_normal((VOCABULARY_SIZE, 64)),
        wcos=np.cos(angles),
        wsin=np.sin(angles),
    )


def build_empty_state(model, row_count, capacity=0):
    shapes = {4: (row_count, 2, capacity, 16), 2: (row_count, 64)}
    states = (info for info in model.graph.input if info.name.startswith("past_key_values."))
    return {info.name: np.zeros(shapes[len(info.type.tensor_type.shape.dim)], np.float32) for info in states}


def pad_batch(rows, side):
    width = max(map(len, rows))
    paddings = [(width - len(row), 0) if side == "left" else (0, width - len(row)) for row in rows]
    input_ids = np.array([np.pad(row, padding) for row, padding in zip(rows, paddings)])
    return {"input_ids": input_ids, "attention_mask": (input_ids != 0).astype(np.int64)}


def compute_row_logits(model, row):
    """Return the reference logits: those of the unsplit model on one row without padding."""
    feeds = {"input_ids": np.array([row]), "attention_mask": np.ones((1, len(row)), np.int64)}
    return run_reference_model(model, feeds | build_empty_state(model, 1))["logits"][0]
