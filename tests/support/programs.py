"""Small rank programs and output directories, written in ONNX's text syntax."""

import re

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper, parser

from autoparallel.formats.communication import DOMAIN
from autoparallel.formats.manifest import IOSpec, Manifest, StoredFile
from autoparallel.onnx_graph.traversal import get_attributes, walk_graphs
from autoparallel.sharding import ProcessMesh


def parse_program(text, opset=21, **weights):
    """Parse `text`, in which `@Op` is an op of the project's domain, and add `weights` as initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "{DOMAIN}": 1, "com.microsoft": 1]>'
    result = parser.parse_model(header + text.replace("@", f"{DOMAIN}."))
    result.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return result


def add_startup_programs(mains):
    """Pair each of `mains` with a startup program that creates the groups of all of them."""
    nodes = [
        node for main in mains for block in walk_graphs(main.graph) for node in block.node if node.domain == DOMAIN
    ]
    startup = parse_program("startup () => () {}")
    for index, group in enumerate(
        sorted({tuple(get_attributes(node)["group"]) for node in nodes if "group" in get_attributes(node)})
    ):
        startup.graph.node.append(helper.make_node("CreateGroup", [], [f"group{index}"], domain=DOMAIN, group=group))
    return [(main, startup) for main in mains]


def write_output_directory(directory, mains, inputs, outputs, mesh=None, size_inputs=None):
    """Write an output directory. An input or output is (name, dtype, shape, layout), and optionally its ranks."""
    directory.mkdir(exist_ok=True)
    for rank, (main, startup) in enumerate(add_startup_programs(mains)):
        onnx.save(startup, directory / f"rank{rank}.startup.onnx")
        onnx.save(main, directory / f"rank{rank}.onnx", save_as_external_data=True, location=f"{rank}.data")
    all_ranks = tuple(range(len(mains)))
    inputs, outputs = (tuple(IOSpec(*(*spec, all_ranks)[:5]) for spec in specs) for specs in (inputs, outputs))
    files = {
        path.name: StoredFile.from_path(path, map(int, re.findall(r"\d+", path.stem))) for path in directory.iterdir()
    }
    manifest = Manifest(ProcessMesh(mesh or f"tp={len(mains)}"), inputs, outputs, size_inputs or {}, files, {})
    (directory / "manifest.json").write_text(manifest.to_json())
    return directory


def run_reference(source, feeds):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    session = ort.InferenceSession(source.SerializeToString(), options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds)))


def make_numbers(*shape, seed=0):
    """Return small integers as float32, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


TABLE, UP, DOWN = make_numbers(10, 32), make_numbers(32, 50, seed=1), make_numbers(50, 32, seed=2)


def write_mlp(directory, tp=2, dp=1):
    """An embedding and an MLP, split by batch, columns and rows. `compute_mlp_reference` gives its results."""
    mains = []
    for rank in range(dp * tp):
        group = list(range(rank - rank % tp, rank - rank % tp + tp))
        text = f"""mlp (int64[b] ids, int64[1] batch_size) => (float[b,32] y, float[b,n] h, int64[1] rows) {{
            x = Gather(table, ids)
            u = MatMul(x, up)
            h = Relu(u)
            part = MatMul(h, down)
            whole = @AllReduce<group={group}, op="sum">(part)
            y = Add(x, whole)
            rows = Identity(batch_size)
        }}"""
        up, down = np.array_split(UP, tp, 1)[rank % tp], np.array_split(DOWN, tp)[rank % tp]
        mains.append(parse_program(text, table=TABLE, up=up, down=down))
    outputs = [("y", "float32", ("B", 32), "dp,_"), ("h", "float32", ("B", 50), "dp,tp"), ("rows", "int64", (1,), "_")]
    inputs = [("ids", "int64", ("B",), "dp")]
    return write_output_directory(directory, mains, inputs, outputs, f"dp={dp},tp={tp}", {"B": "batch_size"})


def compute_mlp_reference(ids):
    text = """mlp (int64[B] ids) => (float[B,32] y, float[B,50] h, int64[1] rows) {
        x = Gather(table, ids)
        u = MatMul(x, up)
        h = Relu(u)
        whole = MatMul(h, down)
        y = Add(x, whole)
        rows = Shape(ids)
    }"""
    return run_reference(parse_program(text, table=TABLE, up=UP, down=DOWN), {"ids": ids})


def assert_same(actual, expected):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for item, expected_item in zip(actual, expected):
            assert_same(item, expected_item)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def write_pipeline(directory):
    """Stage 0 sends one row per loop iteration from inside a branch, and stage 1 sums the rows."""

    def main(rank):
        if rank < 2:
            return parse_program(f"""g (float[t,n] x, int64 trips) => (int64[t] sent) {{
                sent = Loop(trips, "") <body = b (int64 i, bool c) => (bool c, int64 token)
                <float[n] row, float[n] m> {{
                    row = Gather(x, i)
                    later = Cast<to=9>(i)
                    token = If(later) <
                        then_branch = t () => (int64 p) {{ p = @Send<group=[{rank},{rank + 2}]>(row) }},
                        else_branch = e () => (int64 q) {{ m = Neg(row) q = @Send<group=[{rank},{rank + 2}]>(m) }}>
                }}>
            }}""")
        return parse_program(f"""g (float[n] start, int64 trips) => (float[n] y) {{
            y = Loop(trips, "", start) <body = b (int64 i, bool c, float[n] sum) => (bool c, float[n] next)
            <float[n] got> {{
                got = @Recv<group=[{rank - 2},{rank}]>()
                next = Add(sum, got)
            }}>
        }}""")

    inputs = [("x", "float32", ("T", "N"), "_,tp", (0, 1)), ("start", "float32", ("N",), "tp", (2, 3))]
    outputs = [("y", "float32", ("N",), "tp", (2, 3))]
    return write_output_directory(
        directory, list(map(main, range(4))), [*inputs, ("trips", "int64", (), "")], outputs, "pp=2,tp=2"
    )


def make_pipeline_case(iteration_count, width):
    x, start = make_numbers(iteration_count, width), make_numbers(width, seed=1)
    return {"x": x, "start": start, "trips": np.array(iteration_count)}, start + x[1:].sum(0) - x[:1].sum(0)
