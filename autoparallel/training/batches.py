"""Validates a step's data, and splits it into micro-batches and each of those into the ranks' shards."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from autoparallel.cluster.memory_limit import MemoryLimit
from autoparallel.errors import InputError
from autoparallel.formats.manifest import Manifest
from autoparallel.formats.model_io import ModelIO, check_is_mapping
from autoparallel.formats.training import LOSS, Coefficient, TrainingSpec
from autoparallel.formats.values import Array, Value, parse_dtype
from autoparallel.sharding.sizes import evaluate, get_symbols, parse_size
from autoparallel.training.conversion import convert_input
from autoparallel.training.labels import check_labels_are_shifted, count_labels, shift_labels
from autoparallel.training.loss_divisors import StatisticsEvaluator

type Feed = Mapping[str, Value]


def split_rows(row_count: int, batch_size: int) -> list[Array]:
    """Return the row indices of each batch. The last one may be shorter."""
    return np.split(np.arange(row_count), range(batch_size, row_count, batch_size))


class BatchSplitter:
    """Converts, validates and splits the feeds of the training step that `manifest` describes."""

    def __init__(self, manifest: Manifest, training: TrainingSpec) -> None:
        partial_loss = training.loss.partial
        internal_inputs = {*training.next_values, *Coefficient, *(partial_loss.inputs if partial_loss else ())}
        self._statistics = StatisticsEvaluator(partial_loss) if partial_loss else None
        self._scalar_types = {spec.name: spec.dtype for spec in manifest.inputs if spec.name in internal_inputs}
        self._specs = {spec.name: spec for spec in manifest.inputs if spec.name not in internal_inputs}
        self._io, self._training = ModelIO(replace(manifest, inputs=tuple(self._specs.values()))), training
        batch_dims = ((self._specs[name].shape or ())[dim] for name, dim in training.rows.items())
        self._memory_limit = MemoryLimit(manifest.memory, set(map(str, batch_dims))) if manifest.memory else None

    @property
    def has_partial_loss(self) -> bool:
        """Whether the model's own loss is a sum over the micro-batches."""
        return self._training.loss.partial is not None

    def convert_feed(self, feed: Feed) -> Feed:
        """Return `feed` as arrays of the model's input types, so that rows can be counted and taken."""
        check_is_mapping(feed)
        specs = self._specs
        return {name: convert_input(specs[name], value) if name in specs else value for name, value in feed.items()}

    def count_rows(self, feed: Feed) -> int:
        """Return the batch size of `feed`, or 1 if no input has a batch dim. Raise InputError if inputs differ."""
        loss = self._training.loss
        if loss.added_input is not None and loss.added_input not in feed:
            shape = ", ".join(map(str, self._specs[loss.added_input].shape or ()))
            raise InputError(f"No value is given for '{loss.added_input}', which the loss {loss} needs: [{shape}].")
        counts = {name: np.shape(feed[name])[dim] for name, dim in self._find_batch_dims(feed)}
        first, rows = next(iter(counts.items()), ("", 1))
        if other := next((name for name, count in counts.items() if count != rows), None):
            raise InputError(f"The inputs have unequal rows: '{first}' has {rows}, and '{other}' has {counts[other]}.")
        if not rows:
            raise InputError(f"The input '{first}' has no rows.")
        return rows

    def take_rows(self, feed: Feed, rows: Array) -> dict[str, Value]:
        """Return `feed` with only the indices `rows` of each input that has a batch dim."""
        return {**feed, **{name: np.take(feed[name], rows, dim) for name, dim in self._find_batch_dims(feed)}}

    def split(self, feed: Feed, batch_size: int | None = None) -> list[list[dict[str, Value]]]:
        """Return the feed of each rank for each micro-batch. A batch with no counted label has no micro-batch.

        With `batch_size`, each group of that many rows is split as a separate step would be. The loss is still
        that of all rows.
        """
        rows = self.count_rows(feed := self.convert_feed(feed))
        feed = {**self._create_empty_caches(rows), **feed}
        self._check_loss_input_shape(feed)
        feed = self._align_labels(feed)
        micro_batch_rows = [
            indices
            for batch_rows in split_rows(rows, batch_size or rows)
            for indices in np.array_split(batch_rows, self._count_within_memory_limit(feed, len(batch_rows)))
        ]
        micro_batches = [
            self._io.split(self.take_rows(feed, indices) if len(micro_batch_rows) > 1 else feed, [LOSS])
            for indices in micro_batch_rows
        ]
        fractions = [len(indices) / rows for indices in micro_batch_rows]
        scalars = self._compute_scalars([micro_batch.values for micro_batch in micro_batches], fractions)
        return [
            [
                rank_feed | {name: np.array(number, self._scalar_types[name]) for name, number in numbers.items()}
                for rank_feed in micro_batch.feeds
            ]
            for micro_batch, numbers in zip(micro_batches, scalars)
        ]

    def count_terms(self, feed: Feed) -> int:
        """Return the number of labels, target elements or rows that the loss of the converted `feed` averages."""
        loss = self._training.loss
        if loss.has_labels:
            return count_labels(self._align_labels(feed)["labels"], loss.classes)
        return self.count_rows(feed) if loss.added_input is None else int(feed[loss.added_input].size)

    def _find_batch_dims(self, feed: Feed) -> Iterable[tuple[str, int]]:
        """Yield each batched input's name and batch dim. Skip those with too few dims: `ModelIO` rejects them."""
        return ((name, dim) for name, dim in self._training.rows.items() if name in feed and np.ndim(feed[name]) > dim)

    def _create_empty_caches(self, row_count: int) -> dict[str, Array]:
        caches = {}
        for name, shape in self._training.empty_caches.items():
            dims = [row_count if dim == self._training.rows.get(name) else size for dim, size in enumerate(shape)]
            if 0 in dims:
                caches[name] = np.zeros(dims, parse_dtype(self._specs[name].dtype or "float32"))
        return caches

    def _count_within_memory_limit(self, feed: Feed, row_count: int) -> int:
        count = self._count_micro_batches(row_count)
        if self._memory_limit is None:
            return count
        sizes = self._io.split(self.take_rows(feed, np.arange(row_count // count)), [LOSS]).io_plan.sizes
        return self._memory_limit.count_micro_batches(sizes, row_count, count, self._training.replicas)

    def _count_micro_batches(self, row_count: int) -> int:
        static_rows, max_count, loss = self._training.fixed_rows, self._training.micro_batches, self._training.loss
        if static_rows is not None and not self._training.rows:
            return 1
        if loss.kind == "output" and loss.inseparable_reason and row_count != static_rows:
            if static_rows is None:
                return 1
            raise InputError(
                f"The model's batch is static, so a step's rows must be {static_rows}, got {row_count}.\n"
                f"Its loss cannot be summed over several batches, since {loss.inseparable_reason}."
            )
        if static_rows is None:
            return min(max_count or 1, -(-row_count // self._training.replicas))
        if row_count % static_rows or row_count // static_rows > (max_count or row_count):
            bound = f" up to {max_count * static_rows}" if max_count else ""
            allowed = f"{static_rows}" if max_count == 1 else f"a multiple of {static_rows}{bound}"
            raise InputError(f"The model's batch is static, so a step's rows must be {allowed}, got {row_count}.")
        return row_count // static_rows

    def _check_loss_input_shape(self, feed: Feed) -> None:
        """Raise InputError unless the labels or the target match the shape of the loss's output.

        A dim such as `T - 1` has no name that `ModelIO` could compare, and the ranks would silently reshape the input.
        """
        loss, dim_expressions = self._training.loss, self._training.scored_shape
        if (input_name := loss.added_input) is None or feed[input_name].ndim != len(dim_expressions):
            return
        sizes = {
            dim: size
            for name, spec in self._specs.items()
            if name != input_name
            for dim, size in zip(spec.shape or (), getattr(feed.get(name), "shape", ()))
            if isinstance(dim, str)
        }
        actual = list(feed[input_name].shape)
        expected = actual.copy()
        for dim, text in enumerate(dim_expressions):
            if text is not None and get_symbols(size := parse_size(text)) <= sizes.keys():
                expected[dim] = evaluate(size, sizes)
        if actual != expected:
            raise InputError(f"The input '{input_name}' has shape {actual}, but '{loss.output}' needs {expected}.")

    def _align_labels(self, feed: Feed) -> Feed:
        """Return `feed` with each label at the position whose logits predict it."""
        loss = self._training.loss
        if not loss.has_labels or (labels := feed["labels"]).ndim < 2:
            return feed
        position_axis = -2 if self._training.rows.get("labels") == labels.ndim - 1 else -1
        if loss.kind == "causal-lm":
            return {**feed, "labels": shift_labels(labels, position_axis)}
        if loss.decoder_input and loss.decoder_input in feed:
            check_labels_are_shifted(labels, feed[loss.decoder_input], position_axis, loss)
        return feed

    def _compute_scalars(self, feeds: list[Feed], fractions: list[float]) -> list[dict[str, float]]:
        """Return the scalar inputs of each micro-batch, with which their losses add up to that of the whole batch.

        `fractions` holds each micro-batch's fraction of the rows. Return [] if the batch has no counted label.
        """
        loss, scale_input = self._training.loss, Coefficient.LOSS_WEIGHT.value
        if name := loss.added_input:
            arrays = [feed[name] for feed in feeds]
            count = sum(count_labels(array, loss.classes) if loss.has_labels else array.size for array in arrays)
            if not any(array.size for array in arrays):
                raise InputError(f"The input '{name}' is empty, so the mean loss is undefined.")
            return [{scale_input: 1 / count}] * len(feeds) if count else []
        if loss.partial is None or self._statistics is None:
            return [{scale_input: 1}]
        totals = self._statistics.compute_totals(feeds, fractions)
        if loss.partial.is_normalized and not any(totals.values()):
            return []
        return [{scale_input: 1, loss.partial.fraction_input: fraction, **totals} for fraction in fractions]
