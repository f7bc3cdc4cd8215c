"""A `Session` behaves like an `onnxruntime.InferenceSession`."""

import inspect
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import autoparallel as ap
from autoparallel import measurement
from autoparallel.errors import InputError
from tests.support.graphs import assert_same, parse_test_model

A = np.arange(24, dtype="f4").reshape(1, 3, 8)
CPU = "CPUExecutionProvider"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    model = parse_test_model("(float[?,S,8] a, float[8,64] w) => (float[N,S,C] o) { o = MatMul(a, w) }")
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "past + 1"
    model.producer_name, model.doc_string, model.graph.doc_string = "maker", "a model", "a graph"
    onnx.helper.set_model_props(model, {"names": "cat,dog"})
    onnx.save(model, (output_directory := tmp_path_factory.mktemp("ort_compat")) / "model.onnx")
    ap.partition(output_directory / "model.onnx", "2").save(output_directory / "split")
    return output_directory


@pytest.fixture(scope="module")
def sessions(directory):
    with ap.Session(directory / "split") as split:
        yield split, ort.InferenceSession(directory / "model.onnx", providers=[CPU])


def list_public_names(target):
    return [name for name in dir(target) if not name.startswith("_")]


def test_every_public_method_has_the_same_parameters(sessions):
    split, unsplit = sessions
    for actual, reference in (sessions, (split.io_binding(), unsplit.io_binding())):
        for name in list_public_names(reference):
            parameters, expected = (
                list(inspect.signature(getattr(target, name)).parameters) for target in (actual, reference)
            )
            assert parameters[: len(expected)] == expected or parameters == ["arguments", "keywords"], name


def test_every_method_without_parameters_works_or_raises_input_error(sessions):
    for name in list_public_names(ort.InferenceSession):
        member = getattr(sessions[0], name)
        if not inspect.signature(member).parameters:
            try:
                member()
            except InputError as error:
                assert str(error).startswith("A split model has no"), name


def run_with_bound_buffers(session):
    binding, a, o = session.io_binding(), np.zeros_like(A), np.zeros((1, 3, 64), "f4")
    binding.bind_input("a", "cpu", 0, np.float32, a.shape, a.ctypes.data)
    binding.bind_output("o", "cpu", 0, onnx.TensorProto.FLOAT, o.shape, o.ctypes.data)
    a[...] = A
    session.run_with_iobinding(binding)
    return [o, binding.get_outputs()[0].numpy().copy()]


def run_with_bound_values(session):
    binding = session.io_binding()
    binding.bind_ortvalue_input("a", ort.OrtValue.ortvalue_from_numpy(A))
    binding.bind_output("o")
    session.run_with_iobinding(binding, ort.RunOptions())
    return binding.copy_outputs_to_cpu()


@pytest.mark.parametrize(
    "query",
    [
        lambda s: [(spec.name, spec.type, spec.shape) for spec in s.get_inputs()],
        lambda s: s.get_outputs()[0].shape[::2],
        lambda s: {name: getattr(s.get_modelmeta(), name) for name in list_public_names(ort.ModelMetadata)},
        lambda s: (s.get_providers(), s.get_provider_options(), s.get_overridable_initializers(), s.end_profiling()),
        lambda s: s.run(None, {"a": A}, None),
        lambda s: s.run([], {"a": ort.OrtValue.ortvalue_from_numpy(A)}, run_options=ort.RunOptions()),
        lambda s: s.run_with_ort_values(["o"], {"a": ort.OrtValue.ortvalue_from_numpy(A)})[0].numpy().copy(),
        run_with_bound_buffers,
        run_with_bound_values,
    ],
)
def test_result_matches_onnx_runtime(sessions, query):
    assert_same(*map(query, sessions))


def test_options_that_would_change_results_are_rejected(sessions, tmp_path):
    adapter, loaded, options = ort.AdapterFormat(), ort.LoraAdapter(), ort.RunOptions()
    adapter.set_parameters({"lora": ort.OrtValue.ortvalue_from_numpy(A)})
    adapter.export_adapter(str(tmp_path / "adapter"))
    loaded.Load(str(tmp_path / "adapter"))
    options.add_active_adapter(loaded)
    with pytest.raises(InputError, match="LoRA adapter"):
        sessions[0].run(None, {"a": A}, options)

    binding = sessions[0].io_binding()
    binding.bind_cpu_input("a", A)
    binding.bind_ortvalue_output("o", ort.OrtValue.ortvalue_from_numpy(np.zeros((3, 64), "f4")))
    with pytest.raises(InputError, match=r"shape \[1, 3, 64\], but is bound"):
        sessions[0].run_with_iobinding(binding)
    sessions[0].set_providers([CPU])
    with pytest.raises(InputError, match="Open a new session for CUDA"):
        sessions[0].set_providers(["CUDAExecutionProvider"])


def test_positional_arguments_of_onnx_runtime_are_accepted(directory, sessions):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = 6, ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    providers = ["AzureExecutionProvider", "CUDAExecutionProvider", CPU]
    with pytest.warns(UserWarning, match="no provider 'CUDAExecutionProvider'"):
        session = ap.Session(
            directory / "split", options, providers, [{}, {"device_id": 0}, {"arena_extend_strategy": 1}]
        )
    with session:
        assert [rank["threads"] for rank in measurement.get_worker_statuses(session)] == [3, 3]
        assert (session.get_providers(), session.get_session_options()) == ([CPU], options)
        assert_same(session.run(None, {"a": A}), sessions[1].run(None, {"a": A}))


@pytest.mark.parametrize("method", ["add_initializer", "add_external_initializers"])
def test_initializer_override_is_rejected(directory, method):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.ones((8, 64), np.float32))
    getattr(options, method)(*(("w", value) if method == "add_initializer" else (["w"], [value])))
    with pytest.raises(InputError, match=method):
        ap.Session(directory / "split", options)


def test_initializer_override_is_rejected_for_format_version_1():
    directory = Path(__file__).parents[2] / "stored/1/folder"
    graph = onnx.load(directory / "rank0.onnx", load_external_data=False).graph
    name = next(tensor.name for tensor in graph.initializer if tensor.external_data)
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(A)
    options.add_initializer(name, value)
    with pytest.raises(InputError, match="add_initializer"):
        ap.Session(directory, options)


def test_config_entry_that_changes_results_reaches_the_ranks(tmp_path):
    model = parse_test_model("""(float[B,8] a, float[8] wbias) => (float[B,8] o) {
        h = com.microsoft.BiasGelu(a, wbias)  o = Neg(h) }""")
    ap.partition(model, "dp=2").save(tmp_path)
    options, feeds = ort.SessionOptions(), {"a": A[0] / 6 - 2}
    options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    exact, expected = (
        ort.InferenceSession(model.SerializeToString(), variant).run(None, feeds)[0] for variant in (None, options)
    )
    with ap.Session(tmp_path, options) as session:
        error = np.abs(session.run(None, feeds)[0] - expected).max()
    assert error < 1e-6 < 1e-4 < np.abs(exact - expected).max()
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    with pytest.raises(InputError, match="set_denormal_as_zero=1 is not supported"):
        ap.Session(tmp_path, options)


def test_invalid_arguments_are_rejected(directory):
    options = ort.SessionOptions()
    options.enable_profiling = True
    for arguments, message in [
        ({"sess_options": options}, "AUTOPARALLEL_PROFILE"),
        ({"providers": CPU}, "must be a list"),
        ({"providers": [CPU], "provider": "cpu"}, "not both"),
        ({"providers": [CPU], "provider_options": [{}, {}]}, "one dict for each"),
        ({"max_batch": 0}, "at least 1"),
    ]:
        with pytest.raises(InputError, match=message):
            ap.Session(directory / "split", **arguments)
    with pytest.raises(InputError, match="autoparallel partition"):
        ap.Session(directory / "model.onnx")
