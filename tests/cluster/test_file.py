import json
import math
import re
import tomllib
from dataclasses import replace

import pytest

from autoparallel.cluster import Cluster, Device, Link, format_cluster, read_cluster
from autoparallel.cluster.file import PRESETS
from autoparallel.errors import InputError

# Every later release must parse this text as `EXPECTED`.
VERSION_1 = """
format_version = 1
devices_per_host = 2

[[devices]]
count = 2
memory = "24 GiB"
flops = "35 TFLOP/s"
flops_16bit = "70 TFLOP/s"
flops_conv = "30 TFLOP/s"
memory_bandwidth = "900 GB/s"
cache_bandwidth = "2 TB/s"
host_bandwidth = "32 GB/s"
op_latency = "1 ms"

[[devices]]
flops = "1 TFLOP/s"
memory_bandwidth = "50 GB/s"

[links.inside]
bandwidth = "10 GB/s"

[links.between]
bandwidth = "8 Gbit/s"
latency = "2 ms"
"""
EXPECTED = Cluster(
    (
        (Device(35e12, 70e12, 30e12, 900e9, 2e12, 32e9, 24 * 2**30, 1e-3), 2),
        (Device(1e12, 1e12, 1e12, 50e9, 50e9), math.inf),
    ),
    2,
    Link(10e9, 100e-6),
    Link(1e9, 2e-3),
)
DEVICE_LINKS = """
[device_links.inside]
bandwidth = "300 GB/s"

[device_links.between]
bandwidth = "25 GB/s"
latency = "4 ms"
"""
VERSION_2 = VERSION_1.replace("format_version = 1", "format_version = 2") + DEVICE_LINKS


def parse_cluster(tmp_path, text, name="cluster.toml"):
    (tmp_path / name).write_text(text, "utf-8", newline="")
    return read_cluster(tmp_path / name)


def test_version_1_as_toml_as_json_and_with_bom_and_crlf(tmp_path):
    assert parse_cluster(tmp_path, VERSION_1) == EXPECTED
    assert parse_cluster(tmp_path, json.dumps(tomllib.loads(VERSION_1)), "cluster.json") == EXPECTED
    assert parse_cluster(tmp_path, "\N{BYTE ORDER MARK}" + VERSION_1.replace("\n", "\r\n")) == EXPECTED


def test_version_2_has_optional_device_links(tmp_path):
    assert parse_cluster(tmp_path, VERSION_2) == replace(
        EXPECTED, device_inside=Link(300e9, 10e-6), device_between=Link(25e9, 4e-3)
    )
    assert parse_cluster(tmp_path, VERSION_2.removesuffix(DEVICE_LINKS)) == EXPECTED


@pytest.mark.parametrize("device_link", [None, Link(300e9, 1e-3)])
def test_cluster_round_trip(tmp_path, device_link):
    cluster = replace(EXPECTED, inside=EXPECTED.between, device_inside=device_link, device_between=device_link)
    assert parse_cluster(tmp_path, format_cluster(cluster)) == cluster


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format_version = 1", "", "format_version is missing"),
        ("format_version = 1", "format_version = 3\nnews = 1", "format_version is 3"),
        ("count = 2", "", "devices[0].count is missing"),
        ("count = 2", "count = 1.5", "devices[0].count is 1.5"),
        ("count = 2", "count = 0", "devices[0].count is 0"),
        ('"24 GiB"', "24", "devices[0].memory, 24, needs a unit"),
        ('flops = "1 TFLOP/s"', "", "devices[1].flops is missing"),
        ("op_latency", "oplatency", "no key devices[0].oplatency. Did you mean 'op_latency'?"),
        ('"2 ms"', '"2 GB"', "links.between.latency"),
        ("[links.between]", "[links.outside]", "no key links.outside"),
        ("devices_per_host = 2", "", "devices_per_host is missing"),
        (VERSION_1[VERSION_1.index("[links.between]") :], "", "links.between is missing"),
        (VERSION_1[VERSION_1.index("[[") :], "devices = 4", "devices[0] is 4, and must be a table"),
    ],
    ids=lambda text: text[:20],
)
def test_error_names_the_file_and_the_key(tmp_path, old, new, message):
    with pytest.raises(InputError, match=r"cluster\.toml, .*" + re.escape(message)):
        parse_cluster(tmp_path, VERSION_1.replace(old, new))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VERSION_1 + DEVICE_LINKS, "device_links is not a key of format version 1: write format_version = 2"),
        (VERSION_2.replace('bandwidth = "300 GB/s"', ""), "device_links.inside.bandwidth is missing"),
        (VERSION_2.replace("device_links.inside", "device_links.nvlink"), "no key device_links.nvlink"),
        (
            VERSION_2[: VERSION_2.index("[links")].replace("devices_per_host = 2", "") + DEVICE_LINKS,
            "without it device_links.between would not be used",
        ),
    ],
    ids=["version", "bandwidth", "name", "hosts"],
)
def test_invalid_device_links_are_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse_cluster(tmp_path, text)


@pytest.mark.parametrize("path", sorted(PRESETS.glob("*.toml")), ids=lambda path: path.stem)
def test_preset_is_found_by_name_and_cites_its_source(path):
    cluster = read_cluster(path.stem.upper())
    assert (cluster.size, cluster.devices_per_host) == (math.inf, 8)
    assert cluster.get_device(0).host_bandwidth < cluster.get_device(0).memory_bandwidth
    assert cluster.device_between.bandwidth <= cluster.get_device(0).host_bandwidth < cluster.device_inside.bandwidth
    assert "# Sources: " in path.read_text()


def test_unknown_name_lists_the_presets():
    with pytest.raises(InputError, match="dgx-a100, dgx-h100"):
        read_cluster("h100")
