"""Renders a plan as one self-contained HTML page. The page's scripts and styles are in `assets/`."""

import base64
import hashlib
import html
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from importlib.resources import files
from string import Template
from typing import Any

from autoparallel.formats.plan_record import CollectiveRow, PlanRecord, ReplicatedRow
from autoparallel.report import explanation
from autoparallel.report.layers import find_layers

SCRIPTS = ("plan", "placement", "figures", "timeline", "details", "tree", "graph", "address", "main")


def render_page(record: PlanRecord, title: str) -> str:
    """Return the HTML page of `record`, with the heading `title`.

    The model's names are embedded only as JSON, and the content security policy blocks all other scripts.
    """
    layers, names = find_layers(record), explanation.collect_value_names(record)
    document = {**record.to_document(), "other_names": [], "lacks_phases": record.lacks_phases}
    collectives = (rows for layer in layers for rows in explanation.group_collective_copies(record, layer))
    replicated = (rows for layer in layers for rows in explanation.group_replicated_copies(record, layer))
    document["collectives"]["advice"] = _build_hint_column(record.collectives, collectives, names)
    document["replicated"]["advice"] = _build_hint_column(record.replicated, replicated, names)
    document["collectives"]["target"] = list(map(_get_target_stage, record.collectives))
    reports = zip(layers, explanation.explain(record, layers).layers)
    document["layers"] = [{**layer._asdict(), "title": report.title, "ops": report.ops} for layer, report in reports]
    script = "\n".join(_read_asset(f"{name}.js") for name in SCRIPTS)
    return Template(_read_asset("page.html")).substitute(
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=_read_asset("page.css"),
        plan=json.dumps({**document, "title": title}, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
    )


def wrap_in_iframe(document: str) -> str:
    """Return `document` in a sandboxed iframe, which isolates it from a notebook's styles and scripts."""
    style = "width:100%;height:760px;border:0"
    return f'<iframe title="Plan" sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(document)}"></iframe>'


def _build_hint_column(
    table: Sequence[CollectiveRow | ReplicatedRow], groups: Iterable[Sequence[int]], names: set[str]
) -> list[dict[str, Any] | None]:
    """Return a flag for each row of `table`: the terminal's if that covers all copies of the layer, else its own."""
    hints: list[dict[str, Any] | None] = [None] * len(table)
    for rows in groups:
        shared = explanation.build_flag_hint([table[row] for row in rows], names)
        covers_all = shared is not None and shared.every_copy
        for row in rows:
            if hint := shared if covers_all else explanation.build_flag_hint([table[row]], names):
                hints[row] = {**asdict(hint), "every_copy": covers_all, "copies": len(rows)}
    return hints


def _get_target_stage(collective: CollectiveRow) -> int | None:
    """Return a Send's target stage. In a file without the `target` column, it is the last stage in the reason."""
    stages = re.findall(r"stage ([0-9]{1,6})", collective.reason)
    if collective.target is None and collective.crosses_stages and stages:
        return int(stages[-1])
    return collective.target


def _read_asset(name: str) -> str:
    return files("autoparallel.report").joinpath("assets", name).read_text("utf-8")
