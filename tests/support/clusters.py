"""Cluster files, and a model whose sizes are easy to compute."""

from itertools import repeat

from tests.support.graphs import parse_test_model

SLOW_LINK = 'bandwidth = "1 GB/s"\nlatency = "1 ms"'


def write_cluster_file(directory, *devices, speeds=(), per_host=None, inside='bandwidth = "5 GB/s"', between=SLOW_LINK):
    """Write a cluster file. Each of `devices` is extra TOML for one device type. Speed 1 is the built-in device's."""
    lines = ["format_version = 1", f"devices_per_host = {per_host}" * bool(per_host)]
    for keys, speed in zip(devices or [""], speeds or repeat(1)):
        lines += ["[[devices]]", keys, f'flops = "{100 * speed} GFLOP/s"', f'memory_bandwidth = "{20 * speed} GB/s"']
    lines += ["[links.inside]", inside, f"[links.between]\n{between}" * bool(per_host)]
    (path := directory / "cluster.toml").write_text("\n".join(lines))
    return path


def build_mlp(count, width=512):
    """Return `count` layers of MatMul and Relu. At the default `width`, each weight is 1 MiB."""
    weights = "".join(f", float[{width},{width}] w{index}" for index in range(count))
    body = "".join(
        f"p{index} = MatMul({f'h{index - 1}' if index else 'a'}, w{index})  h{index} = Relu(p{index})  "
        for index in range(count)
    )
    return parse_test_model(f"(float[B,{width}] a{weights}) => (float[B,{width}] h{count - 1}) {{ {body} }}")
