"""All members of a collective use one wire type, whichever providers they run on."""

import numpy as np
import pytest
from onnx import TensorProto

import autoparallel as ap
from autoparallel.onnx_graph.value_types import get_element_types, get_payload_type
from autoparallel.runtime.collectives.group import ProcessGroup
from autoparallel.runtime.worker.model_runner import ModelRunner, ProgramLoader
from autoparallel.runtime.worker.ort_sessions import OrtSessionFactory
from autoparallel.runtime.worker.providers import Provider
from tests.support.graphs import assert_same, count_collectives, parse_test_model, run_reference_model
from tests.support.launching import build_launcher_command
from tests.support.programs import add_startup_programs, parse_program


class FakeDeviceProvider(Provider):
    """Runs on the CPU, and reports that it is a device."""

    is_cpu = False


CPU, DEVICE = OrtSessionFactory(), OrtSessionFactory(provider=FakeDeviceProvider())
SUM_OF_SQUARES = """g (float16[2] x) => (float16[2] y) <float16[2] square, float16[2] total> {
    square = Mul(x, x)  total = @AllReduce<group=[0,1], op="sum">(square)  y = Div(total, x) }"""


@pytest.mark.parametrize(
    ("engines", "expected"),
    [((CPU, CPU), "FLOAT"), ((CPU, DEVICE), "FLOAT"), ((DEVICE, CPU), "FLOAT"), ((DEVICE, DEVICE), "FLOAT16")],
)
def test_float16_travels_as_float32_only_if_a_rank_is_on_the_cpu(engines, expected):
    programs = add_startup_programs([parse_program(SUM_OF_SQUARES)] * 2)

    def get_wire_type(world):
        graph = ProgramLoader(*programs[world.rank], world, engines[world.rank]).main.graph
        (collective,) = (node for node in graph.node if node.op_type == "AllReduce")
        return get_payload_type(collective, get_element_types(graph))

    assert ProcessGroup.on_threads(2, get_wire_type) == [TensorProto.DataType.Value(expected)] * 2


def test_sum_beyond_float16_is_exact_on_mixed_providers():
    programs = add_startup_programs([parse_program(SUM_OF_SQUARES)] * 2)

    def run_rank(world):
        executor = ModelRunner(*programs[world.rank], world, (CPU, DEVICE)[world.rank])
        return executor.run({"x": np.float16([300, 2])}, ["y"])["y"].tolist()

    assert ProcessGroup.on_threads(2, run_rank) == [[600, 4]] * 2


@pytest.mark.usefixtures("software_gpu")
@pytest.mark.parametrize(("executor", "mesh"), [("native", "x=2"), ("segments", "pp=2")])
def test_one_rank_on_webgpu_and_one_on_the_cpu(executor, mesh, tmp_path):
    """The model's inputs and outputs are float32, because the software driver has no float16 kernels."""
    text = """(float[4,8] a, float[8,8] w) => (float[4,8] o) {
        h = Cast<to=10>(a)  v = Cast<to=10>(w)  p = Mul(h, h)  m = MatMul(p, v)  d = Div(m, h)  o = Cast<to=1>(d) }"""
    source = parse_test_model(text, w=np.arange(64).reshape(8, 8) - 30)
    options = {"cuts": ["p"]} if mesh == "pp=2" else {"shardings": {"w": "x,_", "m": "_,_"}, "plan": "propagate"}
    parts = ap.partition(source, mesh, **options)
    assert count_collectives(parts).keys() & {"AllReduce", "Send"}
    parts.save(tmp_path / "output")
    # Rank 0 imports a broken plug-in package, and falls back to the next provider.
    (tmp_path / "onnxruntime_ep_webgpu.py").write_text("raise ImportError")
    script = 'if [ "$PMI_RANK" = 0 ]; then export PYTHONPATH="$0:$PYTHONPATH"; fi; exec "$@"'
    command = [*build_launcher_command("mpi", 2), "sh", "-c", script, str(tmp_path)]
    feeds = {"a": np.full((4, 8), 300, np.float32)}
    with pytest.warns(UserWarning, match="next provider"):
        session = ap.Session(tmp_path / "output", launcher=command, executor=executor, providers=["webgpu", "cpu"])
    with session:
        assert_same(session.run(None, feeds)[0], run_reference_model(source, feeds)["o"])
    if executor == "native":
        profiles = (next(tmp_path.glob(f"profiles/rank{rank}_*.json")).read_text() for rank in range(2))
        assert ["WebGpuExecutionProvider" in profile for profile in profiles] == [False, True]
