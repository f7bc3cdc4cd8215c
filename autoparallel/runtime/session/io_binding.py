"""ONNX Runtime's `IOBinding` API, for a session whose tensors pass through the caller's host memory."""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import helper

from autoparallel.errors import InputError
from autoparallel.formats.values import Array, Value


class IOBinding:
    """Binds inputs and outputs to memory that each step copies. To avoid copies, use `Session.tie` instead."""

    def __init__(self) -> None:
        self._inputs: dict[str, Value] = {}
        self._outputs: dict[str, Callable[[Value], Value]] = {}  # name -> function that stores a result in its binding
        self._results: list[Value] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self._inputs[name] = _view_memory(name, device_type, element_type, shape, buffer_ptr)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._outputs[name] = lambda result: to_ort_value(name, result, device_type, device_id)
        elif element_type is None or shape is None:
            raise InputError(f"The buffer for the output '{name}' needs its element_type and its shape.")
        else:
            buffer = _view_memory(name, device_type, element_type, shape, buffer_ptr)
            self.bind_ortvalue_output(name, to_ort_value(name, buffer))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        def store_result(result: Value) -> Value:
            actual = to_ort_value(name, result)
            if (actual.shape(), actual.data_type()) != (ortvalue.shape(), ortvalue.data_type()):
                raise InputError(
                    f"The output '{name}' is a {actual.data_type()} of the shape {actual.shape()}, but is bound to a "
                    f"{ortvalue.data_type()} of the shape {ortvalue.shape()}."
                )
            ortvalue.update_inplace(np.ascontiguousarray(result).reshape(result.shape))
            return ortvalue

        self._outputs[name] = store_result

    def get_outputs(self) -> list[Any]:
        return list(self._results)

    def get_outputs_as_ortvaluevector(self) -> Any:
        raise InputError("A split model's outputs are not held in an OrtValueVector.\nUse get_outputs.")

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [result.numpy().copy() for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """Do nothing: a step completes its copies before it returns."""

    synchronize_outputs = synchronize_inputs

    def _run(self, run: Callable[[Sequence[str], Mapping[str, Value]], list[Value]]) -> None:
        if not self._outputs:
            raise InputError("No output is bound.\nCall bind_output first.")
        results = run(list(self._outputs), self._inputs)
        self._results = [store(result) for store, result in zip(self._outputs.values(), results)]


def to_ort_value(name: str, value: Value, device_type: str = "cpu", device_id: int = 0) -> Any:
    """Wrap the array `value` in an OrtValue, which shares its memory on the CPU. `name` is used in error messages."""
    if not isinstance(value, np.ndarray) or value.dtype.kind == "O":
        raise InputError(f"Cannot create an OrtValue for '{name}', which is not a numeric tensor.\nUse run.")
    if value.dtype.kind in "biufc":
        return ort.OrtValue.ortvalue_from_numpy(value, device_type, device_id)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(value, helper.np_dtype_to_tensor_dtype(value.dtype))


def _view_memory(name: str, device_type: str, element_type: Any, shape: Sequence[int], address: int) -> Array:
    if device_type != "cpu":
        raise InputError(f"'{name}' is bound to {device_type} memory, which ranks cannot access.\nBind an OrtValue.")
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(element_type) if isinstance(element_type, int) else element_type)
    byte_count = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or (byte_count and not address):
        raise InputError(f"'{name}' is not bound to the address of a numeric tensor.")
    memory: Any = (ctypes.c_char * byte_count).from_address(address) if byte_count else None
    return np.ndarray(tuple(shape), dtype, memory)
