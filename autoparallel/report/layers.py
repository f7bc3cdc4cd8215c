"""Finds a model's repeated layers from its structure. Names are not used, because many exporters omit them."""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from autoparallel.formats.plan_record import CollectiveRow, PlanRecord, ReportedPhase

# These untuned values affect only the listing.
MAX_PERIODS = 24
"""The number of candidate layer lengths."""
WINDOW_LENGTHS = (1, 8, 64)
"""Candidate lengths are the distances at which this many consecutive ops recur."""
MIN_FOLDED_OPS = 4
"""A repetition must shorten the listing by this many ops. A shorter one would only fragment it."""
MIN_PLAIN_OPS = 32
"""A repetition with no weight, product or collective to report must be this many ops long."""


type _PropertyTable = Mapping[int, list[Hashable]]


class ListedCollective(NamedTuple):
    """A collective, and the op before or after which it is listed."""

    collective: int
    op: int
    before: bool


class Layer(NamedTuple):
    """Consecutive op sequences (`copies`) that have equal types, sizes and reported properties."""

    block: int  # the innermost block that contains all copies
    copies: list[list[tuple[int, int]]]  # each op, with the block that it is listed in
    collectives: list[list[ListedCollective]]  # of each copy
    phase: ReportedPhase | None


def find_layers(record: PlanRecord) -> list[Layer]:
    """Return the layers of `record`. Every op is in exactly one, and ops that do not repeat form layers of one copy."""
    owners = _assign_owners(record)
    members: dict[int, list[int]] = defaultdict(list)
    for op, owner in enumerate(owners):
        members[owner].append(op)
    trunk = sorted(members)
    blocks, phases = [record.ops[op].block for op in trunk], [record.ops[op].phase for op in trunk]

    listed = _attach_collectives(record, owners)
    properties = _collect_properties(record, listed)

    def build_layer(spans: Sequence[range]) -> Layer:
        layer_blocks = {blocks[position] for span in spans for position in span}
        ancestors = [{0, *record.get_block_path(block)} for block in layer_blocks]
        copies = [[(op, blocks[position]) for position in span for op in members[trunk[position]]] for span in spans]
        collectives = [[entry for op, _ in copy for entry in listed.get(op, ())] for copy in copies]
        return Layer(max(set.intersection(*ancestors)), copies, collectives, phases[spans[0].start])

    def get_properties(span: range) -> list[list[Hashable]]:
        ops = [op for position in span for op in members[trunk[position]]]
        return [[item for op in ops for item in table.get(op, ())] for table in properties]

    def iter_single_layers(positions: range) -> Iterator[Layer]:
        """Yield layers for ops that do not repeat. A new layer starts wherever the block or the phase changes."""
        for _, (first, *rest) in groupby(positions, lambda index: (blocks[index], phases[index])):
            yield build_layer([range(first, first + 1 + len(rest))])

    layers: list[Layer] = []
    end = 0
    for start, period, count in _find_repeats(_tokenize_ops(record, trunk), _count_live_tensors(record, owners, trunk)):
        spans = [range(first, first + period) for first in range(start, start + period * count, period)]
        if any(get_properties(spans[0])) or period * count >= MIN_PLAIN_OPS:
            layers += iter_single_layers(range(end, start))
            layers += (build_layer(list(group)) for _, group in groupby(spans, get_properties))
            end = spans[-1].stop
    return [*layers, *iter_single_layers(range(end, len(trunk)))]


def _assign_owners(record: PlanRecord) -> list[int]:
    """Return, for each op, the trunk op with which it is listed.

    The trunk is the set of ops that depend on both weights and inputs. Weights, masks and positions are listed with
    their first consumer, because exporters put them anywhere, often in the first layer only.
    """
    ops = record.ops
    sources = [[record.tensors[tensor].op for tensor, _ in op.reads] for op in ops]
    producers, replicated_ops = {tensor.op for tensor in record.tensors}, {row.op for row in record.replicated}
    # In a model without weights, every op counts as depending on them.
    weight_dependents = {index for index, op in enumerate(ops) if op.role == "weight"} or set(range(len(ops)))
    for index, op_sources in enumerate(sources):
        if not weight_dependents.isdisjoint(op_sources):
            weight_dependents.add(index)

    # Backward pass: an op is either on the trunk and its own owner, or it takes the earliest owner of its consumers.
    owners: dict[int, int] = {}
    for index in reversed(range(len(ops))):
        if sources[index] and index in producers and not ops[index].fixed:
            owner = owners.get(index)
            lacks_local_owner = owner is None or ops[owner].block != ops[index].block
            if lacks_local_owner or index in weight_dependents or index in replicated_ops:
                owners[index] = index
        if index in owners:
            for source in sources[index]:
                if source < index:  # not a loop's back edge
                    owners[source] = min(owners[index], owners.get(source, len(ops)))

    # Forward pass: a remaining op, such as an output, takes the owner of its first source, or the preceding trunk op.
    latest = min(owners.values(), default=0)
    first_of_block = {ops[owner].block: owner for owner in sorted(owners.values(), reverse=True)}
    for index, op_sources in enumerate(sources):
        # A loop's carried values precede its body, but its counter is inside and its results come after.
        if ops[index].role == "tie" and not op_sources and ops[index].block in first_of_block:
            owners.setdefault(index, first_of_block[ops[index].block])
        elif ops[index].role == "output" and any(ops[row].role == "tie" and row < latest for row in op_sources):
            owners[index] = index
        if owners.get(index) == index:
            latest = index
        owners.setdefault(index, next((owners[source] for source in op_sources if source in owners), latest))
    return [owners[index] for index in range(len(ops))]


def _attach_collectives(record: PlanRecord, owners: Sequence[int]) -> dict[int, list[ListedCollective]]:
    """Return the collectives to list next to each op. One follows its cause, unless it runs in another block."""
    op_blocks = [record.ops[owner].block for owner in owners]
    members: dict[int, list[int]] = defaultdict(list)
    consumers: dict[tuple[int, str], list[int]] = defaultdict(list)
    for index, op in enumerate(record.ops):
        members[op_blocks[index]].append(index)
        for tensor, _ in op.reads:
            consumers[record.tensors[tensor].op, record.tensors[tensor].name].append(index)

    def find_anchor(collective: CollectiveRow) -> tuple[int, bool]:
        block = op_blocks[collective.op] if collective.block is None else collective.block
        in_same_block = op_blocks[collective.op] == block
        if in_same_block and record.ops[collective.op].role != "tie":
            return collective.op, False
        for consumer in consumers.get((collective.op, collective.subject), ()):
            if op_blocks[consumer] == block:
                return consumer, True
        if in_same_block or block not in members:
            return collective.op, False
        return max((op for op in members[block] if op < collective.op), default=members[block][-1]), False

    listed = defaultdict(list)
    for index, collective in enumerate(record.collectives):
        anchor, before = find_anchor(collective)
        listed[anchor].append(ListedCollective(index, anchor, before))
    return dict(listed)


def _tokenize_ops(record: PlanRecord, trunk: Sequence[int]) -> list[int]:
    """Return a token for each op. Tokens are equal for ops of one type whose operands have equal planned sizes."""
    shapes = [tuple(math.prod(size for size, _ in dim) for dim in form.factors) for form in record.forms]
    names = [block.name for block in record.blocks]
    paths = [tuple(names[index] for index in record.get_block_path(block)) for block in range(len(names))]
    ids: dict[Hashable, int] = {}
    ops = map(record.ops.__getitem__, trunk)
    keys = ((paths[op.block], op.phase, op.type, *(shapes[form] for _, form in op.reads)) for op in ops)
    return [ids.setdefault(key, len(ids)) for key in keys]


def _collect_properties(record: PlanRecord, listed: Mapping[int, list[ListedCollective]]) -> Sequence[_PropertyTable]:
    """Return, by op, the properties in which the copies of a layer must agree: layouts, collectives and replication."""
    forms = [repr((form.type.partition("[")[0], form.factors, form.partial)) for form in record.forms]
    layouts, collectives, replicated = properties = [defaultdict[int, list[Hashable]](list) for _ in range(3)]
    for tensor in record.tensors:
        if record.ops[tensor.op].role == "weight" or record.ops[tensor.op].product:
            layouts[tensor.op].append(forms[tensor.form])
    for op, entries in listed.items():
        for row in (record.collectives[entry.collective] for entry in entries):
            if not row.crosses_stages:
                collectives[op].append((row.kind, *row.axes, row.bytes, row.runs, row.phase))
    for replicated_row in record.replicated:
        replicated[replicated_row.op].append(replicated_row.reason)
    return properties


def _count_live_tensors(record: PlanRecord, owners: Sequence[int], trunk: Sequence[int]) -> list[int]:
    """Return the number of live tensors before each op of `trunk`."""
    positions = {op: position for position, op in enumerate(trunk)}
    last_uses = {tensor: positions[owners[index]] for index in trunk for tensor, _ in record.ops[index].reads}
    changes = [0] * (len(trunk) + 1)
    for tensor, end in last_uses.items():
        if (start := positions.get(record.tensors[tensor].op, end)) < end:
            changes[start + 1] += 1
            changes[end + 1] -= 1
    return list(accumulate(changes))


def _find_repeats(tokens: Sequence[int], live_counts: Sequence[int]) -> list[tuple[int, int, int]]:
    """Return the start, period and count of each repetition. In an overlap, the one that saves more lines wins."""

    def get_sort_key(run: tuple[range, int]) -> tuple[int, int]:
        span, period = run
        saved = (len(span) // period - 1) * period
        return -saved, period

    runs = [run for period in _find_periods(tokens) for run in _iter_runs(tokens, period)]
    is_used, repeats = [False] * len(tokens), []
    for span, period in sorted(runs, key=get_sort_key):
        for unused in [list(positions) for used, positions in groupby(span, is_used.__getitem__) if not used]:
            count, slack = divmod(len(unused), period)
            if (count - 1) * period >= MIN_FOLDED_OPS:
                # A layer starts where the fewest tensors pass from one to the next.
                start = min(unused[: slack + 1], key=lambda position: (live_counts[position + period], -position))
                is_used[start : start + count * period] = [True] * (count * period)
                repeats.append((start, period, count))
    return sorted(repeats)


def _find_periods(tokens: Sequence[int]) -> list[int]:
    """Return the most common distances at which a token, or a window of tokens, recurs."""
    distances: Counter[int] = Counter()
    for length in WINDOW_LENGTHS:
        seen: dict[tuple[int, ...], int] = {}
        for position in range(len(tokens) - length + 1):
            if (window := tuple(tokens[position : position + length])) in seen:
                distances[position - seen[window]] += 1
            seen[window] = position
    return [period for period, _ in distances.most_common(MAX_PERIODS)]


def _iter_runs(tokens: Sequence[int], period: int) -> Iterator[tuple[range, int]]:
    """Yield each maximal range of `tokens` that repeats at least twice with `period`, together with `period`."""
    start = 0
    for are_equal, pairs in groupby(map(operator.eq, tokens, tokens[period:])):
        length = sum(1 for _ in pairs)
        if are_equal and length >= period:
            yield range(start, start + length + period), period
        start += length
