"""The plan in an annotated model's metadata. It adds the partial values and uneven shards that ONNX cannot express."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from autoparallel.formats.json_decoding import check_format_version, decode_json, report_corruption

METADATA_KEY = "ai.autoparallel.plan"


@dataclass(frozen=True)
class SavedRequest:
    """The fields that all format versions have."""

    version: int
    mesh: str
    ir_version: int  # of the model before it was annotated
    dims: dict[str, int]
    objective: str
    cuts: list[str]
    pins: list[tuple[str, str, str]]  # the block, the name and the layout of each value whose layout the user fixed


@dataclass(frozen=True)
class PlanByPosition(SavedRequest):
    """Format version 1, which identifies nodes by position. It is no longer written."""

    sites: list[tuple[str, list[tuple[str, int]], str]]
    """For each node in graph order: the layouts of its factors, its partial inputs, and their pending reduction."""


@dataclass(frozen=True)
class PlanByName(SavedRequest):
    """Format version 2, which identifies nodes by name."""

    roles: dict[str, str]  # by input
    nodes: dict[str, list[str | None]]
    """The layouts of the inputs and outputs of each sharded node, by node name."""

    def to_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))


type SavedPlan = PlanByPosition | PlanByName
VERSION = 2
_BY_VERSION: dict[int, type[SavedPlan]] = {1: PlanByPosition, VERSION: PlanByName}


def read_saved_plan(text: str) -> SavedPlan:
    """Decode the metadata value `text`. Raise InputError if it is damaged or of a later version."""
    with report_corruption():
        version = check_format_version(decode_json(text, dict[str, Any]), VERSION, "version")
        return decode_json(text, _BY_VERSION[version])
