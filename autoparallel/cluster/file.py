"""Reads and writes cluster files. Every earlier format version must remain readable."""

import math
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from autoparallel.cluster.hardware import Cluster, Device, Link
from autoparallel.cluster.units import BANDWIDTH, FLOPS, SIZE, TIME, Quantity, format_latency, format_rate, format_size
from autoparallel.errors import InputError, suggest_name
from autoparallel.formats.tables import read_table

FORMAT_VERSION = 2
"""Version 2 adds `device_links` and `step_latency`. All other keys are as in version 1."""
DEVICE_LINK_LATENCY = 10e-6
PRESETS = Path(__file__).with_name("presets")

_DEVICE_QUANTITIES = {
    "memory": SIZE,
    "flops": FLOPS,
    "flops_16bit": FLOPS,
    "flops_conv": FLOPS,
    "memory_bandwidth": BANDWIDTH,
    "cache_bandwidth": BANDWIDTH,
    "host_bandwidth": BANDWIDTH,
    "op_latency": TIME,
    "step_latency": TIME,
}
_LINK_QUANTITIES = {"bandwidth": BANDWIDTH, "latency": TIME}


def read_cluster(source: str | os.PathLike[str]) -> Cluster:
    """Read the cluster from `source`: the path of a JSON or TOML file, or the name of a preset."""
    path = Path(source)
    if not os.path.isfile(path):
        presets = {preset.stem: preset for preset in sorted(PRESETS.glob("*.toml"))}
        if not os.path.exists(path) and str(source).lower() not in presets:
            hint = f"the presets are {', '.join(presets)}"
            raise InputError(f"there is no cluster file {path}, and no preset of that name; {hint}")
        path = presets.get(str(source).lower(), path)
    table = read_table(path)
    try:
        return _parse_cluster(table)
    except InputError as error:
        raise InputError(f"in {path}, {error}") from None


def _parse_cluster(table: Mapping[str, Any]) -> Cluster:
    if (version := _parse_count(table, "format_version", "")) > FORMAT_VERSION:
        if version == math.inf:
            raise InputError(f"format_version is missing: a cluster file starts with format_version = {FORMAT_VERSION}")
        raise InputError(f"format_version is {version}, and this autoparallel reads 1 to {FORMAT_VERSION}; upgrade it")
    if version == 1 and "device_links" in table:
        raise InputError("device_links is not a key of format version 1: write format_version = 2")
    _check_keys(table, "", ["format_version", "devices", "devices_per_host", "links", "device_links"], ["devices"])
    entries = table["devices"] if isinstance(table["devices"], list) else [table["devices"]]
    if not entries:
        raise InputError("devices is empty")
    devices = tuple(_parse_device(entry, f"devices[{index}].") for index, entry in enumerate(entries))
    for index, (_, count) in enumerate(devices[:-1]):
        if count == math.inf:
            raise InputError(f"devices[{index}].count is missing: only the last kind of device may be unlimited")
    per_host = _parse_count(table, "devices_per_host", "")
    is_multi_host = per_host < sum(count for _, count in devices)
    links = _parse_links(table, "links", Link(), required=["between"] if is_multi_host else [])
    device_links = _parse_links(table, "device_links", Link(latency=DEVICE_LINK_LATENCY), required=[])
    inside, between = links.get("inside", Link()), links.get("between", Link())
    return Cluster(devices, per_host, inside, between, device_links.get("inside"), device_links.get("between"))


def _parse_device(entry: Any, prefix: str) -> tuple[Device, float]:
    _check_keys(entry, prefix, ["count", *_DEVICE_QUANTITIES], ["flops", "memory_bandwidth"])
    values = _parse_quantities(entry, prefix, _DEVICE_QUANTITIES)
    defaults = dict.fromkeys(["flops_16bit", "flops_conv"], values["flops"])
    defaults["cache_bandwidth"] = values["memory_bandwidth"]
    return Device(**defaults | values), _parse_count(entry, "count", prefix)


def _parse_links(table: Mapping[str, Any], key: str, default: Link, required: Collection[str]) -> dict[str, Link]:
    entries = table.get(key, {})
    _check_keys(entries, f"{key}.", ["inside", "between"], required)
    if "between" in entries and "devices_per_host" not in table:
        raise InputError(f"devices_per_host is missing, and without it {key}.between would not be used")
    return {name: _parse_link(entry, f"{key}.{name}.", default) for name, entry in entries.items()}


def _parse_link(entry: Any, prefix: str, default: Link) -> Link:
    _check_keys(entry, prefix, _LINK_QUANTITIES, ["bandwidth"])
    return default._replace(**_parse_quantities(entry, prefix, _LINK_QUANTITIES))


def _check_keys(entry: Any, prefix: str, known: Collection[str], required: Collection[str]) -> None:
    if not isinstance(entry, dict):
        raise InputError(f"{prefix[:-1]} is {entry!r}, and must be a table of {', '.join(known)}")
    for key in entry:
        if key not in known:
            raise InputError(f"there is no key {prefix}{key}. {suggest_name(key.lower(), known)}")
    for key in required:
        if key not in entry:
            raise InputError(f"{prefix}{key} is missing")


def _parse_quantities(entry: Mapping[str, Any], prefix: str, quantities: Mapping[str, Quantity]) -> dict[str, float]:
    return {key: quantity.parse(entry[key], prefix + key) for key, quantity in quantities.items() if key in entry}


def _parse_count(entry: Mapping[str, Any], key: str, prefix: str) -> float:
    """Return the positive integer `entry[key]`, or infinity if `key` is missing. `prefix` is the path of `entry`."""
    if key not in entry:
        return math.inf
    text = str(entry[key]).strip().removesuffix(".0")
    if not text.isdecimal() or len(text) > 9 or not int(text):
        raise InputError(f"{prefix}{key} is {entry[key]!r}, and must be a positive integer")
    return int(text)


def format_cluster(cluster: Cluster) -> str:
    """Return `cluster` as TOML, with rates and latencies rounded to four significant digits."""

    def format_entry(key: str, value: float) -> str:
        quantity = (_DEVICE_QUANTITIES | _LINK_QUANTITIES).get(key)
        if quantity is None:
            return f"{key} = {value}\n"
        if quantity in (SIZE, TIME):
            return f'{key} = "{format_size(value) if quantity is SIZE else format_latency(value)}"\n'
        return f'{key} = "{format_rate(value, "FLOP" if quantity is FLOPS else "B")}"\n'

    def format_table(values: Mapping[str, float]) -> str:
        return "".join(format_entry(key, value) for key, value in values.items() if 0 < value < math.inf)

    parts = [format_table({"format_version": FORMAT_VERSION, "devices_per_host": cluster.devices_per_host})]
    parts += ("[[devices]]\n" + format_table({"count": count, **device._asdict()}) for device, count in cluster.devices)
    links = {"links.inside": cluster.inside, "device_links.inside": cluster.device_inside}
    if cluster.devices_per_host < math.inf:
        links |= {"links.between": cluster.between, "device_links.between": cluster.device_between}
    parts += (f"[{name}]\n" + format_table(link._asdict()) for name, link in links.items() if link)
    return "\n".join(parts)
