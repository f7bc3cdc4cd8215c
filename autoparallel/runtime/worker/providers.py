"""Finds the built-in or plug-in execution provider that the user names, and selects this rank's device."""

import ctypes
import os
import pkgutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import onnxruntime as ort

from autoparallel.errors import InputError, format_error

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
CANN = "CANNExecutionProvider"
_PLUGIN_PREFIX = "onnxruntime_ep_"
# The built-in providers that take a `device_id`, each with the variable that lists its visible devices.
_VISIBLE_DEVICES = {
    CUDA: "CUDA_VISIBLE_DEVICES",
    TENSORRT: "CUDA_VISIBLE_DEVICES",
    "NvTensorRTRTXExecutionProvider": "CUDA_VISIBLE_DEVICES",
    "MIGraphXExecutionProvider": "HIP_VISIBLE_DEVICES",
    CANN: "ASCEND_RT_VISIBLE_DEVICES",
    "DmlExecutionProvider": "",
}


@dataclass(frozen=True)
class Provider:
    name: str = CPU
    options: Mapping[str, str] = field(default_factory=dict)
    device: Any = None  # a plug-in's OrtEpDevice

    @property
    def is_cpu(self) -> bool:
        return self.name == CPU

    @property
    def may_use_gpu(self) -> bool:
        is_npu = self.name == CANN or (self.device and self.device.device.type == ort.OrtHardwareDeviceType.NPU)
        return not self.is_cpu and not is_npu

    @property
    def chain(self) -> tuple[str, ...]:
        """The providers of a session. CUDA runs the ops that TensorRT lacks, including those that call NCCL."""
        return (TENSORRT, CUDA) if self.name == TENSORRT else (self.name,)

    def create_session(self, model: bytes | Path, options: ort.SessionOptions, **keywords: Any) -> ort.InferenceSession:
        if self.device is not None:
            options.add_provider_for_devices([self.device], dict(self.options))
            return ort.InferenceSession(model, options, enable_fallback=False, **keywords)
        providers = [(self.name, dict(self.options))]
        providers += [(name, {"device_id": self.options["device_id"]}) for name in self.chain[1:]]
        return ort.InferenceSession(model, options, providers, enable_fallback=False, **keywords)


def find_first_provider(
    candidates: Sequence[tuple[str, Mapping[str, str]]], local_rank: int
) -> tuple[Provider, list[str]]:
    """Return the first available provider of `candidates`, and a notice for each one that was skipped."""
    notices: list[str] = []
    for name, options in candidates[:-1]:
        try:
            return find_provider(name, options, local_rank), notices
        except InputError as error:
            notices.append(f"{error}\nThe next provider of the list is used.")
    return find_provider(*candidates[-1], local_rank), notices


def find_provider(name: str, options: Mapping[str, str], local_rank: int = 0) -> Provider:
    """Return the provider `name`, on the device of `local_rank`, which is the rank's index on its host.

    `name` is a short name (`cuda`), a full name (`CUDAExecutionProvider`) or the absolute path of a plug-in.
    """
    for provider in _get_builtin_providers():
        if _normalize_name(provider) == _normalize_name(name):
            if provider == CPU and options:
                raise InputError(f"The CPU takes no option such as '{min(options)}'.\nSet --provider.")
            if provider in (CUDA, TENSORRT):
                ort.preload_dlls()  # the CUDA libraries that pip installed
            if provider in _VISIBLE_DEVICES:
                options = {"device_id": str(_get_device_id(provider, local_rank)), **options}
            return Provider(provider, dict(options))
    if os.path.isabs(name):
        devices, errors = _register_plugin(name), ""
    else:
        installed, errors = _load_installed_plugins()
        devices = [device for package in installed for device in installed[package] if _has_name(package, device, name)]
    if not devices:
        raise InputError(_describe_missing_provider(name, errors))
    device = devices[local_rank % len(devices)]
    return Provider(device.ep_name, options, device)


def _normalize_name(name: str) -> str:
    return name.strip().lower().removesuffix("executionprovider")


def _has_name(package: str, device: Any, name: str) -> bool:
    return _normalize_name(name) in (package.removeprefix(_PLUGIN_PREFIX), _normalize_name(device.ep_name))


@cache
def _get_builtin_providers() -> list[str]:
    """Cache the list before any plug-in is registered, because ONNX Runtime would then include that plug-in."""
    return list(ort.get_available_providers())


def _get_device_id(provider: str, local_rank: int) -> int:
    """Assign a host's devices to its ranks round-robin. A launcher may have made only one visible to each rank."""
    variable = _VISIBLE_DEVICES[provider]
    if visible := os.environ.get(variable):
        return local_rank % len(visible.split(","))
    count = ctypes.c_int(0)
    if variable == "CUDA_VISIBLE_DEVICES":
        with suppress(OSError):  # without a driver, the provider reports its own error
            driver = ctypes.CDLL("libcuda.so.1")
            driver.cuInit(0)
            driver.cuDeviceGetCount(ctypes.byref(count))
    return local_rank % count.value if count.value else local_rank


@cache
def _register_plugin(library: str) -> list[Any]:
    """Register the plug-in `library`, and return its devices."""
    known = {device.ep_name for device in ort.get_ep_devices()}
    try:  # ONNX Runtime's errors have no common base
        ort.register_execution_provider_library(Path(library).stem, library)
    except Exception as error:
        raise InputError(f"ONNX Runtime cannot load the provider {library}: {format_error(error)}") from error
    if devices := [device for device in ort.get_ep_devices() if device.ep_name not in known]:
        return devices
    raise InputError(f"The provider {library} is installed, but finds no device on this host.")


def _load_installed_plugins() -> tuple[dict[str, list[Any]], str]:
    """Return the devices of each installed plug-in package, and one error line per package that has none."""
    devices, errors = {}, ""
    for package in (module.name for module in pkgutil.iter_modules() if module.name.startswith(_PLUGIN_PREFIX)):
        try:
            devices[package] = _register_plugin(import_module(package).get_library_path())
        except (InputError, ImportError, AttributeError) as error:
            errors += f"\n{package}: {error}"
    return devices, errors


def _describe_missing_provider(name: str, plugin_errors: str) -> str:
    plugin_names = (device.ep_name for devices in _load_installed_plugins()[0].values() for device in devices)
    available = ", ".join(dict.fromkeys([*_get_builtin_providers(), *plugin_names]))
    message = f"ONNX Runtime has no provider {name!r} here, only {available}."
    if _normalize_name(name) not in (_normalize_name(CUDA), _normalize_name(TENSORRT)):
        return f"{message}\nInstall a build or a plug-in that has it, such as onnxruntime-ep-webgpu.{plugin_errors}"
    has_gpu_build = bool(list(metadata.distributions(name="onnxruntime-gpu")))
    cause = "has overwritten" if has_gpu_build else "must be replaced by"
    return (
        f"{message}\nThe package onnxruntime {cause} onnxruntime-gpu, as the two share a directory. Run:\n"
        "  pip uninstall -y onnxruntime onnxruntime-gpu\n"
        "  pip install 'onnxruntime-gpu[cuda,cudnn]'"
    )
