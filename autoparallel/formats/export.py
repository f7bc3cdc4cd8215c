"""The file `export.json`, which marks a directory as an export so that a later export may replace it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from autoparallel.formats.json_decoding import decode_json, report_corruption
from autoparallel.sharding import ProcessMesh

EXPORT_FILE_NAME = "export.json"


@dataclass(frozen=True)
class _ExportListing:
    format: Literal["autoparallel export"]
    format_version: Literal[1]
    files: dict[str, list[int]]  # file name -> the ranks or stages that read it


def format_export_listing(mesh: ProcessMesh, files: Mapping[str, list[int]], description: Mapping[str, str]) -> str:
    """Return the content of `export.json`. The entries of `description` become top-level keys."""
    sorted_files = dict(sorted(files.items()))
    header = {"format": "autoparallel export", "format_version": 1}
    return json.dumps(header | {**description, "mesh": str(mesh), "files": sorted_files}, indent=2) + "\n"


def parse_exported_files(text: bytes) -> set[str]:
    """Return the names of the other files that the `export.json` with content `text` lists."""
    with report_corruption():
        return decode_json(text, _ExportListing).files.keys() - {EXPORT_FILE_NAME}
