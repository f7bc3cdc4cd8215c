"""Definitions in standard ops of ONNX Runtime's contrib ops that have no CPU kernel, following their schemas."""

import onnx
from onnx import helper

from autoparallel.onnx_graph.traversal import walk_graphs

MS = "com.microsoft"


def _format_ints(*numbers):
    return f"Constant<value_ints={list(numbers)}>()"


def _define_group_norm(node, groups, activation, epsilon=1e-5, channels_last=1):
    to_channels_first, from_channels_first = ([0, 3, 1, 2], [0, 2, 3, 1]) if channels_last else ([0, 1, 2, 3],) * 2
    added = "out1 = Identity(in0)"
    if len(node.input) > 3:
        # A 2-D skip input has one row per image.
        added = f"""skip_shape = Shape(in3)  first = Shape<end=1>(in3)  last = Shape<start=-1>(in3)
            rest = {_format_ints(-1)}
            flat = Concat<axis=0>(first, rest, last)  rows = Reshape(in3, flat)  x_shape = Shape(in0)
            x_first = Shape<end=1>(in0)  x_flat = Concat<axis=0>(x_first, rest, last)  x_rows = Reshape(in0, x_flat)
            both = Sum(x_rows, rows{", in4" * (len(node.input) > 4)})  out1 = Reshape(both, x_shape)"""
    return f"""{added}  x = Transpose<perm={to_channels_first}>(out1)
        y = GroupNormalization<num_groups={groups}, epsilon={epsilon:f}>(x, in1, in2)
        z = Transpose<perm={from_channels_first}>(y)
        gate = Sigmoid(z)  out0 = {"Mul(z, gate)" if activation else "Identity(z)"}"""


def _define_nhwc_conv(node, **attributes):
    attribute_text = ", ".join(f"{name}={value}" for name, value in {"group": 1, **attributes}.items())
    return f"""x = Transpose<perm=[0,3,1,2]>(in0)  w = Transpose<perm=[0,3,1,2]>(in1)
        y = Conv<{attribute_text}>(x, w{", in2" * (len(node.input) > 2)})  out0 = Transpose<perm=[0,2,3,1]>(y)"""


def _define_paged_attention(node, num_heads, kv_num_heads):
    """Supports one sequence, separate Q, K and V, no rotary embedding, and a head size of 4."""

    def define_cache(name, stored, new, result):
        return f"""{name}_rows = Reshape({stored}, by_group)  {name}_new = Reshape({new}, by_group)
            {name}_all = ScatterND({name}_rows, slots, {name}_new)  {name}_shape = Shape({stored})
            {result} = Reshape({name}_all, {name}_shape)  {name}_pages = Gather({result}, pages)
            {name}_ordered = Reshape({name}_pages, in_order)"""

    return f"""by_group = {_format_ints(-1, kv_num_heads, 4)}  in_order = {_format_ints(-1, kv_num_heads, 4)}
        axis = {_format_ints(1)}
        zero = Constant<value_int=0>()  one = Constant<value_int=1>()  table = Cast<to=7>(in7)
        pages = Gather(table, zero)  pasts = Cast<to=7>(in6)  past = Gather(pasts, zero)  q_shape = Shape(in0)
        count = Gather(q_shape, zero)  total = Add(past, count)  positions = Range(past, total, one)
        cache_shape = Shape(in3)  page_size = Gather(cache_shape, one)  page_numbers = Div(positions, page_size)
        page_ids = Gather(pages, page_numbers)  starts = Mul(page_ids, page_size)  offsets = Mod(positions, page_size)
        flat_slots = Add(starts, offsets)  slots = Unsqueeze(flat_slots, axis)
        {define_cache("k", "in3", "in1", "out1")}  {define_cache("v", "in4", "in2", "out2")}
        by_head = {_format_ints(-1, kv_num_heads, num_heads // kv_num_heads, 4)}  q = Reshape(in0, by_head)
        products = Einsum<equation="sghd,tgd->ghst">(q, k_ordered)  half = Constant<value_float=0.5>()
        scores = Mul(products, half)  k_lengths = Shape(k_ordered)  length = Gather(k_lengths, zero)
        keys = Range(zero, length, one)  column = Unsqueeze(positions, axis)  is_later = Greater(keys, column)
        floor = Constant<value_float=-1e9>()  masked = Where(is_later, floor, scores)  p = Softmax(masked)
        mixed = Einsum<equation="ghst,tgd->sghd">(p, v_ordered)  out0 = Reshape(mixed, q_shape)"""


def _define_attention_with_norms(node, num_heads, kv_num_heads, qk_norm_epsilon):
    def define_norm(name, x, weight):
        return f"""{name}_width = Shape({weight})  {name}_target = Concat<axis=0>(rest, {name}_width)
            {name}_heads = Reshape({x}, {name}_target)  {name}_shape = Shape({x})
            {name}_normal = SimplifiedLayerNormalization<epsilon={qk_norm_epsilon:f}>({name}_heads, {weight})
            {name} = Reshape({name}_normal, {name}_shape)"""

    return f"""rest = {_format_ints(-1)}  {define_norm("q", "in0", "in14")}  {define_norm("k", "in1", "in15")}
        out0, out1, out2 = {MS}.GroupQueryAttention<num_heads={num_heads}, kv_num_heads={kv_num_heads}>
            (q, k, in2, in3, in4, in5, in6)"""


DEFINITIONS = {
    "GroupQueryAttention": _define_attention_with_norms,
    "BiasAdd": lambda node: "out0 = Sum(in0, in1, in2)",
    "BiasSplitGelu": lambda node: (
        "x = Add(in0, in1)  a, b = Split<axis=-1, num_outputs=2>(x)  g = Gelu(b)  out0 = Mul(a, g)"
    ),
    "GemmFastGelu": lambda node: 'p = MatMul(in0, in1)  x = Add(p, in2)  out0 = Gelu<approximate="tanh">(x)',
    "GroupNorm": _define_group_norm,
    "SkipGroupNorm": _define_group_norm,
    "NhwcConv": _define_nhwc_conv,
    "PagedAttention": _define_paged_attention,
}


def inline_definitions(model):
    """Return `model`, or a copy with each op in `DEFINITIONS` replaced. Such a model must be at opset 21."""
    if not any(map(_needs_definition, (node for block in walk_graphs(model.graph) for node in block.node))):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for block in list(walk_graphs(copy.graph))[::-1]:
        nodes = [
            replacement
            for node in block.node
            for replacement in (_expand_node(node) if _needs_definition(node) else [node])
        ]
        del block.node[:]
        block.node.extend(nodes)
    return copy


def _needs_definition(node):
    has_kernel = node.op_type == "GroupQueryAttention" and not any(node.input[14:16])
    return node.domain == MS and node.op_type in DEFINITIONS and not has_kernel


def _expand_node(node):
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    nodes = onnx.parser.parse_graph(f"g () => () {{ {DEFINITIONS[node.op_type](node, **attributes)} }}").node
    names = {
        f"{side}{n}": name
        for side, outer_names in (("in", node.input), ("out", node.output))
        for n, name in enumerate(outer_names)
    }
    for side in (side for inner_node in nodes for side in (inner_node.input, inner_node.output)):
        side[:] = [names.get(name) or f"{node.output[0]}/{name}" for name in side]
    return nodes
