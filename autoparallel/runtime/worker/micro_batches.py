"""Runs a rank's program on one micro-batch after another. Sends do not block, so pipeline stages overlap."""

from collections.abc import Callable

import numpy as np

from autoparallel.formats.batching import Batching
from autoparallel.formats.values import Array, Value
from autoparallel.runtime.protocol.messages import Values

type _RunFunction = Callable[[Values], dict[str, Value]]


def run_in_micro_batches(batching: Batching, run: _RunFunction, feeds: Values) -> dict[str, Value]:
    """Call `run` on as many micro-batches of `feeds` as `batching` chooses for their sizes."""
    sizes = {symbol: int(feeds[name].item()) for symbol, name in batching.size_inputs.items()}
    return run_in_parts(batching, run, feeds, sizes[batching.batch], batching.count_micro_batches(sizes))


def run_in_parts(batching: Batching, run: _RunFunction, feeds: Values, row_count: int, count: int) -> dict[str, Value]:
    """Call `run` on `count` parts of the local `feeds` of a global batch of `row_count` rows, and join the results.

    Every shard of the batch contributes some of its rows to each part, so no row changes its rank.
    """
    if count == 1:
        return run(feeds)
    size_input = batching.size_inputs.get(batching.batch)
    shards = [np.array_split(shard, count) for shard in np.array_split(np.arange(row_count), batching.shards)]
    parts: list[Values] = []
    for index, part_rows in enumerate(zip(*shards)):
        rows = np.concatenate(part_rows)
        part_feeds = {size_input: np.array([len(rows)], np.int64)} if size_input else {}
        for name, (axis, is_split) in batching.inputs.items():
            if name in feeds and is_split:
                part_feeds[name] = np.ascontiguousarray(np.array_split(feeds[name], count, axis)[index])
            elif name in feeds:
                part_feeds[name] = feeds[name].take(rows, axis)
        parts.append(run({**feeds, **part_feeds}))
    order = np.argsort(np.concatenate([shard_rows for part_rows in zip(*shards) for shard_rows in part_rows]))

    def join_output(name: str) -> Array:
        axis, is_split = batching.outputs[name]
        result = np.concatenate([part[name] for part in parts], axis)
        return result if is_split or batching.shards == 1 else result.take(order, axis)

    return {name: join_output(name) if name in batching.outputs else value for name, value in parts[-1].items()}
