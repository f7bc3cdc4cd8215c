"""Converts the arguments of an `InferenceSession` to settings for the ranks."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from autoparallel.errors import InputError
from autoparallel.runtime.session.initializer_probe import check_no_initializer_overrides
from autoparallel.runtime.session.model import Model
from autoparallel.runtime.settings import Settings, check_no_graph_capture, resolve_provider, stringify_options

_CPU = "CPUExecutionProvider"
_AZURE = "AzureExecutionProvider"  # it has no kernels, but callers pass it on from `get_available_providers`
_FORWARDED_ATTRIBUTES = ("graph_optimization_level", "use_deterministic_compute")
# A SessionOptions cannot list its config entries, so these tuples name the keys that can change a result.
_FORWARDED_ENTRIES = (
    "ep.cpu.qmoe_deferred_scale",
    "ep.cuda.fpa_intb_gemm",
    "mlas.disable_kleidiai",
    "mlas.enable_gemm_fastmath_arm64_bfloat16",
    "mlas.qnbit.force_fp32",
    "mlas.use_lut_gemm",
    "optimization.disable_specified_optimizers",
    "optimization.enable_cast_chain_elimination",
    "optimization.enable_gelu_approximation",
    "session.disable_double_qdq_remover",
    "session.disable_qdq_constant_folding",
    "session.disable_quant_qdq",
    "session.enable_dq_matmulnbits_fusion",
    "session.enable_quant_qdq_cleanup",
    "session.qdq_matmulnbits_accuracy_level",
    "session.qdq_matmulnbits_block_size",
    "session.qdqisint8allowed",
    "session.x64quantprecision",
)
_UNSUPPORTED_ENTRIES = (
    "ep.context_enable",
    "session.disable_cpu_ep_fallback",
    "session.gqa_value_layout",
    "session.model_external_initializers_file_folder_path",
    "session.moe.offload.min_expert_weight",
    "session.moe.offload.tail_substitution_threshold",
    "session.optimized_model_filepath",
    "session.set_denormal_as_zero",  # it applies to per-session thread pools, and a rank has a global one
)
_GRAPH_CAPTURE_ENTRIES = (
    "ep.dml.enable_graph_capture",
    "ep.webgpuexecutionprovider.enableGraphCapture",
    "ep.cudaexecutionprovider.enable_cuda_graph",
    "ep.cuda.enable_cuda_graph",
    "ep.tensorrtexecutionprovider.trt_cuda_graph_enable",
    "ep.nvtensorrtrtxexecutionprovider.enable_cuda_graph",
)


def is_session_options(value: object) -> bool:
    return type(value).__name__ == "SessionOptions"  # the caller need not import ONNX Runtime


def apply_session_options(settings: Settings, options: Any, model: Model) -> Settings:
    """Return `settings` with the SessionOptions `options` applied. The ranks divide its thread count among them."""
    if not is_session_options(options):
        raise InputError(f"sess_options must be an onnxruntime.SessionOptions, got {type(options).__name__}.")
    if options.enable_profiling:
        raise InputError("enable_profiling is not supported.\nSet AUTOPARALLEL_PROFILE to a directory instead.")
    if options.optimized_model_filepath:
        raise InputError("A split model cannot be saved as one optimized file.\nLeave optimized_model_filepath empty.")
    if options.has_providers():
        raise InputError("Providers in sess_options cannot be forwarded to the ranks.\nPass them as providers.")
    check_no_graph_capture(_read_config_entries(options, _GRAPH_CAPTURE_ENTRIES))
    for key, value in _read_config_entries(options, _UNSUPPORTED_ENTRIES).items():
        if value not in ("", "0"):
            raise InputError(f"The session config entry {key}={value} is not supported on a split model.\nRemove it.")
    check_no_initializer_overrides(options, model)
    rank_count = model.manifest.mesh.size
    threads = max(options.intra_op_num_threads // rank_count, 1) if options.intra_op_num_threads > 0 else None
    attributes = {name: int(getattr(options, name)) for name in _FORWARDED_ATTRIBUTES}
    entries = _read_config_entries(options, _FORWARDED_ENTRIES)
    return replace(settings, threads=settings.threads or threads, session_attributes=attributes, config_entries=entries)


def _read_config_entries(options: Any, keys: Sequence[str]) -> dict[str, str]:
    entries = {}
    for key in keys:
        with suppress(RuntimeError):  # the entry is not set
            entries[key] = options.get_session_config_entry(key)
    return entries


def apply_providers(settings: Settings, providers: Any, options: Any) -> Settings:
    parsed = parse_providers(providers, options)
    return replace(settings, providers=[(resolve_provider(settings.backend, name), values) for name, values in parsed])


def parse_providers(providers: Any, options: Any) -> list[tuple[str, dict[str, str]]]:
    """Return (name, options) for each of `providers`, in order. Those after the CPU are dropped, as they never run."""
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise InputError(f"providers must be a list such as [{_CPU!r}], got {providers!r}.")
    if options is not None and (isinstance(options, Mapping) or len(options) != len(providers)):
        raise InputError("With providers, provider_options must be a list with one dict for each provider.")
    parsed: list[tuple[str, dict[str, str]]] = []
    for entry, provider_options in zip(providers, options or [{}] * len(providers)):
        is_pair = isinstance(entry, tuple | list) and len(entry) == 2
        name, provider_options = entry if is_pair else (entry, provider_options)
        if not isinstance(name, str) or not isinstance(provider_options, Mapping | None):
            raise InputError(f"A provider must be a name or a (name, options) pair, got {entry!r}.")
        if name == _CPU:
            return [*parsed, (_CPU, {})]
        if name != _AZURE:
            parsed.append((name, stringify_options(provider_options)))
    return parsed or [(_CPU, {})]
