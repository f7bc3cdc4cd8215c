"""Finds the layers of self-attention with a KV cache, in standard ops or as the `Attention` op."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

import autoparallel as ap
from autoparallel.pass_api import Facts, Size, describe_node

from .symbolic_elements import ElementEvaluator
from .symbolic_indices import RESHAPING_OPS, IndexSpace, get_operand, get_producer

_HEAD_SIZE_MULTIPLE = 8  # required by the CPU kernel
_KERNEL_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_KNOWN_ATTRIBUTES = {
    "is_causal",
    "kv_num_heads",
    "q_num_heads",
    "qk_matmul_output_mode",
    "scale",
    "softcap",
    "softmax_precision",
}


@dataclass(frozen=True)
class Cache:
    """The model's output `present` is its input `past`, followed by the `new` tokens."""

    past: ir.Value
    new: ir.Value
    present: ir.Value


@dataclass(frozen=True)
class Mask:
    """A float `tensor` that is added to the scores, or a bool that keeps a score where it equals `keep_if`."""

    tensor: ir.Value
    keep_if: bool = True
    fill: float = -math.inf


@dataclass(frozen=True)
class AttentionLayer:
    """`output` is `softmax(masks(softcap(scale * query @ keys))) @ values`.

    `query`, `output` and the new tokens are [batch, heads, tokens, head size] or [batch, tokens, heads * head size].
    """

    node: ir.Node  # computes `output`
    query: ir.Value
    keys: Cache
    values: Cache
    head_count: int
    kv_head_count: int
    head_size: int
    scale: float
    softcap: float = 0
    masks: tuple[Mask, ...] = ()  # in the order in which they are applied
    is_causal: bool = False  # regardless of `masks`


def find_attention_layers(program: ap.Program) -> list[AttentionLayer]:
    """Return the layers that update all KV caches of `program`. Raise Unknown if any cache has another use."""
    matcher, layers, errors = _AttentionMatcher(program.facts), [], []
    for node in program.main_block:
        if not node.domain and node.op_type in ("Softmax", "Attention"):
            try:
                layers += matcher.match_layer(node)
            except ap.Unknown as error:
                errors.append(f"at {describe_node(node)}, {error}")
    caches = [cache for layer in layers for cache in (layer.keys, layer.values)]
    presents = {cache.present for cache in caches}
    if len({cache.past for cache in caches}) < len(caches):
        raise ap.Unknown("several layers share a KV cache")
    for output in program.main_block.outputs:
        is_cache = matcher.find_cache(output) or get_producer(output, "Attention")
        if is_cache and output not in presents and output not in (layer.node.outputs[0] for layer in layers):
            raise ap.Unknown(errors[0] if errors else f"no attention reads the cache '{output.name}' directly")
    if not layers:
        raise ap.Unknown("the main graph has no attention whose KV cache is an input and an output of the model")
    return layers


class _AttentionMatcher:
    def __init__(self, facts: Facts) -> None:
        self._facts, self._constants = facts, ElementEvaluator(IndexSpace(facts, {}, {}))
        self._spaces: dict[tuple[Size, ...], IndexSpace] = {}

    def find_cache(self, present: ir.Value) -> Cache | None:
        concat = get_producer(present, "Concat")
        if not concat or not present.is_graph_output() or len(self._facts.infos[present].shape or ()) != 4:
            return None
        if len(concat.inputs) != 2 or not get_operand(concat).is_graph_input() or self._facts.ops[concat].axis() != 2:
            return None
        return Cache(get_operand(concat), get_operand(concat, 1), present)

    def match_layer(self, node: ir.Node) -> list[AttentionLayer]:
        """Return the layer around the Softmax or Attention `node`, or no layer if it has too few dims for one."""
        if node.op_type == "Softmax" and self._facts.ops[node].rank() < 4:
            return []
        layer = self._match_softmax(node) if node.op_type == "Softmax" else self._match_attention_op(node)
        tensors = layer.query, layer.keys.past, layer.values.past, layer.node.outputs[0]
        dtypes = {self._facts.infos[value].dtype for value in tensors}
        if len(dtypes) > 1 or dtypes.isdisjoint(_KERNEL_TYPES):
            raise ap.Unknown("the queries, caches and result are not all float32 or all float16")
        if layer.head_size % _HEAD_SIZE_MULTIPLE:
            raise ap.Unknown(f"the head size {layer.head_size} is not a multiple of {_HEAD_SIZE_MULTIPLE}")
        if not (0 < layer.scale < math.inf and 0 <= layer.softcap < math.inf):
            raise ap.Unknown(f"the scale {layer.scale} or the softcap {layer.softcap} is not positive and finite")
        return [layer]

    def _match_softmax(self, softmax: ir.Node) -> AttentionLayer:
        op = self._facts.ops[softmax]
        if op.rank() != 4 or op.axis(-1 if op.opset >= 13 else 1) != 3:
            raise ap.Unknown("the scores are not [batch, heads, queries, keys], normalized over the keys")
        scores, masks = self._strip_masks(get_operand(softmax))
        scores, scale = self._strip_scale(scores)
        softcap = 0.0
        if tanh := get_producer(scores, "Tanh"):
            scores, inner_scale = self._strip_scale(get_operand(tanh))
            softcap, scale = scale, scale * inner_scale
        if not (product := get_producer(scores, "MatMul")):
            raise ap.Unknown("the scores are not a scaled and masked product of queries and keys")
        weighted_sum = self._find_weighted_sum(softmax.outputs[0])
        layer = self._trace_caches(weighted_sum, get_operand(product), get_operand(product, 1), 1)
        return replace(layer, scale=scale * layer.scale, softcap=softcap, masks=masks)

    def _match_attention_op(self, node: ir.Node) -> AttentionLayer:
        op = self._facts.ops[node]
        if op.has(6) or op.attributes.keys() - _KNOWN_ATTRIBUTES:
            raise ap.Unknown("the op has nonpad_kv_seqlen or an unsupported attribute")
        query, key, value = (get_operand(node, position) for position in range(3))
        is_causal = bool(op.attributes.get("is_causal"))
        if op.has(4):
            pasts, presents = (get_operand(node, 4), get_operand(node, 5)), node.outputs[1:3]
            if sum(map(ir.Value.is_graph_input, pasts)) + sum(map(ir.Value.is_graph_output, presents)) < 4:
                raise ap.Unknown("the caches are not inputs and outputs of the model")
            layer = self._create_layer(node, query, *map(Cache, pasts, (key, value), presents))
        elif is_causal:
            raise ap.Unknown("is_causal without past_key aligns the first query with the first cached key")
        else:
            layer = self._trace_caches(node, query, key, 2)
        scale = layer.scale * op.attributes.get("scale", layer.head_size**-0.5)
        masks = (Mask(get_operand(node, 3)),) if op.has(3) else ()
        return replace(layer, scale=scale, softcap=op.attributes.get("softcap", 0), masks=masks, is_causal=is_causal)

    def _strip_masks(self, scores: ir.Value) -> tuple[ir.Value, tuple[Mask, ...]]:
        masks: tuple[Mask, ...] = ()
        while node := get_producer(scores := self._strip_casts(scores), "Add", "Where"):
            operands = [get_operand(node, position) for position in (-2, -1)]
            is_first = self._is_product(operands[0])
            scores, other = operands if is_first else operands[::-1]
            if node.op_type == "Add":
                masks = Mask(other), *masks
            elif (fill := self._constants.find_scalar(other)) is not None:
                masks = Mask(get_operand(node), is_first, fill), *masks
            else:
                raise ap.Unknown(f"{describe_node(node)} replaces scores with values that are not constant")
        return scores, masks

    def _is_product(self, value: ir.Value) -> bool:
        """Return True if `value` is an elementwise function of a MatMul, which distinguishes scores from a mask."""
        node = get_producer(value, "MatMul", "Add", "Where", "Mul", "Div", "Tanh", "Cast")
        return bool(node and (node.op_type == "MatMul" or any(map(self._is_product, filter(None, node.inputs)))))

    def _strip_casts(self, value: ir.Value) -> ir.Value:
        while (node := get_producer(value, "Cast", "Identity")) and self._is_float_conversion(node):
            value = get_operand(node)
        return value

    def _is_float_conversion(self, node: ir.Node) -> bool:
        return all(self._facts.infos[value].dtype in _KERNEL_TYPES for value in (get_operand(node), node.outputs[0]))

    def _strip_scale(self, value: ir.Value) -> tuple[ir.Value, float]:
        """Return a tensor and a constant whose product is `value`, apart from conversions between float types."""
        if node := get_producer(value := self._strip_casts(value), "Mul", "Div"):
            for position in (1, 0) if node.op_type == "Mul" else (1,):
                if factor := self._constants.find_scalar(get_operand(node, position)):
                    operand, scale = self._strip_scale(get_operand(node, 1 - position))
                    return operand, scale * factor if node.op_type == "Mul" else scale / factor
        return value, 1.0

    def _find_weighted_sum(self, weights: ir.Value) -> ir.Node:
        """Return the MatMul that multiplies `weights`, the result of a Softmax, by the values."""
        for node, position in weights.uses():
            if (node.domain, node.op_type, position) == ("", "MatMul", 0):
                return node
            is_cast = get_producer(node.outputs[0], "Cast", "Identity") and self._is_float_conversion(node)
            # The guard for rows without a visible key. A causal mask leaves no such row among real tokens.
            test = get_producer(node.outputs[0], "Where") and get_producer(get_operand(node), "IsNaN")
            if is_cast or (test and position == 2 and get_operand(test) is weights):
                return self._find_weighted_sum(node.outputs[0])
        raise ap.Unknown("the attention weights are not multiplied directly by the values")

    def _trace_caches(self, node: ir.Node, query: ir.Value, keys: ir.Value, value_position: int) -> AttentionLayer:
        """Return the layer without masks, once each query head is proved to read the cache of its own group.

        The values are input `value_position` of `node`. If `node` is a MatMul, `keys` has its last two dims swapped.
        """
        query, query_scale = self._strip_scale(query)
        key_cache, key_views, key_scale = self._find_views(keys)
        value_cache, value_views, value_scale = self._find_views(values := get_operand(node, value_position))
        layer = self._create_layer(node, query, key_cache, value_cache)
        batch, group_count, _, head_size = self._constants.space.get_shape(key_cache.present)
        for operand, views, cache in ((keys, key_views, key_cache), (values, value_views, value_cache)):
            is_transposed = cache is key_cache and node.op_type == "MatMul"
            shape = self._constants.space.get_shape(operand)
            if len(shape) != 4 or shape[1] not in (layer.head_count, layer.kv_head_count):
                raise ap.Unknown(f"'{operand.name}' is not [batch, heads, keys, head size]")
            repeat_count = layer.head_count // layer.kv_head_count if shape[1] == layer.head_count else 1
            length = self._constants.space.get_shape(cache.present)[2]
            limits = batch, group_count, repeat_count, length, head_size
            names = "<row>", "<group>", "<repeat>", "<key>", "<column>"
            space = self._spaces.setdefault(limits, IndexSpace(self._facts, dict(zip(names, limits)), {}))
            row, group, repeat, key, column = map(space.get_variable, names)
            order = -1 if is_transposed else 1
            index = (row, group * repeat_count + repeat, *(key, column)[::order])
            has_expected_shape = (shape[0], *shape[2:][::order]) == (batch, length, head_size)
            for view in views if has_expected_shape else ():
                index = space.map_index(view, index)
            if not has_expected_shape or index != (row, group, key, column):
                raise ap.Unknown(f"'{operand.name}' is not the cache with each head repeated consecutively")
        if value_scale != 1:
            raise ap.Unknown("the values are scaled after the cache")
        return replace(layer, scale=query_scale * key_scale)

    def _find_views(self, value: ir.Value) -> tuple[Cache, Sequence[ir.Node], float]:
        """Return the cache behind `value`, the nodes between that move elements (last first), and their scale."""
        value, scale = self._strip_scale(value)
        if cache := self.find_cache(value):
            return cache, [], scale
        if not (node := get_producer(value, *RESHAPING_OPS, "Transpose", "Expand")):
            raise ap.Unknown(f"'{value.name}' is not a cache that the model takes, extends and returns")
        cache, views, inner_scale = self._find_views(get_operand(node))
        return cache, [node, *views], scale * inner_scale

    def _create_layer(self, node: ir.Node, query: ir.Value, keys: Cache, values: Cache) -> AttentionLayer:
        get_shape = self._constants.space.get_shape
        attributes = self._facts.ops[node].attributes

        def split_heads(value: ir.Value, attribute: str) -> tuple[Size, ...]:
            match get_shape(value), attributes.get(attribute):
                case (batch, tokens, int(width)), int(count):
                    return batch, count, tokens, width // count
            return get_shape(value)

        key_shape, value_shape = (split_heads(cache.new, "kv_num_heads") for cache in (keys, values))
        match split_heads(query, "q_num_heads"), key_shape:
            case (batch, int(heads), tokens, int(size)), (_, int(groups), _, _) if heads % groups == 0:
                if key_shape == value_shape == (batch, groups, tokens, size):
                    return AttentionLayer(node, query, keys, values, heads, groups, size, scale=1.0)
        shapes = ", ".join(str(list(get_shape(value))) for value in (query, keys.new, values.new))
        raise ap.Unknown(f"the queries, keys and values do not have one static head size: their shapes are {shapes}")
