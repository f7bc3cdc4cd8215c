"""Splits validation data into batches whose weighted losses add up to the loss of all rows."""

from collections.abc import Iterator
from numbers import Integral

from autoparallel.errors import InputError
from autoparallel.training.batches import BatchSplitter, Feed, split_rows
from autoparallel.training.remote_weights import MicroBatches


def split_validation_data(
    batches: BatchSplitter, feed: Feed, batch_size: int | None
) -> Iterator[tuple[MicroBatches, float]]:
    """Yield `feed` in parts of at most `batch_size` rows, each with the weight of its loss."""
    if batch_size is not None and (not isinstance(batch_size, Integral) or batch_size < 1):
        raise InputError(f"batch_size must be a positive integer, got {batch_size!r}.")
    row_count = batches.count_rows(feed := batches.convert_feed(feed))
    batch_size, has_terms = batch_size or row_count, False
    if batches.has_partial_loss:
        for micro_batch in batches.split(feed, batch_size):
            has_terms = True
            yield [micro_batch], 1
    else:
        total_count = batches.count_terms(feed)
        for rows in split_rows(row_count, batch_size):
            batch = batches.take_rows(feed, rows) if batch_size < row_count else feed
            if term_count := batches.count_terms(batch):
                has_terms = True
                yield batches.split(batch), term_count / total_count
    if not has_terms:
        raise InputError("The validation data has no counted label or target, so its loss is undefined.")
