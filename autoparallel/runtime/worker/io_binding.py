"""Runs a session through an IOBinding: for outputs on a GPU, in-place outputs, and types that numpy lacks."""

import ctypes
from collections.abc import Mapping, Sequence

import numpy as np
import onnxruntime as ort
from onnx import helper

from autoparallel.errors import OperatorError
from autoparallel.formats.values import Array, Value, is_ml_dtype

_CPU = ort.OrtDevice.make("cpu", 0)._get_c_device()


class BoundBuffers:
    """A reusable binding, in which each of `buffers` is both the input and the output that its key names."""

    def __init__(self, session: ort.InferenceSession, buffers: Mapping[tuple[str, str], Array]) -> None:
        self._session, self._buffers = session, {names: to_ort_value(array) for names, array in buffers.items()}
        self._binding = session.io_binding()._iobinding  # the public wrapper takes ten times as long per call
        self._outputs: Sequence[str] | None = None
        for (input_name, _), value in self._buffers.items():
            self._binding.bind_ortvalue_input(input_name, value._ortvalue)

    def run(self, feed: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        """Run the session with the other inputs in `feed`, and return the other `outputs`."""
        binding = self._binding
        for name, array in feed.items():
            binding.bind_input(name, array)
        if outputs != self._outputs:
            binding.clear_binding_outputs()
            self._outputs = outputs
            for name in outputs:
                binding.bind_output(name, _CPU)
            for (_, output_name), value in self._buffers.items():
                binding.bind_ortvalue_output(output_name, value._ortvalue)
        try:
            self._session._sess.run_with_iobinding(binding, None)
        except RuntimeError as error:
            raise OperatorError(str(error)) from error
        results = binding.get_outputs()
        arrays = [results[index].numpy() for index in range(len(outputs))]
        for name in outputs:  # release the results, or the next run would overwrite them and expect their shapes
            binding.bind_output(name, _CPU)
        return arrays


def to_ort_value(array: Array) -> ort.OrtValue:
    """Wrap `array`, whose dtype has one or more whole bytes per element. A contiguous array is not copied."""
    element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.asarray(array, order="C"), element_type)


def to_host(value: Value) -> Value:
    """Convert an OrtValue to an array, without a copy if it is on the CPU. Return any other value unchanged."""
    if not isinstance(value, ort.OrtValue):
        return value
    dtype = helper.tensor_dtype_to_np_dtype(value.element_type())
    if not is_ml_dtype(dtype):
        return value.numpy()
    if not value.tensor_size_in_bytes():
        return np.empty(value.shape(), dtype)
    if value.device_name() != "cpu":
        array = np.empty(value.shape(), dtype)
        to_ort_value(array).update_inplace(value)
        return array
    buffer = (ctypes.c_byte * value.tensor_size_in_bytes()).from_address(value.data_ptr())
    buffer.owner = value  # keeps the memory allocated while the array is alive
    return np.frombuffer(buffer, dtype).reshape(value.shape())


def get_gpu_outputs(session: ort.InferenceSession) -> dict[str, ort.OrtDevice]:
    """Return the device of each output that is computed on a GPU, or {} if `session` cannot use an IOBinding."""
    type_names = (spec.type for spec in (*session.get_inputs(), *session.get_outputs()))
    if not all(type_name.startswith("tensor(") and type_name != "tensor(string)" for type_name in type_names):
        return {}
    return {
        output.name: ort.OrtDevice.make("gpu", memory.device_id, memory.device_vendor_id)
        for output, memory in zip(session.get_outputs(), session.get_output_memory_infos())
        if memory.name != "Cpu" and memory.device_mem_type == ort.OrtDeviceMemoryType.DEFAULT
    }


def run_with_binding(
    session: ort.InferenceSession,
    feed: Mapping[str, Value],
    outputs: Sequence[str],
    device_outputs: Mapping[str, ort.OrtDevice],
) -> list[Value]:
    """Run `session`. Return the outputs in `device_outputs` as OrtValues on that device, and the others as arrays."""
    binding = _bind_inputs(session, feed)
    for name in outputs:
        if name in device_outputs:
            binding._iobinding.bind_output(name, device_outputs[name]._get_c_device())  # the wrapper takes no vendor
        else:
            binding.bind_output(name)
    binding.synchronize_inputs()
    try:
        session.run_with_iobinding(binding)
    except RuntimeError as error:  # unlike `run`, it drops the status code
        raise OperatorError(str(error)) from error
    results = zip(outputs, _take_outputs(binding))
    return [value if name in device_outputs else _read_output(value, name in feed) for name, value in results]


def run_into_buffers(
    session: ort.InferenceSession, feed: Mapping[str, Value], outputs: Sequence[str], buffers: Mapping[str, Value]
) -> list[Value]:
    """Run `session` on the CPU, and write each output in `buffers` into that array, which may also be in `feed`."""
    binding = _bind_inputs(session, feed)
    for name in outputs:
        if (array := buffers.get(name)) is None:
            binding.bind_output(name)
        else:
            element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            binding.bind_output(name, "cpu", 0, element_type, array.shape, array.ctypes.data)
    session.run_with_iobinding(binding)
    results = zip(outputs, _take_outputs(binding))
    return [buffers[name] if name in buffers else _read_output(value, name in feed) for name, value in results]


def _read_output(value: ort.OrtValue, is_input: bool) -> Value:
    """Copy an output that is also an input: it points into the feed's array, and does not keep that alive."""
    array = to_host(value)
    return array.copy() if is_input else array


def _bind_inputs(session: ort.InferenceSession, feed: Mapping[str, Value]) -> ort.IOBinding:
    """Create a new binding: a reused one would overwrite the outputs of its previous run."""
    binding = session.io_binding()
    for name, value in feed.items():
        if isinstance(value, ort.OrtValue):
            binding.bind_ortvalue_input(name, value)
        else:
            binding.bind_cpu_input(name, value)
    return binding


def _take_outputs(binding: ort.IOBinding) -> list[ort.OrtValue]:
    """Each output keeps `binding` alive, so clear it: one output must not retain the inputs and the other outputs."""
    outputs: list[ort.OrtValue] = binding.get_outputs()
    binding.clear_binding_inputs()
    binding.clear_binding_outputs()
    return outputs
