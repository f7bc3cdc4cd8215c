"""Linear attention and related ops, as used by Qwen3.5 and Mamba. All are split by batch and by heads."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from autoparallel.autodiff import Dim, ForwardCall, SymbolicTensor, decomposes
from autoparallel.ir import Op, TensorInfo, Unknown
from autoparallel.ir.inference import infer_like_input, register_shapes
from autoparallel.ir.op import CONTRIB_DOMAIN
from autoparallel.ops.attention import get_head_count
from autoparallel.ops.attention_gradients import split_heads
from autoparallel.ops.normalization import standardize
from autoparallel.ops.unary import apply_silu
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.partitioner.context import require_split
from autoparallel.rules import Signature, register_spmd_rule, signature
from autoparallel.rules.traits import declare_traits
from autoparallel.sharding import Shape, Size
from autoparallel.sharding.sizes import exact_quotient, product, quotient

_ATTENTION_ATTRIBUTES = "chunk_size kv_num_heads q_num_heads scale state_window update_rule"
_CONV_ATTRIBUTES = "activation channels_last dilation state_window"

declare_traits("LinearAttention", domain=CONTRIB_DOMAIN, attention=True, states={1: 3})

declare_traits("CausalConvWithState", domain=CONTRIB_DOMAIN, states={1: 3})

register_shapes("GatedRMSNorm", "GatedAdd", domain=CONTRIB_DOMAIN)(infer_like_input)


def _get_state_window(op: Op) -> Shape:
    """Return the extra leading dim of a state that stores a window of recent states, or () if there is none."""
    length = op.attributes.get("state_window", 0)
    return (length,) if length else ()


def _get_head_sizes(op: Op) -> tuple[Size, Size]:
    """Return the head size of queries and keys, and the head size of values."""
    key_size = quotient(op.shape(0)[2], get_head_count(op, "q_num_heads"))
    return key_size, quotient(op.shape(2)[2], get_head_count(op, "kv_num_heads"))


@register_shapes("LinearAttention", domain=CONTRIB_DOMAIN)
def infer_linear_attention_shapes(op: Op) -> list[TensorInfo]:
    (batch, tokens, _), (key_size, value_size) = op.shape(), _get_head_sizes(op)
    queries, states = get_head_count(op, "q_num_heads"), get_head_count(op, "kv_num_heads")
    result = TensorInfo(op.input().dtype, (batch, tokens, max(queries, states) * value_size))
    state_shape = (*_get_state_window(op), batch, states, key_size, value_size)
    return [result, TensorInfo(op.input(3 if op.has(3) else 0).dtype, state_shape)]


@register_spmd_rule("LinearAttention", domain=CONTRIB_DOMAIN, attributes=_ATTENTION_ATTRIBUTES)
def build_linear_attention_rule(op: Op) -> Signature:
    """Queries, keys and values may have different head counts. A `group` holds an integer number of each."""
    key_size, value_size = _get_head_sizes(op)
    queries, keys = get_head_count(op, "q_num_heads"), exact_quotient(op.shape(1)[2], key_size)
    states = get_head_count(op, "kv_num_heads")
    if not isinstance(keys, int):
        raise Unknown("the key width is not known to be a multiple of the head size")
    groups = math.gcd(queries, keys, states)
    heads, state = "b _ (group _)", f"{'_ ' * len(_get_state_window(op))}b (group _) _ _"
    rate = "b _ _" if op.has(5) and op.shape(5)[2] == 1 else heads
    text = f"{heads}, {heads}, {heads}, {state}, {heads}, {rate} -> {heads}, {state}"
    per_group = op.shape()[1] * (max(queries, states) // groups) * key_size * value_size
    return signature(op, text, sizes={"group": groups}, flops=6 * per_group)


@register_dist_op("LinearAttention", domain=CONTRIB_DOMAIN)
@require_split("group")
def lower_linear_attention(context: DistOpContext) -> Sequence[ir.Value]:
    key_size, value_size = _get_head_sizes(context.op)
    query_heads, kv_heads = quotient(context.shape(0)[2], key_size), quotient(context.shape(2)[2], value_size)
    return context.copy(q_num_heads=query_heads, kv_num_heads=kv_heads)


@decomposes("LinearAttention", domain=CONTRIB_DOMAIN)
def decompose_linear_attention(call: ForwardCall) -> list[SymbolicTensor]:
    """Emit a Scan over the tokens. Each scanned tensor has the dims (token, batch, state) and then two matrix dims."""
    call.reject(attributes=["state_window"])
    queries, keys, values = (call.input(index) for index in range(3))
    builder, rule, states = call.builder, call.attribute("update_rule", "gated_delta"), call.attribute("kv_num_heads")
    width = queries.dim(2) // call.attribute("q_num_heads")

    def group_by_state(x: SymbolicTensor, heads: Dim) -> SymbolicTensor:
        """Several states may share a head, or several heads may share a state."""
        if not isinstance(heads, int):
            raise Unknown("its head count is not static")
        x = split_heads(x, heads).transpose(2, 0, 1, 3)
        if heads < states:
            x = x.gather(builder.constant([index * heads // states for index in range(states)]), 2)
        return x.reshape(*x.dims[:2], states, max(heads // states, 1), x.dim(3))

    scale = call.attribute("scale") or 1 / builder.scalar(width, queries.dtype).op("Sqrt")
    sequences = {
        "query": group_by_state(queries * scale, call.attribute("q_num_heads")),
        "key": group_by_state(keys, keys.dim(2) // width),
        "value": group_by_state(values, states),
    }
    sequences |= {"decay": group_by_state(call.input(4).op("Exp"), states).swapaxes()} if "gated" in rule else {}
    sequences |= {"rate": group_by_state(call.input(5), call.input(5).dim(2))} if "delta" in rule else {}

    def step(carried: Sequence[SymbolicTensor], slices: Sequence[SymbolicTensor]) -> list[SymbolicTensor]:
        (state,), token = carried, dict(zip(sequences, slices))
        state = state * token["decay"] if "decay" in token else state
        update = (token["value"] - token["key"] @ state) * token["rate"] if "rate" in token else token["value"]
        state = state + token["key"].swapaxes() * update
        return [state, token["query"] @ state]

    zeros = builder.full([queries.dim(0), states, width, values.dim(2) // states], 0, queries.dtype)
    initial_state = call.input(3).reshape_as(zeros) if call.op.has(3) else zeros
    final_state, results = builder.scan(step, [initial_state], list(sequences.values()), is_reversed=False)
    return [results.swapaxes(0, 1).reshape_as(call.output()), final_state]


@register_shapes("LinearAttentionGate", domain=CONTRIB_DOMAIN)
def infer_linear_attention_gate_shapes(op: Op) -> list[TensorInfo]:
    return infer_like_input(op) * 2


@register_spmd_rule("LinearAttentionGate", domain=CONTRIB_DOMAIN)
def build_linear_attention_gate_rule(op: Op) -> str:
    return "*b head, head, head, *b head -> *b head, *b head"


@decomposes("LinearAttentionGate", domain=CONTRIB_DOMAIN)
def decompose_linear_attention_gate(call: ForwardCall) -> list[SymbolicTensor | None]:
    rate = call.optional_input(3)
    return [(call.input(0) + call.input(1)).op("Softplus") * call.input(2), rate and rate.op("Sigmoid")]


_CUDA_EXTENSIONS = ("input_channels", "input_channel_offset", "state_length", "state_update_capacity")


@register_shapes("CausalConvWithState", domain=CONTRIB_DOMAIN)
def infer_causal_convolution_shapes(op: Op) -> list[TensorInfo]:
    if any(map(op.attributes.get, _CUDA_EXTENSIONS)) or op.attributes.get("state_channels_last", -1) != -1:
        raise Unknown("the attributes that select input channels or change the state layout are not supported")
    if op.attributes.get("ndim", 1) != 1:
        return infer_like_input(op)
    batch, *rest = op.shape()
    length = (op.shape(1)[-1] - 1) * op.attributes.get("dilation", 1)
    state_shape = (length, *rest[1:]) if op.attributes.get("channels_last") else (rest[0], length)
    return [*infer_like_input(op), TensorInfo(op.input().dtype, (*_get_state_window(op), batch, *state_shape))]


@register_spmd_rule("CausalConvWithState", domain=CONTRIB_DOMAIN, attributes=_CONV_ATTRIBUTES)
def build_causal_convolution_rule(op: Op) -> Signature:
    """Each channel has its own kernel. With channels_last, the channels may span several dims."""
    window = "_ " * len(_get_state_window(op))
    if op.attributes.get("channels_last"):
        x, channels, sizes = "b _ c *_", "(c _)", {"c": op.shape()[2]}
    else:
        x, channels, sizes = "b c _", "c", {}
    text = f"{x}, {channels} _ _, {channels}, {window}{x} -> {x}, {window}{x}"
    return signature(op, text, sizes=sizes)


@decomposes("CausalConvWithState", domain=CONTRIB_DOMAIN)
def decompose_causal_convolution(call: ForwardCall) -> list[SymbolicTensor]:
    call.reject(attributes=["state_window"])
    x, kernel, state, dilation = call.input(0), call.input(1), call.optional_input(3), call.attribute("dilation", 1)
    taps, time_axis = kernel.dim(2), 1 if call.attribute("channels_last") else 2
    if not isinstance(taps, int):
        raise Unknown("its kernel size is not static")
    tokens, state_length = x.dim(time_axis), (taps - 1) * dilation
    history = call.builder.concat([state, x], time_axis) if state else x.pad({time_axis: (state_length, 0)})
    channels = x.dims[2:] if time_axis == 1 else [x.dim(1), 1]
    terms = [
        history.slice(time_axis, tap * dilation, tokens + tap * dilation) * weight.reshape(*channels)
        for tap, weight in enumerate(kernel.split(2, [1] * taps))
    ]
    y = call.builder.add_all([*terms, *([call.input(2).reshape(*channels)] if call.op.has(2) else [])])
    y = y if call.attribute("activation", "none") == "none" else apply_silu(y)
    return [y, history.slice(time_axis, tokens, tokens + state_length)]


@register_spmd_rule("GatedRMSNorm", domain=CONTRIB_DOMAIN, attributes="activation epsilon")
def build_gated_rms_norm_rule(op: Op) -> Signature:
    heads = exact_quotient(op.shape()[-1], product(op.shape(1)))
    if heads is None:
        raise Unknown("its last dim is not known to be a multiple of the head size")
    return signature(op, "*b (head _), _, *b (head _) -> *b (head _)", sizes={"head": heads})


@decomposes("GatedRMSNorm", domain=CONTRIB_DOMAIN)
def decompose_gated_rms_norm(call: ForwardCall) -> list[SymbolicTensor]:
    x, scale, gate = call.inputs
    heads = x.reshape(*x.dims[:-1], x.dim(-1) // scale.dim(0), scale.dim(0))
    normalized, _ = standardize(heads, [x.rank], call.attribute("epsilon", 1e-5), centered=False)
    gate = gate.op("Sigmoid") if call.attribute("activation") == "sigmoid" else apply_silu(gate)
    return [(normalized * scale).reshape_as(x) * gate]


@register_spmd_rule("GatedAdd", domain=CONTRIB_DOMAIN)
def build_gated_add_rule(op: Op) -> Signature:
    return signature(op, "*b c, *b c, *b _, _ _ -> *b c", linear=[[0, 1]])


@decomposes("GatedAdd", domain=CONTRIB_DOMAIN)
def decompose_gated_add(call: ForwardCall) -> list[SymbolicTensor]:
    call.reject(inputs=[3])
    return [call.input(0) + call.input(1) * call.input(2)]
