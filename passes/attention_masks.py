"""Proves that the masks of attention are causal, for all sizes, given a right-padded attention mask.

The mask is evaluated at a symbolic (row, head, query, key). A comparison must either have one result for all indices,
or compare the distance from the key to the query with a constant. Those constants divide the distances into intervals
in which the evaluation takes the same path, so one evaluation per interval covers all indices.
"""

from collections.abc import Sequence
from functools import cache

import onnx_ir as ir

import autoparallel as ap
from autoparallel.pass_api import Facts, Size, describe_node, get_symbols, symbol

from .attention_matching import AttentionLayer, Mask
from .symbolic_elements import Element, ElementEvaluator
from .symbolic_indices import Index, IndexSpace

_MAX_HIDDEN_BIAS = -1e4  # the highest bias with which exporters hide a key
_ROW, _HEAD, _QUERY, _KEY = _VARIABLES = "<row>", "<head>", "<query>", "<key>"


class StepDims:
    """The dims of a decoding step, which all `layers` must share.

    Attributes:
        attention_mask: The input [batch, cached and new tokens].
        length_symbols: The symbols for the length of a cache and for the width of `attention_mask`.
    """

    def __init__(self, program: ap.Program, layers: Sequence[AttentionLayer]) -> None:
        self.facts: Facts = program.facts
        get_shape = IndexSpace(self.facts, {}, {}).get_shape
        queries = {(shape[0], shape[-2]) for shape in (get_shape(layer.query) for layer in layers)}
        pasts = [get_shape(cache.past) for layer in layers for cache in (layer.keys, layer.values)]
        if len(queries) > 1:
            raise ap.Unknown("the layers differ in their batch size or their number of tokens")
        ((self.batch, self.token_count),) = queries
        input_dims = {size for value in program.main_block.inputs for size in self.facts.infos[value].shape or ()}
        if not isinstance(self.token_count, int) and self.token_count not in input_dims:
            raise ap.Unknown(f"the number of new tokens, {self.token_count}, is not a dim of an input")
        self.past_length = pasts[0][2]
        lengths = {shape[2] for shape in pasts}
        if any(isinstance(length, int) or length == self.token_count for length in lengths):
            raise ap.Unknown("the length of a cache is not a dynamic dim of its own")
        masks = {
            value: shape[1]
            for value in program.main_block.inputs
            if len(shape := self.facts.infos[value].shape or ()) == 2 and shape[0] == self.batch
            if not isinstance(shape[1], int) and shape[1] not in (self.token_count, *lengths)
        }
        if len(masks) != 1:
            raise ap.Unknown(f"{len(masks)} inputs have the shape of an attention mask, [batch, total length]")
        ((self.attention_mask, width),) = masks.items()
        self._aliases = {str(width): self.past_length + self.token_count}
        self._aliases |= dict.fromkeys(map(str, lengths), self.past_length)
        self.length_symbols = frozenset(self._aliases)

    def get_score_shape(self, head_count: int) -> Index:
        return self.batch, head_count, self.token_count, self.past_length + self.token_count

    def create_space(self, head_count: int) -> IndexSpace:
        return IndexSpace(self.facts, dict(zip(_VARIABLES, self.get_score_shape(head_count))), self._aliases)

    def depends_on_length(self, value: ir.Value) -> bool:
        """Return True if the shape or the known contents of `value` contain one of `length_symbols`."""
        info = self.facts.infos[value]
        return any(get_symbols(size) & self.length_symbols for size in (*(info.shape or ()), *(info.contents or ())))

    def find_position_axis(self, value: ir.Value) -> int | None:
        """Return the token axis of `value` if it holds the new tokens' positions, counted from the cache's length."""
        dtype, shape, *_ = self.facts.infos[value]
        if dtype != ir.DataType.INT64 or not shape or shape[0] not in (1, self.batch):
            return None
        if [size for size in shape[1:] if size != 1] != [self.token_count]:
            return None
        space, axis = self.create_space(1), shape.index(self.token_count, 1)
        index = [0 if shape[0] == 1 else space.get_variable(_ROW), *[0] * (len(shape) - 1)]
        index[axis] = space.get_variable(_QUERY)
        try:
            position = ElementEvaluator(space).evaluate(value, tuple(index))
        except ap.Unknown:
            return None
        return axis if position == self.past_length + index[axis] else None


class _MaskEvaluator(ElementEvaluator):
    """Assumes that the query is a real token, and that the key is `distance` positions before it.

    `breakpoints` receives each distance at which some comparison's result differs from that at the next lower one.
    """

    def __init__(self, dims: StepDims, head_count: int, distance: int, is_token: bool, breakpoints: set[int]) -> None:
        super().__init__(dims.create_space(head_count))
        self._dims, self._distance, self._is_token, self._breakpoints = dims, distance, is_token, breakpoints
        self._index, self._shape = tuple(map(self.space.get_variable, _VARIABLES)), dims.get_score_shape(head_count)
        self._symbolic_distance = dims.past_length + self._index[2] - symbol(_KEY)

    def is_key_visible(self, layer: AttentionLayer) -> bool:
        is_kept = [self._is_score_kept(mask) for mask in layer.masks]  # a list, so that every mask is checked
        return all(is_kept) and (self._distance >= 0 or not layer.is_causal)

    def _is_score_kept(self, mask: Mask) -> bool:
        """Return True if `mask` leaves the score unchanged, and False if it hides the key. Otherwise raise Unknown."""
        element = self.evaluate_broadcast(mask.tensor, self._index, self._shape)
        if isinstance(element, float):
            is_kept, bias = element == 0, element
        elif self.space.facts.infos[mask.tensor].dtype == ir.DataType.BOOL:
            is_kept, bias = element == mask.keep_if, mask.fill
        else:
            raise ap.Unknown("it has an integer type")
        if not (is_kept or bias <= _MAX_HIDDEN_BIAS):
            raise ap.Unknown("it changes scores without hiding them")
        return is_kept

    def read_input(self, value: ir.Value, index: Index) -> Element:
        if value is not self._dims.attention_mask or index != (self._index[0], self._index[3]):
            return super().read_input(value, index)
        dtype = self.space.facts.infos[value].dtype
        return float(self._is_token) if dtype and dtype.is_floating_point() else int(self._is_token)

    def is_nonnegative(self, size: Size) -> bool:
        if isinstance(offset := size - self._symbolic_distance, int):
            self._breakpoints.add(-offset)
            return self._distance + offset >= 0
        if isinstance(offset := size + self._symbolic_distance, int):
            self._breakpoints.add(offset + 1)
            return offset - self._distance >= 0
        return super().is_nonnegative(size)


def prove_windows(dims: StepDims, layers: Sequence[AttentionLayer]) -> list[int | None]:
    """Return how many of the latest tokens a query sees in each layer, its own included, or None if it sees all.

    Raises:
        Unknown: Unless each layer hides all padding and all later tokens, and no other tokens within its window.
    """
    breakpoints = {0}

    @cache
    def get_evaluator(head_count: int, distance: int, is_token: bool) -> _MaskEvaluator:
        return _MaskEvaluator(dims, head_count, distance, is_token, breakpoints)

    def prove_window(layer: AttentionLayer) -> int | None:
        visibility: dict[int, bool] = {}
        while distances := {point + offset for point in breakpoints for offset in (-1, 0)} - visibility.keys():
            for distance in distances:
                visibility[distance] = get_evaluator(layer.head_count, distance, True).is_key_visible(layer)
                if get_evaluator(layer.head_count, distance, False).is_key_visible(layer):
                    raise ap.Unknown(f"it does not hide the padding that '{dims.attention_mask.name}' marks")
        if any(is_visible for distance, is_visible in visibility.items() if distance < 0):
            raise ap.Unknown("a query sees later tokens")
        window = min((distance for distance in visibility if distance >= 0 and not visibility[distance]), default=None)
        if window == 0 or (window and any(visibility[distance] for distance in visibility if distance > window)):
            raise ap.Unknown("the tokens that a query sees are not the latest ones")
        return window

    windows = []
    for layer in layers:
        try:
            windows.append(prove_window(layer))
        except ap.Unknown as error:
            raise ap.Unknown(f"the mask of {describe_node(layer.node)} is not provably causal: {error}") from None
    return windows
