"""Ranks on a real device: WebGPU, on Chromium's software driver. Profiles show which provider ran each node."""

import json
import math
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import autoparallel as ap
from autoparallel import measurement
from autoparallel.cli import command
from autoparallel.native.lowering import lower_main
from autoparallel.native.support import NcclPolicy
from examples import greedy_decoding, transformer
from tests.runtime.worker.device_models import MODELS
from tests.support import builds, programs
from tests.support.graphs import (
    assert_same,
    count_collectives,
    get_weight_share,
    make_random_feeds,
    parse_test_model,
    run_reference_model,
)
from tests.support.pipelines import build_chain

pytestmark = pytest.mark.usefixtures("software_gpu")
GPU, CPU = "WebGpuExecutionProvider", "CPUExecutionProvider"
COMPUTE_OPS = ("Conv", "MatMul", "MatMulNBits")


def open_gpu_session(parts, directory):
    parts.save(directory / "split")
    return ap.Session(directory / "split", provider="webgpu")


class Profile:
    """The ONNX Runtime profile of one rank."""

    def __init__(self, directory, rank):
        (path,) = (directory / "profiles").glob(f"rank{rank}_*.json")
        events = json.loads(path.read_text())
        self._runs = [event["args"] for event in events if event["name"].endswith("_kernel_time")]

    def get_providers(self, *op_types):
        return {run["provider"] for run in self._runs if run["op_name"] in op_types}

    def count_shapes(self, op_type, side="input"):
        """Count the shapes of the float inputs or outputs of all `op_type` nodes, ignoring single-element tensors."""
        tensors = (tensor for run in self._runs if run["op_name"] == op_type for tensor in run[f"{side}_type_shape"])
        return Counter(tuple(tensor["float"]) for tensor in tensors if math.prod(tensor.get("float", ())) > 1)

    def assert_only_collectives_use_host(self, *op_types):
        assert self.get_providers("MatMul", "Gemm", "Softmax", "LayerNormalization", "Relu") == {GPU}
        assert self.get_providers(*op_types) == {CPU}
        assert self.count_shapes("MemcpyToHost") == sum(
            (self.count_shapes(op) for op in op_types if op != "Recv"), Counter()
        )
        assert self.count_shapes("MemcpyFromHost") == sum(
            (self.count_shapes(op, "output") for op in op_types), Counter()
        )


def assert_outputs(session, model, feeds):
    for actual, (name, expected) in zip(
        session.run(None, feeds), run_reference_model(model, feeds).items(), strict=True
    ):
        assert_same(actual, expected, name)


@pytest.mark.parametrize(
    ("kind", "mesh", "executor"),
    [(kind, "tp=2", "segments") for kind in ("convolutional", "encoder", "control_flow")]
    + [(kind, "pp=2", "native") for kind in ("convolutional", "cached_decoder", "fused", "quantized")],
)
def test_model_matches_unsplit_cpu_result(tmp_path, kind, mesh, executor):
    model, feeds = MODELS[kind]()
    parts = ap.partition(model, mesh)
    assert count_collectives(parts)
    assert get_weight_share(parts) < 0.75
    parts.save(tmp_path / "split")
    with ap.Session(tmp_path / "split", provider="webgpu", executor=executor) as session:
        assert_outputs(session, model, feeds)
    if executor == "native":
        for rank in range(2):
            assert Profile(tmp_path, rank).get_providers(*COMPUTE_OPS) == {GPU}


def test_buffer_allocation_during_a_run_keeps_queued_inputs(tmp_path):
    """A segment's inputs have no symbolic dims, so ONNX Runtime allocates device buffers while kernels are queued."""
    model, feeds = MODELS["encoder"]()
    ap.partition(model, "1").save(tmp_path / "split")
    with ap.Session(tmp_path / "split", provider="webgpu", executor="segments") as session:
        assert_outputs(session, model, feeds)


def test_a_transformer(tmp_path):
    model = transformer.build(layers=2)
    parts = ap.partition(model, "tp=2")
    with open_gpu_session(parts, tmp_path) as session:
        assert_outputs(session, model, transformer.build_feeds(model))
    for rank in range(2):
        profile = Profile(tmp_path, rank)
        profile.assert_only_collectives_use_host(*count_collectives(parts))
        assert profile.count_shapes("AllReduce").total() == count_collectives(parts)["AllReduce"] >= 4


def test_a_loop(tmp_path):
    model = greedy_decoding.wrap_in_loop(transformer.build(width=32, layers=1, cache=True), -1)
    parts = ap.partition(model, "tp=2")
    with open_gpu_session(parts, tmp_path) as session:
        assert_outputs(session, model, {"prompt": np.array([[5, 9, 2]]), "max_new_tokens": np.array(3)})
    profile = Profile(tmp_path, 0)
    profile.assert_only_collectives_use_host(*count_collectives(parts))
    assert profile.count_shapes("AllReduce").total() >= 3 * 2


def test_a_pipeline(tmp_path):
    model = parse_test_model(build_chain(4))
    with open_gpu_session(ap.partition(model, "pp=2", micro_batches=2), tmp_path) as session:
        assert_outputs(session, model, make_random_feeds(model, B=4))
    first, last = Profile(tmp_path, 0), Profile(tmp_path, 1)
    first.assert_only_collectives_use_host("Send")
    last.assert_only_collectives_use_host("Recv")
    assert first.count_shapes("MemcpyToHost") == last.count_shapes("MemcpyFromHost") == {(2, 16): 2}


def test_a_tied_cache(tmp_path):
    model = transformer.build(cache=True, layers=1)
    parts, feeds = ap.partition(model, "tp=2"), transformer.build_feeds(model, batch=1, length=4)
    with open_gpu_session(parts, tmp_path) as session:
        state, new_feeds = session.tie({"present.*": "past_key_values.*"}), feeds
        for length in range(5, 8):
            expected = run_reference_model(model, feeds)
            assert_same(state.run(None, new_feeds)[0], expected.pop("logits"))
            assert [rank["device_tensor_count"] > 0 for rank in measurement.get_worker_statuses(session)] == [
                True,
                True,
            ]
            new_feeds = {"input_ids": np.array([[length]]), "attention_mask": np.ones((1, length), np.int64)}
            new_feeds["position_ids"] = np.array([[length - 1]])
            feeds = new_feeds | {name.replace("present", "past_key_values"): value for name, value in expected.items()}
        name = next(iter(expected))
        assert_same(state.run([name], new_feeds)[0], run_reference_model(model, feeds)[name])
    Profile(tmp_path, 0).assert_only_collectives_use_host(*count_collectives(parts))


def test_all_stages_split_a_stateful_step_equally(tmp_path):
    model = parse_test_model("""(float[B,16] x, float[B,16] s, float[16,16] w0, float[16,16] w1)
        => (float[B,16] y, float[B,16] t) {
        a = MatMul(x, w0)  h = Relu(a)  b = MatMul(h, w1)  t = Add(b, s)  y = Neg(t) }""")
    feeds = make_random_feeds(model, B=2)
    with open_gpu_session(ap.partition(model, "pp=2", micro_batches=2), tmp_path) as session:
        assert_same(session.tie({"t": "s"}).run(None, feeds)[0], run_reference_model(model, feeds)["y"])
        assert_outputs(session, model, feeds)


def test_ops_that_call_nccl_stay_on_the_device_however_small_their_inputs(tmp_path):
    """The NCCL ops are registered for WebGPU here, with CUDA's layout, and only loaded."""
    text = """g (float[n,4] x) => (float[2] y, float[m] z) <int64[2] size, float[2] real> {
        size = Shape(x)  sent = @Send<group=[0,1]>(size)  z = @Recv<group=[1,0]>()
        real = Cast<to=1>(size)  y = @AllReduce<group=[0,1], op="sum">(real)
    }"""
    onnx.save(lower_main(programs.parse_program(text), NcclPolicy((0, 1))), tmp_path / "rank.onnx")
    script = """import pathlib, sys, onnxruntime
from autoparallel.runtime.worker.providers import find_provider
options = onnxruntime.SessionOptions()
options.register_custom_ops_library(sys.argv[1])
find_provider("webgpu", {"preferredLayout": "NCHW"}).create_session(pathlib.Path(sys.argv[2]), options)"""
    command = [sys.executable, "-c", script, builds.build_for_provider(GPU), tmp_path / "rank.onnx"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_options_reach_the_provider_and_its_reason_is_shown(tmp_path):
    onnx.save(model := parse_test_model(build_chain(1)), tmp_path / "model.onnx")
    ap.partition(model, "tp=2").save(tmp_path / "split")
    verify = ["verify", str(tmp_path / "model.onnx"), str(tmp_path / "split"), "--provider", "WebGPU"]
    assert CliRunner().invoke(command, [*verify, "--provider-option", "preferredLayout=NCHW"]).exit_code == 0
    failed = CliRunner().invoke(command, [*verify, "--provider-option", "preferredLayout=sideways"])
    assert failed.exit_code == 1
    assert "is installed but does not start" in failed.stderr
    assert "sideways" in failed.stderr
