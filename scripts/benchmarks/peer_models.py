"""One transformer in ONNX, JAX and PyTorch DTensor, for peers.py: 12 layers, width 768, 12 heads, float32.

As a script it is a peer's process: for each line `TOKENS STEPS` it prints its median step time. With 0 steps it saves
its result instead.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

LAYERS, WIDTH, HEADS = 12, 768, 12
HEAD_SIZE = WIDTH // HEADS
SHAPES = {"q": (1, 1), "k": (1, 1), "v": (1, 1), "out": (1, 1), "up": (1, 4), "down": (4, 1)}  # in widths
SPLIT_BY_ROWS = ("out", "down")


def create_weights() -> list[dict[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    return [
        {name: rng.standard_normal((WIDTH * a, WIDTH * b), np.float32) / 50 for name, (a, b) in SHAPES.items()}
        for _ in range(LAYERS)
    ]


def create_activations(tokens: int) -> np.ndarray:
    return np.random.default_rng(tokens).standard_normal((1, tokens, WIDTH), np.float32)


def measure_median_milliseconds(step: Callable[[], object], steps: int) -> float:
    step()
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def build_onnx_model():
    import onnx

    layer = """
        {n}a = LayerNormalization({x}, ones, zeros)
        {n}q1 = MatMul({n}a, {n}q)  {n}q2 = Reshape({n}q1, heads)  {n}q3 = Transpose<perm=[0,2,1,3]>({n}q2)
        {n}k1 = MatMul({n}a, {n}k)  {n}k2 = Reshape({n}k1, heads)  {n}k3 = Transpose<perm=[0,2,3,1]>({n}k2)
        {n}v1 = MatMul({n}a, {n}v)  {n}v2 = Reshape({n}v1, heads)  {n}v3 = Transpose<perm=[0,2,1,3]>({n}v2)
        {n}scores = MatMul({n}q3, {n}k3)  {n}p = Softmax({n}scores)  {n}c1 = MatMul({n}p, {n}v3)
        {n}c2 = Transpose<perm=[0,2,1,3]>({n}c1)  {n}c3 = Reshape({n}c2, flat)
        {n}o = MatMul({n}c3, {n}out)  {n}h = Add({x}, {n}o)
        {n}b = LayerNormalization({n}h, ones, zeros)
        {n}u = MatMul({n}b, {n}up)  {n}g = Gelu({n}u)  {n}d = MatMul({n}g, {n}down)  {y} = Add({n}h, {n}d)
    """
    nodes = "".join(layer.format(n=f"l{index}_", x=f"x{index}", y=f"x{index + 1}") for index in range(LAYERS))
    interface = f"(float[1,tokens,{WIDTH}] x0) => (float[1,tokens,{WIDTH}] x{LAYERS})"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> transformer {interface} {{ {nodes} }}')
    constants = {
        f"l{index}_{name}": weight
        for index, weights_by_name in enumerate(create_weights())
        for name, weight in weights_by_name.items()
    }
    constants |= {"ones": np.ones(WIDTH, np.float32), "zeros": np.zeros(WIDTH, np.float32)}
    constants |= {"heads": np.array([1, -1, HEADS, HEAD_SIZE]), "flat": np.array([1, -1, WIDTH])}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    return model


def build_jax_model(work_directory: Path, rank: int) -> Callable[[np.ndarray], Callable[[], object]]:
    """Return a function from an input to a step on two host devices. The step's input is already on the devices."""
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    import jax

    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("tp",))

    def shard(array: np.ndarray, *axes: str | None):
        return jax.device_put(array, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes)))

    layers = [
        {
            name: shard(weight, "tp") if name in SPLIT_BY_ROWS else shard(weight, None, "tp")
            for name, weight in weights_by_name.items()
        }
        for weights_by_name in create_weights()
    ]

    def normalize(x):
        return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)

    @jax.jit
    def forward(layers, batch):
        x = batch[0]
        for weights_by_name in layers:
            q, k, v = (
                (normalize(x) @ weights_by_name[name]).reshape(-1, HEADS, HEAD_SIZE).swapaxes(0, 1) for name in "qkv"
            )
            x += (jax.nn.softmax(q @ k.swapaxes(1, 2)) @ v).swapaxes(0, 1).reshape(-1, WIDTH) @ weights_by_name["out"]
            x += jax.nn.gelu(normalize(x) @ weights_by_name["up"], approximate=False) @ weights_by_name["down"]
        return x[None]

    def prepare(x: np.ndarray) -> Callable[[], object]:
        batch = shard(x)
        return lambda: forward(layers, batch).block_until_ready()

    return prepare


def build_dtensor_model(work_directory: Path, rank: int) -> Callable[[np.ndarray], Callable[[], object]]:
    """Return a function from an input to a step of one of two single-threaded ranks, on Gloo."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    import torch
    from torch.distributed.tensor import parallel
    from torch.nn import functional

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.distributed.init_process_group("gloo", (work_directory / "store").as_uri(), world_size=2, rank=rank)
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    layers = []
    for weights_by_name in create_weights():
        layer = torch.nn.ModuleDict(
            {name: torch.nn.Linear(*weights_by_name[name].shape, False, "meta") for name in weights_by_name}
        )
        layer.load_state_dict(
            {f"{name}.weight": torch.from_numpy(weights_by_name[name].T.copy()) for name in weights_by_name},
            assign=True,
        )
        plan = {
            name: parallel.RowwiseParallel() if name in SPLIT_BY_ROWS else parallel.ColwiseParallel()
            for name in weights_by_name
        }
        layers.append(parallel.parallelize_module(layer, mesh, plan))

    def forward(x):
        for weights_by_name in layers:
            y = functional.layer_norm(x, (WIDTH,))
            q, k, v = (weights_by_name[name](y).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for name in "qkv")
            x = x + weights_by_name["out"](
                functional.scaled_dot_product_attention(q, k, v, scale=1).transpose(1, 2).flatten(2)
            )
            x = x + weights_by_name["down"](functional.gelu(weights_by_name["up"](functional.layer_norm(x, (WIDTH,)))))
        return x.numpy()

    return lambda x: lambda: forward(torch.from_numpy(x))


def main(name: str, work_directory: Path, rank: int) -> None:
    prepare = {"jax": build_jax_model, "dtensor": build_dtensor_model}[name](work_directory, rank)
    for line in sys.stdin:
        tokens, steps = map(int, line.split())
        step = prepare(create_activations(tokens))
        if steps:
            print(measure_median_milliseconds(step, steps), flush=True)
        else:
            np.save(work_directory / f"{name}{rank}.npy", np.asarray(step()))
            print(0, flush=True)
    os._exit(0)  # a clean shutdown of Gloo is unnecessary here, and can abort


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
