"""The manifest's description of attention that takes each row's length instead of a mask."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RaggedAttention:
    """Such an op, like GroupQueryAttention, stores each row's tokens from index 0 and supports no left padding."""

    caches: tuple[str, ...]  # inputs of the shape [batch, heads, length, head size]
    sliding_caches: tuple[str, ...]  # the caches that evict their oldest entries
    query_dims: tuple[int | str, ...]  # the batch size and the number of new tokens
    mask: str | None  # the input whose row sums are the lengths
    last_indices: str | None  # the input that holds each length less 1, in a model without `mask`
    has_implicit_positions: bool  # a token's position follows from its row's length
    has_uniform_lengths: bool = False  # the model computes the lengths from shapes, so all rows have the same
    has_bias: bool = False  # the op also takes a bias for each cached position, which may be derived from `mask`
    replaces_mask: bool = False  # a pass made the op, so the source model accepts masks that the op cannot honor
