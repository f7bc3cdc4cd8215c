"""Records a model's metadata and declared shapes before loading and inference change them."""

from collections.abc import Iterable, Mapping

import onnx

from autoparallel.formats.model_metadata import DeclaredShape, ModelMetadata, SourceDescription

_NO_VERSION = 2**63 - 1  # as ONNX Runtime reports it


def describe_model(model: onnx.ModelProto, element_counts: Mapping[str, int]) -> SourceDescription:
    """Return the description of `model`. `element_counts` has the element count of each initializer, by name."""
    metadata = ModelMetadata(
        producer_name=_decode(model.producer_name),
        graph_name=_decode(model.graph.name),
        domain=_decode(model.domain),
        description=_decode(model.doc_string),
        graph_description=_decode(model.graph.doc_string),
        version=model.model_version if model.HasField("model_version") else _NO_VERSION,
        custom_metadata_map={_decode(entry.key): _decode(entry.value) for entry in model.metadata_props},
    )
    shapes = _get_declared_shapes(model.graph.input), _get_declared_shapes(model.graph.output)
    return SourceDescription(metadata, *shapes, tuple(map(_decode, element_counts)), sum(element_counts.values()))


def _get_declared_shapes(values: Iterable[onnx.ValueInfoProto]) -> dict[str, DeclaredShape]:
    shaped = (value for value in values if value.type.tensor_type.HasField("shape"))
    return {_decode(value.name): tuple(map(_convert_dim, value.type.tensor_type.shape.dim)) for value in shaped}


def _convert_dim(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return _decode(dim.dim_param) or None


def _decode(field: str | bytes) -> str:
    """Return `field` as text. Protobuf returns bytes for a string that is not valid UTF-8."""
    return field.decode(errors="replace") if isinstance(field, bytes) else field
