"""Formats an `Explanation` for the terminal."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from autoparallel.report.explanation import (
    CollectiveReport,
    Explanation,
    FlagHint,
    LayerReport,
    LayoutReport,
    ReplicatedReport,
)
from autoparallel.report.labels import OPTIMIZER_STATE
from autoparallel.report.memory import format_memory_parts
from autoparallel.report.text import format_bytes, format_seconds, format_table

_WEIGHT_TYPES = ("weight", OPTIMIZER_STATE)


def format_explanation(explanation: Explanation) -> str:
    largest = max(explanation.memory, key=lambda rank: rank["peak"])
    peak = f"{format_bytes(largest['peak'])} on rank {explanation.memory.index(largest)}"
    lacks_phases = bool(explanation.training) and not any(layer.phase for layer in explanation.layers)
    batches = f", in {explanation.micro_batches} micro-batches" if explanation.micro_batches > 1 else ""
    header = {
        "Mesh": [explanation.mesh],
        "Planned for": explanation.planned_for,
        **explanation.training,
        "Predicted step": [format_seconds(explanation.step_seconds) + batches],
        "Predicted peak": [peak, *format_memory_parts(largest, weights_include_state=lacks_phases)],
        "Collectives": [_format_call_count(explanation)],
        "Note": explanation.notes,
        "Between stages": [line for send in explanation.between_stages for line in _format_collective(send, "main")],
    }
    has_stages = any(layer.stages != [0] for layer in explanation.layers if layer.stages)
    layers = (_format_layer(layer, has_stages) for layer in explanation.layers)
    return "\n\n".join([_format_escaped_table(header.items()), *layers])


def _format_call_count(explanation: Explanation) -> str:
    call_count, tensor_count = explanation.collective_calls, explanation.collective_tensors
    calls = "1 call" if call_count == 1 else f"{call_count} calls"
    if tensor_count > call_count:
        return f"{calls} for {tensor_count} tensors; each tensor of a fused call is listed separately"
    return calls if call_count else "none"


def _format_escaped_table(rows: Iterable[tuple[str, Sequence[str]]]) -> str:
    """Escape line breaks, so that a name in the model cannot start a new line."""
    return format_table((label, [line.replace("\n", "\\n") for line in lines]) for label, lines in rows)


def _format_layer(layer: LayerReport, has_stages: bool) -> str:
    ops, time = "1 op" if layer.ops == 1 else f"{layer.ops} ops", format_seconds(layer.seconds)
    heading = f"{layer.copies} alike, each of {ops} and {time}" if layer.copies > 1 else f"{ops}, {time}"
    if layer.phase:
        heading += f", {layer.phase}"
    if layer.block != "main":
        heading += f", in {layer.block}"
    if has_stages:
        heading += f", on {'stages' if len(layer.stages) > 1 else 'stage'} {', '.join(map(str, layer.stages))}"
    if layer.title:
        heading += f": {layer.title}"
    replicated = [f"{count} of {ops} whole along {axis}" for axis, count in layer.ops_whole_along.items() if count]
    rows = {
        "Layers" if layer.copies > 1 else "Once": [heading],
        "  Layouts": _format_layouts(layer.layouts),
        "  Collectives": [line for entry in layer.collectives for line in _format_collective(entry, layer.block)],
        "  Replicated": [*replicated, *_format_replicated(layer.replicated)],
    }
    return _format_escaped_table((f"{label:14}", lines) for label, lines in rows.items())


def _format_layouts(entries: Sequence[LayoutReport]) -> list[str]:
    """Omit the replicated weights, which are listed under "Replicated" with their reason."""
    listed = [entry for entry in entries if entry.role not in _WEIGHT_TYPES or entry.layout.strip("_,")]
    role_width = max((len(entry.role) for entry in listed), default=0)
    layout_width = max((len(entry.layout) for entry in listed), default=0)
    return [f"{entry.role:{role_width}}  {entry.layout:{layout_width}}  {entry.name}  {entry.type}" for entry in listed]


def _format_collective(collective: CollectiveReport, layer_block: str) -> Iterator[str]:
    location = f", in {collective.block}" if collective.block != layer_block else ""
    frequency = f", {collective.runs:g} times a step" if collective.runs != 1 else ""
    fused = f", in a fused call of {collective.call_tensors} tensors" if collective.fused else ""
    phase = f", {collective.phase}" if collective.phase else ""
    operation = f"{collective.kind} over {'+'.join(collective.axes)}{phase}"
    yield f"{operation}, {format_bytes(collective.bytes)}{frequency}{location}{fused}: '{collective.subject}'"
    yield f"  {collective.reason}"
    yield from _format_hint(collective.change)


def _format_replicated(entries: Sequence[ReplicatedReport]) -> Iterator[str]:
    """Group `entries` by type and reason, and show the flag for the largest of each group."""
    groups = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: -entry.bytes):
        groups[entry.type, entry.reason].append(entry)
    for (kind, reason), group in groups.items():
        more = f" and {len(group) - 1} more" if len(group) > 1 else ""
        size_text = f", {format_bytes(sum(weight.bytes for weight in group))}" if kind in _WEIGHT_TYPES else ""
        yield f"{kind} '{group[0].name}'{more}{size_text}: {reason}"
        yield from _format_hint(group[0].change)


def _format_hint(hint: FlagHint | None) -> Iterator[str]:
    if hint:
        scope = "" if hint.every_copy else " (in the first of these layers)"
        yield f"  {hint.flag}  # {hint.effect}{scope}"
