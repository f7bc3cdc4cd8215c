"""Finds attention: a fused op, or a product of activations whose result goes through a softmax into another product."""

from collections.abc import Iterable
from typing import NamedTuple

from autoparallel.plan.graph import Endpoint, NodeKind, PlanGraph, PlanNode, Tensor
from autoparallel.rules.traits import Primitive
from autoparallel.sharding import Size
from autoparallel.sharding.sizes import product


class Attention(NamedTuple):
    products: frozenset[PlanNode]
    scores: frozenset[Endpoint]  # the sources of the tensors with one element per (query, key) pair
    caches: frozenset[Endpoint]  # the sources of the states that attention reads, and of the tensors derived from them


def find_attention(graph: PlanGraph) -> Attention:
    products = {node for node in graph.nodes if node.traits.attention}
    scores: set[Endpoint] = set()
    for softmax in (node for node in graph.nodes if node.traits.primitive is Primitive.SOFTMAX and node.results):
        upstream, logits = _find_nearest_products([softmax.tensors[0]], is_forward=False)
        downstream, probabilities = _find_nearest_products(softmax.results.values(), is_forward=True)
        score_products = [node for node in upstream if not is_projection(node)]
        if score_products and downstream:
            products.update(score_products, downstream)
            scores.update(tensor.source for tensor in (*logits, *probabilities))
    states = (state_input.tensors[0] for state_input, _ in graph.states if not state_input.is_weight)
    caches = (tensor.source for state in states for tensor in _find_cache_tensors(products, state))
    return Attention(frozenset(products), frozenset(scores), frozenset(caches))


def _find_cache_tensors(products: set[PlanNode], state: Tensor) -> list[Tensor]:
    """Return the tensors between `state` and the next products, or an empty list if none of those is in `products`."""
    tensors, reaches_attention = [state], False
    for tensor in tensors:
        for node, _ in tensor.consumers:
            reaches_attention |= node in products
            if node.kind is NodeKind.OP and not node.is_product and not node.signature.unsupported_reason:
                tensors += [result for result in node.results.values() if result not in tensors]
    return tensors if reaches_attention else []


def is_projection(node: PlanNode) -> bool:
    """Return True if one of the two operands that the product `node` multiplies is computed from weights alone."""
    return any(tensor.from_weights for position, tensor in node.operands.items() if position < 2)


def _find_nearest_products(start: Iterable[Tensor], is_forward: bool) -> tuple[list[PlanNode], list[Tensor]]:
    """Search from `start` through tensors of equal size. Return the products and the tensors that were reached."""
    products, tensors = [], list(start)
    size = _count_elements(tensors[0])
    for tensor in tensors:
        for node, _ in tensor.consumers if is_forward else [tensor.source]:
            if node.is_product:
                products.append(node)
            elif node.kind in (NodeKind.OP, NodeKind.ANNOTATION):
                adjacent = (node.results if is_forward else node.operands).values()
                tensors += [other for other in adjacent if other not in tensors and _count_elements(other) == size]
    return products, tensors


def _count_elements(tensor: Tensor) -> Size:
    operand = tensor.producer.signature.tensors[tensor.source.position]
    return product(operand.shape) if operand else 0
