"""`State`: tensors that stay resident on the ranks between steps, and the operations that generation needs on them."""

import copy
import operator
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from autoparallel.errors import InputError
from autoparallel.formats.model_io import check_is_mapping, check_known_names, normalize_names
from autoparallel.formats.padding import AlignedFeeds, align_tokens, pad_mask
from autoparallel.formats.values import Array, Value
from autoparallel.runtime.executor.executor import Executor
from autoparallel.runtime.session.model import Model
from autoparallel.runtime.session.ragged_caches import RaggedCaches, check_attention_is_described
from autoparallel.runtime.session.remote_state import RemoteState, StatefulJob, build_read_job
from autoparallel.runtime.session.run_options import build_termination_check
from autoparallel.runtime.session.state_reshard import SourceRange, build_reshard_job


class State:
    """Tied tensors that stay on the ranks between steps, such as the KV cache of one conversation.

    `Session.tie` creates a state. A call that fails leaves it unchanged.

    Attributes:
        specs: The `StateSpec` of each tied pair, in the order of the model's inputs.
    """

    def __init__(self, executor: Executor, model: Model, ties: Mapping[str, str]) -> None:
        self._executor, self._model = executor, model
        self._ties = ties  # input name -> output name
        self._untied_outputs = [spec.name for spec in model.manifest.outputs if spec.name not in ties.values()]
        self._input_specs = [spec for spec in model.manifest.inputs if spec.name in ties]
        self.specs = model.manifest.get_state_specs(ties)
        self._lock = threading.RLock()
        self._resident = RemoteState(model.full_placement, {}, {})
        self._ragged = RaggedCaches.from_manifest(model.manifest, self.specs)
        self._mask: Array | None = None  # for ragged caches: which positions are tokens, in the caller's order

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Value],
        run_options: Any = None,
        *,
        last_position: Collection[str] = (),
    ) -> list[Value]:
        """Run one step. Tied inputs are fed in the first step, and afterwards only to replace the resident values.

        A tied output that has no rows, although an untied input has rows, is a placeholder: its input keeps its value.

        Args:
            output_names: The outputs to return. None returns all untied outputs.
            input_feed: The global inputs, by name.
            run_options: As for `Session.run`.
            last_position: The outputs of which only the last position is returned, as for `Session.run`.

        Returns:
            The global outputs, in the order of `output_names`.

        Raises:
            InputError: If an input is missing or invalid, or its padding cannot be applied to the state.
            AutoParallelError: If the step fails, or the ranks have restarted and lost the state.
        """
        check_is_mapping(input_feed)
        with self._lock:
            unfed_names = [name for name in self._resident.handles if name not in input_feed]
            resident = self._resident.select_tensors(unfed_names)
            aligned = self._align_tokens(input_feed, normalize_names(last_position))
            default_outputs, feeds, last = self._untied_outputs, aligned.feeds, aligned.last_position
            step = StatefulJob(self._model, self._ties, resident, feeds, output_names, default_outputs, last)
            step.check_termination = build_termination_check(run_options)
            result: tuple[list[Value], RemoteState] = self._executor.run(step)
            outputs, latest = result
            if step.row_count and (placeholders := self._find_placeholders(latest)):
                if resident.handles:
                    latest = latest.merge(resident.select_tensors(placeholders & resident.handles.keys()))
                if fed_names := placeholders - resident.handles.keys():
                    latest = latest.merge(self._executor.run(step.build_store_feeds_job(fed_names)))
            self._resident, self._mask = latest, aligned.mask
            return aligned.restore_outputs(output_names or default_outputs, outputs)

    @property
    def shapes(self) -> dict[str, tuple[int, ...] | None]:
        """The global shape of each resident tensor, by input name. It is None for a non-tensor value."""
        return dict(self._resident.shapes)

    def read(self, input_names: Sequence[str] | None = None) -> dict[str, Value]:
        """Fetch resident tensors from the ranks, without running a step.

        Args:
            input_names: The tied inputs to fetch. None fetches all.

        Returns:
            The global values, by input name.

        Raises:
            InputError: If the state is empty, or a name is not a tied input.
        """
        resident = self._require_resident()
        names = list(resident.handles if input_names is None else normalize_names(input_names))
        check_known_names(names, resident.handles, "tied input")
        values: dict[str, Value] = self._executor.run(build_read_job(resident, names))
        return values

    def copy(self) -> State:
        """Return an independent state with the same values. They share memory until one of the two changes."""
        duplicate = copy.copy(self)
        duplicate._lock = threading.RLock()
        return duplicate

    def select(self, rows: Iterable[int]) -> None:
        """Keep only the given rows of the batch.

        Args:
            rows: The row indices, in their new order. An index may be negative or repeated.

        Raises:
            InputError: If the state is empty or has no dynamic batch dim, or an index is out of range.
        """
        with self._lock:
            resident, batch = self._require_resident(), self._require_batch_dim()
            self._check_batch_axes_known(batch)
            row_count, ranges = self._get_dim_size(resident, batch), list[SourceRange]()
            for row in (indices := _to_integers(rows, "rows")):
                if not -row_count <= row < row_count:
                    raise InputError(f"State.select: row {row} is out of range for a state of {row_count} rows.")
                if ranges and (ranges[-1].start or 0) + ranges[-1].length == row % row_count:
                    ranges[-1] = ranges[-1]._replace(length=ranges[-1].length + 1)
                else:
                    ranges.append(SourceRange(0, row % row_count, 1))
            self._resident = self._concatenate_ranges([resident], batch, ranges)
            self._mask = None if self._mask is None else self._mask[indices]

    def truncate(self, stop: int, *, start: int = 0, dim: str | None = None) -> None:
        """Keep only the positions from `start` up to, but excluding, `stop`.

        Args:
            stop: The end of the range to keep.
            start: The first position to keep.
            dim: The name of the dim to truncate. By default, the dim that grows with each step.

        Raises:
            InputError: If the range is invalid, the dim is ambiguous, or the state cannot drop those positions, as a
                recurrent state cannot.
        """
        with self._lock:
            resident, (start, stop) = self._require_resident(), _to_integers([start, stop], "start and stop")
            symbol = None if dim is None else self._resolve_dim(dim)
            if self._ragged and self._ragged.growing_dims and symbol in (None, *self._ragged.growing_dims):
                self._truncate_ragged(self._ragged, start, stop, is_dim_named=dim is not None)
                return
            if symbol is None and start:
                check_attention_is_described(self._model, f"State.truncate with start={start}")
            symbol = symbol or self._find_growing_dim()
            if self._ragged:
                self._ragged.check_is_not_sliding(symbol)
            _check_positions(start, stop, self._get_dim_size(resident, symbol))
            self._resident = self._concatenate_ranges([resident], symbol, [SourceRange(0, start, stop - start)])

    def join(self, other: State, *, pad: Literal["left", "right"] | None = None) -> None:
        """Append the rows of `other` to this state.

        Args:
            other: A state of the same session with the same ties. It is not modified.
            pad: The side on which the shorter state is padded with zeros, which the caller's mask must hide. The caches
                of attention that takes row lengths are always stored with the padding on the right.

        Raises:
            InputError: If the states are incompatible, or their lengths differ and `pad` is None.
        """
        if not isinstance(other, State) or (other._model, other._ties) != (self._model, self._ties):
            raise InputError("Only states of one session, with the same ties, can be joined.")
        if pad not in ("left", "right", None):
            raise InputError(f"pad must be 'left' or 'right', got {pad!r}.")
        with self._lock:
            operands, masks = [self._resident, other._resident], [self._mask, other._mask]
            if not all(resident.handles for resident in operands):
                if operands[1].handles:
                    self._resident, self._mask = operands[1], masks[1]
                return
            batch = self._require_batch_dim()
            if unbatched := [state.input for state in self.specs if state.batch_axis is None]:
                raise InputError(f"State.join: input '{unbatched[0]}' has no dim named '{batch}'.")
            for symbol in self._get_non_batch_dims():
                sizes = {self._get_dim_size(resident, symbol) for resident in operands}
                if pad == "left" and len(sizes) > 1:
                    check_attention_is_described(self._model, "State.join with pad='left'")
                side = self._ragged.get_padding_side(symbol, pad) if self._ragged and len(sizes) > 1 else pad
                operands = [self._pad_dim(resident, symbol, max(sizes), side) for resident in operands]
            ranges = [SourceRange(index, 0, self._get_dim_size(state, batch)) for index, state in enumerate(operands)]
            self._resident = self._concatenate_ranges(operands, batch, ranges)
            known = [mask for mask in masks if mask is not None]
            width = max((mask.shape[1] for mask in known), default=0)
            self._mask = np.concatenate([pad_mask(mask, width, pad) for mask in known]) if len(known) == 2 else None

    def reset(self) -> None:
        """Empty the state. Each rank frees the memory at its next step, as after the state is garbage-collected."""
        with self._lock:
            self._resident, self._mask = RemoteState(self._model.full_placement, {}, {}), None

    def _align_tokens(self, feeds: Mapping[str, Value], last_position: Collection[str]) -> AlignedFeeds:
        ragged = self._ragged
        continues_cache = ragged is not None and feeds.keys().isdisjoint(ragged.attention.caches)
        past_lengths = self._mask.sum(1) if continues_cache and self._mask is not None else None
        aligned = align_tokens(self._model.manifest, feeds, last_position, past_lengths)
        if ragged and aligned.is_token is not None:
            ragged.check_ignores_padding(aligned.has_past)
        return aligned

    def _truncate_ragged(self, ragged: RaggedCaches, start: int, stop: int, is_dim_named: bool) -> None:
        resident = self._resident
        length = min(self._get_dim_size(resident, symbol) for symbol in ragged.growing_dims)
        _check_positions(start, stop, length)
        mask = None if self._mask is None else pad_mask(self._mask, length, "right")
        offset = ragged.count_leading_tokens(mask, start)
        drops_tokens = offset > 0 or (stop < length if mask is None else mask[:, stop:].any())
        if drops_tokens and not is_dim_named:
            ragged.check_can_drop_tokens(resident.shapes, mask, offset)
        for symbol in ragged.growing_dims:
            resident = self._concatenate_ranges([resident], symbol, [SourceRange(0, offset, stop - start)])
        self._resident, self._mask = resident, None if mask is None else mask[:, start:stop]

    def _find_placeholders(self, resident: RemoteState) -> set[str]:
        """Return the tensors that have no rows. If only tied inputs have rows, as in a queue, none is a placeholder."""
        if self._model.input_batch_axes.keys() <= self._ties.keys():
            return set()
        batched = [(state.input, state.batch_axis) for state in self.specs if state.batch_axis is not None]
        return {name for name, axis in batched if (shape := resident.shapes.get(name)) and not shape[axis]}

    def _require_resident(self) -> RemoteState:
        if not (resident := self._resident).handles:
            raise InputError("The state is empty.\nRun a step first.")
        return resident

    def _require_batch_dim(self) -> str:
        if self._model.batch_symbol is None or all(state.batch_axis is None for state in self.specs):
            raise InputError("The state has no rows, as none of its inputs has a batch of dynamic size.")
        return self._model.batch_symbol

    def _check_batch_axes_known(self, batch: str) -> None:
        """Raise InputError if a tensor may have rows under another dim name, which `select` would not reorder."""
        batched_specs = (spec for spec in self._model.manifest.inputs if spec.find_axis(batch) is not None)
        other_dims = {size for spec in batched_specs for size in spec.shape or ()}
        for spec in (spec for spec in self._input_specs if spec.find_axis(batch) is None):
            if spec.shape is None or any(isinstance(size, str) and size not in other_dims for size in spec.shape):
                raise InputError(
                    f"State.select: input '{spec.name}' has no dim named '{batch}', but may have rows.\n"
                    "If it has, declare it as a tensor with that dim, and partition again."
                )

    def _get_dim_size(self, resident: RemoteState, symbol: str) -> int:
        dims = ((resident.shapes[spec.name], spec.find_axis(symbol)) for spec in self._input_specs)
        sizes = {shape[dim] for shape, dim in dims if shape and dim is not None}
        if len(sizes) > 1:
            raise InputError(f"The state's tensors disagree on the dim '{symbol}': it is {sorted(sizes)}.")
        return sizes.pop()

    def _get_non_batch_dims(self) -> list[str]:
        sizes = (size for spec in self._input_specs for size in spec.shape or ())
        return list(dict.fromkeys(size for size in sizes if isinstance(size, str) and size != self._model.batch_symbol))

    def _resolve_dim(self, name: str) -> str:
        """Return the manifest's symbol for the dim `name`, which may also be the source model's name for it."""
        dims, symbols = self._get_non_batch_dims(), dict[str, str]()
        for spec in self._input_specs:
            for symbol, declared in zip(spec.shape or (), self._model.manifest.get_declared_shape(spec)):
                symbols |= dict.fromkeys((str(declared), str(symbol)), str(symbol)) if symbol in dims else {}
        check_known_names([name], symbols, "tied dim")
        return symbols[name]

    def _find_growing_dim(self) -> str:
        """Return the symbol of the states' growing axes. If they have none, return their only non-batch dim."""
        dims, growing = self._get_non_batch_dims(), set[int | str]()
        for spec, state in zip(self._input_specs, self.specs):
            if spec.shape is None or set(dims).isdisjoint(spec.shape):
                raise InputError(f"State.truncate: input '{spec.name}' has no positions, so no token can be removed.")
            growing.update(spec.shape[axis] for axis in state.growing_axes)
        if len(candidates := growing or set(dims)) > 1:
            raise InputError(f"State.truncate: the dim is ambiguous.\nPass one of {', '.join(dims)} as dim.")
        return str(candidates.pop())

    def _pad_dim(self, resident: RemoteState, symbol: str, length: int, side: str | None) -> RemoteState:
        size = self._get_dim_size(resident, symbol)
        if size == length:
            return resident
        if side is None:
            raise InputError(f"The dim '{symbol}' is {size} in one state and {length} in the other.\nGive pad='left'.")
        ranges = [SourceRange(0, None, length - size), SourceRange(0, 0, size)]
        return self._concatenate_ranges([resident], symbol, ranges if side == "left" else ranges[::-1])

    def _concatenate_ranges(
        self, sources: Sequence[RemoteState], symbol: str, ranges: Sequence[SourceRange]
    ) -> RemoteState:
        """Concatenate `ranges` of `sources` along `symbol`. The result stays on its replica if it fits."""
        model, resident, length = self._model, sources[0], sum(part.length for part in ranges)
        exceeds_replica = symbol == model.batch_symbol and not model.fits_one_replica(length or 1)
        are_all_batched = all(state.batch_axis is not None for state in self.specs)
        placement = model.full_placement if exceeds_replica and are_all_batched else resident.placement
        shapes = [(spec.shape or (), resident.shapes.get(spec.name) or ()) for spec in self._input_specs]
        sizes = {dim: size for dims, shape in shapes for dim, size in zip(dims, shape) if isinstance(dim, str)}
        model.check_state_size(sizes | {symbol: length}, placement)
        return resident.merge(self._executor.run(build_reshard_job(model, sources, symbol, ranges, placement)))


def _check_positions(start: int, stop: int, length: int) -> None:
    if not 0 <= start <= stop <= length:
        raise InputError(f"State.truncate: start={start}, stop={stop} is invalid, as the state has {length} positions.")


def _to_integers(values: Iterable[Any], parameter_name: str) -> list[int]:
    try:
        numbers = values.tolist() if hasattr(values, "tolist") else list(values)
        if any(isinstance(number, bool) for number in numbers):
            raise TypeError("got a mask of booleans")
        return list(map(operator.index, numbers))
    except TypeError as error:
        raise InputError(f"{parameter_name} must be integers: {error}.") from None
