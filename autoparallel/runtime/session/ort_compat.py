"""The methods of `onnxruntime.InferenceSession` that are built on `run`, or that a split model does not support."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any, NoReturn

from autoparallel.errors import InputError
from autoparallel.formats.manifest import Manifest
from autoparallel.formats.model_metadata import ModelMetadata
from autoparallel.formats.values import Value
from autoparallel.runtime.session.io_metadata import NodeArg, build_node_arg
from autoparallel.runtime.session.session_options import parse_providers

if TYPE_CHECKING:
    from autoparallel.runtime.session.io_binding import IOBinding

_CPU = "CPUExecutionProvider"


def _raise_unsupported(feature: str, reason: str) -> NoReturn:
    raise InputError(f"A split model has no {feature}: {reason}.")


class InferenceSessionMixin(ABC):
    """The rest of the `InferenceSession` API. Only the methods that use ONNX Runtime's types import it."""

    _manifest: Manifest
    _providers: Mapping[str, Mapping[str, str]]  # the providers of rank 0, with their options
    _session_options: Any

    @abstractmethod
    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Value], run_options: Any = None
    ) -> list[Value]: ...

    def get_inputs(self) -> list[NodeArg]:
        """Return the name, type and declared global shape of each required input."""
        return [build_node_arg(self._manifest, spec) for spec in self._manifest.inputs if spec.default is None]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Return the name, type and declared global shape of each input that has a default value."""
        return [build_node_arg(self._manifest, spec) for spec in self._manifest.inputs if spec.default is not None]

    def get_outputs(self) -> list[NodeArg]:
        """Return the name, type and global shape of each output."""
        return [build_node_arg(self._manifest, spec) for spec in self._manifest.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        """Return the source model's metadata.

        Raises:
            InputError: If the output directory was written without it, as by early builds of release 0.1.
        """
        if self._manifest.description.metadata is None:
            raise InputError("This directory was written without the model's metadata.\nPartition the model again.")
        return deepcopy(self._manifest.description.metadata)

    def get_providers(self) -> list[str]:
        """Return the names of the execution providers of rank 0, in order of preference."""
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Return the options of each execution provider of rank 0."""
        return {name: dict(options) for name, options in {**self._providers, _CPU: {}}.items()}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Check that the ranks already use the first usable provider in `providers`. They cannot switch to another.

        Args:
            providers: Provider names, or (name, options) pairs.
            provider_options: One dict of options for each provider.

        Raises:
            InputError: If the provider or its options differ from those of the ranks.
        """
        name, options = parse_providers(providers or [], provider_options)[0]
        if name != self.get_providers()[0] or not options.items() <= self.get_provider_options()[name].items():
            raise InputError(f"The ranks have started on {self.get_providers()[0]}.\nOpen a new session for {name}.")

    def get_session_options(self) -> Any:
        """Return the `SessionOptions` that the session was opened with, or default ones."""
        import onnxruntime

        return self._session_options or onnxruntime.SessionOptions()

    def io_binding(self) -> "IOBinding":  # noqa: UP037 - inspect.signature would evaluate the name
        """Return an empty binding for `run_with_iobinding`."""
        from autoparallel.runtime.session.io_binding import IOBinding

        return IOBinding()

    def run_with_iobinding(self, iobinding: "IOBinding", run_options: Any = None) -> None:  # noqa: UP037
        """Run one step, and store its outputs in `iobinding`.

        Args:
            iobinding: The result of `io_binding`, with all required inputs and at least one output bound.
            run_options: As for `run`.
        """
        if not isinstance(iobinding, type(self.io_binding())):
            raise InputError("iobinding must be a result of Session.io_binding().")
        iobinding._run(lambda names, feeds: self.run(names, feeds, run_options))

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Run one step on OrtValues.

        Args:
            output_names: The outputs to return, or None for all.
            input_dict_ort_values: The global inputs, by name.
            run_options: As for `run`.

        Returns:
            One OrtValue for each requested output.
        """
        from autoparallel.runtime.session.io_binding import to_ort_value

        names = output_names or [spec.name for spec in self._manifest.outputs]
        return list(map(to_ort_value, names, self.run(names, input_dict_ort_values, run_options)))

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: Any = -1
    ) -> Any:
        """Return an OrtValue of `shape` and `element_type`, on the `device_type`, `device_id` and `vendor_id` given."""
        import onnxruntime

        return onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id, vendor_id)

    def get_input_memory_infos(self) -> list[Any]:
        return _build_cpu_memory_infos(len(self.get_inputs()))

    def get_output_memory_infos(self) -> list[Any]:
        return _build_cpu_memory_infos(len(self.get_outputs()))

    def end_profiling(self) -> str:
        """Return an empty file name, as ONNX Runtime does when profiling is disabled."""
        return ""

    def disable_fallback(self) -> None:  # noqa: B027 - it is never enabled
        """Do nothing: the ranks never fall back to another provider."""

    def enable_fallback(self) -> NoReturn:
        _raise_unsupported("fallback to another provider", "all ranks must use the same one")

    def get_profiling_start_time_ns(self) -> NoReturn:
        _raise_unsupported("single profile", "use `autoparallel bench --trace`")

    def get_input_epdevices(self) -> NoReturn:
        _raise_unsupported("devices in this process", "each rank has its own")

    def get_provider_graph_assignment_info(self) -> NoReturn:
        _raise_unsupported("single graph", "use `autoparallel explain`")

    def get_tuning_results(self) -> NoReturn:
        _raise_unsupported("tuning results", "each rank has kernels of its own")

    def set_tuning_results(self, results: Any, *, error_on_invalid: bool = False) -> NoReturn:
        self.get_tuning_results()

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> NoReturn:
        _raise_unsupported("dynamic provider options", "give provider_options when you open the session")

    def release_captured_graph(self, graph_annotation_id: int = 0) -> NoReturn:
        _raise_unsupported("captured graph", "its ranks bind no fixed buffers")

    def run_with_ortvaluevector(self, *arguments: Any, **keywords: Any) -> NoReturn:
        _raise_unsupported("run_with_ortvaluevector", "use run_with_ort_values")


def _build_cpu_memory_infos(count: int) -> list[Any]:
    import onnxruntime as ort

    return [ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_DEVICE_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)] * count
